"""Reads samples from EvalPlus, lm-evaluation-harness and BigCode, and writes EvalPlus's `eval_results.json`."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from evalplane.adapters.evalplus.problems import SUITES, EvalPlusProblem, signature
from evalplane.grading import (
    BadInput,
    Dataset,
    Report,
    Row,
    Run,
    SampleEntry,
    Status,
    SuiteResult,
    Task,
    TrialRecord,
    check_sample_length,
    parse_sample_row,
    read_rows,
)

_BARE_LIST = "generations"


def read_entries(path: Path, dataset: Dataset) -> Iterator[SampleEntry]:
    task_ids, first_filter = list(dataset.tasks), None
    for index, row in enumerate(read_rows(path, list_field=_BARE_LIST)):
        if row.fields.keys() == {_BARE_LIST}:
            yield from _from_bigcode(row, task_ids[index : index + 1], dataset)
        elif row.fields.keys() >= {"doc", "filtered_resps"}:
            first_filter = first_filter if index else row.fields.get("filter")
            if row.fields.get("filter") == first_filter:  # The file repeats each reply for each of its filters.
                yield from _from_lm_eval(row, dataset)
        else:
            yield parse_sample_row(row)


def _from_bigcode(row: Row, task_ids: list[str], dataset: Dataset) -> Iterator[SampleEntry]:
    """BigCode identifies a task only by its list's position, so this checks that a program names the entry point."""
    programs = _texts(row, _BARE_LIST)
    if not task_ids:
        raise BadInput(f"{row.where}: the file has more lists of programs than the dataset has tasks")
    entry_point = signature(dataset.tasks[task_ids[0]]).entry_point
    if any(programs) and not any(re.search(rf"\b{entry_point} *[(=]", program) for program in programs):
        raise BadInput(
            f"{row.where}: by position this list is for {task_ids[0]}, but none of its programs names {entry_point}. "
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
        check_sample_length(row.where, name, text)
    return texts


def eval_results(
    run: Run, report: Report, records: Iterable[TrialRecord], task: Callable[[str], Task]
) -> Iterator[str]:
    head = {
        "date": (run.finished_at or run.created_at).strftime("%Y-%m-%d %H:%M"),
        "hash": run.manifest.dataset.file_md5,
        "pass_at_k": {
            reward: {name: estimate.value for name, estimate in estimates.items()}
            for reward, estimates in report.metrics.items()
        },
    }
    yield json.dumps(head)[:-1] + ', "eval": {'
    for index, (task_id, group) in enumerate(itertools.groupby(records, lambda record: record.task_id)):
        trials = list(group)
        needs_inputs = any(suite.failed_test is not None for trial in trials for suite in trial.verdict.suites.values())
        problem = EvalPlusProblem.from_task(task(task_id)) if needs_inputs else None
        entries = [_entry(record, problem) for record in trials]
        yield f"{', ' if index else ''}{json.dumps(task_id)}: {json.dumps(entries)}"
    yield "}}\n"


def _entry(record: TrialRecord, problem: EvalPlusProblem | None) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "task_id": record.task_id,
        "solution": record.answer.code if record.answer else None,
    }
    for name in SUITES:
        result = record.verdict.suites.get(name)
        entry[f"{name}_status"] = result and _upstream_status(result)
        failed = result.failed_test if result else None
        entry[f"{name}_fail_tests"] = [problem.inputs(name)[failed]] if problem and failed is not None else []
    return entry


def _upstream_status(result: SuiteResult) -> str:
    """Upstream reports one slow test as "fail", and uses "timeout" only for a suite that had to be stopped."""
    if result.status is Status.PASSED:
        return "pass"
    return "timeout" if result.cut_short else "fail"
