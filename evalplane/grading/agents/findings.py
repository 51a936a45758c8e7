"""Caches what a worker learns about tasks from control runs, so that each control runs only once."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class ControlResults:
    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, key: Hashable, find_out: Callable[[], Awaitable[T]]) -> T:
        async with self._locks[key]:
            if key not in self._known:
                self._known[key] = await find_out()
        return cast(T, self._known[key])
