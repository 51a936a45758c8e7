"""The boxes, agents and files of one attempt at an agent's task."""

import asyncio
import os
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, TypeVar, cast

from evalplane.control_plane.files import store_for_task
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store.leases import Lease
from evalplane.domain.agents import JUDGE, OTHERS, SOLVER, AgentSpec, Brief
from evalplane.domain.base import canonical_json
from evalplane.domain.boxes import Box, BoxSpec, Egress, EgressDecision
from evalplane.domain.errors import InfraFault
from evalplane.domain.runs import Run
from evalplane.domain.text import MIN_SECRET_LENGTH
from evalplane.domain.traces import Trace
from evalplane.domain.trials import Answer, Verdict
from evalplane.executor.agents import builtin, outside
from evalplane.executor.agents.record import TraceRecorder
from evalplane.executor.agents.replies import RecordedModel, Replies
from evalplane.executor.gateway.gateway import Gateway
from evalplane.executor.gateway.trial_model import TrialModel
from evalplane.executor.person import Person
from evalplane.grading.agents.base import setting_up
from evalplane.sandbox.open_box import open_box
from evalplane.sandbox.tier import Tier
from evalplane.telemetry import spans

_DECISIONS_KEPT = 1000

Made = TypeVar("Made", Answer, Verdict)


@dataclass(frozen=True)
class Site:
    """What a worker's attempts share."""

    run: Run
    storage: Storage
    tier: Tier | None
    gateways: Mapping[str, Gateway]
    room: asyncio.Semaphore  # limits how many attempts hold boxes at once
    person: Person | None


class Workshop:
    def __init__(self, site: Site, lease: Lease, task_id: str, replayed: Replies | None = None) -> None:
        """With `replayed`, agents get the replies that another workshop recorded, and no model is called."""
        self.replies: Replies = defaultdict(deque) if replayed is None else replayed
        self._is_replaying = replayed is not None
        self._site, self._lease, self.sample = site, lease, lease.sample
        self._models: dict[str, TrialModel | Person] = {SOLVER: site.person} if site.person else {}
        self._models |= {role: TrialModel(gateway, lease, task_id) for role, gateway in site.gateways.items()}
        self._boxes: dict[str, Box] = {}
        self._installed: set[int] = set()
        self._records: list[TraceRecorder] = []
        self._decisions: list[EgressDecision] = []
        self._secrets: dict[str, str] = {}
        self._entering = asyncio.Lock()
        self._has_room = False
        self._closing = AsyncExitStack()

    def model(self, role: str) -> TrialModel | Person:
        """A role with no model of its own falls back to the `OTHERS` model, then the solver's. A judge never does."""
        choices = (role,) if role in (JUDGE, SOLVER) else (role, OTHERS, SOLVER)
        model = next((self._models[name] for name in choices if name in self._models), None)
        if not model:
            raise InfraFault(f"this run has no model in the role {role!r}: give --role {role}=MODEL", retry=False)
        return model

    async def box(self, name: str, spec: BoxSpec) -> Box:
        tier = self._site.tier
        if tier is None:
            raise InfraFault("this taskset declared no box", retry=False)
        async with self._entering:
            if not self._has_room:
                await self._closing.enter_async_context(self._site.room)
                self._has_room = True
        pins = agents.images if (agents := self._site.run.manifest.agents) else {}
        spec = replace(spec, image=pins.get(spec.image, spec.image)) if isinstance(spec.image, str) else spec
        with spans.within_attempt("box", {"evalplane.tier": tier.name, "evalplane.box.warm": False}):
            box = await open_box(tier, spec, attempt=self._lease.token, on_egress=self._note_decision)
        self._closing.push_async_callback(box.stop)
        self._boxes[name] = box
        return box

    def started(self, name: str) -> Box | None:
        return self._boxes.get(name)

    def keep(self, name: str, box: Box) -> None:
        self._boxes[name] = box

    async def agent(self, role: str, brief: Brief) -> Trace:
        model, given = self.model(role), self._site.run.manifest.solver.agent or AgentSpec()
        spec = given if role == SOLVER else AgentSpec(max_turns=max(given.max_turns, AgentSpec().max_turns))
        record = next(
            (recorder for recorder in self._records if brief.after and recorder.last_given is brief.after), None
        )
        if record is None:
            self._records.append(record := TraceRecorder(role, spec, model.name))
        record.begin(brief.seconds)
        box = brief.box
        if box:
            await self._prepare(box, spec, brief.egress)
        recorded = RecordedModel(model, role, self.replies, is_replaying=self._is_replaying)
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": spec.name,
            "gen_ai.request.model": model.name,
        }
        with spans.within_attempt(f"invoke_agent {role}", attributes), box.agent_turn() if box else nullcontext():
            if not spec.is_outside:
                await builtin.act(recorded, brief, record)
            elif box and not brief.tools and isinstance(model, TrialModel):
                await outside.act(spec, cast(TrialModel, recorded), brief, box, record)
            else:
                raise InfraFault("an outside agent needs a box, and cannot call a taskset's tools", retry=False)
        record.last_given = record.trace
        return record.last_given

    async def put(self, file: BinaryIO) -> str:
        return await asyncio.to_thread(store_for_task, self._site.storage, self._site.run.id, self._lease.task, file)

    def variable(self, name: str) -> str | None:
        if name not in self._site.run.spec.pass_env:
            return None
        value = os.environ.get(name)
        if value is None:
            raise InfraFault(f"--pass-env names {name}, which is not set where the worker runs", retry=False)
        self._secrets[name] = value
        return value

    def completed(self, made: Made) -> Made:
        """Adds the traces and egress decisions since the last call, and redacts the values of passed variables."""
        traces, decisions = tuple(record.trace for record in self._records), tuple(self._decisions)
        self._records, self._decisions = [], []
        update: dict[str, object] = {"traces": traces, "egress": decisions}
        if isinstance(made, Answer):
            update["flags"] = _flags(made, traces)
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

    async def _prepare(self, box: Box, spec: AgentSpec, egress: Egress) -> None:
        if spec.is_outside and id(box) not in self._installed:
            with setting_up():
                await outside.install(spec, box)
            self._installed.add(id(box))
        await box.set_egress(egress)

    def _note_decision(self, decision: EgressDecision) -> None:
        if len(self._decisions) < _DECISIONS_KEPT:
            self._decisions.append(decision)


def _flags(answer: Answer, traces: tuple[Trace, ...]) -> tuple[str, ...]:
    raised = (flag for trace in traces if trace.role == SOLVER for flag in trace.flags)
    return tuple(dict.fromkeys((*answer.flags, *raised)))
