"""Indexes and caches over a run's reader, so that a page of a run with 100,000 trials is quick."""

import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from evalplane.app.local_backend import LocalBackend
from evalplane.app.stored_run import StoredRun, with_cut_off
from evalplane.control_plane.records import RunRecords
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import overview
from evalplane.domain.datasets import Description
from evalplane.domain.errors import NotFound
from evalplane.domain.failures import Status
from evalplane.domain.report import Report, Scores
from evalplane.domain.runs import Run
from evalplane.domain.text import shorten
from evalplane.domain.trials import Attempt, TrialRecord
from evalplane.reports.reader import RunReader
from evalplane.reports.report_data import FAILURES_SHOWN, FailedTrial, ReportData
from evalplane.reports.tally import Tally
from evalplane.reports.timeline import Timeline
from evalplane.reports.trial_matrix import UNSUCCESSFUL, TrialCell, TrialMatrix
from evalplane.server.web.background_checks import BackgroundChecker

_REASON_LENGTH = 200

_Row = TypeVar("_Row", TrialRecord, Attempt)


class TrialView(NamedTuple):
    statement: str
    record: TrialRecord | None
    attempts: list[Attempt]


class FileSource:
    """A run from a bundle or folder. It never changes, so it is read and checked once, before the first page."""

    def __init__(self, reader: RunReader) -> None:
        self.reader, self.run = reader, reader.run
        self._reasons: dict[tuple[str, int], str] = {}
        # A bundle can only be read sequentially, so its rows are copied to a temporary file for random access.
        self._copies = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the process.
        self._places: dict[tuple[str, int, type], list[tuple[int, int]]] = defaultdict(list)
        records, attempts = map(self._copied, reader.records()), map(self._copied, reader.attempts())
        self._report_data = ReportData.from_rows(reader, records, attempts, FAILURES_SHOWN)
        self._scores = reader.scores()
        self._copies.flush()
        self.run = self.run.model_copy(update={"cut_off": self._scores.cut_off})

    def matrix(self) -> TrialMatrix:
        return self._report_data.matrix

    def report_data(self) -> ReportData:
        return self._report_data

    def scores(self) -> Scores:
        return self._scores

    def reasons(self, cells: Sequence[TrialCell]) -> list[str]:
        return [self._reasons.get((cell.task_id, cell.sample), "") for cell in cells]

    def trial(self, cell: TrialCell) -> TrialView:
        statement = self.reader.statement(cell.task_id)
        return TrialView(statement, next(self._found(cell, TrialRecord), None), list(self._found(cell, Attempt)))

    def _copied(self, row: _Row) -> _Row:
        if isinstance(row, TrialRecord) and row.verdict.reason:
            self._reasons[row.task_id, row.sample] = shorten(row.verdict.reason, _REASON_LENGTH)
        start = self._copies.tell()
        self._places[row.task_id, row.sample, type(row)].append((self._copies.write(row.to_bytes()), start))
        return row

    def _found(self, cell: TrialCell, kind: type[_Row]) -> Iterator[_Row]:
        for place in self._places.get((cell.task_id, cell.sample, kind), ()):
            yield kind.from_bytes(os.pread(self._copies.fileno(), *place))


