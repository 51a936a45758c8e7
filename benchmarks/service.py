"""A server's throughput, fairness and latency, on the embedded stack and its own Ray.

usage: python -m benchmarks.service [workers|fairness|million|client]...
"""

import contextlib
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import met, scratch_folder, table, write_evidence
from benchmarks.isolation import enter_namespace
from evalplane import Client, RunStatus
from evalplane.app.settings import Settings
from evalplane.app.stack.programs import Programs
from testkit.contests import stdio_row
from testkit.isolation import without_network
from testkit.servers import ServerProcess
from testkit.support import DOUBLE, Workspace, descendants, task_row, wait_for

WAIT_SECONDS, SECONDS_OF_WORK, MILLION = 0.25, 12, 1_000_000

WORKERS = f"""\
## Workers

Each worker is a Ray actor with one box. Each trial is a distinct program that sleeps {WAIT_SECONDS} s, since the
machine has too few cores for more to compute. The time runs from the first claim to the last commit. The ideal counts
the sleep alone. The last two columns are milliseconds of CPU in each second of the run. The orchestrator sees no
trial, so its time follows the workers."""

FAIRNESS = """\
## A small run behind a large one

A run of 100,000 distinct programs keeps both boxes busy. Five runs of 20 trials follow it, one at a time: the first
while the large one is still being prepared, and every other one from the same owner. The time runs from the start of
the submission, upload included."""

LARGE = """\
## A million trials

Each trial is a distinct answer of white space, which is a `compile_error` with no box. So each is admitted, claimed,
read from MinIO, graded and committed by itself, and all the time goes to the control plane. Two workers, PostgreSQL,
MinIO, Ray, the API and the measuring process share the cores. The status is asked for ten times a second, from the
submission to the end.

No trial is graded before the whole file has been read, since the manifest names every answer by digest, and a bad row
refuses the run. By `py-spy`, two fifths of that time go to reading, checking and hashing the answers, a third to
storing them, and the rest to PostgreSQL's rows and indexes. No function takes more than an eighth."""


def files(here: Workspace, tasks: int, programs: Iterable[str]) -> dict[str, Any]:
    with (here.path / "samples.jsonl").open("w") as file:
        for number, program in enumerate(programs):
            file.write(json.dumps({"task_id": f"Own/{number % tasks}", "solution": program}) + "\n")
    dataset = here.jsonl("tasks.jsonl", [task_row(f"Own/{n}", base=[[1]], plus=[]) for n in range(tasks)])
    return {"dataset": dataset, "samples": here.path / "samples.jsonl"}


def sleepers(count: int, seconds: float) -> Iterator[str]:
    return (f"import time\ntime.sleep({seconds})\n{DOUBLE}# {n}" for n in range(count))


def first_claim(client: Client, run: RunStatus) -> float:
    return min(attempt.started_at for attempt in client.attempts(run.id)).timestamp()


def cpu_seconds(server: ServerProcess) -> list[float]:
    """The orchestrator's own, and PostgreSQL's with its ended connections."""
    (orchestrator,) = descendants(server.process, "server.orchestration")
    database = descendants(server.process, "postgres")
    return [sum(orchestrator.cpu_times()[:2]), sum(sum(process.cpu_times()[:4]) for process in database)]


def workers(here: Workspace) -> list[str]:
    rows = []
    for count in (1, 2, 4, 8, 16):
        with ServerProcess(here.path / f"workers{count}", "--workers", count) as server:
            client, trials = server.wait_until_ready().admin, int(count * SECONDS_OF_WORK / WAIT_SECONDS)
            job = files(here, 1, sleepers(trials, WAIT_SECONDS))
            before, started = cpu_seconds(server), time.monotonic()
            run = client.wait(client.submit("starter", **job).id)
            seconds, after = time.monotonic() - started, cpu_seconds(server)
            assert run.finished_at and run.counts == {"passed": trials}, run
            used = [f"{(end - start) / seconds * 1000:.0f}" for start, end in zip(before, after, strict=True)]
            rate = trials / (run.finished_at.timestamp() - first_claim(client, run))
            rows.append([count, trials, f"{rate:.1f}", f"{rate * WAIT_SECONDS / count:.0%}", *used])
    head = ["workers", "trials", "trials a second", "of the ideal", "orchestrator", "PostgreSQL"]
    return [WORKERS, table(head, rows)]


def fairness(here: Workspace) -> list[str]:
    with ServerProcess(here.path / "fairness", "--workers", 2) as server:
        large, other = server.wait_until_ready().client(), server.client()
        large_id, starts, ends = large.submit("starter", **files(here, 10, sleepers(100_000, 0.01))).id, [], []
        for number, client in enumerate([large, other, large, other, large]):
            job, submitted = files(here, 20, sleepers(20, 0.01)), time.time()
            run = client.wait(client.submit("starter", **job).id)
            assert run.finished_at and run.counts == {"passed": 20}, run
            starts.append(first_claim(client, run) - submitted)
            ends.append(run.finished_at.timestamp() - submitted)
            wait_for(lambda at_least=200 * (number + 1): large.status(large_id).last_sequence > at_least, pause=0.2)
        assert large.cancel(large_id).counts["cancelled"] > 50_000
    rows = [
        [
            "its first trial starts",
            f"{statistics.median(starts):.2f} s",
            f"{max(starts):.2f} s",
            f"2 s: {met(max(starts) <= 2)}",
        ],
        ["it is finished", f"{statistics.median(ends):.2f} s", f"{max(ends):.2f} s", ""],
    ]
    return [FAIRNESS, table(["", "median", "slowest", "target"], rows)]


