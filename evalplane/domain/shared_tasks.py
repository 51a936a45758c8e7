"""Work that is done once for all its callers, such as loading a dataset, building an image or grading a program."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class SharedTasks(Generic[T]):
    """Callers share one try, which goes on if they give up. Its result is kept, and after a failure the next caller
    tries again."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, tuple[object, asyncio.Future[T]]] = {}

    async def get(self, key: Hashable, make: Callable[[], Awaitable[T]], version: object = None) -> T:
        """A result of another `version` is replaced."""
        known, task = self._tasks.get(key, (None, None))
        if not task or known != version or (task.done() and (task.cancelled() or task.exception())):
            task = asyncio.ensure_future(make())
            self._tasks[key] = version, task
        return await asyncio.shield(task)

    async def close(self) -> None:
        tasks = [task for _, task in self._tasks.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclass
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    holders: int = 0


class SingleFlight(Generic[T]):
    """Work goes on only for as long as somebody holds it, and its result is not kept."""

    def __init__(self) -> None:
        self._running: dict[str, _Flight[T]] = {}
        self._unfinished: set[asyncio.Task[T]] = set()

    def hold(self, key: str, work: Callable[[], Coroutine[Any, Any, T]]) -> asyncio.Task[T]:
        flight = self._running.get(key)
        if not flight:
            flight = self._running[key] = _Flight(asyncio.create_task(work()))
            self._unfinished.add(flight.task)
            flight.task.add_done_callback(self._land)
        flight.holders += 1
        return flight.task

    def release(self, key: str) -> None:
        flight = self._running[key]
        flight.holders -= 1
        if not flight.holders:
            del self._running[key]
            flight.task.cancel()

    async def close(self) -> None:
        for task in self._unfinished:
            task.cancel()
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    def _land(self, task: asyncio.Task[T]) -> None:
        self._unfinished.remove(task)
        if not task.cancelled():
            task.exception()  # Its holders hear of it, if it still has any.
