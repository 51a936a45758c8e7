"""`replay`, and runs that come from another machine."""

import json
import shutil
import signal

import pytest

from evalplane.app.backends import open_backend
from evalplane.app.config import vetted_endpoint
from evalplane.app.settings import Settings
from evalplane.control_plane.store import runs
from evalplane.domain.errors import BadInput
from evalplane.domain.models import Endpoint
from evalplane.reports.run_folder import RunFolder
from testkit.runs import Parts
from testkit.support import DOUBLE, ROOT, finish, start, task_row, wait_for
from tests.reports.test_bundles import RELEASED, a_pass

WRONG = "def f(x):\n    return x\n"


@pytest.fixture
def parts(cli, here):
    """A run whose second sample is wrong."""
    assert cli(*here.job([DOUBLE, WRONG]), "-o", "out").code == cli("export", "out", "-o", "run.zip").code == 0
    return Parts.from_zip("run.zip")


def causes(done):
    return [(change["sample"], change["cause"], change["stored"]["status"]) for change in done.json["changes"]]


def edit_config(here, change, folder="out"):
    config = here.read(f"{folder}/run.json")
    change(config)
    (here.path / folder / "run.json").write_text(json.dumps(config))


def leave_behind(cli, here, trials, folder="out"):
    """Leaves the folder as another machine would get it, had the run stopped after so many trials."""
    assert cli("delete", folder).code == 0
    lines = (here.path / folder / "traces.jsonl").read_text().splitlines(keepends=True)
    (here.path / folder / "traces.jsonl").write_text("".join(lines[:trials]) + lines[-1][:40])
    for name in (f"{folder}/report.json", "tasks.jsonl", "s.jsonl"):
        (here.path / name).unlink(missing_ok=True)
    return lines[:trials]


def test_under_a_fresh_state_folder_a_bundle_replays_and_an_interrupted_run_resumes(cli, here, monkeypatch, uncovered):
    job = here.slow_job(tasks=3, samples=12, seconds=0.04)
    running = start(*job, "-c", 1, "-o", "out")
    wait_for(here.has_trials)
    running.send_signal(signal.SIGINT)
    assert finish(running).code == 130
    before = here.traces()
    assert 0 < len(before) < 36
    assert json.loads(cli("export", "out", "-o", "part.zip", "--json").out)["pending"] == 36 - len(before)
    for name in ("tasks.jsonl", "s.jsonl"):
        (here.path / name).unlink()
    monkeypatch.setenv("EVALPLANE_HOME", str(here.path / "fresh"))
    assert cli("verify", "out").code == cli("verify", "part.zip").code == 0
    assert cli("replay", RELEASED, "--json").json["replayed"] == 18
    done = cli("resume", "out", "-c", 4, "--json")
    assert (done.code, done.json["counts"]) == (0, {"passed": 24, "test_failure": 12})
    assert all(trace in here.traces() for trace in before)


def test_a_forger_who_recomputed_everything_is_caught(cli, here, parts, storage):
    honest = cli("replay", "out", "--json").json
    assert (honest["ok"], honest["replayed"], honest["environment"]) == (True, 2, [])
    parts.edit_row("verdicts.jsonl", 1, lambda row: (a_pass(row), row["verdict"].update(recorded=True)))
    assert cli("verify", parts.forge(cli)).code == 0
    done = cli("replay", "forged.zip", "--json")
    assert (done.code, causes(done), done.json["changes"][0]["tries"]) == (1, [(1, "mismatch", "passed")], 10)
    assert (done.json["stored_score"]["value"], done.json["replayed_score"]["value"]) == (1, 0.5)
    assert "asked for" in cli("replay", "forged.zip", "--digest", cli("export", "out").out.strip()).err

    parts.edit("manifest.json", lambda manifest: manifest.update(tier="unsafe"))
    said = cli("replay", parts.forge(cli), "--tries", 1).out
    assert ("1 environment: " in said, 'tier  "unsafe" -> "namespace"' in said) == (True, True)
    assert [run for run in runs.matching(storage.database, "") if "replay_of" in run.spec.labels] == []


def test_flaky_programs_are_told_from_the_rest(cli, here):
    """Twins share a verdict in a run, and never in a replay."""
    coin = "import os\nluck = os.urandom(1)[0] % 2\ndef f(x):\n    return 2 * x + luck\n"
    report = cli(*here.job([coin] * 20, [task_row(plus=())]), "--json").json
    assert report["first_infra_error"] is None
    run_id = report["run_id"]
    done = cli("replay", run_id, "--tries", 20, "--json")
    assert (done.code, {cause for _, cause, _ in causes(done)}) == (1, {"flaky"})
    assert len(done.json["changes"]) < 20


