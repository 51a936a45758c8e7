"""The commands of docs/how-to/backup.md, as they stand there."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from evalplane.app.backends import open_storage
from evalplane.app.settings import Settings
from testkit.storage_support import documented, new_database, new_prefix, new_role, point_at, program, with_login
from testkit.support import DOUBLE, finish, start, wait_for


def follow(title, *folders, **environment):
    path = os.pathsep.join(map(str, [Path(sys.executable).parent, *folders, os.environ["PATH"]]))
    environment = {**os.environ, "PATH": path, **environment}
    return subprocess.run(
        ["bash", "-euc", documented(title)], env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.long
def test_the_state_folder_is_restored_on_another_host(command, here, tier, monkeypatch):
    monkeypatch.setenv("EVALPLANE_HOME", str(here.path / "old"))
    with open_storage(Settings()):
        run_id = command(*here.job([DOUBLE, "f = abs"]), "-o", "out", "--json").json["run_id"]
        assert follow("Back up the state folder").returncode and not list(here.path.glob("*.tar"))
    done = follow("Back up the state folder")
    assert done.returncode == 0, done.stderr
    monkeypatch.setenv("EVALPLANE_HOME", str(here.path / "new"))
    done = follow("Restore the state folder")
    assert done.returncode == 0, done.stderr
    assert not (here.path / "new/host").exists()
    assert command("show", run_id, "-o", "restored").code == 0
    assert here.traces("restored") == here.traces()


@pytest.mark.long
def test_a_backup_from_the_middle_of_a_run_is_restored_elsewhere_and_resumed(cli, here, storage, programs, monkeypatch):
    url, bucket = storage.address.database_url, storage.address.bucket
    remote = {
        "TYPE": "s3",
        "PROVIDER": "Other",
        "ENDPOINT": bucket.endpoint,
        "ACCESS_KEY_ID": bucket.access_key,
        "SECRET_ACCESS_KEY": bucket.secret_key,
    }
    for name, value in remote.items():
        monkeypatch.setenv(f"RCLONE_CONFIG_S3_{name}", value)
    tools = programs.postgres_bin(), program("rclone").parent

    old = new_database(url)
    point_at(monkeypatch, old, new_prefix(bucket))
    running = start(
        *here.slow_job(tasks=2, samples=12, seconds=0.07), "-c", "2", "-o", "out", EVALPLANE_LEASE_SECONDS="1"
    )
    wait_for(here.has_trials)
    running.send_signal(signal.SIGSTOP)
    try:
        done = follow("Back up your own servers", *tools, OWNER_URL=old)
        assert done.returncode == 0, done.stderr
    finally:
        running.send_signal(signal.SIGCONT)
    assert finish(running).code == 0

    new, service = new_database(url), new_role(url)
    point_at(monkeypatch, with_login(service, name=urlsplit(new).path[1:]), new_prefix(bucket))
    done = follow("Restore your own servers", *tools, OWNER_URL=new, SERVICE_ROLE=urlsplit(service).username)
    assert done.returncode == 0, done.stderr
    (run,) = cli("runs", "--json").json
    assert 0 < sum(run["counts"].values()) < run["trials"]
    assert [cli(*words).code for words in (["gc"], ["resume", run["run_id"], "-o", "restored"])] == [0, 0]
    assert here.verdicts("restored") == here.verdicts()
