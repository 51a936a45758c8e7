"""Suites from end to end: running, resuming, their one budget, their bundles and their gates."""

import hashlib
import json
import secrets
import zipfile
from collections import Counter
from xml.etree import ElementTree

import pytest

import evalplane
from evalplane.adapters.evalplus.taskset import Starter
from evalplane.domain.errors import StopRun
from testkit.suites import right_on, run_ids, scores, write_suite
from testkit.support import finish, start, wait_for


@pytest.fixture
def models(endpoint, other_endpoint):
    other_endpoint.answer = right_on("a-0", "b-")
    return {"strong": endpoint, "weak": other_endpoint}


def calls(models):
    return sum(len(endpoint.seen) for endpoint in models.values())


def test_a_suite_runs_once_and_only_what_changes_runs_again(cli, here, models):
    suite = write_suite(here, models, {"a": 4, "b": 2}, "labels.step = 1000")
    first = cli("suite", "run", suite, "-o", "out", "--json")
    assert first.code == 0, first.err
    assert scores(first.json) == {"strong": [1, 1, 1], "weak": [0.25, 1, 0.625]}
    assert calls(models) == 12 and here.read("out/suite.json") == first.json
    (folder,) = (here.path / "out/runs").glob("weak--a--*")
    assert here.read(folder / "report.json")["labels"] == {"step": "1000"}
    assert "| a | 100.0% \\[51.0%, 100.0%\\] | 25.0% \\[4.6%, 69.9%\\] |" in (here.path / "out/table.md").read_text()

    again = cli("suite", "run", suite, "--json")
    assert (again.json, calls(models)) == (first.json, 12) and "4 of 4 runs done already" in again.err
    assert "not asking weak again for a, b, done since" in again.err and "not asking" not in first.err
    for name in ("out", first.json["suite"]["id"][:6]):
        assert cli("suite", "report", name, "--json").json == first.json

    override = '\n[[overrides]]\nmodels = "weak"\ntasksets = "b"\ngeneration.max_tokens = 99\n'
    (here.path / suite).write_text((here.path / suite).read_text() + override)
    changed = cli("suite", "run", suite, "-o", "out", "--json").json
    assert [place for place, run_id in run_ids(changed).items() if run_ids(first.json)[place] != run_id] == [
        ("weak", "b")
    ]
    assert [seen.body["max_tokens"] for seen in models["weak"].seen[6:]] == [99, 99] and calls(models) == 14
    assert changed["notes"] == ["* weak differs from the others on b: max_tokens=99"]

    one_cell = ["suite", "run", suite, "-m", "strong", "--taskset", "b"]
    assert cli(*one_cell).code == 0 and calls(models) == 14
    assert cli(*one_cell, "--label", "step=2000").code == 0 and calls(models) == 16
    assert cli(*one_cell, "--fresh").code == 0 and calls(models) == 18
    assert cli("delete", run_ids(changed)["weak", "b"]).code == 0
    assert "weak has no average, since it has no score on b" in cli("suite", "report", changed["suite"]["id"]).out
    assert cli("suite", "delete", changed["suite"]["id"]).code == 0
    assert changed["suite"]["id"] not in cli("suite", "list").out


def test_a_suite_survives_kill_9_and_pays_for_no_stored_answer_twice(cli, here, models):
    suite = write_suite(here, models, dict.fromkeys("abcde", 2), "[defaults]\nrepeats = 4\nconcurrency = 2")
    for endpoint in models.values():
        endpoint.script = lambda seen, endpoint=endpoint: "silence" if len(endpoint.seen) > 20 else None
    process = start("suite", "run", suite, "-o", "out")
    wait_for(lambda: calls(models) == 44 and any(here.path.glob("out/runs/*/traces.jsonl")))
    process.kill()
    finish(process)
    assert [row[-1] for row in scores(cli("suite", "report", "out", "--json").json).values()] == [None, None]
    for endpoint in models.values():
        endpoint.script = lambda seen: None
    done = cli("suite", "run", suite, "-o", "out", "--json")
    assert done.code == 0, done.err
    assert scores(done.json) == {"strong": [1] * 6, "weak": [0.5, 1, 0, 0, 0, 0.3]}
    for endpoint in models.values():
        answered = Counter(seen.trial for seen in endpoint.seen if seen.outcome == "ok")
        assert (len(answered), set(answered.values())) == (40, {1})
    assert [len(path.read_text().splitlines()) for path in here.path.glob("out/runs/*/traces.jsonl")] == [8] * 10


