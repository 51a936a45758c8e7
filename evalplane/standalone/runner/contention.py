"""Estimates how long a job waited for one of the host's cores, which gVisor counts as CPU time."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable
from time import monotonic

_COUNTED_BETWEEN_PROBES = 0.4
_PROBE_SECONDS, _MAX_PROBE_SECONDS = 0.02, 0.3
_MIN_GAP, _TICK = 0.0005, 0.01
_MAX_WAITING = 0.9


def share_of_a_core() -> float:
    """Returns the share of a core that a busy process gets now. Each gap between two clock reads is a wait."""
    started = last = monotonic()
    ran = 0.0
    while ran < _PROBE_SECONDS and last - started < _MAX_PROBE_SECONDS:
        step = monotonic() - last
        last += step
        if step < _MIN_GAP:
            ran += step
    return ran / (last - started)


class Contention:
    """Tracks one job in a box that holds nothing else. The job is stopped while a probe runs in its place."""

    def __init__(self) -> None:
        self._since, self._counted = monotonic(), 0.0
        self._waiting = 0.0  # the fraction of counted time that the last probe found to be waiting

    def excuse(self, counted: float, counted_since: Callable[[], float]) -> float:
        """Returns the seconds to deduct. Each probe corrects the last one's estimate, so this can be negative."""
        self._counted += counted
        excused = counted * self._waiting
        if self._counted >= _COUNTED_BETWEEN_PROBES:
            waiting = self._probe(counted_since)
            excused += self._counted * (waiting - self._waiting)
            self._since, self._counted, self._waiting = monotonic(), 0.0, waiting
        return excused

    def _probe(self, counted_since: Callable[[], float]) -> float:
        # On a busy host gVisor's clock loses ticks, which excuses a part of the wait already. And it counts each
        # process that could run, though there may be fewer cores.
        pace = self._counted / (monotonic() - self._since)
        cores = min(max(1.0, pace), os.cpu_count() or 1)
        _signal_the_job(signal.SIGSTOP)
        before, started = counted_since(), monotonic()
        share = share_of_a_core()
        # A job that has woken itself would be excused for the load that it makes.
        has_run = counted_since() - before > (monotonic() - started) / 2 + _TICK
        _signal_the_job(signal.SIGCONT)
        return 0.0 if has_run else min(max(0.0, 1 - cores * share / pace), _MAX_WAITING)


def _signal_the_job(number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, number)
