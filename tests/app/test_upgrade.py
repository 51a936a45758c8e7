"""Runs that version 0.1 stored open, verify, replay and resume, though every grader has changed since."""

import json
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from evalplane import ServerError
from evalplane.adapters.evalplus import taskset as evalplus
from evalplane.app.local_backend import LocalBackend
from evalplane.control_plane.store import successors
from evalplane.domain.runs import successor_id
from evalplane.grading.registry import load_taskset
from evalplane.reports.run_folder import RunFolder
from testkit.agents import SOLVES, bash, first_prompt, turn_number
from testkit.contests import ADD
from testkit.runs import Parts
from testkit.servers import ServerProcess
from testkit.storage_support import new_database, new_prefix, point_at
from testkit.support import DOUBLE, finish, start, wait_for
from tests.released_data import FINISHED, IDS, RUNS, UNFINISHED, copy_folder, released_json, restore, root_digest

PRICES = ["--input-price", 1, "--output-price", 2]
# The second reply defines the function twice. The release graded the first definition, and Python runs the second.
HALF_MODEL_NOW = {"passed": 3, "test_failure": 1}


@pytest.fixture
def fresh(cli, storage, monkeypatch):
    """An empty store, which commands now use. Every test has the same run ids."""
    url, bucket = new_database(storage.address.database_url), new_prefix(storage.address.bucket)
    point_at(monkeypatch, url, bucket)
    return url, bucket


@pytest.fixture
def released(fresh):
    restore(*fresh)
    return fresh[0]


@pytest.fixture
def model(endpoint):
    """Right on every task."""

    def answer(seen):
        if "answer.txt" in first_prompt(seen):
            return {"content": "done"} if turn_number(seen) else bash(SOLVES)
        if "[Say 1]" in seen.text:
            return {"content": "1"}
        return {"content": f"```python\n{ADD if 'Add two' in seen.text else DOUBLE}```"}

    endpoint.answer = answer
    return endpoint


def asked(model):
    """The words by which the tasks are marked."""
    words = ("right", "redefined", "long", "sum", "third", "missing")
    return sorted(word for seen in model.seen for word in words if f"[{word}]" in first_prompt(seen))


def listed(cli):
    return {run["run_id"] for run in cli("runs", "--json").json}


def graders_now(run):
    manifest = released_json(run, "run.json")["manifest"]
    return manifest["grader_digest"], load_taskset(manifest["taskset"], manifest.get("options")).grader_digest


@pytest.mark.parametrize("name", FINISHED + UNFINISHED)
def test_a_folder_and_a_bundle_verify_with_their_own_figures(command, name):
    stored = released_json(name, "report.json")
    for path in (RUNS / name, RUNS / f"{name}.zip"):
        done = command("verify", path, "--json")
        assert (done.code, done.json["findings"]) == (0, [])
        for figure in ("manifest_digest", "metrics", "counts", "model", "flags", "qualifiers"):
            assert done.json["report"][figure] == stored[figure]


def test_a_claim_to_be_released_does_not_excuse_a_forgery(command):
    def findings(name, edit):
        parts = Parts.from_zip(RUNS / f"{name}.zip")
        edit(parts)
        return command("verify", parts.forge(command)).out

    def rewards(parts):
        parts.edit("manifest.json", lambda manifest: manifest.update(rewards=["base"]))

    def groups(parts):
        parts.edit("bundle.json", lambda head: head["description"]["groups"]["difficulty"].update(hard=["c0"]))

    assert "rewards should be base, plus" in findings("model", rewards)
    assert "groups, qualifiers or notes are not those of these tasks" in findings("contest", groups)
    parts = Parts.from_zip(RUNS / "model.zip")
    parts.edit("report.json", lambda report: report["flags"].clear())
    parts.sign_files()
    assert "flags.cut_off is None, but the rows give 1" in command("verify", parts.save("forged.zip")).out


def test_the_store_opens_whole_and_exports_what_was_published(cli, released):
    assert listed(cli) == {IDS[name] for name in [*FINISHED, *UNFINISHED, "queued"]}
    for name in FINISHED + UNFINISHED:
        assert cli("export", IDS[name], "-o", f"{name}.zip").code == 0
        now, then = Parts.from_zip(f"{name}.zip"), Parts.from_zip(RUNS / f"{name}.zip")
        assert {file for file in then if now[file] != then[file]} == set(), name
        assert root_digest(f"{name}.zip") == root_digest(RUNS / f"{name}.zip")


