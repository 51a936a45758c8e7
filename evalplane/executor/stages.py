"""Runs one attempt at a stage of a trial, handles its faults, and returns what is to be committed."""

import asyncio
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from evalplane.control_plane.artifacts import Ref
from evalplane.control_plane.store import runs, setbacks
from evalplane.control_plane.store.commits import Failed, Graded, Solved
from evalplane.control_plane.store.leases import Lease
from evalplane.control_plane.store.results import CacheHit
from evalplane.domain.agents import SOLVER
from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import BoxLost, DamagedArtifact, EvalplaneError, InfraFault, StopRun, Withdrawn
from evalplane.domain.failures import Setback, Status, is_spent
from evalplane.domain.runs import Run, SolverSpec
from evalplane.domain.trials import Answer, Stage, Task, TrialName, Verdict, grade_key
from evalplane.executor.context import AttemptContext, Progress, RunResources
from evalplane.executor.lost_boxes import LOST_ONCE, lost_box_verdict, out_of_memory_verdict
from evalplane.executor.task_files import TaskFiles
from evalplane.executor.worker_resources import WorkerResources
from evalplane.grading.context import Solver
from evalplane.grading.graders import grader_for
from evalplane.grading.registry import load_taskset
from evalplane.grading.solvers import ExtractionFault, solver_for
from evalplane.sandbox.pool import Boxes

if TYPE_CHECKING:
    from evalplane.executor.agents.sessions import Replies
    from evalplane.executor.gateway.gateway import Gateway

# A task's trials are next to each other in the queue, except a model's, which go round by round.
_GRADERS_KEPT, _GRADERS_KEPT_FOR_A_MODEL = 32, 512


@dataclass(frozen=True)
class NewAnswer:
    token: int
    answer: Answer
    grade_key: str

    def artifacts(self) -> list[bytes]:
        return [self.answer.to_bytes()]

    def stored(self, refs: Iterator[str]) -> Solved:
        return Solved(self.token, next(refs), self.grade_key)


@dataclass(frozen=True)
class NewVerdict:
    token: int
    verdict: Verdict
    cached_from: TrialName | None = None
    answer: Answer | None = None  # where one attempt has both solved and graded

    def artifacts(self) -> list[bytes]:
        return [record.to_bytes() for record in (self.answer, self.verdict) if record]

    def stored(self, refs: Iterator[str]) -> Graded:
        answer = next(refs) if self.answer else None
        return Graded(self.token, self.verdict, next(refs), self.cached_from, answer)


Product = NewAnswer | NewVerdict | Failed


def fault_verdict(fault: EvalplaneError) -> Verdict:
    """The verdict for a fault that ends its trial."""
    reason, _, details = str(fault).partition("\n")
    status = Status.CANCELLED if isinstance(fault, Withdrawn) else Status.INFRA_ERROR
    return Verdict(status=status, reason=reason, logs={"error": details} if details else {})


