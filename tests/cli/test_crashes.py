"""Real commands, really killed."""

import random
import signal
import time

import pytest

from evalplane.app.backends import open_database
from evalplane.app.settings import Settings
from testkit.support import Workspace, descendants, finish, is_alive, server_process, start, wait_for

VICTIMS = ["command", "postgresql", "command", "box", "command", "postgresql", "everything", "minio"]

pytestmark = pytest.mark.usefixtures("uncovered")


@pytest.fixture(scope="module")
def state(tmp_path_factory, tier):
    """A state folder that no other process holds open, so that each command starts and stops the servers."""
    home = tmp_path_factory.mktemp("crashes")
    yield home
    finish(start("runs", home=home))


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, state):
    place = Workspace(tmp_path_factory.mktemp("undisturbed"))
    job = [*place.slow_job(samples=8, seconds=0.08), "--no-cache", "-c", "2"]
    assert finish(start(*job, "-o", place.path / "out", home=state)).code == 0
    return job, place.verdicts()


def kill(victim, command, home):
    servers = [server_process(home, name) for name in ("postgresql", "minio") if victim in (name, "everything")]
    boxes = descendants(command, "runner.fork_server")[-2:] if victim == "box" else []
    for process in filter(None, [command if victim in ("command", "everything") else None, *servers, *boxes]):
        if process is command or is_alive(process):
            process.kill()


def stored_verdicts(home, run_id):
    query = """
        SELECT task_id, sample, status, reason, rewards FROM results
        JOIN trials ON trials.run_id = results.run_id AND trials.position = trial
        JOIN tasks ON tasks.run_id = results.run_id AND tasks.position = task
        WHERE results.run_id = %s ORDER BY task_id, sample
    """
    with open_database(Settings(home=home, s3_bucket="unused")) as database:  # So that MinIO is not started.
        return database.run(lambda connection: list(map(tuple, connection.execute(query, [run_id]))))


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.long] if seed % 7 else []) for seed in range(20)]
)
def test_a_kill_at_any_moment_loses_and_doubles_nothing(here, state, undisturbed, seed):
    job, verdicts = undisturbed
    command = start(*job, "-o", "out", home=state)
    # Every third moment falls while the servers start and the run is submitted.
    wait_for((here.path / ("out/traces.jsonl" if seed % 3 else "out/run.json")).exists)
    time.sleep(random.Random(seed).uniform(0, 1.6 if seed % 3 else 0.8))
    boxes = descendants(command, "runner.fork_server")
    assert command.poll() is None
    kill(VICTIMS[seed % len(VICTIMS)], command, state)
    finish(command)

    done = finish(start("resume", "out", home=state))
    assert done.code == 0, done
    assert not any(map(is_alive, boxes))
    assert not server_process(state, "postgresql")
    assert here.verdicts() == verdicts
    assert stored_verdicts(state, here.read("out/report.json")["run_id"]) == verdicts


@pytest.mark.parametrize("victim", ["postgresql", "minio", "box"])
def test_a_run_outlives_its_servers_and_boxes(here, state, undisturbed, victim):
    job, verdicts = undisturbed
    command = start(*job, "-o", "out", home=state)
    wait_for(here.has_trials)
    kill(victim, command, state)
    assert finish(command).code == 0
    assert here.verdicts() == verdicts


def test_a_requeued_job_repeats_its_command_and_mends_a_torn_line(here, state, undisturbed):
    job, verdicts = undisturbed
    command = start(*job, "-o", "out", "--continue", home=state)
    wait_for(here.has_trials)
    command.kill()
    finish(command)
    with (here.path / "out/traces.jsonl").open("a") as traces:
        traces.write('{"task_id": "Own/')
    assert finish(start(*job, "-o", "out", "--continue", home=state)).code == 0
    assert here.verdicts() == verdicts


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_keeps_finished_trials_and_leaves_no_process(here, state, undisturbed, number, code):
    job, verdicts = undisturbed
    command = start(*job, "-o", "out", home=state)
    wait_for(here.has_trials)
    started = descendants(command)
    command.send_signal(number)
    done = finish(command)
    assert done.code == code
    assert f"evalplane resume {here.path / 'out'}" in done.err
    assert not any(map(is_alive, started))
    report = here.read("out/report.json")
    assert 0 < len(here.traces()) == len(verdicts) - report["pending"] < len(verdicts)
    assert finish(start("resume", report["run_id"], home=state)).code == 0
    assert here.verdicts() == verdicts


def test_a_signal_while_the_servers_start_leaves_none(here, state, undisturbed):
    command = start(*undisturbed[0], home=state)
    server = wait_for(lambda: server_process(state, "minio"))
    command.send_signal(signal.SIGINT)
    assert finish(command).code == 130
    assert not is_alive(server)
    assert not server_process(state, "postgresql")


@pytest.mark.long
def test_two_runs_at_once_on_a_new_state_folder_both_finish(here, undisturbed):
    job, verdicts = undisturbed
    commands = [start(*job, "-o", name, home=here.path / "home") for name in ("a", "b")]
    assert [finish(command).code for command in commands] == [0, 0]
    assert here.verdicts("a") == here.verdicts("b") == verdicts
    assert not server_process(here.path / "home", "minio")


def test_a_frozen_worker_is_replaced_and_its_late_commits_are_refused(here, state, undisturbed):
    job, verdicts = undisturbed
    frozen = start(*job, "-o", "out", home=state, EVALPLANE_LEASE_SECONDS="1")
    wait_for(here.has_trials)
    frozen.send_signal(signal.SIGSTOP)
    try:
        assert finish(start("resume", "out", "-o", "second", home=state)).code == 0
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert finish(frozen).code == 0
    assert here.verdicts() == here.verdicts("second") == verdicts
