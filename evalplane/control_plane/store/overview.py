"""Reads a whole run's rows at a glance. Columns travel as single values, since a row at a time is ten times as slow."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from evalplane.control_plane.store.database import Connection, keep_to_index_order, transaction
from evalplane.control_plane.store.leases import array_text
from evalplane.control_plane.store.runs import NewTask
from evalplane.reports.timeline import MOST_SPANS, SLICES, Slice, Span, Timeline

_TASKS = """
SELECT json_agg(task_id)::text, array_agg(trials)::text
FROM (SELECT task_id, trials FROM tasks WHERE run_id = %s ORDER BY position) AS in_order
"""

_TRIALS = """
SELECT array_agg(position)::text AS positions, array_agg(task)::text AS tasks, array_agg(sample)::text AS samples
FROM trials WHERE run_id = %s
"""

_RESULTS = """
SELECT status, array_agg(trial)::text AS trials, string_agg(rewards::text, e'\\n') AS rewards, max(sequence) AS last
FROM results WHERE run_id = %s AND sequence > %s GROUP BY status
"""

_REASONS = """
SELECT wanted.task, wanted.sample, left(reason, %(length)s) AS reason
FROM unnest(%(tasks)s::integer[], %(samples)s::integer[]) AS wanted (task, sample), LATERAL (
    SELECT position FROM trials WHERE run_id = %(run)s AND sample >= 0 AND task = wanted.task AND sample = wanted.sample
    LIMIT 1
) AS one, LATERAL (SELECT reason FROM results WHERE run_id = %(run)s AND trial = position LIMIT 1) AS result
"""

_SPANS = """
SELECT date_part('epoch', started_at) AS start, date_part('epoch', coalesce(ended_at, least(now(), lease_until))) AS at,
    stage, outcome, task_id, sample
FROM (SELECT * FROM attempts WHERE run_id = %(run)s LIMIT %(most)s) AS attempt,
    LATERAL (SELECT task, sample FROM trials WHERE run_id = %(run)s AND position = trial LIMIT 1) AS one,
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


class Layout(NamedTuple):
    """What never changes in a run. `tasks` and `samples` have an entry for each position in the queue."""

    task_ids: list[str]
    trials: list[int]
    tasks: list[int]
    samples: list[int]


class Alike(NamedTuple):
    """The trials that have one outcome, by their positions in the queue."""

    status: str
    rewards: dict[str, float]
    positions: list[int]


@transaction
def layout(connection: Connection, run_id: str) -> Layout:
    task_ids, trials = connection.execute(_TASKS, (run_id,)).fetchall()[0]
    positions, *columns = map(_numbers, connection.execute(_TRIALS, (run_id,)).fetchall()[0])
    order = sorted(range(len(positions)), key=positions.__getitem__)
    tasks, samples = (list(map(column.__getitem__, order)) for column in columns)
    return Layout(json.loads(task_ids or "[]"), _numbers(trials), tasks, samples)


@transaction
def results_after(connection: Connection, run_id: str, sequence: int) -> tuple[list[Alike], int]:
    """And the sequence number of the last of them."""
    found = []
    for row in connection.execute(_RESULTS, (run_id, sequence)).fetchall():
        by_rewards = defaultdict(list)
        for position, rewards in zip(_numbers(row.trials), row.rewards.split("\n"), strict=True):
            by_rewards[rewards].append(position)
        parsed = json.loads(f"[{','.join(by_rewards)}]")
        found += [Alike(row.status, *pair) for pair in zip(parsed, by_rewards.values(), strict=True)]
        sequence = max(sequence, row.last)
    return found, sequence


@transaction
def reasons(
    connection: Connection, run_id: str, trials: Sequence[tuple[int, int]], length: int
) -> dict[tuple[int, int], str]:
    """By task and sample, and cut to `length`."""
    keep_to_index_order(connection)
    wanted = {"tasks": array_text(task for task, _ in trials), "samples": array_text(sample for _, sample in trials)}
    rows = connection.execute(_REASONS, {"run": run_id, "length": length, **wanted})
    return {(row.task, row.sample): row.reason for row in rows}


@transaction
def task(connection: Connection, run_id: str, position: int) -> list[NewTask]:
    query = "SELECT task_id, artifact, trials, files FROM tasks WHERE run_id = %s AND position = %s"
    return [NewTask(*row) for row in connection.execute(query, (run_id, position))]


@transaction
def timeline(connection: Connection, run_id: str) -> Timeline:
    spans = connection.execute(_SPANS, {"run": run_id, "most": MOST_SPANS + 1}).fetchall()
    if len(spans) <= MOST_SPANS:
        return Timeline.of(Span(*row) for row in spans)
    rows = connection.execute(_SLICES, {"run": run_id, "slices": SLICES}).fetchall()
    return Timeline(rows[0].first, rows[0].last, slices=[Slice(*row[2:]) for row in rows]) if rows else Timeline()


@transaction
def tokens_spent(connection: Connection, run_id: str) -> tuple[int, int]:
    """In and out. Open calls count as reserved."""
    row = connection.execute("SELECT input_tokens, output_tokens FROM spending WHERE run_id = %s", (run_id,)).fetchone()
    return (row.input_tokens, row.output_tokens) if row else (0, 0)


def _numbers(array: str | None) -> list[int]:
    return json.loads(f"[{array[1:-1]}]") if array else []
