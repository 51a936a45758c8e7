"""A lower bound on the time that any grader needs for a run's programs."""

import marshal
import re
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import Job, peer_python, read_jsonl
from evalplane.adapters.evalplus.problems import SUITES, EvalPlusProblem, read_tasks
from evalplane.domain.user_files import Checksums
from evalplane.sandbox.host import usable_cores


class Limit(NamedTuple):
    programs: int
    cpu_seconds: float
    slowest_seconds: float
    slowest_task: str

    @property
    def seconds(self) -> float:
        return max(self.cpu_seconds / usable_cores(), self.slowest_seconds)

    def plus(self, other: "Limit") -> "Limit":
        slowest = max((self.slowest_seconds, self.slowest_task), (other.slowest_seconds, other.slowest_task))
        return Limit(self.programs + other.programs, self.cpu_seconds + other.cpu_seconds, *slowest)


def lower_bound(job: Job) -> Limit:
    """The bound for a job's samples. Its run folder says how far each program gets."""
    tasks = read_tasks(job.dataset, Checksums())
    rows = {(row["task_id"], row["answer"]["code"]): row for row in read_jsonl(job.output / "traces.jsonl")}
    suites = (
        _suites(EvalPlusProblem.from_task(tasks[task_id]), code, row["suites"]) for (task_id, code), row in rows.items()
    )
    return _measured(job, [task_id for task_id, _ in rows], suites)


def references_lower_bound(job: Job) -> Limit:
    """The bound for the reference solutions, which a grader with nothing cached must also run."""
    tasks = read_tasks(job.dataset, Checksums())
    whole = {name: {"failed_test": None, "status": "passed"} for name in SUITES}
    suites = (_suites(problem, problem.reference, whole) for problem in map(EvalPlusProblem.from_task, tasks.values()))
    return _measured(job, list(tasks), suites)


def _measured(job: Job, task_ids: list[str], programs: Iterable[Iterable[tuple[Any, ...]]]) -> Limit:
    path = job.scratch / "programs"
    with path.open("wb") as file:
        for suites in programs:
            marshal.dump(list(suites), file)
    command = [peer_python(), Path(__file__).with_name("bare.py"), path]
    printed = subprocess.check_output(command, cwd=job.scratch, env={"PYTHONHASHSEED": "0", "PYTHONSAFEPATH": "1"})
    seconds = [(float(line), task_id) for line, task_id in zip(printed.split(), task_ids, strict=True)]
    return Limit(len(seconds), sum(cpu for cpu, _ in seconds), *max(seconds))


def _suites(problem: EvalPlusProblem, code: str, results: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Yields each suite up to its first failure. A program that ran out of time gets the same time again."""
    for name, result in results.items():
        failed = result["failed_test"]
        inputs = problem.arguments(name)[: None if failed is None else failed + 1]
        allowed = re.search(r"([\d.]+) s$", result["reason"]) if result["status"] == "timeout" else None
        timing = -1 if failed is None else failed, float(allowed[1]) if allowed else 0.0
        yield code, problem.entry_point, marshal.dumps(inputs, 2), *timing