@pytest.mark.parametrize("flag, low, high", [("--max-total-tokens", 2000, 20000), ("--max-cost", 0.004, 0.04)])
def test_all_runs_draw_on_one_budget(cli, here, models, flag, low, high):
    """Any one run would fit into the low budget."""
    settings = "[defaults]\nrepeats = 4\ngeneration.max_tokens = 30\nbudget = {input_price = 2, output_price = 2}"
    command = ["suite", "run", write_suite(here, models, {"a": 2, "b": 2}, settings)]
    stopped = cli(*command, flag, low)
    assert stopped.code == 1 and f"the suite's budget is spent: one more call could pass {flag}" in stopped.err
    spent = calls(models)
    assert 0 < spent < 32 and sum(endpoint.tokens for endpoint in models.values()) <= 2000
    assert cli(*command).code == 1 and calls(models) == spent  # The budget stays without its flag.
    done = cli(*command, flag, high)
    assert (done.code, calls(models)) == (0, 32)
    assert f"spent: {sum(endpoint.tokens for endpoint in models.values()):,}" in done.err


def test_the_time_budget_is_the_whole_suites(cli, here, endpoint):
    endpoint.script = lambda seen: "silence"
    stopped = cli("suite", "run", write_suite(here, {"m": endpoint}, {"a": 1, "b": 1}, 'budget.time = "1s"'))
    assert stopped.code == 1 and "m on a, m on b: the suite's budget is spent: it has reached --max-time" in stopped.err


def test_a_model_that_is_refused_stops_no_other(cli, here, models):
    models["weak"].script = lambda seen: (401, {"error": {"message": "bad key"}})
    suite = write_suite(here, models, {"a": 2, "b": 1})
    with pytest.raises(StopRun, match="weak on a"):
        evalplane.evaluate_suite(suite, labels={"step": 7})
    assert scores(cli("suite", "report", "suite", "--json").json) == {"strong": [1, 1, 1], "weak": [None] * 3}
    models["weak"].script = lambda seen: None
    result = evalplane.evaluate_suite(suite, labels={"step": 7})
    assert (result.score("weak", "a").value, result.score("weak").value) == (0.5, 0.75)
    assert result.table.suite.labels == {"step": "7"} and len(models["strong"].seen) == 3


def test_a_new_grader_grades_the_stored_answers_again(cli, here, models, monkeypatch):
    suite = write_suite(here, {"weak": models["weak"]}, {"a": 2})
    before = cli("suite", "run", suite, "--json").json
    monkeypatch.setattr(Starter, "grader_digest", secrets.token_hex(32))
    after = cli("suite", "run", suite, "--json")
    assert "the grader has changed" in after.err and run_ids(after.json) != run_ids(before)
    assert (scores(after.json), calls(models)) == (scores(before), 2)
    assert cli("suite", "run", suite, "--json").json == after.json


def test_a_row_can_be_samples_or_another_runs_answers(cli, here, models):
    suite = write_suite(here, {"weak": models["weak"]}, {"a": 2})
    first = run_ids(cli("suite", "run", suite, "--json").json)["weak", "a"]
    samples = here.jsonl("samples.jsonl", [{"task_id": f"a/{n}", "solution": ""} for n in (0, 1)])
    rows = {"weak": {"answers_from": first}, "file": {"samples": samples}}
    column = {"taskset": "starter", "dataset": "a.jsonl"}
    table = evalplane.evaluate_suite({"models": rows, "tasksets": {"a": column}}).table.model_dump()
    assert (scores(table), calls(models)) == ({"weak": [0.5, 0.5], "file": [0, 0]}, 2)
    assert run_ids(table)["weak", "a"] != first


