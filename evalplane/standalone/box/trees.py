"""Copies directory trees in and out of the box, as entries (a message, then a file's bytes) and never as a tar.

An entry has a `kind`, a `path` below the tree's top, a `mode` and a `time`, and a `size` or a `target`. An empty
message ends the tree.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase

from .files import FOLDER, closing, make_folders, open_regular, remove_from, too_large, write_all
from .link import WINDOW, LinkStream, Message
from .users import User

FILE, DIRECTORY, LINK, HARD_LINK = "file", "folder", "link", "hard link"
MAX_ENTRIES, MAX_DEPTH, MAX_PATH_LENGTH = 200_000, 128, 4096


def _is_excluded(parts: list[str], patterns: list[str]) -> bool:
    """Matches as tar's `--exclude` does: a pattern may start at any component of the path."""
    return any(fnmatchcase("/".join(parts[start:]), pattern) for pattern in patterns for start in range(len(parts)))


class Packer:
    def __init__(self, stream: LinkStream, exclude: list[str], max_bytes: int) -> None:
        self._stream, self._bytes_left, self._entries_left = stream, max_bytes, MAX_ENTRIES
        self._exclude = [os.path.normpath(pattern) for pattern in exclude]

    async def send(self, path: str) -> None:
        mode = os.lstat(path).st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):
            raise OSError(errno.EINVAL, "it is neither a regular file nor a folder")
        await self._send(None, path, [])
        await self._stream.write_message({})

    async def _send(self, folder: int | None, name: str, parts: list[str]) -> None:
        status, path = os.lstat(name, dir_fd=folder), "/".join(parts)
        self._entries_left -= 1
        if self._entries_left < 0 or len(parts) > MAX_DEPTH or len(path) > MAX_PATH_LENGTH:
            raise OSError(errno.EFBIG, "it has too many entries, or too deep ones")
        entry = {"path": path, "mode": stat.S_IMODE(status.st_mode), "time": int(status.st_mtime)}
        if stat.S_ISREG(status.st_mode):
            with closing(open_regular(name, os.O_RDONLY | os.O_NOFOLLOW, folder=folder)) as descriptor:
                await self._send_file(descriptor, entry)
        elif stat.S_ISLNK(status.st_mode):
            await self._stream.write_message({**entry, "kind": LINK, "target": os.readlink(name, dir_fd=folder)})
        elif stat.S_ISDIR(status.st_mode):
            with closing(os.open(name, FOLDER, dir_fd=folder)) as descriptor:
                await self._stream.write_message({**entry, "kind": DIRECTORY})
                for child in sorted(os.listdir(descriptor)):
                    if not _is_excluded([*parts, child], self._exclude):
                        with contextlib.suppress(FileNotFoundError):
                            await self._send(descriptor, child, [*parts, child])

    async def _send_file(self, descriptor: int, entry: Message) -> None:
        size = os.fstat(descriptor).st_size
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise too_large()
        data = os.read(descriptor, min(size, WINDOW))
        await self._stream.write_message({**entry, "kind": FILE, "size": size}, data)
        while size := size - len(data):
            # Pad with zeros if the file shrank.
            data = os.read(descriptor, min(size, WINDOW)) or bytes(min(size, WINDOW))
            await self._stream.write(data)


class Unpacker:
    """Writes a received tree. Follows no link below the top, and replaces what exists unless both are folders."""

    def __init__(self, stream: LinkStream, top: str, owner: User) -> None:
        self._stream, self._top, self._owner = stream, top, owner

    async def receive(self) -> None:
        make_folders(self._top, self._owner)
        new_folders = []
        with closing(os.open(self._top, os.O_PATH | os.O_DIRECTORY)) as top:
            while entry := await self._stream.read_message():
                above, _, name = entry["path"].rpartition("/")
                with self._folder(top, above) as folder:
                    if entry["kind"] == DIRECTORY and _is_folder(name, folder):
                        continue
                    await remove_from(folder, name)
                    await self._make(top, folder, name, entry)
                if entry["kind"] == DIRECTORY:
                    new_folders.append(entry)
            for entry in reversed(new_folders):  # Set folders' modes last, since one may be read-only.
                with self._folder(top, entry["path"]) as folder:
                    _stamp(folder, entry)

    async def _make(self, top: int, folder: int, name: str, entry: Message) -> None:
        if entry["kind"] == DIRECTORY:
            os.mkdir(name, 0o755, dir_fd=folder)
        elif entry["kind"] == LINK:
            os.symlink(entry["target"], name, dir_fd=folder)
        elif entry["kind"] == HARD_LINK:
            above, _, first = entry["target"].rpartition("/")
            with self._folder(top, above) as source:
                os.link(first, name, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)
            return
        else:
            with closing(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)) as descriptor:
                for start in range(0, entry["size"], WINDOW):
                    write_all(descriptor, await self._stream.read_exactly(min(WINDOW, entry["size"] - start)))
                _stamp(descriptor, entry)
        self._hand_over(name, folder)

    @contextlib.contextmanager
    def _folder(self, top: int, path: str) -> Iterator[int]:
        here = os.dup(top)
        try:
            for name in filter(None, path.split("/")):
                if not _is_folder(name, here):
                    os.mkdir(name, 0o755, dir_fd=here)
                    self._hand_over(name, here)
                there = os.open(name, FOLDER, dir_fd=here)
                os.close(here)
                here = there
            yield here
        finally:
            os.close(here)

    def _hand_over(self, name: str, folder: int) -> None:
        if self._owner.is_other:
            os.chown(name, self._owner.uid, self._owner.gid, dir_fd=folder, follow_symlinks=False)


def _is_folder(name: str, folder: int) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)
    except FileNotFoundError:
        return False


def _stamp(descriptor: int, entry: Message) -> None:
    os.fchmod(descriptor, entry["mode"] & 0o777)
    os.utime(descriptor, (entry["time"], entry["time"]))
