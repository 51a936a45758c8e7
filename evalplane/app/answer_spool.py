"""Keeps a run's given answers on disk while it is planned, so that memory grows by at most 16 bytes a trial."""

import marshal
import os
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import MAX_TRIALS, PlannedTask
from evalplane.domain.trials import Answer, GivenAnswer

_BUFFER_BYTES = 4 << 20
_BYTES_BESIDE_THE_DATA = 320  # of a buffered answer: its digests, and Python's headers
_RECENT = 256

_Fields = tuple[bytes, str, str]  # of a GivenAnswer, since `marshal` takes no named tuple


class Spool:
    """A file that the tasks of a run share. When their buffers are full, each task adds one block to it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the plan that reads it.
        weakref.finalize(self, self._file.close)
        self._buffers: defaultdict[object, list[_Fields | None]] = defaultdict(list)
        self._blocks: defaultdict[object, array[int]] = defaultdict(partial(array, "q"))  # offsets and lengths, in turn
        self._buffered_bytes = 0
        # Readers reuse one object for equal samples close together. Keeping a reference stops its id being reused.
        self._recent: dict[int, tuple[Answer, _Fields]] = {}

    def add(self, task: object, answer: Answer | None) -> None:
        fields = None if answer is None else self._encode(answer)
        self._buffers[task].append(fields)
        self._buffered_bytes += _BYTES_BESIDE_THE_DATA + (len(fields[0]) if fields else 0)
        if self._buffered_bytes >= _BUFFER_BYTES:
            self._write_buffers()

    def read(self, task: object) -> Iterator[GivenAnswer | None]:
        blocks = zip(self._blocks[task][::2], self._blocks[task][1::2], strict=True)
        stored = (marshal.loads(os.pread(self._file.fileno(), length, offset)) for offset, length in blocks)
        rows = chain(chain.from_iterable(stored), self._buffers.get(task, ()))
        return (fields and GivenAnswer(*fields) for fields in rows)

    def _encode(self, answer: Answer) -> _Fields:
        known = self._recent.get(id(answer))
        if known:
            return known[1]
        if len(self._recent) >= _RECENT:
            self._recent.clear()
        data, code_digest, digest = GivenAnswer.from_answer(answer)
        fields = data, code_digest, digest
        self._recent[id(answer)] = answer, fields
        return fields

    def _write_buffers(self) -> None:
        for task, buffer in self._buffers.items():
            self._blocks[task].extend([self._file.tell(), self._file.write(marshal.dumps(buffer))])
        self._file.flush()
        self._buffers.clear()
        self._buffered_bytes = 0


class SpooledAnswers:
    """The answers of one task."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._key, self._count = spool, object(), 0

    def append(self, answer: Answer | None) -> None:
        self._spool.add(self._key, answer)
        self._count += 1

    def keep_first(self, count: int) -> None:
        """Call this only after the last `append`."""
        self._count = min(self._count, count)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[GivenAnswer | None]:
        return islice(self._spool.read(self._key), self._count)


def spool_answers(answers: Iterable[tuple[str, Answer | None]]) -> dict[str, SpooledAnswers]:
    """Takes each answer with its task's id, and groups them by task."""
    by_task: dict[str, SpooledAnswers] = defaultdict(partial(SpooledAnswers, Spool()))
    for count, (task_id, answer) in enumerate(answers, start=1):
        check_trial_count(count)
        by_task[task_id].append(answer)
    return dict(by_task)


def answers_digest(tasks: Sequence[PlannedTask]) -> str:
    return json_digest(*(json_digest([answer and answer.digest for answer in answers]) for _, answers in tasks))


def check_trial_count(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise BadInput(f"a run may have up to {MAX_TRIALS:,} trials")
