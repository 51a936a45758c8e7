"""Reads and writes single files in the box, and removes files and trees. Nothing blocks on a pipe or a device."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from .link import WINDOW, LinkStream
from .users import User, acting_as

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NO_WAIT = os.O_NONBLOCK | os.O_NOCTTY
_REMOVALS_PER_YIELD = 256


def too_large() -> OSError:
    return OSError(errno.EFBIG, "it is too large")


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_regular(path: str, flags: int, mode: int = 0o644, folder: int | None = None) -> int:
    descriptor = os.open(path, flags | _NO_WAIT, mode, dir_fd=folder)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a regular file")
    return descriptor


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        data = data[os.write(descriptor, data) :]


def make_folders(path: str, owner: User) -> None:
    """Creates missing folders with this process's privileges, and gives the new ones to `owner`."""
    missing = []
    while not os.path.lexists(path):
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder, 0o755)
            if owner.is_other:
                os.chown(folder, owner.uid, owner.gid, follow_symlinks=False)


async def read(stream: LinkStream, path: str, user: User, max_bytes: int) -> None:
    with acting_as(user):
        descriptor = open_regular(path, os.O_RDONLY)
    with closing(descriptor):
        if os.fstat(descriptor).st_size > max_bytes:
            raise too_large()
        while data := os.read(descriptor, WINDOW):
            max_bytes -= len(data)
            if max_bytes < 0:  # The file grew, or reports no true size, as in /proc.
                raise too_large()
            await stream.write(data)


async def write(stream: LinkStream, path: str, user: User, mode: int | None) -> None:
    with acting_as(user):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644 if mode is None else 0o600)
    with closing(descriptor):
        while data := await stream.read():
            write_all(descriptor, data)
        if mode is not None:
            with acting_as(user):
                os.fchmod(descriptor, mode)


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _unlink(name: str, folder: int) -> bool:
    """Removes a file or a link. Returns False, and removes nothing, if `name` is a folder."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            return False
        os.unlink(name, dir_fd=folder)
    return True


async def remove_from(parent: int, name: str) -> None:
    """Removes `name` recursively. Follows no link, and keeps only one folder open however deep the tree is."""
    here, names, count = os.dup(parent), [name], 0
    above: list[tuple[tuple[int, int], list[str]]] = []
    try:
        while names or above:
            count += 1
            if not count % _REMOVALS_PER_YIELD:
                await asyncio.sleep(0)
            if not names:
                there = os.open("..", FOLDER, dir_fd=here)
                os.close(here)
                here, (expected, names) = there, above.pop()
                if _identity(here) != expected:
                    raise OSError(errno.EBUSY, "it was moved meanwhile")
                os.rmdir(names.pop(), dir_fd=here)
            elif _unlink(names[-1], here):
                names.pop()
            else:
                if os.getuid():  # Root can enter a folder whatever its mode.
                    with contextlib.suppress(OSError):
                        os.chmod(names[-1], 0o700, dir_fd=here)
                there = os.open(names[-1], FOLDER, dir_fd=here)
                above.append((_identity(here), names))
                os.close(here)
                here = there
                names = os.listdir(here)
    finally:
        os.close(here)


async def remove(path: str) -> None:
    above, name = os.path.split(path)
    if not name:
        raise OSError(errno.EBUSY, "it is the root")
    try:
        parent = os.open(above, os.O_PATH | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return
    with closing(parent):
        await remove_from(parent, name)
