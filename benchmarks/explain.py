"""Runs `explain` on published results.

usage: python -m benchmarks.explain DATA [FOLDER [RUN=RESULTS ...]]

The runs are kept in FOLDER, and reused. Each RUN=RESULTS adds a finished run of a slower benchmark, and a path in DATA.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import evalplane
from benchmarks.harness import ROOT, met, table, write_evidence
from benchmarks.published import GENERATIONS
from evalplane.app.backends import open_storage
from evalplane.app.explain import explain
from evalplane.app.follow import Monitor
from evalplane.app.settings import Settings
from evalplane.domain.explanation import Explanation

KNOWN_CAUSE = """\
The PHP trial is `HumanEval_16`. Its cause, which is model-labelled and which `explain` cannot see, is the toolchain:
the published messages are PHP 7's, and since PHP 8.2 `str_split("")` is empty."""

QWEN, MULTIPL_E = "qwen2.5-coder-7b", ("js", "php", "sh", "ts", "cs", "java", "cpp")
# The samples of the published files that do not hold their own.
SAMPLES = {
    f"multipl-e/{QWEN}/humaneval-{name}-details.json.gz": f"multipl-e/{QWEN}/pred_{name}_output.jsonl.gz"
    for name in MULTIPL_E
}
PUBLISHED = """\
Each run graded the samples of the published file. LiveCodeBench's private tests were not available, so those runs had
only the public ones. The target is that no differing trial is `unexplained`."""


def published_runs(data: Path, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Yields each run's folder and its published file."""
    llamas = ["llama-3-8b-base", "llama-3-8b-instruct"]
    jobs = [
        *(("humaneval+", {}, "HumanEvalPlus", f"evalplus/humaneval/{name}.jsonl.gz") for name in llamas),
        ("humaneval+", {}, "HumanEvalPlus", "evalplus/humaneval/llama-3.1-70b-instruct.jsonl.gz"),
        *(("mbpp+", {}, "MbppPlus", f"evalplus/mbpp/{name}.jsonl.gz") for name in llamas),
        *(("livecodebench", {}, "problems-public-tests", f"livecodebench/{name}.json.gz") for name in GENERATIONS),
        *(
            ("cruxeval", {"mode": mode}, "cruxeval", f"cruxeval/codellama-7b_temp0.2_{mode}.scored.json.gz")
            for mode in ("input", "output")
        ),
        *(
            ("multipl-e", {}, f"tasks/humaneval-{name}", f"multipl-e/{QWEN}/humaneval-{name}-details.json.gz")
            for name in MULTIPL_E
        ),
        ("bigcodebench", {"subset": "hard"}, "bigcodebench_hard", f"bigcodebench/{QWEN}/hard_eval_results.json.gz"),
    ]
    for taskset, options, dataset, results in jobs:
        output = folder / results.replace("/", "-")
        (tasks,) = (data / results.partition("/")[0]).glob(f"{dataset}.json*")
        if not (output / "report.json").exists():
            files = {"dataset": tasks, "samples": data / SAMPLES.get(results, results), "output": output}
            evalplane.evaluate(taskset, options=options, resume=True, **files)
        yield output, data / results


def published_row(name: str, result: Explanation) -> list[object]:
    found = Counter((part.cause, trial.basis) for part in result.parts for trial in part.trials)
    causes = ", ".join(f"{number} `{cause}` ({basis or 'no basis'})" for (cause, basis), number in found.items())
    is_met = all(part.cause != "unexplained" for part in result.parts)
    scores = [f"{side.score:.2%}" for side in (result.run, result.other)]
    return [f"`{name}`", f"{result.other.trials:,}", *scores, causes or "none", met(is_met)]


def main(data: Path, folder: Path, more: Sequence[str]) -> None:
    given = [(Path(run), data / results) for run, _, results in (pair.partition("=") for pair in more)]
    rows = []
    with open_storage(Settings()):  # Keeps the servers up between the runs.
        for run, results in (*published_runs(data, folder), *given):
            result = explain(str(run), str(results), {}, Monitor())
            assert result
            rows.append(published_row(str(results.relative_to(data)), result))
    write_evidence(
        "explain",
        "Explained gaps",
        "python -m benchmarks.explain",
        PUBLISHED,
        table(["published file", "trials", "here", "published", "differing trials", "target"], rows),
        KNOWN_CAUSE,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]) if sys.argv[2:] else ROOT / "build" / "explain", sys.argv[3:])