@pytest.mark.parametrize("name", ["samples", "contest"])
def test_a_finished_run_only_opens_and_names_its_grader(cli, here, released, name):
    before = listed(cli)
    copy_folder(name)
    done, (then, now) = cli("resume", "out", "--retry-errors", "--json"), graders_now(name)
    assert (done.code, done.json["metrics"]) == (0, released_json(name, "report.json")["metrics"])
    assert f"are from grader {then[:12]}, and this version has {now[:12]}" in done.err
    assert then[:12] in cli("verify", RUNS / f"{name}.zip").err
    assert (listed(cli), cli("verify", "out").code) == (before, 0)


def test_a_replay_compares_the_rewards_that_the_run_has(cli, released):
    for source in (RUNS / "contest.zip", RUNS / "model", IDS["half-authored"]):
        done = cli("replay", source, "--json")
        assert (done.code, done.json["changes"], done.json["replayed"] > 0) == (0, [], True)
    differences = cli("replay", IDS["contest"], "--json").json["environment"]
    (grader,) = [change for change in differences if change["key"] == "grader_digest"]
    assert (grader["baseline"], grader["candidate"]) == graders_now("contest")


def test_resume_keeps_the_paid_answers_and_grades_them_all_again(cli, here, released, model):
    old, new = IDS["half-model"], successor_id(IDS["half-model"])
    copy_folder("half-model")
    done = cli("resume", "out", "--base-url", model.url, "--json")
    assert (done.code, done.json["run_id"], done.json["counts"]) == (0, new, HALF_MODEL_NOW)
    assert f"run {old} goes on as run {new}, since the grader has changed" in done.err
    assert "It keeps 2 answers" in done.err

    # The reply that our own cap cut off is asked for again, with room. The sampling stays as the kept answers had it.
    assert asked(model) == ["long", "missing"]
    assert [seen.body["top_p"] for seen in model.seen] == [0.95] * 2
    spent, before = done.json["model"], released_json("half-model", "report.json")["model"]
    assert spent["calls"] == before["calls"] + 2
    tokens = sum(
        use[kind] * sign for use, sign in ((spent, 1), (before, -1)) for kind in ("input_tokens", "output_tokens")
    )
    assert tokens == model.tokens

    manifest, (then, now) = here.read("out/run.json")["manifest"], graders_now("half-model")
    (predecessor,) = manifest["predecessors"]
    assert (predecessor["run_id"], predecessor["grader_digest"], manifest["grader_digest"]) == (old, then, now)
    assert (predecessor["models"]["solver"]["max_tokens"], manifest["solver"]["model"]["max_tokens"]) == (768, None)
    assert cli("export", "out", "-o", "new.zip").code == cli("verify", "new.zip").code == 0
    assert cli("replay", "new.zip", "--json").json.items() >= {"ok": True, "environment": []}.items()

    # The earlier run is whole, in the store and in the folder.
    assert cli("export", old, "-o", "old.zip").code == cli("verify", f"out/run-{old}").code == 0
    assert Parts.from_zip("old.zip")["verdicts.jsonl"] == Parts.from_zip(RUNS / "half-model.zip")["verdicts.jsonl"]
    assert f"goes on as run {new}" in cli("cancel", old).err

    runs = listed(cli)
    for name in ("out", old, new):
        assert cli("resume", name, "--json").json["run_id"] == new
    assert (listed(cli), len(model.seen)) == (runs, 2)
    assert cli("delete", old).code == cli("gc", "--keep", 0).code == 0
    assert cli("export", new, "-o", "alone.zip").code == 0
    assert root_digest("alone.zip") == root_digest("new.zip")


def test_the_budget_goes_on(cli, released, model):
    spent = released_json("half-model", "report.json")["model"]["cost"]
    done = cli("resume", IDS["half-model"], "--base-url", model.url, "--max-cost", spent, "--json")
    assert (done.code, "budget is spent" in done.err, model.seen) == (1, True, [])
    assert (done.json["pending"], done.json["model"]["cost"]) == (2, spent)


