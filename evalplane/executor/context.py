"""The Context of one attempt: its warm programs, boxes, models, agents and files."""

import asyncio
import copy
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, BinaryIO, Self, TypeVar

from evalplane.control_plane.files import open_file, store_for_task
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import shared_results
from evalplane.control_plane.store.leases import Lease
from evalplane.domain.agents import JUDGE, OTHERS, SOLVER, AgentInput, AgentSpec
from evalplane.domain.base import canonical_json, json_digest
from evalplane.domain.boxes import Box, BoxSpec, EgressDecision
from evalplane.domain.datasets import Cache
from evalplane.domain.errors import InfraFault, StopRun
from evalplane.domain.programs import Cases, Outcome, Runnable
from evalplane.domain.rewards import GradingJob
from evalplane.domain.runs import Run
from evalplane.domain.text import MIN_SECRET_LENGTH
from evalplane.domain.traces import Trace
from evalplane.domain.trials import Answer, Task, Verdict
from evalplane.executor.person import Person
from evalplane.executor.task_files import TaskFiles
from evalplane.grading.context import Context
from evalplane.grading.jobs import JobRunner
from evalplane.sandbox.pool import Boxes, Pools
from evalplane.sandbox.runner import Usage
from evalplane.sandbox.tier import Overlay
from evalplane.telemetry import instruments

if TYPE_CHECKING:  # The modules for models, agents and full boxes are slow to import, and many runs need none.
    from evalplane.executor.agents.sessions import AgentSessions, Replies
    from evalplane.executor.gateway.gateway import Gateway
    from evalplane.executor.gateway.trial_model import TrialModel

_ONCE_POLL_SECONDS = 0.05
_MAX_EGRESS_DECISIONS = 1000

Made = TypeVar("Made", Answer, Verdict)


@dataclass
class Progress:
    claimed_at: float = field(default_factory=time.monotonic)
    wants_box: bool = False  # It waits for a warm box, and would lose no work if it went back to the queue.
    had_box: bool = False
    has_agent_slot: bool = False

    def take_box(self) -> None:
        self.had_box = True


@dataclass
class RunResources:
    """What a worker's attempts at one run share."""

    run: Run
    storage: Storage
    files: TaskFiles
    boxes: Boxes | None
    gateways: Mapping[str, "Gateway"]
    agent_slots: asyncio.Semaphore  # limits how many attempts hold full boxes at once
    person: Person | None
    pools: Pools | None
    jobs: JobRunner = field(default_factory=JobRunner)


