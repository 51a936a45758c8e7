"""A person in the model's place. The loop, the tools, the box and the grader are those that a model gets."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from evalplane.domain.agents import PERSON
from evalplane.domain.errors import Withdrawn
from evalplane.domain.failures import Status
from evalplane.domain.models import ModelCall, ModelRequest, Reply
from evalplane.domain.trials import Answer, Task, Verdict
from evalplane.grading.context import Context, Grader, GraderNeeds, Solver

T = TypeVar("T")


class PersonTurn(NamedTuple):
    request: ModelRequest
    reply: Future[Reply]


class Person:
    """`on_turn` is called in the worker's thread. Any thread may set a reply or call `quit`."""

    name = PERSON

    def __init__(self, on_turn: Callable[[PersonTurn], object], *, is_scored: bool = True) -> None:
        self._on_turn, self.is_scored = on_turn, is_scored
        self._gone: Future[None] = Future()
        self._gone.set_running_or_notify_cancel()

    async def complete(self, request: ModelRequest) -> ModelCall:
        """Waits for the person's reply. The wait does not count against the agent's time limit."""
        turn = PersonTurn(request, Future())
        self._on_turn(turn)
        reply = await asyncio.wrap_future(turn.reply)
        return ModelCall(request=request.model_dump(exclude_defaults=True), reply=reply, latency_seconds=0.0)

    def quit(self) -> None:
        with contextlib.suppress(InvalidStateError):
            self._gone.set_result(None)

    def solver(self, solver: Solver) -> Solver:
        return _PlayedSolver(self, solver)

    def grader(self, make: Callable[[Task], Grader], task: Task) -> Grader:
        return _PlayedGrader(self, make(task))

    async def unless_gone(self, work: Coroutine[Any, Any, T]) -> T:
        task, gone = asyncio.create_task(work), asyncio.wrap_future(self._gone)
        try:
            either: list[asyncio.Future[Any]] = [task, gone]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            is_cut_off = task.cancel()
            if is_cut_off:
                await asyncio.wait([task])
        if is_cut_off:
            raise Withdrawn
        return task.result()


@dataclass(frozen=True)
class _PlayedSolver:
    person: Person
    solver: Solver

    async def solve(self, task: Task, ctx: Context) -> Answer:
        return (await self.person.unless_gone(self.solver.solve(task, ctx))).model_copy(update={"by_person": True})


@dataclass(frozen=True)
class _PlayedGrader:
    person: Person
    grader: Grader

    @property
    def needs(self) -> GraderNeeds:
        return self.grader.needs

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        if not self.person.is_scored:
            return Verdict(status=Status.UNGRADED, reason="--no-score was given")
        return await self.person.unless_gone(self.grader.grade(task, answer, ctx))
