"""Counts the time for which boxes are held: to share them fairly, and to report what a provider charges for."""

import time
from contextvars import ContextVar


class BoxClock:
    def __init__(self) -> None:
        self._boxes, self._seconds, self._since = 0, 0.0, time.monotonic()

    def add_boxes(self, count: int) -> None:
        now = time.monotonic()
        self._seconds += self._boxes * (now - self._since)
        self._boxes, self._since = self._boxes + count, now

    def take_seconds(self) -> float:
        """Returns the sum over all boxes since the last call."""
        self.add_boxes(0)
        seconds, self._seconds = self._seconds, 0.0
        return seconds


# Counts the rented boxes of the run that the current task works for. A warm one counts for the run that used it last.
current_clock: ContextVar[BoxClock | None] = ContextVar("current_clock", default=None)
