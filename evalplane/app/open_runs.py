"""A run of a store or a server, opened for reading."""

from collections.abc import Iterator
from functools import cached_property

from evalplane.app.follow import build_report, count_trials
from evalplane.domain.backend import Backend
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.domain.scores import Scores
from evalplane.domain.trials import Attempt, Task, TrialRecord
from evalplane.reports.tally import Tally


class StoredRun:
    def __init__(self, backend: Backend, run: Run, name: str | None = None) -> None:
        self.backend, self.run, self.name = backend, run, name or run.id

    def report(self) -> Report:
        return self.backend.ready_report(self.run.id) or build_report(self.backend, self.run, self._tally)

    def scores(self) -> Scores:
        return self.backend.ready_scores(self.run.id) or self._tally.scores()

    def trials_per_task(self) -> dict[str, int]:
        return self.backend.trials_per_task(self.run.id)

    def task(self, task_id: str) -> Task:
        return self.backend.task(self.run.id, task_id)

    def records(self, task_id: str | None = None) -> Iterator[TrialRecord]:
        return self.backend.records_by_task(self.run.id, task_id)

    def attempts(self, task_id: str | None = None, sample: int | None = None) -> Iterator[Attempt]:
        return self.backend.attempts(self.run.id, task_id, sample)

    @cached_property
    def _tally(self) -> Tally:
        return count_trials(self.backend, self.run)
