"""What a trial costs outside its box, and how many boxes one command keeps busy.

usage: python -m benchmarks.serial_cost
"""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import psutil

from benchmarks.harness import EVALPLANE, ROOT, met, scratch_folder, table, write_evidence
from benchmarks.sleeping_tier import SECONDS
from evalplane.app.backends import open_backend
from evalplane.app.settings import Settings
from evalplane.control_plane.store import commits, leases
from evalplane.control_plane.store.result_batches import ResultBatch
from evalplane.domain.failures import Status
from evalplane.domain.runs import RunSpec
from evalplane.domain.trials import Stage, Verdict
from evalplane.sandbox.proof import facts_without_boxes
from testkit.agents import write_files
from testkit.support import Workspace, task_row, wait_for

SETTLE_SECONDS, MEASURED_SECONDS = 3, 6
TARGET_BOXES, ROUNDS = 64, 5
PARTS = ["workers", "run folder", "PostgreSQL", "MinIO", "boxes"]
PACKAGE = {
    "sleeping-1.dist-info/METADATA": "Name: sleeping\nVersion: 1\n",
    "sleeping-1.dist-info/entry_points.txt": "[evalplane.tiers]\nsleeping = benchmarks.sleeping_tier:SleepingTier\n",
}

BOXES = f"""\
## Boxes that only sleep

One `evalplane run -o DIR` grades distinct programs. Its boxes are stand-ins (`benchmarks/sleeping_tier.py`): each is a
process that speaks the real protocol, and sleeps 20 ms for a job. Everything else is real. A box counts as busy for
only those 20 ms, so its own waking counts against us. The figures cover {MEASURED_SECONDS} s in the middle of the run.
CPU time is in microseconds a trial. `workers` is all that claims, feeds the boxes, compares and commits, in the command
and in its grading processes. `run folder` is the command's main thread, which reads each result back and writes it
there. The row with the target is the middle one of {ROUNDS} runs, with their range."""

LOCK = """\
## Under the run's lock

Claims run side by side, and so does most of a commit. Only its last step takes turns, and is serial for the whole
cluster: it numbers the batch and counts it. These are wall times for a samples file on an idle database, the median of
30 batches. In the last row every program has a duplicate, so a batch gives twice as many results. A run that asks a
model also queues its answers and settles duplicates under the lock, which was not measured."""


OUTLOOK = """\
## Where 1,000 cores meet their first bottleneck

This is arithmetic on the figures above, and was not run. With programs of 20 ms, 1,000 cores grade 50,000 trials a
second. Workers are spread over processes or Ray actors, so their time is not serial, and
[the orchestrator](service.md#workers) sees no trial. In the order in which they would be met:

1. A command reads results back at about {folder:,.0f} a second, for its report and its folder. That holds up no box,
   but the command ends only when it has caught up. A server's run does not wait for it.
2. PostgreSQL would need about {database:.0f} cores, which it can use side by side.
3. A run's lock allows {graded:,.0f} graded trials a second in large batches, or {cores:,.0f} cores: {verdict}.
   Batches grow while they wait. The runs of a suite, or shards, each have their own lock."""


def job(here: Workspace, trials: int, tests: int, copies: int = 1) -> tuple[Path, Path]:
    tasks = [task_row(f"Own/{number}", base=[[test] for test in range(tests)], plus=[]) for number in range(20)]
    samples = (
        {"task_id": f"Own/{number % 20}", "solution": f"f = {number // 20 // copies}"} for number in range(trials)
    )
    return here.jsonl("tasks.jsonl", tasks), here.jsonl("samples.jsonl", samples)


def cpu_by_part(command: psutil.Process) -> Counter[str]:
    main_thread = next(thread for thread in command.threads() if thread.id == command.pid)
    folder = main_thread.user_time + main_thread.system_time
    seconds: Counter[str] = Counter({"run folder": folder, "workers": sum(command.cpu_times()[:2]) - folder})
    marks = {"sleeping_tier": "boxes", "grading_processes": "workers", "minio": "MinIO", "postgres": "PostgreSQL"}
    for process in command.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            seconds[next((part for mark, part in marks.items() if mark in line), "")] += sum(process.cpu_times()[:4])
    return seconds


