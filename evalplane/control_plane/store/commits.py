"""Ends attempts and writes results, exactly once. This is the trial state machine.

    pending -> leased -> done                 a verdict, or too many setbacks
                      -> pending              a setback, or an answer that is next to be graded
                      -> waiting -> done      an answer whose program another trial is graded for
    done -> pending                           `infra_error` only, and only when the user asks

Commits to one run take turns only for their last steps. That keeps a trial from starting to wait just after its twin (a
trial with the same program) has finished. `result_batches` has the locks.

A batch is matched to its rows by JSON look-ups, never by a join. The planner assumes that a new run has a row or
two, and would compare every row with every other.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from evalplane.control_plane.store.database import Connection, Database, transaction
from evalplane.control_plane.store.leases import array_text, expired
from evalplane.control_plane.store.result_batches import ResultBatch, lock_run, share_run, take_turn
from evalplane.domain.failures import Setback, Status, is_spent, retry_delay
from evalplane.domain.text import printable, shorten
from evalplane.domain.trials import TrialName, Verdict
from evalplane.telemetry import instruments
from evalplane.telemetry.instruments import SpanId
from evalplane.telemetry.logs import warn


class Solved(NamedTuple):
    token: int
    answer: str
    grade_key: str


class Graded(NamedTuple):
    token: int
    verdict: Verdict
    artifact: str
    cached_from: TrialName | None = None
    answer: str | None = None  # set when one attempt both solved and graded


class Failed(NamedTuple):
    token: int
    setback: Setback
    error: str


Ending = Solved | Graded | Failed

_GRACE_AFTER_A_RESTART_SECONDS = 5.0

# `run_id || ''` rules out the indexes on run_id, so that the planner uses the index on the token.
_CLOSE_ATTEMPTS = """
UPDATE attempts SET ended_at = now(), outcome = coalesce(%(failures)s::jsonb -> token::text ->> 0, 'committed'),
    error = %(failures)s::jsonb -> token::text ->> 1
WHERE token = ANY (%(tokens)s::bigint[]) AND run_id || '' = %(run)s AND ended_at IS NULL
RETURNING token, trial, CASE WHEN outcome <> 'committed' THEN trace_id END AS trace_id
"""

_COUNT_SETBACKS = """
SELECT trial, outcome, count(*) AS times FROM attempts
WHERE run_id = %(run)s AND trial = ANY (%(trials)s::integer[])
    AND token > (SELECT counts_after FROM trials WHERE run_id = %(run)s AND position = trial)
GROUP BY trial, outcome
"""

_REQUEUE = """
UPDATE trials SET state = 'pending', not_before = now() + make_interval(secs => %s), losses = %s
WHERE run_id = %s AND position = %s
"""

# The first trial with a program is graded, and later ones wait for it.
_ADVANCE = """
WITH leaders AS MATERIALIZED (
    SELECT jsonb_object_agg(trial, true) AS trials FROM (
        SELECT value ->> 1 AS grade_key, min(key::integer) AS trial FROM jsonb_each(%(answers)s::jsonb) GROUP BY 1
    ) AS firsts
    WHERE (
        SELECT 1 FROM trials WHERE run_id = %(run)s AND was_solved AND grade_key = firsts.grade_key LIMIT 1
    ) IS NULL
)
UPDATE trials SET stage = 'grade', was_solved = true, not_before = NULL,
    answer = %(answers)s::jsonb -> position::text ->> 0, grade_key = %(answers)s::jsonb -> position::text ->> 1,
    state = CASE WHEN (SELECT trials FROM leaders) ? position::text THEN 'pending' ELSE 'waiting' END
