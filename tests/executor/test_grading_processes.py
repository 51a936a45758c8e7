"""A command with many boxes, whose further processes really run and really die."""

import contextlib
import signal
from urllib.parse import urlsplit

import psutil
import pytest

from evalplane.sandbox.host import usable_cores
from testkit.support import DOUBLE, descendants, finish, is_alive, start, task_row, wait_for

BOXES = 17

pytestmark = [
    pytest.mark.usefixtures("uncovered", "tier"),
    pytest.mark.skipif(usable_cores() < 2, reason="a command on one core starts no further process"),
]


def attempts(storage, run_id, process):
    """The outcomes of the process's attempts. An open one has None."""
    query = "SELECT outcome FROM attempts JOIN workers ON workers.id = worker_id WHERE run_id = %s AND facts LIKE %s"
    rows = storage.database.run(lambda db: db.execute(query, [run_id, f"% {process.pid} %"]).fetchall())
    return {row.outcome for row in rows}


@pytest.fixture
def long_run(here, storage):
    """Yields once the further process has committed a result, and holds more trials."""
    job = here.job([f"import time\ntime.sleep(0.25)\n{DOUBLE}# {number}" for number in range(4000)])
    command = start(*job, "-c", BOXES, "-o", "out")
    try:
        (process,) = wait_for(lambda: descendants(command, "grading_processes")[:1], pause=0.1)
        run_id = here.read("out/run.json")["run_id"]
        wait_for(lambda: attempts(storage, run_id, process) >= {"committed", None}, pause=0.1)
        yield command, process, run_id
    finally:
        command.kill()


def test_a_run_goes_on_when_a_process_dies(here, storage, long_run):
    command, process, run_id = long_run
    process.kill()
    wait_for(lambda: None not in attempts(storage, run_id, process), pause=0.1)
    assert "lost" in attempts(storage, run_id, process)
    size = (here.path / "out/traces.jsonl").stat().st_size
    wait_for(lambda: (here.path / "out/traces.jsonl").stat().st_size > size + 20_000, pause=0.1)
    command.terminate()
    assert finish(command).code == 143
    assert {trial["status"] for trial in here.traces()} == {"passed"}


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.long)])
def test_a_process_gives_its_trials_back_and_ends_with_the_command(storage, long_run, number):
    command, process, run_id = long_run
    started = descendants(command)
    command.send_signal(number)
    finish(command)
    wait_for(lambda: not any(map(is_alive, started)))
    assert attempts(storage, run_id, process) <= {"committed", "released"}


def test_a_process_holds_few_database_connections_on_a_large_machine(here, storage):
    (here.path / "sitecustomize.py").write_text("import os\nos.cpu_count = os.process_cpu_count = lambda: 64\n")
    job = here.job([], [task_row(f"Own/{n}", f"    return 2 * x  # {n}\n") for n in range(150)])[:4]
    command = start(*job, "--solver", "reference", "--no-cache", "-c", 20, PYTHONPATH=str(here.path))
    (process,) = wait_for(lambda: descendants(command, "grading_processes")[:1])
    port, counts = urlsplit(storage.address.database_url).port, []

    def has_ended():
        with contextlib.suppress(psutil.Error):
            counts.append(sum(bool(link.raddr) and link.raddr.port == port for link in process.net_connections("tcp")))
        return command.poll() is not None

    wait_for(has_ended, pause=0.05)
    assert finish(command).code == 0
    assert 0 < max(counts) <= 6


def test_the_verdicts_are_those_of_one_process(here, storage):
    job = [*here.slow_job(tasks=5, samples=8), "--no-cache"]
    for boxes in (2, BOXES):
        done = finish(start(*job, "-c", boxes, "-o", boxes))
        assert done.code == 0, done
        assert "Traceback" not in done.err
    assert here.verdicts(str(BOXES)) == here.verdicts("2")
