"""Passes a job's records to the server through shared memory, since a system call costs more than most tests do."""

from __future__ import annotations

import mmap
import os

from . import wire
from .job import Reporter

SIZE = 1 << 20
_HEAD = 8  # where the records end
_pack = wire.RECORD.pack


class Outbox:
    """The shared memory of one job. It is created before the fork."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, SIZE)
        self.memory.seek(_HEAD)
        self._view = memoryview(self.memory)
        self.end = self._view[:_HEAD].cast("Q")
        self._taken = _HEAD

    def take(self) -> memoryview:
        """Returns the new records. A job that writes a false end offset corrupts only its own records."""
        start, self._taken = self._taken, max(self._taken, min(self.end[0], SIZE))
        return self._view[start : self._taken]

    def close(self) -> None:
        self.end.release()
        self._view.release()
        self.memory.close()


class OutboxReporter(Reporter):
    """Writes to the outbox until a record does not fit, and to the descriptor from then on."""

    def __init__(self, descriptor: int, outbox: Outbox) -> None:
        super().__init__(descriptor)
        self._memory, self._end = outbox.memory, outbox.end
        os.register_at_fork(after_in_child=self._leave_the_outbox)

    def send(self, kind: int, payload: bytes = b"", seconds: float = 0.0) -> None:
        try:
            self._memory.write(_pack(kind, len(payload), seconds) + payload)
        except ValueError:  # Nothing was written.
            self._leave_the_outbox()
            super().send(kind, payload, seconds)
        else:
            self._end[0] = self._memory.tell()

    def _leave_the_outbox(self) -> None:
        self._memory.seek(SIZE)
