"""The Context that a reward's grader gets."""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from typing import Any, BinaryIO

from evalplane.domain.errors import DamagedArtifact, InfraFault
from evalplane.domain.interface import Context
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Outcome, Program, Script
from evalplane.domain.rewards import CountingTimeSpent
from evalplane.domain.trials import StoredFile
from evalplane.executor.rewards.lanes import RewardLane, RewardLanes
from evalplane.sandbox.runner import TRIES_WHEN_KILLED, Killed, OutcomeDeduplicator, Usage


class _Stay:
    """One job in one lane. It goes by the time that the job is charged, so a busy machine moves no program."""

    def __init__(self, lane: RewardLane, before: float) -> None:
        self._lane, self._before = lane, before
        self._test_began = self.charged = 0.0
        self.has_progressed = self.is_over = False

    def should_end(self, charged: float) -> bool:
        self.charged = charged
        if self.has_progressed:
            self._test_began, self.has_progressed = charged, False
        self.is_over = self.is_over or self._lane.is_outstayed(charged - self._test_began, self._before + charged)
        return self.is_over


@dataclass
class RewardContext:
    lanes: RewardLanes
    limits: Limits
    owner: str
    rank: int
    files: tuple[StoredFile, ...] = ()
    usage: Usage = field(default_factory=Usage)
    level: int = 0
    seconds_left: float = math.inf  # after which no further job starts

    def __getattr__(self, name: str) -> Any:
        if hasattr(Context, name):
            raise InfraFault(f"this task's grader needs ctx.{name}, which a reward does not have", retry=False)
        raise AttributeError(name)

    async def execute(self, program: Program | Script, cases: Cases) -> AsyncGenerator[Outcome, None]:
        if self.seconds_left <= 0:
            raise CountingTimeSpent
        delivery, kills = OutcomeDeduplicator(), 0
        while True:
            lane, usage = self.lanes.all[self.level], Usage()
            stay = _Stay(lane, self.usage.cpu_seconds)
            delivery.start_again()
            try:
                async with (
                    lane.runner(self.owner, self.rank, cases.limits) as runner,
                    aclosing(runner.execute(program, cases, usage, stay.should_end)) as batches,
                ):
                    async for batch in batches:
                        stay.has_progressed = True
                        for outcome in delivery.new_in(batch):
                            yield outcome
                return
            except Killed as killed:
                if stay.is_over:
                    self.level, usage = self.level + 1, Usage()
                elif (kills := kills + 1) == TRIES_WHEN_KILLED:
                    yield killed.failure
                    return
            finally:
                self.seconds_left -= max(usage.cpu_seconds, stay.charged) if usage.cpu_seconds else 0.0
                self.usage.cpu_seconds += usage.cpu_seconds
                self.usage.peak_memory_bytes = max(self.usage.peak_memory_bytes, usage.peak_memory_bytes)

    async def open(self, digest: str) -> BinaryIO:
        path = next((file.path for file in self.files if file.digest == digest), None)
        return await asyncio.to_thread(_open_checked, path, digest)

    async def once(self, key: str, make: Callable[[Context], Awaitable[bytes]]) -> bytes:
        """The grader keeps it, and the process keeps the grader."""
        return await make(replace(self, usage=Usage()))


def _open_checked(path: Path | None, digest: str) -> BinaryIO:
    try:
        if path and _hash_file(path, path.stat().st_mtime_ns) == digest:
            return path.open("rb")
    except FileNotFoundError:
        pass
    raise DamagedArtifact("the task's tests are gone from the cache folder, or damaged. Restart the server.")


@lru_cache(maxsize=4096)
def _hash_file(path: Path, changed_at: int) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
