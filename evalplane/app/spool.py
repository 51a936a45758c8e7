"""Keeps a run's given answers on disk while it is planned, so that memory grows by eight bytes a trial."""

import os
import struct
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from functools import lru_cache

from evalplane.domain.runs import GivenAnswer
from evalplane.domain.trials import Answer

_HEAD = struct.Struct("I64s64s")
_NO_ANSWER = -1
_RECENT = 256


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the plan that reads it.
        weakref.finalize(self, self._file.close)
        self._size = 0
        # Readers reuse one object for equal samples close together. Keeping a reference stops its id being reused.
        self._recent: dict[int, tuple[Answer, int]] = {}

    def add(self, answer: Answer) -> int:
        known = self._recent.get(id(answer))
        if known:
            return known[1]
        if len(self._recent) >= _RECENT:
            self._recent.clear()
        given, offset = GivenAnswer.from_answer(answer), self._size
        self._size += self._file.write(
            _HEAD.pack(len(given.data), given.code_digest.encode(), given.digest.encode()) + given.data
        )
        self._recent[id(answer)] = answer, offset
        return offset

    def read(self, offsets: "array[int]") -> Iterator[GivenAnswer | None]:
        self._file.flush()
        read = lru_cache(_RECENT)(self._read_one)
        return (None if offset == _NO_ANSWER else read(offset) for offset in offsets)

    def _read_one(self, offset: int) -> GivenAnswer:
        length, code_digest, digest = _HEAD.unpack(os.pread(self._file.fileno(), _HEAD.size, offset))
        data = os.pread(self._file.fileno(), length, offset + _HEAD.size)
        return GivenAnswer(data, code_digest.decode(), digest.decode())


class SpooledAnswers:
    """The answers of one task."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._offsets = spool, array("q")

    def append(self, answer: Answer | None) -> None:
        self._offsets.append(_NO_ANSWER if answer is None else self._spool.add(answer))

    def keep_first(self, count: int) -> None:
        del self._offsets[count:]

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[GivenAnswer | None]:
        return self._spool.read(self._offsets)
