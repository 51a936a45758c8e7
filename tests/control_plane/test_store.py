"""Leases and commits, on real PostgreSQL."""

import random
import secrets
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest

from evalplane.app.plan import plan_run
from evalplane.app.settings import Settings
from evalplane.control_plane.admission import admit
from evalplane.control_plane.artifacts import SHARED
from evalplane.control_plane.records import RunRecords
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import commits, leases, results, runs, schema, shared_results
from evalplane.control_plane.store.commits import Failed, Graded, Solved
from evalplane.control_plane.store.database import Database
from evalplane.domain.errors import DamagedArtifact, StopRun
from evalplane.domain.failures import SETBACK_LIMITS, OutageTimer, Setback, Status
from evalplane.domain.runs import RunSpec, RuntimeInfo, new_run_id
from evalplane.domain.trials import Verdict, WorkerFacts
from testkit.support import finish, start, wait_for

RUNTIME = RuntimeInfo(python="none", machine="none", packages={})
FACTS = WorkerFacts(host="", process="other 1 1", version="", kernel="", machine="", tier="", proof={}, enforced_by={})


@pytest.fixture
def database(storage):
    leases.register_worker(storage.database, "worker", FACTS)
    return storage.database


@pytest.fixture
def submit(storage):
    def submit_run(**spec):
        run_id = new_run_id()
        admit(storage, run_id, plan_run(RunSpec(taskset="starter", **spec), Settings(), lambda _: RUNTIME))
        return run_id

    return submit_run


def graded(lease, status=Status.PASSED):
    return Graded(lease.token, Verdict(status=status), "pack 0 0 digest")


def claim(database, run_id, count=1, seconds=60):
    sql(database, "UPDATE trials SET not_before = NULL WHERE run_id = %s AND state = 'pending' RETURNING 1", run_id)
    grading = leases.claim(database, run_id, "grade", "worker", count, seconds)
    return grading + leases.claim(database, run_id, "solve", "worker", count - len(grading), seconds)


def sql(database, query, *parameters):
    return database.run(lambda connection: connection.execute(query, parameters).fetchall())


def test_a_stale_token_commits_nothing(database, submit):
    run_id = submit(num_tasks=1, repeats=1)
    (frozen,) = claim(database, run_id, seconds=0)
    assert leases.expired(database, run_id) == [frozen.token]
    commits.commit(database, run_id, [Failed(frozen.token, Setback.LOST, "")])
    (fresh,) = claim(database, run_id)
    assert leases.renew(database, [frozen.token, fresh.token], 60) == {fresh.token}
    assert commits.commit(database, run_id, [graded(frozen, Status.TIMEOUT)]) == 0
    assert [commits.commit(database, run_id, [graded(fresh)]) for _ in range(2)] == [1, 0]
    assert runs.get(database, run_id).counts == {Status.PASSED: 1}


def test_a_heartbeat_keeps_a_lease(database, submit):
    run_id = submit()
    kept, dropped = claim(database, run_id, 2, seconds=0)
    leases.renew(database, [kept.token], 60)
    assert leases.expired(database, run_id) == [dropped.token]


@pytest.mark.parametrize("setback", SETBACK_LIMITS)
def test_retries_are_bounded_and_a_release_is_free(database, submit, setback):
    run_id = submit(num_tasks=1, repeats=1)
    for kind in [Setback.RELEASED] * 10 + [setback] * SETBACK_LIMITS[setback]:
        (lease,) = claim(database, run_id)
        commits.commit(database, run_id, [Failed(lease.token, kind, "box broke \0\ntraceback")])
    (row,) = results.after_sequence(database, run_id, 0)
    assert (row.status, row.reason) == ("infra_error", r"box broke \x00")


def test_workers_never_claim_the_same_trial(database, submit):
    run_id = submit(solver="nop", repeats=100)
    with ThreadPoolExecutor(6) as threads:
        batches = list(threads.map(lambda _: leases.claim(database, run_id, "solve", "worker", 7, 60), range(120)))
    assert sorted(lease.trial for batch in batches for lease in batch) == list(range(600))


