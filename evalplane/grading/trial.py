"""One trial, as a taskset's methods see it, and the ways to compose agents in it."""

import asyncio
import inspect
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from evalplane.domain.agents import SOLVER, USER, AgentInput, Tool
from evalplane.domain.boxes import Box, BoxSpec, Egress
from evalplane.domain.errors import InfraFault
from evalplane.domain.models import ModelSpec
from evalplane.domain.tools import make_tool
from evalplane.domain.traces import Message, Trace
from evalplane.grading.agents.controls import as_setup_fault
from evalplane.grading.context import Context
from evalplane.grading.hooks import HookCaller, as_the_trials_fault, marked
from evalplane.grading.prompts import BadPrompt, Prompt, as_messages, as_text, first_messages
from evalplane.grading.tasks import TaskData

_GOODBYE = "[END]"
_USER_SYSTEM = (
    "You play a person who talks to an assistant. Write only that person's next message. When they have what they "
    f"came for, or would give up, write {_GOODBYE} instead.\n\nThe person:\n"
)


TaskT = TypeVar("TaskT")


class _Hooks(Protocol):
    """What a trial uses of its taskset."""

    system: str
    hook_seconds: float

    def prompt(self, task: Any) -> Prompt: ...

    def box_for(self, task: Any) -> BoxSpec | None: ...

    def setup(self, trial: Any) -> Any: ...


class Trial(Generic[TaskT]):
    task: TaskT
    sample: int
    state: dict[str, Any]  # is stored with the answer, so it may hold only what JSON can
    text: str  # the solver's last reply
    traces: list[Trace]
    random: random.Random  # seeded by the task and the sample

    def __init__(
        self, taskset: _Hooks, task: TaskT, ctx: Context, model: ModelSpec | None = None, variant: int = 0
    ) -> None:
        self._taskset, self._ctx, self._model, self._variant = taskset, ctx, model, variant
        self.task, self.sample = task, ctx.sample
        self.state, self.text, self.traces = {}, "", []
        self.random = random.Random(f"{task.id if isinstance(task, TaskData) else ''} {self.sample}")
        self.caller = HookCaller(taskset.hook_seconds)
        self.own_box: Box | None = None
        self._spec = taskset.box_for(task)
        self._conversations: dict[str, Trace] = {}

    @property
    def box(self) -> Box:
        if self.own_box is None:
            raise AttributeError("trial.box needs a taskset that sets `box`")
        return self.own_box

    async def agent(
        self,
        prompt: Prompt | None = None,
        *,
        role: str = SOLVER,
        system: str | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
    ) -> Trace:
        """Lets an agent work until it stops calling tools. Asked again in the same role, it goes on with its
        conversation. The solver gets the task's prompt, the taskset's tools and the box; others only what is given."""
        taskset, is_solver, earlier = self._taskset, role == SOLVER, self._conversations.get(role)
        messages = self._messages(prompt)
        if earlier:  # Its conversation has its system message already.
            messages = [message for message in messages if message["role"] != "system"]
        if system is None:
            system = taskset.system if is_solver else ""
        elif messages[0]["role"] == "system":
            messages = messages[1:]
        if tools is None:
            tools = [mark.method for mark in marked(taskset, "tool").values()] if is_solver else []
        brief = AgentInput(
            messages if earlier else first_messages(self._model if is_solver else None, system, messages),
            [self._tool(function) for function in tools],
            box=self.own_box if is_solver else None,
            egress=self.egress,
            stop=self._met_condition,
            after=earlier,
            variant=self._variant,
        )
        self._conversations[role] = trace = await self._ctx.agent(role, brief)
        self.traces = [kept for kept in self.traces if kept is not earlier] + [trace]
        if is_solver:
            self.text = trace.text if trace.turns else ""  # An example in the prompt is not a reply.
        return trace

    async def best_of(self, n: int, key: Callable[["Trial[TaskT]"], Any]) -> None:
        """Tries `n` times, each with a state and a box of its own, and keeps the try for which `key` is highest.
        A `key` that reads the expected answer makes this pass@n."""

        async def try_once(variant: int) -> tuple[Any, Trial[TaskT]]:
            candidate = Trial(self._taskset, self.task, self._ctx, self._model, self._variant * 1000 + variant)
            await candidate.set_up()
            await candidate.agent()
            return await candidate.caller.hook(key, candidate), candidate

        if self.own_box:
            await self.own_box.stop()
        running = [asyncio.create_task(try_once(variant)) for variant in range(1, n + 1)]
        try:
            tries = await asyncio.gather(*running)
        finally:
            for task in running:
                task.cancel()
            await asyncio.wait(running)
        best = max(tries, key=lambda scored: scored[0])[1]
        self.state, self.text, self.own_box = best.state, best.text, best.own_box
        self._conversations |= best._conversations
        self.traces += [trace for _, candidate in tries for trace in candidate.traces]
        for box in (candidate.own_box for _, candidate in tries if candidate is not best and candidate.own_box):
            await box.stop()

    async def converse(self, persona: str, *, turns: int = 10) -> None:
        """A simulated user opens with the task's prompt, and answers the solver until it is content."""
        trace = await self.agent()
        for _ in range(turns - 1):
            if trace.ending != "done":
                return
            said = (await self.agent(trace.text or "(no reply)", role=USER, system=self._user_system(persona))).text
            if not said.strip():
                raise InfraFault("the simulated user gave no reply", retry=False)
            if _GOODBYE in said:
                return
            trace = await self.agent(said)

    async def set_up(self) -> None:
        with as_setup_fault():
            if self._spec:
                self.own_box = await self._ctx.box(self._spec)
            await self.caller.hook(self._taskset.setup, self)

    @property
    def egress(self) -> Egress:
        return self._spec.egress if self._spec else Egress()

    def prompt_text(self) -> str:
        return as_text(self._messages(None))

    def _messages(self, prompt: Prompt | None) -> list[Message]:
        if prompt is None:
            with as_the_trials_fault("prompt"):
                prompt = self._taskset.prompt(self.task)
        try:
            return as_messages(prompt)
        except BadPrompt as error:
            raise InfraFault(f"the taskset is at fault: {error}", retry=False) from None

    def _user_system(self, persona: str) -> str:
        said = [message["content"] for message in self._messages(None) if message["role"] == "user"]
        opened = f"\n\nThey opened with: {said[-1]}" if said and isinstance(said[-1], str) else ""
        return _USER_SYSTEM + persona + opened

    def _tool(self, function: Callable[..., Any]) -> Tool:
        own = {"trial": self} if "trial" in inspect.signature(function).parameters else {}
        return make_tool(function, partial(self.caller.tool, function, **own), hidden=["trial"])

    async def _met_condition(self, trace: Trace) -> str | None:
        for name, mark in marked(self._taskset, "stop").items():
            if await self.caller.hook(mark.method, self):
                return name
        return None
