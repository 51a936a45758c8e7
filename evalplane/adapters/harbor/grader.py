"""Turns the rewards that a task's tests wrote into a verdict, and adds the judge's score if there is one."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from evalplane.adapters.harbor.config import HarborOptions
from evalplane.adapters.harbor.controls import Controls, StepVerification
from evalplane.adapters.harbor.environments import Environments
from evalplane.adapters.harbor.task import HarborTask
from evalplane.grading import Answer, Box, Context, GraderNeeds, Status, Task, Verdict
from evalplane.grading.agents import (
    BROKE_GRADING,
    BY_REFERENCE,
    REWARD,
    ControlResults,
    grade_with_judge,
    judge_shares_box,
    needs_with_judge,
    restore_artifacts,
    with_zero_judge_reward,
)

FROM_ARTIFACTS = "from_artifacts"


@dataclass(frozen=True)
class HarborGrader:
    task: HarborTask
    options: HarborOptions
    results: ControlResults = field(default_factory=ControlResults)

    @property
    def needs(self) -> GraderNeeds:
        is_separate = not self.task.config.steps and self.task.phases[0].is_separate
        return needs_with_judge(self.options.judge, "answer" if is_separate else "live_box")

    async def grade(self, task: Task, answer: Answer, ctx: Context) -> Verdict:
        harbor_task, rubric, environments = self.task, self.options.judge, Environments(self.task, self.options, ctx)
        live = ctx.live_box()
        controls = Controls(environments, self.results, task.id, BY_REFERENCE in answer.state, from_artifacts=not live)
        verdict = self._from_steps(answer) if harbor_task.config.steps else await self._verify(controls, answer)
        if rubric is None:
            return verdict
        if BROKE_GRADING in verdict.notes:
            return with_zero_judge_reward(rubric, verdict)
        if live and not judge_shares_box(rubric):
            await live.stop()
        egress = self.options.agent_egress or harbor_task.phases[-1].agent_egress

        async def fresh_box() -> Box:
            box = await environments.start(harbor_task.config.environment, harbor_task.environment, harbor_task.egress)
            for phase in harbor_task.phases:
                await restore_artifacts(ctx, box, phase.artifacts, answer.files)
            return box

        answer = answer.model_copy(update={"state": {"prompt": harbor_task.instructions}})
        return await grade_with_judge(rubric, verdict, answer, ctx, fresh_box, egress)

    async def _verify(self, controls: Controls, answer: Answer) -> Verdict:
        (phase,), live = self.task.phases, controls.environments.ctx.live_box()
        if live and phase.is_separate and not judge_shares_box(self.options.judge):
            await live.stop()
        run = await StepVerification(controls, 0, None if phase.is_separate else live, answer.files, answer.logs).run()
        if run.reward is None:
            verdict = _broken_verifier_verdict(run.status, run.problem, {REWARD: 0.0})
        else:
            verdict = _verdict([run.rewards | {REWARD: run.reward}])
        notes = verdict.notes if live or phase.is_separate else (*verdict.notes, FROM_ARTIFACTS)
        return verdict.model_copy(update={"logs": {"verifier": run.log}, "notes": notes})

    def _from_steps(self, answer: Answer) -> Verdict:
        """Scores the steps that were reached, as Harbor does. An agent that breaks a step also fails the later ones, or
        it could raise its mean by ending the trial."""
        steps: Any = answer.state["steps"]
        last, unreached = steps[-1], len(self.task.steps) - len(steps)
        given = [step.get("rewards", {REWARD: 0.0}) for step in steps]
        metrics = {f"step.{step['name']}": rewards[REWARD] for step, rewards in zip(steps, given, strict=True)}
        if "problem" in last:
            given += [{REWARD: 0.0}] * unreached
        if self.task.config.multi_step_reward_strategy == "final":
            given = given[-1:]
        if "problem" in last:
            verdict = _broken_verifier_verdict(
                Status(last["status"]), f"at the step {last['name']}, {last['problem']}", _means(given)
            )
        else:
            verdict = _verdict(given, cut_short_at=last["name"] if unreached else "")
        return verdict.model_copy(update={"metrics": metrics})


def _means(steps: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """The mean of each key over the steps. A key that a step lacks counts as 0."""
    names = dict.fromkeys(name for rewards in steps for name in rewards)
    return {name: math.fsum(rewards.get(name, 0.0) for rewards in steps) / len(steps) for name in names}


def _verdict(steps: Sequence[Mapping[str, float]], cut_short_at: str = "") -> Verdict:
    means = _means(steps)
    if all(rewards[REWARD] == 1 for rewards in steps) and not cut_short_at:
        return Verdict(status=Status.PASSED, rewards=means)
    reason = f"it fell short of min_reward at the step {cut_short_at}" if cut_short_at else ""
    status = Status.SCORED if means[REWARD] else Status.TEST_FAILURE
    return Verdict(status=status, reason=reason or f"the tests gave {means[REWARD]:g}", rewards=means)


def _broken_verifier_verdict(status: Status, problem: str, rewards: dict[str, float]) -> Verdict:
    reason = f"the agent's work broke the verifier: {problem}"
    return Verdict(
        status=Status.SCORED if rewards[REWARD] else status, reason=reason, rewards=rewards, notes=(BROKE_GRADING,)
    )
