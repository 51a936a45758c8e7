"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from evalplane.cli import report_text
from evalplane.reports.tally import Tally

_LINE_SECONDS = 5.0


class _Clock:
    """Estimates the time left from this command's trials only, ignoring those finished before a resume."""

    def __init__(self) -> None:
        self._start: tuple[float, int] | None = None

    def time_left(self, tally: Tally) -> str:
        self._start = self._start or (time.monotonic(), tally.committed)
        started, before = self._start
        if tally.committed == before:
            return "-:-- left"
        seconds = round(tally.pending * (time.monotonic() - started) / (tally.committed - before))
        return f"{seconds // 60}:{seconds % 60:02} left"


def progress_display() -> contextlib.AbstractContextManager[Callable[[Tally], None]]:
    return _bar() if sys.stderr.isatty() else contextlib.nullcontext(_lines())


def _lines() -> Callable[[Tally], None]:
    clock, due = _Clock(), time.monotonic() + _LINE_SECONDS

    def show(tally: Tally) -> None:
        nonlocal due
        parts = [
            f"{tally.committed:,}/{tally.manifest.trials:,} trials",
            clock.time_left(tally),
            report_text.counts(tally.counts),
        ]
        if time.monotonic() >= due:
            due = time.monotonic() + _LINE_SECONDS
            print(", ".join(filter(None, parts)), file=sys.stderr, flush=True)

    return show


@contextlib.contextmanager
def _bar() -> Iterator[Callable[[Tally], None]]:
    from rich.console import Console, Group
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    clock = _Clock()
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False) as live:

        def show(tally: Tally) -> None:
            total = tally.manifest.trials
            row = Table.grid(padding=(0, 2))
            row.add_row(
                ProgressBar(total, tally.committed, width=36),
                f"{tally.committed:,}/{total:,}",
                clock.time_left(tally),
            )
            live.update(Group(row, Text(report_text.counts(tally.counts))), refresh=True)

        yield show
