"""Prepares submissions under a lease, so that a submission survives the API process that accepted it."""

import json
import multiprocessing
import shutil
import tempfile
import threading
import time
import traceback
from collections import Counter
from multiprocessing import forkserver
from pathlib import Path
from typing import Self

from evalplane.control_plane.store import submissions
from evalplane.control_plane.store.database import Database
from evalplane.control_plane.store.submissions import Claimed, Load
from evalplane.domain.errors import EvalplaneError, StopRun
from evalplane.domain.service import Preview, RunRequest
from evalplane.server.planner_process import PlanningJob, PlanningSettings, prepare
from evalplane.server.successors import SuccessorRequest
from evalplane.telemetry.instruments import SpanId
from evalplane.telemetry.logs import log, warn

_MAX_PREPARATIONS, _MAX_PER_OWNER = 4, 3
_LEASE_SECONDS, _POLL_SECONDS = 6.0, 1.0
_MAX_TRIES, _MAX_TRIES_WHILE_BLOCKED = 8, 3


class _Preparation:
    def __init__(self, planning: PlanningSettings, job: PlanningJob) -> None:
        self.job, self._planning = job, planning
        self.is_abandoned = False

    def outcome(self) -> Preview | EvalplaneError | None:
        """Prepares the job in a subprocess. Returns None if that process died or the job was abandoned."""
        context = multiprocessing.get_context("forkserver")
        folder = Path(tempfile.mkdtemp(prefix="evalplane-"))
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=prepare, args=(self._planning, self.job, folder, sender))
        try:
            with sender:
                process.start()
            while not self.is_abandoned:
                if receiver.poll(0.1):
                    outcome: Preview | EvalplaneError = receiver.recv()
                    process.join(1)
                    return outcome
        except (EOFError, OSError):
            pass
        finally:
            receiver.close()
            if process.pid:
                process.kill()
                process.join()
            shutil.rmtree(folder, ignore_errors=True)
        return None


class Planner:
    def __init__(self, planning: PlanningSettings, database: Database, bounds: Load) -> None:
        self.planning, self._database, self._bounds = planning, database, bounds
        self._preparations: dict[str, _Preparation] = {}
        self._previews: set[_Preparation] = set()
        self._wake = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._claim_loop, name="planner", daemon=True)

    def __enter__(self) -> Self:
        multiprocessing.set_forkserver_preload(["evalplane.server.preloaded"])
        forkserver.ensure_running()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopping = True
        self.wake()
        self._thread.join(5)
        for preparation in (*self._preparations.values(), *self._previews):
            preparation.is_abandoned = True
        deadline = time.monotonic() + 5
        while (self._preparations or self._previews) and time.monotonic() < deadline:
            time.sleep(0.02)

    def wake(self) -> None:
        self._wake.set()

    def preview(self, request: RunRequest) -> Preview:
        preparation = _Preparation(self.planning, PlanningJob(request))
        self._previews.add(preparation)
        try:
            outcome = preparation.outcome()
        finally:
            self._previews.remove(preparation)
        if outcome is None:
            raise StopRun("the process that was reading the input died")
        if isinstance(outcome, EvalplaneError):
            raise outcome
        return outcome

    def _claim_loop(self) -> None:
        while not self._is_stopping:
            self._wake.clear()
            try:
                self._renew()
                while len(self._preparations) < _MAX_PREPARATIONS and (claimed := self._claim()):
                    self._start(claimed)
            except StopRun:
                pass  # The database is unavailable.
            except Exception:
                warn("the planner failed", traceback=traceback.format_exc())
            self._wake.wait(_POLL_SECONDS)

    def _start(self, claimed: Claimed) -> None:
        try:
            fields = json.loads(claimed.request)
            kind = SuccessorRequest if "predecessor" in fields else RunRequest
            job = PlanningJob(kind.model_validate(fields), claimed.id, claimed.owner)
        except ValueError:  # A newer server may have accepted the request, and may still prepare it.
            if claimed.tries >= _MAX_TRIES:
                submissions.end(self._database, claimed.id, "no server could read this request")
            return
        self._preparations[claimed.id] = _Preparation(self.planning, job)
        threading.Thread(target=self._prepare, args=(claimed,), daemon=True).start()

    def _renew(self) -> None:
        held = dict(self._preparations)
        if held:
            for run_id in held.keys() - submissions.renew(self._database, list(held), _LEASE_SECONDS):
                held[run_id].is_abandoned = True

    def _claim(self) -> Claimed | None:
        held = dict(self._preparations)
        owners = Counter(str(preparation.job.owner) for preparation in held.values())
        skipped_owners = [owner for owner, count in owners.items() if count >= _MAX_PER_OWNER]
        return submissions.claim(self._database, _LEASE_SECONDS, list(held), skipped_owners, self._bounds)

    def _prepare(self, claimed: Claimed) -> None:
        preparation, span = self._preparations[claimed.id], SpanId.for_run(claimed.id)
        try:
            has_no_tries_left = claimed.tries > _MAX_TRIES
            outcome = (
                StopRun("the process that reads its input keeps dying") if has_no_tries_left else preparation.outcome()
            )
            if isinstance(outcome, Preview):
                log("a run is admitted", span=span, run_id=claimed.id, trials=outcome.manifest.trials)
            elif isinstance(outcome, StopRun) and claimed.tries < _MAX_TRIES_WHILE_BLOCKED:
                raise outcome
            elif outcome:
                submissions.end(self._database, claimed.id, str(outcome))
                log("a run is refused", span=span, run_id=claimed.id, error=outcome)
            else:
                submissions.release(self._database, claimed.id, counts_as_try=not preparation.is_abandoned)
        except (StopRun, OSError) as error:  # The lease expires, and the submission is prepared again.
            warn("a run could not be prepared", span=span, run_id=claimed.id, error=str(error))
        finally:
            del self._preparations[claimed.id]
            self.wake()
