"""Writes results in the layout of upstream's `_eval_all.json`, which its scoring script and leaderboard read."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from evalplane.grading import Status, Task, TrialRecord, Verdict
from evalplane.grading.contest import ContestProblem

NAME = "codegeneration_eval_all.json"


def eval_all(records: Iterable[TrialRecord], task: Callable[[str], Task]) -> Iterator[str]:
    yield "["
    for index, (task_id, trials) in enumerate(itertools.groupby(records, lambda record: record.task_id)):
        yield ("," if index else "") + "\n" + json.dumps(_entry(ContestProblem.from_task(task(task_id)), list(trials)))
    yield "\n]\n"


def _entry(problem: ContestProblem, trials: list[TrialRecord]) -> dict[str, Any]:
    graded = [trial.verdict.status is Status.PASSED for trial in trials]
    return {
        "question_title": problem.title,
        "question_content": problem.statement,
        "platform": problem.platform,
        "question_id": problem.task_id,
        "contest_id": problem.contest_id,
        "contest_date": problem.date,
        "starter_code": problem.starter_code,
        "difficulty": problem.difficulty,
        "output_list": [(trial.answer and trial.answer.text) or "" for trial in trials],
        "code_list": [trial.answer.code if trial.answer else "" for trial in trials],
        "graded_list": graded,
        "pass@1": sum(graded) / len(graded),
        "metadata": [json.dumps(_metadata(trial.verdict)) for trial in trials],
    }


def _metadata(verdict: Verdict) -> dict[str, Any]:
    if verdict.status is Status.PASSED:
        return {"execution time": verdict.resources.cpu_seconds}
    failed = next((suite for suite in verdict.suites.values() if suite.failed_test is not None), None)
    test = {"inputs": failed.input, "expected": failed.expected} if failed else {}
    if failed and failed.actual is not None:
        return {"output": failed.actual, **test, "error_code": -2, "error_message": "Wrong Answer"}
    if not verdict.status.is_capability:
        code, message = -5, "TestRunnerError"
    else:
        code, message = (-3, "Time Limit Exceeded") if verdict.status is Status.TIMEOUT else (-4, "Runtime Error")
    return {"error": verdict.reason or verdict.status, "error_code": code, "error_message": message, **test}
