"""Creates, reads and deletes runs."""

import os
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from evalplane.control_plane.store import suites
from evalplane.control_plane.store.database import Connection, keep_to_index_order, transaction
from evalplane.control_plane.store.result_batches import lock_run
from evalplane.domain.errors import Conflict
from evalplane.domain.runs import Manifest, Run, RunSpec, RunState

# When solving is blocked, existing answers are still graded. Leases are searched from the end of the queue, since its
# start is full of closed ones until vacuum runs.
_RUNS = """
SELECT *, finished_at IS NULL AND (
    SELECT trial FROM attempts WHERE run_id = runs.id AND outcome IS NULL AND lease_until > now()
    ORDER BY trial DESC LIMIT 1
) IS NOT NULL AS leased, EXISTS (
    SELECT FROM run_commands WHERE run_id = runs.id AND lease_until > now()
) AS has_command, obstacle_stage = 'solve' AND EXISTS (
    SELECT FROM trials WHERE run_id = runs.id AND stage = 'grade' AND state = 'pending'
) AS is_winding_down, (SELECT pause FROM spending WHERE run_id = runs.id) AS pause, (
    SELECT round(sandbox_seconds::numeric, 1)::float8 FROM spending WHERE run_id = runs.id
) AS sandbox_seconds, (
    SELECT id FROM runs AS next
    WHERE next.id = left(encode(sha256(convert_to('["successor","' || runs.id || '"]', 'UTF8')), 'hex'), 12)
) AS successor
FROM runs
"""

_UPDATE = """
UPDATE runs SET spec = %(spec)s, priority = %(priority)s, folder = coalesce(%(folder)s, folder),
    revision = revision + (spec <> %(spec)s OR obstacle IS NOT NULL)::int, obstacle = NULL, obstacle_stage = NULL
WHERE id = %(run)s
"""


class NewTask(NamedTuple):
    task_id: str
    artifact: str
    trials: int
    files: list[str]


class NewTrial(NamedTuple):
    task: int
    sample: int
    stage: str
    state: str
    answer: str | None
    grade_key: str | None


def write_trials(rows: BinaryIO, run_id: str, trials: Iterable[NewTrial]) -> None:
    """Writes COPY rows for `insert`, which queues them in this order. No field holds user text or needs escaping."""
    for position, (task, sample, stage, state, answer, key) in enumerate(trials):
        rows.write(f"{run_id}\t{position}\t{task}\t{sample}\t{stage}\t{state}\t{answer or ''}\t{key or ''}\n".encode())


def insert(
    connection: Connection,
    run_id: str,
    owner: str | None,
    spec: RunSpec,
    manifest: Manifest,
    tasks: Sequence[NewTask],
    trials: BinaryIO,
) -> bool:
    """Inserts a run, or returns False if the id is taken.

    A run with an owner needs a submission that is still being prepared.
    """
    inserted = connection.execute(
        """
        INSERT INTO runs (id, created_at, owner, priority, manifest, spec, trials)
        VALUES (%s, coalesce((SELECT created_at FROM submissions WHERE id = %s), now()), %s, %s, %s, %s, %s)
        ON CONFLICT DO NOTHING
        """,
        (run_id, run_id, owner, spec.priority, manifest.to_bytes().decode(), spec.to_bytes().decode(), manifest.trials),
    )
    if not inserted.rowcount:
        return False
    connection.execute("INSERT INTO spending (run_id) VALUES (%s)", (run_id,))
    cursor = connection.cursor()
    with cursor.copy("COPY tasks (run_id, position, task_id, artifact, trials, files) FROM STDIN") as copy:
        for position, task in enumerate(tasks):
            copy.write_row((run_id, position, *task))
    columns = "run_id, position, task, sample, stage, state, answer, grade_key"
    trials.seek(0)
    with cursor.copy(f"COPY trials ({columns}) FROM STDIN (NULL '')") as copy:
        while block := trials.read(1 << 17):
            copy.write(block)
    admission = "UPDATE submissions SET state = 'admitted' WHERE id = %s AND state = 'preparing'"
    if owner and not connection.execute(admission, (run_id,)).rowcount:
        raise Conflict(f"run {run_id} was withdrawn while it was being prepared")
    return True


@transaction
def matching(
    connection: Connection, prefix: str, before: tuple[datetime, str] | None = None, limit: int | None = None
) -> list[Run]:
    """Returns the runs whose ids start with `prefix`, newest first."""
    keep_to_index_order(connection)
    created_at, run_id = before or (datetime.max.replace(tzinfo=UTC), "")
    rows = connection.execute(
        _RUNS + "WHERE starts_with(id, %s) AND (created_at, id) < (%s, %s) ORDER BY created_at DESC, id DESC LIMIT %s",
        (prefix, created_at, run_id, limit),
    )
    return [_run(row) for row in rows]


