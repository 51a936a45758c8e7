"""gc beside writers, on real PostgreSQL and S3."""

import io
import itertools
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

import pytest

from evalplane.control_plane import bucket, collector
from evalplane.control_plane.artifacts import Ref, run_scope
from evalplane.control_plane.collector import Removed, collect
from evalplane.control_plane.files import fetch_file, store_files
from evalplane.control_plane.store import commits, garbage, leases, runs, shared_results
from evalplane.control_plane.store.commits import Solved
from evalplane.domain.base import sha256
from evalplane.domain.errors import StopRun
from evalplane.domain.failures import OutageTimer
from evalplane.domain.trials import StoredFile
from testkit.storage_support import execute, keys, new_database, new_prefix, opened, point_at, starter_plan, submit
from testkit.support import DOUBLE, task_row
from tests.control_plane.test_store import FACTS

POINTERS = "SELECT artifact FROM tasks UNION SELECT answer FROM trials UNION SELECT verdict FROM results"


@pytest.fixture(scope="module")
def private(storage):
    with opened(new_database(storage.address.database_url), new_prefix(storage.address.bucket)) as own:
        leases.register_worker(own.database, "worker", FACTS)
        yield own


@pytest.fixture
def store(private):
    """A database and a prefix with nothing in them."""
    sql(private, "DELETE FROM runs; DELETE FROM submissions; DELETE FROM holds; DELETE FROM removals")
    gc(private)
    return private


@pytest.fixture
def other(store):
    """The same, as another process has it."""
    with opened(store.address.database_url, store.address.bucket) as second:
        yield second


@pytest.fixture
def plan(tmp_path):
    """With a task pack, a pack of answers and a file."""
    plan = starter_plan(num_tasks=1)
    first = plan.tasks[0]
    return replace(plan, tasks=[first._replace(task=replace(first.task, files=(new_file(tmp_path),)))])


def new_file(folder):
    content = secrets.token_bytes(100)
    path = folder / sha256(content)
    path.write_bytes(content)
    return StoredFile(path.name, path)


def sql(storage, statement):
    return execute(storage.address.database_url, statement)


def gc(storage, keep=0, dry_run=False):
    return collect(storage, keep_seconds=keep, dry_run=dry_run)


def counts(removed):
    return [amount.count for amount in vars(removed).values()]


def pointed_to(storage):
    packs = {Ref.parse(ref).pack for (ref,) in sql(storage, POINTERS) if ref}
    return packs | {f"v1/files/{digest}" for (digest,) in sql(storage, "SELECT unnest(files) FROM tasks")}


def stored(storage):
    return keys(storage) - keys(storage, "v1/databases/")


def with_reference_result(storage, plan):
    key = secrets.token_hex(8)
    shared_results.read_or_reserve(storage.database, key, plan.tasks[0].task.digest, 0)
    shared_results.fill(storage.database, key, b"expected", 1.0)


def before_each_step(storage, monkeypatch, action):
    """A step is a transaction, or a call to the bucket."""
    retry, remove = OutageTimer.retry, storage.objects.remove_within
    monkeypatch.setattr(storage.patience, "retry", lambda *given: (action(), retry(storage.patience, *given))[1])
    monkeypatch.setattr(storage.objects, "remove_within", lambda *given: (action(), remove(*given))[1])


def test_the_command_removes_what_only_a_deleted_run_used(cli, here, store, monkeypatch):
    point_at(monkeypatch, store.address.database_url, store.address.bucket)
    kept, deleted = [cli(*here.job([DOUBLE], [task_row()]), "--json").json["run_id"] for _ in range(2)]
    shown = cli("show", kept, "Own/0").out
    assert cli("gc").out == cli("gc", "--keep", "999999999d").out == "nothing to remove\n"
    cli("delete", deleted)
    before = stored(store)
    planned = cli("gc", "--dry-run", "--json").json
    assert (stored(store), cli("gc", "--dry-run").out[:28]) == (before, "would remove 1 task object (")
    assert cli("gc", "--json").json == {**planned, "dry_run": False}
    assert planned["reference_results"]["count"] == len(sql(store, "SELECT key FROM shared_results")) > 0
    assert stored(store) == pointed_to(store) < before
    assert cli("show", kept, "Own/0").out == shown
    assert cli("gc", "--keep", "soon")[::2] == (2, "error: --keep: 'soon' should be a time such as 90s, 10m or 2h\n")


