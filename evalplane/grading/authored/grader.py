"""The grader of a taskset that a user wrote."""

import json
import numbers
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from evalplane.domain.boxes import Box, BoxOutOfMemory, BoxSpec
from evalplane.domain.errors import BoxLost, InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.interface import Context, GraderNeeds
from evalplane.domain.runs import BuiltInSolver, SolverSpec
from evalplane.domain.text import shorten
from evalplane.domain.trials import Answer, Task, Verdict
from evalplane.grading.agents import artifacts
from evalplane.grading.agents.base import BROKE_GRADING, BY_REFERENCE, MAIN_BOX, REWARD
from evalplane.grading.agents.findings import Findings
from evalplane.grading.agents.judges import judged, shares_the_box, unjudged
from evalplane.grading.agents.leftovers import asks_for_processes, end_unneeded
from evalplane.grading.agents.rubrics import Rubric, weighted_mean
from evalplane.grading.authored.hooks import HookTimeout, as_the_trials_fault, marked
from evalplane.grading.authored.loader import Authored
from evalplane.grading.authored.solver import Loader, act
from evalplane.grading.authored.trial import Trial

_LARGEST: Any = 1e100

T = TypeVar("T")
_Hooks = Callable[[Authored, Trial[Any]], Awaitable[T]]


class _BrokenByAgent(Exception):
    def __init__(self, fault: Exception) -> None:
        self.fault = fault


@dataclass(frozen=True)
class AuthoredGrader:
    load: Loader
    needs: GraderNeeds
    rubric: Rubric | None
    findings: Findings = field(default_factory=Findings)

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        grading = _Grading(await self.load(ctx), task, answer, ctx)
        authored, trial, box = grading.authored, grading.new_trial(), ctx.workshop.started(MAIN_BOX)
        has_own_box = bool(authored.artifacts and authored.has_figures and authored.taskset.box_for(trial.task))
        remarks = ""
        if box and (shares_the_box(self.rubric) or not has_own_box):
            remarks = await end_unneeded(box, partial(self.findings.get, "processes", grading.task_needs_processes))
        elif box:
            await box.stop()
        verdict = await grading.verdict(await grading.fresh_box("rewards") if has_own_box else box)
        if remarks:
            verdict = verdict.model_copy(update={"logs": verdict.logs | {"processes": remarks}})
        if not self.rubric:
            return verdict
        if BROKE_GRADING in verdict.notes:
            return unjudged(self.rubric, verdict)
        if "prompt" not in answer.state:  # The answer is from a samples file, or from a run without a judge.
            answer = answer.model_copy(update={"state": {"prompt": trial.prompt_text()}})
        own = verdict if verdict.rewards else None
        combined = await judged(self.rubric, own, answer, ctx, partial(grading.fresh_box, "judge"), trial.egress)
        rewards = dict.fromkeys(verdict.rewards, 0.0) | combined.rewards
        update = {"metrics": verdict.metrics | combined.metrics, "logs": verdict.logs | combined.logs}
        return combined.model_copy(update={**update, "rewards": rewards})


@dataclass(frozen=True)
class _Grading:
    authored: Authored
    task: Task
    answer: Answer
    ctx: Context

    def new_trial(self) -> Trial[Any]:
        with as_the_trials_fault("task"):
            return Trial(self.authored.taskset, self.authored.task_data(self.task), self.ctx)

    async def fresh_box(self, name: str) -> Box:
        box = await self._empty_box(name)
        await artifacts.restore(self.ctx, box, self.authored.artifacts, self.answer.files)
        return box

    async def verdict(self, box: Box | None) -> Verdict:
        trial = self._graded_trial(box)
        try:
            verdict = await self._run_hooks(_rewards, trial)
        except _BrokenByAgent as broken:
            cause, _, details = str(broken.fault).partition("\n")
            is_counted = any(self.authored.weights.values())
            return Verdict(
                status=Status.OOM if isinstance(broken.fault, BoxOutOfMemory) else Status.TEST_FAILURE,
                reason=f"the agent's work broke its grading: {cause}",
                rewards=dict.fromkeys([*self.authored.weights, REWARD], 0.0) if is_counted else {},
                logs={"error": details} if details else {},
                notes=(BROKE_GRADING,),
            )
        try:
            return verdict.model_copy(update={"metrics": await self._run_hooks(_metrics, trial)})
        except _BrokenByAgent as broken:  # A metric is no part of the reward.
            return verdict.model_copy(update={"logs": {"metrics": str(broken.fault)}})

    async def task_needs_processes(self) -> bool:
        """True if the task asks for background processes, or its reference leaves some and fails without them."""
        if self.authored.taskset.keep_processes:
            return True
        with suppress(InfraFault):  # A taskset with its own `solve` may have no prompt.
            if asks_for_processes(f"{self.authored.taskset.system} {self.new_trial().prompt_text()}"):
                return True
        if not self.authored.has_reference:
            return False
        async with self._control("reference") as trial:
            if not await trial.box.find_leftovers(spare_services=False):
                return False
            await trial.box.end_leftovers(spare_services=False)
            try:
                return (await _rewards(self.authored, trial)).status is not Status.PASSED
            except InfraFault:
                return True

    @property
    def _can_use_reference(self) -> bool:
        return self.authored.has_reference and BY_REFERENCE not in self.answer.state

    def _graded_trial(self, box: Box | None) -> Trial[Any]:
        trial = self.new_trial()
        trial.state = json.loads(json.dumps(self.answer.state.get("own", {})))
        trial.text, trial.traces, trial.own_box = self.answer.text or "", list(self.answer.traces), box
        return trial

    async def _run_hooks(self, hooks: _Hooks[T], trial: Trial[Any]) -> T:
        """Runs the hooks. If they fail on the agent's box but work on a control box, the agent is to blame."""
        try:
            return await hooks(self.authored, trial)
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
            return await hooks(self.authored, self._graded_trial(trial.own_box))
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
                if self.authored.artifacts:
                    box = await self._empty_box("control rewards")
                    await artifacts.copy_between(trial.box, box, self.authored.artifacts)
                await hooks(self.authored, self._graded_trial(box))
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
            await trial.set_up("control")
            await act(self.authored, trial, SolverSpec(kind=solver))
            yield trial
        except (BoxLost, BoxOutOfMemory) as error:  # Do not blame the agent for a control box.
            raise InfraFault(f"in a control run, {error}") from None
        finally:
            if trial.own_box:
                await trial.own_box.stop()

    async def _empty_box(self, name: str) -> Box:
        spec = self.authored.taskset.box_for(self.authored.task_data(self.task))
        return await self.ctx.workshop.box(name, spec or BoxSpec())


async def _rewards(authored: Authored, trial: Trial[Any]) -> Verdict:
    taskset, weights = authored.taskset, authored.weights
    given = {name: await _figure(trial, getattr(taskset, name)) for name in weights}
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


async def _metrics(authored: Authored, trial: Trial[Any]) -> dict[str, float]:
    taskset = authored.taskset
    return {name: float(await _figure(trial, getattr(taskset, name))) for name in marked(taskset, "metric")}


async def _figure(trial: Trial[Any], hook: Callable[..., Any]) -> float | bool:
    value = await trial.caller.hook(hook, trial)
    if isinstance(value, bool) or type(value).__name__ in ("bool", "bool_"):  # NumPy has its own.
        return bool(value)
    if not (isinstance(value, numbers.Real) and abs(value) < _LARGEST):
        wrong = shorten(repr(value))
        raise InfraFault(f"the taskset's {hook.__name__} gave {wrong}, and not a bool or a finite number", retry=False)
    return float(value)
