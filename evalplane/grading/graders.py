"""The standard graders, which call a taskset's `grade` or its `@reward` methods."""

import inspect
import json
import numbers
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from evalplane.domain.boxes import Box, BoxOutOfMemory, BoxSpec
from evalplane.domain.errors import BoxLost, InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.runs import BuiltInSolver, SolverSpec
from evalplane.domain.text import shorten
from evalplane.domain.trials import Answer, Task, Verdict
from evalplane.grading.agents.artifacts import Artifact, copy_artifacts, restore_artifacts
from evalplane.grading.agents.controls import (
    BROKE_GRADING,
    BY_REFERENCE,
    REWARD,
    ControlResults,
    asks_for_processes,
    end_unneeded_processes,
)
from evalplane.grading.agents.judges import (
    Rubric,
    grade_with_judge,
    judge_shares_box,
    needs_with_judge,
    weighted_mean,
    with_zero_judge_reward,
)
from evalplane.grading.context import Context, Grader, GraderNeeds
from evalplane.grading.hooks import HookCaller, HookTimeout, as_the_trials_fault, marked
from evalplane.grading.solvers import act, solver_for
from evalplane.grading.taskset import Taskset
from evalplane.grading.trial import Trial

_LARGEST: Any = 1e100
_TESTS_REWARD = "solved"  # what `run_tests` calls its reward
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '([\w.]+)'")

T = TypeVar("T")
_Hooks = Callable[[Trial[Any]], Awaitable[T]]


def grader_for(taskset: Taskset[Any], task: Task, rubric: Rubric | None = None) -> Grader:
    """`rubric` replaces the taskset's judge."""
    own, rubric = taskset.make_grader(task), rubric or taskset.judge
    if own:
        return own
    if taskset.has_agent or rubric:
        return _TrialGrader(
            taskset, needs_with_judge(rubric, "live_box" if grades_in_live_box(taskset) else "answer"), rubric
        )
    return _ReplyGrader(taskset, task)


def reward_weights(taskset: Taskset[Any]) -> dict[str, float]:
    return {name: mark.weight for name, mark in marked(taskset, "reward").items()}


def grades_in_live_box(taskset: Taskset[Any]) -> bool:
    has_box = taskset.box is not None or taskset.overrides("box_for")
    return has_box and _has_grading_hooks(taskset) and not taskset.artifacts


def _has_grading_hooks(taskset: Taskset[Any]) -> bool:
    return bool(taskset.grades_code or marked(taskset, "reward") or marked(taskset, "metric"))


class _ReplyGrader:
    needs: GraderNeeds = "answer"

    def __init__(self, taskset: Taskset[Any], task: Task) -> None:
        self._taskset, self._task = taskset, task

    @cached_property
    def _data(self) -> Any:
        with as_the_trials_fault("task"):
            return self._taskset.parse_task(self._task)

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        return await _grade(self._taskset, task, self._data, answer, ctx)


async def _grade(taskset: Taskset[Any], task: Task, data: Any, answer: Answer, ctx: Context) -> Verdict:
    """A program is not blamed for an import on which the task's reference fails too."""
    verdict = await _call_grade(taskset, data, answer, ctx)
    missing = _MISSING_MODULE.search(verdict.reason)
    if not (missing and taskset.has_reference(task)) or taskset.box_for(data):
        return verdict

    async def grade_reference(ctx: Context) -> bytes:
        try:
            reference = await solver_for(taskset, SolverSpec(kind="reference")).solve(task, ctx)
            return (await _call_grade(taskset, data, reference, ctx)).reason.encode(errors="replace")
        except InfraFault as fault:
            if fault.retry:
                raise
            return b""  # A task without a usable reference must not excuse a wrong answer.

    if missing[0].encode() in await ctx.once("the reference's reason", grade_reference):
        cure = "Add it to the taskset's `runtime`, or name an environment that has it with --python."
        raise InfraFault(f"the task's reference needs {missing[1]}, which the box lacks. {cure}", retry=False)
    return verdict


async def _call_grade(taskset: Taskset[Any], data: Any, answer: Answer, ctx: Context) -> Verdict:
    if not answer.state:  # Answers share a verdict if these two fields match, so `grade` must see no others.
        answer = Answer(text=(answer.text or "") if answer.is_reply else answer.code, code=answer.code)
    # An async `grade` waits for boxes, whose programs have limits of their own.
    is_timed = not inspect.iscoroutinefunction(taskset.grade)
    verdict = await HookCaller(taskset.hook_seconds).hook(taskset.grade, data, answer, ctx, is_timed=is_timed)
    return with_rewards(verdict, taskset.reward_names)


