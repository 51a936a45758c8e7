"""Times whole commands beside `evalplus.evaluate`, and the limit. usage: python -m benchmarks.speed DATA [ROUNDS]"""

import os
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import EVALPLANE, Job, met, read_jsonl, scratch_folder, spread, table, timed, write_evidence
from benchmarks.limit import lower_bound, references_lower_bound
from benchmarks.memory import peak_memory


class Case(NamedTuple):
    benchmark: str
    name: str
    times_the_peer: float
    times_the_limit: float | None = None
    times_the_peer_uncached: float | None = None


CASES = [
    Case("humaneval", "llama-3-8b-instruct", 3, 1.2, 2),
    Case("mbpp", "llama-3-8b-instruct", 3.7, 1.2, 3.5),
    Case("humaneval", "qwen2.5-coder-7b-instruct-n40", 15, 2),
]

WARM = """\
Each time is a whole command: the median of {rounds}, with the fastest and the slowest in brackets. The two graders take
turns on the same cores, and both have their reference results cached. Our verdict cache is off, and our time includes
starting and stopping PostgreSQL and MinIO, committing every result, and writing the run folder. The peer is EvalPlus
0.3.1 on the same Python build, with one worker for each core. It looks for stuck samples every 20 s, and cannot end
between two looks. So its time comes in steps of 20 s, of which it may idle for nearly one, and a small change in the
machine's speed can move a ratio far."""

LIMIT = """\
## The limit

No grader can take less than the programs themselves need: their CPU time divided by the cores, or that of the slowest
one. Each distinct program ran once with no sandbox, one at a time, on each suite up to its first failure. Only loading
it and calling it are counted. One that ran out of time got the same time again. The last column is how many times
as fast as the peer a grader would be if it cost nothing itself."""

PROFILE = """\
## Where the rest goes

These are model-written notes from `perf` and `py-spy`, which this command does not measure again. On HumanEval+ the
boxes use about 2.5 s of CPU beyond the programs: 1 s for a fresh process and namespaces for each suite, and the rest to
encode results and to stop programs that have failed. The command uses 1.5 s, half of it for imports, and the servers
1 s, of which 0.3 s is MinIO's own start. The first program starts after about a second. That second alone is most of
what the targets allow above the limit, on HumanEval+ and on the run of duplicates."""

COLD = """\
## With nothing cached

One command each, which also computes the reference results. Ours makes a new database too. Here the limit counts the
reference solutions as well."""

MEMORY = """\
## Memory

Ours is the peak of the sum over the command, its boxes, PostgreSQL and MinIO, with a shared page counted once (PSS). It
is sampled every 20 ms, in a run of its own with nothing cached. The peer's is the peak of its largest process alone, by
the kernel's count, in the run above."""

SCALE = """\
## Ten times the samples

The last file, and the same ten times over. A comment makes each copy's programs distinct from the other copies'."""


def against_target(value: float, target: float | None, *, is_upper_bound: bool = False) -> list[str]:
    is_met = target is not None and (value <= target if is_upper_bound else value >= target)
    return [f"**{value:.2f}**", f"{target}: {met(is_met)}" if target else ""]


def scaling(job: Job, rounds: int) -> list[list[object]]:
    larger = job.repeated(10)
    seconds = [statistics.median(sized.run_ours("--no-cache") for _ in range(rounds)) for sized in (job, larger)]
    memory = [peak_memory(sized.our_command("--no-cache"), sized.environment) for sized in (job, larger)]
    return [
        [
            "time",
            *(f"{value:.1f} s" for value in seconds),
            *against_target(seconds[1] / seconds[0], 10, is_upper_bound=True),
        ],
        [
            "memory",
            *(f"{size >> 20} MiB" for size in memory),
            *against_target(memory[1] / memory[0], 1.2, is_upper_bound=True),
        ],
    ]


def start_up(scratch: Path) -> list[list[object]]:
    environment = {**os.environ, "EVALPLANE_HOME": str(scratch / "home")}
    rows: list[list[object]] = []
    for arguments, target in (("--help", 0.15), ("run starter --no-cache -n 1", 1.5), ("run starter --no-cache", 4)):
        seconds = [timed([EVALPLANE, *arguments.split()], environment) for _ in range(6)][1:]
        is_met = statistics.median(seconds) <= target
        rows.append([f"`evalplane {arguments}`", spread(seconds, 2), f"{target} s: {met(is_met)}"])
    return rows


def main(data: Path, rounds: int) -> None:
    warm, limits, cold, memory = [], [], [], []
    for case in CASES:
        with scratch_folder() as scratch:
            job, label = Job.from_data(data, case.benchmark, case.name, scratch), f"{case.benchmark}+, `{case.name}`"
            if case.times_the_peer_uncached:
                (theirs, largest), first = job.run_peer_with_its_memory(), job.run_ours("--no-cache")
                anew = {**job.environment, "EVALPLANE_HOME": str(scratch / "anew")}
                peak = peak_memory(job.our_command("--no-cache"), anew)
                memory.append([label, f"{largest >> 20:,} MiB", f"**{peak >> 20:,} MiB**", met(peak < largest)])
            else:
                job.cache_peers_references()
                job.run_ours("--no-cache")
            peer, ours = zip(*((job.run_peer(), job.run_ours("--no-cache")) for _ in range(rounds)), strict=True)
            usual, limit = statistics.median(ours), lower_bound(job)
            ratio = against_target(statistics.median(peer) / usual, case.times_the_peer)
            warm.append([label, len(read_jsonl(job.samples)), spread(peer), spread(ours), *ratio])
            own = f"{limit.cpu_seconds:.1f} s", f"{limit.slowest_seconds:.1f} s ({limit.slowest_task})"
            ratio = against_target(usual / limit.seconds, case.times_the_limit, is_upper_bound=True)
            ceiling = f"{statistics.median(peer) / limit.seconds:.2f}"
            limits.append([label, limit.programs, *own, f"{limit.seconds:.1f} s", *ratio, ceiling])
            if case.times_the_peer_uncached:
                floor = limit.plus(references_lower_bound(job)).seconds
                ratio = against_target(theirs / first, case.times_the_peer_uncached)
                cold.append(
                    [label, f"{theirs:.1f} s", f"{first:.1f} s", *ratio, f"{floor:.1f} s", f"{theirs / floor:.2f}"]
                )
            print(warm[-1], limits[-1], flush=True)
            if case is CASES[-1]:
                scaled, starts = scaling(job, rounds), start_up(scratch)
    write_evidence(
        "speed",
        "Speed and memory",
        "make evidence",
        WARM.format(rounds=rounds),
        table(["samples", "trials", "EvalPlus", "evalplane", "times as fast", "target"], warm),
        LIMIT,
        table(
            ["samples", "programs", "their CPU", "the slowest", "limit", "ours / limit", "target", "peer / limit"],
            limits,
        ),
        PROFILE,
        COLD,
        table(["samples", "EvalPlus", "evalplane", "times as fast", "target", "limit", "peer / limit"], cold),
        MEMORY,
        table(["samples", "EvalPlus", "evalplane", "target: less"], memory),
        SCALE,
        table(["", "once", "ten times", "ratio", "target"], scaled),
        "## Start-up\n\nThe median of five. The servers are installed and stopped.",
        table(["command", "time", "target"], starts),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else 3)
