"""Caches reports, computed from verified artifacts as the CLI does. A repeated request reads only new trials."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from evalplane.app.backends import Backend
from evalplane.domain.failures import Status
from evalplane.domain.report import Report
from evalplane.domain.runs import Run
from evalplane.reports.tally import Tally

_RUNS_KEPT = 64
# After this long, all artifacts are checked anew.
_TRUSTED_SECONDS = 600.0


@dataclass
class _Kept:
    tally: Tally | None = None
    made_at: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)


class Reports:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._lock = threading.Lock()

    def report(self, run: Run) -> Report:
        kept, reader = self._kept_report(run.id), self._backend.read(run)
        with kept.lock:
            tally, kept.tally = kept.tally, None
            if tally:
                tally.add_all(reader.records_after(tally.last_sequence))
            reader = reader.refreshed()
            # Retried errors are removed from the run but stay in the cached tally, which must then be rebuilt.
            errors = reader.run.counts.get(Status.INFRA_ERROR, 0)
            if not tally or tally.damage or tally.counts[Status.INFRA_ERROR] > errors:
                tally = reader.tally
            kept.tally = tally
            return reader.report_from(tally)

    def _kept_report(self, run_id: str) -> _Kept:
        with self._lock:
            kept = self._kept.pop(run_id, None)
            if kept is None or time.monotonic() - kept.made_at > _TRUSTED_SECONDS:
                kept = _Kept()
            self._kept[run_id] = kept
            if len(self._kept) > _RUNS_KEPT:
                self._kept.popitem(last=False)
            return kept