def with_rewards(verdict: object, names: Sequence[str]) -> Verdict:
    """Checks what an author's code returned, and derives a missing headline reward from the status."""
    if not isinstance(verdict, Verdict):
        raise InfraFault(f"the taskset's grade gave {shorten(repr(verdict))}, and not a Verdict", retry=False)
    status = Status(verdict.status)
    if status is Status.LEFT_OUT:
        return Verdict(status=status, reason=verdict.reason)
    if not status.is_capability:
        raise InfraFault(verdict.reason or f"the taskset's grade gave the status {status}", retry=False)
    rewards = dict(verdict.rewards)
    if _TESTS_REWARD not in (names if status is Status.SCORED else names[:-1]):  # `grade` may have changed the status.
        rewards.pop(_TESTS_REWARD, None)
    if status is not Status.SCORED:
        rewards.setdefault(names[-1], float(status is Status.PASSED))
    for name in names:
        if not abs(rewards.get(name, _LARGEST)) < _LARGEST:
            raise InfraFault(f"the taskset's grade gave no finite number as the reward {name!r}", retry=False)
    return verdict.model_copy(update={"status": status, "rewards": rewards})


class _BrokenByAgent(Exception):
    def __init__(self, fault: Exception) -> None:
        self.fault = fault


@dataclass(frozen=True)
class _TrialGrader:
    """Grades an agent's work, or an answer that also has a judge."""

    taskset: Taskset[Any]
    needs: GraderNeeds
    rubric: Rubric | None
    controls: ControlResults = field(default_factory=ControlResults)

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        grading = _Grading(self.taskset, task, answer, ctx)
        taskset, trial, box = self.taskset, grading.new_trial(), ctx.live_box()
        has_own_box = bool(taskset.artifacts and _has_grading_hooks(taskset) and taskset.box_for(trial.task))
        remarks = ""
        if box and (judge_shares_box(self.rubric) or not has_own_box):
            remarks = await end_unneeded_processes(
                box, partial(self.controls.get, "processes", grading.task_needs_processes)
            )
        elif box:
            await box.stop()
        verdict = await grading.verdict(await grading.fresh_box() if has_own_box else box)
        if remarks:
            verdict = verdict.model_copy(update={"logs": verdict.logs | {"processes": remarks}})
        if not self.rubric:
            return verdict
        if BROKE_GRADING in verdict.notes:
            return with_zero_judge_reward(self.rubric, verdict)
        if "prompt" not in answer.state:  # The answer is from a samples file, or from a run without a judge.
            answer = answer.model_copy(update={"state": {"prompt": trial.prompt_text()}})
        if taskset.grades_code:
            headline = {REWARD: verdict.rewards[taskset.reward_names[-1]]}
            verdict = verdict.model_copy(update={"rewards": verdict.rewards | headline})
        own = verdict if verdict.rewards else None
        combined = await grade_with_judge(self.rubric, own, answer, ctx, grading.fresh_box, trial.egress)
        rewards = dict.fromkeys(verdict.rewards, 0.0) | combined.rewards
        update = {"metrics": verdict.metrics | combined.metrics, "logs": verdict.logs | combined.logs}
        return combined.model_copy(
            update={**update, "rewards": rewards, "suites": verdict.suites, "tests": verdict.tests}
        )