@pytest.mark.parametrize("source", [pytest.param("half-capped", marks=pytest.mark.long), "half-capped.zip"])
def test_a_cap_that_the_user_gave_stays_with_its_cut_off_reply(cli, fresh, model, source):
    path = RUNS / source if source.endswith(".zip") else copy_folder(source)
    report = cli("resume", path, "--base-url", model.url, "--json").json
    assert report["counts"] == {"passed": 2, "test_failure": 1, "compile_error": 1}
    assert ([seen.body["max_tokens"] for seen in model.seen], report["flags"]) == ([500], {"cut_off": 1})


def test_a_bundle_from_elsewhere_brings_its_calls(cli, fresh, model):
    report = cli("resume", RUNS / "half-contest.zip", "--base-url", model.url, "--json").json
    assert (report["counts"], asked(model)) == ({"passed": 3, "test_failure": 1}, ["long", "missing"])
    # 1 / 3 has more digits than the expected output, which only the leaderboard's rules hold against it.
    assert {reward: scores["pass@1"]["value"] for reward, scores in report["metrics"].items()} == {
        "own_rules": 1,
        "solved": 0.75,
    }
    before = released_json("half-contest", "report.json")["model"]
    assert (report["model"]["calls"], report["model"]["faults"]) == (before["calls"] + 2, before["faults"])
    assert listed(cli) == {IDS["half-contest"], report["run_id"]}