def test_a_replay_makes_the_references_results_anew(cli, here):
    """The store's hold a moment that has passed, and so does the answer."""
    task = task_row(body="    import time\n    return time.time_ns()\n", base=[[1]], plus=())
    assert cli(*here.job([WRONG], [task]), "-o", "out").code == 0
    then = here.traces()[0]["suites"]["base"]["expected"]
    run_id = cli(*here.job([f"def f(x):\n    return {then}\n"], [task]), "--json").json["run_id"]
    done = cli("replay", run_id, "--tries", 1, "--json")
    assert (done.code, causes(done)) == (1, [(0, "mismatch", "passed")])
    assert cli("regrade", run_id, "--no-cache", "--json").json["counts"] == {"passed": 1}


def test_a_bundle_does_not_lift_limits_or_have_its_source_run(cli, here, parts):
    roomy = Parts(parts)
    roomy.edit("manifest.json", lambda manifest: manifest["limits"].update(processes=4096))
    roomy.forge(cli)
    for command in ("replay", "regrade"):
        assert "give --process-limit" in cli(command, "forged.zip").err
    assert cli("replay", "forged.zip", "--process-limit", 64).code == 0

    roomy.edit("manifest.json", lambda manifest: manifest.update(agents={"has_boxes": True, "roles": {}, "images": {}}))
    assert "names agents" in cli("resume", roomy.forge(cli)).err

    parts.edit("manifest.json", lambda manifest: manifest.update(taskset="py:own"))
    parts.edit("bundle.json", lambda head: head.update(run_id="0123456789ab"))
    assert cli("verify", parts.forge(cli)).code == cli("show", "forged.zip").code == 0
    for command in ("replay", "regrade", "resume"):
        assert "never run" in cli(command, "forged.zip").err
    parts.edit("manifest.json", lambda manifest: manifest.update(agents={"has_boxes": True, "roles": {}, "images": {}}))
    for number in range(2):
        parts.edit_row(
            "verdicts.jsonl",
            number,
            lambda row: row["verdict"].update(status="scored", recorded=True, rewards={"plus": -2.5}),
        )
    done = cli("replay", parts.forge(cli), "--json").json
    assert (done["ok"], done["recorded"], done["metric"], done["stored_score"]["value"]) == (False, 2, "mean", -2.5)
    done = cli("replay", "forged.zip")
    assert (done.code, "its score is not confirmed" in done.out, "as replayed" in done.out) == (1, True, False)


def test_tasks_that_pass_for_a_release_are_caught(cli, here):
    rows = [
        json.loads(line) for line in (ROOT / "evalplane/adapters/evalplus/starter/tasks.jsonl").read_text().splitlines()
    ]
    easy = rows[0] | {"base_input": rows[0]["base_input"][:1], "plus_input": []}
    assert (
        cli("run", "starter", "--dataset", here.jsonl("easy.jsonl", [easy]), "--solver", "reference", "-o", "out").code
        == 0
    )
    assert cli("export", "out", "-o", "run.zip").code == 0
    parts, release = Parts.from_zip("run.zip"), json.loads((RELEASED / "manifest.json").read_text())["dataset"]
    parts.edit("manifest.json", lambda manifest: manifest.update(dataset=release))
    assert (
        "not checked: its tasks are not compared with the published starter v1" in cli("verify", parts.forge(cli)).out
    )
    done = cli("replay", "forged.zip")
    assert (done.code, "Starter/0 of forged.zip is not the one in the published v1" in done.err) == (1, True)
    parts.edit("manifest.json", lambda manifest: manifest["dataset"].update(version="custom"))
    done = cli("verify", parts.forge(cli))
    assert (done.code, "is that of a release" in done.out) == (1, True)


def test_tasks_whose_ids_are_swapped_are_caught(cli, here):
    assert cli("run", "starter", "-n", 2, "--solver", "reference", "-o", "out").code == 0
    assert cli("export", "out", "-o", "run.zip").code == 0
    parts = Parts.from_zip("run.zip")
    for name in ("tasks.jsonl", "trials.jsonl", "answers.jsonl", "verdicts.jsonl", "attempts.jsonl"):
        for number in range(len(parts[name].splitlines())):
            parts.edit_row(name, number, lambda row: row.update(task_id=f"Starter/{1 - int(row['task_id'][-1])}"))
    done = cli("verify", parts.forge(cli))
    assert (done.code, "Starter/1 holds another task" in done.out) == (1, True), done.out