@pytest.mark.parametrize("seed", range(12))
def test_any_order_of_events_ends_with_one_result_for_each_trial(database, submit, seed):
    rng = random.Random(seed)
    run_id = submit(solver="nop", num_tasks=3, repeats=6) if seed % 3 else submit()
    issued, open_tokens, verdict_of_key = [], set(), {}
    while runs.is_open(database, run_id):
        if rng.random() < 0.005:
            commits.cancel(database, run_id)
            break
        fresh = claim(database, run_id, rng.randint(0, 4))
        issued += fresh
        open_tokens |= {lease.token for lease in fresh}
        endings = []
        # Mostly open attempts, but also ones that ended long ago.
        for lease in [held for held in issued if rng.random() < (0.5 if held.token in open_tokens else 0.05)]:
            if rng.random() < 0.3:
                endings.append(Failed(lease.token, rng.choice(list(Setback)), "trouble"))
            elif lease.stage == "solve":
                endings.append(Solved(lease.token, "pack 0 0 digest", f"{run_id} {lease.task} {rng.randint(0, 2)}"))
            else:
                endings.append(graded(lease, rng.choice([Status.PASSED, Status.TIMEOUT])))
                if lease.token in open_tokens:
                    assert lease.grade_key not in verdict_of_key, "one program was graded twice"
                    verdict_of_key[lease.grade_key] = endings[-1].verdict.status
        tokens = {ending.token for ending in endings}
        assert commits.commit(database, run_id, endings) == len(tokens & open_tokens)
        open_tokens -= tokens
        assert sql(database, "SELECT FROM trials WHERE run_id = %s AND state IN ('pending', 'leased')", run_id) or (
            not runs.is_open(database, run_id)
        ), "trials wait for a twin that will never come"

    query = "SELECT * FROM trials JOIN results USING (run_id) WHERE run_id = %s AND trial = position"
    rows = sql(database, query, run_id)
    assert [row.sequence for row in results.after_sequence(database, run_id, 0)] == list(range(1, 19))
    assert runs.get(database, run_id).counts == Counter(row.status for row in rows)
    for row in rows:
        assert row.status == verdict_of_key[row.grade_key] if Status(row.status).is_capability else row.verdict is None
    assert not leases.holders(database, run_id)


def test_a_commit_that_is_slow_to_write_holds_up_no_other_but_a_cancel_waits(database, submit):
    run_id = submit(solver="nop", repeats=2)
    slow, quick = claim(database, run_id, 2)
    has_written, may_go_on = threading.Event(), threading.Event()

    def commit_slowly(connection):
        def execute(query, parameters):
            rows = connection.execute(query, parameters)
            if "INSERT INTO results" in query:
                has_written.set()
                assert may_go_on.wait(60)
            return rows

        return commits.commit.__wrapped__(SimpleNamespace(execute=execute), run_id, [graded(slow, Status.TIMEOUT)])

    with ThreadPoolExecutor(2) as threads:
        committing = threads.submit(database.run, commit_slowly)
        assert has_written.wait(60)
        assert commits.commit(database, run_id, [graded(quick)]) == 1
        cancelling = threads.submit(commits.cancel, database, run_id)
        wait_for(lambda: sql(database, "SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"))
        may_go_on.set()
        assert (committing.result(), cancelling.result()) == (1, None)
    in_order = [(row.sequence, row.status) for row in results.after_sequence(database, run_id, 0)]
    assert in_order == list(enumerate(["passed", "timeout", *["cancelled"] * 10], start=1))