WHERE run_id = %(run)s AND position = ANY (%(trials)s::integer[])
"""

# The stage is left unchanged, so that a retry after an error starts again from solving.
_KEEP_ANSWERS = """
UPDATE trials SET answer = %(answers)s::jsonb ->> position::text
WHERE run_id = %(run)s AND position = ANY (%(trials)s::integer[])
"""

_WRITE_RESULTS = """
WITH finished AS (
    UPDATE trials SET state = 'done' WHERE run_id = %(run)s AND position = ANY (%(trials)s::integer[])
    RETURNING position, grade_key
), written AS (
    INSERT INTO results (run_id, trial, batch, place, status, reason, rewards, verdict, cache_key, cached, graded_as)
    SELECT %(run)s, position, %(batch)s, %(placed)s + row_number() OVER (ORDER BY position), status, reason, rewards,
        verdict, CASE WHEN earned THEN grade_key END, graded_as IS NOT NULL, graded_as
    FROM finished, jsonb_to_record(%(results)s::jsonb -> position::text)
        AS given (status text, reason text, rewards jsonb, verdict text, earned boolean, graded_as jsonb)
    RETURNING status
)
"""

_HAS_SOLVED = "SELECT FROM trials WHERE run_id = %s AND was_solved ORDER BY grade_key LIMIT 1"

# For each grade key in the batch: once one trial has a result, copy it to all the trials that wait on that key.
_SETTLE_TWINS = """
WITH batch AS MATERIALIZED (
    SELECT grade_key, position AS trial, task, sample, state FROM trials
    WHERE run_id = %(run)s AND position = ANY (%(trials)s::integer[]) AND (
        SELECT grade_key FROM trials WHERE run_id = %(run)s AND state = 'waiting' ORDER BY grade_key LIMIT 1
    ) IS NOT NULL
), earned AS MATERIALIZED (
    SELECT DISTINCT ON (grade_key) * FROM (
        SELECT grade_key, trial, task, sample FROM batch WHERE state = 'done'
        UNION ALL
        SELECT grade_key, twin.* FROM (SELECT DISTINCT grade_key FROM batch WHERE state = 'waiting') AS keys, LATERAL (
            SELECT position, task, sample FROM trials
            WHERE run_id = %(run)s AND was_solved AND grade_key = keys.grade_key AND state = 'done' LIMIT 1
        ) AS twin
    ) AS done WHERE grade_key IS NOT NULL
), finished AS (
    UPDATE trials SET state = 'done'
    WHERE run_id = %(run)s AND state = 'waiting' AND grade_key = ANY (ARRAY(SELECT grade_key FROM earned))
    RETURNING position, (SELECT jsonb_object_agg(grade_key, to_jsonb(earned)) FROM earned) -> grade_key AS leader
), written AS (
    INSERT INTO results (run_id, trial, batch, place, status, reason, rewards, verdict, cached, graded_as)
    SELECT %(run)s, finished.position, %(batch)s, %(placed)s + row_number() OVER (ORDER BY finished.position),
        status, reason, rewards, verdict, cached,
        coalesce(graded_as, jsonb_build_object('run_id', %(run)s::text, 'task_id', task_id, 'sample', sample))
    FROM finished, jsonb_to_record(leader) AS twin (trial integer, task integer, sample integer),
        LATERAL (SELECT * FROM results WHERE run_id = %(run)s AND trial = twin.trial LIMIT 1) AS result,
        LATERAL (SELECT task_id FROM tasks WHERE run_id = %(run)s AND position = twin.task LIMIT 1) AS task
    RETURNING status
)
"""

_END_REST = """
WITH finished AS (
    UPDATE trials SET state = 'done' WHERE run_id = %(run)s AND state <> 'done' RETURNING position
), written AS (
    INSERT INTO results (run_id, trial, batch, place, status, reason, rewards, cached)
    SELECT %(run)s, position, %(batch)s, %(placed)s + row_number() OVER (ORDER BY position), %(status)s, %(reason)s,
        '{}', false
    FROM finished RETURNING status
)
"""

_FORGET_REPLIES = "UPDATE model_calls SET answer = NULL WHERE run_id = %s AND trial = ANY (%s) AND answer IS NOT NULL"

# Among trials with the same program, the first is graded and the others wait for its result.
_REOPEN_ERRORS = """
WITH removed AS (
    DELETE FROM results WHERE run_id = %(run)s AND status = 'infra_error' RETURNING trial
), leaders AS (
    SELECT min(position) FROM trials WHERE run_id = %(run)s AND position = ANY (ARRAY(SELECT trial FROM removed))
    GROUP BY coalesce(grade_key, position::text)
)
UPDATE trials SET state = CASE WHEN position IN (SELECT * FROM leaders) THEN 'pending' ELSE 'waiting' END,
    not_before = NULL, losses = 0, counts_after = (SELECT coalesce(max(token), 0) FROM attempts)
WHERE run_id = %(run)s AND position = ANY (ARRAY(SELECT trial FROM removed))
"""


@transaction
def commit(connection: Connection, run_id: str, endings: Sequence[Ending]) -> int:
    """Commits the endings, whose artifacts must already be stored. Returns how many fencing tokens were valid."""
    share_run(connection, run_id)
    accepted = _close_attempts(connection, run_id, endings)
    results = {trial: _result(ending) for trial, ending in accepted.items() if isinstance(ending, Graded)}
    results |= _retry_or_give_up(connection, run_id, {t: e for t, e in accepted.items() if isinstance(e, Failed)})
    answers = {
        trial: (ending.answer, ending.grade_key) for trial, ending in accepted.items() if isinstance(ending, Solved)
    }
    if answers:
        connection.execute(_FORGET_REPLIES, (run_id, list(answers)))
    kept = {trial: ending.answer for trial, ending in accepted.items() if isinstance(ending, Graded) and ending.answer}
    if kept:
        connection.execute(_KEEP_ANSWERS, {"run": run_id, "answers": json.dumps(kept), "trials": array_text(kept)})
    verdicts = {trial: ending.verdict for trial, ending in accepted.items() if isinstance(ending, Graded)}
    settled = [trial for trial, verdict in verdicts.items() if verdict.recorded or verdict.traces]
    if settled:
        connection.execute(_FORGET_REPLIES, (run_id, settled))
    batch = ResultBatch(connection, run_id)
    if results:
        batch.write(_WRITE_RESULTS, results=json.dumps(results), trials=array_text(results))
    if results or answers:
        # Where all answers were given at the start, no trial can begin to wait, and twins are settled side by side.
        if answers or connection.execute(_HAS_SOLVED, (run_id,)).rowcount:
            take_turn(connection, run_id)
        if answers:
            connection.execute(_ADVANCE, {"run": run_id, "answers": json.dumps(answers), "trials": array_text(answers)})
        batch.write(_SETTLE_TWINS, trials=array_text(accepted))
        batch.publish()
    return len(accepted)


def take_back_expired(database: Database, run_id: str) -> None:
    tokens = expired(database, run_id, _GRACE_AFTER_A_RESTART_SECONDS)
    take_back(database, run_id, tokens, Setback.LOST, "the lease ran out")


def take_back_from_dead(database: Database, tokens_by_run: Mapping[str, Iterable[int]]) -> None:
    """Releases a dead process's leases without waiting for them to expire."""
    for run_id, tokens in tokens_by_run.items():
        take_back(database, run_id, tokens, Setback.LOST, "the worker died")


