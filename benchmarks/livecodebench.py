"""Verdicts, speed and scale on LiveCodeBench.

usage: python -m benchmarks.livecodebench DATA [GIGABYTES]    (build/LiveCodeBench is a checkout of upstream)
"""

import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks import large_release
from benchmarks.harness import EVALPLANE, ROOT, met, peer_python, read_jsonl, scratch_folder, table, write_evidence
from benchmarks.published import GENERATIONS, contradictions, must_pass, read_generations
from evalplane.app.settings import Settings
from evalplane.sandbox.host import usable_cores

TESTS_PER_TASK, TRIALS, MORE_TESTS, PROBLEMS = 20, 20, 200, 1000

VERDICTS = """\
## Published verdicts

Real generations on the 400 problems of release v1, with public tests only. The published verdicts used the private
tests too. So a published pass has to pass, and a published failure that shows a public input has to fail. The other
published failures can go either way."""

COST = f"""\
## The cost of a test

Two whole commands with one box grade {TRIALS} programs that echo a number, on 1 test and on {MORE_TESTS + 1}.
The figure is the difference in wall time for each further test, so it includes the program's own time. Median of three
rounds, with the range."""

SPEED = f"""\
## A whole run

The peer is LiveCodeBench's own `codegen_metrics` at 28fef95, on the same Python and as many cores. It has no sandbox,
stores nothing, and is spared loading the dataset. Our time is the whole command, with the verdict cache off: it
includes indexing, starting and stopping PostgreSQL and MinIO, and the run folder. One round each, with o1-mini's
generations. The limit is the programs' CPU time divided by the cores, or that of the slowest, as our boxes measured it.

The first row has only the public tests. In the second they are repeated up to {TESTS_PER_TASK} for each task, as a
stand-in for the private tests. The third is the second without the programs that took over 1 s in the first. Both
judges have to wait for the programs themselves, so the ratio falls as their share grows. It will be lower with the real
private tests, which are larger. The peer runs all of a program's tests in one process, and we start one for each.

The peer fails three programs that pass here. The causes are model-labelled: its mocked input starts over when `read`
follows `readline` (abc303_d and abc338_d, which were published as passes), and abc315_b finds its input empty."""

SCALE = """\
## A large release

A generated release of {problems:,} problems and {size:.1f} GB, whose largest row has {largest:.0f} MB. Its tests take
{unpacked:.1f} GB unpacked. Each answer reads all its input, and passes. Memory is the peak of the summed RSS of the
command, its boxes, PostgreSQL and MinIO, sampled every 50 ms. Grading counts as started when the first verdict is in
`traces.jsonl`. The targets are 10 s once indexed, and 1,536 MiB.

A run is admitted only when all its tests are in the store, so that it can be resumed and exported without the dataset.
MinIO computes an MD5 and a SHA-256 of each upload, and its process needs over 16 s of CPU for this much data. Its flag
that skips the MD5 stores false ETags, which tools that copy a bucket take for damage."""


class Measured(NamedTuple):
    seconds: float
    first_verdict: float | None
    peak_bytes: int


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch, self.output = scratch, scratch / "out"
        (scratch / "cache").mkdir()
        (scratch / "cache" / "programs").symlink_to(Settings().cache / "programs")
        self._environment = os.environ | {
            f"EVALPLANE_{name.upper()}": str(scratch / name) for name in ("home", "cache")
        }
        subprocess.run([EVALPLANE, "runs"], env=self._environment, capture_output=True, check=True)

    def write(self, name: str, rows: list[dict[str, Any]]) -> Path:
        (self.scratch / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.scratch / name

    def run(self, dataset: Path, samples: Path, *flags: str, watch: bool = False) -> Measured:
        shutil.rmtree(self.output, ignore_errors=True)
        files = ["--dataset", dataset, "--samples", samples, "-o", self.output]
        started, first, peak = time.perf_counter(), None, 0
        process = psutil.Popen(
            [EVALPLANE, "run", "livecodebench", *files, "--no-cache", *flags],
            env=self._environment,
            stdout=subprocess.DEVNULL,
        )
        while watch and process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(map(_resident, [process, *process.children(recursive=True)])))
            with contextlib.suppress(FileNotFoundError):
                if first is None and (self.output / "traces.jsonl").stat().st_size:
                    first = time.perf_counter() - started
            time.sleep(0.05)
        if process.wait():
            sys.exit(f"the run on {dataset} failed")
        return Measured(time.perf_counter() - started, first, peak)

    @property
    def passed(self) -> int:
        return json.loads((self.output / "report.json").read_text())["counts"].get("passed", 0)


def _resident(process: psutil.Process) -> int:
    with contextlib.suppress(psutil.Error):
        return process.memory_info().rss
    return 0


def verdicts(bench: Bench, data: Path) -> list[str]:
    dataset = data / "problems-public-tests.jsonl.gz"
    rows = {row["question_id"]: row for row in read_jsonl(dataset)}
    counts, differing = [], []
    for name in GENERATIONS:
        published = read_generations(data, name)
        bench.run(dataset, data / f"{name}.json.gz")
        found = list(contradictions(published, rows.values(), read_jsonl(bench.output / "traces.jsonl")))
        due = [must_pass(entry, rows[entry["question_id"]]) for entry in published]
        counts.append([name, due.count(True), due.count(False), due.count(None), bench.passed, f"**{len(found)}**"])
        differing += [[name, *contradiction] for contradiction in found]
    sections = [VERDICTS, table(["model", "must pass", "must fail", "either", "pass here", "contradictions"], counts)]
    return [*sections, table(["model", "task", "published", "here"], differing)] if differing else sections