def test_a_part_of_a_release_does_not_pass_for_more_of_it(cli, here):
    assert cli("run", "starter", "-n", 1, "--solver", "reference", "-o", "out").code == 0
    assert cli("export", "out", "-o", "run.zip").code == cli("replay", "run.zip").code == 0
    parts = Parts.from_zip("run.zip")
    parts.edit("manifest.json", lambda manifest: manifest["dataset"].update(tasks=2))
    done = cli("replay", parts.forge(cli))
    assert (done.code, "gives its dataset 2 tasks" in done.err, "v1 has 6" in done.err) == (1, True, True)


def test_a_folder_or_a_bundle_alone_is_enough(cli, here, parts):
    report = here.read("out/report.json")
    assert cli("delete", "out").code == 0
    for name in ("tasks.jsonl", "s.jsonl"):
        (here.path / name).unlink()
    edit_config(
        here, lambda config: config.update(python="/nowhere/python", ray_address="192.0.2.1:1", sandbox="unsafe")
    )
    assert cli("show", "out", "--json").json.items() >= report.items()
    assert cli("show", "run.zip", "-o", "copy").code == cli("verify", "copy").code == 0
    for name in ("out", "run.zip"):
        regraded = cli("regrade", name, "--time-limit", 2, "-o", f"{name}-again", "--json").json
        assert (regraded["metrics"], here.read(f"{name}-again/run.json")["manifest"]["tier"]) == (
            report["metrics"],
            "namespace",
        )
    assert "limits.time" in cli("compare", "out", "out-again").out
    assert "acts on a run in a store" in cli("delete", "run.zip").err
    assert cli("export", "out", "-o", "from-folder.zip").code == cli("verify", "from-folder.zip").code == 0
    assert cli("resume", "run.zip", "--json").json["metrics"] == report["metrics"]
    assert "another machine" in cli("show", report["run_id"], "Own/0").out


def test_changes_to_a_folder_are_named(cli, here, parts):
    assert cli("delete", "out").code == 0
    right, wrong = (json.dumps(trace) + "\n" for trace in here.traces())

    def said(*lines):
        (here.path / "out/traces.jsonl").write_text("".join(lines))
        return cli("verify", "out").out

    assert "verifies" in said("\ufeff", right.replace("\n", "\r\n"), "\n", wrong.strip())
    assert "Own/0, sample 1: the trial is missing" in said(right)
    assert "line 3: the trial appears a second time" in said(right, wrong, wrong)
    assert "sample 1: the answer is not the one" in said(right, wrong.replace("return x", "return 2 * x"))
    assert "line 1: not valid JSON" in said("{\n", wrong)
    assert "does not verify" in cli("resume", "out").err
    assert "for a bundle" in cli("verify", "out", "--digest", "0" * 64).err


def test_verdicts_that_are_taken_in_reach_no_other_trial(cli, here):
    job = here.job([WRONG] * 3)
    assert cli(*job, "-o", "out").code == cli("delete", "out").code == 0
    forged = here.traces()[0] | {"status": "passed", "rewards": {"base": 1.0, "plus": 1.0}}
    (here.path / "out/traces.jsonl").write_text(json.dumps(forged) + "\n")
    (here.path / "out/report.json").unlink()
    (here.path / "out/.run.json.partial").symlink_to(here.path / "s.jsonl")
    assert cli("resume", "out", "--json").json["counts"] == {"passed": 1, "test_failure": 2}
    assert cli(*job, "--json").json["counts"] == {"test_failure": 3}


def test_a_folder_that_went_on_elsewhere_is_taken_in_and_not_written_over(cli, here):
    job = here.job([DOUBLE, WRONG])
    assert cli(*job, "-o", "out").code == cli("delete", "out").code == 0
    saved = RunFolder(here.path / "out").saved()
    with open_backend(Settings()) as backend:
        backend.submit(saved.run_id, backend.plan(saved.spec))
    assert "has trials that this store lacks" in cli("show", saved.run_id, "-o", "out").err
    assert cli("show", "out", "--json").json["pending"] == 0
    assert "took 2 finished trials" in cli("resume", "out").err
    edit_config(here, lambda config: config["manifest"].update(cache=False))
    assert "but another manifest" in cli("resume", "out").err


def test_a_folder_without_its_inputs_takes_them_from_the_files_that_it_names(cli, here):
    assert cli(*here.job([DOUBLE, WRONG]), "-o", "out").code == cli("delete", "out").code == 0
    (here.path / "out/run-inputs.jsonl").unlink()
    assert cli("replay", "out", "--json").json["replayed"] == 2
    (here.path / "out/traces.jsonl").write_text(json.dumps(here.traces()[0]) + "\n")
    (here.path / "out/report.json").unlink()
    assert "says what it planned" in cli("show", "out").err
    assert "took 1 finished trial" in cli("resume", "out").err


