"""Reads a whole row: its statement, its tests and its reference solutions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from evalplane.domain.dataset_rows.fields import first_text, nested, present
from evalplane.domain.dataset_rows.references import read_references
from evalplane.domain.dataset_rows.statements import read_statement
from evalplane.domain.rewards import Tests, read_row_tests

_ID_FIELDS = ("task_id", "problem_id", "id", "question_id", "name")


class PublishedProblem(NamedTuple):
    id: str  # empty if the row has none
    statement: str
    tests: Tests | None
    defect: str  # why there are no tests
    lacks_tests: bool  # The row says that it has only a part of its problem's tests.
    references: list[str]
    groups: dict[str, str]  # its source and difficulty, where the row has them


def read_published_row(fields: Mapping[str, Any], language: str = "python") -> PublishedProblem:
    row = present(fields)
    tests, defect = read_row_tests(row)
    ids = (str(row[name]).strip() for name in _ID_FIELDS if type(row.get(name)) in (str, int))
    groups = {
        "source": first_text(row, "data_source", "source", "subset"),
        "difficulty": first_text(nested(row, "meta") | row, "difficulty", "gpt_difficulty").lower(),
    }
    return PublishedProblem(
        id=next((text for text in ids if 0 < len(text) <= 180 and text.isprintable()), ""),
        statement=read_statement(row),
        tests=tests,
        defect=defect,
        lacks_tests=row.get("official_tests_complete") is False,
        references=read_references(row, language),
        groups={name: value[:80] for name, value in groups.items() if value},
    )
