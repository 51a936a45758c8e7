"""Times the example benchmark package beside the built-in `stdio`. usage: python -m benchmarks.own_taskset [ROUNDS]"""

import json
import os
import random
import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.harness import EVALPLANE, ROOT, met, read_jsonl, scratch_folder, spread, table, timed, write_evidence

TASKS, TESTS, SAMPLES = 100, 5, 10
TARGET = 1.1
EXAMPLE = ROOT / "examples/tagged-programs/tagged_programs"

METHOD = f"""\
Both grade the same {TASKS} generated problems, with {TESTS} tests and {SAMPLES} distinct programs each, a fifth of them
wrong. The programs are trivial, so the time is mostly the grader's own. Each time is a whole command with the verdict
cache off: the median of {{rounds}}, with the fastest and the slowest in brackets. The two take turns, and the ratio is
the median of the rounds' ratios. Their statuses are the same for every trial."""


def write_inputs(folder: Path) -> list[object]:
    numbers, problems, samples = random.Random(0), [], []
    for task in range(TASKS):
        rows = [[numbers.randrange(1000) for _ in range(50)] for _ in range(TESTS)]
        tests = [{"input": " ".join(map(str, row)), "output": str(sum(row) + task)} for row in rows]
        problems.append({"task_id": f"sum-{task}", "statement": f"Print the sum plus {task}.", "tests": tests})
        for sample in range(SAMPLES):
            program = f"print(sum(map(int, input().split())) + {task + (sample % 5 == 0)})  # {sample}"
            samples.append({"task_id": f"sum-{task}", "solution": program})
    for name, rows in (("problems", problems), ("samples", samples)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return ["--dataset", folder / "problems.jsonl", "--samples", folder / "samples.jsonl"]


def read_statuses(run: Path) -> dict[tuple[str, int], str]:
    return {(trial["task_id"], trial["sample"]): trial["status"] for trial in read_jsonl(run / "traces.jsonl")}


def main(rounds: int) -> None:
    tasksets = {"built-in": "stdio", "own": EXAMPLE}
    seconds: dict[str, list[float]] = {name: [] for name in tasksets}
    with scratch_folder() as folder:
        inputs, environment = write_inputs(folder), {**os.environ, "EVALPLANE_HOME": str(folder / "home")}
        for number in range(rounds + 1):  # The first round makes the database and the index.
            for name in sorted(tasksets, reverse=number % 2 == 1):
                shutil.rmtree(folder / name, ignore_errors=True)
                command = [EVALPLANE, "run", tasksets[name], *inputs, "--no-cache", "-o", folder / name]
                seconds[name].append(timed(command, environment))
        built_in, own = (read_statuses(folder / name) for name in tasksets)
    if built_in != own:
        sys.exit("the two tasksets gave different verdicts")
    built_in_seconds, own_seconds = seconds["built-in"][1:], seconds["own"][1:]
    ratio = statistics.median(ours / theirs for ours, theirs in zip(own_seconds, built_in_seconds, strict=True))
    row = [spread(built_in_seconds), spread(own_seconds), f"**{ratio:.2f}**", f"{TARGET}: {met(ratio <= TARGET)}"]
    results = table(["`stdio`", "`tagged-programs`", "ratio", "target"], [row])
    title, command = "An outside taskset beside a built-in one", "python -m benchmarks.own_taskset"
    write_evidence("own-taskset", title, command, METHOD.format(rounds=rounds), results)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 7)
