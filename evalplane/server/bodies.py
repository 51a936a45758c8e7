"""Reads a request's body within limits of size, time and nesting."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import Request

from evalplane.domain.config_files import MAX_DEPTH, is_too_deep
from evalplane.domain.integers import with_long_integers
from evalplane.domain.text import size_text
from evalplane.server.problems import Refusal

_MAX_JSON_BYTES = 4 << 20
_MAX_BYTES_AT_ONCE = 512 << 20
_SILENCE_SECONDS = 60.0


async def chunks(request: Request, max_bytes: int) -> AsyncIterator[bytes]:
    too_large = Refusal(413, f"the body is larger than the limit of {size_text(max_bytes)}")
    if int(request.headers.get("Content-Length", 0)) > max_bytes:
        raise too_large
    stream, size = request.stream(), 0
    while True:
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise Refusal(408, f"no more of the body came for {_SILENCE_SECONDS:.0f} s") from None
        if chunk is None:
            return
        if (size := size + len(chunk)) > max_bytes:
            raise too_large
        yield chunk


class _Parsed(Request):
    """A trainer's tests can be megabytes, which are parsed only once."""

    value: Any

    async def json(self) -> Any:
        return self.value


class BodyBudget:
    """Bounds the JSON bodies that are held at once. They are counted as they arrive, until they are answered."""

    def __init__(self) -> None:
        self._held = 0

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        own = 0

        def take(size: int) -> None:
            nonlocal own
            if self._held + size > _MAX_BYTES_AT_ONCE:
                raise Refusal(429, "the server holds too many large requests at once")
            self._held, own = self._held + size, own + size

        try:
            yield take
        finally:
            self._held -= own


async def with_checked_json(request: Request, take: Callable[[int], None], max_bytes: int | None = None) -> Request:
    """Whatever type the client says that it has: `curl -d` calls everything a form."""
    parts = []
    async for chunk in chunks(request, max_bytes or _MAX_JSON_BYTES):
        take(len(chunk))
        parts.append(chunk)
    body = b"".join(parts)

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
    parsed = _Parsed({**request.scope, "headers": [*headers, (b"content-type", b"application/json")]}, receive)
    parsed.value = _parse(body) if body else None
    return parsed


def _parse(body: bytes) -> Any:
    too_deep = Refusal(400, f"the body is nested more than {MAX_DEPTH} deep")
    try:
        value = with_long_integers(json.loads, body, parse_constant=_finite, parse_float=_finite)
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if is_too_deep(value):
        raise too_deep
    return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number
