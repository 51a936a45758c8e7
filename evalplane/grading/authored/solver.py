"""The solver of a taskset that a user wrote."""

import json
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from evalplane.domain.interface import Context
from evalplane.domain.runs import SolverSpec
from evalplane.domain.trials import Answer, Task
from evalplane.grading.agents import artifacts
from evalplane.grading.agents.base import BY_REFERENCE, MAIN_BOX
from evalplane.grading.authored.hooks import as_the_trials_fault
from evalplane.grading.authored.loader import Authored
from evalplane.grading.authored.trial import Trial

Loader = Callable[[Context], Awaitable[Authored]]


@dataclass(frozen=True)
class AuthoredSolver:
    load: Loader
    spec: SolverSpec
    is_judged: bool

    async def solve(self, task: Task, ctx: Context) -> Answer:
        authored = await self.load(ctx)
        with as_the_trials_fault("task"):
            trial = Trial(authored.taskset, authored.task_data(task), ctx, self.spec.model)
        await trial.set_up()
        await act(authored, trial, self.spec)
        files, remarks = await artifacts.gather(ctx, trial.box, authored.artifacts) if trial.own_box else ({}, [])
        if trial.own_box:
            ctx.workshop.keep(MAIN_BOX, trial.own_box)
        with as_the_trials_fault("trial.state, which has to be JSON,"):
            state = {"own": json.loads(json.dumps(trial.state, allow_nan=False)), "sample": trial.sample}
        if self.is_judged:
            state["prompt"] = trial.prompt_text()
        if self.spec.kind == "reference":
            state[BY_REFERENCE] = True
        logs = {"artifacts": "\n".join(remarks)} if remarks else {}
        return Answer(text=trial.text, code="", files=files, state=state, logs=logs)


async def act(authored: Authored, trial: Trial[Any], spec: SolverSpec) -> None:
    if spec.kind == "nop":
        return
    hook = authored.taskset.solve if spec.model else authored.taskset.reference
    with trial.box.agent_turn() if trial.own_box else nullcontext():
        text = await trial.caller.hook(hook, trial, is_timed=not spec.model)
    if isinstance(text, str):
        trial.text = text