def cost_of_a_test(bench: Bench, row: dict[str, Any]) -> list[str]:
    kinds = {"standard input": ("print(input())", {}), "call-based": ("f = lambda x: x", {"func_name": "f"})}
    lines = []
    for kind, (code, metadata) in kinds.items():
        programs = [f"{code}  # {number}" for number in range(TRIALS)]
        samples = bench.write("echo.json", [{"question_id": row["question_id"], "code_list": programs}])

        def seconds(count: int, metadata: dict[str, str] = metadata, samples: Path = samples) -> float:
            tests = [{"input": str(number), "output": str(number)} for number in range(count)]
            dataset = bench.write("echo.jsonl", [row | {"public_test_cases": tests, "metadata": metadata}])
            took = bench.run(dataset, samples, "-c", "1").seconds
            assert bench.passed == TRIALS
            return took

        costs = [1000 * (seconds(MORE_TESTS + 1) - seconds(1)) / (TRIALS * MORE_TESTS) for _ in range(3)]
        cost = statistics.median(costs)
        lines.append([kind, f"**{cost:.2f} ms** ({min(costs):.2f} to {max(costs):.2f})", f"2 ms: {met(cost <= 2)}"])
    return [COST, table(["kind", "a test", "target"], lines)]


def run_peer(tasks: Path, samples: Path) -> tuple[float, int]:
    """Returns the seconds taken, and the number of programs that passed."""
    script = Path(__file__).with_name("livecodebench_peer.py")
    command = [peer_python(), "-P", script, ROOT / "build/LiveCodeBench", tasks, samples, str(usable_cores())]
    started = time.perf_counter()
    passed = subprocess.check_output(command, cwd=tasks.parent, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started, int(passed.split()[-1])


def whole_run(bench: Bench, rows: list[dict[str, Any]], published: list[dict[str, Any]]) -> list[str]:
    def repeated(row: dict[str, Any]) -> dict[str, Any]:
        tests = itertools.islice(itertools.cycle(json.loads(row["public_test_cases"])), TESTS_PER_TASK)
        return row | {"public_test_cases": json.dumps(list(tests))}

    samples, lines = bench.write("samples.json", published), []

    def measure(label: str, chosen: list[dict[str, Any]]) -> dict[str, float]:
        tasks = bench.write("tasks.jsonl", chosen)
        theirs, passed = run_peer(tasks, samples)
        ours = bench.run(tasks, samples, "--skip-unknown").seconds
        cpu = {
            trial["task_id"]: trial["resources"]["cpu_seconds"] for trial in read_jsonl(bench.output / "traces.jsonl")
        }
        slow = [seconds for seconds in cpu.values() if seconds > 1]
        tests = sum(len(json.loads(row["public_test_cases"])) for row in chosen)
        about = [f"{label}: {len(chosen)}", f"{tests:,}", f"{len(slow)}, with {sum(slow):.0f} s of CPU" if slow else 0]
        times = [f"{theirs:.1f} s, {passed} pass", f"{ours:.1f} s, {bench.passed} pass", f"**{theirs / ours:.1f}**"]
        limit = max(sum(cpu.values()) / usable_cores(), *cpu.values())
        lines.append([*about, *times, f"3: {met(theirs / ours >= 3)}", f"{limit:.1f} s", f"{theirs / limit:.1f}"])
        return cpu

    cpu, longer = measure("all", rows), [repeated(row) for row in rows[::5]]
    measure("every fifth", longer)
    measure("the quick ones of those", [row for row in longer if cpu[row["question_id"]] <= 1])
    head = ["tasks", "tests", "programs over 1 s", "peer", "evalplane", "times as fast", "target"]
    return [SPEED, table([*head, "limit", "peer / limit"], lines)]


def scale(bench: Bench, gigabytes: float) -> list[str]:
    dataset, samples = bench.scratch / "large.jsonl", bench.scratch / "large.json"
    large_release.generate(dataset, samples, PROBLEMS, int(gigabytes * 1e9))
    steps = {"indexing (`--dry-run`)": bench.run(dataset, samples, "--dry-run", watch=True)}
    for label in ("the first run, which puts the tests in the store", "a later run"):
        steps[label] = bench.run(dataset, samples, watch=True)
        assert bench.passed == PROBLEMS
    with dataset.open("rb") as file:
        largest = max(map(len, file))
    unpacked = sum(pack.stat().st_size for pack in (bench.scratch / "cache" / "files").iterdir())
    sizes = {"size": dataset.stat().st_size / 1e9, "largest": largest / 1e6, "unpacked": unpacked / 1e9}
    lines = [
        [
            label,
            f"**{first:.1f} s**: {met(first <= 10)}" if first else "",
            f"{seconds:.0f} s",
            f"**{peak >> 20:,} MiB**: {met(peak <= 1536 << 20)}",
        ]
        for label, (seconds, first, peak) in steps.items()
    ]
    return [SCALE.format(problems=PROBLEMS, **sizes), table(["step", "grading starts", "whole", "memory"], lines)]


def main(data: Path, gigabytes: float) -> None:
    rows = read_jsonl(data / "problems-public-tests.jsonl.gz")
    with scratch_folder() as scratch:
        bench = Bench(scratch)
        sections = [
            *verdicts(bench, data),
            *cost_of_a_test(bench, rows[0]),
            *whole_run(bench, rows, read_generations(data, GENERATIONS[0])),
            *scale(bench, gigabytes),
        ]
    write_evidence("livecodebench", "LiveCodeBench: verdicts, speed and scale", "make evidence", *sections)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), float(sys.argv[2]) if len(sys.argv) > 2 else 4)
