"""Builds responses. Unlike pydantic's JSON encoder, this one handles any string that a model or user can produce."""

import json
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import Any, TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from evalplane.domain.base import Frozen
from evalplane.domain.integers import with_long_integers

T = TypeVar("T")

_BLOCK_BYTES = 1 << 18


def json_text(value: object) -> str:
    return with_long_integers(json.dumps, value, default=_plain, separators=(",", ":"))


def as_json(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json_text(value), status, headers, "application/json")


def as_page(
    found: Sequence[T], limit: int, cursor: Callable[[T], str], item: Callable[[T], object] | None = None
) -> Response:
    """`found` holds one item more than `limit` if there is a next page."""
    items = found[:limit]
    following = cursor(items[-1]) if len(found) > limit else None
    return as_json({"items": list(map(item, items) if item else items), "next": following})


def in_blocks(texts: Iterable[str]) -> Iterator[bytes]:
    """Joins texts into large blocks, since each item of a streamed response costs a thread switch."""
    block = bytearray()
    for text in texts:
        block += text.encode()
        if len(block) >= _BLOCK_BYTES:
            yield bytes(block)
            block.clear()
    yield bytes(block)


class LimitedStream(StreamingResponse):
    """A streamed response that holds the concurrency slot `place` until it is sent or the client disconnects."""

    def __init__(
        self, content: Iterator[bytes] | AsyncIterator[str], media_type: str, place: AbstractContextManager[None]
    ) -> None:
        super().__init__(content, headers={"X-Accel-Buffering": "no"}, media_type=media_type)
        self._place = place
        place.__enter__()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._place.__exit__(None, None, None)


def _plain(value: object) -> Any:
    if isinstance(value, Frozen):
        return value.model_dump()
    return value.isoformat() if isinstance(value, datetime) else str(value)
