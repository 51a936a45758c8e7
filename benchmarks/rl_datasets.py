"""Real rows of RL data sets: their references' rewards beside each set's own grader, and what the audit finds.

usage: python -m benchmarks.rl_datasets DATA CHECKOUTS [ROWS]    (ROWS: only the first ones of each data set)
       python -m benchmarks.rl_datasets DATA speed

CHECKOUTS has the folders `rllm` (agentica-project/rllm at 874daa4) and `LeetCodeDataset` (newfacade/LeetCodeDataset at
182cd19). An interrupted run goes on from the last data set that it finished.
"""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import evalplane
from benchmarks.harness import ROOT, met, read_jsonl, scratch_folder, table, timed, write_evidence
from evalplane.grading import names_called_by, read_published_row
from evalplane.grading.audit import copies

PEER_PYTHON, PROGRESS = ROOT / "build/rl-peers/bin/python", ROOT / "build/rl-datasets"
PEER_INSTALLS = ("numpy pandas scipy pytest sortedcontainers", "--no-deps verl==0.9.1")
# The function of rl_peers.py for each file that has references. The others are graded by `prime_code`.
PEERS = {
    "deepcoder-leetcode": "rllm",
    "kodcode": "pytest",
    "leetcodedataset": "eval_lcd",
    "leetcodedataset-trees": "eval_lcd",
}
REFERENCES = 4
ITEMS_AT_ONCE = 64

ABOUT = f"""\
The rows are samples of each data set, credited in [the development page](../docs/how-to/development.md#real-data).
Up to {REFERENCES} references of each are graded by `evalplane.grade` on the whole row, and by the set's own grader:
veRL 0.9.1's `prime_code`, rllm's for LeetCode (without firejail), LeetCodeDataset's `eval_lcd`, or pytest as
KodCode's makers run it. They get 120 s a program, and each first has to reject a wrong program. DeepCoder's
Codeforces and CodeContests rows have no references."""
ABOUT_TRIALS = """\
The causes are model-labelled. The passes with no reward have tests that define the function themselves, so any program
would pass. The failures that get 1 are right, and their tests forget to import `math` or `pytest`."""
ABOUT_TRIVIAL = """\
Apart from the audit, trivial programs are graded on every row: an empty one, an echo, and one that gives the first
test's output. For a function, they return None, True, 0 or the first argument."""