@transaction
def get(connection: Connection, run_id: str) -> Run | None:
    keep_to_index_order(connection)
    row = connection.execute(_RUNS + "WHERE id = %s", (run_id,)).fetchone()
    return row and _run(row)


@transaction
def get_many(connection: Connection, run_ids: Sequence[str]) -> list[Run]:
    keep_to_index_order(connection)
    return [_run(row) for row in connection.execute(_RUNS + "WHERE id = ANY (%s)", (list(run_ids),))]


@transaction
def finished_among(connection: Connection, run_ids: list[str]) -> list[str]:
    query = "SELECT id FROM runs WHERE id = ANY (%s) AND finished_at IS NOT NULL"
    return [row.id for row in connection.execute(query, (run_ids,))]


@transaction
def is_open(connection: Connection, run_id: str) -> bool:
    return bool(connection.execute("SELECT FROM runs WHERE id = %s AND finished_at IS NULL", (run_id,)).rowcount)


@transaction
def update(connection: Connection, run_id: str, spec: RunSpec, folder: Path | None) -> None:
    """Saves the run's spec and folder, and clears any obstacle so that workers try again."""
    fields = {"spec": spec.to_bytes().decode(), "priority": spec.priority, "folder": folder and os.fsencode(folder)}
    connection.execute(_UPDATE, {"run": run_id, **fields})


@transaction
def share(connection: Connection, run_ids: list[str], owners: Sequence[str]) -> None:
    connection.execute("UPDATE runs SET shared_with = %s WHERE id = ANY (%s)", (sorted(set(owners)), run_ids))


@transaction
def mark_damaged(connection: Connection, run_id: str, damage: str) -> None:
    connection.execute("UPDATE runs SET damage = %s WHERE id = %s AND damage IS NULL", (damage, run_id))


@transaction
def tasks(connection: Connection, run_id: str, only_position: int | None = None) -> list[NewTask]:
    only = "" if only_position is None else f"AND position = {only_position:d}"
    query = f"SELECT task_id, artifact, trials, files FROM tasks WHERE run_id = %s {only} ORDER BY position"
    return [NewTask(*row) for row in connection.execute(query, (run_id,))]


@transaction
def add_task_file(connection: Connection, run_id: str, task: int, digest: str) -> None:
    connection.execute(
        "UPDATE tasks SET files = files || %s::text WHERE run_id = %s AND position = %s AND NOT %s = ANY (files)",
        (digest, run_id, task, digest),
    )


@transaction
def any_task_artifact(connection: Connection) -> str | None:
    row = connection.execute("SELECT artifact FROM tasks LIMIT 1").fetchone()
    return row and row.artifact


@transaction
def delete(connection: Connection, run_id: str) -> None:
    lock_run(connection, run_id)
    row = connection.execute(_RUNS + "WHERE id = %s FOR UPDATE", (run_id,)).fetchone()
    if row and (state := _state(row)) in ("running", "queued"):
        raise Conflict(f"run {run_id} is {state}. Cancel it first: evalplane cancel {run_id}")
    connection.execute("DELETE FROM runs WHERE id = %s", (run_id,))
    connection.execute("DELETE FROM submissions WHERE id = %s", (run_id,))
    suites.forget_run(connection, run_id)


def _state(row: Any) -> RunState:
    if row.finished_at:
        return "cancelled" if row.cancelled else "finished"
    can_go_on = row.obstacle is None or row.is_winding_down
    if row.leased or (row.has_command and can_go_on):
        return "running"
    return "queued" if row.owner and can_go_on else "stopped"


def _run(row: Any) -> Run:
    return Run.model_validate(
        {
            "id": row.id,
            "created_at": row.created_at.astimezone(UTC),
            "finished_at": row.finished_at and row.finished_at.astimezone(UTC),
            "state": _state(row),
            "owner": row.owner,
            "spec": RunSpec.from_bytes(row.spec),
            "manifest": Manifest.from_bytes(row.manifest),
            "counts": row.counts,
            "last_sequence": row.last_sequence,
            "pause": row.pause if row.leased else None,
            "sandbox_seconds": row.sandbox_seconds or 0.0,
            "obstacle": None if row.finished_at or row.is_winding_down else row.obstacle,
            "folder": row.folder and Path(os.fsdecode(row.folder)),
            "damage": row.damage,
            "successor": row.successor,
            "shared_with": row.shared_with,
        }
    )
