"""A box that a client acts in. A task's box runs the taskset's own solver and grader, which wait for the client."""

import asyncio
import itertools
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from evalplane.domain.box_api import AgentTurn, AssistantMessage, BoxStep
from evalplane.domain.boxes import MIB, BoxOutOfMemory, BoxShell, BoxSpec
from evalplane.domain.errors import BadInput, BoxLost, Conflict, EvalplaneError, InfraFault
from evalplane.domain.failures import Setback, Status, is_spent, retry_delay
from evalplane.domain.models import Reply, ToolCall
from evalplane.domain.text import size_text
from evalplane.domain.traces import Message
from evalplane.domain.trials import Answer, Verdict
from evalplane.executor.context import with_solvers_flags
from evalplane.executor.lost_boxes import lost_box_verdict, out_of_memory_verdict
from evalplane.executor.rollouts.box_supply import StartedBox
from evalplane.executor.rollouts.context import PendingTurn, PreparedTask, RolloutContext, RolloutResources
from evalplane.executor.rollouts.journal import NOT_REPEATABLE, Journal, JournaledBox
from evalplane.executor.stages import fault_verdict
from evalplane.grading.graders import with_rewards
from evalplane.sandbox.linked_box import LinkedBox
from evalplane.telemetry.logs import warn

T = TypeVar("T")

_MAX_HISTORY_BYTES = 16 * MIB
_MAX_EMPTY_REPLIES = 1000
_NO_TASK = "this box has no task, so there is nothing to reply to or to grade"


class AgentBox(NamedTuple):
    """A box, as its agent may use it."""

    box: LinkedBox
    user: str | None
    shell: BoxShell


Action = Callable[[AgentBox], Awaitable[T]]


@dataclass
class Snapshot:
    source: "RolloutSource"
    files: BinaryIO | None = None  # what only a box can read. None for a task without a box.
    journal: Journal = field(default_factory=Journal)
    replies: tuple[AssistantMessage, ...] = ()
    messages: tuple[Message, ...] = ()  # the conversation that the replies have to lead to


@dataclass(frozen=True)
class RolloutSource:
    resources: RolloutResources
    content: BoxSpec | PreparedTask
    sample: int = 0

    def new_rollout(self, origin: Snapshot | None = None) -> "Rollout":
        if isinstance(self.content, BoxSpec):
            return _PlainRollout(self, self.content, origin)
        return _TaskRollout(self, self.content, origin)