@pytest.mark.parametrize("seed", range(3))
def test_a_reader_misses_no_result_of_workers_that_commit_side_by_side(database, submit, seed):
    run_id, seen = submit(solver="nop", repeats=100), []

    def work(rng):
        while runs.is_open(database, run_id):
            stage = rng.choice(["solve", "grade"])
            endings = [
                Solved(lease.token, "", f"{run_id}{rng.randrange(300)}") if stage == "solve" else graded(lease)
                for lease in leases.claim(database, run_id, stage, "worker", rng.randint(1, 20), 60)
            ]
            assert commits.commit(database, run_id, endings) == len(endings)

    with ThreadPoolExecutor(4) as threads:
        workers = [threads.submit(work, random.Random(seed * 4 + number)) for number in range(4)]
        while len(seen) < 600 and not any(worker.done() and worker.exception() for worker in workers):
            seen += results.after_sequence(database, run_id, seen[-1].sequence if seen else 0, limit=7)
    assert [row.sequence for row in seen] == list(range(1, 601))
    assert results.after_trial(database, run_id, -1, 0, 6) == sorted(seen, key=lambda row: (row.task, row.sample))
    assert runs.get(database, run_id).counts == {"passed": 600}


def test_pages_of_results_pass_over_the_errors_that_were_reopened(database, submit):
    run_id = submit(solver="nop", repeats=2)
    leased = claim(database, run_id, 12)
    for batch in (leased[:1], leased[1:6], leased[6:11], leased[11:]):
        fail = (Failed(lease.token, Setback.FATAL, "") for lease in batch)
        commits.commit(database, run_id, list(fail) if len(batch) > 1 else [graded(batch[0])])
    commits.reopen_errors(database, run_id)
    commits.commit(database, run_id, list(map(graded, claim(database, run_id, 2))))
    pages = [results.after_sequence(database, run_id, after, limit=2) for after in (0, 12, 13, 14)]
    assert [[row.sequence for row in page] for page in pages] == [[1, 12], [13, 14], [14], []]


def test_a_batch_reads_few_rows_of_a_large_run_also_after_analyze(storage, database, submit):
    commits.cancel(database, submit())
    with psycopg.connect(storage.address.database_url, autocommit=True) as connection:
        connection.execute("VACUUM ANALYZE")
    run_id = submit(solver="nop", repeats=2000)
    for _ in range(2):
        leased = claim(database, run_id, 3000)
        solved = [
            Solved(lease.token, "pack 0 0 digest", f"{run_id}{lease.trial}")
            for lease in leased
            if lease.stage == "solve"
        ]
        commits.commit(database, run_id, solved or [graded(lease) for lease in leased])

    def rows_read(connection):
        count = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) AS n FROM pg_class WHERE relnamespace = 'public'::regnamespace"
        before = connection.execute(count).fetchone().n
        leased = leases.claim.__wrapped__(connection, run_id, "solve", "worker", 10, 60)
        commits.commit.__wrapped__(
            connection, run_id, [Solved(lease.token, "", f"{run_id}{lease.trial}") for lease in leased]
        )
        leased = leases.claim.__wrapped__(connection, run_id, "grade", "worker", 10, 60)
        commits.commit.__wrapped__(connection, run_id, [graded(lease) for lease in leased])
        assert len(results.after_sequence.__wrapped__(connection, run_id, 3000)) == 10
        assert len(results.after_sequence.__wrapped__(connection, run_id, 100, limit=5)) == 5
        return connection.execute(count).fetchone().n - before

    with psycopg.connect(storage.address.database_url, autocommit=True) as connection:
        connection.execute("VACUUM")
    assert database.run(rows_read) < 1500


def test_no_plan_for_a_large_batch_is_quadratic(database, submit):
    run_id, plans = submit(solver="nop", repeats=4000), []

    def work(connection):
        def execute(query, parameters=None):
            if query.lstrip().startswith(("WITH", "UPDATE")):
                plans.extend(row[0] for row in connection.execute(f"EXPLAIN {query}", parameters))
            return connection.execute(query, parameters)

        watched = SimpleNamespace(execute=execute, cursor=connection.cursor)
        leased = leases.claim.__wrapped__(watched, run_id, "solve", "worker", 500, 60)
        leases.renew.__wrapped__(watched, [lease.token for lease in leased], 600)
        commits.commit.__wrapped__(
            watched, run_id, [Solved(lease.token, "", f"{run_id}{lease.trial // 2}") for lease in leased]
        )
        leased = leases.claim.__wrapped__(watched, run_id, "grade", "worker", 500, 60)
        commits.commit.__wrapped__(watched, run_id, [graded(lease) for lease in leased])

    database.run(work)
    assert runs.get(database, run_id).counts == {"passed": 500}
    assert [line[:100] for line in plans if "Join Filter" in line or 'Filter: ("position" = ANY' in line] == []


