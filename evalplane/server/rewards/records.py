"""A request as it is stored, and as it is read back."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from evalplane.control_plane.store.rewards import RewardRow, Stored
from evalplane.domain.base import sha256
from evalplane.domain.errors import DamagedArtifact
from evalplane.domain.rewards import (
    Grading,
    Reward,
    RewardRequest,
    RewardSummary,
    Tests,
    ordered_json,
    parse_ordered_json,
)
from evalplane.server.responses import json_text

_FORMAT_VERSION = 1
# Larger tests are stored once, apart from the requests that name them.
_INLINE_BYTES = 2048


@dataclass(frozen=True)
class NewRecord:
    summary: RewardSummary
    deadline: datetime
    intent_digest: str
    text: str
    tests: dict[str, bytes]

    @classmethod
    def from_request(cls, request_id: str, owner: str, request: RewardRequest, retention: float) -> Self:
        """How long its sender will wait is no part of what a request means."""
        large: dict[str, bytes] = {}

        def stored(tests: Tests | None) -> dict[str, Any]:
            if tests and len(tests.data) > _INLINE_BYTES:
                large[tests.digest] = tests.data
                return {"tests": tests.digest}
            return {"tests": parse_ordered_json(tests.data)} if tests else {}

        fields = request.model_dump(exclude={"tests", "items", "deadline", "wait"}) | stored(request.tests)
        fields["labels"] = dict(sorted(request.labels.items()))
        items = [item.model_dump(exclude={"tests"}, exclude_none=True) | stored(item.tests) for item in request.items]
        data, now = ordered_json({"format_version": _FORMAT_VERSION, **fields, "items": items}), datetime.now(UTC)
        summary = RewardSummary(
            id=request_id,
            state="pending",
            owner=owner,
            labels=request.labels,
            created_at=now,
            expires_at=now + timedelta(seconds=retention),
            items=len(items),
        )
        return cls(summary, now + timedelta(seconds=request.deadline), sha256(data), data.decode(), large)

    @classmethod
    def from_store(cls, stored: Stored) -> Self:
        return cls(stored.summary, stored.deadline, stored.intent_digest, stored.request.decode(), stored.tests)

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.tests.values()))

    def request(self) -> RewardRequest:
        """Every part is checked against its digest."""
        fields = parse_ordered_json(self.text)
        sound = {digest: data for digest, data in self.tests.items() if sha256(data) == digest}
        parsed = {digest: Tests.model_validate(parse_ordered_json(data)) for digest, data in sound.items()}
        named = [target for target in (fields, *fields["items"]) if isinstance(target.get("tests"), str)]
        if sha256(self.text.encode()) != self.intent_digest or any(one["tests"] not in parsed for one in named):
            raise DamagedArtifact(f"the record of request {self.summary.id} does not match its digest")
        for target in named:
            target["tests"] = parsed[target["tests"]]
        del fields["format_version"]
        return RewardRequest.model_validate(fields)

    def as_ticket(self) -> RewardRow:
        """It does not expire before its deadline."""
        summary = self.summary.model_copy(update={"expires_at": self.deadline + self._retention})
        return RewardRow(summary, self.intent_digest, self.deadline, self.text, None, {}, self.tests)

    def finished(
        self, rewards: Sequence[Reward], grading: Grading, retention: float, *, feeds_cache: bool
    ) -> RewardRow:
        given = [one.reward for one in rewards if one.reward is not None]
        summary = self.summary.model_copy(
            update={
                "state": "finished",
                "missing": len(rewards) - len(given),
                "mean": sum(given) / len(given) if given else None,
                "expires_at": datetime.now(UTC) + timedelta(seconds=retention),
            }
        )
        texts = [json_text(one) for one in rewards]
        head = json_text({**dict(summary), "format_version": _FORMAT_VERSION, "graded_by": grading})
        result = f'{head[:-1]},"rewards":[{",".join(texts)}]}}'
        earned = (pair for pair in zip(rewards, texts, strict=True) if pair[0].reward is not None)
        cached = {one.key: text for one, text in earned if not one.cached_from} if feeds_cache else {}
        return RewardRow(summary, self.intent_digest, self.deadline, self.text, result, cached, self.tests)

    @property
    def _retention(self) -> timedelta:
        return self.summary.expires_at - self.summary.created_at