def repacked(source, target, change):
    """Changes a bundle's files, and makes its digests fit again."""
    with zipfile.ZipFile(source) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if name != "SHA256SUMS"}
    change(files)
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
        archive.writestr(
            "SHA256SUMS", "".join(f"{hashlib.sha256(data).hexdigest()}  {n}\n" for n, data in files.items())
        )
    return target


def test_a_bundle_verifies_and_imports(cli, here, models):
    suite = write_suite(here, models, {"a": 2})
    table = cli("suite", "run", suite, "-o", "out", "--json").json
    digest = cli("suite", "export", "out", "-o", "suite.zip").out.strip()
    verified = cli("verify", "suite.zip", "--digest", digest, "--json")
    assert verified.code == 0 and verified.json["table"] == table
    assert cli("suite", "report", "suite.zip", "--json").json == table
    assert "holds a suite" in cli("show", "suite.zip").err

    def raise_the_average(files):
        stated = json.loads(files["suite.json"])
        stated["rows"][1]["average"]["value"] = 0.9
        files["suite.json"] = json.dumps(stated).encode()

    def swap_the_runs(files):
        first, second = (name for name in files if name.endswith(".zip"))
        files[first], files[second] = files[second], files[first]

    for change, finding in (
        (raise_the_average, "suite.json: rows.1.average.value is 0.9, and its runs give 0.5"),
        (swap_the_runs, "holds run"),
        (lambda files: files.popitem(), "is missing"),
        (lambda files: files.update({"notes.txt": b""}), "notes.txt: is no part of the suite"),
        (lambda files: files.update({list(files)[-1]: b"junk"}), "no zip file"),
    ):
        refused = cli("verify", repacked("suite.zip", "changed.zip", change))
        assert refused.code == 1 and finding in refused.out
    assert "and not the" in cli("verify", "suite.zip", "--digest", "0" * 64).out

    for restore in (("suite", "import", "suite.zip"), ("suite", "run", suite, "-o", "out")):
        for run_id in run_ids(table).values():
            cli("delete", run_id)
        assert table["suite"]["id"] not in cli("suite", "list").out
        assert cli(*restore).code == 0
        again = cli("suite", "run", suite, "--json").json
        assert (run_ids(again), again["rows"], calls(models)) == (run_ids(table), table["rows"], 4)


def test_a_gate_finds_its_baseline_by_label_and_writes_junit(cli, here, endpoint):
    suite, label = write_suite(here, {"<policy & co>": endpoint}, {"a": 8, "b": 2}), f"line={secrets.token_hex(4)}"
    baseline = ["--baseline", label, "--baseline", "step=1"]
    assert cli("suite", "run", suite, "--label", label, "--label", "step=1", "-o", "first").code == 0
    endpoint.answer = right_on("b-0")
    gated = cli(
        "suite", "run", suite, "--label", label, "--label", "step=2", "-o", "second", *baseline, "--junit", "j.xml"
    )
    assert gated.code == 1 and "is below 0 in 1 of 2 runs" in gated.out  # One task of two is no significant loss.
    root = ElementTree.parse("j.xml").getroot()
    assert (root.get("tests"), root.get("failures"), root.get("errors")) == ("2", "1", "0")
    cases = {case.get("name"): case for case in root.iter("testcase")}
    assert cases["a"].get("classname") == "<policy & co>" and cases["b"].find("failure") is None
    assert cases["a"].find("failure").get("message").startswith("-100.0 points")

    strict = evalplane.gate("second", {"line": label[5:], "step": 1}, fail_below=-1)
    assert [check.outcome for check in strict.checks] == ["failed", "failed"] and not strict.passed
    assert cli("gate", "second", *baseline, "--fail-below", -100).code == 0
    assert cli("gate", "first", "--baseline", "second", "--fail-below", 50).code == 0
    assert cli("gate", strict.checks[1].run_id, *baseline, "--fail-below", -49).code == 1
    lacking = cli("gate", "second", "--baseline", "step=none", "--junit", "j.xml")
    assert lacking.code == 2 and ElementTree.parse("j.xml").getroot().get("errors") == "2"
    on_one_branch = [evalplane.gate(name, {"line": label[5:]}).checks[0] for name in ("first", "second")]
    assert [check.baseline_run_id for check in on_one_branch] == [None, on_one_branch[0].run_id]
    assert "is a suite's folder" in cli("resume", "first").err
    assert "name the suite's file again" in cli("suite", "run", "first").err
    assert all("suite run" in cli("run", word).err for word in (suite, f"@{suite}"))


