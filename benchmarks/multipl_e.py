"""Verdicts and speed beside MultiPL-E's evaluator.

usage: python -m benchmarks.multipl_e DATA {verdicts,speed} [--scale FACTOR] [--language NAME ...]

`speed` replaces only its languages' rows in the page, so that it can be measured in pieces.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.harness import EVALPLANE, ROOT, commit_name, kept_rows, met, scratch_folder, table, write_evidence
from benchmarks.multipl_e_peer import COMMIT, REPOSITORY, Peer
from benchmarks.multipl_e_samples import SOURCES, Samples, read_samples
from evalplane.adapters.multipl_e.layouts import LAYOUTS, toolchain
from evalplane.domain.base import json_digest
from evalplane.sandbox.host import usable_cores

ALL = 1000
# Samples for each language: for speed, then for HumanEval's and MBPP's verdicts. Upstream's time sets them.
SIZES = {
    "clj": (16, 6, 3),
    "cpp": (ALL, ALL, 12),
    "cs": (24, ALL, 0),
    "d": (64, 10, 0),
    "dart": (8, 6, 0),
    "elixir": (24, 8, 4),
    "go": (ALL, 24, 12),
    "hs": (80, 12, 8),
    "java": (64, ALL, 10),
    "jl": (20, 16, 0),
    "js": (ALL, ALL, 20),
    "lua": (ALL, ALL, 200),
    "ml": (ALL, 60, 40),
    "php": (ALL, ALL, 40),
    "pl": (ALL, 60, 40),
    "r": (64, 30, 16),
    "rb": (ALL, 40, 20),
    "rkt": (24, 16, 10),
    "rs": (ALL, ALL, 60),
    "scala": (8, 5, 0),
    "sh": (40, ALL, 40),
    "ts": (32, ALL, 4),
}
# In these upstream is slow. It gets this many samples, and any whose verdict is not the published one.
MAX_PEER_SAMPLES = {"cs": 24, "sh": 30, "ts": 12}
TARGETS = {"cpp": 4, "java": 4, "ts": 4, "go": 2, "rs": 2}
KEPT_VERDICTS = ROOT / "build" / "multipl-e-verdicts"

PEER = f"""\
Upstream's evaluator is the fork {REPOSITORY} at `{COMMIT}`, on the same toolchains, with the real javatuples and
luaunit. For Racket it has Debian's 8.7, with the real rackunit. Small scripts replace `clojure`, `rdmd` and `scala`,
give `scalac` our flag for Scala 2, and give Dart's analyser a file that the package lacks.

{SOURCES}"""
SPEED = """\
Each time is one whole command on HumanEval, with the verdict cache off. Both sides use all cores: upstream's evaluator
is serial, so one runs on a share of the tasks for each core. evalplane's time includes starting and stopping its
database and object store, and its self-test. That is a fixed cost of 1 to 2 s, which weighs more where there are few
samples, so a language with fewer than all its tasks is at a disadvantage. A sample that times out costs both sides its
whole limit. Memory is the peak of the summed PSS of all processes, sampled every second.

Each row is from a run of its own, with nothing beside it. It names its commit, and the load average that earlier work
had left at its start."""
PROFILE = """\
## Where the time and the memory go

These are CPU times for one typical program, from `perf` and `wait4`, and memory figures from `/proc`. They are model-written
notes, which this command does not measure again.

| language | each program | why it is no faster |
| --- | --- | --- |
| Bash | 7 ms to run, and 5 ms to check the syntax of one that fails | One sample loops until its limit of 15 s, which is nearly all of both sides' time. |
| Clojure | 630 ms, or 1,500 ms with upstream's command | Its classes come loaded and linked from a cache, but each JVM still has to initialise `clojure.core`. Compiling hot code starts later than usual, which saves a quarter. Without the optimising compiler it would save another quarter, and long programs would be slower. |
| C++ | 140 ms to compile, 8 ms to assemble, 50 ms to link | The precompiled header has its templates instantiated. Without that, compiling takes 330 ms. |
| Elixir | 440 ms, or 570 ms with upstream's command | The VM translates about 240 modules to machine code as it loads them, which is half of the time, and it cannot store the result. Loading them in batches from a boot script gained nothing, nor did allocator and scheduler settings. |
| Go | 30 ms to compile, 9 ms to vet, 75 ms to link | Go's linker loads and writes the whole runtime for each program. Upstream's build cache already spares it the standard library. |
| Rust | 55 ms to compile and 15 ms to link, or 110 ms with upstream's command | Upstream calls the same `rustc`, which has no work to share between programs and no service mode. Its profile is flat, and half is in the kernel, mostly for page faults. Loading its libraries takes 9 ms. Huge pages, allocator settings, linker flags and fewer LLVM passes gained nothing. One sample also loops until its limit of 5 s. |

