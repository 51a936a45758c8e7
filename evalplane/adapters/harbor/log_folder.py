"""The folder in which a task's tests leave their reward.

The tests know it as /logs/verifier. Where other processes live on in the box, they may have the tests' own user, even
root, so no permission can keep them out. The folder then has a random name instead, and /logs/verifier is a link to a
descriptor under /proc/self. That leads to the folder only in the tests' processes, which inherit the descriptor.
"""

import io
import secrets
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import BinaryIO, Self

from evalplane.grading import HELD_FOLDER_FD, MIB, Box, BoxFileError

PUBLIC_PATH = "/logs/verifier"

_PRIVATE_PARENT = ".private"
_REMOVAL_TRIES = 20
_MAX_SCRIPT_BYTES, _MAX_LOGS_BYTES = MIB, 4 * MIB


@dataclass(frozen=True)
class LogFolder:
    box: Box
    path: str

    @classmethod
    async def create(cls, box: Box, *, is_private: bool) -> Self:
        """Creates the folder, after removing anything that an agent or an earlier step left there."""
        for path in (PUBLIC_PATH, f"/logs/{_PRIVATE_PARENT}"):
            await _remove(box, path)
        name = f"{_PRIVATE_PARENT}/{secrets.token_hex(16)}" if is_private else "verifier"
        entries = [_entry(name, tarfile.DIRTYPE, 0o777)]
        if is_private:
            link = _entry("verifier", tarfile.SYMTYPE, 0o777, f"/proc/self/fd/{HELD_FOLDER_FD}")
            entries = [_entry(_PRIVATE_PARENT, tarfile.DIRTYPE, 0o311), *entries, link]
        buffer = io.BytesIO()
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for entry in entries:
                archive.addfile(entry)
        buffer.seek(0)
        await box.copy_in(buffer, "/logs")
        return cls(box, f"/logs/{name}")

    @property
    def is_private(self) -> bool:
        return self.path != PUBLIC_PATH

    @contextmanager
    def pointed_here(self, tests: BinaryIO) -> Iterator[BinaryIO]:
        """Yields the tests' tar with /logs/verifier rewritten to this folder's path. Python's `subprocess` and `sudo`
        close inherited descriptors, so the link does not work in the programs that they start."""
        if not self.is_private:
            yield tests
            return
        with TemporaryFile() as changed:
            with tarfile.open(fileobj=tests) as given, tarfile.open(fileobj=changed, mode="w") as archive:
                for entry in given:
                    content = given.extractfile(entry) if entry.isreg() else None
                    if content and entry.size <= _MAX_SCRIPT_BYTES:
                        data = content.read()
                        if b"\0" not in data:
                            data = data.replace(PUBLIC_PATH.encode(), self.path.encode())
                        entry.size, content = len(data), io.BytesIO(data)
                    archive.addfile(entry, content)
            changed.seek(0)
            yield changed

    def with_own_path(self, text: str) -> str:
        return text.replace(PUBLIC_PATH, self.path)

    def with_public_path(self, text: str) -> str:
        return text.replace(self.path, PUBLIC_PATH)

    async def read_logs(self) -> str:
        """Reads every file in the folder, since a script may send output to any. Empty if they are too large."""
        buffer = io.BytesIO()
        try:
            await self.box.copy_out(self.path, buffer, max_bytes=_MAX_LOGS_BYTES)
        except BoxFileError:
            return ""
        buffer.seek(0)
        with tarfile.open(fileobj=buffer) as archive:
            files = (archive.extractfile(entry) for entry in archive if entry.isreg())
            return "\n".join(file.read().decode(errors="replace") for file in files if file)


async def _remove(box: Box, path: str) -> None:
    """Retries the removal, since a service may create a file in the folder while it is being removed."""
    for _ in range(_REMOVAL_TRIES - 1):
        with suppress(BoxFileError):
            return await box.remove(path)
    return await box.remove(path)


def _entry(name: str, kind: bytes, mode: int, target: str = "") -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.type, entry.mode, entry.linkname = kind, mode, target
    return entry