JOBS = {
    "half-model": (["starter", "--dataset", RUNS / "inputs/functions.jsonl"], HALF_MODEL_NOW, 2),
    "half-contest": (
        ["livecodebench", "--dataset", RUNS / "inputs/contest.jsonl"],
        {"passed": 3, "test_failure": 1},
        2,
    ),
    "half-authored": ([RUNS / "inputs/numbers_taskset.py"], {"scored": 2}, 1),
    "half-harbor": (["harbor", "--dataset", RUNS / "inputs/harbor"], {"passed": 2}, 4),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_batch_job_repeats_its_command_with_a_store_that_lacks_the_run(cli, fresh, model, name):
    taskset, counts, calls = JOBS[name]
    copy_folder(name)
    job = ["run", *taskset, *model.flags, "--no-cache", "-o", "out", "--continue", "--json"]
    for _ in range(2):
        done = cli(*job)
        assert done.code == 0, done.err
        assert (done.json["counts"], len(model.seen)) == (counts, calls)
    assert (listed(cli), cli("verify", "out").code) == ({IDS[name], successor_id(IDS[name])}, 0)
    assert "it differs in" in cli(*job, "-n", 1).err


def test_samples_are_continued_though_the_extractor_has_changed(cli, here, fresh):
    copy_folder("samples")
    (here.path / "out/traces.jsonl").write_text(json.dumps(here.traces()[1]) + "\n")
    (here.path / "out/report.json").unlink()
    job = ["run", "starter", "--dataset", RUNS / "inputs/functions.jsonl", "--sanitize", "--no-cache", "--continue"]
    others = here.jsonl("others.jsonl", [{"task_id": f"Own/{number}", "solution": DOUBLE} for number in range(4)])
    assert "it differs in the samples" in cli(*job, "-o", "out", "--samples", others).err
    for _ in range(2):
        done = cli(*job, "-o", "out", "--samples", RUNS / "inputs/samples.jsonl", "--json")
        assert done.json["counts"] == {"passed": 2, "test_failure": 2}
    assert cli("verify", "out").code == 0


def test_verdicts_from_a_live_box_are_earned_again_and_never_taken_over(cli, here, released, model):
    done = cli("resume", IDS["half-harbor"], "--base-url", model.url, "-o", "out", "--json")
    assert (done.code, done.json["counts"]) == (0, {"passed": 2})
    assert "The model is asked again for 1 trial, graded in an agent's box that is gone" in done.err
    assert Counter("[missing]" in first_prompt(seen) for seen in model.seen) == {True: 2, False: 2}


def test_a_run_that_was_refused_gets_all_of_todays_defaults(cli, released, model):
    assert cli("resume", IDS["refused"], "--base-url", model.url, "--json").json["counts"] == {"passed": 4}
    assert [seen.body.keys() & {"top_p", "max_tokens"} for seen in model.seen] == [set()] * 4


@pytest.mark.long
def test_a_second_change_of_the_grader_makes_a_second_successor(cli, here, released, model, monkeypatch):
    model.script = lambda seen: (402, {"error": {"message": "no quota"}})
    copy_folder("half-model")
    assert cli("resume", "out", "--base-url", model.url).code == 1
    model.script = lambda seen: None
    monkeypatch.setattr(evalplus, "GRADER_VERSION", evalplus.GRADER_VERSION + 1)
    report = cli("resume", IDS["half-model"], "--json").json
    ids = [before["run_id"] for before in here.read("out/run.json")["manifest"]["predecessors"]]
    assert [*ids, report["run_id"]] == [IDS["half-model"], successor_id(ids[0]), successor_id(ids[1])]
    assert report["counts"] == HALF_MODEL_NOW


class Crash(BaseException):
    pass


def crash(*_, **__):
    raise Crash


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (successors, "retire"),
        pytest.param(RunFolder, "copy_to", marks=pytest.mark.long),
        pytest.param(RunFolder, "remove", marks=pytest.mark.long),
        (RunFolder, "write_config"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_crash_at_any_step_of_the_change_loses_and_mixes_nothing(cli, here, released, model, owner, step):
    """`retire` is the last statement of the transaction that makes the successor."""
    copy_folder("half-model")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(owner, step, crash)
        cli("resume", "out", "--base-url", model.url)
    report = cli("resume", "out", "--base-url", model.url, "--json").json
    assert (report["counts"], asked(model)) == (HALF_MODEL_NOW, ["long", "missing"])
    assert report["model"]["calls"] == released_json("half-model", "report.json")["model"]["calls"] + 2
    assert cli("verify", f"out/run-{IDS['half-model']}", "--json").json["report"]["pending"] == 1


def test_a_killed_successors_folder_holds_the_kept_answers_without_its_store(cli, here, released, model, storage):
    copy_folder("half-model")
    running = start("resume", "out", "--base-url", model.url)
    new = successor_id(IDS["half-model"])
    wait_for(lambda: (saved := RunFolder(here.path / "out").saved()).run_id == new and has_inputs(here, saved))
    running.send_signal(signal.SIGKILL)
    finish(running)
    with pytest.MonkeyPatch.context() as patch:
        point_at(patch, new_database(storage.address.database_url), new_prefix(storage.address.bucket))
        with pytest.MonkeyPatch.context() as crashing, pytest.raises(Crash):
            crashing.setattr(LocalBackend, "adopt", crash)
            cli("resume", "out", "--base-url", model.url)
        report = cli("resume", "out", "--base-url", model.url, "--json").json
    assert (report["run_id"], report["counts"], set(asked(model))) == (new, HALF_MODEL_NOW, {"long", "missing"})


def has_inputs(here, saved):
    return RunFolder(here.path / "out").has_same_inputs(saved.manifest)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_kills_at_random_moments_change_no_verdict(cli, released, model, uncovered, seed):
    before, rng = listed(cli), random.Random(seed)
    copy_folder("half-model")
    for _ in range(4):
        running = start("resume", "out", "--base-url", model.url)
        time.sleep(rng.uniform(0, 2))
        running.kill()
        finish(running)
    assert cli("resume", "out", "--base-url", model.url, "--json").json["counts"] == HALF_MODEL_NOW
    assert (listed(cli) - before, set(asked(model))) == ({successor_id(IDS["half-model"])}, {"long", "missing"})
    assert cli("verify", "out").code == cli("verify", f"out/run-{IDS['half-model']}").code == 0


@pytest.mark.long
def test_two_resumes_at_once_make_one_successor(cli, released, model, uncovered):
    before = listed(cli)
    commands = [start("resume", IDS["half-model"], "--base-url", model.url, "--json") for _ in range(2)]
    assert [finish(running).json["counts"] for running in commands] == [HALF_MODEL_NOW] * 2
    assert (listed(cli) - before, asked(model)) == ({successor_id(IDS["half-model"])}, ["long", "missing"])


def test_a_regrade_of_a_released_regrade_finds_the_model(cli, here, released):
    report = cli("regrade", IDS["regrade"], "-o", "out", "--json").json
    solver = here.read("out/run.json")["manifest"]["solver"]
    assert (solver["model"], solver["origin"]["run_id"]) == (
        released_json("model", "run.json")["manifest"]["solver"]["model"],
        IDS["model"],
    )
    assert report["counts"] == {"passed": 1, "test_failure": 1, "compile_error": 1}


def test_an_upgraded_server_continues_its_queue(cli, here, released, model):
    with psycopg.connect(released) as connection:
        connection.execute("UPDATE runs SET owner = 'ada' WHERE id = ANY (%s)", ([IDS["half-harbor"], IDS["refused"]],))
        connection.execute("UPDATE runs SET obstacle = 'HTTP 400' WHERE id = %s", (IDS["refused"],))
        connection.execute("UPDATE reward_requests SET expires_at = now() + interval '1 day'")
    config = f'[rewards]\nboxes = 1\n[[endpoints]]\nname = "own"\nurl = "{model.url}"\n'
    with ServerProcess(here.path / "server", "--no-workers", config=config) as server:
        ada, new = server.client("ada"), successor_id(IDS["queued"])
        wait_for(lambda: ada.status(new).state == "queued")
        old = ada.status(IDS["queued"])
        assert (old.state, old.successor, ada.status(new).owner) == ("stopped", new, "ada")
        assert ada.resume(IDS["queued"]).id == new
        with pytest.raises(ServerError, match="belongs to ada"):
            server.client("bob").resume(IDS["queued"])
        ada.share(IDS["queued"], ["bob"])
        assert ada.status(new).shared_with == ("bob",)
        ada.share(new, [])
        assert ada.status(IDS["queued"]).shared_with == ()

        # Nobody has agreed to pay for agents' trials again, and a stopped run was not in the queue.
        assert "pays for them again" in ada.status(IDS["half-harbor"]).error
        assert ada.status(IDS["refused"]).error == "HTTP 400"
        words = ["--server", server.url, "--detach", "--endpoint", "own", "--temperature", 1]
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EVALPLANE_TOKEN", server.token("submit", "ada"))
            mended = cli("resume", IDS["refused"], *words).out.strip()
            assert cli("resume", IDS["refused"], *words).out.strip() == mended == successor_id(IDS["refused"])
            assert "has kept replies with temperature" in cli("resume", IDS["half-harbor"], *words).err

        record = server.request("GET", f"/v1/rewards/{IDS['rewards']}", server.admin_token)
        assert [item["reward"] for item in record.json()["rewards"]] == [1, 0]
        replayed = server.request("POST", f"/v1/rewards/{IDS['rewards']}/replay", server.admin_token).json()
        assert (replayed["differences"], replayed["changed_keys"]) == ([], 2)

    # A command's workers do what the server's would.
    assert cli("resume", new, "--json").json["counts"] == {"passed": 2, "test_failure": 2}
    assert cli("resume", mended, "--json").json["counts"] == {"passed": 4}
    assert {seen.body["temperature"] for seen in model.seen} == {1}


def test_those_who_wait_across_a_servers_upgrade_follow_the_successor(cli, here, released):
    old, new = IDS["queued"], successor_id(IDS["queued"])
    with psycopg.connect(released, autocommit=True) as connection:
        connection.execute("UPDATE runs SET obstacle = 'held back' WHERE id = %s", (old,))
        with ServerProcess(here.path / "server", "--no-workers") as server, ThreadPoolExecutor() as pool:
            connection.execute("UPDATE runs SET obstacle = NULL WHERE id = %s", (old,))
            ada = server.client("ada")
            assert ada.status(old).state == "queued"
            waiting = pool.submit(ada.wait, old, 120)
            watching = start("watch", old, "-o", "out", "--server", server.url, EVALPLANE_TOKEN=server.admin_token)
            wait_for((here.path / "out/traces.jsonl").exists)
            server.stop()
            server.start()
            assert ada.status(old).successor == new  # Even while it is being prepared.
            wait_for(lambda: ada.status(new).state == "queued")
            cli("resume", new, "-o", "by-hand")
            assert (waiting.result().id, waiting.result().state) == (new, "finished")
            watched = finish(watching)
    assert (watched.code, f"goes on as run {new}" in watched.err) == (0, True), watched.err
    assert (here.read("out/run.json")["run_id"], here.verdicts()) == (new, here.verdicts("by-hand"))