def keep_busy(scratch: Path, slots: int, tests: int) -> tuple[float, float, list[str]]:
    """Returns the share of their time that the boxes are busy, the trials a second, and the costs."""
    here = Workspace(Path(tempfile.mkdtemp(dir=scratch)))
    here.path.chmod(0o755)
    (here.path / "starts").mkdir()
    dataset, samples = job(here, int(slots * (SETTLE_SECONDS + MEASURED_SECONDS + 3) / SECONDS), tests)
    environment = {
        **os.environ,
        "EVALPLANE_HOME": str(here.path / "home"),  # In a shared one, some verdicts would come from the cache.
        "PYTHONPATH": f"{write_files(here.path / 'packages', PACKAGE)}:{ROOT}",
        "SLEEP_LOG": str(here.path / "starts"),
    }
    flags = ["--dataset", dataset, "--samples", samples, "--sandbox", "sleeping", "-c", slots, "-o", here.path / "out"]
    command = psutil.Popen(
        [*map(str, [EVALPLANE, "run", "starter", *flags])], env=environment, stdout=subprocess.DEVNULL
    )
    wait_for(here.has_trials)
    time.sleep(SETTLE_SECONDS)
    before, first = cpu_by_part(command), time.monotonic()
    time.sleep(MEASURED_SECONDS)
    last, after = time.monotonic(), cpu_by_part(command)
    command.terminate()
    command.wait()
    assert {trial["status"] for trial in here.traces()} == {"passed"}
    starts = [float(word) for log in (here.path / "starts").iterdir() for word in log.read_text().split()]
    trials = sum(first <= start < last for start in starts)
    busy = trials * SECONDS / slots / (last - first)
    costs = [f"{(after[part] - before[part]) / trials * 1e6:.0f}" for part in PARTS]
    cores = (after.total() - before.total()) / (last - first)
    return busy, trials / (last - first), [*costs, f"{cores:.2f}"]


def boxes_row(scratch: Path, slots: int, tests: int) -> list[object]:
    runs = sorted(keep_busy(scratch, slots, tests) for _ in range(ROUNDS if slots == TARGET_BOXES else 1))
    busy, rate, costs = runs[len(runs) // 2]
    target = f" ({runs[0][0]:.0%} to {runs[-1][0]:.0%}): {met(busy >= 0.9)}" if slots == TARGET_BOXES else ""
    return [slots, tests, f"{rate:,.0f}", f"{busy:.0%}{target}", *costs]


def lock_times(scratch: Path, size: int, copies: int) -> tuple[list[object], float]:
    """Also returns the graded trials a second that the lock allows."""
    rounds, verdict = 30, Verdict(status=Status.PASSED, rewards={"base": 1.0, "plus": 1.0})
    dataset, samples = job(Workspace(scratch), size * copies * rounds + 20 * copies, 1, copies)
    times, turns = [], []

    class TimedBatch(ResultBatch):
        def publish(self) -> None:
            turns.append(time.perf_counter())
            super().publish()

    with (
        open_backend(Settings(home=scratch / "home")) as backend,
        mock.patch.object(commits, "ResultBatch", TimedBatch),
    ):
        run = backend.start(RunSpec(taskset="starter", dataset=dataset, samples=samples))
        database, last = backend.storage.database, -1
        leases.register_worker(database, "worker", facts_without_boxes())
        for _ in range(rounds):
            started = time.perf_counter()
            claimed = leases.claim(database, run.id, Stage.GRADE, "worker", size, 60, last)
            endings = [commits.Graded(lease.token, verdict, str(lease.answer)) for lease in claimed]
            last, between = claimed[-1].trial, time.perf_counter()
            assert commits.commit(database, run.id, endings) == size
            ended = time.perf_counter()
            times.append((between - started, ended - between, ended - turns[-1]))
        assert backend.run(run.id).committed == size * copies * rounds
    seconds = [statistics.median(column) for column in zip(*times, strict=True)]
    rate = size / seconds[-1]
    return [size, size * copies, *(f"{part * 1000:.1f} ms" for part in seconds), f"{rate:,.0f}"], rate


def main() -> None:
    with scratch_folder() as scratch:
        rows = [boxes_row(scratch, slots, tests) for slots, tests in ((16, 1), (32, 1), (48, 1), (64, 1), (16, 750))]
        batches = ((10, 1), (100, 1), (1000, 1), (1000, 2))
        locks, rates = zip(*(lock_times(scratch, size, copies) for size, copies in batches), strict=True)
    folder = 1e6 / float(str(rows[0][4 + PARTS.index("run folder")]))
    database, cores = float(str(rows[3][4 + PARTS.index("PostgreSQL")])) / 1e6 * 1000 / SECONDS, rates[2] * SECONDS
    outlook = OUTLOOK.format(
        folder=round(folder, -3),
        database=database,
        graded=round(rates[2], -3),
        cores=round(cores, -2),
        verdict=met(cores >= 1000),
    )
    head = ["boxes", "tests a program", "trials a second", "busy (target: 90 % of 64)", *PARTS, "cores in use"]
    write_evidence(
        "serial-cost",
        "What a trial costs outside its box",
        "python -m benchmarks.serial_cost",
        BOXES,
        table(head, rows),
        LOCK,
        table(["graded", "results", "claim", "commit", "of that, locked", "graded trials a second, at most"], locks),
        outlook,
        runtime=None,
    )


if __name__ == "__main__":
    main()