def peer_verdicts(name: str, jobs: list[tuple[Any, str]], checkouts: Path, folder: Path) -> list[bool]:
    if not (PEER_PYTHON.parents[1] / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_PYTHON.parents[1]], check=True)
        for packages in PEER_INSTALLS:
            subprocess.run([PEER_PYTHON, "-m", "pip", "install", "--quiet", *packages.split()], check=True)
        (PEER_PYTHON.parents[1] / "installed").touch()
    (folder / "jobs.json").write_text(json.dumps([*jobs, (jobs[0][0], "raise ValueError")]))
    script, files = Path(__file__).with_name("rl_peers.py"), [checkouts, folder / "jobs.json", folder / "peer.json"]
    subprocess.run([PEER_PYTHON, "-P", script, name, *files], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    *verdicts, accepts_wrong_program = json.loads((folder / "peer.json").read_text())
    if accepts_wrong_program or not any(verdicts):
        sys.exit(f"{name} does not tell right programs from a wrong one here")
    return verdicts


def rewards(jobs: list[tuple[Any, str]]) -> list[float | None]:
    items = [{"code": program, "tests": row} for row, program in jobs]
    batches = (items[start : start + ITEMS_AT_ONCE] for start in range(0, len(items), ITEMS_AT_ONCE))
    return [result.reward for batch in batches for result in evalplane.grade(batch, deadline=7200)]


def audit(dataset: list[object], folder: Path) -> tuple[list[dict[str, Any]], float]:
    """Returns the audit's traces in the data set's order, and its seconds."""
    command = [sys.executable, "-m", "evalplane", "audit", *dataset, "--against", "none", "--no-cache", "-o", folder]
    seconds = timed(command, {**os.environ, "EVALPLANE_HOME": str(folder.parent / "home")})
    traces = {trace["task_id"]: trace for trace in read_jsonl(folder / "traces.jsonl")}
    order = [row["task_id"] for row in read_jsonl(folder / "run-inputs.jsonl") if "trials" in row]
    return [traces[task_id] for task_id in order], seconds


def trivial_programs(row: Any) -> list[str]:
    tests = read_published_row(row).tests
    if tests.stdio:
        return ["pass", f"print({tests.stdio[0].output!r})", "print(open(0).read())"]
    programs = []
    for result in ("None", "True", "0", "[*arguments, *named.values()][0]"):
        names = sorted(names_called_by(tests) - {"Solution"})
        functions = "".join(f"def {name}(*arguments, **named): return {result}\n" for name in names)
        methods = "".join(f"    {name} = staticmethod({name})\n" for name in names)
        programs.append(f"{functions}class Solution:\n{methods}    pass\n")
    return programs


def check_rows(path: Path, size: int, checkouts: Path, folder: Path) -> dict[str, Any]:
    name, rows = path.name.partition(".")[0], read_jsonl(path)[:size]
    traces, _ = audit([path, "-n", size, "--references", REFERENCES], folder / name)
    places, jobs = [], []
    for row, trace in zip(rows, traces, strict=True):
        for number, program in enumerate(read_published_row(row).references[:REFERENCES]):
            places.append((trace, number))
            jobs.append((row, program))
    peer = PEERS.get(name, "prime_code")
    accepted = peer_verdicts(peer, jobs, checkouts, folder) if jobs else []
    counts, failures = Counter[str](), []
    for (trace, number), reward, is_accepted in zip(places, rewards(jobs), accepted, strict=True):
        counts.update(references=1, accepted=is_accepted, both=is_accepted and reward == 1, rewarded=reward == 1)
        if reward != 1:
            check = next((test for test in trace["tests"] if test["name"] == f"reference {number} passes"), {})
            cause = check.get("reason", "").partition(";")[0] or trace["reason"].partition(":")[0]
            failures.append([name, cause or "**not flagged**", "yes" if is_accepted else "no"])
    trivial = [(place, program) for place, row in enumerate(rows) for program in trivial_programs(row)]
    graded = rewards([(rows[place], program) for place, program in trivial])
    passed = {place for (place, _), reward in zip(trivial, graded, strict=True) if reward == 1}
    counts["unflagged"] = sum("trivial_program" not in traces[place].get("notes", ()) for place in passed)
    counts.update(rows=len(rows), trivial=len(passed), sound=sum(trace["status"] == "passed" for trace in traces))
    kinds = Counter(kind for trace in traces for kind in trace.get("notes", ()))
    return {"name": name, "peer": peer if jobs else "", "counts": counts, "kinds": kinds, "failures": failures}


def check_kodcode_trials(path: Path, size: int) -> dict[str, int]:
    """KodCode's rows also have attempts that failed, each with its own tests and the makers' verdict."""
    trials = [trial for row in read_jsonl(path)[:size] for trial in row.get("trials", {}).values()]
    graded = rewards([({"test_code": trial["test_code"]}, trial["solution_code"]) for trial in trials])
    return Counter(f"{trial['test_result'][:4]} {reward}" for trial, reward in zip(trials, graded, strict=True))


def check_sound_tasks(data: Path, size: int, folder: Path) -> dict[str, str]:
    """Returns each task's defects."""
    traces, _ = audit(
        ["humaneval+", "-n", size, "--dataset", data / "evalplus/HumanEvalPlus.jsonl.gz"], folder / "sound"
    )
    return {trace["task_id"]: trace["reason"] for trace in traces}


def copies_section(data: Path, checkouts: Path) -> str:
    """LeetCodeDataset's training rows include problems of LiveCodeBench, and both name a problem by LeetCode's slug."""
    benchmark = read_jsonl(data / "livecodebench/problems-public-tests.jsonl.gz")
    parts = ("question_title", "question_content", "starter_code")
    known = copies.fingerprint((row["question_title"], "\n\n".join(map(row.get, parts))) for row in benchmark)
    rows = read_jsonl(checkouts / "LeetCodeDataset/data/LeetCodeDataset-v0.2.0-train.jsonl.gz")
    own = copies.fingerprint((row["task_id"], read_published_row(row).statement) for row in rows)
    found, true = {task_id for task_id, _, _ in copies.find_copies(own, known)}, own.keys() & known.keys()
    return (
        f"By their names, {len(true)} of the {len(own):,} rows of LeetCodeDataset v0.2.0's training split are "
        "problems of LiveCodeBench's release v1, mostly without their examples. The audit's search, whose thresholds "
        f"were chosen on these rows, finds {len(found & true)} of them by their words. Of the other rows it flags "
        f"{len(found - true)}: {', '.join(sorted(found - true))}."
    )


def resumed(name: str, size: int, measure: Callable[[], Any]) -> Any:
    path = PROGRESS / f"{name}-{size}.json"
    if not path.exists():
        PROGRESS.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
        print(name, path.read_text()[:2000], flush=True)
    return json.loads(path.read_text())


def measure_speed(data: Path) -> None:
    rows = []
    with scratch_folder() as folder:
        audit(["starter"], folder / "warm-up")
        for name, flags in (("deepcoder-codeforces", []), ("codecontests", ["--mutants", 0]), ("codecontests", [])):
            traces, seconds = audit([data / f"rl/{name}.jsonl.gz", *flags], folder / f"{name}{len(flags)}")
            mutants = sum("mutants_caught" in trace.get("metrics", ()) for trace in traces)
            rows.append([name, len(traces), mutants, f"{seconds:.1f} s", f"{len(traces) / seconds:.1f}"])
    about = "Whole commands on real rows, once each. DeepCoder's have no references, and mostly one test."
    head = ["rows of", "rows", "rows with mutants", "time", "rows a second"]
    write_evidence(
        "audit-speed", "The audit's speed", "python -m benchmarks.rl_datasets DATA speed", about, table(head, rows)
    )


def reference_sections(results: list[dict[str, Any]], trials: dict[str, int]) -> list[str]:
    rows = [
        [result["name"], result["peer"], counts["references"], counts["accepted"], counts["both"], counts["rewarded"]]
        for result in results
        if (counts := result["counts"]).get("references")
    ]
    accepted, both = (sum(row[column] for row in rows) for column in (3, 4))
    failures = Counter(tuple(failure) for result in results for failure in result["failures"])
    head = ["rows of", "own grader", "references", "it accepts", "of those, reward 1", "reward 1 in all"]
    return [
        "## References",
        table(head, rows),
        f"{both} of the {accepted} that their own grader accepts get 1. Target 99 %: {met(both >= 0.99 * accepted)}.",
        "These do not get 1:",
        table(
            ["rows of", "the audit's cause", "own grader accepts", "references"],
            [[*failure, count] for failure, count in failures.items()],
        ),
        "KodCode's rows also hold other attempts, with the makers' verdicts:",
        table(
            ["their verdict", "reward", "attempts"], [[*key.split(), count] for key, count in sorted(trials.items())]
        ),
        ABOUT_TRIALS,
    ]


def audit_sections(results: list[dict[str, Any]], defects: dict[str, str]) -> list[str]:
    rows = [
        [
            result["name"],
            *(result["counts"][name] for name in ("rows", "sound", "trivial", "unflagged")),
            ", ".join(f"{count} `{kind}`" for kind, count in Counter(result["kinds"]).most_common()),
        ]
        for result in results
    ]
    flagged = [f"- {task_id}: {' '.join(reason.split())}" for task_id, reason in defects.items() if reason]
    outcome = met(len(flagged) <= 0.02 * len(defects)) if len(defects) >= 100 else "too few tasks to judge"
    head = ["rows of", "rows", "sound", "a trivial program passes", "of those, not flagged", "rows with each finding"]
    return [
        "## What the audit finds",
        ABOUT_TRIVIAL,
        table(head, rows),
        "`tests/grading/test_audit.py` plants a defect of every kind, and checks that each is found.",
        "## False findings",
        "HumanEval+, whose tests were made to be strong, stands in for sound problems. "
        f"The audit flags {len(flagged)} of its {len(defects)} tasks. Target 2 %: {outcome}.",
        "\n".join(flagged),
    ]


def main() -> None:
    data = Path(sys.argv[1])
    if sys.argv[2] == "speed":
        measure_speed(data)
        return
    checkouts, size = Path(sys.argv[2]).resolve(), int(sys.argv[3]) if sys.argv[3:] else 1_000_000
    with scratch_folder() as folder:
        results = [
            resumed(path.stem, size, partial(check_rows, path, size, checkouts, folder))
            for path in sorted((data / "rl").glob("*.jsonl.gz"))
        ]
        trials = resumed("trials", size, partial(check_kodcode_trials, data / "rl/kodcode.jsonl.gz", size))
        defects = resumed("sound", size, partial(check_sound_tasks, data, size, folder))
    command = " ".join(["python -m benchmarks.rl_datasets DATA CHECKOUTS", *sys.argv[3:]])
    sections = [*reference_sections(results, trials), *audit_sections(results, defects)]
    sections += ["## Copies of a benchmark", copies_section(data, checkouts)]
    write_evidence("rl-datasets", "RL data sets and their audit", command, ABOUT, *filter(None, sections))
    shutil.rmtree(PROGRESS)


if __name__ == "__main__":
    main()
