"""Turns answers into rewards. A fault is retried as the failure table says, and is then a missing reward."""

import asyncio
import itertools
import socket
import traceback
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Self, TypeVar, cast

from evalplane import __version__
from evalplane.domain.base import json_digest
from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Setback, Status, is_spent, retry_delay
from evalplane.domain.interface import Grader
from evalplane.domain.limits import Limits
from evalplane.domain.rewards import CountingGrader, Grading, Reward, RewardKind
from evalplane.domain.run_code import RunCodeRequest, RunCodeResponse
from evalplane.domain.runs import RuntimeInfo, grade_key
from evalplane.domain.text import printable
from evalplane.domain.trials import Answer, Resources, Task, Verdict
from evalplane.executor.rewards.context import RewardContext
from evalplane.executor.rewards.lanes import RewardLanes
from evalplane.executor.rewards.run_code import run_once
from evalplane.executor.rewards.single_flight import SingleFlight
from evalplane.sandbox.pool import Account, Boxes
from evalplane.sandbox.proof import prove
from evalplane.sandbox.tier import Tier
from evalplane.telemetry import metrics
from evalplane.telemetry.logs import warn

T = TypeVar("T")

# A client that was told to try again finds its program still in the queue, or done.
_LINGER_SECONDS = 5.0
# A program that fails each test just in time must not outlast the deadline, and so turn its 0 into a missing reward.
_COUNTING_SECONDS = 60.0


@dataclass(frozen=True)
class GradingSpec:
    """A task, with how it is graded."""

    task: Task
    grader: Grader
    limits: Limits
    grader_digest: str
    headline: str  # the name of the verdict's reward that counts


@dataclass(frozen=True)
class RewardJob:
    exam: GradingSpec
    answer: Answer
    kind: RewardKind
    key: str


def missing(job: RewardJob | None, reason: str) -> Reward:
    """There is no job for a request that cannot be read."""
    verdict = Verdict(status=Status.INFRA_ERROR, reason=reason)
    return Reward(
        reward=None, verdict=verdict, key=job.key if job else "", grader_digest=job.exam.grader_digest if job else None
    )


class RewardEngine:
    """It belongs to the event loop that opened it. Deadlines are on that loop's clock, and the earliest goes first."""

    def __init__(self, tier: Tier, runtime: RuntimeInfo, slots: int) -> None:
        self._lanes = RewardLanes(tier, slots)
        self._rewards: SingleFlight[Reward] = SingleFlight()
        self._runs: SingleFlight[RunCodeResponse] = SingleFlight()
        self._place = f"{tier.name} {runtime.digest}"
        self.grading = Grading(
            version=__version__,
            host=socket.gethostname(),
            tier=tier.name,
            python=runtime.python,
            runtime_digest=runtime.digest,
        )

    @classmethod
    async def open(cls, tier: Tier, slots: int) -> Self:
        """Raises StopRun, with the cause and the cure, unless a known program runs as the tier promises."""
        engine = cls(tier, await asyncio.to_thread(tier.runtime_info), slots)
        try:
            await prove(Boxes(engine._lanes.all[0].pool, Account()), Limits())
        except BaseException:
            await engine.close()
            raise
        return engine

    async def close(self) -> None:
        await asyncio.gather(self._rewards.close(), self._runs.close())
        await self._lanes.close()

    def job(self, exam: GradingSpec, answer: Answer, kind: RewardKind) -> RewardJob:
        how = f"{_digest(exam.grader_digest, exam.limits)} {self._place} {kind}"
        return RewardJob(exam, answer, kind, grade_key(how, exam.task.digest, answer.code_digest))

    async def rewards(
        self, jobs: Sequence[RewardJob], owner: str, deadline: float, *, shared: bool = True
    ) -> list[Reward]:
        """`shared` lets a job take the reward of an identical one that is under way."""
        flights = self._rewards if shared else SingleFlight()
        tasks = [flights.hold(job.key, partial(self._reward, job, owner, deadline)) for job in jobs]
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=deadline - asyncio.get_running_loop().time())
            late = "the deadline passed before it was graded"
            return [task.result() if task.done() else missing(job, late) for job, task in zip(jobs, tasks, strict=True)]
        finally:
            for job in jobs:
                flights.release(job.key)

    async def run_code(self, request: RunCodeRequest, limits: Limits, owner: str, deadline: float) -> RunCodeResponse:
        """Raises InfraFault, also at the deadline."""
        loop, key = asyncio.get_running_loop(), json_digest(request.model_dump())

        def attempt() -> Awaitable[RunCodeResponse]:
            return run_once(request, RewardContext(self._lanes, limits, owner, _rank(deadline)))

        task = self._runs.hold(key, partial(self._retried, attempt))
        try:
            await asyncio.wait([task], timeout=deadline - loop.time())
            if not task.done():
                raise InfraFault("the server is too busy to finish this program in time. Ask again.")
            return task.result()
        finally:
            if task.done():
                self._runs.release(key)
            else:
                loop.call_later(_LINGER_SECONDS, self._runs.release, key)

    async def _reward(self, job: RewardJob, owner: str, deadline: float) -> Reward:
        try:
            return await self._retried(partial(self._attempt, job, owner, deadline))
        except InfraFault as fault:
            return missing(job, printable(str(fault)))

    async def _attempt(self, job: RewardJob, owner: str, deadline: float) -> Reward:
        exam, passed, total = job.exam, None, None
        ctx = RewardContext(self._lanes, exam.limits, owner, _rank(deadline), exam.task.files)
        verdict = await exam.grader.grade(exam.task, job.answer, ctx)
        used = Resources(cpu_seconds=round(ctx.usage.cpu_seconds, 4), peak_memory_bytes=ctx.usage.peak_memory_bytes)
        verdict = verdict.model_copy(update={"resources": used})
        reward = verdict.rewards[exam.headline] if verdict.status.is_capability else None
        if job.kind == "fraction" and reward is not None:
            ctx.seconds_left = min(exam.limits.suite_time, _COUNTING_SECONDS)
            passed, total = await cast(CountingGrader, exam.grader).count(exam.task, job.answer, verdict, ctx)
            reward = passed / total
        return Reward(
            reward=reward,
            verdict=verdict,
            passed_tests=passed,
            total_tests=total,
            key=job.key,
            grader_digest=exam.grader_digest,
        )

    async def _retried(self, attempt: Callable[[], Awaitable[T]]) -> T:
        for count in itertools.count(1):
            try:
                return await attempt()
            except InfraFault as error:
                fault = error
            except Exception as error:
                warn("a grader failed", traceback=traceback.format_exc())
                fault = InfraFault(f"the grader failed: {type(error).__name__}: {error}")
            setback = Setback.FAULT if fault.retry else Setback.FATAL
            if is_spent(setback, count):
                break
            metrics.RETRIES.record(1, cause=setback)
            await self._lanes.stop_idle()  # What has killed one box may have killed the others.
            await asyncio.sleep(retry_delay(setback, count - 1))
        raise fault


@lru_cache(64)
def _digest(grader_digest: str, limits: Limits) -> str:
    return json_digest(grader_digest, limits.model_dump())


def _rank(deadline: float) -> int:
    return int(deadline * 1e6)