class Rollout(ABC):
    def __init__(self, source: RolloutSource, origin: Snapshot | None) -> None:
        self.source, self._origin = source, origin
        self._agent_box: AgentBox | None = None
        self._running: set[asyncio.Task[Any]] = set()
        self._order = asyncio.Lock()  # Snapshots, replies and the grading wait for each other.
        self._is_replying = False

    @property
    def folder(self) -> str | None:
        return self._agent_box.box.folder if self._agent_box else None

    @property
    def turn(self) -> AgentTurn | None:
        return None

    @abstractmethod
    async def start(self) -> None:
        """Returns when the client may act. The caller closes the rollout, even if this raises."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def used_memory(self) -> int: ...

    async def act(self, action: Action[T], size: int = 0) -> T:
        """Runs a command or a file operation. `size` is that of the data which `action` holds."""
        self._check_not_busy()
        if not self._agent_box:
            raise Conflict("this task has no box, so it takes only replies")
        task = asyncio.ensure_future(action(self._agent_box))
        self._running.add(task)
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._running.discard(task)
        if task.cancelled():
            raise Conflict("the call was stopped, since the box got a reply or was graded meanwhile")
        return task.result()

    async def step(self, message: AssistantMessage) -> BoxStep:
        raise Conflict(_NO_TASK)

    async def grade(self, reply: str) -> BoxStep:
        raise Conflict(_NO_TASK)

    async def snapshot(self, file: BinaryIO, take: Callable[[int], None]) -> Snapshot:
        """`take` is told of each part before it is kept, and may refuse it."""
        async with self._order:
            snapshot, box = self._state(take)
            if box:
                await box.save_changes(file, take)
                snapshot.files = file
            return snapshot

    @abstractmethod
    def _state(self, take: Callable[[int], None]) -> tuple[Snapshot, LinkedBox | None]:
        """A snapshot without its files, and the box that has them."""

    def _check_not_busy(self) -> None:
        if self._is_replying:
            raise Conflict("the box is working on a reply, or being graded. Wait for that call's answer.")

    @asynccontextmanager
    async def _replying(self) -> AsyncIterator[None]:
        async with self._order:
            self._is_replying = True
            try:
                yield
            finally:
                self._is_replying = False


class _PlainRollout(Rollout):
    def __init__(self, source: RolloutSource, spec: BoxSpec, origin: Snapshot | None) -> None:
        super().__init__(source, origin)
        self._spec = spec
        self._started: StartedBox | None = None

    async def start(self) -> None:
        resources, origin, self._origin = self.source.resources, self._origin, None
        self._started = await resources.supply.take(resources.warm_boxes.pool.tier, self._spec)
        box = self._started.box
        if origin and origin.files:
            await box.restore_changes(origin.files)
        self._agent_box = AgentBox(box, None, box.shell())

    async def close(self) -> None:
        if self._started:
            await self._started.closing.aclose()

    async def used_memory(self) -> int:
        return await self._started.box.used_memory() if self._started else 0

    def _state(self, take: Callable[[int], None]) -> tuple[Snapshot, LinkedBox | None]:
        return Snapshot(self.source), self._started.box if self._started else None


class _TaskRollout(Rollout):
    def __init__(self, source: RolloutSource, prepared: PreparedTask, origin: Snapshot | None) -> None:
        super().__init__(source, origin)
        self._prepared = prepared
        earlier = origin.journal if origin else None
        self._ctx = RolloutContext(prepared, source.resources, source.sample, self._ask, earlier)
        self._pending: deque[PendingTurn] = deque()  # Agents that work side by side get their replies in turn.
        self._changed = asyncio.Event()
        self._work: asyncio.Task[Verdict] | None = None
        self._replies: list[AssistantMessage] = []
        self._reply_bytes = self._action_bytes = 0
        # What the client has done since the start, to be repeated if the box is lost. None if that was too much.
        self._history: list[Callable[[_TaskRollout], Awaitable[object]]] | None = []

    @property
    def turn(self) -> AgentTurn | None:
        if not self._pending:
            return None
        role, _, (request, _) = self._pending[0]
        return AgentTurn(role=role, messages=list(request.messages), tools=list(request.tools))

    async def start(self) -> None:
        self._work = asyncio.create_task(self._solve_and_grade())
        self._work.add_done_callback(lambda _: self._changed.set())
        await self._next_turn()
        origin = self._origin
        for reply in origin.replies if origin else ():
            if self._pending:
                await self._reply(reply)
        if not self._pending:
            self._work.result()
            raise InfraFault(NOT_REPEATABLE if origin else "the task ended without asking a model", retry=False)
        if origin:
            if self._pending[0].asked.request.messages != origin.messages:
                raise InfraFault(NOT_REPEATABLE, retry=False)
            for box in self._ctx.boxes:
                box.end_replay()
                if origin.files:
                    await box.unrecorded.restore_changes(origin.files)

    async def close(self) -> None:
        self._origin = self._history = None
        if self._work:
            self._work.cancel()
            await asyncio.wait([self._work])
            if not self._work.cancelled():
                self._work.exception()  # Marks it as retrieved.
        await self._ctx.close()

    async def used_memory(self) -> int:
        boxes = [box.unrecorded for box in self._ctx.boxes]
        return sum([await box.used_memory() for box in boxes if not box.failure])

    async def act(self, action: Action[T], size: int = 0) -> T:
        self._check_not_busy()
        self._action_bytes += size + 1024
        if self._history is None or self._action_bytes > _MAX_HISTORY_BYTES:
            self._history = None
        else:
            self._history.append(lambda other: other.act(action))
        return await super().act(action)

    async def step(self, message: AssistantMessage) -> BoxStep:
        if self._reply_bytes + len(message.to_bytes()) > _MAX_HISTORY_BYTES:
            raise BadInput(f"a box takes up to {size_text(_MAX_HISTORY_BYTES)} of replies. Grade it.")
        async with self._replying():
            if self._history is not None:
                self._history.append(lambda other: other._reply(message))
            before = self.turn
            await self._reply(message)
            after = self.turn
            if before and after and _continues(before, after):
                return BoxStep(messages=after.messages[len(before.messages) + 1 :])
            if after:
                return BoxStep(messages=self._last_results(), turn=after)
            return self._final_step(await self._verdict())

    async def grade(self, reply: str) -> BoxStep:
        async with self._replying():
            if self._history is not None:
                self._history.append(lambda other: other._finish(reply))
            await self._finish(reply)
            return self._final_step(await self._verdict())

    def _state(self, take: Callable[[int], None]) -> tuple[Snapshot, LinkedBox | None]:
        journal = self._ctx.journal
        if journal.obstacle or len(self._pending) != 1:
            raise Conflict(f"this box cannot be saved: {journal.obstacle or 'several agents are at work in its task'}")
        take(journal.size + self._reply_bytes)
        messages = self._pending[0].asked.request.messages
        snapshot = Snapshot(self.source, None, journal.copy(), tuple(self._replies), messages)
        return snapshot, next((box.unrecorded for box in self._ctx.boxes), None)

    def _ask(self, turn: PendingTurn) -> None:
        self._pending.append(turn)
        self._changed.set()

    async def _next_turn(self) -> None:
        """Waits until the solver asks for a reply, or the trial is over."""
        assert self._work
        while not (self._work.done() or any(not turn.asked.reply.done() for turn in self._pending)):
            self._changed.clear()
            await self._changed.wait()
        self._pending = deque(turn for turn in self._pending if not (turn.asked.reply.done() or self._work.done()))
        brief = self._pending[0].brief if self._pending else None
        box = cast(JournaledBox, brief.box).unrecorded if brief and brief.box else None
        if not (box and brief):
            self._agent_box = None
        elif not self._agent_box or self._agent_box[:2] != (box, brief.user):
            self._agent_box = AgentBox(box, brief.user, box.shell(user=brief.user))

    async def _reply(self, message: AssistantMessage) -> None:
        """Any reply may start the grading, which puts the tests in the box. So the client's calls are ended first."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
        if self._agent_box:
            with suppress(InfraFault, BoxOutOfMemory):  # The solver meets the same fault.
                await self._agent_box.shell.close()
        self._replies.append(message)
        self._reply_bytes += len(message.to_bytes())
        future = self._pending.popleft().asked.reply if self._pending else None
        if future and not future.done():
            future.set_result(_as_reply(message))
        await self._next_turn()

    async def _finish(self, reply: str) -> None:
        """Gives the last reply, and an empty one to whatever the task asks after it."""
        await self._reply(AssistantMessage(content=reply))
        for _ in range(_MAX_EMPTY_REPLIES):
            if not self._pending:
                return
            await self._reply(AssistantMessage(content=""))
        raise Conflict(f"the task still asks for replies after {_MAX_EMPTY_REPLIES:,} empty ones")

    async def _solve_and_grade(self) -> Verdict:
        prepared, ctx = self._prepared, self._ctx
        try:
            answer = await prepared.solver.solve(prepared.task, ctx)
            traces = ctx.sessions.take_traces()
            answer = answer.model_copy(update={"traces": traces, "flags": with_solvers_flags(answer, traces)})
            if not prepared.grades_in_full_box:
                return await self._grade(answer)
            async with self.source.resources.grading_slots:
                return await self._grade(answer)
        finally:
            await ctx.close()

    async def _grade(self, answer: Answer) -> Verdict:
        """As in a run, grading that needs only the answer gets no box of the solver's, and is retried after a fault."""
        prepared, ctx = self._prepared, self._ctx
        if prepared.grader.needs == "live_box":
            return await prepared.grader.grade(prepared.task, answer, ctx)
        for count in itertools.count(1):
            await ctx.stop_boxes()
            try:
                return await prepared.grader.grade(prepared.task, answer, ctx)
            except InfraFault as fault:
                if not fault.retry or is_spent(Setback.FAULT, count):
                    raise
            await asyncio.sleep(retry_delay(Setback.FAULT, count - 1))
        raise AssertionError

    async def _verdict(self) -> Verdict:
        try:
            return await self._verdict_or_fault()
        except EvalplaneError as error:
            return fault_verdict(error)
        except Exception as error:
            warn("a rollout failed", traceback=traceback.format_exc())
            return Verdict(status=Status.INFRA_ERROR, reason=f"the grader failed: {type(error).__name__}: {error}")

    async def _verdict_or_fault(self) -> Verdict:
        assert self._work
        names = self._prepared.reward_names
        try:
            verdict = self._work.result()
        except BoxOutOfMemory as error:
            return out_of_memory_verdict(error, names)
        except BoxLost as loss:
            if not loss.retry or self._history is None:
                raise
            with_actions = partial(self._repeat, self._origin, self._history)
            return await lost_box_verdict(loss, names, with_actions, partial(self._repeat, None, []), is_last_try=False)
        is_complete = not verdict.status.is_capability or names[-1] in verdict.rewards
        return verdict if is_complete else with_rewards(verdict, names[-1:])

    async def _repeat(self, origin: Snapshot | None, history: list[Callable[[Any], Awaitable[object]]]) -> None:
        other = _TaskRollout(self.source, self._prepared, origin)
        try:
            await other.start()
            for repeat in history:
                with suppress(Exception):  # The client saw the same error, and went on.
                    await repeat(other)
            await other._finish("")
            assert other._work
            other._work.result()
        finally:
            await other.close()

    def _last_results(self) -> list[Message]:
        """The results of the calls that ended an agent's work, at a limit or a stop condition."""
        trace, self._ctx.last_trace = self._ctx.last_trace, None
        if not (trace and trace.turns):
            return []
        tail = itertools.takewhile(lambda message: message["role"] != "assistant", reversed(trace.messages))
        return list(tail)[::-1]

    def _final_step(self, verdict: Verdict) -> BoxStep:
        reward = verdict.rewards[self._prepared.reward_names[-1]] if verdict.status.is_capability else None
        verdict = verdict.model_copy(update={"resources": self._ctx.usage.resources})
        return BoxStep(messages=self._last_results(), done=True, reward=reward, verdict=verdict)


def _continues(before: AgentTurn, after: AgentTurn) -> bool:
    count = len(before.messages)
    has_reply = len(after.messages) > count and after.messages[count]["role"] == "assistant"
    return has_reply and (after.role, after.tools, after.messages[:count]) == (
        before.role,
        before.tools,
        before.messages,
    )


def _as_reply(message: AssistantMessage) -> Reply:
    calls = tuple(
        ToolCall(id=call.id, name=call.function.name, arguments=call.function.arguments)
        for call in message.tool_calls or ()
    )
    return Reply(
        content=message.content,
        reasoning=None,
        refusal=None,
        tool_calls=calls,
        finish_reason="tool_calls" if calls else "stop",
        usage=None,
        model=None,
    )
