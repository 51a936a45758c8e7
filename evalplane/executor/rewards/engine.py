"""Turns answers into rewards. A fault is retried as the failure table says, and is then a missing reward."""

import asyncio
import itertools
import socket
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self, cast

from evalplane import __version__
from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput, InfraFault, StopRun
from evalplane.domain.failures import Setback, Status, is_spent, retry_delay
from evalplane.domain.limits import Limits
from evalplane.domain.rewards import Grading, Reward, RewardKind
from evalplane.domain.run_code import RunCodeRequest, RunCodeResponse
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.domain.shared_tasks import SharedTasks, SingleFlight
from evalplane.domain.text import printable
from evalplane.domain.trials import Answer, Resources, Task, Verdict, grade_key
from evalplane.executor.rewards.context import FetchFile, Placement, RewardContext, RewardLanes
from evalplane.executor.rewards.run_code import run_once
from evalplane.grading.context import CountingGrader, Grader
from evalplane.grading.graders import with_rewards
from evalplane.grading.jobs import program_answer
from evalplane.grading.taskset import Taskset
from evalplane.sandbox.pool import Account, Boxes
from evalplane.sandbox.proof import prove
from evalplane.sandbox.tier import Tier
from evalplane.telemetry.logs import warn

DEADLINE_PASSED = "the deadline passed before it was graded"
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
    runtime: Runtime = DEFAULT_RUNTIME
    taskset: Taskset[Any] | None = None  # None for a request's own tests

    @classmethod
    def from_taskset(cls, taskset: Taskset[Any], task: Task, grader: Grader, limits: Limits) -> Self:
        return cls(task, grader, limits, taskset.grader_digest, taskset.reward_names[-1], taskset.runtime, taskset)

    @cached_property
    def digest(self) -> str:
        """Of the grader and the limits. A declared runtime is part of its taskset's grader digest."""
        return _digest(self.grader_digest, self.limits)

    def key(self, code_digest: str, kind: RewardKind, tier: str, runtime_digest: str) -> str:
        return grade_key(f"{self.digest} {tier} {runtime_digest} {kind}", self.task.digest, code_digest)


@dataclass(frozen=True)
class RewardJob:
    spec: GradingSpec
    answer: Answer
    kind: RewardKind
    key: str


def missing(reason: str, key: str = "", grader_digest: str | None = None) -> Reward:
    verdict = Verdict(status=Status.INFRA_ERROR, reason=reason)
    return Reward(reward=None, verdict=verdict, key=key, grader_digest=grader_digest)


def as_fault(error: Exception) -> InfraFault:
    """Call this while handling the error."""
    if isinstance(error, InfraFault):
        return error
    warn("a grader failed", traceback=traceback.format_exc())
    return InfraFault(f"the grader failed: {type(error).__name__}: {error}")


