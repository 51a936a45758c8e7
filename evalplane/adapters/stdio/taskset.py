"""The taskset `stdio`: contest problems from a user's own file."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from evalplane.grading import (
    BadInput,
    Cache,
    Dataset,
    LanguageName,
    Report,
    Row,
    Run,
    Runtime,
    Task,
    TrialRecord,
    json_digest,
    samples_jsonl,
    shorten,
    size_text,
)
from evalplane.grading.contest import (
    ContestOptions,
    ContestProblem,
    ContestTaskset,
    date_field,
    load_problems,
    name_field,
    pairs_field,
    text_field,
    validate_checker,
    write_pack,
)

_MAX_CHECKER_LENGTH = 256 << 10
_MAX_SECONDS = 3600
# Unknown fields are ignored, but a typo in one of these names would silently change verdicts.
_OPTIONAL = ("checker", "time_limit")


def _check_size(source: str) -> str:
    if len(source) > _MAX_CHECKER_LENGTH:
        raise ValueError(f"is over the limit of {size_text(_MAX_CHECKER_LENGTH)}")
    return source


class CheckerOptions(ContestOptions):
    # The default for problems without a checker. It is source code, never a path, since any client can send it.
    checker: Annotated[str, AfterValidator(_check_size), AfterValidator(validate_checker)] | None = None
    language: LanguageName = "python"


class Stdio(ContestTaskset):
    """Contest problems of your own."""

    Options = CheckerOptions
    upstream_names = ("samples.jsonl",)

    def recorded_options(self) -> dict[str, Any]:
        own: dict[str, Any] = self.options.model_dump(include={"checker", "language"}, exclude_defaults=True)
        return super().recorded_options() | own

    @cached_property
    def runtime(self) -> Runtime:  # type: ignore[override]
        return Runtime.named(self.options.language)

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


def read_row(row: Row, packs: Path, *, has_common_checker: bool = False) -> ContestProblem:
    task_id = name_field(row, "task_id", "id", required=True)
    statement = text_field(row, "statement", "prompt", required=True)
    if "tests" not in row.fields:
        raise BadInput(f'{row.where}: a dataset row needs "tests". The row has: {shorten(", ".join(row.fields))}')
    for name in row.fields:
        close = difflib.get_close_matches(name[:20].lower(), _OPTIONAL, n=1, cutoff=0.85)
        if close and close[0] not in row.fields:
            raise BadInput(f"{row.where}: {shorten(name)!r} is not a known field. Did you mean {close[0]}?")
    checker = _checker(row)
    pairs = pairs_field(row, "tests", "" if checker or has_common_checker else None)
    tests = write_pack(pairs, packs, f"{row.where} ({task_id})")
    return ContestProblem(
        task_id=task_id,
        statement=statement,
        tests=tests,
        suites=(("stdio", tests.tests),),
        platform=name_field(row, "platform").lower(),
        difficulty=name_field(row, "difficulty").lower(),
        date=date_field(row, "date"),
        checker=checker,
        reference=text_field(row, "solution"),
        time_limit=_time_limit(row),
    )


def _checker(row: Row) -> str:
    source = text_field(row, "checker")
    try:
        return validate_checker(source) if source.strip() else ""
    except ValueError as error:
        raise BadInput(f'{row.where}: "checker" {error}') from None


def _time_limit(row: Row) -> float | None:
    seconds = row.fields.get("time_limit")
    if seconds is None:
        return None
    if type(seconds) not in (int, float) or not 0 < seconds <= _MAX_SECONDS:
        raise BadInput(f'{row.where}: "time_limit" should be a number of seconds, above 0 and up to {_MAX_SECONDS}')
    return float(seconds)
