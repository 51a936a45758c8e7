"""Folders, locks and small files that several commands use at once."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evalplane.domain.errors import StopRun


def make_folder(path: Path, mode: int = 0o755) -> Path:
    """Creates a folder with `mode` whatever the umask, since under root the servers and boxes run as other users."""
    if not path.is_dir():
        make_folder(path.parent)
        try:
            path.mkdir(exist_ok=True)
            path.chmod(mode)
        except OSError as error:
            raise StopRun(
                f"cannot make {path}: {error.strerror}. "
                "Point EVALPLANE_HOME and EVALPLANE_CACHE at folders you can write."
            ) from None
    return path


def open_lock(path: Path) -> int:
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise StopRun(f"cannot use {path.parent}: {error.strerror}") from None


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """The kernel frees the lock when its last holder dies, so a `kill -9` leaves nothing to clean up."""
    descriptor = open_lock(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        release(descriptor)


def release(descriptor: int) -> None:
    """Unlocks before closing, since a child that a user's code has forked would otherwise keep the lock."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def write_private(path: Path, text: str) -> None:
    partial = path.with_suffix(".partial")
    with open(partial, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