class RewardEngine:
    """Belongs to the event loop that opened it. Deadlines use that loop's clock, and the earliest goes first."""

    def __init__(self, make_tier: Callable[[Runtime], Tier], slots: int) -> None:
        self._make_tier, self._slots = make_tier, slots
        self._lanes: dict[Runtime, RewardLanes] = {}
        self._gradings: dict[Runtime, Grading] = {}
        self._opening = SharedTasks[RewardLanes]()
        self._rewards = SingleFlight[Reward]()

    @classmethod
    async def open(cls, make_tier: Callable[[Runtime], Tier], slots: int) -> Self:
        """Raises StopRun, with the cause and the fix, unless a known program runs as the tier promises."""
        engine = cls(make_tier, slots)
        await engine._open_lanes(DEFAULT_RUNTIME)
        return engine

    async def close(self) -> None:
        await self._rewards.close()
        await self._opening.close()
        await asyncio.gather(*(lanes.close() for lanes in self._lanes.values()))

    async def stop_idle(self) -> None:
        """Call this after a fault. What has killed one box may have killed the others."""
        for lanes in list(self._lanes.values()):
            await lanes.stop_idle()

    def grading(self, runtime: Runtime = DEFAULT_RUNTIME) -> Grading:
        return self._gradings[runtime]

    def job(self, spec: GradingSpec, answer: Answer, kind: RewardKind) -> RewardJob:
        place = self.grading()
        return RewardJob(spec, answer, kind, spec.key(answer.code_digest, kind, place.tier, place.runtime_digest))

    async def rewards(self, jobs: Sequence[RewardJob], deadline: float) -> list[Reward]:
        """Grades with retries, for a caller without a router. Identical jobs under way share one reward."""
        tasks = [self._rewards.hold(job.key, partial(self._retried, job, Placement("", deadline))) for job in jobs]
        try:
            if tasks:
                await asyncio.wait(tasks, timeout=deadline - asyncio.get_running_loop().time())
            return [
                task.result() if task.done() else missing(DEADLINE_PASSED, job.key, job.spec.grader_digest)
                for job, task in zip(jobs, tasks, strict=True)
            ]
        finally:
            for job in jobs:
                self._rewards.release(job.key)

    async def run_code(self, request: RunCodeRequest, limits: Limits, placement: Placement) -> RunCodeResponse:
        runtime = Runtime.named(request.language)
        return await run_once(request, RewardContext(await self._lanes_for(runtime), limits, placement, (), runtime))

    async def _lanes_for(self, runtime: Runtime) -> RewardLanes:
        """An installation can outlast a request's deadline, so it goes on when its callers give up."""
        if runtime in self._lanes:
            return self._lanes[runtime]
        try:
            return await self._opening.get(runtime, partial(self._open_lanes, runtime))
        except (BadInput, StopRun) as error:
            raise InfraFault(str(error), retry=False) from None

    async def _open_lanes(self, runtime: Runtime) -> RewardLanes:
        tier = await asyncio.to_thread(self._make_tier, runtime)
        info, lanes = await asyncio.to_thread(tier.runtime_info), RewardLanes(tier, self._slots, runtime.preload)
        try:
            await prove(Boxes(lanes.all[0].pool, Account()), Limits())
        except BaseException:
            await lanes.close()
            raise
        self._lanes[runtime] = lanes
        self._gradings[runtime] = Grading(
            version=__version__,
            host=socket.gethostname(),
            tier=tier.name,
            python=info.python,
            runtime_digest=info.digest,
        )
        return lanes

    async def attempt(self, job: RewardJob, placement: Placement, fetch_file: FetchFile | None = None) -> Reward:
        spec, passed, total = job.spec, None, None
        lanes = await self._lanes_for(spec.runtime)
        ctx = RewardContext(lanes, spec.limits, placement, spec.task.files, spec.runtime, fetch_file)
        verdict = await spec.grader.grade(spec.task, job.answer, ctx)
        used = Resources(cpu_seconds=round(ctx.usage.cpu_seconds, 4), peak_memory_bytes=ctx.usage.peak_memory_bytes)
        verdict = verdict.model_copy(update={"resources": used})
        if verdict.status.is_capability and spec.headline not in verdict.rewards:
            verdict = with_rewards(verdict, [spec.headline])
        reward = verdict.rewards[spec.headline] if verdict.status.is_capability else None
        if job.kind == "fraction" and reward is not None and verdict.status is not Status.SCORED:
            ctx.seconds_left = min(spec.limits.suite_time, _COUNTING_SECONDS)
            passed, total = await _count_tests(job, verdict, ctx)
            reward = passed / total
        return Reward(
            reward=reward,
            verdict=verdict,
            passed_tests=passed,
            total_tests=total,
            key=job.key,
            grader_digest=spec.grader_digest,
        )

    async def _retried(self, job: RewardJob, placement: Placement) -> Reward:
        for count in itertools.count(1):
            try:
                return await self.attempt(job, placement)
            except Exception as error:
                fault = as_fault(error)
            setback = Setback.FAULT if fault.retry else Setback.FATAL
            if is_spent(setback, count):
                break
            await self.stop_idle()
            await asyncio.sleep(retry_delay(setback, count - 1))
        return missing(printable(str(fault)), job.key, job.spec.grader_digest)


async def _count_tests(job: RewardJob, verdict: Verdict, ctx: RewardContext) -> tuple[int, int]:
    """For a taskset's own `grade`, the tests are those that its verdict names, or else those that it ran."""
    if isinstance(job.spec.grader, CountingGrader):
        return await job.spec.grader.count(job.spec.task, job.answer, verdict, ctx)
    counts = [(int(test.status == "passed"), 1) for test in verdict.tests if test.status != "skipped"]
    for finished, own in () if counts else ctx.finished_jobs:
        task, grader = ctx.lanes.jobs.prepare(finished.tests, finished.runtime, finished.limits, finished.language)
        answer = program_answer(finished.program)
        counts.append(await cast(CountingGrader, grader).count(task, answer, own, replace(ctx, limits=finished.limits)))
    passed, total = sum(count[0] for count in counts), max(1, sum(count[1] for count in counts))
    if verdict.status is Status.PASSED:
        return total, total
    return 0 if passed == total else passed, total  # It failed for another reason than its tests.


@lru_cache(64)
def _digest(grader_digest: str, limits: Limits) -> str:
    return json_digest(grader_digest, limits.model_dump())
