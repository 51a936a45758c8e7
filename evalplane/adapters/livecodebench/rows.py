"""Validates a row of the dataset, and converts it to a `ContestProblem`."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from evalplane.adapters.livecodebench.private_tests import decode_private_tests
from evalplane.grading import BadInput, Row, parse_rows
from evalplane.grading.contest import (
    MAX_TEST_BYTES,
    ContestProblem,
    IOPair,
    date_field,
    json_field,
    name_field,
    pairs_field,
    parse_arguments,
    parse_json,
    parse_pair,
    text_field,
    write_pack,
)

PUBLIC, PRIVATE = "public", "private"

_JSON_OR_NOTHING = re.compile(r"\s*(\[|$)")


def read_row(row: Row, packs: Path) -> ContestProblem:
    task_id = name_field(row, "question_id", required=True)
    fields = {
        "statement": text_field(row, "question_content", required=True),
        "title": text_field(row, "question_title"),
        "contest_id": name_field(row, "contest_id"),
        "platform": name_field(row, "platform", required=True).lower(),
        "difficulty": name_field(row, "difficulty", required=True).lower(),
        "date": date_field(row, "contest_date", required=True),
        "starter_code": text_field(row, "starter_code"),
        "method": _method(row),
    }
    public = pairs_field(row, "public_test_cases")
    for index, pair in enumerate(public if fields["method"] else ()):
        try:
            parse_arguments(pair.input)
            parse_json(pair.output)
        except ValueError as error:
            raise BadInput(f"{row.where}: public test {index} of a call-based task is not JSON: {error}") from None
    tests = write_pack(itertools.chain(public, _private_pairs(row)), packs, f"{row.where} ({task_id})")
    suites = [(name, count) for name, count in ((PUBLIC, len(public)), (PRIVATE, tests.tests - len(public))) if count]
    return ContestProblem.model_validate({"task_id": task_id, "tests": tests, "suites": suites, **fields})


def _method(row: Row) -> str:
    """The method to call, if any. As in upstream, this decides the kind of tests, and `testtype` is ignored."""
    metadata = json_field(row, "metadata", {})
    if not isinstance(metadata, dict):
        raise BadInput(f'{row.where}: "metadata" should be a JSON object')
    method = metadata.get("func_name")
    if method is None and "class Solution" in text_field(row, "starter_code"):
        raise BadInput(f'{row.where}: the task has starter code, but "metadata" has no "func_name" to call')
    if not (method is None or (isinstance(method, str) and method.isidentifier())):
        raise BadInput(f'{row.where}: "func_name" should be the name of a method')
    return method or ""


def _private_pairs(row: Row) -> Iterator[IOPair]:
    name = "private_test_cases"
    encoded = row.fields.get(name)
    if not isinstance(encoded, str) or _JSON_OR_NOTHING.match(encoded):
        yield from pairs_field(row, name)
        return
    where = f'{row.where}, in "{name}"'
    for index, test in enumerate(parse_rows(where, decode_private_tests(encoded, where), MAX_TEST_BYTES)):
        yield parse_pair(test.fields, f"{where}: test {index}")
