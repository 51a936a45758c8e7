"""Reads results and attempts, a page at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from evalplane.control_plane.store.database import Connection, keep_to_index_order, transaction
from evalplane.control_plane.store.result_batches import NEXT_RESULTS, SEQUENCE
from evalplane.domain.trials import TrialName

PAGE = 2000

_COLUMNS = "task, sample, answer, status, reason, rewards, verdict, cached, graded_as"

# LATERAL with a LIMIT holds the planner to index look-ups: a new run's rows have no statistics yet.
_IN_COMMIT_ORDER = f"""
SELECT sequence, {_COLUMNS} FROM {NEXT_RESULTS},
    LATERAL (SELECT task, sample, answer FROM trials WHERE run_id = %(run)s AND position = trial LIMIT 1) AS located
ORDER BY sequence
"""

_IN_TASK_ORDER = f"""
SELECT {SEQUENCE}, {_COLUMNS} FROM trials,
    LATERAL (SELECT * FROM results WHERE run_id = %(run)s AND trial = position LIMIT 1) AS result
WHERE trials.run_id = %(run)s AND sample >= 0 AND (task, sample) > (%(task)s, %(sample)s) AND task <= %(last)s
ORDER BY task, sample LIMIT %(limit)s
"""

_CHOSEN = f"""
SELECT {SEQUENCE}, {_COLUMNS}
FROM unnest(%(tasks)s::integer[], %(samples)s::integer[]) AS wanted (its_task, its_sample), LATERAL (
    SELECT position, task, sample, answer FROM trials
    WHERE run_id = %(run)s AND sample >= 0 AND task = its_task AND sample = its_sample LIMIT 1
) AS located, LATERAL (SELECT * FROM results WHERE run_id = %(run)s AND trial = position LIMIT 1) AS result
"""

_CACHED = """
SELECT key, verdict, run_id, task_id, sample FROM string_to_table(%s, ' ') AS key,
    LATERAL (SELECT run_id, trial, verdict FROM results WHERE cache_key = key LIMIT 1) AS result,
    LATERAL (SELECT task, sample FROM trials WHERE run_id = result.run_id AND position = trial LIMIT 1) AS located,
    LATERAL (SELECT task_id FROM tasks WHERE run_id = result.run_id AND position = task LIMIT 1) AS named
"""

_ATTEMPTS = """
SELECT task, sample, attempt.*, (SELECT facts FROM workers WHERE id = worker_id) AS facts FROM trials,
    LATERAL (SELECT * FROM attempts WHERE run_id = %(run)s AND trial = position ORDER BY token) AS attempt
WHERE trials.run_id = %(run)s AND sample >= 0 AND (task, sample) >= (%(task)s, %(sample)s)
    AND (task, sample) <= (%(last_task)s, %(last_sample)s) AND (task, sample, token) > (%(task)s, %(sample)s, %(token)s)
ORDER BY task, sample, token LIMIT %(limit)s
"""

_ARTIFACTS = """
SELECT answer, (SELECT verdict FROM results WHERE run_id = trials.run_id AND trial = position) AS verdict
FROM trials WHERE run_id = %s AND sample >= 0 AND task = %s AND sample = %s
"""


class ResultRow(NamedTuple):
    sequence: int
    task: int
    sample: int
    answer: str | None
    status: str
    reason: str
    rewards: dict[str, float]
    verdict: str | None
    cached: bool
    graded_as: dict[str, Any] | None


class AttemptKey(NamedTuple):
    task: int
    sample: int
    token: int


class CacheHit(NamedTuple):
    verdict: str
    origin: TrialName


@transaction
def after_sequence(connection: Connection, run_id: str, after: int, limit: int = PAGE) -> list[ResultRow]:
    keep_to_index_order(connection)
    parameters = {"run": run_id, "after": after, "limit": limit}
    return [ResultRow(*row) for row in connection.execute(_IN_COMMIT_ORDER, parameters)]


@transaction
def after_trial(
    connection: Connection, run_id: str, task: int, sample: int, last_task: int, limit: int = PAGE
) -> list[ResultRow]:
    keep_to_index_order(connection)
    parameters = {"run": run_id, "task": task, "sample": sample, "last": last_task, "limit": limit}
    return [ResultRow(*row) for row in connection.execute(_IN_TASK_ORDER, parameters)]


@transaction
def chosen(connection: Connection, run_id: str, trials: Sequence[tuple[int, int]]) -> list[ResultRow]:
    """Returns the results of those trials, given by task and sample, that have one."""
    keep_to_index_order(connection)
    wanted = {"tasks": [task for task, _ in trials], "samples": [sample for _, sample in trials]}
    return [ResultRow(*row) for row in connection.execute(_CHOSEN, {"run": run_id, **wanted})]


@transaction
def artifacts(connection: Connection, run_id: str, task: int, sample: int) -> dict[str, str | None]:
    row = connection.execute(_ARTIFACTS, (run_id, task, sample)).fetchone()
    return row._asdict() if row else {}


@transaction
def answers(connection: Connection, run_id: str) -> list[tuple[int, int, str]]:
    """Task, sample and artifact of each stored answer, graded or not, in the order of the artifacts."""
    rows = connection.execute(
        "SELECT task, sample, answer FROM trials WHERE run_id = %s AND answer IS NOT NULL ORDER BY answer", (run_id,)
    )
    return [tuple(row) for row in rows]


@transaction
def cached_verdicts(connection: Connection, keys: Sequence[str]) -> dict[str, CacheHit]:
    return {
        row.key: CacheHit(row.verdict, TrialName(run_id=row.run_id, task_id=row.task_id, sample=row.sample))
        for row in connection.execute(_CACHED, (" ".join(keys),))
    }


@transaction
def attempts(
    connection: Connection, run_id: str, after: AttemptKey, last_trial: tuple[int, int], limit: int | None
) -> list[Any]:
    keep_to_index_order(connection)
    bounds = {**after._asdict(), "last_task": last_trial[0], "last_sample": last_trial[1]}
    return connection.execute(_ATTEMPTS, {"run": run_id, "limit": limit, **bounds}).fetchall()