class Stages:
    def __init__(
        self, run: Run, resources: WorkerResources, boxes: Boxes | None, gateways: Mapping[str, "Gateway"]
    ) -> None:
        self._run, self._storage, person = run, resources.storage, resources.person
        self._shared = RunResources(
            run,
            self._storage,
            TaskFiles(),
            boxes,
            gateways,
            resources.agent_slots,
            person,
            resources.pools,
        )
        if run.manifest.solver.kind == "person" and not person:
            raise StopRun(f"run {run.id} was played by a person. Play the task again, with `evalplane play`.")
        self._taskset = taskset = load_taskset(run.manifest.taskset, run.manifest.options)
        if taskset.grader_digest != run.manifest.grader_digest:
            raise StopRun(
                f"run {run.id} was started with another version of the grader than this worker has. "
                "Give every machine the same version of evalplane, and resume it."
            )
        solver, grader = solver_for(taskset, run.manifest.solver), partial(grader_for, taskset)
        self._solver = person.solver(solver) if person else solver
        self._grader = lru_cache(_GRADERS_KEPT_FOR_A_MODEL if SOLVER in gateways else _GRADERS_KEPT)(
            partial(person.grader, grader) if person else grader
        )
        self._tasks = runs.tasks(self._storage.database, run.id)
        self._last_task: tuple[int, Task] | None = None
        self._grading_digest = run.manifest.grading_digest

    async def attempt(self, lease: Lease, cached: CacheHit | None, progress: Progress) -> Product:
        try:
            if cached and (verdict := await self._cached_verdict(cached)):
                return NewVerdict(lease.token, verdict, cached.origin)
            return await self._perform(lease, progress)
        except StopRun:
            raise
        except Withdrawn as leaving:
            return NewVerdict(lease.token, fault_verdict(leaving))
        except InfraFault as fault:
            if isinstance(fault, DamagedArtifact):
                await asyncio.to_thread(runs.mark_damaged, self._storage.database, self._run.id, str(fault))
            return Failed(lease.token, Setback.FAULT if fault.retry else Setback.FATAL, str(fault))
        except Exception as error:
            return Failed(lease.token, Setback.FAULT, f"{type(error).__name__}: {error}\n{traceback.format_exc()}")

    async def _perform(self, lease: Lease, progress: Progress) -> Product:
        solver = self._run.manifest.solver
        if lease.stage == Stage.SOLVE and solver.kind in ("run", "samples"):
            source = f"run {solver.run_id}" if solver.run_id else "the samples file"
            raise InfraFault(f"{source} has no answer for this trial", retry=False)
        ctx = AttemptContext(self._shared, lease, await self._task(lease.task), progress)
        stored = None if lease.stage == Stage.SOLVE else Answer.from_bytes(await self._read(str(lease.answer)))
        if stored and stored.unfinished:
            raise InfraFault(stored.logs.get("error", "the answer is unfinished"), retry=False)
        if stored and not self._run.manifest.grades:
            return NewVerdict(lease.token, Verdict(status=Status.UNGRADED, reason="--no-grade was given"))
        try:
            return await self._solve_or_grade(ctx, stored and stored.without_extra(), progress)
        except InfraFault as fault:
            fault.args = (ctx.redacted(str(fault)),)
            raise
        finally:
            await ctx.close()

    async def _solve_or_grade(self, ctx: AttemptContext, stored: Answer | None, progress: Progress) -> Product:
        """An attempt at the solve stage also grades, if the grader needs the solver's live box."""
        answer, token, manifest = stored, ctx.lease.token, self._run.manifest
        try:
            if answer is None:
                answer = ctx.with_records(await self._solver.solve(ctx.task, ctx))
                if not (ctx.has_records and self._grader(ctx.task).needs == "live_box"):
                    return NewAnswer(
                        token, answer, grade_key(self._grading_digest, ctx.task.digest, answer.code_digest)
                    )
            grader = self._grader(ctx.task)
            verdict = await grader.grade(ctx.task, answer, ctx)
        except ExtractionFault as fault:
            answer, verdict = answer or ctx.with_records(fault.answer), fault_verdict(fault)
        except (BoxOutOfMemory, InfraFault) as fault:
            verdict = await self._verdict_after(fault, ctx, stored)
        update: dict[str, object] = {}
        if verdict.status.is_capability and (stored is None or self._grader(ctx.task).needs == "model"):
            update["recorded"] = True
        if progress.had_box:
            update["resources"] = ctx.usage.resources
        if answer is None:
            answer = ctx.with_records(
                Answer(text=None, code="", unfinished=True, by_person=manifest.solver.kind == "person")
            )
        return NewVerdict(token, ctx.with_records(verdict.model_copy(update=update)), answer=None if stored else answer)

    async def _verdict_after(
        self, fault: BoxOutOfMemory | InfraFault, ctx: AttemptContext, stored: Answer | None
    ) -> Verdict:
        """Raises the fault again, unless it ends the trial and there are traces or a traceback to keep with it."""
        if isinstance(fault, BoxOutOfMemory):
            if not ctx.has_records:
                raise fault
            return out_of_memory_verdict(fault, self._run.manifest.rewards)
        if isinstance(fault, BoxLost) and fault.retry and ctx.has_records:
            await ctx.close()
            database, trial = self._storage.database, ctx.lease.trial
            earlier = await asyncio.to_thread(setbacks.count_faults, database, self._run.id, trial, LOST_ONCE)
            return await lost_box_verdict(
                fault,
                self._run.manifest.rewards,
                partial(self._repeat, ctx, self._solver, stored, ctx.sessions.replies),
                partial(self._repeat, ctx, solver_for(self._taskset, SolverSpec(kind="nop")), None, defaultdict(deque)),
                is_last_try=is_spent(Setback.FAULT, earlier + 1),
            )
        if fault.retry or isinstance(fault, DamagedArtifact) or not (ctx.has_records or "\n" in str(fault)):
            raise fault
        return fault_verdict(fault)

    async def _repeat(self, first: AttemptContext, solver: Solver, stored: Answer | None, replies: "Replies") -> None:
        """Repeats the attempt in fresh boxes without calling the model."""
        ctx = AttemptContext(self._shared, first.lease, first.task, Progress(), replies)
        try:
            answer = stored or ctx.with_records(await solver.solve(ctx.task, ctx))
            await self._grader(ctx.task).grade(ctx.task, answer, ctx)
        finally:
            await ctx.close()

    async def _task(self, position: int) -> Task:
        """Caches the last task and its digest, since verifying a large task for each trial costs more than grading."""
        if self._last_task is None or self._last_task[0] != position:
            stored = self._tasks[position]
            self._last_task = position, Task(stored.task_id, await self._read(stored.artifact))
        return self._last_task[1]

    async def _cached_verdict(self, hit: CacheHit) -> Verdict | None:
        try:
            return Verdict.from_bytes(await self._read(hit.verdict))
        except DamagedArtifact:  # The cached verdict's run was deleted or damaged, so treat it as a miss.
            return None

    async def _read(self, text: str) -> bytes:
        ref, artifacts = Ref.parse(text), self._storage.artifacts
        return artifacts.get(ref) if artifacts.holds(ref) else await asyncio.to_thread(artifacts.get, ref)
