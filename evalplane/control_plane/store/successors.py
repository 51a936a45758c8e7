"""Hands a run's work over to its successor: the ledger, what is spent of the budget, and the place in the queue."""

from evalplane.control_plane.store.database import Connection, transaction
from evalplane.control_plane.store.result_batches import lock_run
from evalplane.domain.errors import Conflict
from evalplane.domain.runs import Handover, successor_id

_STANDING = """
SELECT cancelled, (SELECT count(*) FROM trials WHERE run_id = runs.id AND answer IS NOT NULL) AS answers,
    EXISTS (SELECT FROM attempts WHERE run_id = runs.id AND outcome IS NULL AND lease_until > now()) AS is_leased
FROM runs WHERE id = %s
"""

# Both runs have the same tasks, but in a different queue order. Whole rows are copied, with any reply that was paid for
# and never committed. A call that is still open will never be settled, and stays charged as reserved.
_COPY_CALLS = """
INSERT INTO model_calls
SELECT copied.* FROM model_calls AS call,
    LATERAL (SELECT task, sample FROM trials WHERE run_id = %(old)s AND position = call.trial LIMIT 1) AS before,
    LATERAL (
        SELECT position FROM trials
        WHERE run_id = %(new)s AND sample >= 0 AND task = before.task AND sample = before.sample LIMIT 1
    ) AS trial,
    LATERAL jsonb_populate_record(call, jsonb_build_object(
        'id', %(new)s::text || call.id, 'run_id', %(new)s::text, 'trial', trial.position, 'attempt', 0, 'endpoint', '',
        'outcome', coalesce(call.outcome, 'abandoned')
    )) AS copied
WHERE call.run_id = %(old)s
"""

# The successor is tied to the reported model name only if it keeps answers from that model.
_COPY_SPENDING = """
INSERT INTO spending
SELECT copied.* FROM spending, LATERAL jsonb_populate_record(spending, jsonb_build_object(
    'run_id', %(new)s::text, 'pause', NULL, 'model', CASE WHEN %(keeps_answers)s THEN spending.model END
)) AS copied
WHERE spending.run_id = %(old)s
"""

_COPY_PLACE = """
UPDATE runs SET (folder, shared_with) = (SELECT folder, shared_with FROM runs WHERE id = %(old)s) WHERE id = %(new)s
"""

_MOVE_CELLS = "UPDATE suite_cells SET run_id = %(new)s WHERE run_id = %(old)s"

_STOP = "UPDATE runs SET obstacle = %s, obstacle_stage = NULL, revision = revision + 1 WHERE id = %s"


def take_over(connection: Connection, handover: Handover) -> None:
    """Performs the handover. Call it in the transaction that creates the successor, so that both are atomic."""
    old, new = handover.run_id, successor_id(handover.run_id)
    lock_run(connection, old)
    standing = connection.execute(_STANDING, (old,)).fetchone()
    if standing is None or standing.cancelled:
        raise Conflict(f"run {old} was cancelled or deleted")
    if standing.is_leased or standing.answers != handover.stored_answers:
        raise Conflict(f"run {old} is being worked on. Stop that, and resume it again.")
    names = {"old": old, "new": new, "keeps_answers": handover.keeps_answers}
    connection.execute("DELETE FROM spending WHERE run_id = %(new)s", names)
    for statement in (_COPY_CALLS, _COPY_SPENDING, _COPY_PLACE, _MOVE_CELLS):
        connection.execute(statement, names)
    retire(connection, old)


def retire(connection: Connection, run_id: str) -> None:
    """Stops the run, so that no server's worker picks it up again."""
    connection.execute(_STOP, (f"run {run_id} goes on as run {successor_id(run_id)}", run_id))


@transaction
def stop(connection: Connection, run_id: str, why: str) -> None:
    connection.execute(_STOP, (why, run_id))


@transaction
def count_answers(connection: Connection, run_id: str) -> int:
    return sum(standing.answers for standing in connection.execute(_STANDING, (run_id,)))


@transaction
def has_answers(connection: Connection, run_id: str) -> bool:
    """Whether any answer is graded or awaits grading. Partial output of a failed attempt does not count."""
    query = """
    SELECT FROM trials WHERE run_id = %(run)s AND answer IS NOT NULL AND (stage = 'grade' OR EXISTS (
        SELECT FROM results WHERE run_id = %(run)s AND trial = position AND status <> 'infra_error'
    )) LIMIT 1
    """
    return bool(connection.execute(query, {"run": run_id}).rowcount)
