"""Recomputes reports from artifacts in a background thread, which pauses while a page is being rendered."""

import queue
import threading
import time
import traceback
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from evalplane.app.backends import Backend
from evalplane.domain.errors import EvalplaneError
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.telemetry.logs import warn

_MAX_RUNS_KEPT = 64
_TRUSTED_SECONDS, _RETRY_SECONDS = 600.0, 30.0
# A page waits up to this long for the check of a run with at most this many trials.
_WAIT_SECONDS, _FEW_TRIALS = 0.4, 10_000
_TRIALS_PER_STEP, _MAX_PAUSE_SECONDS = 200, 1.0


@dataclass
class _Check:
    run: Run
    report: Report | None
    problem: str = ""  # why the report could not be computed
    due_at: float = float("inf")  # when to check again
    done: threading.Event = field(default_factory=threading.Event)


class BackgroundChecker:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._checks: OrderedDict[str, _Check] = OrderedDict()
        self._changed, self._pages = threading.Condition(), 0
        self._waiting: queue.SimpleQueue[tuple[_Check, Iterator[None]]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def known(self, run: Run) -> Report | None:
        check = self._checks.get(run.id)
        return check.report if check and check.run == run else None

    def problem(self, run: Run) -> str:
        check = self._checks.get(run.id)
        return check.problem if check and check.run == run else ""

    def report(self, run: Run) -> Report | None:
        """Returns the verified report, or None while the check runs. Call it only while rendering a page."""
        with self._changed:
            check = self._checks.get(run.id)
            is_new = not check or check.run != run or time.monotonic() > check.due_at
            if is_new:
                check = self._begin(run)
        assert check
        if is_new and run.committed <= _FEW_TRIALS:
            with self.paused(-1):
                check.done.wait(_WAIT_SECONDS)
        return check.report

    @contextmanager
    def paused(self, change: int = 1) -> Iterator[None]:
        """Counts one more page that checks must wait for. With -1, it lets them go on while that page waits."""
        self._count_pages(change)
        try:
            yield
        finally:
            self._count_pages(-change)

    def _count_pages(self, change: int) -> None:
        with self._changed:
            self._pages += change
            self._changed.notify()

    def _begin(self, run: Run) -> _Check:
        self._checks[run.id] = check = _Check(run, self.known(run), self.problem(run))
        self._checks.move_to_end(run.id)
        if len(self._checks) > _MAX_RUNS_KEPT:
            self._checks.popitem(last=False)
        self._waiting.put((check, self._steps(check)))
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_checks, name="checker", daemon=True)
            self._thread.start()
        return check

    def _run_checks(self) -> None:
        """Advances the checks round-robin, so that a small run does not wait for a large one."""
        while True:
            check, steps = self._waiting.get()
            with self._changed:
                self._changed.wait_for(lambda: self._pages <= 0, _MAX_PAUSE_SECONDS)
            if self._checks.get(check.run.id) is check and next(steps, True) is None:
                self._waiting.put((check, steps))

    def _steps(self, check: _Check) -> Iterator[None]:
        run, seconds = check.run, _RETRY_SECONDS
        try:
            reader = self._backend.read(run)
            tally = reader.empty_tally()
            for number, record in enumerate(reader.records_after()):
                if number % _TRIALS_PER_STEP == 0:
                    yield
                tally.add(record)
            check.report, seconds = reader.report_from(tally), _TRUSTED_SECONDS
        except EvalplaneError as error:
            check.problem = str(error)
        except Exception:
            check.problem = "the server failed. Its log says why."
            warn("a run could not be checked", run_id=run.id, traceback=traceback.format_exc())
        check.due_at = time.monotonic() + seconds
        check.done.set()