class RowCache:
    """A cache of one run's rows. Later calls fetch only the new results."""

    def __init__(self, storage: Storage) -> None:
        self._database, self._lock = storage.database, threading.RLock()
        self._matrix: TrialMatrix | None = None
        self._slots: list[int] = []  # This and `_tasks` are indexed by a trial's position in the queue.
        self._tasks: list[int] = []
        self._sequence = self._removed = 0
        self._untallied: list[overview.Alike] = []
        self._tally: Tally | None = None
        self._report: tuple[Run, Report] | None = None
        self._timeline: tuple[Run, Timeline] | None = None

    def matrix(self, run: Run) -> TrialMatrix:
        with self._lock:
            # Retrying errors removes their results and leaves gaps in the sequence, so new gaps force a reload.
            if self._matrix is None or run.last_sequence - run.committed > self._removed:
                self._matrix = self._reload(run)
            elif run.last_sequence > self._sequence:
                self._mark(self._matrix, *overview.results_after(self._database, run.id, self._sequence))
            return self._matrix

    def scores(self, run: Run) -> Scores:
        with self._lock:
            return self._tallied(run).scores()

    def report(self, run: Run) -> tuple[Report, bool]:
        """Returns the report, and whether the run is unchanged since the previous call."""
        with self._lock:
            if self._report and self._report[0] == run:
                return self._report[1], True
            report = self._tallied(run).report(run, None, Description()).model_copy(update={"reliability": None})
            self._report = run, report
            return report, False

    def timeline(self, run: Run) -> Timeline:
        kept = self._timeline
        if not (kept and kept[0] == run and run.finished_at):
            self._timeline = kept = run, overview.timeline(self._database, run.id)
        return kept[1]

    def _reload(self, run: Run) -> TrialMatrix:
        with ThreadPoolExecutor(2) as pool:
            results = pool.submit(overview.results_after, self._database, run.id, 0)
            tasks = pool.submit(overview.tasks, self._database, run.id)
            queue = overview.queue(self._database, run.id)
            matrix = TrialMatrix(*tasks.result())
            if not 0 < len(queue.positions) == len(matrix.codes):
                raise NotFound(f"run {run.id} was deleted")
            slots, tasks_by_position, starts = [0] * len(matrix.codes), [0] * len(matrix.codes), matrix.starts
            for position, task, sample in zip(*queue, strict=True):
                slots[position], tasks_by_position[position] = starts[task] + sample, task
            found = results.result()
        self._slots, self._tasks, self._untallied, self._tally = slots, tasks_by_position, [], None
        self._removed = run.last_sequence - run.committed
        self._mark(matrix, *found)
        return matrix

    def _mark(self, matrix: TrialMatrix, found: list[overview.Alike], sequence: int) -> None:
        for status, rewards, positions in found:
            matrix.mark(map(self._slots.__getitem__, positions), status, rewards)
        self._untallied += found
        self._sequence = sequence

    def _tallied(self, run: Run) -> Tally:
        matrix = self.matrix(run)
        self._tally = self._tally or Tally(run.manifest, dict(zip(matrix.task_ids, matrix.trials, strict=True)))
        for status, rewards, positions in self._untallied:
            self._tally.add_alike(Status(status), rewards, list(map(self._tasks.__getitem__, positions)))
        self._untallied = []
        return self._tally


class StoreSource:
    """A stored run. Pages use its database rows, since its artifacts can take minutes to read."""

    def __init__(
        self, run: Run, rows: RowCache, storage: Storage, backend: LocalBackend, checker: BackgroundChecker
    ) -> None:
        self.run, self.reader = run, backend.read(run)
        self._rows, self._storage, self._checker = rows, storage, checker

    def matrix(self) -> TrialMatrix:
        return self._rows.matrix(self.run)

    def report_data(self) -> ReportData:
        run = self.run
        with ThreadPoolExecutor(1) as pool:
            timeline = pool.submit(self._rows.timeline, run)
            matrix, (report, is_unchanged) = self.matrix(), self._rows.report(run)
        # A run that the CLI drives sometimes holds no lease for a moment, and then looks stopped.
        is_settled = run.finished_at or (run.state == "stopped" and is_unchanged)
        cells = matrix.first_per_task(UNSUCCESSFUL, FAILURES_SHOWN)
        failures = [FailedTrial(*cell[1:4], reason) for cell, reason in zip(cells, self.reasons(cells), strict=True)]
        checked = self._checker.report(run) if is_settled else None
        cut_off = 0 if checked else self._cut_off()
        if cut_off:
            report = report.model_copy(update={"flags": {"cut_off": cut_off}})
        return ReportData(
            run, checked or report, matrix, timeline.result(), failures, checked is not None, self._checker.problem(run)
        )

    def scores(self) -> Scores:
        checked = self._checker.known(self.run)
        found = {"damage": checked and checked.damage, "cut_off": self._cut_off()}
        return self._rows.scores(self.run).model_copy(update=found)

    def _cut_off(self) -> int:
        return with_cut_off(self._storage, self.run).cut_off or 0

    def reasons(self, cells: Sequence[TrialCell]) -> list[str]:
        trials = [(cell.task, cell.sample) for cell in cells]
        found = overview.reasons(self._storage.database, self.run.id, trials, _REASON_LENGTH + 1)
        return [shorten(found.get(trial, ""), _REASON_LENGTH) for trial in trials]

    def trial(self, cell: TrialCell) -> TrialView:
        records = RunRecords(self._storage, self.run.id, cell.task)
        if not records.tasks:
            raise NotFound(f"run {self.run.id} was deleted")
        reader, trial = StoredRun(self._storage, self.run, lambda _: records), (cell.task_id, cell.sample)
        return TrialView(reader.statement(cell.task_id), reader.record(*trial), list(reader.attempts(*trial)))
