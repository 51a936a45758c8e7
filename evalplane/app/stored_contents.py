"""Reads a stored run's full contents, for a bundle or a folder."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, BinaryIO

from evalplane.app.follow import load_run_taskset
from evalplane.app.graders import has_other_grader
from evalplane.control_plane.artifacts import Ref
from evalplane.control_plane.files import open_file
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import contents
from evalplane.domain.backend import Backend
from evalplane.domain.calls import CallRow
from evalplane.domain.interface import Description
from evalplane.domain.runs import Run
from evalplane.domain.trials import Answer, Attempt, Task
from evalplane.reports.bundles.contents import Listed, Slot
from evalplane.reports.bundles.rows import OtherRoles

_DIGEST = re.compile(rb"[0-9a-f]{64}")
_FIRST_NOTES = frozenset(["float_digits", "float_tolerated", "from_artifacts"])  # those of version 0.1


class StoredContents:
    has_attempts = True

    def __init__(self, backend: Backend, storage: Storage, run: Run) -> None:
        self._backend, self._storage, self.run = backend, storage, run
        self._planned = backend.trials_per_task(run.id)
        self._task_ids = list(self._planned)

    @cached_property
    def tasks(self) -> list[Listed]:
        return [
            Listed(task.id, task.digest, self._planned[task.id], _own_files(task), task.data) for task in self._tasks
        ]

    @cached_property
    def description(self) -> Description:
        """Omits the kinds of notes that a later grader added, so that the run's root digest does not change."""
        described = load_run_taskset(self.run).describe(self._tasks)
        if not (described.trial_notes and has_other_grader(self.run.manifest)):
            return described
        kinds = _FIRST_NOTES.union(
            kind for record in self._backend.records(self.run.id) for kind in record.verdict.notes
        )
        notes = {kind: text for kind, text in described.trial_notes.items() if kind in kinds}
        return replace(described, trial_notes=notes)

    @property
    def reported_model(self) -> str | None:
        model: str | None = self._spending.model
        return model

    @property
    def other_roles(self) -> OtherRoles:
        return OtherRoles()

    def slots(self) -> Iterator[Slot]:
        records, pending = self._backend.records_by_task(self.run.id), self._answers(only_pending=True)
        record, waiting = next(records, None), next(pending, None)
        for task_id, trials in self._planned.items():
            for sample in range(trials):
                answer = None
                if waiting and waiting[:2] == (task_id, sample):
                    answer, waiting = Answer.from_bytes(waiting[2]), next(pending, None)
                if record and (record.task_id, record.sample) == (task_id, sample):
                    yield Slot(task_id, sample, record.answer, record)
                    record = next(records, None)
                else:
                    yield Slot(task_id, sample, answer, None)

    def given_answers(self) -> Iterator[tuple[str, int, bytes]]:
        return self._answers(only_pending=False)

    def attempts(self) -> Iterator[Attempt]:
        return self._backend.attempts(self.run.id)

    def calls(self) -> Iterator[CallRow]:
        for row in _by_trial(self._storage, self.run.id, contents.calls_after) if self._spending.has_calls else ():
            for role, outcome, input_tokens, output_tokens, is_reserved, *surcharge in row.calls or ():
                yield CallRow(
                    task_id=self._task_ids[row.task],
                    sample=row.sample,
                    role=role,
                    outcome=outcome,
                    input_tokens=input_tokens,
                    output_tokens=output_tokens,
                    is_reserved=is_reserved,
                    surcharge_input_tokens=surcharge[0],
                    surcharge_output_tokens=surcharge[1],
                )

    def file_sizes(self, digests: Sequence[str]) -> dict[str, int]:
        return contents.file_sizes(self._storage.database, digests) if digests else {}

    def open_file(self, digest: str) -> BinaryIO:
        return open_file(self._storage, digest)

    @cached_property
    def _tasks(self) -> list[Task]:
        return [self._backend.task(self.run.id, task_id) for task_id in self._task_ids]

    @cached_property
    def _spending(self) -> Any:
        return contents.spending(self._storage.database, self.run.id)

    def _answers(self, *, only_pending: bool) -> Iterator[tuple[str, int, bytes]]:
        for task, sample, answer in stored_answer_rows(self._storage, self.run.id, only_pending=only_pending):
            yield self._task_ids[task], sample, answer


def stored_answer_rows(storage: Storage, run_id: str, *, only_pending: bool) -> Iterator[tuple[int, int, bytes]]:
    """The task's position, the sample and the bytes of each answer, in that order."""
    for row in _by_trial(storage, run_id, partial(contents.answers_after, only_pending=only_pending)):
        yield row.task, row.sample, storage.artifacts.get(Ref.parse(row.answer))


def _by_trial(storage: Storage, run_id: str, page_after: Callable[..., list[Any]]) -> Iterator[Any]:
    after = 0, -1
    while page := page_after(storage.database, run_id, *after):
        yield from page
        after = page[-1].task, page[-1].sample


def _own_files(task: Task) -> tuple[str, ...]:
    """The files that the task itself names. The store also lists its answers' artifacts under the task."""
    named = set(_DIGEST.findall(task.data)) if task.files else set()
    return tuple(sorted(file.digest for file in task.files if file.digest.encode() in named))
