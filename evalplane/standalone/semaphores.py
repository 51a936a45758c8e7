"""Gives `multiprocessing` its locks without /dev/shm, which a job on the host would share with everyone."""

from __future__ import annotations

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import os

_SIZE, _READ_AND_WRITE, _SHARED = 4096, 3, 1


def keep_in(folder: str) -> None:
    original = _multiprocessing.SemLock
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]

    class SemLock:
        SEM_VALUE_MAX = original.SEM_VALUE_MAX

        def __new__(cls, kind: int, value: int, most: int, name: str, unlink: bool) -> SemLock:
            file = os.open(f"{folder}{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            os.unlink(f"{folder}{name}")  # So it passes only to forks, and not to a process that is spawned.
            os.ftruncate(file, _SIZE)
            address = libc.mmap(None, _SIZE, _READ_AND_WRITE, _SHARED, file, 0)
            os.close(file)
            if address == ctypes.c_void_p(-1).value:
                raise MemoryError
            libc.sem_init(ctypes.c_void_p(address), 1, value)
            return original._rebuild(address, kind, most, None)  # type: ignore[no-any-return]

    _multiprocessing.SemLock = SemLock
