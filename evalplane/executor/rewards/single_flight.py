"""Work that is under way, by key, so that identical requests share it."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    holders: int = 0


class SingleFlight(Generic[T]):
    """Work goes on for as long as somebody holds it."""

    def __init__(self) -> None:
        self._flights: dict[str, _Flight[T]] = {}
        self._unfinished: set[asyncio.Task[T]] = set()

    def hold(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        if not (flight := self._flights.get(key)):
            flight = self._flights[key] = _Flight(asyncio.create_task(work()))
            self._unfinished.add(flight.task)
            flight.task.add_done_callback(self._land)
        flight.holders += 1
        return flight.task

    def release(self, key: str) -> None:
        flight = self._flights[key]
        flight.holders -= 1
        if not flight.holders:
            del self._flights[key]
            flight.task.cancel()

    async def close(self) -> None:
        for task in self._unfinished:
            task.cancel()
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    def _land(self, task: asyncio.Task[T]) -> None:
        self._unfinished.remove(task)
        if not task.cancelled():
            task.exception()  # Its holders hear of it, if it still has any.
