"""Caches reports, computed from verified artifacts as the CLI does. A repeated request reads only new trials."""

import threading
import time
from dataclasses import dataclass, field
from functools import lru_cache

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
        self._entry = lru_cache(_MAX_RUNS_KEPT)(lambda run_id: _Entry())

    def report(self, run: Run) -> Report:
        entry, reader = self._entry(run.id), self._backend.read(run)
        with entry.lock:
            tally, entry.tally = entry.tally, None
            if time.monotonic() - entry.made_at > _TRUSTED_SECONDS:
                tally, entry.made_at = None, time.monotonic()
            if tally:
                tally.add_all(reader.records_after(tally.last_sequence))
            reader = reader.refreshed()
            # Retried errors are removed from the run but stay in the cached tally, which must then be rebuilt.
            errors = reader.run.counts.get(Status.INFRA_ERROR, 0)
            if not tally or tally.damage or tally.counts[Status.INFRA_ERROR] > errors:
                tally = reader.tally
            entry.tally = tally
            return reader.report_from(tally)
