"""The typed client's part for rewards."""

import secrets
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from evalplane.client.client import _parse
from evalplane.domain.rewards import (
    Completions,
    Deleted,
    Replay,
    RewardBatch,
    RewardRequest,
    RewardSummary,
    build_request,
    ordered_json,
)

if TYPE_CHECKING:
    from evalplane.client.client import Client

_WAIT_SECONDS = 30.0
_REPLAYS_AT_ONCE = 8


class Rewards:
    """`client.rewards`."""

    def __init__(self, client: "Client") -> None:
        self._client = client

    def grade(self, completions: Completions, /, *, idempotency_key: str | None = None, **settings: Any) -> RewardBatch:
        """Grades completions, with the arguments of `evalplane.grade`. With `wait`, the batch may still be pending:
        poll it with `get`."""
        request = build_request(completions, {"wait": _WAIT_SECONDS, **settings})
        key = {"Idempotency-Key": quote(idempotency_key or secrets.token_hex(16), safe="/:@=+,")}
        body = ordered_json(request.model_dump(exclude_unset=True))
        batch = _parse(RewardBatch, self._client._json("POST", "/v1/rewards", body=body, headers=key))
        while batch.state == "pending" and "wait" not in settings:
            batch = self.get(batch.id, wait=_WAIT_SECONDS)
        return batch

    def get(self, request_id: str, *, wait: float = 0.0) -> RewardBatch:
        return _parse(RewardBatch, self._client._json("GET", _path(request_id), {"wait": wait}))

    def request(self, request_id: str) -> RewardRequest:
        """The request as it was submitted."""
        return _parse(RewardRequest, self._client._json("GET", _path(request_id) + "/request"))

    def list(self, labels: Mapping[str, object] | None = None) -> Iterator[RewardSummary]:
        """Lists reward requests, newest first."""
        return self._client._pages(RewardSummary, "/v1/rewards", _query(labels))

    def replay(self, request_id: str) -> Replay:
        return _parse(Replay, self._client._json("POST", _path(request_id) + "/replay"))

    def replay_each(self, request_ids: Iterable[str]) -> Iterator[Replay]:
        threads = ThreadPoolExecutor(_REPLAYS_AT_ONCE)
        try:
            yield from threads.map(self.replay, request_ids)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def delete(self, labels: Mapping[str, object] | None = None, *, older_than: float | None = None) -> int:
        """Deletes the matching requests' records, and returns how many requests there were. `older_than` is in
        seconds."""
        query = {**_query(labels), "older_than": older_than}
        return _parse(Deleted, self._client._json("DELETE", "/v1/rewards", query)).requests


def _path(request_id: str) -> str:
    return f"/v1/rewards/{quote(request_id, safe='', errors='replace')}"


def _query(labels: Mapping[str, object] | None) -> dict[str, object]:
    return {"label": [f"{key}={value}" for key, value in (labels or {}).items()]}
