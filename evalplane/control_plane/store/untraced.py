"""Finished trials whose spans have not been sent yet."""

from typing import Any, NamedTuple

from evalplane.control_plane.store.database import Connection, keep_to_index_order, transaction
from evalplane.control_plane.store.result_batches import NEXT_RESULTS

_PAGE = 500

# The one-hour limit keeps a server from sending its whole history when tracing is turned on later.
_NEXT_RUN = """
SELECT id, owner, manifest, cancelled, traced_sequence, last_sequence,
    extract(epoch FROM created_at)::float8 AS start, extract(epoch FROM finished_at)::float8 AS end
FROM runs WHERE traced_sequence < last_sequence AND CASE WHEN %(run)s::text IS NOT NULL
    THEN id = %(run)s OR id IN (SELECT run_id FROM suite_cells WHERE suite_id = %(run)s)
    ELSE owner IS NOT NULL AND coalesce(finished_at, now()) > now() - interval '1 hour' END
ORDER BY last_sequence - traced_sequence LIMIT 1
"""

_TRIALS = f"""
SELECT sequence, status, reason, cached, sample, task_id, extract(epoch FROM now())::float8 AS now,
    replace(trace_id_of(%(run)s, trial, counts_after)::text, '-', '') AS trace_id, (
        SELECT coalesce(json_agg(json_build_object(
            'token', token, 'stage', stage, 'outcome', outcome, 'error', error, 'worker', worker_id,
            'start', extract(epoch FROM started_at), 'end', extract(epoch FROM ended_at)
        ) ORDER BY token), '[]') FROM attempts WHERE run_id = %(run)s AND trial = results.trial AND token > counts_after
    ) AS attempts
FROM {NEXT_RESULTS},
    LATERAL (SELECT task, sample, counts_after FROM trials WHERE run_id = %(run)s AND position = trial LIMIT 1)
        AS located,
    LATERAL (SELECT task_id FROM tasks WHERE run_id = %(run)s AND position = task LIMIT 1) AS named
WHERE sequence <= %(last)s ORDER BY sequence
"""


class Untraced(NamedTuple):
    run: Any
    trials: list[Any]
    ends_run: bool


@transaction
def take(connection: Connection, only_run: str | None) -> Untraced | None:
    """Claims the next page of trials, so that no other process sends them."""
    run = connection.execute(_NEXT_RUN, {"run": only_run}).fetchone()
    if not run:
        return None
    keep_to_index_order(connection)
    bounds = {"run": run.id, "after": run.traced_sequence, "last": run.last_sequence, "limit": _PAGE}
    trials = connection.execute(_TRIALS, bounds).fetchall()
    reached = trials[-1].sequence if len(trials) == _PAGE else run.last_sequence
    advance = "UPDATE runs SET traced_sequence = %s WHERE id = %s AND traced_sequence = %s"
    if not connection.execute(advance, (reached, run.id, run.traced_sequence)).rowcount:
        return Untraced(run, [], False)
    return Untraced(run, trials, reached == run.last_sequence and run.end is not None)
