"""Takes a job's records out through shared memory. A system call costs more than most tests do."""

from __future__ import annotations

import mmap
import os

from . import wire
from .job import Reporter

SIZE = 1 << 20
_HEAD = 8  # where the records end
_pack = wire.RECORD.pack


class Outbox:
    """For one job. It is made before the fork."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, SIZE)
        self.memory.seek(_HEAD)
        self._view = memoryview(self.memory)
        self.end = self._view[:_HEAD].cast("Q")
        self._taken = _HEAD

    def take(self) -> memoryview:
        """What is new. The job can write any number for the end, and so garble only its own records."""
        start, self._taken = self._taken, max(self._taken, min(self.end[0], SIZE))
        return self._view[start : self._taken]

    def close(self) -> None:
        self.end.release()
        self._view.release()
        self.memory.close()


class OutboxReporter(Reporter):
    """Once a record does not fit, it and all later ones go by the descriptor."""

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
