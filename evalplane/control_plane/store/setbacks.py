"""Summarises a run's failed attempts."""

from evalplane.control_plane.store.database import Connection, transaction
from evalplane.domain.failures import SETBACK_LIMITS, Status
from evalplane.domain.report import Setbacks

_SETBACKS = """
WITH failed AS MATERIALIZED (
    SELECT trial, outcome, token < (
        SELECT max(token)
        FROM (SELECT token FROM attempts WHERE run_id = %(run)s AND trial = attempt.trial OFFSET 0) AS own
    ) AS was_retried,
    (SELECT status = ANY (%(judged)s) FROM results WHERE run_id = %(run)s AND trial = attempt.trial) AS was_judged
    FROM attempts AS attempt WHERE run_id = %(run)s AND outcome = ANY (%(outcomes)s)
)
SELECT outcome, count(*) AS attempts, count(*) FILTER (WHERE was_retried) AS retries,
    (SELECT count(DISTINCT trial) FROM failed WHERE was_judged) AS recovered
FROM failed GROUP BY outcome ORDER BY outcome
"""

_FAULTS = """
SELECT count(*) AS faults FROM attempts
WHERE run_id = %(run)s AND trial = %(trial)s AND outcome = 'fault' AND starts_with(error, %(start)s)
    AND token > (SELECT counts_after FROM trials WHERE run_id = %(run)s AND position = %(trial)s)
"""


@transaction
def count(connection: Connection, run_id: str) -> Setbacks:
    judged = [status.value for status in Status if status.is_capability]
    outcomes = [setback.value for setback in SETBACK_LIMITS]
    rows = connection.execute(_SETBACKS, {"run": run_id, "judged": judged, "outcomes": outcomes}).fetchall()
    return Setbacks(
        by_outcome={row.outcome: row.attempts for row in rows},
        retries=sum(row.retries for row in rows),
        recovered=rows[0].recovered if rows else 0,
    )


@transaction
def count_faults(connection: Connection, run_id: str, trial: int, starting_with: str) -> int:
    """Counts the faults that still count against the trial and whose message starts with `starting_with`."""
    parameters = {"run": run_id, "trial": trial, "start": starting_with}
    return int(connection.execute(_FAULTS, parameters).fetchall()[0].faults)
