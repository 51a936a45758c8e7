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

_MAX_RUNS_KEPT = 64
# After this long, all artifacts are checked anew.
_TRUSTED_SECONDS = 600.0


@dataclass
class _Entry:
    tally: Tally | None = None
    made_at: float = field(default_factory=time.monotonic)
    lock: threading.Lock = field(default_factory=threading.Lock)


class ReportCache:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def report(self, run: Run) -> Report:
        entry, reader = self._entry(run.id), self._backend.read(run)
        with entry.lock:
            tally, entry.tally = entry.tally, None
            if tally:
                tally.add_all(reader.records_after(tally.last_sequence))
            reader = reader.refreshed()
            # Retried errors are removed from the run but stay in the cached tally, which must then be rebuilt.
            errors = reader.run.counts.get(Status.INFRA_ERROR, 0)
            if not tally or tally.damage or tally.counts[Status.INFRA_ERROR] > errors:
                tally = reader.tally
            entry.tally = tally
            return reader.report_from(tally)

    def _entry(self, run_id: str) -> _Entry:
        with self._lock:
            entry = self._entries.pop(run_id, None)
            if entry is None or time.monotonic() - entry.made_at > _TRUSTED_SECONDS:
                entry = _Entry()
            self._entries[run_id] = entry
            if len(self._entries) > _MAX_RUNS_KEPT:
                self._entries.popitem(last=False)
            return entry
