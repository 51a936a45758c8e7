"""Checks a row of a user's dataset, and freezes it into a problem."""

import difflib
from pathlib import Path

from evalplane.grading import BadInput, Row, shorten
from evalplane.grading.contest import (
    ContestProblem,
    check_source,
    date_field,
    listed_pairs,
    name_field,
    text_field,
    write_pack,
)

_MAX_SECONDS = 3600
# Unknown fields are ignored, but a typo in one of these names would silently change verdicts.
_OPTIONAL = ("checker", "time_limit")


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
    pairs = listed_pairs(row, "tests", "" if checker or has_common_checker else None)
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
        return check_source(source) if source.strip() else ""
    except ValueError as error:
        raise BadInput(f'{row.where}: "checker" {error}') from None


def _time_limit(row: Row) -> float | None:
    seconds = row.fields.get("time_limit")
    if seconds is None:
        return None
    if type(seconds) not in (int, float) or not 0 < seconds <= _MAX_SECONDS:
        raise BadInput(f'{row.where}: "time_limit" should be a number of seconds, above 0 and up to {_MAX_SECONDS}')
    return float(seconds)
