"""Writes `eval_results.json` as EvalPlus does, so that scripts written for it keep working."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from evalplane.adapters.evalplus.problems import SUITES, EvalPlusProblem
from evalplane.grading import Report, Run, Status, SuiteResult, Task, TrialRecord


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
    for place, (task_id, group) in enumerate(itertools.groupby(records, lambda record: record.task_id)):
        trials = list(group)
        needs_inputs = any(suite.failed_test is not None for trial in trials for suite in trial.verdict.suites.values())
        problem = EvalPlusProblem.from_task(task(task_id)) if needs_inputs else None
        entries = [_entry(record, problem) for record in trials]
        yield f"{', ' if place else ''}{json.dumps(task_id)}: {json.dumps(entries)}"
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
    """Upstream calls one slow test a failure, and keeps "timeout" for a suite that did not end by itself."""
    if result.status is Status.PASSED:
        return "pass"
    return "timeout" if result.cut_short else "fail"
