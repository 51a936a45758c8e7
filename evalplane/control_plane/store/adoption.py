"""Takes in trials that were finished elsewhere. Only this run believes them: they never enter the verdict cache."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from evalplane.control_plane.store.commits import LOCK_RUN, storable, tally
from evalplane.control_plane.store.database import Connection, transaction
from evalplane.control_plane.store.leases import array_text
from evalplane.domain.failures import Status
from evalplane.domain.trials import TrialRecord


class Adopted(NamedTuple):
    task: int
    sample: int
    answer: str | None  # None leaves the trial the one that it has
    verdict: str | None
    record: TrialRecord | None  # None for an answer that has yet to be graded


_OPEN = """
SELECT number - 1 AS number, position, stage
FROM unnest(%(tasks)s::integer[], %(samples)s::integer[]) WITH ORDINALITY AS given (task, sample, number), LATERAL (
    SELECT position, stage, state FROM trials
    WHERE run_id = %(run)s AND sample >= 0 AND task = given.task AND sample = given.sample
    LIMIT 1 FOR NO KEY UPDATE
) AS one
WHERE state IN ('pending', 'waiting')
"""

# With a key of its own, no other trial is given its verdict.
_ADVANCE = """
UPDATE trials SET state = %(given)s::jsonb -> position::text ->> 0,
    answer = coalesce(%(given)s::jsonb -> position::text ->> 1, answer),
    stage = CASE WHEN coalesce(%(given)s::jsonb -> position::text ->> 1, answer) IS NULL THEN stage ELSE 'grade' END,
    grade_key = encode(sha256(convert_to(gen_random_uuid()::text, 'UTF8')), 'hex')
WHERE run_id = %(run)s AND position = ANY (%(trials)s::integer[])
"""

_RESULTS = """
WITH given AS (
    SELECT * FROM jsonb_to_recordset(%(rows)s::jsonb) AS given (
        trial integer, sequence integer, status text, reason text, rewards jsonb, verdict text, cached boolean,
        graded_as jsonb)
), attempted AS (
    INSERT INTO attempts (run_id, trial, stage, worker_id, lease_until, ended_at, outcome, trace_id)
    SELECT %(run)s, trial, 'grade', %(worker)s, now(), now(), 'committed', trace_id_of(%(run)s, trial, 0) FROM given
)
INSERT INTO results (run_id, trial, sequence, status, reason, rewards, verdict, cached, graded_as)
SELECT %(run)s, trial, sequence, status, reason, rewards, verdict, cached, graded_as FROM given
"""

# What was paid for counts against the budget here too.
_CALLS = """
WITH added AS (
    INSERT INTO model_calls (
        id, run_id, trial, attempt, worker_id, endpoint, started_at, ended_at, input_tokens, output_tokens, is_reserved,
        outcome)
    SELECT gen_random_uuid(), %(run)s, trial, 0, %(worker)s, '', 0, 0, input_tokens, output_tokens, false, 'ok'
    FROM jsonb_to_recordset(%(rows)s::jsonb) AS given (trial integer, input_tokens integer, output_tokens integer)
    RETURNING input_tokens, output_tokens
)
UPDATE spending SET input_tokens = input_tokens + (SELECT sum(added.input_tokens) FROM added),
    output_tokens = output_tokens + (SELECT sum(added.output_tokens) FROM added), model = coalesce(model, %(model)s)
WHERE run_id = %(run)s
"""

# The trial that they waited for may have been taken in without them.
_FREE_TWINS = """
UPDATE trials SET state = 'pending' WHERE run_id = %(run)s AND position = ANY (ARRAY(
    SELECT min(position) FROM trials WHERE run_id = %(run)s AND state <> 'done' AND grade_key IS NOT NULL
    GROUP BY grade_key HAVING bool_and(state = 'waiting')
))
"""

_MOST_TOKENS = (1 << 31) - 1


@transaction
def adopt(connection: Connection, run_id: str, worker_id: str, batch: Sequence[Adopted]) -> int:
    """Trials that are done or under way here stay as they are. Returns how many verdicts were taken in."""
    if (run := connection.execute(LOCK_RUN, (run_id,)).fetchone()) is None:
        return 0
    before = run.last_sequence
    names = {"tasks": array_text(one.task for one in batch), "samples": array_text(one.sample for one in batch)}
    rows = connection.execute(_OPEN, {"run": run_id, **names})
    taken = {row.position: batch[row.number] for row in rows if batch[row.number].record or row.stage == "solve"}
    given = {trial: ("done" if one.record else "pending", one.answer) for trial, one in taken.items()}
    connection.execute(_ADVANCE, {"run": run_id, "given": json.dumps(given), "trials": array_text(taken)})
    done = [(trial, one.verdict, one.record) for trial, one in taken.items() if one.record]
    results = [_result(before + number, *one) for number, one in enumerate(done, start=1)]
    connection.execute(_RESULTS, {"run": run_id, "worker": worker_id, "rows": json.dumps(results)})
    _charge(connection, run_id, worker_id, [(trial, record) for trial, _, record in done])
    if any(record.verdict.status is Status.CANCELLED for *_, record in done):
        connection.execute("UPDATE runs SET cancelled = true WHERE id = %s", (run_id,))
    tally(connection, run_id, before, before + len(results))
    return len(results)


@transaction
def free_twins(connection: Connection, run_id: str) -> None:
    connection.execute(LOCK_RUN, (run_id,))
    connection.execute(_FREE_TWINS, {"run": run_id})


def _result(sequence: int, trial: int, artifact: str | None, record: TrialRecord) -> dict[str, Any]:
    origin = record.graded_as
    return {
        "trial": trial,
        "sequence": sequence,
        "status": record.verdict.status,
        "reason": storable(record.verdict.reason),
        "rewards": {storable(name): value for name, value in record.verdict.rewards.items()},
        "verdict": artifact,
        "cached": record.cached,
        "graded_as": origin
        and {**dict(origin), "run_id": storable(origin.run_id), "task_id": storable(origin.task_id)},
    }


def _charge(connection: Connection, run_id: str, worker_id: str, done: Sequence[tuple[int, TrialRecord]]) -> None:
    replies = [(trial, call.reply) for trial, record in done if record.answer for call in record.answer.calls]
    rows = [
        {"trial": trial, "input_tokens": 0, "output_tokens": 0}
        | {name: max(0, min(_MOST_TOKENS, tokens)) for name, tokens in reply.usage or ()}
        for trial, reply in replies
    ]
    if rows:
        model = next((storable(reply.model) for _, reply in replies if reply.model), None)
        connection.execute(_CALLS, {"run": run_id, "worker": worker_id, "rows": json.dumps(rows), "model": model})
