"""Runs the agents of one attempt. It keeps their model's replies, so that their actions can be repeated for free."""

from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, cast

from evalplane.domain.agents import SOLVER, AgentInput, AgentSpec
from evalplane.domain.boxes import Box, Egress
from evalplane.domain.errors import InfraFault
from evalplane.domain.models import Api, ModelCall, ModelRequest
from evalplane.domain.traces import Trace
from evalplane.executor.agents import builtin, outside
from evalplane.executor.agents.record import TraceRecorder
from evalplane.executor.gateway.relay import Relayed
from evalplane.executor.gateway.trial_model import TrialModel
from evalplane.executor.person import Person
from evalplane.grading.agents.controls import as_setup_fault
from evalplane.telemetry import instruments

# Replies are queued by role and conversation, not keyed by request, since a command's output varies between runs.
Replies = defaultdict[tuple[str, object], deque[Any]]


class AgentSessions:
    def __init__(self, solver: AgentSpec, replayed: Replies | None) -> None:
        """With `replayed`, agents get the replies that another attempt recorded, and no model is called."""
        self.replies: Replies = defaultdict(deque) if replayed is None else replayed
        self._solver, self._is_replaying = solver, replayed is not None
        self._installed: set[int] = set()
        self._records: list[TraceRecorder] = []

    async def run(self, role: str, model: TrialModel | Person, brief: AgentInput) -> Trace:
        spec = (
            self._solver if role == SOLVER else AgentSpec(max_turns=max(self._solver.max_turns, AgentSpec().max_turns))
        )
        record = next((earlier for earlier in self._records if brief.after and earlier.last_given is brief.after), None)
        if record is None:
            record = TraceRecorder(role, spec, model.name)
            self._records.append(record)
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
        with instruments.within_attempt(f"invoke_agent {role}", attributes), box.agent_turn() if box else nullcontext():
            if not spec.is_outside:
                await builtin.act(recorded, brief, record)
            elif box and not brief.tools and isinstance(model, TrialModel):
                await outside.act(spec, cast(TrialModel, recorded), brief, box, record)
            else:
                raise InfraFault("an outside agent needs a box, and cannot call a taskset's tools", retry=False)
        record.last_given = record.trace
        return record.last_given

    def take_traces(self) -> tuple[Trace, ...]:
        records, self._records = self._records, []
        return tuple(record.trace for record in records)

    async def _prepare(self, box: Box, spec: AgentSpec, egress: Egress) -> None:
        if spec.is_outside and id(box) not in self._installed:
            with as_setup_fault():
                await outside.install(spec, box)
            self._installed.add(id(box))
        await box.set_egress(egress)


class RecordedModel:
    def __init__(self, model: TrialModel | Person, role: str, replies: Replies, *, is_replaying: bool) -> None:
        self._model, self._role, self._replies, self._is_replaying = model, role, replies, is_replaying
        self.name = model.name

    async def complete(self, request: ModelRequest) -> ModelCall:
        if self._is_replaying:
            return cast(ModelCall, self._next(request.variant))
        call = await self._model.complete(request)
        self._replies[self._role, request.variant].append(_without_request(call))
        return call

    async def relay(self, api: Api, given: dict[str, Any], headers: Mapping[str, str]) -> Relayed:
        if self._is_replaying:
            return cast(Relayed, self._next(api))
        relayed = await cast(TrialModel, self._model).relay(api, given, headers)
        self._replies[self._role, api].append(relayed._replace(call=_without_request(relayed.call)))
        return relayed

    def _next(self, conversation: object) -> object:
        kept = self._replies[self._role, conversation]
        if not kept:
            raise InfraFault("the model's replies have all been repeated", retry=False)
        return kept.popleft()


def _without_request(call: ModelCall) -> ModelCall:
    """Drops the request to save memory, since each request holds the whole conversation."""
    return call.model_copy(update={"request": {}})
