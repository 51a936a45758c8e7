"""The interface through which pages read a run, and its implementation for bundles and run folders."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from evalplane.domain.report import Scores
from evalplane.domain.runs import Run
from evalplane.domain.text import shorten
from evalplane.domain.trials import Attempt, TrialRecord
from evalplane.reports.reader import RunReader
from evalplane.reports.report_data import FAILURES_SHOWN, ReportData
from evalplane.reports.trial_matrix import TrialCell, TrialMatrix

REASON_LENGTH = 200

_Row = TypeVar("_Row", TrialRecord, Attempt)


class TrialView(NamedTuple):
    statement: str
    record: TrialRecord | None
    attempts: list[Attempt]


class Source(Protocol):
    @property
    def run(self) -> Run: ...

    @property
    def opened(self) -> RunReader:
        """The run as read from verified artifacts. This is slow, and is used for downloads."""

    def board(self) -> TrialMatrix: ...

    def sheet(self) -> ReportData: ...

    def scores(self) -> Scores: ...

    def reasons(self, cells: Sequence[TrialCell]) -> list[str]: ...

    def trial(self, cell: TrialCell) -> TrialView: ...


class FileSource:
    """A run from a bundle or folder. It never changes, so it is read and checked once, before the first page."""

    def __init__(self, opened: RunReader) -> None:
        self.opened, self.run = opened, opened.run
        self._reasons: dict[tuple[str, int], str] = {}
        # A bundle can only be read sequentially, so its rows are copied to a temporary file for random access.
        self._copies = tempfile.TemporaryFile()  # noqa: SIM115 - It lives as long as the process.
        self._places: dict[tuple[str, int, type], list[tuple[int, int]]] = defaultdict(list)
        records, attempts = map(self._copied, opened.records()), map(self._copied, opened.attempts())
        self._report_data, self._scores = ReportData.of_rows(opened, records, attempts, FAILURES_SHOWN), opened.scores()
        self._copies.flush()
        self.run = self.run.model_copy(update={"cut_off": self._scores.cut_off})

    def board(self) -> TrialMatrix:
        return self._report_data.board

    def sheet(self) -> ReportData:
        return self._report_data

    def scores(self) -> Scores:
        return self._scores

    def reasons(self, cells: Sequence[TrialCell]) -> list[str]:
        return [self._reasons.get((cell.task_id, cell.sample), "") for cell in cells]

    def trial(self, cell: TrialCell) -> TrialView:
        statement = self.opened.statement(cell.task_id)
        return TrialView(statement, next(self._found(cell, TrialRecord), None), list(self._found(cell, Attempt)))

    def _copied(self, row: _Row) -> _Row:
        if isinstance(row, TrialRecord) and row.verdict.reason:
            self._reasons[row.task_id, row.sample] = shorten(row.verdict.reason, REASON_LENGTH)
        start = self._copies.tell()
        self._places[row.task_id, row.sample, type(row)].append((self._copies.write(row.to_bytes()), start))
        return row

    def _found(self, cell: TrialCell, kind: type[_Row]) -> Iterator[_Row]:
        for place in self._places.get((cell.task_id, cell.sample, kind), ()):
            yield kind.from_bytes(os.pread(self._copies.fileno(), *place))
