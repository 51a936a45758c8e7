"""The options of a contest taskset, including its task filters."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from evalplane.domain.base import Frozen
from evalplane.domain.datasets import Dataset
from evalplane.domain.errors import BadInput
from evalplane.domain.text import counted, shorten
from evalplane.grading.contest.problems import ContestProblem

_DATE_LENGTH = len("2025-01-31")
_PLATFORMS = {"atcoder", "codeforces", "leetcode"}


def _check_date(text: str) -> str:
    text = text.strip()
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo or not re.match(r"\d{4}-\d\d-\d\d", text):
        raise ValueError("should be a date such as 2025-01-31, or a time such as 2025-01-31T18:30")
    return text if len(text) == _DATE_LENGTH else moment.isoformat()


def _split_names(value: Any) -> Any:
    given = [value] if isinstance(value, str) else value
    if not (isinstance(given, list | tuple) and all(isinstance(names, str) for names in given)):
        raise ValueError("should be a name, or a list of names")
    return sorted({name.strip().lower() for names in given for name in names.split(",")})


_Date = Annotated[str, AfterValidator(_check_date)]
_Names = Annotated[tuple[str, ...], BeforeValidator(_split_names)]


class ContestOptions(Frozen):
    start_date: _Date | None = None
    end_date: _Date | None = None
    difficulty: _Names = ()
    platform: _Names = ()
    float_tolerance: Annotated[float, Field(strict=True, ge=0, le=0.1)] | None = None
    skip_unknown: bool = False

    @model_validator(mode="after")
    def _check_dates(self) -> Self:
        if self.start_date and not self._is_early_enough(self.start_date):
            raise BadInput(f"--start-date {self.start_date} is after --end-date {self.end_date}")
        return self

    @property
    def filters(self) -> dict[str, Any]:
        names = {"start_date", "end_date", "difficulty", "platform"}
        return self.model_dump(mode="json", include=names, exclude_defaults=True)

    def select(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        if not self.filters:
            return dataset
        problems = [ContestProblem.from_task(task) for task in dataset.tasks.values()]
        for name, usual in (("difficulty", {"easy", "medium", "hard"}), ("platform", _PLATFORMS)):
            present = {getattr(problem, name) for problem in problems} - {""}
            unknown = set(getattr(self, name)) - present - usual
            if unknown:
                has = shorten(", ".join(sorted(present)), 200) or "none"
                raise BadInput(f"--{name}: no task has {shorten(min(unknown))!r}. The dataset has: {has}")
        kept = [problem for problem in problems if self._matches(problem)]
        if not kept:
            dates = sorted(problem.date[:_DATE_LENGTH] for problem in problems if problem.date)
            span = f"from {dates[0]} to {dates[-1]}" if dates else "without dates"
            raise BadInput(f"no task passes the filters. The dataset has {counted(len(problems), 'task')}, {span}.")
        midnight = f"{self.end_date}T00:00:00"
        late = sum(problem.date[:_DATE_LENGTH] == self.end_date and problem.date > midnight for problem in kept)
        if late:
            notify(
                f"--end-date includes the whole day, with {counted(late, 'task')} that LiveCodeBench's own runner "
                f"leaves out. To match it, give --end-date {self.end_date}T00:00"
            )
        return Dataset(dataset.info, {problem.task_id: dataset.tasks[problem.task_id] for problem in kept})

    def _matches(self, problem: ContestProblem) -> bool:
        return (
            (not self.difficulty or problem.difficulty in self.difficulty)
            and (not self.platform or problem.platform in self.platform)
            and (bool(problem.date) or not (self.start_date or self.end_date))
            and problem.date >= (self.start_date or "")
            and self._is_early_enough(problem.date)
        )

    def _is_early_enough(self, date: str) -> bool:
        return self.end_date is None or date[: len(self.end_date)] <= self.end_date
