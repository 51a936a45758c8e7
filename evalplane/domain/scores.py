"""A run's rewards, summed for each task. Every score and comparison follows from these."""

from collections.abc import Iterator
from typing import NamedTuple

from pydantic import Field

from evalplane.domain.base import Frozen


class TaskSums(NamedTuple):
    planned: int
    judged: int
    correct: int
    share: float


class RewardSums(Frozen):
    correct: list[int] = Field(description="Trials with a reward of 1.")
    shares: list[float] = Field(
        description="The sum of the rewards, each divided by the task's planned trials. Empty if all are 0 or 1."
    )
    lowest: float = Field(default=0.0, description="The lowest reward, or 0.")
    highest: float = Field(default=1.0, description="The highest reward, or 1.")


class Scores(Frozen):
    """Each list has an entry for each task."""

    task_ids: list[str]
    planned: list[int]
    judged: list[int] = Field(description="Trials with a capability verdict.")
    rewards: dict[str, RewardSums] = Field(description="The headline last.")
    is_scored: bool = Field(default=False, description="Some trial was graded by a number, and not by pass or fail.")
    cut_off: int = Field(default=0, description="Trials whose reply was cut off by a limit on tokens.")
    damage: str | None = Field(default=None, description="Why the run cannot be trusted.")

    def sums(self, reward: str) -> Iterator[TaskSums]:
        totals = self.rewards[reward]
        shares = totals.shares or map(int.__truediv__, totals.correct, self.planned)
        return map(TaskSums._make, zip(self.planned, self.judged, totals.correct, shares, strict=True))