def test_an_agents_run_is_verified_anywhere_and_replayed_only_where_it_is_stored(cli, here, endpoint, monkeypatch):
    monkeypatch.setenv("EVALPLANE_PRICES", '{"scripted": [1, 2], "other": [30, 40]}')
    endpoint.answer = lambda seen: {"content": "BET"}
    job = ["run", ROOT / "examples/kuhn_poker.py", "-n", 3, *endpoint.flags, "--role", f"opponent=other@{endpoint.url}"]
    report = cli(*job, "-o", "out", "--json").json
    assert cli("export", "out", "-o", "run.zip").code == 0
    checked = cli("verify", "run.zip", "--json").json
    assert (checked["ok"], list(report["metrics"]["reward"])) == (True, ["mean"])
    assert checked["report"]["model"] == report["model"]
    parts, prices = Parts.from_zip("run.zip"), {"solver": (1, 2), "opponent": (30, 40)}
    spent = [(prices[row.get("role", "solver")], row) for row in parts.rows("calls.jsonl")]
    cost = sum(price[0] * row["input_tokens"] + price[1] * row["output_tokens"] for price, row in spent) / 1e6
    assert (report["model"]["cost"], {price for price, _ in spent}) == (pytest.approx(cost), {*prices.values()})
    assert f"cost {cost:.4g}" in cli("report", "run.zip", "-f", "html").out
    parts["calls.jsonl"] = parts["calls.jsonl"].replace(b'"role":"opponent",', b"", 1)
    parts.sign_files()
    assert "report.json: model.cost is" in cli("verify", parts.save("cheaper.zip")).out
    calls = len(endpoint.seen)
    assert cli("replay", report["run_id"], "--json").json.items() >= {"ok": True, "replayed": 3}.items()
    assert "never run" in cli("replay", "run.zip").err
    assert cli("delete", "out").code == 0
    assert (cli(*job, "-o", "out", "--continue", "--json").json["metrics"], len(endpoint.seen)) == (
        report["metrics"],
        calls,
    )


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda config: config["manifest"].update(tier="unsafe"), "give --sandbox unsafe"),
        (lambda config: config["manifest"]["limits"].update(memory=1 << 40), "at most 16 GiB"),
        (lambda config: config["manifest"]["runtime"]["packages"].update(torch="2"), "boxes here lack: torch"),
        (lambda config: config.update(owner="ada"), "--here"),
        (lambda config: config.update(run_id="../../shared"), "12 hexadecimal digits"),
        (lambda config: config.update(samples="/dev/zero"), "no file or folder"),
        (lambda config: config.update(taskset="harbor"), "its manifest another"),
    ],
)
def test_a_folder_does_not_choose_how_it_is_run(cli, here, change, why):
    assert cli(*here.job([DOUBLE]), "--dry-run", "-o", "out").code == 0
    edit_config(here, lambda config: (config.update(run_id="0123456789ab"), change(config)))
    done = cli("resume", "out")
    assert (done.code, why in done.err) == (2, True), done.err


def test_no_key_goes_to_an_address_that_a_folder_names(cli, here, endpoint, other_endpoint, monkeypatch):
    job = ["run", "starter", "--dataset", here.jsonl("own.jsonl", [task_row()]), "-m", "scripted", "-r", 3]
    first = cli(*job, "--base-url", endpoint.url, "-o", "out", "--json").json
    kept = leave_behind(cli, here, 2)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-own-0123456789")
    monkeypatch.setenv("OTHER_SECRET", "sk-other-0123456789")
    edit_config(here, lambda config: config["endpoint"].update(base_url=other_endpoint.url, api_key_env="OTHER_SECRET"))
    for copy in ("continued", "named", "far"):
        shutil.copytree("out", copy)

    edit_config(here, lambda config: config["endpoint"].update(base_url="http://model.invalid/v1"), "far")
    assert "Say where the model is with --base-url" in cli("resume", "far").err
    with pytest.raises(BadInput, match="does not say where its model is"):
        vetted_endpoint(Endpoint(), {}, "a bundle")
    assert "--base-url" in cli("resume", "out", "--api-key-env", "OPENAI_API_KEY").err
    for words in (["resume", "out"], [*job, "-o", "continued", "--continue"]):
        done = cli(*words, "--json")
        assert (done.json["model"], "gets no key" in done.err) == (first["model"], True)
        assert cli("delete", first["run_id"]).code == 0
    assert [seen.headers.get("Authorization") for seen in other_endpoint.seen] == [None, None]
    assert all(json.loads(line) in here.traces() for line in kept)

    assert cli("resume", "named", "--base-url", endpoint.url).code == 0
    assert [seen.headers.get("Authorization") for seen in endpoint.seen[3:]] == ["Bearer sk-own-0123456789"]
