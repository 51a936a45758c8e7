"""Runs one attempt at a stage, and handles its faults."""

import asyncio
import traceback
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from evalplane.control_plane.artifacts import Ref
from evalplane.control_plane.store import runs
from evalplane.control_plane.store.commits import Failed
from evalplane.control_plane.store.leases import Lease
from evalplane.control_plane.store.results import CacheHit
from evalplane.domain.errors import DamagedArtifact, InfraFault, StopRun, Withdrawn
from evalplane.domain.failures import Setback
from evalplane.domain.runs import Run, grade_key
from evalplane.domain.trials import Answer, Resources, Stage, Task, Verdict
from evalplane.executor.context import AttemptContext, Progress
from evalplane.executor.products import NewAnswer, NewVerdict, Product, fault_verdict
from evalplane.executor.task_files import TaskFiles
from evalplane.executor.worker_resources import WorkerResources
from evalplane.grading.registry import load_taskset
from evalplane.sandbox.pool import Boxes

if TYPE_CHECKING:
    from evalplane.executor.agents.workshop import Site
    from evalplane.executor.gateway.gateway import Gateway


# A task's trials are next to each other in the queue, except a model's, which go round by round.
_GRADERS_KEPT, _GRADERS_KEPT_FOR_A_MODEL = 32, 512


class Stages:
    def __init__(
        self,
        run: Run,
        worker_resources: WorkerResources,
        boxes: Boxes | None,
        gateway: "Gateway | None",
        site: "Site | None" = None,
    ) -> None:
        self._run, self._boxes, self._gateway, self._site = run, boxes, gateway, site
        self._storage = storage = worker_resources.storage
        self._person = worker_resources.person
        if run.manifest.solver.kind == "person" and not self._person:
            raise StopRun(f"run {run.id} was played by a person. Play the task again, with `evalplane play`.")
        taskset = load_taskset(run.manifest.taskset, run.manifest.options)
        if taskset.grader_digest != run.manifest.grader_digest:
            raise StopRun(
                f"run {run.id} was started with another version of the grader than this worker has. "
                "Give every machine the same version of evalplane, and resume it."
            )
        solver = taskset.solver(run.manifest.solver)
        self._solver = self._person.solver(solver) if self._person else solver
        self._tasks = runs.tasks(storage.database, run.id)
        self._grader = lru_cache(_GRADERS_KEPT_FOR_A_MODEL if gateway else _GRADERS_KEPT)(
            partial(self._person.grader, taskset.grader) if self._person else taskset.grader
        )
        self._files = TaskFiles(storage)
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
        task = await self._task(lease.task)
        manifest = self._run.manifest
        ctx = AttemptContext(manifest, self._storage, self._files, self._boxes, lease, task, progress, self._gateway)
        ctx.person = self._person
        if lease.stage == Stage.SOLVE and (source := manifest.solver.run_id):
            raise InfraFault(f"run {source} has no answer for this trial", retry=False)
        answer = None if lease.stage == Stage.SOLVE else Answer.from_bytes(await self._read(str(lease.answer)))
        if self._site:
            from evalplane.executor.agents.attempt import in_a_workshop  # Its HTTP server is slow to import.

            made = await in_a_workshop(self._site, ctx, self._solver, self._grader(task), answer)
            return self._new_answer(ctx, made) if isinstance(made, Answer) else made
        if answer is None:
            return self._new_answer(ctx, await self._solver.solve(task, ctx))
        verdict = await self._grader(task).grade(task, answer, ctx)
        if not progress.had_box:
            return NewVerdict(lease.token, verdict)
        resources = Resources(
            cpu_seconds=round(ctx.usage.cpu_seconds, 4), peak_memory_bytes=ctx.usage.peak_memory_bytes
        )
        return NewVerdict(lease.token, verdict.model_copy(update={"resources": resources}))

    def _new_answer(self, ctx: AttemptContext, answer: Answer) -> NewAnswer:
        return NewAnswer(ctx.lease.token, answer, grade_key(self._grading_digest, ctx.task.digest, answer.code_digest))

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
