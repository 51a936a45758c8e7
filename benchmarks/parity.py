"""Compares every verdict with EvalPlus 0.3.1's. usage: python -m benchmarks.parity DATA"""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import (
    DATASETS,
    Job,
    peer_python,
    read_jsonl,
    scratch_folder,
    table,
    timed,
    write_evidence,
)

METHOD = """\
Both graders ran on each file as it stands, with default limits, on the same machine and Python build. EvalPlus's
results are kept under `build/` and reused, so they may be from an earlier run than ours. Each sample has two
verdicts, `base_status` and `plus_status`, which are compared between the two `eval_results.json` files. A `.raw`
file holds replies before extraction, so there nearly every sample fails on both sides."""

EXTRACTION_METHOD = """\
Each file of raw replies was extracted by `evalplus.sanitize` and by our `--sanitize`. evalplane graded both
results, so only the extraction differs. The figures are trials that pass base and plus."""

_PEER_SANITIZE = """
import functools, json, sys
from evalplus.sanitize import sanitize
entry_points = {row["task_id"]: row["entry_point"] for row in map(json.loads, open(sys.argv[2]))}
rows, extract = [json.loads(line) for line in open(sys.argv[1])], functools.cache(sanitize)
with open(sys.argv[1], "w") as file:
    for row in rows:
        print(json.dumps({**row, "solution": extract(row["solution"], entry_points[row["task_id"]])}), file=file)
"""


def run_peer_once(job: Job) -> None:
    if not job.kept_peer_results.exists():
        job.run_peer()
    shutil.copyfile(job.kept_peer_results, job.peer_results)


def differences(job: Job) -> Iterator[list[object]]:
    theirs = json.loads(job.peer_results.read_text())["eval"]
    ours = json.loads((job.output / "eval_results.json").read_text())["eval"]
    traces = {(trace["task_id"], trace["sample"]): trace for trace in read_jsonl(job.output / "traces.jsonl")}
    if theirs.keys() != ours.keys():
        sys.exit(f"{job.name}: the graders saw different tasks")
    for task_id in ours:
        for sample, (their, our) in enumerate(zip(theirs[task_id], ours[task_id], strict=True)):
            for suite, result in traces[task_id, sample]["suites"].items():
                key = f"{suite}_status"
                if their[key] != our[key]:
                    yield [f"`{job.name}`", task_id, sample, suite, their[key], our[key], result["reason"]]


def passed(job: Job, *flags: str) -> int:
    job.run_ours(*flags)
    return int(json.loads((job.output / "report.json").read_text())["counts"].get("passed", 0))


def main(data: Path) -> None:
    files, differing, extraction = [], [], []
    with scratch_folder() as scratch:
        for benchmark in DATASETS:
            for path in sorted((data / benchmark).glob("*.jsonl.gz")):
                job = Job.from_data(data, benchmark, path.name.removesuffix(".jsonl.gz"), scratch)
                label, samples = f"{benchmark}+, `{job.name}`", len(read_jsonl(job.samples))
                run_peer_once(job)
                job.run_ours()
                found = list(differences(job))
                files.append([label, 2 * samples, len(found)])
                differing += found
                if job.name.endswith(".raw"):
                    ours = passed(job, "--sanitize")
                    dataset = job.samples.with_suffix(".dataset")
                    timed([peer_python(), "-c", _PEER_SANITIZE, job.samples, dataset], job.peer_environment)
                    extraction.append([label, samples, passed(job), ours])
    head = ["samples", "task", "sample", "suite", "EvalPlus", "evalplane", "our reason"]
    write_evidence(
        "parity",
        "Verdicts beside EvalPlus 0.3.1",
        "make evidence",
        METHOD,
        table(["samples", "verdicts", "that differ"], files),
        *(["[The causes](../docs/design/upstream.md):", table(head, differing)] if differing else []),
        "## Extraction",
        EXTRACTION_METHOD,
        table(["replies", "trials", "`evalplus.sanitize`", "`--sanitize`"], extraction),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
