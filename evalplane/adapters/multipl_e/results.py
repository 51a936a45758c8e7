"""Writes results in upstream's layout: a folder for each language and a file for each task, as its pass_k.py reads."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any
from urllib.parse import quote

from evalplane.adapters.multipl_e.problems import Translation
from evalplane.grading import Run, Status, TrialRecord

FOLDER = "multipl-e-results/"

_STATUSES = {Status.PASSED: "OK", Status.COMPILE_ERROR: "SyntaxError", Status.TIMEOUT: "Timeout"}


def result_files(
    run: Run, records: Callable[[], Iterable[TrialRecord]], problem: Callable[[str], Translation]
) -> dict[str, Iterable[str]]:
    """Files that are read in order share one pass over the records, so only one task's are in memory."""
    model, benchmark = run.manifest.solver.model, run.manifest.options["benchmark"]
    sampling = {"temperature": model.temperature} if model and model.temperature is not None else {}
    task_ids = list(dict.fromkeys(record.task_id for record in records()))
    remaining: Iterator[tuple[str, Iterator[TrialRecord]]] = iter(())

    def text(task_id: str) -> Iterator[str]:
        nonlocal remaining
        trials = next((trials for name, trials in remaining if name == task_id), None)
        if trials is None:
            remaining = groupby(records(), lambda record: record.task_id)
            trials = next(trials for name, trials in remaining if name == task_id)
        task = problem(task_id)
        fields = task.model_dump(exclude={"id"}) | ({"language": "go_test.go"} if task.language == "go" else {})
        yield json.dumps(fields | sampling | {"results": [_result(task, trial) for trial in trials]}, indent=2)

    def name(task_id: str) -> str:
        language, _, task = task_id.partition("/")  # A stranger's bundle may hold any id, so it is quoted.
        return f"{FOLDER}{quote(f'{benchmark}-{language}', safe='')}/{quote(task, safe='')}.results.json"

    return {name(task_id): text(task_id) for task_id in task_ids}


def _result(task: Translation, trial: TrialRecord) -> dict[str, Any]:
    status = trial.verdict.status
    return {
        "program": f"{trial.answer.code if trial.answer else ''}\n{task.tests}",
        "stdout": "",
        "stderr": trial.verdict.reason,
        "exit_code": 0 if status is Status.PASSED else 1,
        "status": _STATUSES.get(status, "Exception") if status.is_capability else "NotGraded",
    }
