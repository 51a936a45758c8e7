"""Imports the answers and verdicts that a run produced on another machine."""

from collections.abc import Iterable
from itertools import islice

from evalplane.control_plane.artifacts import run_scope, scope_prefix
from evalplane.control_plane.object_holds import holding
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import adoption, leases, runs
from evalplane.control_plane.store.adoption import Adopted
from evalplane.control_plane.store.inherited_calls import ELSEWHERE
from evalplane.domain.runs import Run
from evalplane.domain.trials import Answer, TrialRecord, WorkerFacts

_TRIALS_AT_ONCE = 2048
# Each imported verdict gets an attempt by this placeholder worker, which records its origin.
_ANOTHER_MACHINE = WorkerFacts(
    host="another machine",
    process="",
    version="",
    kernel="unknown",
    machine="",
    tier=None,
    proof={"origin": "taken from a run folder or a bundle, and not graded here"},
    enforced_by={},
)


def adopt(storage: Storage, run: Run, slots: Iterable[tuple[str, int, Answer | None, TrialRecord | None]]) -> int:
    """Imports the trials and returns how many verdicts were new. Idempotent, so it can be rerun after a crash."""
    positions = {task.task_id: position for position, task in enumerate(runs.tasks(storage.database, run.id))}
    has_answers, scope, taken = bool(run.manifest.solver.answers_digest), run_scope(run.id), 0
    wanted = (
        (task_id, sample, answer, None if has_answers else answer, record)
        for task_id, sample, answer, record in slots
        if record or (answer and not has_answers)
    )
    leases.register_worker(storage.database, ELSEWHERE, _ANOTHER_MACHINE)
    try:
        with holding(storage) as hold:
            hold.add(scope_prefix(scope))
            while batch := list(islice(wanted, _TRIALS_AT_ONCE)):
                parts = [part for *_, answer, record in batch for part in (answer, record and record.verdict) if part]
                refs = map(str, storage.artifacts.put(scope, (part.to_bytes() for part in parts)))
                rows = [
                    Adopted(
                        task=positions[task_id],
                        sample=sample,
                        answer=next(refs) if to_store else None,
                        verdict=next(refs) if record else None,
                        record=record,
                        task_id=task_id,
                        content=answer,
                    )
                    for task_id, sample, answer, to_store, record in batch
                ]
                taken += adoption.adopt(hold.fenced, run, rows)
    finally:
        adoption.free_twins(storage.database, run.id)
    return taken
