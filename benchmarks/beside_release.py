"""Compares verdicts with another installation's.

usage: python -m benchmarks.beside_release COMMAND DATA
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import DATASETS, EVALPLANE, read_jsonl, scratch_folder, table, timed, write_evidence

VERDICTS = """\
Both grade each file of sanitized samples, with default limits and no verdict cache. A trial differs if it passes
the base or the plus tests under only one of them."""


def grade(command: Path, samples: Path, folder: Path) -> None:
    """Each installation has a home of its own in `folder`, and writes the run to `folder/run`."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    benchmark = samples.parent.name
    files = ["--dataset", samples.parents[1] / DATASETS[benchmark], "--samples", samples, "-o", folder / "run"]
    environment = {**os.environ, "EVALPLANE_HOME": str(folder / "home")}
    timed([command, "run", f"{benchmark}+", *files, "--no-cache"], environment)


def compare_verdicts(commands: dict[Path, Path], data: Path) -> str:
    rows = []
    for samples in sorted(set(data.glob("*/*.jsonl.gz")) - set(data.glob("*/*.raw.jsonl.gz"))):
        rewards, reasons = [], {}
        for folder, command in commands.items():
            grade(command, samples, folder)
            trials = read_jsonl(folder / "run/traces.jsonl")
            named = {f"{trial['task_id']} #{trial['sample']}": trial for trial in trials}
            rewards.append({name: trial["rewards"] for name, trial in named.items()})
            for name, trial in named.items():
                reasons.setdefault(name, []).append(trial["reason"] or "passed")
        ours, other = rewards
        differing = [trial for trial in sorted(ours.keys() | other.keys()) if ours.get(trial) != other.get(trial)]
        described = [f"{trial} ({'; there: '.join(reasons[trial])})" for trial in differing]
        rows.append([f"`{samples.relative_to(data)}`", len(ours), len(differing), ", ".join(described)])
        print(rows[-1], flush=True)
    return table(["samples", "trials", "differ", "which"], rows)


def main(other: Path, data: Path) -> None:
    with scratch_folder() as folder:
        results = compare_verdicts({folder / "ours": EVALPLANE, folder / "other": other}, data)
    version = subprocess.check_output([other, "--version"], text=True).strip()
    command = "python -m benchmarks.beside_release COMMAND DATA"
    write_evidence("verdicts-beside-release", f"Verdicts beside {version}", command, VERDICTS, results)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).resolve())
