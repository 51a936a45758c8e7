"""The taskset `stdio`."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from evalplane.adapters.stdio.rows import read_row
from evalplane.grading import (
    BadInput,
    Cache,
    Dataset,
    Report,
    Run,
    Task,
    TrialRecord,
    json_digest,
    samples_jsonl,
    size_text,
)
from evalplane.grading.contest import ContestOptions, ContestProblem, ContestTaskset, check_source, load_problems

_MAX_CHECKER_LENGTH = 256 << 10


def _check_size(source: str) -> str:
    if len(source) > _MAX_CHECKER_LENGTH:
        raise ValueError(f"is over the limit of {size_text(_MAX_CHECKER_LENGTH)}")
    return source


class CheckerOptions(ContestOptions):
    # The default for problems without a checker. It is source code, never a path, since any client can send it.
    checker: Annotated[str, AfterValidator(_check_size), AfterValidator(check_source)] | None = None


class Stdio(ContestTaskset):
    """Contest problems of your own."""

    Options = CheckerOptions
    upstream_names = ("samples.jsonl",)

    def recorded_options(self) -> dict[str, Any]:
        return super().recorded_options() | ({"checker": self.options.checker} if self.options.checker else {})

    @cached_property
    def grader_digest(self) -> str:
        return json_digest(super().grader_digest, self.options.checker)

    def load_tasks(self, path: Path | None, cache: Cache) -> Dataset:
        if path is None:
            raise BadInput("stdio grades problems of your own: give --dataset FILE, with task_id, statement and tests")
        is_checked = bool(self.options.checker)
        kind = f"{self.name}-checked" if is_checked else self.name
        reader = partial(read_row, has_common_checker=is_checked)
        return load_problems(kind, [path], reader, cache, lambda _: "custom")

    def parse_task(self, task: Task) -> ContestProblem:
        problem = ContestProblem.from_task(task)
        return problem.model_copy(update={"checker": problem.checker or self.options.checker or ""})

    def upstream_files(
        self, run: Run, report: Report, records: Callable[[], Iterable[TrialRecord]], task: Callable[[str], Task]
    ) -> Mapping[str, Iterable[str]]:
        return {"samples.jsonl": samples_jsonl(records())}
