import fcntl
import json
import os
import pty
import shutil
import subprocess

import pytest

from evalplane import __version__
from testkit.support import DOUBLE, EVALPLANE, finish, packs, start, task_row, wait_for

WRONG = "def f(x):\n    return x\n"


def snapshot(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_version(command):
    assert command("--version").out == f"evalplane {__version__}\n"


@pytest.mark.parametrize(
    ("flags", "trials", "subset"),
    [
        ("-n 2 -r 2", [("Starter/0", 0), ("Starter/0", 1), ("Starter/1", 0), ("Starter/1", 1)], True),
        ("--task Starter/4 --task Starter/2 -r 1 -c 1", [("Starter/2", 0), ("Starter/4", 0)], True),
        ("--solver reference", [(f"Starter/{n}", 0) for n in range(6)], False),
        ("--solver nop -n 1 -r 3", [("Starter/0", n) for n in range(3)], True),
    ],
)
def test_choosing_trials(cli, here, flags, trials, subset):
    done = cli("run", "starter", *flags.split(), "-o", "out")
    assert [(trace["task_id"], trace["sample"]) for trace in here.traces()] == trials
    assert (done.code, here.read("out/report.json")["subset"], "subset" in done.out) == (0, subset, subset)


def test_samples_keep_the_files_order_and_may_cover_only_some_tasks(cli, here):
    rows = [
        {"task_id": "Own/2", "solution": WRONG},
        {"task_id": "Own/0", "completion": "    return x + x", "solution": None},
        {"task_id": "Own/2", "solution": DOUBLE, "completion": "ignored"},
    ]
    job = here.job([], [task_row(f"Own/{n}") for n in range(3)])
    here.jsonl("s.jsonl", rows)
    report = cli(*job, "-o", "out", "--json").json
    assert [verdict[:3] for verdict in here.verdicts()] == [
        ("Own/0", 0, "passed"),
        ("Own/2", 0, "test_failure"),
        ("Own/2", 1, "passed"),
    ]
    assert (report["subset"], report["tasks"], report["metrics"]["plus"]["pass@1"]["value"]) == (True, 2, 0.75)


def test_the_folder_form_is_read_in_numeric_order(cli, here):
    folder = here.path / "samples/Own_0"
    folder.mkdir(parents=True)
    for number in range(11):
        (folder / f"{number}.py").write_text(DOUBLE if number == 10 else WRONG, encoding="utf-8-sig", newline="\r\n")
    (folder / "._0.py").write_bytes(b"\xff")
    cli(*here.job([])[:4], "--samples", "samples", "-o", "out")
    assert [trace["status"] for trace in here.traces()] == ["test_failure"] * 10 + ["passed"]


def test_identical_programs_are_graded_once_in_a_run(cli, here):
    cli(*here.job([DOUBLE, WRONG, DOUBLE]), "-o", "out", "--no-cache")
    twin = here.traces()[2]
    assert (twin["status"], twin["cached"], twin["graded_as"]["sample"]) == ("passed", False, 0)
    assert [len(cli("show", "out", "Own/0", "--sample", n, "--json").json["attempts"]) for n in range(3)] == [1, 1, 0]


def test_the_cache_is_keyed_by_program_task_and_limits_and_says_so(cli, here):
    job = here.job([DOUBLE, WRONG])
    first = cli(*job, "--json").json
    assert (first["cached"], cli(*job, "-o", "out", "--json").json["cached"]) == (0, 2)
    assert [(trace["cached"], trace["graded_as"]["run_id"]) for trace in here.traces()] == [(True, first["run_id"])] * 2
    assert cli(*job, "--no-cache", "--json").json["cached"] == 0
    assert cli(*job, "--memory-limit", "1g", "--json").json["cached"] == 0
    assert cli(*here.job([DOUBLE, WRONG]), "--json").json["cached"] == 0
    cli("delete", first["run_id"])
    assert cli("show", "out", "--json").json["validity"] == "valid"


def test_a_saved_config_runs_from_anywhere_and_flags_override_it(cli, here):
    here.job([DOUBLE, WRONG])
    (here.path / "configs").mkdir()
    toml = 'taskset = "starter"\ndataset = "../tasks.jsonl"\nsamples = "../s.jsonl"\noutput = "../out"\nk = 2\n'
    (here.path / "configs/run.toml").write_text(toml + '[labels]\nstep = 100\n[limits]\nmemory = "1GiB"\n', "utf-8-sig")
    first = cli("run", "@", "configs/run.toml", "--label", "a=b=c", "--time-limit", "2", "--json").json
    assert (first["labels"], list(first["metrics"]["plus"])) == ({"step": "100", "a": "b=c"}, ["pass@2"])
    limits = here.read("out/run.json")["manifest"]["limits"]
    assert (limits["memory"], limits["time"]) == (1 << 30, 2)

    again = cli("run", "@out/run.json", "--json").json
    assert again["manifest_digest"] == first["manifest_digest"]
    assert again["run_id"] != first["run_id"]
    assert cli("run", "@", "out", "--solver", "nop", "-r", "2", "--json").json["counts"] == {"compile_error": 2}


def test_a_dry_run_writes_the_config_and_starts_nothing(cli, here, monkeypatch):
    job = here.job([DOUBLE])
    with monkeypatch.context() as patch:
        patch.setenv("EVALPLANE_HOME", str(here.path / "home"))
        assert cli(*job, "--dry-run", "-o", "out").code == 0
        assert cli(*job, "--dry-run").json == here.read("out/run.json")
    assert (os.listdir(here.path / "out"), (here.path / "home").exists()) == (["run.json"], False)
    assert "holds only a dry run" in cli("show", "out").err
    assert cli("run", "@", "out/run.json", "-o", "out", "--json").json["counts"] == {"passed": 1}


def test_a_folder_with_trials_is_refused_untouched_unless_continued_with_the_same_config(cli, here):
    job = [*here.job([DOUBLE]), "-o", "out"]
    run_id = cli(*job, "--continue", "--json").json["run_id"]
    before = snapshot(here.path / "out")
    for flags, cause in [
        ([], "Add --continue"),
        (["--dry-run"], "already holds trials"),
        (["--continue", "--time-limit", "2"], "differs in limits"),
        (["--continue", "--label", "a=b"], "differs in labels"),
    ]:
        done = cli(*job, *flags)
        assert (done.code, cause in done.err) == (2, True), done
    assert snapshot(here.path / "out") == before
    assert cli(*job, "--continue", "-c", "1", "--json").json["run_id"] == run_id
    here.jsonl("s.jsonl", [{"task_id": "Own/0", "solution": WRONG}])
    assert "differs in the samples" in cli(*job, "--continue").err


def test_a_folder_that_cannot_be_used(cli, here):
    job = here.job([DOUBLE])
    assert "it is a file" in cli(*job, "-o", "s.jsonl").err
    assert cli(*job, "-o", "x" * 300).code == 2
    (here.path / "eval_results.json").write_text("mine")
    assert "is not evalplane's" in cli(*job, "-o", ".").err
    (here.path / "out").mkdir()
    holder = os.open(here.path / "out", os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    assert "another evalplane command is writing" in cli(*job, "-o", "out").err
    os.close(holder)
    cli(*job, "-o", "out")
    assert "trials of another run" in cli("show", cli(*job, "--json").json["run_id"], "-o", "out").err


def test_every_file_can_be_written_again_from_the_store(cli, here):
    run_id = cli(*here.job([DOUBLE, WRONG, ""]), "-o", "out", "--json").json["run_id"]
    first = {name: content for name, (content, _) in snapshot(here.path / "out").items()}
    assert sorted(first) == [
        "eval_results.json",
        "report.json",
        "run-inputs.jsonl",
        "run.json",
        "samples.jsonl",
        "traces.jsonl",
    ]
    shutil.rmtree(here.path / "out")
    for verb in ("show", "resume"):
        assert cli(verb, run_id[:8], "-o", verb).code == 0
        assert {name: content for name, (content, _) in snapshot(here.path / verb).items()} == first


def test_show_gives_a_trials_code_and_first_failing_test(cli, here):
    cli(*here.job([DOUBLE, WRONG]), "-o", "out")
    assert "Own/0  sample 1  test_failure  base test 0: wrong value" in cli("show", "out").out
    text = cli("show", "out/run.json", "--task", "Own/0", "--sample", "1").out
    assert "      return x\n" in text
    assert "input     1\n  expected  2\n  actual    1\n" in text
    assert "has 2 trials" in cli("show", "out", "Own/0", "--sample", "2").err
    assert "has no task 'Own/7'" in cli("show", "out", "Own/7").err
    assert cli("show", "nothing%").code == 2


def test_runs_and_delete(cli, here, storage):
    label = "note='; DROP TABLE runs; \x1b[2J"
    run_id = cli(*here.job([DOUBLE]), "--label", label, "-o", "out", "--json").json["run_id"]
    (listed,) = cli("runs", "--label", label, "--json").json
    assert (listed["run_id"], listed["state"], listed["counts"]) == (run_id, "finished", {"passed": 1})
    assert r"DROP TABLE runs; \x1b[2J" in cli("runs").out
    assert "already finished" in cli("cancel", run_id).out
    assert packs(storage, run_id)
    assert cli("delete", "out").code == 0
    assert (packs(storage, run_id), cli("runs", "--label", label, "--json").json) == ([], [])
    assert "not in this store" in cli("cancel", "out").err
    assert here.traces()


def test_cancel_ends_a_run_that_another_command_works_on(cli, here):
    process = start(*here.slow_job(seconds=0.5), "-o", "out")
    wait_for(here.has_trials)
    assert "Cancel it first" in cli("delete", "out").err
    assert cli("cancel", "out", "--json").json["state"] == "cancelled"
    assert finish(process).code == 1
    statuses = [trace["status"] for trace in here.traces()]
    assert (len(statuses), "cancelled" in statuses, len(set(statuses)) > 1) == (96, True, True)
    assert here.read("out/report.json")["metrics"] == {}


@pytest.mark.parametrize("harm", ["changed", "removed"])
def test_a_damaged_artifact_makes_the_run_invalid(cli, here, storage, harm):
    job = here.job([DOUBLE])
    run_id = cli(*job, "--json").json["run_id"]
    for key in packs(storage, run_id):
        if harm == "removed":
            storage.objects.remove(key)
        else:
            storage.objects.write(key, storage.objects.read(key).replace(b"passed", b"scored"))
    report = cli("show", run_id, "--json").json
    assert (report["validity"], report["metrics"], run_id in report["damage"]) == ("invalid", {}, True)
    again = cli(*job, "--json").json
    assert (again["validity"], again["cached"]) == ("valid", 0)


def test_a_terminal_gets_a_bar_with_counts_and_time_left(cli, here):
    ours, theirs = pty.openpty()
    job = map(str, here.slow_job(tasks=2, seconds=0.05))
    with subprocess.Popen([*EVALPLANE, *job], stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"}):
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                screen += os.read(ours, 4096)
    os.close(ours)
    assert all(text in screen.decode() for text in ("━", "/32", " left", " passed", "valid; run"))


def test_doctor(cli, monkeypatch):
    done = cli("doctor", "--json")
    assert (done.code, done.json["ok"]) == (0, True)
    monkeypatch.setenv("EVALPLANE_BWRAP", "/bin/false")
    monkeypatch.setenv("EVALPLANE_SANDBOX", "namespace")
    done = cli("doctor")
    assert done.code == 1
    assert "failed  sandbox       the namespace sandbox cannot start" in done.out
    assert "ok      storage" in done.out


def test_a_run_is_refused_when_its_sandbox_cannot_start(cli, here, monkeypatch):
    before = cli("runs", "--json").json
    monkeypatch.setenv("EVALPLANE_BWRAP", "/bin/false")
    monkeypatch.setenv("EVALPLANE_SANDBOX", "namespace")
    done = cli(*here.job([DOUBLE]))
    assert (done.code, "sandbox cannot start" in done.err, done.out) == (1, True, "")
    assert cli("runs", "--json").json == before


def test_no_secret_reaches_a_run_folder(cli, here, home):
    cli(*here.job([DOUBLE]), "-o", "out")
    written = b"".join(content for content, _ in snapshot(here.path / "out").values()).decode()
    state = json.loads((home / "stack.json").read_text())
    assert all(state[name]["password"] not in written for name in ("postgresql", "minio"))
    assert str(here.path) not in json.dumps(here.read("out/run.json")["manifest"])
