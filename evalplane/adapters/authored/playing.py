"""The solver and the grader of a taskset that a user wrote."""

import json
import numbers
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from evalplane.adapters.agentic import artifacts
from evalplane.adapters.agentic.artifacts import Artifact
from evalplane.adapters.agentic.base import MAIN_BOX, REWARD
from evalplane.adapters.agentic.judges import judged, shares_the_box
from evalplane.adapters.agentic.rubrics import Rubric, weighted_mean
from evalplane.adapters.authored.hooks import as_the_trials_fault, marked
from evalplane.adapters.authored.loading import Authored
from evalplane.adapters.authored.trial import Trial
from evalplane.domain.boxes import Box, BoxSpec
from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.interface import Context, GraderNeeds
from evalplane.domain.runs import SolverSpec
from evalplane.domain.text import shorten
from evalplane.domain.traces import text_of
from evalplane.domain.trials import Answer, Task, Verdict

_LARGEST: Any = 1e100

Loader = Callable[[Context], Awaitable[Authored]]


@dataclass(frozen=True)
class AuthoredSolver:
    load: Loader
    spec: SolverSpec
    is_judged: bool

    async def solve(self, task: Task, ctx: Context) -> Answer:
        authored = await self.load(ctx)
        taskset = authored.taskset
        with as_the_trials_fault("task"):
            trial = Trial(taskset, authored.data_of(task), ctx, self.spec.model)
        await trial.set_up()
        if self.spec.kind != "nop":
            is_model = self.spec.model is not None
            text = await trial.caller.hook(
                taskset.solve if is_model else taskset.reference, trial, is_timed=not is_model
            )
            trial.text = text if isinstance(text, str) else trial.text
        files, remarks = await artifacts.gather(ctx, trial.box, _declared(authored)) if trial.own_box else ({}, [])
        if trial.own_box:
            ctx.workshop.keep(MAIN_BOX, trial.own_box)
        with as_the_trials_fault("trial.state, which has to be JSON,"):
            state = {"own": json.loads(json.dumps(trial.state, allow_nan=False)), "sample": trial.sample}
        if self.is_judged:
            state["prompt"] = _prompt_text(authored, trial.task)
        logs = {"artifacts": "\n".join(remarks)} if remarks else {}
        return Answer(text=trial.text, code="", files=files, state=state, logs=logs)


@dataclass(frozen=True)
class AuthoredGrader:
    load: Loader
    needs: GraderNeeds
    rubric: Rubric | None

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        authored = await self.load(ctx)
        with as_the_trials_fault("task"):
            trial = Trial(authored.taskset, authored.data_of(task), ctx)
        state: Any = json.loads(json.dumps(answer.state.get("own", {})))
        trial.state, trial.text, trial.traces = state, answer.text or "", list(answer.traces)
        declared, trial.own_box = _declared(authored), ctx.workshop.started(MAIN_BOX)

        async def fresh_box(name: str) -> Box:
            box = await ctx.workshop.box(name, authored.taskset.box_for(trial.task) or BoxSpec())
            await artifacts.restore(ctx, box, declared, answer.files)
            return box

        if declared and authored.has_figures and authored.taskset.box_for(trial.task):
            if trial.own_box and not shares_the_box(self.rubric):
                await trial.own_box.stop()
            trial.own_box = await fresh_box("rewards")
        verdict = await _verdict(authored, trial)
        if not self.rubric:
            return verdict
        if "prompt" not in answer.state:  # The answer is from a samples file, or from a run without a judge.
            answer = answer.model_copy(update={"state": {"prompt": _prompt_text(authored, trial.task)}})
        own = verdict if verdict.rewards else None
        combined = await judged(self.rubric, own, answer, ctx, lambda: fresh_box("judge"), trial.egress)
        return combined.model_copy(update={"metrics": verdict.metrics | combined.metrics})


async def _verdict(authored: Authored, trial: Trial[Any]) -> Verdict:
    taskset, weights = authored.taskset, authored.weights
    given = {name: await _figure(trial, getattr(taskset, name)) for name in (*weights, *marked(taskset, "metric"))}
    rewards = {name: float(given[name]) for name in weights}
    metrics = {name: float(value) for name, value in given.items() if name not in weights}
    counted = [name for name, weight in weights.items() if weight]
    if not counted:
        return Verdict(status=Status.SCORED, metrics=metrics)
    status, reason = Status.SCORED, ""
    if all(isinstance(given[name], bool) for name in counted):
        unmet = [name for name in counted if not given[name]]
        status, reason = (Status.TEST_FAILURE, f"not met: {', '.join(unmet)}") if unmet else (Status.PASSED, "")
    total = weighted_mean([(rewards[name], weights[name]) for name in counted])
    return Verdict(status=status, reason=reason, rewards=rewards | {REWARD: total}, metrics=metrics)


async def _figure(trial: Trial[Any], hook: Callable[..., Any]) -> float | bool:
    value = await trial.caller.hook(hook, trial)
    if isinstance(value, bool) or type(value).__name__ in ("bool", "bool_"):  # NumPy has its own.
        return bool(value)
    if not (isinstance(value, numbers.Real) and abs(value) < _LARGEST):
        wrong = shorten(repr(value))
        raise InfraFault(f"the taskset's {hook.__name__} gave {wrong}, and not a bool or a finite number", retry=False)
    return float(value)


def _declared(authored: Authored) -> list[Artifact]:
    return [Artifact.at(path) for path in authored.taskset.artifacts]


def _prompt_text(authored: Authored, task: Any) -> str:
    with as_the_trials_fault("prompt"):
        prompt = authored.taskset.prompt(task)
    return (
        prompt
        if isinstance(prompt, str)
        else "".join(one if isinstance(one, str) else text_of([one]) for one in prompt)
    )