def take_back(database: Database, run_id: str, tokens: Iterable[int], setback: Setback, why: str) -> None:
    """Ends other workers' attempts. If such a worker is still alive, its stale fencing token blocks its commit."""
    endings = [Failed(token, setback, why) for token in tokens]
    if endings:
        commit(database, run_id, endings)


@transaction
def cancel(connection: Connection, run_id: str) -> None:
    if _end_rest(connection, run_id, Status.CANCELLED, "the run was cancelled"):
        connection.execute("UPDATE runs SET cancelled = true WHERE id = %s", (run_id,))


@transaction
def skip_rest(connection: Connection, run_id: str) -> None:
    _end_rest(connection, run_id, Status.SKIPPED, "the run was decided without this trial")


def _end_rest(connection: Connection, run_id: str, status: Status, reason: str) -> bool:
    """Gives every open trial this status, and returns whether there was one."""
    lock_run(connection, run_id)
    batch = ResultBatch(connection, run_id)
    batch.write(_END_REST, status=status.value, reason=reason)
    if batch.size:
        connection.execute(
            "UPDATE attempts SET ended_at = now(), outcome = 'cancelled' WHERE run_id = %s AND outcome IS NULL",
            (run_id,),
        )
        batch.publish()
    return batch.size > 0


@transaction
def reopen_errors(connection: Connection, run_id: str) -> None:
    """Requeues the `infra_error` trials. Their attempts and any stored answers are kept."""
    lock_run(connection, run_id)
    reopened = connection.execute(_REOPEN_ERRORS, {"run": run_id}).rowcount
    if reopened:
        connection.execute(
            "UPDATE runs SET committed = committed - %s, counts = counts - 'infra_error', "
            "finished_at = NULL WHERE id = %s",
            (reopened, run_id),
        )


def _close_attempts(connection: Connection, run_id: str, endings: Sequence[Ending]) -> dict[int, Ending]:
    """Checks the fencing tokens: returns, by trial, only the endings whose attempts were still open."""
    by_token = {ending.token: ending for ending in endings}
    failures = {
        ending.token: (ending.setback, storable(ending.error))
        for ending in by_token.values()
        if isinstance(ending, Failed)
    }
    parameters = {"run": run_id, "failures": json.dumps(failures), "tokens": array_text(by_token)}
    accepted = {}
    for token, trial, trace_id in connection.execute(_CLOSE_ATTEMPTS, parameters):
        accepted[trial] = ending = by_token[token]
        if isinstance(ending, Failed) and ending.setback is not Setback.RELEASED:
            attempt = SpanId.for_attempt(trace_id.hex, token)
            warn("attempt failed", span=attempt, run_id=run_id, outcome=ending.setback, error=storable(ending.error))
    return accepted


def _retry_or_give_up(connection: Connection, run_id: str, failed: dict[int, Failed]) -> dict[int, dict[str, Any]]:
    if not failed:
        return {}
    times = {
        (row.trial, row.outcome): row.times
        for row in connection.execute(_COUNT_SETBACKS, {"run": run_id, "trials": array_text(failed)})
    }
    results, requeued = {}, []
    for trial, (_, setback, error) in failed.items():
        count = times[trial, setback]
        if is_spent(setback, count):
            reason = storable(error.partition("\n")[0])
            results[trial] = {"status": Status.INFRA_ERROR, "reason": reason, "rewards": {}}
        else:
            requeued.append((retry_delay(setback, count), times.get((trial, Setback.LOST), 0), run_id, trial))
            instruments.RETRIES.record(1, cause=setback)
    connection.cursor().executemany(_REQUEUE, requeued)
    return results


def _result(graded: Graded) -> dict[str, Any]:
    return {
        "status": graded.verdict.status,
        "reason": storable(graded.verdict.reason),
        "rewards": graded.verdict.rewards,
        "verdict": graded.artifact,
        "earned": graded.cached_from is None and graded.verdict.status.is_capability,
        "graded_as": graded.cached_from and graded.cached_from.model_dump(),
    }


def storable(text: str) -> str:
    return printable(shorten(text, 8000), keep="\n")
