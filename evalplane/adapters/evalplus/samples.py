"""Reads samples: EvalPlus's JSONL and folders, and what lm-evaluation-harness and BigCode's harness write."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from evalplane.adapters.evalplus.problems import signature
from evalplane.adapters.evalplus.solvers import build_program
from evalplane.domain.errors import BadInput
from evalplane.domain.interface import Dataset, Sample
from evalplane.domain.text import shorten
from evalplane.domain.trials import Answer
from evalplane.domain.user_files import Row, read_rows
from evalplane.grading.samples import Given, check_length, from_folder, from_row

_TASKSET_OF_ID = {"HumanEval": "humaneval+", "Mbpp": "mbpp+", "Starter": "starter"}
_BARE_LIST = "generations"


def read_samples(path: Path, dataset: Dataset, *, sanitize: bool) -> Iterator[Sample]:
    @lru_cache(maxsize=1024)
    def answer(task_id: str, text: str | None, continues: bool) -> Answer:
        code = build_program(dataset.tasks[task_id], text, continues_prompt=continues, sanitize=sanitize)
        return Answer(text=text, code=code, continues_prompt=continues)

    samples = from_folder(path, dataset) if os.path.isdir(path) else _from_file(path, dataset)
    for where, task_id, text, is_completion in samples:
        if not isinstance(task_id, str) or task_id not in dataset.tasks:
            raise _unknown_task(where, task_id, dataset)
        yield Sample(task_id, answer(task_id, text, is_completion))


def _from_file(path: Path, dataset: Dataset) -> Iterator[Given]:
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


def _from_bigcode(row: Row, task_ids: list[str], dataset: Dataset) -> Iterator[Given]:
    """BigCode identifies a task only by its list's position, so this checks that a program names the entry point."""
    programs = _texts(row, _BARE_LIST)
    if not task_ids:
        raise BadInput(f"{row.where}: the file has more lists of programs than the dataset has tasks")
    entry_point = signature(dataset.tasks[task_ids[0]])[1]
    if any(programs) and not any(re.search(rf"\b{entry_point} *[(=]", program) for program in programs):
        raise BadInput(
            f"{row.where}: by its place this list is for {task_ids[0]}, but none of its programs names {entry_point}. "
            'Give each sample a row of its own, with "task_id" and "solution".'
        )
    return (Given(row.where, task_ids[0], program) for program in programs)


def _from_lm_eval(row: Row, dataset: Dataset) -> Iterator[Given]:
    document = row.fields["doc"]
    task_id = document.get("task_id") if isinstance(document, dict) else None
    if type(task_id) is int and f"Mbpp/{task_id}" in dataset.tasks:
        task_id = f"Mbpp/{task_id}"
    return (Given(row.where, task_id, program) for program in _texts(row, "filtered_resps"))


def _texts(row: Row, name: str) -> list[str]:
    texts = row.fields[name]
    if isinstance(texts, list) and len(texts) == 1 and isinstance(texts[0], list):
        texts = texts[0]
    if not (isinstance(texts, list) and all(isinstance(text, str) for text in texts)):
        raise BadInput(f"{row.where}: expected a list of programs, each a string")
    for text in texts:
        check_length(row.where, name, text)
    return texts


def _unknown_task(where: str, task_id: object, dataset: Dataset) -> BadInput:
    example = next(iter(dataset.tasks))
    family = str(task_id).partition("/")[0]
    hint = f"The dataset's ids look like {example}."
    if family == example.partition("/")[0]:
        hint = f"The dataset (version {dataset.info.version}) does not have it."
    elif family in _TASKSET_OF_ID:
        hint = f"These look like samples for {_TASKSET_OF_ID[family]}."
    return BadInput(f"{where}: unknown task id {shorten(repr(task_id))}. {hint}")
