"""Grades with LiveCodeBench's own evaluator, and prints how many programs pass. usage: CHECKOUT TASKS SAMPLES PROCESSES

It runs models' code on the host. So it is given only the published generations, and drops root if it has it.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

NOBODY = 65534


def evaluation_sample(row: dict[str, Any]) -> dict[str, str]:
    tests = json.loads(row["public_test_cases"])
    inputs, outputs = ([test[name] for test in tests] for name in ("input", "output"))
    fields = {"inputs": inputs, "outputs": outputs, "fn_name": json.loads(row["metadata"]).get("func_name")}
    return {"input_output": json.dumps(fields)}


def main(checkout: str, tasks: str, samples: str, processes: str) -> None:
    sys.path.insert(0, checkout)
    from lcb_runner.evaluation import codegen_metrics  # type: ignore[import-not-found]

    rows, entries = ([*map(json.loads, Path(path).read_text().splitlines())] for path in (tasks, samples))
    codes = {entry["question_id"]: entry["code_list"] for entry in entries}
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    with contextlib.redirect_stdout(sys.stderr):
        generations = [codes[row["question_id"]] for row in rows]
        metrics, _, _ = codegen_metrics([*map(evaluation_sample, rows)], generations, [1], int(processes))
    print(round(metrics["pass@1"] * len(rows)))


if __name__ == "__main__":
    main(*sys.argv[1:])
