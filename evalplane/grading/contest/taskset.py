"""What every contest taskset does alike."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput
from evalplane.domain.interface import Dataset, Description, Grader, Sample, Solver
from evalplane.domain.limits import Limits
from evalplane.domain.models import Generation, ModelSpec
from evalplane.domain.report import Note
from evalplane.domain.runs import SolverSpec
from evalplane.domain.trials import Answer, Task
from evalplane.grading.contest import solvers
from evalplane.grading.contest.extraction import Extractor
from evalplane.grading.contest.grader import REWARD, ContestGrader, Rules
from evalplane.grading.contest.notes import FLOAT_NOTES
from evalplane.grading.contest.options import ContestOptions
from evalplane.grading.contest.problems import ContestProblem
from evalplane.grading.contest.samples import read_samples

# Raise this with any change that could alter a verdict, here or in the box. It retires cached verdicts.
GRADER_VERSION = 2

# Each test has a fixed time, and the tests together have no limit but the sum.
_LIMITS = {"time": 6.0, "time_factor": 0.0, "suite_time": 86_400.0}
_DIFFICULTIES = ("easy", "medium", "hard")

OptionsT = TypeVar("OptionsT", bound=ContestOptions)


class ContestTaskset(Generic[OptionsT]):
    name: ClassVar[str]
    rules: ClassVar[Rules]
    rewards: Sequence[str] = (REWARD,)
    extractor = Extractor(follows_leaderboard=False)
    trial_notes: Mapping[str, str] = FLOAT_NOTES
    bundled_samples: Path | None = None

    def __init__(self, options: OptionsT) -> None:
        self._options = options

    def with_options(self, given: Mapping[str, Any]) -> Self:
        return type(self)(self._options.checked(given, self.name))

    @property
    def options(self) -> dict[str, Any]:
        tolerance = self._options.float_tolerance
        return self._options.filters | ({} if tolerance is None else {"float_tolerance": tolerance})

    @property
    def grader_digest(self) -> str:
        return json_digest("contest", GRADER_VERSION, astuple(self.rules), self.rewards, self._options.float_tolerance)

    def limits(self, given: Limits) -> Limits:
        limits = Limits(**_LIMITS | given.model_dump(exclude_unset=True))
        if limits.time_factor:
            raise BadInput(f"--time-factor does not apply to {self.name}, which times no reference. Give --time-limit.")
        return limits

    def select(self, dataset: Dataset, notify: Callable[[str], None]) -> Dataset:
        return self._options.select(dataset, notify)

    def has_reference(self, task: Task) -> bool:
        return bool(ContestProblem.from_task(task).reference.strip())

    def read_samples(self, path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
        return read_samples(path, dataset, self.extractor, sanitize=sanitize, skip_unknown=self._options.skip_unknown)

    def model_spec(self, name: str, given: Generation, repeats: int) -> ModelSpec:
        return solvers.model_spec(name, given)

    def extract_again(self, task: Task, answer: Answer, *, sanitize: bool) -> Answer:
        return self.extractor.with_code(task, answer, sanitize=sanitize)

    def solver(self, spec: SolverSpec) -> Solver:
        if spec.model:
            return solvers.ContestModelSolver(spec.model, self.extractor, sanitize=spec.sanitize)
        return solvers.ContestReferenceSolver() if spec.kind == "reference" else solvers.ContestNopSolver()

    def grader(self, task: Task) -> Grader:
        return ContestGrader(self._problem(task), self.rules, self._options.float_tolerance)

    def _problem(self, task: Task) -> ContestProblem:
        return ContestProblem.from_task(task)

    def statement(self, task: Task) -> str:
        problem = ContestProblem.from_task(task)
        return "\n\n".join(filter(None, [problem.title, problem.statement, problem.starter_code]))

    def describe(self, tasks: Iterable[Task]) -> Description:
        problems = [ContestProblem.from_task(task) for task in tasks]
        qualifiers, notes = self._caveats(problems)
        if (tolerance := self._options.float_tolerance) is not None:
            qualifiers.append(f"float tolerance {tolerance:g}")
        return Description(_groups(problems), qualifiers, notes, self.trial_notes)

    def _caveats(self, problems: Sequence[ContestProblem]) -> tuple[list[str], list[Note]]:
        """What has to stand beside the score, and what is known about single tasks."""
        return [], []


def _groups(problems: Sequence[ContestProblem]) -> dict[str, dict[str, list[str]]]:
    def by(value_of: Callable[[ContestProblem], str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for problem in problems:
            groups.setdefault(value_of(problem), []).append(problem.task_id)
        order = [name for name in _DIFFICULTIES if name in groups] + sorted(groups.keys() - {"", *_DIFFICULTIES})
        return {name: groups[name] for name in order}

    months = by(lambda problem: problem.date[: len("2025-01")])
    views = {
        "difficulty": by(lambda problem: problem.difficulty),
        "platform": by(lambda problem: problem.platform),
        "month": months,
        # The score on all that a model with this cutoff cannot have seen.
        "from_month": {
            first: [one for month, ids in months.items() if month >= first for one in ids] for first in months
        },
    }
    return {name: groups for name, groups in views.items() if groups}
