"""Compares our verdicts on public tests with published ones, which used the private tests too."""

import gzip
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

GENERATIONS = ("o1-mini", "qwen2.5-7b-instruct")

_CUT = "...(truncated) ..."


class Contradiction(NamedTuple):
    task_id: str
    published: str
    ours: str


def read_generations(folder: Path, name: str) -> list[dict[str, Any]]:
    return json.loads(gzip.decompress((folder / f"{name}.json.gz").read_bytes()))


def must_pass(entry: dict[str, Any], row: dict[str, Any]) -> bool | None:
    """Whether the program must pass here. None if its published failure may have been on a private test."""
    if entry["graded_list"][0]:
        return True
    shown = json.loads(entry["metadata"][0]).get("inputs")
    for test in json.loads(row["public_test_cases"]) if shown is not None else ():
        text = test["input"]
        if "func_name" in row["metadata"]:
            text = str([json.loads(line) for line in text.split("\n")])
        if shown == (text if len(text) <= 300 else text[:150] + _CUT + text[-150:]):
            return False
    return None


def contradictions(
    published: Iterable[dict[str, Any]], rows: Iterable[dict[str, Any]], traces: Iterable[dict[str, Any]]
) -> Iterator[Contradiction]:
    rows_by_id, traces_by_id = {row["question_id"]: row for row in rows}, {trace["task_id"]: trace for trace in traces}
    for entry in published:
        task_id = entry["question_id"]
        trace = traces_by_id[task_id]
        if must_pass(entry, rows_by_id[task_id]) is (trace["status"] != "passed"):
            said = json.loads(entry["metadata"][0])
            theirs = said.get("error") or said.get("error_message") or "passed"
            yield Contradiction(task_id, theirs, trace["reason"] or trace["status"])
