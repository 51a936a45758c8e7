"""Reads a whole run, a page at a time: for a copy of it, or for its scores and its count of cut-off replies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from evalplane.control_plane.store.database import Connection, keep_to_index_order, transaction
from evalplane.control_plane.store.results import PAGE
from evalplane.control_plane.store.usage import ROLE_OF_CALL

_ANSWERS = """
SELECT task, sample, answer FROM trials
WHERE run_id = %(run)s AND sample >= 0 AND (task, sample) > (%(task)s, %(sample)s)
    AND answer IS NOT NULL AND (%(all)s OR state <> 'done')
ORDER BY task, sample LIMIT %(limit)s
"""

_CALLS = f"""
SELECT task, sample, (
    SELECT json_agg(json_build_array(
        {ROLE_OF_CALL}, coalesce(outcome, 'abandoned'), input_tokens, output_tokens, is_reserved,
        surcharge_input_tokens, surcharge_output_tokens
    ) ORDER BY started_at, id)
    FROM model_calls WHERE run_id = %(run)s AND trial = position
) AS calls
FROM trials WHERE run_id = %(run)s AND sample >= 0 AND (task, sample) > (%(task)s, %(sample)s)
ORDER BY task, sample LIMIT %(limit)s
"""

_OUTCOMES = """
SELECT task, status, rewards, split_part(answer, ' ', 1) AS answer_pack, split_part(verdict, ' ', 1) AS verdict_pack,
    count(*) AS trials
FROM trials, LATERAL (SELECT * FROM results WHERE run_id = %(run)s AND trial = position LIMIT 1) AS result
WHERE trials.run_id = %(run)s AND sample >= 0 AND task BETWEEN %(first)s AND %(last)s
GROUP BY 1, 2, 3, 4, 5
"""

_SAVE_CUT_OFF_COUNT = """
INSERT INTO cut_off_counts SELECT id, %(sequence)s, %(reopened)s, %(trials)s FROM runs WHERE id = %(run)s FOR KEY SHARE
ON CONFLICT (run_id) DO UPDATE SET sequence = excluded.sequence, reopened = excluded.reopened, trials = excluded.trials
WHERE (excluded.reopened, excluded.sequence) > (cut_off_counts.reopened, cut_off_counts.sequence)
"""


class CutOffCount(NamedTuple):
    sequence: int
    reopened: int
    trials: int


@transaction
def outcomes(connection: Connection, run_id: str, first_task: int, last_task: int) -> list[Any]:
    keep_to_index_order(connection)
    return connection.execute(_OUTCOMES, {"run": run_id, "first": first_task, "last": last_task}).fetchall()


@transaction
def answers_after(connection: Connection, run_id: str, task: int, sample: int, *, only_pending: bool) -> list[Any]:
    keep_to_index_order(connection)
    parameters = {"run": run_id, "task": task, "sample": sample, "all": not only_pending, "limit": PAGE}
    return connection.execute(_ANSWERS, parameters).fetchall()


@transaction
def calls_after(connection: Connection, run_id: str, task: int, sample: int) -> list[Any]:
    """Returns a page of model calls, with one row for each trial."""
    keep_to_index_order(connection)
    return connection.execute(_CALLS, {"run": run_id, "task": task, "sample": sample, "limit": PAGE}).fetchall()


@transaction
def spending(connection: Connection, run_id: str) -> Any:
    query = "SELECT *, EXISTS (SELECT FROM model_calls WHERE run_id = %s) AS has_calls FROM spending WHERE run_id = %s"
    return connection.execute(query, (run_id, run_id)).fetchone()


@transaction
def file_sizes(connection: Connection, digests: Sequence[str]) -> dict[str, int]:
    rows = connection.execute("SELECT digest, size FROM files WHERE digest = ANY (%s)", (list(digests),))
    return {row.digest: row.size for row in rows}


@transaction
def cut_off_count(connection: Connection, run_id: str, reopened: int) -> CutOffCount:
    """Returns the cached count, or zero if errors were retried since, as the old count may include those trials."""
    query = "SELECT sequence, reopened, trials FROM cut_off_counts WHERE run_id = %s AND reopened = %s"
    row = connection.execute(query, (run_id, reopened)).fetchone()
    return CutOffCount(*row) if row else CutOffCount(0, reopened, 0)


@transaction
def save_cut_off_count(connection: Connection, run_id: str, count: CutOffCount) -> None:
    connection.execute(_SAVE_CUT_OFF_COUNT, {"run": run_id, **count._asdict()})
