"""Reads samples files: EvalPlus's JSONL, and what lm-evaluation-harness and BigCode's harness write."""

import re
from collections.abc import Iterator
from pathlib import Path

from evalplane.adapters.evalplus.problems import signature
from evalplane.grading import BadInput, Dataset, Row, SampleEntry, check_length, from_row, read_rows

_BARE_LIST = "generations"


def read_entries(path: Path, dataset: Dataset) -> Iterator[SampleEntry]:
    task_ids, first_filter = list(dataset.tasks), None
    for place, row in enumerate(read_rows(path, list_field=_BARE_LIST)):
        if row.fields.keys() == {_BARE_LIST}:
            yield from _from_bigcode(row, task_ids[place : place + 1], dataset)
        elif row.fields.keys() >= {"doc", "filtered_resps"}:
            first_filter = first_filter if place else row.fields.get("filter")
            if row.fields.get("filter") == first_filter:  # The file repeats each reply for each of its filters.
                yield from _from_lm_eval(row, dataset)
        else:
            yield from_row(row)


def _from_bigcode(row: Row, task_ids: list[str], dataset: Dataset) -> Iterator[SampleEntry]:
    """BigCode identifies a task only by its list's position, so this checks that a program names the entry point."""
    programs = _texts(row, _BARE_LIST)
    if not task_ids:
        raise BadInput(f"{row.where}: the file has more lists of programs than the dataset has tasks")
    entry_point = signature(dataset.tasks[task_ids[0]]).entry_point
    if any(programs) and not any(re.search(rf"\b{entry_point} *[(=]", program) for program in programs):
        raise BadInput(
            f"{row.where}: by its place this list is for {task_ids[0]}, but none of its programs names {entry_point}. "
            'Give each sample a row of its own, with "task_id" and "solution".'
        )
    return (SampleEntry(row.where, task_ids[0], program) for program in programs)


def _from_lm_eval(row: Row, dataset: Dataset) -> Iterator[SampleEntry]:
    document = row.fields["doc"]
    task_id = document.get("task_id") if isinstance(document, dict) else None
    if type(task_id) is int and f"Mbpp/{task_id}" in dataset.tasks:
        task_id = f"Mbpp/{task_id}"
    return (SampleEntry(row.where, task_id, program) for program in _texts(row, "filtered_resps"))


def _texts(row: Row, name: str) -> list[str]:
    texts = row.fields[name]
    if isinstance(texts, list) and len(texts) == 1 and isinstance(texts[0], list):
        texts = texts[0]
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise BadInput(f"{row.where}: expected a list of programs, each a string")
    for text in texts:
        check_length(row.where, name, text)
    return texts
