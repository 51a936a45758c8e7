"""The taskset `stdio`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from evalplane.adapters.stdio.rows import read_row
from evalplane.domain.base import json_digest
from evalplane.domain.errors import BadInput
from evalplane.domain.interface import Cache, Dataset, Download
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.domain.text import size_text
from evalplane.domain.trials import Task, TrialRecord
from evalplane.grading.contest.checker import check_source
from evalplane.grading.contest.grader import Rules
from evalplane.grading.contest.index import load_dataset
from evalplane.grading.contest.options import ContestOptions
from evalplane.grading.contest.problems import ContestProblem
from evalplane.grading.contest.taskset import ContestTaskset
from evalplane.grading.samples import samples_jsonl

_MAX_CHECKER_LENGTH = 256 << 10


def _check_size(source: str) -> str:
    if len(source) > _MAX_CHECKER_LENGTH:
        raise ValueError(f"is over the limit of {size_text(_MAX_CHECKER_LENGTH)}")
    return source


class CheckerOptions(ContestOptions):
    # The default for problems without a checker. It is source code, never a path, since any client can send it.
    checker: Annotated[str, AfterValidator(_check_size), AfterValidator(check_source)] | None = None


class Stdio(ContestTaskset[CheckerOptions]):
    name = "stdio"
    rules = Rules()
    downloads: Sequence[Download] = ()
    upstream_names: Sequence[str] = ("samples.jsonl",)

    @property
    def options(self) -> dict[str, Any]:
        return super().options | self._options.model_dump(include={"checker"}, exclude_none=True)

    @property
    def grader_digest(self) -> str:
        return json_digest(super().grader_digest, self._options.checker)

    def load(self, path: Path | None, cache: Cache) -> Dataset:
        if path is None:
            raise BadInput("stdio grades problems of your own: give --dataset FILE, with task_id, statement and tests")
        is_checked = bool(self._options.checker)
        kind = f"{self.name}-checked" if is_checked else self.name
        reader = partial(read_row, has_common_checker=is_checked)
        return load_dataset(kind, [path], reader, cache, lambda _: "custom")

    def _problem(self, task: Task) -> ContestProblem:
        problem = ContestProblem.from_task(task)
        return problem.model_copy(update={"checker": problem.checker or self._options.checker or ""})

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        return {"samples.jsonl": samples_jsonl(records())}


STDIO = Stdio(CheckerOptions())
