"""Grades real SWE-bench instances with their gold patch, with no patch, and with a published prediction.

usage: python -m benchmarks.swe_bench_parity DATA WORK [--only 'REPO[ VERSION]'|INSTANCE]... [--redo] [--repo ...]...

It resumes from the run folders in WORK, and `--report` writes evidence/swe-bench.md from them. `--redo` grades again
the instances that are named or whose gold patch did not resolve. `--peer` names a folder with swebench 5.0.2, whose
parsers then read the same logs.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import types
from collections import defaultdict
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import read_jsonl

COMPILED = ("astropy/astropy", "matplotlib/matplotlib", "scikit-learn/scikit-learn")
PER_VERSION = defaultdict(lambda: 2, {"django/django": 8, **dict.fromkeys(COMPILED, 1)})
LACK_A_FILE = [f"astropy__astropy-{number}" for number in (14365, 14508, 14539, 14598, 14995)]
PREDICTIONS = "lite-moatless-claude-3.5-sonnet"
SOLVERS = ("reference", "nop", "predictions")

METHOD = """\
Instances of Verified and Lite, graded without Docker on the `namespace` sandbox. Each repository and version has about
two, Django's up to eight, and a compiled project's one: those with a published prediction, then those with the fewest
tests. Each was run once. The predictions are Moatless Tools' with Claude 3.5 Sonnet, judged in June 2024, before
upstream had images. The last two columns cover the instances where the gold patch resolves, as far as they were run.
The runs span several commits up to this one. Django, Matplotlib and scikit-learn were read from forks."""
NOT_GRADED = """\
## Instances that cannot be graded

Apart from those above, these were found by reading the listed tests, and not by running all instances.

| instances | why |
| --- | --- |
| matplotlib-23964 and 24637 | They list tests that need LaTeX, which no layer has. |
| matplotlib-20488 | It lists a test that downloads a picture, and a box has no network. |
| astropy-14365, 14508, 14539, 14598 and 14995 | Only here: the copy of the repository lacks a large data file. |

Versions that only the full dataset has were not tried."""
_UNRELATED = "Its FAIL_TO_PASS names unrelated tests that call httpbin. They pass whenever the server answers."
_ARTEFACTS = "The same verdict on the empty patch. An earlier grader also listed names such as `[100%]` as failing."
CAUSES = {
    **dict.fromkeys(["psf__requests-863", "psf__requests-1724", "psf__requests-2674"], _UNRELATED),
    **dict.fromkeys(LACK_A_FILE, "The copy of the repository lacks a data file that every test imports."),
    "django__django-10097": "It runs all of Django's tests in one process, where seven do not find their templates.",
    "django__django-7530": "The dataset's FAIL_TO_PASS names an unrelated test, and not the one that the fix repairs.",
    **dict.fromkeys(["pytest-dev__pytest-5227", "pytest-dev__pytest-5262"], _ARTEFACTS),
    "django__django-15790": "The patch puts a set's order into a message, so its result depends on the hash seed.",
}


def choose(rows, patches):
    """Of each repository and version, the instances that have a prediction and the fewest tests."""
    by_version = defaultdict(list)
    for row in (row for row in rows.values() if row["instance_id"] not in LACK_A_FILE):
        by_version[row["repo"], row["version"]].append(row)
    return [
        row
        for (repo, _), found in sorted(by_version.items())
        for row in sorted(found, key=lambda row: (not patches.get(row["instance_id"]), len(row["PASS_TO_PASS"])))[
            : PER_VERSION[repo]
        ]
    ]


def results(work):
    """The latest trial of each solver on each instance."""
    found = {solver: {} for solver in SOLVERS}
    for file in sorted(work.glob("*/traces.jsonl")):
        found[file.parent.name.rpartition("-")[2]] |= {trial["task_id"]: trial for trial in read_jsonl(file)}
    return found


def grade(arguments, rows, patches):
    work = arguments.work
    failed = {name for name, trial in results(work)["reference"].items() if trial["status"] != "passed"}
    failed |= {*(arguments.only or ())}
    for solver in SOLVERS[:1] if arguments.gold_only else SOLVERS:
        done = results(work)
        wanted = [
            row
            for row in rows
            if ((name := row["instance_id"]) not in done[solver] or (arguments.redo and name in failed))
            and (solver == "reference" or done["reference"].get(name, {}).get("status") == "passed")
            and (solver != "predictions" or patches.get(name))
        ]
        if not wanted:
            continue
        folder = work / f"{len(list(work.glob('*-*/'))):03}-{solver}"
        folder.mkdir(parents=True)
        dataset, samples = (work / f"{folder.name}.{name}.jsonl" for name in ("rows", "samples"))
        dataset.write_text("".join(json.dumps(row) + "\n" for row in wanted))
        names = [row["instance_id"] for row in wanted]
        samples.write_text("".join(json.dumps({"instance_id": n, "model_patch": patches.get(n)}) + "\n" for n in names))
        source = ["--samples", samples] if solver == "predictions" else ["--solver", solver]
        clones = [f"--repo={clone}" for clone in arguments.repo]
        command = ["run", "swe-bench", "--dataset", dataset, *source, *clones, "-o", folder, "--boxes", arguments.boxes]
        subprocess.run([sys.executable, "-m", "evalplane", *command], check=False)


def upstream_disagreements(peer, rows, trials):
    """Runs upstream's parsers and rules on our logs. Returns how many it read, and those that it judges otherwise."""
    sys.path.insert(0, str(peer))
    for name in ("swebench", "swebench.harness"):  # Their __init__ files import Docker's client and more.
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(peer / name.replace(".", "/"))]
    from swebench.harness.grading import get_eval_report

    logged, differing = [trial for trial in trials if trial.get("tests")], []
    for trial in logged:
        row = rows[trial["task_id"]]
        spec = types.SimpleNamespace(**row | {name: json.loads(row[name]) for name in ("FAIL_TO_PASS", "PASS_TO_PASS")})
        with tempfile.NamedTemporaryFile("w") as log:
            log.write(trial["logs"]["test_output"])
            log.flush()
            (theirs,) = get_eval_report(spec, row | {"model_patch": ""}, log.name, True).values()
        failing = {name for group in theirs.get("tests_status", {}).values() for name in group["failure"]}
        ours = {test["name"] for test in trial["tests"] if test["status"] in ("failed", "not_run")}
        if theirs["resolved"] != (trial["status"] == "passed") or ("tests_status" in theirs and failing != ours):
            differing.append(trial)
    return len(logged), differing


