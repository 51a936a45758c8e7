"""A rubric, what a judge is told about it, and how its verdict is read."""

import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from evalplane.domain.base import Frozen
from evalplane.domain.text import shorten

Weight = Annotated[float, Field(ge=0, le=1e6)]
Scores = dict[str, tuple[float, str]]  # the score and its reason, by criterion


class Criterion(Frozen):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_ .-]{0,63}$")]
    description: Annotated[str, Field(min_length=1, max_length=10_000)]
    weight: Weight = 1.0


class Rubric(Frozen):
    kind: Literal["model-judge", "agentic-judge", "shared-agentic-judge"] = "model-judge"
    criteria: Annotated[tuple[Criterion, ...], Field(min_length=1, max_length=100)]
    instructions: Annotated[str, Field(max_length=100_000)] = ""
    weight: Weight = Field(default=1.0, description="Of the judge's reward.")
    task_weight: Weight = Field(default=1.0, description="Of the task's own reward.")
    seconds: Annotated[float, Field(gt=0, le=86_400)] = 900.0

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if len({criterion.name for criterion in self.criteria}) < len(self.criteria):
            raise ValueError("has two criteria with one name")
        if not (sum(criterion.weight for criterion in self.criteria) and self.weight + self.task_weight):
            raise ValueError("has only weights of 0")
        return self

    @property
    def text(self) -> str:
        criteria = "\n".join(f"- {criterion.name}: {criterion.description}" for criterion in self.criteria)
        shape = json.dumps({"criteria": {self.criteria[0].name: {"reason": "...", "score": 0.5}}})
        parts = (
            self.instructions,
            f"Score each criterion from 0 (not met) to 1 (fully met):\n{criteria}",
            f"The verdict is JSON with an entry for every criterion, in this shape: {shape}",
        )
        return "\n\n".join(filter(None, parts))

    def scores(self, verdict: Any) -> Scores:
        """Reads the scores from a judge's verdict. Raises ValueError with the cause if the verdict is invalid."""
        given = verdict.get("criteria") if isinstance(verdict, dict) else None
        if not isinstance(given, dict):
            raise ValueError('it should be a JSON object with the key "criteria"')
        scores = {}
        for name in (criterion.name for criterion in self.criteria):
            entry = given.get(name)
            score, reason = (entry.get("score"), entry.get("reason", "")) if isinstance(entry, dict) else (entry, "")
            if not (isinstance(score, int | float) and 0 <= score <= 1):
                raise ValueError(f"{name} should have a score from 0 to 1, and has {shorten(json.dumps(score))}")
            scores[name] = float(score), shorten(str(reason), 4000)
        return scores

    def reward(self, scores: Scores) -> float:
        return weighted_mean([(scores[criterion.name][0], criterion.weight) for criterion in self.criteria])


def weighted_mean(values: list[tuple[float, float]]) -> float:
    return math.fsum(value * weight for value, weight in values) / math.fsum(weight for _, weight in values)
