"""`validate`: a task is sound when its reference passes and doing nothing fails."""

import json
import sys

from evalplane.app import downloads
from evalplane.app.backends import Backend, connect
from evalplane.app.settings import load_settings
from evalplane.cli import report_text
from evalplane.cli.config import with_changes
from evalplane.cli.exits import INCOMPLETE, OK, signals
from evalplane.cli.follow import work
from evalplane.cli.options import CommandOptions
from evalplane.domain.failures import Status
from evalplane.domain.interface import AgentTaskset
from evalplane.domain.runs import Run, RunSpec
from evalplane.domain.text import counted, printable
from evalplane.domain.trials import Verdict
from evalplane.grading.registry import taskset_to_plan


def validate(spec: RunSpec, options: CommandOptions) -> int:
    taskset = taskset_to_plan(spec, downloads.open_cache(load_settings(offline=options.offline)))
    with connect(options.server, offline=options.offline) as backend:
        nop = _finished_run(backend, with_changes(spec, {"solver": "nop"}), options)
        if not nop:
            return signals.exit_code or INCOMPLETE
        runs, tasks, reader = {"nop": nop}, nop.manifest.tasks, backend.read(nop)
        solved = [task_id for task_id in reader.trials_per_task() if taskset.has_reference(reader.task(task_id))]
        if solved:
            choice = {"tasks": solved} if len(solved) < tasks else {}
            reference = _finished_run(backend, with_changes(spec, {"solver": "reference", **choice}), options)
            if not reference:
                return signals.exit_code or INCOMPLETE
            runs = {"reference": reference, **runs}
        headline, full = nop.manifest.rewards[-1], taskset.full_reward if isinstance(taskset, AgentTaskset) else None
        idle = {record.task_id: record.verdict.rewards.get(headline, 0.0) for record in reader.records()}
        problems = [
            {
                "task_id": record.task_id,
                "solver": solver,
                "status": record.verdict.status,
                "reason": record.verdict.reason,
            }
            for solver, run in runs.items()
            for record in backend.read(run).records()
            if not _is_sound(solver, record.verdict, headline, idle[record.task_id], full)
        ]
    unsolved = tasks - len(solved)
    sound = tasks - len({problem["task_id"] for problem in problems})
    if options.as_json:
        result = {
            "taskset": spec.taskset,
            "tasks": tasks,
            "passed": sound,
            "problems": problems,
            "without_reference": unsolved,
            "runs": {solver: run.id for solver, run in runs.items()},
        }
        print(json.dumps(result, indent=2))
    else:
        for problem in problems:
            print(printable("{task_id}: {solver} got {status}: {reason}".format(**problem)))
        tried = "the reference passes and nop fails" if solved else "nop fails"
        untried = f"; no reference to try for {counted(unsolved, 'task')}" if unsolved else ""
        print(f"{spec.taskset}: {sound}/{tasks} tasks are valid ({tried}{untried})")
    return INCOMPLETE if problems else OK


def _finished_run(backend: Backend, spec: RunSpec, options: CommandOptions) -> Run | None:
    run = backend.start(with_changes(spec, {"cache": False}))
    if not options.server:
        signals.defer()
    print(f"run {run.id}: {spec.solver} on {report_text.scope(run.manifest)}", file=sys.stderr)
    return None if work(backend, run, None, options).pending or signals.received else run


def _is_sound(solver: str, verdict: Verdict, headline: str, of_nop: float, full: float | None) -> bool:
    """With a numeric score, the reference must earn the full reward if that is known, and otherwise more than nop."""
    if verdict.status is Status.SCORED:
        reward = verdict.rewards[headline]
        if solver == "nop":
            return full is None or reward < full
        return reward > of_nop if full is None else reward >= full
    return verdict.status.is_capability and (verdict.status is Status.PASSED) == (solver == "reference")
