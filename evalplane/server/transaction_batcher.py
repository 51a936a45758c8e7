"""Lets concurrent requests share a transaction. A request that arrives alone is not delayed."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")

_MAX_BATCH = 256


class TransactionBatcher(Generic[Q, A]):
    """Batches calls to `answer`, which runs in a thread and always starts after its questions were asked."""

    def __init__(self, answer: Callable[[Sequence[Q]], Sequence[A]], pause: Callable[[], float]) -> None:
        """`pause` returns how long to collect the next batch after one has been served."""
        self._answer, self._pause, self._thread = answer, pause, ThreadPoolExecutor(1, "grouped")
        self._waiting: list[tuple[Q, asyncio.Future[A]]] = []
        self._serving: asyncio.Task[None] | None = None

    async def ask(self, question: Q) -> A:
        future: asyncio.Future[A] = asyncio.get_running_loop().create_future()
        self._waiting.append((question, future))
        self._serving = self._serving or asyncio.create_task(self._serve())
        return await future

    async def _serve(self) -> None:
        try:
            while self._waiting:
                group, self._waiting = self._waiting[:_MAX_BATCH], self._waiting[_MAX_BATCH:]
                await self._settle(group)
                if len(self._waiting) < _MAX_BATCH and (seconds := self._pause()):
                    await asyncio.sleep(seconds)
        finally:
            self._serving = None

    async def _settle(self, group: list[tuple[Q, asyncio.Future[A]]]) -> None:
        questions = [question for question, _ in group]
        try:
            answers = await asyncio.get_running_loop().run_in_executor(self._thread, self._answer, questions)
        except Exception as error:
            for _, future in group:
                if not future.done():
                    future.set_exception(error)
            return
        for (_, future), answer in zip(group, answers, strict=True):
            if not future.done():
                future.set_result(answer)
