"""Small inputs after public fault reports on other harnesses, each with its right result."""

import json

import pytest

import evalplane
from testkit.support import DATA

REPORTS = DATA / "failing/reports.jsonl"
DATASETS = {"humaneval+": "evalplus/HumanEvalPlus.jsonl.gz", "mbpp+": "evalplus/MbppPlus.jsonl.gz"}


@pytest.fixture(scope="module")
def reports(data):
    if not REPORTS.exists():
        pytest.skip(f"needs {REPORTS} (see docs/how-to/development.md)")
    return [json.loads(line) for line in REPORTS.read_text().splitlines()]


def test_each_program_gets_the_right_reward(reports, tier):
    wrong = []
    for report in (report for report in reports if "how" not in report):
        settings = {name: report[name] for name in ("tests", "taskset", "task_id") if name in report}
        dataset = report.get("dataset") or DATASETS.get(report.get("taskset"))
        if dataset:
            settings["dataset"] = DATA / dataset
        (reward,) = evalplane.grade([report.get("reply") or {"code": report["solution"]}], **settings)
        if reward.reward != float(report["expect"].startswith("passed")):
            wrong.append((report["report"], report["variant"], reward.verdict.reason))
    assert wrong == []


def test_each_samples_file_is_read(reports, cli, here):
    files = [report for report in reports if "samples_file" in report]
    assert files
    for report in files:
        (here.path / "samples.json").write_text(report["samples_file"])
        dataset = DATA / DATASETS[report["taskset"]]
        done = cli("run", report["taskset"], "--dataset", dataset, "--samples", "samples.json", "--json")
        assert done.json["counts"] == {report["expect"]: 1}
