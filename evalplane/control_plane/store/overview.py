"""Reads a whole run in bulk. Columns are fetched as arrays, since fetching row by row is ten times as slow."""

import json
import sys
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from evalplane.control_plane.store.database import Connection, transaction
from evalplane.control_plane.store.result_batches import NEXT_RESULTS
from evalplane.reports.timeline import MAX_SPANS, SLICES, AttemptSpan, Slice, Timeline

_TASKS = """
SELECT array_to_json(array_agg(task_id))::text AS ids, array_send(array_agg(trials)) AS trials
FROM (SELECT task_id, trials FROM tasks WHERE run_id = %s ORDER BY position) AS in_order
"""

_TRIALS = """
SELECT array_send(array_agg(position)) AS positions, array_send(array_agg(task)) AS tasks,
    array_send(array_agg(sample)) AS samples
FROM trials WHERE run_id = %s
"""

_RESULTS = f"""
SELECT status, rewards, array_send(array_agg(trial)) AS trials, max(sequence) AS last
FROM {NEXT_RESULTS} GROUP BY status, rewards
"""

_REASONS = f"""
SELECT left(reason, %(length)s) AS reason, array_send(array_agg(trial)) AS trials, max(sequence) AS last
FROM {NEXT_RESULTS} GROUP BY 1
"""

_SPANS = """
SELECT date_part('epoch', started_at) AS start, date_part('epoch', coalesce(ended_at, least(now(), lease_until))) AS at,
    stage, outcome, task_id, sample
FROM (SELECT * FROM attempts WHERE run_id = %(run)s LIMIT %(max_count)s) AS attempt,
    LATERAL (SELECT task, sample FROM trials WHERE run_id = %(run)s AND position = trial LIMIT 1) AS located,
    LATERAL (SELECT task_id FROM tasks WHERE run_id = %(run)s AND position = task LIMIT 1) AS named
"""

# The attempts of one batch end at the same moment, so the first step leaves few rows.
_SLICES = """
WITH moments AS MATERIALIZED (
    SELECT date_part('epoch', min(started_at)) AS start, date_part('epoch', coalesce(ended_at, max(started_at))) AS at,
        stage, outcome, count(*) AS attempts
    FROM attempts WHERE run_id = %(run)s GROUP BY ended_at, stage, outcome
), whole AS MATERIALIZED (
    SELECT min(start) AS first, greatest(max(at), min(start) + 0.001) AS last FROM moments
)
SELECT first, last, least(greatest(width_bucket(at, first, last, %(slices)s), 1), %(slices)s) - 1 AS number,
    stage, outcome, sum(attempts)::integer AS attempts
FROM moments, whole GROUP BY 1, 2, 3, 4, 5
"""


class Queue(NamedTuple):
    """A run's trials as parallel lists, in no particular order."""

    positions: Sequence[int]
    tasks: Sequence[int]
    samples: Sequence[int]


class Alike(NamedTuple):
    """The trials that share a status and rewards, given by their positions in the queue."""

    status: str
    rewards: dict[str, float]
    positions: Sequence[int]


@transaction
def tasks(connection: Connection, run_id: str) -> tuple[list[str], list[int]]:
    """Returns the ids of the run's tasks, and the number of trials of each."""
    row = connection.execute(_TASKS, (run_id,), binary=True).fetchall()[0]
    return json.loads(row.ids or "[]"), list(_numbers(row.trials))


@transaction
def queue(connection: Connection, run_id: str) -> Queue:
    _expect_many_rows(connection)
    return Queue(*map(_numbers, connection.execute(_TRIALS, (run_id,), binary=True).fetchall()[0]))


@transaction
def results_after(connection: Connection, run_id: str, sequence: int) -> tuple[list[Alike], int]:
    """Returns the results grouped by outcome, and the sequence number of the last result."""
    _expect_many_rows(connection)
    rows = connection.execute(_RESULTS, {"run": run_id, "after": sequence, "limit": None}, binary=True).fetchall()
    found = [Alike(row.status, row.rewards, _numbers(row.trials)) for row in rows]
    return found, max((row.last for row in rows), default=sequence)


@transaction
def reasons_after(
    connection: Connection, run_id: str, sequence: int, length: int
) -> tuple[dict[str, Sequence[int]], int]:
    """Returns the trials' positions by the start of their reason, and the sequence number of the last result."""
    _expect_many_rows(connection)
    parameters = {"run": run_id, "after": sequence, "limit": None, "length": length}
    rows = connection.execute(_REASONS, parameters, binary=True).fetchall()
    return {row.reason: _numbers(row.trials) for row in rows}, max((row.last for row in rows), default=sequence)


@transaction
def timeline(connection: Connection, run_id: str) -> Timeline:
    spans = connection.execute(_SPANS, {"run": run_id, "max_count": MAX_SPANS + 1}).fetchall()
    if len(spans) <= MAX_SPANS:
        return Timeline.from_spans(AttemptSpan(*row) for row in spans)
    _expect_many_rows(connection)
    rows = connection.execute(_SLICES, {"run": run_id, "slices": SLICES}).fetchall()
    return Timeline(rows[0].first, rows[0].last, slices=[Slice(*row[2:]) for row in rows]) if rows else Timeline()


def _expect_many_rows(connection: Connection) -> None:
    """Favours hash aggregation: the planner assumes that any run is small, and would sort its rows instead."""
    connection.execute("SET LOCAL enable_sort = off; SET LOCAL jit = off; SET LOCAL work_mem = '32MB'")


def _numbers(sent: bytes | None) -> Sequence[int]:
    """Decodes a binary PostgreSQL integer array: a five-word header, then a length before each value."""
    numbers = array("i", sent or b"")[6::2]
    if sys.byteorder == "little":
        numbers.byteswap()
    return numbers
