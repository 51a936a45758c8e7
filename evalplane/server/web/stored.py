"""A run of the store, for the pages. They go by the database's rows, since its artifacts can take minutes to read."""

import threading
from collections.abc import Sequence

from evalplane.app.local_backend import LocalBackend
from evalplane.app.open_runs import StoredRun
from evalplane.control_plane.records import RunRecords
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import overview
from evalplane.domain.errors import NotFound
from evalplane.domain.failures import Status
from evalplane.domain.interface import Description
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.domain.scores import Scores
from evalplane.domain.text import shorten
from evalplane.reports.board import UNSUCCESSFUL, Board, Cell
from evalplane.reports.sheet import FAILURES_SHOWN, Failure, Sheet
from evalplane.reports.tally import Tally
from evalplane.reports.timeline import Timeline
from evalplane.server.web.checking import Checker
from evalplane.server.web.sources import REASON_LENGTH, Trial, statement_of


class Rows:
    """What is known of one run's rows. Asking again costs only the new ones."""

    def __init__(self, storage: Storage) -> None:
        self._database, self._lock = storage.database, threading.RLock()
        self._layout: overview.Layout | None = None
        self._board: Board | None = None
        self._slots: list[int] = []
        self._sequence = self._removed = 0
        self._untallied: list[overview.Alike] = []
        self._tally: Tally | None = None
        self._report: tuple[Run, Report] | None = None
        self._timeline: tuple[Run, Timeline] | None = None

    def board(self, run: Run) -> Board:
        with self._lock:
            # Errors that are retried leave the run, and their sequence numbers stay unused.
            if self._board is None or run.last_sequence - run.committed > self._removed:
                self._board = self._start(run)
            if run.last_sequence > self._sequence:
                found, self._sequence = overview.results_after(self._database, run.id, self._sequence)
                for status, rewards, positions in found:
                    self._board.mark(map(self._slots.__getitem__, positions), status, rewards)
                self._untallied += found
            return self._board

    def scores(self, run: Run) -> Scores:
        with self._lock:
            return self._tallied(run).scores()

    def report(self, run: Run) -> tuple[Report, bool]:
        """And whether the run is as it was the time before."""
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

    def _start(self, run: Run) -> Board:
        self._layout = layout = self._layout or overview.layout(self._database, run.id)
        if not layout.task_ids:
            raise NotFound(f"run {run.id} was deleted")
        board = Board(layout.task_ids, layout.trials)
        self._slots = [board.starts[task] + sample for task, sample in zip(layout.tasks, layout.samples, strict=True)]
        self._sequence, self._untallied, self._tally = 0, [], None
        self._removed = run.last_sequence - run.committed
        return board

    def _tallied(self, run: Run) -> Tally:
        board = self.board(run)
        assert self._layout
        self._tally = self._tally or Tally(run.manifest, dict(zip(board.task_ids, board.trials, strict=True)))
        for status, rewards, positions in self._untallied:
            self._tally.add_alike(Status(status), rewards, list(map(self._layout.tasks.__getitem__, positions)))
        self._untallied = []
        return self._tally


class StoreSource:
    def __init__(self, run: Run, rows: Rows, storage: Storage, backend: LocalBackend, checker: Checker) -> None:
        self.run, self.opened = run, StoredRun(backend, run)
        self._rows, self._storage, self._checker = rows, storage, checker

    def board(self) -> Board:
        return self._rows.board(self.run)

    def sheet(self) -> Sheet:
        run, board = self.run, self.board()
        report, is_unchanged = self._rows.report(run)
        # A command's run holds no lease for a moment now and then, and looks stopped.
        is_at_rest = run.finished_at or (run.state == "stopped" and is_unchanged)
        cells = board.first_of_tasks(UNSUCCESSFUL, FAILURES_SHOWN)
        failures = [Failure(*cell[1:4], reason) for cell, reason in zip(cells, self.reasons(cells), strict=True)]
        timeline = self._rows.timeline(run)
        checked = self._checker.report(run) if is_at_rest else None
        return Sheet(run, checked or report, board, timeline, failures, checked is not None, self._checker.problem(run))

    def scores(self) -> Scores:
        checked = self._checker.known(self.run)
        return self._rows.scores(self.run).model_copy(update={"damage": checked and checked.damage})

    def reasons(self, cells: Sequence[Cell]) -> list[str]:
        trials = [(cell.task, cell.sample) for cell in cells]
        found = overview.reasons(self._storage.database, self.run.id, trials, REASON_LENGTH + 1)
        return [shorten(found.get(trial, ""), REASON_LENGTH) for trial in trials]

    def trial(self, cell: Cell) -> Trial:
        records = RunRecords(self._storage, self.run.id, cell.task)
        if not records.tasks:
            raise NotFound(f"run {self.run.id} was deleted")
        statement = statement_of(self.run, lambda: records.task(cell.task_id))
        attempts = [attempt for _, attempt in records.attempts(cell.task_id, cell.sample)]
        return Trial(statement, records.record(cell.task_id, cell.sample), attempts)