def test_pages_of_garbage_go_and_keys_that_are_not_ours_stay(store, plan, tmp_path, monkeypatch):
    for module, name in ((bucket, "PAGE"), (garbage, "PAGE"), (collector, "_REMOVALS_AT_ONCE")):
        monkeypatch.setattr(module, name, 2)
    run_id, digest = submit(store, plan), "a" * 64
    with_reference_result(store, plan)
    for number in range(5):
        for scope in ("tasks", run_scope(run_id), run_scope(f"{number:012}")):
            store.artifacts.put(scope, [b"%d" % number])
        store_files(store, [new_file(tmp_path)])
        with_reference_result(store, starter_plan(tasks=[starter_plan().tasks[number + 1].task.id]))
    foreign = {
        "notes",
        "v1/tasks/notes",
        f"v1/tasks/{digest}.bak",
        f"v1/runs/a/v1/tasks/{digest}",
        f"v2/tasks/{digest}",
    }
    for key in foreign:
        store.objects.write(key, b"theirs")
    with closing(bucket.Objects(replace(store.address.bucket, prefix="beside/"), OutageTimer())) as neighbour:
        neighbour.write(f"v1/tasks/{digest}", b"theirs")
        planned = gc(store, dry_run=True)
        assert (gc(store), counts(planned), planned.files.bytes) == (planned, [10, 5, 5, 5], 500)
        assert neighbour.read(f"v1/tasks/{digest}") == b"theirs"
    assert stored(store) == pointed_to(store) | foreign
    assert sql(store, "SELECT (SELECT count(*) FROM files), (SELECT count(*) FROM shared_results)") == [(1, 1)]
    for key in foreign:
        store.objects.remove(key)


def test_another_databases_objects_are_not_taken_for_garbage(store, plan):
    submit(store, plan)
    with opened(new_database(store.address.database_url), store.address.bucket) as stranger:
        with pytest.raises(StopRun, match=r"another database has written.*remove the object team/\w+/v1/databases/"):
            gc(stranger)
        assert (collector.obstacle(stranger)[:16], collector.obstacle(store)) == ("another database", None)
    assert (stored(store), gc(store)) == (pointed_to(store), Removed())


def test_the_doctor_notices_a_store_that_takes_late_removals(cli, store, monkeypatch):
    point_at(monkeypatch, store.address.database_url, store.address.bucket)
    monkeypatch.setattr(bucket.Objects, "remove_within", lambda objects, permit, key: objects.remove(key))
    (finding,) = [check for check in cli("doctor", "--json").json["checks"] if check["check"] == "storage"]
    assert (finding["state"], "has expired" in finding["detail"], stored(store)) == ("note", True, set())


def test_a_wrong_prefix_is_refused_before_it_can_make_a_run_look_damaged(cli, store, plan, monkeypatch):
    run_id, url, place = submit(store, plan), store.address.database_url, store.address.bucket
    wrong = new_prefix(place)
    point_at(monkeypatch, url, wrong)
    assert f"have their objects elsewhere than in {wrong.place} " in cli("show", run_id).err
    point_at(monkeypatch, url, replace(place, name="mistyped"))
    assert "NoSuchBucket" in cli("gc").err
    point_at(monkeypatch, url, place)
    signature = store.objects.read(store.signature)
    store.objects.remove(store.signature)  # As in a store that is older than signatures.
    assert cli("runs").code == 0
    store.objects.write(store.signature, signature)


def test_an_upload_stays_while_it_is_new_or_a_submission_names_it(store, tmp_path):
    new, named, old = files = [new_file(tmp_path) for _ in range(3)]
    store_files(store, files)
    sql(store, "UPDATE files SET used_at = now() - interval '2 h'")
    store_files(store, [new])
    columns = "id, owner, intent_digest, request, files"
    sql(store, f"INSERT INTO submissions ({columns}) VALUES ('abc', '', '', '', '{{{named.digest}}}')")
    (ref,) = store.artifacts.put(run_scope("abc"), [b"an answer of a run that is being prepared"])
    assert counts(gc(store, keep=3600)) == [0, 0, 1, 0]
    assert stored(store) == {ref.pack, f"v1/files/{new.digest}", f"v1/files/{named.digest}"}
    store_files(store, [old])
    fetch_file(store, old.digest, io.BytesIO())


