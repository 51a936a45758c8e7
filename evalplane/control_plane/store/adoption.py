"""Imports trials that were finished elsewhere. Only this run trusts them: they never enter the verdict cache."""

import io
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from evalplane.control_plane.store import inherited_calls
from evalplane.control_plane.store.commits import storable
from evalplane.control_plane.store.database import Connection, transaction
from evalplane.control_plane.store.inherited_calls import ELSEWHERE
from evalplane.control_plane.store.leases import array_text
from evalplane.control_plane.store.result_batches import ResultBatch, lock_run
from evalplane.domain.calls import CallRow, recorded_calls
from evalplane.domain.failures import Status
from evalplane.domain.runs import Run
from evalplane.domain.trials import Answer, TrialRecord


class Adopted(NamedTuple):
    task: int
    sample: int
    answer: str | None  # None keeps the trial's current answer
    verdict: str | None
    record: TrialRecord | None  # None for an answer that has yet to be graded
    task_id: str
    content: Answer | None


_OPEN = """
SELECT number - 1 AS number, position, stage
FROM unnest(%(tasks)s::integer[], %(samples)s::integer[]) WITH ORDINALITY AS given (task, sample, number), LATERAL (
    SELECT position, stage, state FROM trials
    WHERE run_id = %(run)s AND sample >= 0 AND task = given.task AND sample = given.sample
    LIMIT 1 FOR NO KEY UPDATE
) AS located
WHERE state IN ('pending', 'waiting')
"""

# A random grade key keeps an imported verdict from being shared with other trials.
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
        trial integer, number integer, status text, reason text, rewards jsonb, verdict text, cached boolean,
        graded_as jsonb)
), attempted AS (
    INSERT INTO attempts (run_id, trial, stage, worker_id, lease_until, ended_at, outcome, trace_id)
    SELECT %(run)s, trial, 'grade', %(worker)s, now(), now(), 'committed', trace_id_of(%(run)s, trial, 0) FROM given
), written AS (
    INSERT INTO results (run_id, trial, batch, place, status, reason, rewards, verdict, cached, graded_as)
    SELECT %(run)s, trial, %(batch)s, %(placed)s + number, status, reason, rewards, verdict, cached, graded_as
    FROM given RETURNING status
)
"""

# Requeues one of each group of waiting duplicates, since the trial that they waited for may have been imported alone.
_FREE_TWINS = """
UPDATE trials SET state = 'pending' WHERE run_id = %(run)s AND position = ANY (ARRAY(
    SELECT min(position) FROM trials WHERE run_id = %(run)s AND state <> 'done' AND grade_key IS NOT NULL
    GROUP BY grade_key HAVING bool_and(state = 'waiting')
))
"""


@transaction
def adopt(connection: Connection, run: Run, batch: Sequence[Adopted]) -> int:
    """Imports a batch, skipping trials that are done or leased here. Returns how many verdicts were imported."""
    run_id = run.id
    lock_run(connection, run_id)
    names = {
        "tasks": array_text(adopted.task for adopted in batch),
        "samples": array_text(adopted.sample for adopted in batch),
    }
    rows = connection.execute(_OPEN, {"run": run_id, **names})
    taken = {row.position: batch[row.number] for row in rows if batch[row.number].record or row.stage == "solve"}
    given = {trial: ("done" if adopted.record else "pending", adopted.answer) for trial, adopted in taken.items()}
    connection.execute(_ADVANCE, {"run": run_id, "given": json.dumps(given), "trials": array_text(taken)})
    done = [(trial, adopted.verdict, adopted.record) for trial, adopted in taken.items() if adopted.record]
    results = [_result(number, *fields) for number, fields in enumerate(done, start=1)]
    written = ResultBatch(connection, run_id)
    written.write(_RESULTS, worker=ELSEWHERE, rows=json.dumps(results))
    if run.manifest.solver.model or any(adopted.content and adopted.content.calls for adopted in taken.values()):
        _add_calls(connection, run, taken.values())
    if any(record.verdict.status is Status.CANCELLED for *_, record in done):
        connection.execute("UPDATE runs SET cancelled = true WHERE id = %s", (run_id,))
    written.publish()
    return len(results)


@transaction
def free_twins(connection: Connection, run_id: str) -> None:
    lock_run(connection, run_id)
    connection.execute(_FREE_TWINS, {"run": run_id})


def _result(number: int, trial: int, artifact: str | None, record: TrialRecord) -> dict[str, Any]:
    origin = record.graded_as
    return {
        "trial": trial,
        "number": number,
        "status": record.verdict.status,
        "reason": storable(record.verdict.reason),
        "rewards": {storable(name): value for name, value in record.verdict.rewards.items()},
        "verdict": artifact,
        "cached": record.cached,
        "graded_as": origin
        and {**dict(origin), "run_id": storable(origin.run_id), "task_id": storable(origin.task_id)},
    }


def _add_calls(connection: Connection, run: Run, taken: Iterable[Adopted]) -> None:
    """Adds the trials' model calls to the ledger. They count against the budget, unless the run is a regrade."""
    calls: list[CallRow] = []
    model = None
    for trial in taken:
        if trial.content:
            verdict = trial.record.verdict if trial.record else None
            calls += recorded_calls(trial.task_id, trial.sample, trial.content, verdict, run.manifest.models)
            model = model or next((call.reply.model for call in trial.content.calls if call.reply.model), None)
    batches = io.BytesIO()
    inherited_calls.write_batches(batches, calls, size=len(calls))  # `only_new` must see each trial only once.
    inherited_calls.add(connection, run.id, batches, model, charge=run.manifest.solver.asks_model, only_new=True)
