"""`disk`, `delete` and `gc`, on a home of their own."""

import io
import os
import secrets
import sys
import time

import pytest

from evalplane.app import disk_use
from evalplane.app.backends import open_storage
from evalplane.app.disk_use import disk_bytes
from evalplane.app.settings import Settings
from evalplane.domain.trials import Answer
from testkit.shown_runs import ManualRun, verdict

MIB = 1 << 20


@pytest.fixture
def own_storage(programs, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EVALPLANE_HOME", str(tmp_path_factory.mktemp("home")))
    with open_storage(Settings()) as storage:
        yield storage


def run_ids(command, *words):
    return {run["run_id"] for run in command("runs", *words, "--json").json}


def test_gc_gives_back_the_space_of_deleted_runs(command, own_storage, monkeypatch, tmp_path):
    home, database = Settings().home, own_storage.database
    kept = ManualRun(own_storage, num_tasks=1).grade(verdict()).id
    new = disk_bytes(home)
    large = ManualRun(own_storage, repeats=5000)
    large.grade(verdict(), answer=Answer(text=secrets.token_hex(4 * MIB), code=""))
    switch = "SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()"
    for _ in range(2):
        database.run(lambda connection: connection.execute(switch))
    parts = {part["name"]: part for part in measured(command, monkeypatch, tmp_path)}
    largest = parts["runs' answers and verdicts"]["items"][0]
    assert (largest["name"], largest["detail"], largest["bytes"] // MIB) == (large.id, "nop on starter", 8)
    assert [(item["name"], item["bytes"] // MIB) for item in parts["datasets"]["items"]] == [("datasets/rows", 1)]
    assert command("delete", large.id).code == 0
    assert disk_bytes(home) > new + 40 * MIB
    assert "went from" in command("gc", "--keep", 0).err
    assert disk_bytes(home) < new + 2 * MIB
    assert command("report", kept, "-f", "json").json["validity"] == "valid"


def measured(command, monkeypatch, folder):
    """Measures a small cache in place of the real one, in which two names are one file."""
    (folder / "datasets").mkdir()
    (folder / "datasets/rows").write_bytes(secrets.token_bytes(MIB))
    (folder / "datasets/same-rows").hardlink_to(folder / "datasets/rows")
    measure = disk_use.measure_cache
    monkeypatch.setattr(disk_use, "measure_cache", lambda real: measure(real.model_copy(update={"cache": folder})))
    assert "write-ahead log" in command("disk").out
    return command("disk", "--json").json["parts"]


def test_several_runs_are_deleted_only_after_they_were_shown(command, storage, monkeypatch):
    batch = secrets.token_hex(4)
    old, new, running = (ManualRun(storage, num_tasks=1, labels={"batch": batch}) for _ in range(3))
    other = ManualRun(storage, num_tasks=1, labels={"batch": "other"})
    running.claim(1)
    backdate = "UPDATE runs SET created_at = now() - interval '40 days' WHERE id = ANY (%s)"
    storage.database.run(lambda connection: connection.execute(backdate, ([old.id, other.id],)))
    label = f"--label=batch={batch}"

    planned = command("delete", label, "--older-than", "30d", "--dry-run", "--json").json
    assert [run["run_id"] for run in planned["runs"]] == [old.id]
    refused = command("delete", label)
    assert (refused.code, old.id in refused.out, "would delete 2 runs. Add --yes" in refused.err) == (2, True, True)
    assert command("delete").code == command("delete", "--older-than", "soon").code == 2
    assert command("delete", old.id, "no-such-run", "--yes").code == 2

    def answer(text):
        monkeypatch.setattr(sys, "stdin", io.StringIO(text))
        sys.stdin.isatty = lambda: True
        return command("delete", label)

    assert "nothing was deleted" in answer("\n").out
    assert run_ids(command, label) == {old.id, new.id, running.id}
    done = answer("y\n")
    assert (done.code, f"run {running.id} is kept: it is running" in done.err) == (1, True)
    assert run_ids(command, label) == {running.id} and other.id in run_ids(command)


def test_environments_are_listed_and_the_unused_ones_pruned(tmp_path):
    settings = Settings(cache=tmp_path / "cache")
    for name, days in (("old", 10), ("new", 1)):
        folder = tmp_path / "cache" / "layers" / name
        folder.mkdir(parents=True)
        (folder / "layer.json").write_text(f'{{"name": "{name} 1.0"}}')
        (folder / "complete").write_text("4096")
        os.utime(folder / "layer.json", (time.time() - days * 86400,) * 2)
    for dry_run, left in ((True, ["new 1.0", "old 1.0"]), (False, ["new 1.0"])):
        removed = disk_use.remove_environments(settings, 7 * 86400, dry_run=dry_run)
        assert removed == [4096]
        (part,) = (part for part in disk_use.measure_cache(settings) if part.name == "environments")
        assert [item.name for item in part.items] == left