def test_results_are_read_across_pages(storage, database, submit):
    run_id = submit(solver="nop", repeats=400)
    commits.cancel(database, run_id)
    records = RunRecords(storage, run_id)
    assert [record.sequence for record in records.in_commit_order(0)] == list(range(1, 2401))
    assert [record.sample for record in records.in_task_order(None)] == list(range(400)) * 6


@pytest.mark.parametrize("change", ["runs SET manifest = '{}' WHERE id", "results SET status = 'passed' WHERE run_id"])
def test_manifests_and_results_cannot_be_changed(database, submit, change):
    run_id = submit()
    commits.cancel(database, run_id)
    with pytest.raises(psycopg.errors.RaiseException, match=r"is frozen|is final"):
        sql(database, f"UPDATE {change} = %s", run_id)


def test_a_shared_result_has_one_maker_until_its_attempt_ends(database, submit):
    run_id, key = submit(), secrets.token_hex(8)
    first, second = claim(database, run_id, 2)
    assert [shared_results.read_or_reserve(database, key, "task", lease.token) for lease in (first, second)] == [
        True,
        False,
    ]
    commits.commit(database, run_id, [Failed(first.token, Setback.LOST, "")])
    assert shared_results.read_or_reserve(database, key, "task", second.token) is True
    shared_results.fill(database, key, b"second", 1.0)
    shared_results.fill(database, key, b"late", 1.0)
    assert shared_results.read_or_reserve(database, key, "task", first.token) == b"second"
    sql(database, "UPDATE shared_results SET data = 'harmed' WHERE key = %s RETURNING 1", key)
    assert shared_results.read_or_reserve(database, key, "task", second.token) is True


@pytest.fixture
def empty_database(storage):
    name = f"test_{secrets.token_hex(4)}"
    with psycopg.connect(storage.address.database_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    created = Database(storage.address.database_url.replace("/postgres?", f"/{name}?"), OutageTimer())
    yield created
    created.close()


def test_commands_that_start_together_migrate_once(empty_database):
    commands = [start("runs", EVALPLANE_DATABASE_URL=empty_database.url) for _ in range(3)]
    assert [finish(command).code for command in commands] == [0, 0, 0]
    assert schema.current_revision(empty_database) == schema.revisions()[-1]


def test_a_postgresql_that_is_too_old_is_refused(empty_database, monkeypatch):
    monkeypatch.setattr(schema, "_OLDEST_POSTGRESQL", 99)
    with pytest.raises(StopRun, match=r"this is PostgreSQL \d\d, and evalplane needs 99"):
        schema.migrate(empty_database)


def test_a_newer_database_is_refused(empty_database):
    schema.migrate(empty_database)
    sql(empty_database, "UPDATE alembic_version SET version_num = '9999' RETURNING 1")
    with pytest.raises(StopRun, match="schema 9999, which is newer"):
        schema.migrate(empty_database)


def test_a_shared_pack_that_was_mended_is_fetched_again(storage):
    item = secrets.token_bytes(40)
    (ref,) = storage.artifacts.put(SHARED, [item], lambda _: None)
    with closing(Storage(storage.address)) as other:
        storage.artifacts._objects.write(ref.pack, bytes(40))
        with pytest.raises(DamagedArtifact):
            other.artifacts.get(ref)
        storage.artifacts.put(SHARED, [item], lambda _: None)
        assert other.artifacts.get(ref) == item
