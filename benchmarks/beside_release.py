"""Compares verdicts and times with another installation's.

usage: python -m benchmarks.beside_release COMMAND DATA verdicts|speed
"""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import DATASETS, EVALPLANE, read_jsonl, scratch_folder, spread, table, timed, write_evidence

ROUNDS = 3
TIMED = ["humaneval/llama-3-8b-instruct", "humaneval/qwen2.5-coder-7b-instruct-n40"]

VERDICTS = """\
Both grade each file of sanitized samples, with default limits and no verdict cache. A trial differs if it passes
the base or the plus tests under only one of them."""
SPEED = f"""\
Each time is a whole command with the verdict cache off and the reference results cached: the median of {ROUNDS}, with
the fastest and the slowest in brackets. The two take turns. The ratio is the median of the rounds' ratios, and below 1
this code is the faster."""


def grade(command: Path, samples: Path, folder: Path) -> float:
    """Each installation has a home of its own in `folder`, and writes the run to `folder/run`."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    benchmark = samples.parent.name
    files = ["--dataset", samples.parents[1] / DATASETS[benchmark], "--samples", samples, "-o", folder / "run"]
    environment = {**os.environ, "EVALPLANE_HOME": str(folder / "home")}
    return timed([command, "run", f"{benchmark}+", *files, "--no-cache"], environment)


def compare_verdicts(commands: dict[Path, Path], data: Path) -> str:
    rows = []
    for samples in sorted(set(data.glob("*/*.jsonl.gz")) - set(data.glob("*/*.raw.jsonl.gz"))):
        rewards = []
        for folder, command in commands.items():
            grade(command, samples, folder)
            trials = read_jsonl(folder / "run/traces.jsonl")
            rewards.append({f"{trial['task_id']} #{trial['sample']}": trial["rewards"] for trial in trials})
        ours, other = rewards
        differing = [trial for trial in sorted(ours.keys() | other.keys()) if ours.get(trial) != other.get(trial)]
        rows.append([f"`{samples.relative_to(data)}`", len(ours), len(differing), ", ".join(differing)])
        print(rows[-1], flush=True)
    return table(["samples", "trials", "differ", "which"], rows)


def compare_speed(commands: dict[Path, Path], data: Path) -> str:
    rows = []
    for name in TIMED:
        seconds: dict[Path, list[float]] = {folder: [] for folder in commands}
        for number in range(ROUNDS + 1):  # The first round computes the reference results.
            for folder in sorted(commands, reverse=number % 2 == 1):
                seconds[folder].append(grade(commands[folder], data / f"{name}.jsonl.gz", folder))
        ours, other = (times[1:] for times in seconds.values())
        ratio = statistics.median(first / second for first, second in zip(ours, other, strict=True))
        rows.append([f"`{name}`", spread(ours), spread(other), f"**{ratio:.2f}**"])
    return table(["samples", "this code", "the other", "ratio"], rows)


def main(other: Path, data: Path, kind: str) -> None:
    method, compare = {"verdicts": (VERDICTS, compare_verdicts), "speed": (SPEED, compare_speed)}[kind]
    with scratch_folder() as folder:
        results = compare({folder / "ours": EVALPLANE, folder / "other": other}, data)
    version = subprocess.check_output([other, "--version"], text=True).strip()
    command = f"python -m benchmarks.beside_release COMMAND DATA {kind}"
    write_evidence(f"{kind}-beside-release", f"{kind.capitalize()} beside {version}", command, method, results)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve(), sys.argv[3])