class AttemptContext(Context):
    def __init__(
        self, shared: RunResources, lease: Lease, task: Task, progress: Progress, replayed: "Replies | None" = None
    ) -> None:
        """With `replayed`, agents get the replies that another context recorded, and no model is called."""
        self._shared, self._manifest, self._progress, self._replayed = shared, shared.run.manifest, progress, replayed
        self.lease, self.task, self.sample = lease, task, lease.sample
        self.limits, self.runtime = self._manifest.limits, self._manifest.runtime.declared
        self.usage, self.builds = Usage(), {}
        self.has_records = False  # It has started an agent or a full box, whose traces and decisions are kept.
        self._rank = lease.trial  # The lowest gets the next free box.
        self._models: dict[str, TrialModel] = {}
        self._live_box: Box | None = None
        self._decisions: list[EgressDecision] = []
        self._secrets: dict[str, str] = {}
        self._volumes: dict[str, str] = {}  # the tier's name for each
        self._taking_slot = asyncio.Lock()
        self._closing = AsyncExitStack()

    async def run_job(self, job: GradingJob) -> Verdict:
        return await self._shared.jobs.run(job, self if job.limits == self.limits else self._with(limits=job.limits))

    async def execute(self, program: Runnable, cases: Cases) -> AsyncGenerator[Outcome, None]:
        boxes = self._shared.boxes
        if boxes is None:
            raise InfraFault("this worker has no boxes", retry=False)
        self._progress.wants_box = not self.has_records
        async with aclosing(boxes.execute(program, cases, self.usage, self._rank, self._progress.take_box)) as run:
            async for outcome in run:
                yield outcome

    async def open(self, digest: str) -> BinaryIO:
        storage = self._shared.storage
        return await self._shared.files.open(digest, lambda wanted: asyncio.to_thread(open_file, storage, wanted))

    async def store(self, file: BinaryIO) -> str:
        return await asyncio.to_thread(store_for_task, self._shared.storage, self._shared.run.id, self.lease.task, file)

    async def once(self, key: str, make: Callable[[Context], Awaitable[bytes]]) -> bytes:
        # The candidate is not charged for this work. It goes first, since all of the task's trials wait for it.
        maker = self._with(usage=Usage(), _rank=-1)
        manifest, database = self._manifest, self._shared.storage.database
        if manifest.own_references:
            return await make(maker)
        key = json_digest(key, self.task.digest, manifest.grader_digest, manifest.runtime.digest)
        if manifest.tier != "namespace":  # Timings and trust differ between tiers.
            key = json_digest(key, manifest.tier)
        while True:
            found = await asyncio.to_thread(
                shared_results.read_or_reserve, database, key, self.task.digest, self.lease.token
            )
            if isinstance(found, bytes):
                return found
            if found:
                data = await make(maker)
                await asyncio.to_thread(shared_results.fill, database, key, data, maker.usage.cpu_seconds)
            else:
                await asyncio.sleep(_ONCE_POLL_SECONDS)

    async def box(self, spec: BoxSpec) -> Box:
        from evalplane.sandbox.layers import LayerStore
        from evalplane.sandbox.open_box import open_box

        agents, boxes = self._manifest.agents, self._shared.boxes
        if not (agents and agents.has_boxes and boxes):
            raise InfraFault("this taskset declared no box: set `box` or `grading_box`", retry=False)
        self.has_records, tier = True, boxes.pool.tier
        async with self._taking_slot:
            if not self._progress.has_agent_slot:
                await self._closing.enter_async_context(self._shared.agent_slots)
                self._progress.has_agent_slot = True
            for name in {mount.volume for mount in spec.mounts} - {*self._volumes}:
                self._volumes[name] = await self._closing.enter_async_context(tier.volume(self.lease.token))
        spec = replace(spec, mounts=[replace(mount, volume=self._volumes[mount.volume]) for mount in spec.mounts])
        if isinstance(spec.image, str):
            spec = replace(spec, image=agents.images.get(spec.image, spec.image))
        with instruments.within_attempt("box", {"evalplane.tier": tier.name, "evalplane.box.warm": False}):
            overlays: Sequence[Overlay] = ()
            if spec.layer:
                overlays = await self._closing.enter_async_context(LayerStore(self.cache).use(spec.layer, tier))
            box = await open_box(tier, spec, attempt=self.lease.token, on_egress=self._note_decision, overlays=overlays)
        self._closing.push_async_callback(box.stop)
        return box

    @property
    def runs_images(self) -> bool:
        return self._shared.boxes is not None and self._shared.boxes.pool.tier.runs_images

    @property
    def has_volumes(self) -> bool:
        return self._shared.boxes is not None and self._shared.boxes.pool.tier.has_volumes

    @property
    def cache(self) -> Cache:
        boxes = self._shared.boxes
        return (boxes.pool.tier.cache if boxes else None) or super().cache

    def live_box(self) -> Box | None:
        return self._live_box

    def set_live_box(self, box: Box) -> None:
        self._live_box = box

    def model(self, role: str) -> "TrialModel | Person":
        """A role with no model of its own falls back to the `OTHERS` model, then the solver's. A judge never does."""
        from evalplane.executor.gateway.trial_model import TrialModel

        gateways, person = self._shared.gateways, self._shared.person
        for name in (role,) if role in (JUDGE, SOLVER) else (role, OTHERS, SOLVER):
            if name in gateways:
                if name not in self._models:
                    self._models[name] = TrialModel(gateways[name], self.lease, self.task.id)
                return self._models[name]
            if name == SOLVER and person:
                return person
        raise InfraFault(f"this run has no model in the role {role!r}: give --role {role}=MODEL", retry=False)

    @cached_property
    def sessions(self) -> "AgentSessions":
        from evalplane.executor.agents.sessions import AgentSessions

        prices = self._manifest.agents.prices if self._manifest.agents else None
        return AgentSessions(self._manifest.solver.agent or AgentSpec(), prices, self._agents_own_box, self._replayed)

    async def _agents_own_box(self) -> Box:
        from evalplane.executor.agents.mini_swe_agent import RUNTIME
        from evalplane.sandbox.open_box import open_box

        agents, pools = self._manifest.agents, self._shared.pools
        if not (pools and agents and agents.agent_runtime == RUNTIME):
            raise StopRun("this worker has another version of the run's agent. Give every machine the same evalplane.")
        pool, _ = await pools.open(self._manifest.tier, RUNTIME)
        box = await open_box(pool.tier, BoxSpec(), attempt=self.lease.token, on_egress=lambda _: None)
        self._closing.push_async_callback(box.stop)
        return box

    async def agent(self, role: str, brief: AgentInput) -> Trace:
        self.has_records = True
        return await self.sessions.run(role, self.model(role), brief)

    def variable(self, name: str) -> str | None:
        if name not in self._shared.run.spec.pass_env:
            return None
        value = os.environ.get(name)
        if value is None:
            raise InfraFault(f"--pass-env names {name}, which is not set where the worker runs", retry=False)
        self._secrets[name] = value
        return value

    def with_records(self, made: Made) -> Made:
        """Adds the traces and egress decisions since the last call, and redacts the values of passed variables."""
        if self.has_records:
            traces: tuple[Trace, ...] = self.sessions.take_traces()
            decisions = tuple(self._decisions)
            self._decisions.clear()
            update: dict[str, object] = {"traces": traces, "egress": decisions}
            if isinstance(made, Answer):
                update["flags"] = with_solvers_flags(made, traces)
            made = made.model_copy(update=update)
        if not self._secrets:
            return made
        # Artifact names are not redacted, since the task looks its files up by name.
        update = {"files": made.files} if isinstance(made, Answer) else {}
        return type(made).from_bytes(self.redacted(made.to_bytes().decode())).model_copy(update=update)

    def redacted(self, text: str) -> str:
        for name, value in self._secrets.items():
            for spelling in (value, canonical_json(value).decode()[1:-1]) if len(value) >= MIN_SECRET_LENGTH else ():
                text = text.replace(spelling, f"[{name}]")
        return text

    async def close(self) -> None:
        await self._closing.aclose()

    def _with(self, **changes: object) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def _note_decision(self, decision: EgressDecision) -> None:
        if len(self._decisions) < _MAX_EGRESS_DECISIONS:
            self._decisions.append(decision)


def with_solvers_flags(answer: Answer, traces: tuple[Trace, ...]) -> tuple[str, ...]:
    raised = (flag for trace in traces if trace.role == SOLVER for flag in trace.flags)
    return tuple(dict.fromkeys((*answer.flags, *raised)))