def resident_mib(server: ServerProcess) -> list[int]:
    """Anonymous memory, which leaves out PostgreSQL's fixed buffers and the files that are mapped."""
    parts = [
        [psutil.Process(server.process.pid)],
        *(descendants(server.process, name) for name in ("orchestration", "ray::PoolActor")),
    ]
    ours = sum(parts, descendants(server.process, "forkserver"))
    sizes = []
    for processes in (ours, descendants(server.process, "postgres"), descendants(server.process, "minio")):
        total = 0
        for process in processes:
            with contextlib.suppress(psutil.Error):
                total += process.memory_info().rss - process.memory_info().shared
        sizes.append(total >> 20)
    return sizes


def million(here: Workspace) -> list[str]:
    blanks = (f"{n // 100:b}".replace("0", " ").replace("1", "\t") for n in range(MILLION))
    job, latencies, marks = files(here, 100, blanks), [], []
    # This taskset keeps white space as it is, so no two answers are graded as one.
    job["dataset"] = here.jsonl("tasks.jsonl", [stdio_row(f"Own/{n}") for n in range(100)])
    with ServerProcess(here.path / "million", "--workers", 2) as server:
        client = server.wait_until_ready().admin
        request = {"taskset": "stdio", **{name: client.upload(path).model_dump() for name, path in job.items()}}
        submitted = time.monotonic()
        run_id = server.request("POST", "/v1/runs", server.admin_token, json=request).json()["id"]
        acknowledged, admitted, preparing = time.monotonic() - submitted, None, [0]
        first_verdict = math.inf
        while len(marks) < 6:
            asked = time.monotonic()
            run = client.status(run_id)
            latencies.append((now := time.monotonic()) - asked)
            if run.last_sequence:
                first_verdict = min(first_verdict, now - submitted)
            if run.state == "preparing" and len(latencies) % 20 == 0:
                preparing = max(preparing, resident_mib(server))
            elif run.manifest and run.last_sequence >= len(marks) * MILLION // 5:
                admitted = admitted or now
                marks.append((run.last_sequence, now, resident_mib(server)))
            assert run.is_active or len(marks) == 6, run
            time.sleep(0.1)
        assert admitted and run.counts == {"compile_error": MILLION}, run
        assert next(client.trials(run_id, order="commit", after=MILLION - 1)).graded_as is None
    rate, slowest = MILLION / (marks[-1][1] - admitted), max(latencies) * 1000
    percentiles = statistics.quantiles(latencies, n=100)
    status = f"median {percentiles[49] * 1000:.0f} ms, p99 {percentiles[98] * 1000:.0f} ms, slowest {slowest:.0f} ms"
    figures = [
        ["submit is acknowledged after", f"{acknowledged:.2f} s", f"2 s: {met(acknowledged <= 2)}"],
        ["the run is admitted after", f"{admitted - submitted:.0f} s", ""],
        ["the first verdict comes after", f"{first_verdict:.0f} s", f"5 s: {met(first_verdict <= 5)}"],
        ["commits a second, from then on", f"{rate:,.0f}", f"3,000: {met(rate >= 3000)}"],
        [f"status, {len(latencies):,} times", status, f"100 ms: {met(slowest < 100)}"],
    ]
    stages: list[list[object]] = [["peak while preparing", "", *preparing]]
    for (count_before, time_before, _), (count, now, memory) in pairwise(marks):
        stages.append([f"{count:,} committed", f"{(count - count_before) / (now - time_before):,.0f}", *memory])
    head = ["", "commits a second", "evalplane's processes, MiB", "PostgreSQL, MiB", "MinIO, MiB"]
    return [
        LARGE,
        table(["", "measured", "target"], figures),
        "Memory is resident and not shared.",
        table(head, stages),
    ]


def client(_: Workspace) -> list[str]:
    script = "import time; t = time.perf_counter(); from evalplane import Client; print(time.perf_counter() - t)"
    seconds = statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(9))
    took = f"`from evalplane import Client` takes {seconds:.2f} s, the median of nine."
    took += "\nurllib3 is imported later, with the first `Client()`."
    return ["## The client", f"{took} Target 0.3 s: {met(seconds < 0.3)}."]


def main(chosen: list[str]) -> None:
    parts = [part for part in (workers, fairness, million, client) if part.__name__ in chosen or not chosen]
    with scratch_folder() as scratch:
        sections = [section for part in parts for section in part(Workspace(Path(scratch)))]
    if chosen:
        print(*sections, sep="\n\n")
    else:
        write_evidence("service", "The service under load", "make evidence", *sections)


if __name__ == "__main__":
    enter_namespace(without_network(Programs(Settings())), "benchmarks.service")
    main(sys.argv[1:])
