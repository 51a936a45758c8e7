"""Checks pass@k against EvalPlus, and intervals and tests against simulations.

usage: python -m benchmarks.statistics DATA
"""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

from benchmarks.harness import Job, peer_python, scratch_folder, table, write_evidence
from testkit import simulations
from testkit.simulations import SPREADS

ROUNDS = 10_000
TRUTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
TASKS = (164, 378, 1055)
DESIGNS = [(1, "mixed"), *product((10, 40), SPREADS)]
UNLIKE = [(1, "mixed", "mixed"), (10, "mixed", "mixed"), *((n, "mostly all or nothing", "all alike") for n in (10, 40))]
K = (1, 5, 10, 40)

ESTIMATOR = """\
`qwen2.5-coder-7b-instruct-n40` has 40 samples for each of 29 tasks of HumanEval+. EvalPlus 0.3.1's own
`estimate_pass_at_k` was given our verdicts, which [the parity report](parity.md) compares with upstream's."""

COVERAGE = """\
Each task's chance of passing is drawn from a Beta distribution around the true score, whose parameters add up to 0.3
(mostly all or nothing) or 2 (mixed), or is the same for all. With one sample these are one case. Each figure is
the share of {rounds:,} seeded rounds whose 95 % interval held the true score, and has a standard error of
{error:.2f} points. The target is 93 to 97 %."""

FINDINGS = """\
The models have the same chance on each task, and differ by luck alone. Each figure is the share of {rounds:,} seeded
rounds in which `compare` found a difference, and has a standard error of {error:.2f} points. With three candidates, any
of them counts. The target is at most 6 %."""

UNRELATED = """\
Here the two models have the same score, but each has its own chance on each of 164 tasks. Where one is all or nothing
and the other is not, the differences are skewed, which is the hard case for a t test."""

POWER = """\
One sample a task, and a fifth of the tasks turn. What is said to be detectable should be found 80 % of the time."""


_PEER_ESTIMATE = """
import json, sys
from evalplus.eval import estimate_pass_at_k
print(json.dumps([estimate_pass_at_k(*case).mean() for case in json.load(sys.stdin)]))
"""


def beside_evalplus(data: Path) -> str:
    with scratch_folder() as scratch:
        job = Job.from_data(data, "humaneval", "qwen2.5-coder-7b-instruct-n40", scratch)
        job.run_ours("-k", ",".join(map(str, K)))
        metrics = json.loads((job.output / "report.json").read_text())["metrics"]
        tasks = json.loads((job.output / "eval_results.json").read_text())["eval"].values()
    cases = {}
    for (reward, suites), k in product({"base": ["base"], "plus": ["base", "plus"]}.items(), K):
        correct = [
            sum(all(sample[f"{suite}_status"] == "pass" for suite in suites) for sample in task) for task in tasks
        ]
        cases[reward, f"pass@{k}"] = list(map(len, tasks)), correct, k
    said = subprocess.check_output(
        [peer_python(), "-c", _PEER_ESTIMATE], input=json.dumps([*cases.values()]), text=True
    )
    rows = []
    for (reward, metric), theirs in zip(cases, json.loads(said), strict=True):
        ours = metrics[reward][metric]["value"]
        rows.append([reward, metric, f"{theirs:.12f}", f"{ours:.12f}", f"{abs(theirs - ours):.0e}"])
    return table(["reward", "metric", "EvalPlus", "evalplane", "difference"], rows)


def grid(measure, designs, rounds: int) -> list[str]:
    rows, figures = [], []
    for tasks, (samples, spread) in product(TASKS, designs):
        found = [
            measure(truth, tasks, samples, SPREADS[spread], rounds, seed=len(figures) + n)
            for n, truth in enumerate(TRUTHS)
        ]
        rows.append([tasks, samples, spread if samples > 1 else "any", *(f"{share:.1%}" for share in found)])
        figures += found
    head = ["tasks", "samples", "the tasks are", *(f"true {truth:.0%}" for truth in TRUTHS)]
    return [f"From {min(figures):.1%} to {max(figures):.1%}:", table(head, rows)]


def unlike_models(rounds: int) -> str:
    rows = []
    for row, (samples, *names) in enumerate(UNLIKE):
        spreads, cells = [SPREADS[name] for name in names], enumerate(TRUTHS, start=row * len(TRUTHS))
        found = [simulations.findings_between_unlike(cell, 164, samples, spreads, rounds, seed) for seed, cell in cells]
        rows.append([samples, *(names if samples > 1 else ["any"] * 2), *(f"{share:.1%}" for share in found)])
    return table(["samples", "one's tasks are", "the other's", *(f"true {truth:.0%}" for truth in TRUTHS)], rows)


def noise(rounds: int) -> dict[str, float]:
    return {"rounds": rounds, "error": 100 * (0.05 * 0.95 / rounds) ** 0.5}


def other_metrics(rounds: int) -> str:
    rows = []
    for seed, (metric, mean) in enumerate([("pass@10", 0.1), ("pass@10", 0.4), ("pass^5", 0.5), ("pass^5", 0.9)]):
        covered, truth = simulations.coverage_at_k(metric, mean, 164, 20, SPREADS["mixed"], rounds, seed)
        rows.append([f"{metric} from 20 samples", f"{truth:.1%}", f"{covered:.1%}"])
    rewards = {
        "mean of rewards from Beta(2, 5)": (lambda rng, shape: rng.beta(2, 5, shape), 2 / 7),
        "mean of normal rewards": (lambda rng, shape: rng.normal(-3, 10, shape), -3),
        "mean of exponential rewards": (lambda rng, shape: rng.exponential(5, shape), 5),
    }
    for name, (draw, truth) in rewards.items():
        rows.append([name, f"{truth:.3g}", f"{simulations.coverage_of_rewards(draw, truth, 164, rounds):.1%}"])
    return table(["with 164 tasks", "truth", "covered"], rows)


def power(rounds: int) -> str:
    rows = []
    for tasks in TASKS:
        *_, detectable = simulations.with_a_real_difference(0, tasks, 0.2, rounds)
        found, covered, _ = simulations.with_a_real_difference(detectable, tasks, 0.2, rounds, seed=1)
        rows.append([tasks, f"{detectable * 100:.1f} points", f"{found:.1%}", f"{covered:.1%}"])
    return table(["tasks", "said to be detectable", "found", "covered by its interval"], rows)


def main(data: Path, rounds: int) -> None:
    several = [
        [tasks, *(f"{simulations.findings(truth, tasks, 1, SPREADS['mixed'], 2 * rounds, 3):.1%}" for truth in TRUTHS)]
        for tasks in TASKS[:1]
    ]
    write_evidence(
        "statistics",
        "Estimators, intervals and tests",
        "make evidence",
        "## pass@k beside EvalPlus",
        ESTIMATOR,
        beside_evalplus(data),
        "## How often an interval holds the truth",
        COVERAGE.format(**noise(rounds)),
        *grid(simulations.coverage, DESIGNS, rounds),
        other_metrics(rounds),
        "## How often equal models are told apart",
        FINDINGS.format(**noise(2 * rounds)),
        *grid(simulations.findings, [*DESIGNS[:4], (40, "mixed")], 2 * rounds),
        table(["tasks, with three candidates", *(f"true {truth:.0%}" for truth in TRUTHS)], several),
        UNRELATED,
        unlike_models(2 * rounds),
        "## How often a real difference is found",
        POWER,
        power(rounds),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), int(sys.argv[2]) if len(sys.argv) > 2 else ROUNDS)
