"""The task files that a worker has fetched lately. A task's trials share one download and one check."""

import asyncio
import os
from collections import OrderedDict
from typing import BinaryIO, NamedTuple
from weakref import WeakValueDictionary, finalize

from evalplane.control_plane.files import open_file
from evalplane.control_plane.storage import Storage

# The files are in the temporary folder, which may be backed by memory.
_MAX_BYTES, _MAX_FILES = 256 << 20, 32


class _Kept(NamedTuple):
    descriptor: int
    size: int


class TaskFiles:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._fetching: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        finalize(self, _close_all, self._kept)

    async def open(self, digest: str) -> BinaryIO:
        async with self._fetching.setdefault(digest, asyncio.Lock()):
            if digest not in self._kept:
                with await asyncio.to_thread(open_file, self._storage, digest) as file:
                    self._keep(digest, _Kept(os.dup(file.fileno()), os.fstat(file.fileno()).st_size))
            self._kept.move_to_end(digest)
            return _reopen(self._kept[digest].descriptor)

    def _keep(self, digest: str, new: _Kept) -> None:
        kept = self._kept
        while kept and (len(kept) >= _MAX_FILES or new.size + sum(file.size for file in kept.values()) > _MAX_BYTES):
            os.close(kept.popitem(last=False)[1].descriptor)
        kept[digest] = new


def _reopen(descriptor: int) -> BinaryIO:
    """Reopens the file with its own offset, which `os.dup` would share."""
    return open(f"/proc/self/fd/{descriptor}", "rb")


def _close_all(kept: dict[str, _Kept]) -> None:
    for file in kept.values():
        os.close(file.descriptor)