@dataclass(frozen=True)
class _Grading:
    taskset: Taskset[Any]
    task: Task
    answer: Answer
    ctx: Context

    def new_trial(self) -> Trial[Any]:
        with as_the_trials_fault("task"):
            return Trial(self.taskset, self.taskset.parse_task(self.task), self.ctx)

    async def fresh_box(self) -> Box:
        box = await self._empty_box()
        await restore_artifacts(self.ctx, box, self._artifacts, self.answer.files)
        return box

    async def verdict(self, box: Box | None) -> Verdict:
        trial = self._graded_trial(box)
        try:
            verdict = await self._run_hooks(self._rewards, trial)
        except _BrokenByAgent as broken:
            cause, _, details = str(broken.fault).partition("\n")
            weights = reward_weights(self.taskset)
            is_counted = any(weights.values()) or self.taskset.grades_code
            names = self.taskset.reward_names if self.taskset.grades_code else weights
            return Verdict(
                status=Status.OOM if isinstance(broken.fault, BoxOutOfMemory) else Status.TEST_FAILURE,
                reason=f"the agent's work broke its grading: {cause}",
                rewards=dict.fromkeys([*names, REWARD], 0.0) if is_counted else {},
                logs={"error": details} if details else {},
                notes=(BROKE_GRADING,),
            )
        try:
            return verdict.model_copy(update={"metrics": await self._run_hooks(self._metrics, trial) | verdict.metrics})
        except _BrokenByAgent as broken:  # A metric is no part of the reward.
            return verdict.model_copy(update={"logs": {"metrics": str(broken.fault)}})

    async def task_needs_processes(self) -> bool:
        """True if the task asks for background processes, or its reference leaves some and fails without them."""
        if self.taskset.keep_processes:
            return True
        with suppress(InfraFault):  # A taskset with its own `solve` may have no prompt.
            if asks_for_processes(f"{self.taskset.system} {self.new_trial().prompt_text()}"):
                return True
        if not self.taskset.overrides("reference"):
            return False
        async with self._control("reference") as trial:
            if not await trial.box.find_leftovers(spare_services=False):
                return False
            await trial.box.end_leftovers(spare_services=False)
            try:
                return (await self._rewards(trial)).status is not Status.PASSED
            except InfraFault:
                return True

    async def _rewards(self, trial: Trial[Any]) -> Verdict:
        if not self.taskset.grades_code:
            return await _marked_rewards(self.taskset, trial)
        live = self.ctx.live_box()
        if trial.own_box:
            self.ctx.set_live_box(trial.own_box)
        try:
            return await _grade(self.taskset, self.task, trial.task, self.answer, self.ctx)
        finally:
            if live:
                self.ctx.set_live_box(live)

    async def _metrics(self, trial: Trial[Any]) -> dict[str, float]:
        return {name: float(await _figure(trial, mark.method)) for name, mark in marked(self.taskset, "metric").items()}

    @property
    def _artifacts(self) -> list[Artifact]:
        return [Artifact.at(path) for path in self.taskset.artifacts]

    @property
    def _can_use_reference(self) -> bool:
        return self.taskset.overrides("reference") and BY_REFERENCE not in self.answer.state

    def _graded_trial(self, box: Box | None) -> Trial[Any]:
        trial = self.new_trial()
        trial.state = json.loads(json.dumps(self.answer.state.get("own", {})))
        trial.text, trial.traces, trial.own_box = self.answer.text or "", list(self.answer.traces), box
        return trial

    async def _run_hooks(self, hooks: _Hooks[T], trial: Trial[Any]) -> T:
        """Runs the hooks. If they fail on the agent's box but work on a control box, the agent is to blame."""
        try:
            return await hooks(trial)
        except BoxOutOfMemory as error:
            if await self._work_elsewhere(hooks):
                raise _BrokenByAgent(error) from None
            raise InfraFault(f"the taskset's hooks fail in a fresh box too: {error}") from None
        except InfraFault as fault:
            # A hook may have a bug that only correct work triggers, which a nop control run would not reveal.
            has_control = trial.own_box is not None and (self._can_use_reference or isinstance(fault, HookTimeout))
            if fault.retry or not (has_control and await self._work_elsewhere(hooks)):
                raise
            if isinstance(fault, HookTimeout):
                raise _BrokenByAgent(fault) from None
        try:  # Retry once, in case something outside the box was briefly unavailable.
            return await hooks(self._graded_trial(trial.own_box))
        except InfraFault as fault:
            if fault.retry:
                raise
            raise _BrokenByAgent(fault) from None

    async def _work_elsewhere(self, hooks: _Hooks[Any]) -> bool:
        """Whether the hooks work on a control box. They still get the agent's text and state, since failing on those is
        the taskset's fault."""
        async with self._control("reference" if self._can_use_reference else "nop") as trial:
            box = trial.box
            try:
                if self._artifacts:
                    box = await self._empty_box()
                    await copy_artifacts(trial.box, box, self._artifacts)
                await hooks(self._graded_trial(box))
            except (InfraFault, BoxOutOfMemory):
                return False
            finally:
                await box.stop()
        return True

    @asynccontextmanager
    async def _control(self, solver: BuiltInSolver) -> AsyncIterator[Trial[Any]]:
        """A trial in a fresh box, after its set-up and this solver."""
        trial = self.new_trial()
        try:
            await trial.set_up()
            await act(self.taskset, trial, SolverSpec(kind=solver))
            yield trial
        except (BoxLost, BoxOutOfMemory) as error:  # Do not blame the agent for a control box.
            raise InfraFault(f"in a control run, {error}") from None
        finally:
            if trial.own_box:
                await trial.own_box.stop()

    async def _empty_box(self) -> Box:
        spec = self.taskset.box_for(self.taskset.parse_task(self.task))
        return await self.ctx.box(spec or BoxSpec())


async def _marked_rewards(taskset: Taskset[Any], trial: Trial[Any]) -> Verdict:
    weights = reward_weights(taskset)
    given = {name: await _figure(trial, mark.method) for name, mark in marked(taskset, "reward").items()}
    rewards = {name: float(given[name]) for name in weights}
    counted = [name for name, weight in weights.items() if weight]
    if not counted:
        return Verdict(status=Status.SCORED)
    status, reason = Status.SCORED, ""
    if all(isinstance(given[name], bool) for name in counted):
        unmet = [name for name in counted if not given[name]]
        status, reason = (Status.TEST_FAILURE, f"not met: {', '.join(unmet)}") if unmet else (Status.PASSED, "")
    total = weighted_mean([(rewards[name], weights[name]) for name in counted])
    return Verdict(status=status, reason=reason, rewards=rewards | {REWARD: total})


async def _figure(trial: Trial[Any], hook: Callable[..., Any]) -> float | bool:
    value = await trial.caller.hook(hook, trial)
    if isinstance(value, bool) or type(value).__name__ in ("bool", "bool_"):  # NumPy has its own.
        return bool(value)
    if not (isinstance(value, numbers.Real) and abs(value) < _LARGEST):
        wrong = shorten(repr(value))
        raise InfraFault(f"the taskset's {hook.__name__} gave {wrong}, and not a bool or a finite number", retry=False)
    return float(value)