def report(arguments, rows):
    found = results(arguments.work)
    gold, nop, predicted = (found[solver] for solver in SOLVERS)
    with gzip.open(arguments.data / PREDICTIONS / "result.json.gz") as file:
        published = set(json.load(file)["resolved"])
    valid = {name for name, trial in gold.items() if trial["status"] == "passed"}
    fails_unchanged = {name for name in valid if nop.get(name, {}).get("status") == "test_failure"}
    judged = {name: trial["status"] == "passed" for name, trial in predicted.items() if name in valid}
    agreeing = {name for name, passed in judged.items() if passed == (name in published)}

    def line(title, own):
        versions = [
            len({(rows[name]["repo"], rows[name]["version"]) for name in names}) for names in (own & valid, own)
        ]
        pairs = [(valid, gold), (fails_unchanged, valid & {*nop}), (agreeing, judged)]
        return [
            title,
            "{} of {}".format(*versions),
            *(f"{len(own & part)} of {len(own & {*run})}" for part, run in pairs),
        ]

    repos = sorted({row["repo"] for row in rows.values()})
    lines = [line(repo, {name for name, row in rows.items() if row["repo"] == repo}) for repo in repos]
    lines.append(line("all", {*rows}))
    problems = [[name, "gold", trial["reason"]] for name, trial in gold.items() if name not in valid]
    problems += [[name, "the empty patch", nop[name]["status"]] for name in (valid & {*nop}) - fails_unchanged]
    problems += [[name, "prediction", predicted[name]["reason"] or "resolved"] for name in {*judged} - agreeing]
    head = ["repository", "versions with a gold pass", "gold resolves", "the empty patch fails"]
    sections = [METHOD, harness.table([*head, "predictions as published"], lines)]
    if arguments.peer:
        count, differing = upstream_disagreements(
            arguments.peer, rows, [t for by in found.values() for t in by.values()]
        )
        sections.append(
            f"Upstream's own parsers and rules (5.0.2) read {count} of these logs, and gave the same verdict and "
            f"the same failing tests for {count - len(differing)}."
        )
        problems += [[trial["task_id"], "upstream's parser", trial["reason"]] for trial in differing]
    explained = [
        [name, kind, CAUSES.get(name) or f"Not explained: {text[:200]}"] for name, kind, text in sorted(problems)
    ]
    sections += ["## Differences", harness.table(["instance", "what differs", "cause (model-labelled)"], explained)]
    pairs = {f"{row['repo']} {row['version']}" for row in rows.values()}
    missing = sorted(pairs - {f"{rows[name]['repo']} {rows[name]['version']}" for name in valid})
    sections.append(f"No gold patch has resolved yet for: {', '.join(missing) or 'no version'}.")
    harness.write_evidence(
        "swe-bench", "SWE-bench", "python -m benchmarks.swe_bench_parity", *sections, NOT_GRADED, runtime=None
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", action="append")
    parser.add_argument("--repo", action="append", default=[])
    parser.add_argument("--boxes", default="4")
    parser.add_argument("--skip", action="append", default=[], metavar="INSTANCE")
    parser.add_argument("--redo", action="store_true")
    parser.add_argument("--gold-only", action="store_true")
    parser.add_argument("--report", action="store_true")
    parser.add_argument("--peer", type=Path)
    arguments = parser.parse_args()
    files = [arguments.data / f"SWE-bench_{name}.jsonl.gz" for name in ("Lite", "Verified")]
    rows = {row["instance_id"]: row for file in files for row in read_jsonl(file)}
    published = read_jsonl(arguments.data / PREDICTIONS / "all_preds.jsonl.gz")
    patches = {row["instance_id"]: row["model_patch"] for row in published}
    if arguments.report:
        report(arguments, rows)
        return
    chosen = choose(rows, patches)
    if arguments.only:
        chosen = [row for row in chosen if {row["repo"], f"{row['repo']} {row['version']}"} & {*arguments.only}]
        chosen += [rows[name] for name in arguments.only if name in rows and rows[name] not in chosen]
    grade(arguments, [row for row in chosen if row["instance_id"] not in arguments.skip], patches)


if __name__ == "__main__":
    main()
