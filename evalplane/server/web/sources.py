"""Where the pages get a run from: this interface, and a bundle or a folder behind it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from evalplane.domain.backend import OpenRun
from evalplane.domain.errors import DamagedArtifact, NotFound
from evalplane.domain.runs import Run
from evalplane.domain.scores import Scores
from evalplane.domain.text import shorten
from evalplane.domain.trials import Attempt, Task, TrialRecord
from evalplane.reports.board import Board, Cell
from evalplane.reports.sheet import FAILURES_SHOWN, Sheet

REASON_LENGTH = 200


class Trial(NamedTuple):
    task: Task | None
    record: TrialRecord | None
    attempts: list[Attempt]


class Source(Protocol):
    @property
    def run(self) -> Run: ...

    @property
    def opened(self) -> OpenRun:
        """Slow and checked, for downloads."""

    def board(self) -> Board: ...

    def sheet(self) -> Sheet: ...

    def scores(self) -> Scores: ...

    def reasons(self, cells: Sequence[Cell]) -> list[str]: ...

    def trial(self, cell: Cell) -> Trial: ...


class FileSource:
    """It never changes, so it is read and checked once, before the first page."""

    def __init__(self, opened: OpenRun) -> None:
        self.opened, self.run = opened, opened.run
        self._sheet, self._scores = Sheet.of(opened, FAILURES_SHOWN), opened.scores()
        self._reasons = {
            (record.task_id, record.sample): shorten(record.verdict.reason, REASON_LENGTH)
            for record in opened.records()
            if record.verdict.reason
        }

    def board(self) -> Board:
        return self._sheet.board

    def sheet(self) -> Sheet:
        return self._sheet

    def scores(self) -> Scores:
        return self._scores

    def reasons(self, cells: Sequence[Cell]) -> list[str]:
        return [self._reasons.get((cell.task_id, cell.sample), "") for cell in cells]

    def trial(self, cell: Cell) -> Trial:
        try:
            task = self.opened.task(cell.task_id)
        except (NotFound, DamagedArtifact):
            task = None
        record = next((one for one in self.opened.records(cell.task_id) if one.sample == cell.sample), None)
        return Trial(task, record, list(self.opened.attempts(cell.task_id, cell.sample)))
