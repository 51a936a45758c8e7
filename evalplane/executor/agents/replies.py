"""Keeps the replies that a model gave in an attempt, so that the agent's actions can be repeated with no new call."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any, cast

from evalplane.domain.errors import InfraFault
from evalplane.domain.models import Api, ModelCall, ModelRequest
from evalplane.executor.gateway.relay import Relayed
from evalplane.executor.gateway.trial_model import TrialModel
from evalplane.executor.person import Person

# Replies are queued by role and conversation, not keyed by request, since a command's output varies between runs.
Replies = defaultdict[tuple[str, object], deque[Any]]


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