def test_a_pack_stays_between_its_upload_and_its_commit_and_its_key_is_never_used_again(store):
    run_id = submit(store, starter_plan(solver="nop", num_tasks=1))
    (lease,) = leases.claim(store.database, run_id, "solve", "worker", 1, 0)
    lost, ref = [store.artifacts.put(run_scope(run_id), [b"an answer"])[0] for _ in range(2)]
    assert gc(store) == Removed()
    commits.commit(store.database, run_id, [Solved(lease.token, str(ref), "key")])
    gc(store)
    assert [store.objects.read(stored.pack) is None for stored in (lost, ref)] == [True, False]


def test_a_whole_gc_at_any_step_of_an_admission(store, other, plan, monkeypatch):
    for moment in itertools.count():
        runs.delete(store.database, submit(other, plan))  # So that all that it needs is there, as garbage.
        steps = itertools.count()
        with monkeypatch.context() as patch:
            before_each_step(store, patch, lambda: next(steps) >= moment and gc(other))  # noqa: B023
            run_id = submit(store, plan)
        assert len(pointed_to(store)) == 3 and pointed_to(store) <= stored(store), moment
        runs.delete(store.database, run_id)
        if next(steps) <= moment or moment == 3:  # By then it holds the old objects, and each later step has had a gc.
            break


def test_an_admission_at_any_step_of_a_gc(store, other, plan, monkeypatch):
    runs.delete(store.database, submit(store, plan))
    with ThreadPoolExecutor(1) as thread:
        for moment in itertools.count():
            steps, admissions = itertools.count(), []

            def interrupt():
                if next(steps) == moment:  # noqa: B023
                    admissions.append(thread.submit(submit, other, plan))  # noqa: B023
                    wait(admissions, 0.3)  # noqa: B023 - It has to wait if a removal is announced.

            with monkeypatch.context() as patch:
                before_each_step(store, patch, interrupt)
                gc(store)
            if not admissions:
                break
            run_id = admissions[0].result()
            assert len(pointed_to(store)) == 3 and pointed_to(store) <= stored(store), moment
            runs.delete(store.database, run_id)
    assert (moment > 15, stored(store)) == (True, set())


def test_the_store_refuses_the_removal_of_a_gc_that_stalled(store, other, monkeypatch):
    monkeypatch.setattr(collector, "PERMIT_SECONDS", 1)
    monkeypatch.setattr(collector, "REMOVAL_SECONDS", 1.1)
    plan = starter_plan(solver="nop")
    runs.delete(store.database, submit(store, plan))
    remove, admitted = store.objects.remove_within, []
    monkeypatch.setattr(
        store.objects, "remove_within", lambda *given: (admitted.append(submit(other, plan)), remove(*given))
    )
    assert gc(store) == Removed()
    assert (len(admitted), stored(store)) == (1, pointed_to(store))


def test_an_admission_that_was_given_up_for_dead_cannot_commit(store, other, plan, monkeypatch):
    with_reference_result(store, plan)
    write_trials, removed = runs.write_trials, []

    def stall(*given):
        write_trials(*given)
        removed.append(gc(other))
        sql(store, "UPDATE holds SET since = since - interval '61 min'")
        removed.extend([gc(other, dry_run=True), gc(other)])

    monkeypatch.setattr(runs, "write_trials", stall)
    with pytest.raises(StopRun, match="gave it up for dead"):
        submit(store, plan)
    assert list(map(counts, removed)) == [[0, 0, 0, 0], [1, 1, 1, 1], [1, 1, 1, 1]]
    assert not sql(store, "SELECT id FROM runs")


def test_two_gcs_beside_writers_that_keep_making_the_same_garbage(store, other, plan):
    done = threading.Event()

    def keep_collecting():
        removed = 0
        while not done.is_set():
            removed += gc(other).task_objects.count
        return removed

    def keep_writing(own_plan):
        for round_ in range(12):
            run_id = submit(store, own_plan)
            time.sleep(0.03)
            for task in runs.tasks(store.database, run_id):
                assert all(
                    map(
                        store.objects.read,
                        [Ref.parse(task.artifact).pack, *(f"v1/files/{digest}" for digest in task.files)],
                    )
                )
            runs.delete(store.database, run_id)
            time.sleep(0.02 * (round_ % 5))

    with ThreadPoolExecutor(5) as threads:
        collectors = [threads.submit(keep_collecting) for _ in range(2)]
        try:
            list(threads.map(keep_writing, [plan, plan, starter_plan()]))
        finally:
            done.set()
    assert sum(collector.result() for collector in collectors) > 0
