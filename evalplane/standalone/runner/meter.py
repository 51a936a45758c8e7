"""Measures a job's process tree from outside, through /proc."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..common import linux, memory
from .contention import Contention

_CLOCK_TICK = 1 / os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
# Time spent waiting for a disk is mostly the host's doing. It still has to count for something, since a
# program can put itself in that state.
_DISK_WAIT_WEIGHT = 0.1


class _Stat(NamedTuple):
    state: bytes
    cpu: float
    threads: int
    resident: int


class Meter:
    """Charges CPU time and sleep, and never the wait for a core, so that load changes no verdict."""

    def __init__(self, buffer: mmap.mmap, is_gvisor: bool = False) -> None:
        # A process chooses its own name, so its stat line stays out of the heap that later jobs inherit.
        self._buffer, self._is_gvisor = buffer, is_gvisor
        self._contention = Contention() if is_gvisor else None
        self._cpu: dict[str, float] = {}
        self._resident: dict[str, int] = {}
        self.charged = self.computed = self.excused = 0.0
        self.tasks = 0

    def sample(self, pids: Iterable[str], elapsed: float, waits_for_us: Callable[[], bool]) -> None:
        cpu: dict[str, float] = {}
        states: set[bytes] = set()
        self._resident = {}
        self.tasks = 0
        for pid in pids:
            if not (stats := self._stats(pid)):
                continue
            cpu[pid] = stats[0].cpu
            self.tasks += stats[0].threads
            self._resident[pid] = max(one.resident for one in stats)
            # Only processes that last stop the clock: brief ones could come and go between samples.
            if pid in self._cpu or not self._cpu:
                states.update(one.state for one in stats)
        computed = sum(max(0.0, seconds - self._cpu.get(pid, 0.0)) for pid, seconds in cpu.items())
        weight = 0.0 if b"R" in states or waits_for_us() else _DISK_WAIT_WEIGHT if b"D" in states else 1.0
        self._cpu = cpu
        excused = self._contention.excuse(computed, self._computed_since) if self._contention else 0.0
        self.charged += computed - excused + weight * max(0.0, elapsed - computed)
        self.computed += computed - excused
        self.excused += excused

    def _computed_since(self) -> float:
        return sum(now.cpu - seconds for pid, seconds in self._cpu.items() if (now := self._stat(pid)))

    def holds_more_than(self, limit: int, members: Callable[[], Iterable[str]]) -> bool:
        if self._is_gvisor:
            return sum(self._resident.values()) > limit and linux.anonymous_memory() > limit
        return bool(memory.shares_if_over(limit, self._resident, lambda: self._resident_now(members())))

    def _resident_now(self, pids: Iterable[str]) -> dict[str, int]:
        return {pid: max(one.resident for one in stats) for pid in pids if (stats := self._stats(pid))}

    def _stats(self, pid: str) -> list[_Stat]:
        """The process's, and then its threads' if it has several: its first may have ended before the rest."""
        if (process := self._stat(pid)) is None:
            return []
        return [process, *self._threads(pid)] if process.threads > 1 else [process]

    def _threads(self, pid: str) -> list[_Stat]:
        try:
            names = os.listdir(f"/proc/{pid}/task")
        except OSError:
            return []
        return [stat for name in names if (stat := self._stat(f"{pid}/task/{name}"))]

    def _stat(self, name: str) -> _Stat | None:
        try:
            descriptor = os.open(f"/proc/{name}/stat", os.O_RDONLY)
            try:
                length = os.readv(descriptor, [memoryview(self._buffer)[:_PAGE]])
            finally:
                os.close(descriptor)
        except OSError:
            return None
        fields = self._buffer[self._buffer.rfind(b")", 0, length) + 2 : length].split(None, 22)
        cpu = (int(fields[11]) + int(fields[12])) * _CLOCK_TICK
        return _Stat(fields[0], cpu, int(fields[17]), int(fields[21]) * _PAGE)