def test_a_suite_can_hold_its_own_baseline(cli, here, models):
    suite = write_suite(here, models, {"a": 2}, '[[overrides]]\nmodels = "strong"\nlabels.role = "baseline"')
    gated = cli("suite", "run", suite, "--baseline", "role=baseline", "--fail-below", -10, "--format", "csv")
    assert gated.code == 1 and "failed  weak  a  -50.0 points" in gated.err and "in 1 of 1 run" in gated.err
    assert len(gated.out.splitlines()) == 5


def test_a_table_names_what_has_to_be_quoted_with_its_scores(cli, here):
    crux = here.jsonl(
        "crux.jsonl", [{"id": "sample_0", "code": "def f(x):\n    return x", "input": "2", "output": "2"}]
    )
    column = {"taskset": "cruxeval", "dataset": crux, "options": {"mode": "input"}, "repeats": 2}
    suite = {"models": {"gold": {"solver": "reference"}}, "tasksets": {"crux": column}}
    table = evalplane.evaluate_suite(suite, sandbox="unsafe").table
    assert table.columns[0].about == "cruxeval (custom dataset), 1 task, 2 trials, cot=false, mode=input"
    assert table.notes == ["programs had no sandbox, and could change their own verdicts, in gold on crux"]


def test_a_column_that_cannot_be_scored_is_refused_before_any_call(cli, here, endpoint):
    suite = write_suite(here, {"m": endpoint}, {"a": 1, "b": 1})
    text = (here.path / suite).read_text()
    for line, message in (
        ('metric = "pass@5"', "m on b: pass@5 needs more than 1 trial"),
        ('reward = "pluss"', "m on b: there is no reward 'pluss'. It has: base, plus."),
        ('tasks = "b/7"', "m on b: --task: unknown task id"),
        ("boxes = 1", "boxes goes in [defaults]"),
    ):
        (here.path / suite).write_text(text + line)
        refused = cli("suite", "run", suite)
        assert refused.code == 2 and message in refused.err
    (here.path / suite).write_text(text)
    (here.path / "table.md").write_text("mine")
    assert "table.md is not evalplane's" in cli("suite", "run", suite, "-o", ".").err
    assert "'relaese.zip'" in cli("suite", "run", suite, "--baseline", "relaese.zip").err
    assert "dry run: 2 runs, 2 trials" in cli("suite", "run", suite, "--dry-run").err and not endpoint.seen


def test_a_gate_can_stop_each_run_as_soon_as_it_is_decided(cli, here, endpoint):
    label = f"step={secrets.token_hex(4)}"
    command = ["suite", "run", write_suite(here, {"m": endpoint}, {"a": 4}), "-r", 30, "-c", 2]
    assert cli(*command, "--label", label).code == 0
    endpoint.answer, gate = right_on(), ["--baseline", label, "--fail-below", -5]
    gated = cli(*command, *gate, "--stop-early", "-o", "out")
    assert gated.code == 1 and "m stopped early on a" in gated.out and "is below -5 in 1 of 1 run" in gated.out
    assert len(endpoint.seen) < 240
    assert cli("gate", "out", *gate).code == 1
    assert "stopped early" in cli("gate", "out", "--baseline", label).out  # Another gate needs the whole run.