A command takes about 1 s to reach its first program. The language's self-test then runs alone, and costs as much as one
sample. In Elixir these two outweigh what evalplane saves on 24 samples.

Before it grades anything, evalplane holds about 55 MiB in the command, 110 MiB in MinIO, 55 MiB in PostgreSQL and
15 MiB in each box. That is more than upstream's whole need in most languages, so the target of no more memory is missed
there. A loaded compiler adds about 85 MiB for Java or C#, and 140 MiB for TypeScript, for each core."""  # noqa: E501
VERDICTS = """\
Upstream's time limits count CPU time here, so that a busy machine changes no verdict. `published` is the verdict of
Qwen's own runner."""


class Cost(NamedTuple):
    seconds: float
    memory: int
    without_storage: int


def measure(commands: Sequence[Sequence[object]], environment: dict[str, str], folder: Path) -> Cost:
    started, peak, without_storage = time.perf_counter(), 0, 0
    with (folder / "log").open("w") as log:
        running = [
            subprocess.Popen(
                [*map(str, command)], env=environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            for command in commands
        ]
    while unfinished := [process for process in running if process.poll() is None]:
        sizes = []
        for member in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                sizes.append((member.name(), member.memory_full_info().pss))
        peak = max(peak, sum(size for _, size in sizes))
        without_storage = max(without_storage, sum(size for name, size in sizes if name not in ("postgres", "minio")))
        with contextlib.suppress(subprocess.TimeoutExpired):
            unfinished[0].wait(1)
    if any(process.returncode for process in running):
        sys.exit(f"{commands[0]} failed:\n{(folder / 'log').read_text()[-2000:]}")
    return Cost(time.perf_counter() - started, peak, without_storage)


def run_ours(parts: dict[str, Samples], folder: Path) -> Cost:
    """Grades all the languages in one run. The completion files are the dataset too."""
    for language, samples in parts.items():
        (folder / "samples" / language).mkdir(parents=True)
        for file in samples.files:
            (folder / "samples" / language / f"{file['name']}.json").write_text(json.dumps(file))
    command = [EVALPLANE, "run", "multipl-e", "--dataset", "samples", "--samples", "samples", "-o", "out", "--no-cache"]
    return measure([command], {**os.environ, "EVALPLANE_HOME": str(folder.parent / "home")}, folder)


def read_results(folder: Path) -> dict[str, dict[str, Any]]:
    files = [json.loads(path.read_text()) for path in folder.rglob("*.results.json")]
    return {file["name"]: file["results"][0] for file in files}


def passed(result: dict[str, Any]) -> bool:
    return bool(result["status"] == "OK" and result["exit_code"] == 0)


def peer_verdicts(peer: Peer, language: str, files: list[dict[str, Any]], folder: Path) -> dict[str, dict[str, Any]]:
    """Each result is kept: they take long, and do not depend on our code."""
    KEPT_VERDICTS.mkdir(parents=True, exist_ok=True)
    packages = toolchain(language).packages
    kept = {
        file["name"]: KEPT_VERDICTS / json_digest(packages, file["prompt"], file["completions"], file["tests"])
        for file in files
    }
    missing = [file for file in files if not kept[file["name"]].exists()]
    if missing:
        measure(peer.commands(missing, folder, usable_cores()), peer.environment(language), folder)
        for name, result in read_results(folder).items():
            kept[name].write_text(json.dumps(result))
    return {name: json.loads(path.read_text()) for name, path in kept.items()}


def compare_verdicts(data: Path, languages: Sequence[str], scale: float, scratch: Path) -> list[str]:
    peer, rows, differences = Peer(scratch, on_cpu_time=True), [], []
    for column, benchmark in enumerate(("humaneval", "mbpp"), start=1):
        sizes = {name: round(SIZES[name][column] * scale) for name in languages}
        parts = {name: read_samples(data, benchmark, name, size) for name, size in sizes.items() if size}
        if parts:
            run_ours(parts, scratch / benchmark)
        for language, samples in parts.items():
            ours = read_results(scratch / benchmark / "out" / "multipl-e-results" / f"{benchmark}-{language}")
            published = {file["name"]: file["published"] for file in samples.files if "published" in file}
            unexpected = [name for name in published if published[name] != passed(ours[name])]
            share = round(MAX_PEER_SAMPLES.get(language, ALL) * scale)
            files = [file for place, file in enumerate(samples.files) if place < share or file["name"] in unexpected]
            theirs = peer_verdicts(peer, language, files, scratch / f"{benchmark}-{language}")
            differing = [name for name in theirs if passed(ours[name]) != passed(theirs[name])]
            for name in dict.fromkeys(differing + unexpected):
                statuses = ours[name]["status"], theirs[name]["status"], "pass" if published.get(name) else "fail"
                differences.append([language, name, *statuses[:2], statuses[2] if published else ""])
            as_published = f"{len(ours) - len(unexpected)} of {len(ours)}" if published else ""
            counts = len(ours), sum(map(passed, ours.values())), f"{len(theirs) - len(differing)} of {len(theirs)}"
            rows.append([language, benchmark, samples.source, *counts, as_published])
            print(*rows[-1], flush=True)
    head = ["language", "tasks", "source", "samples", "passed", "agree with upstream", "agree with published"]
    return [
        VERDICTS,
        table(head, sorted(rows)),
        table(["language", "task", "evalplane", "upstream", "published"], differences),
    ]


def compare_speed(data: Path, languages: Sequence[str], scale: float, scratch: Path) -> Iterator[list[str]]:
    """Yields the page's sections after each language."""
    head = ["language", "source", "samples", "timeouts", "verdicts that differ", "upstream", "evalplane"]
    head += ["times as fast", "target", "upstream's memory", "evalplane's", "without database and store"]
    head += ["commit", "load"]
    peer, rows, load = Peer(scratch, on_cpu_time=False), kept_rows("multipl-e", head), f"{os.getloadavg()[0]:.1f}"
    run_ours({name: read_samples(data, "humaneval", name, 1) for name in languages}, scratch / "warm-up")
    for language in languages:
        samples = read_samples(data, "humaneval", language, round(SIZES[language][0] * scale))
        folder = scratch / language
        ours = run_ours({language: samples}, folder)
        commands = peer.commands(samples.files, folder / "peer", usable_cores())
        theirs = measure(commands, peer.environment(language), folder)
        results, their_results = read_results(folder / "out"), read_results(folder / "peer")
        timeouts = sum(result["status"] == "Timeout" for result in results.values())
        differing = sum(passed(results[name]) != passed(their_results[name]) for name in results)
        ratio, target = theirs.seconds / ours.seconds, TARGETS.get(language, 1)
        times = f"{theirs.seconds:.1f} s", f"{ours.seconds:.1f} s", f"{ratio:.1f}", f"{target}: {met(ratio >= target)}"
        memory = (f"{size >> 20} MiB" for size in (theirs.memory, ours.memory, ours.without_storage))
        counts = len(results), timeouts, differing
        rows[language] = [language, samples.source, *counts, *times, *memory, commit_name(), load]
        yield [SPEED, table(head, [rows[name] for name in sorted(rows)]), PROFILE]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["verdicts", "speed"])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the samples; 20 takes every task")
    parser.add_argument("--language", nargs="+", default=list(LAYOUTS), choices=list(LAYOUTS))
    given = parser.parse_args()
    name = "multipl-e" if given.part == "speed" else "multipl-e-verdicts"
    title = f"MultiPL-E's {given.part} beside upstream's evaluator"
    command = " ".join(["python -m benchmarks.multipl_e DATA", *(["speed"] if given.part == "speed" else sys.argv[2:])])
    with scratch_folder() as scratch:
        job = given.data.absolute(), given.language, given.scale, scratch
        for sections in compare_speed(*job) if given.part == "speed" else [compare_verdicts(*job)]:
            write_evidence(name, title, command, PEER, *sections)


if __name__ == "__main__":
    main()
