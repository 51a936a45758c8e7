"""Continues a server's runs whose manifest is outdated. The planner prepares a successor like any submission."""

import time
from collections.abc import Mapping

from evalplane.app.settings import Settings
from evalplane.app.successors import Succession
from evalplane.app.tier_choice import inspect_runtime
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import queue, runs, submissions, successors
from evalplane.control_plane.store.submissions import NewSubmission
from evalplane.domain.base import Frozen, sha256
from evalplane.domain.boxes import TierName
from evalplane.domain.errors import Conflict, EvalplaneError, StopRun, StorageDown
from evalplane.domain.runs import Plan, Run, RunSpec, RuntimeInfo, successor_id
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.domain.trials import Stage
from evalplane.telemetry.instruments import SpanId
from evalplane.telemetry.logs import log, warn

_POLL_SECONDS, _DRAIN_SECONDS = 0.2, 10.0
_NEEDS_CONSENT = (
    "the grader or the boxes have changed, and its finished trials were graded in agents' boxes that are gone. "
    "Resuming it makes a new run, which does those trials again and pays for them again."
)


class SuccessorRequest(Frozen):
    """What a submission holds in the place of a `RunRequest`."""

    predecessor: str
    spec: RunSpec
    retry_errors: bool


def build_succession(
    storage: Storage,
    settings: Settings,
    runtimes: Mapping[TierName, RuntimeInfo],
    run: Run,
    spec: RunSpec,
    retry_errors: bool = False,
) -> Succession:
    """Builds the succession. If this server does not offer the run's tier, the run's recorded runtime is kept."""
    tier = run.manifest.tier

    def runtime(declared: Runtime) -> RuntimeInfo:
        if tier in runtimes and declared != DEFAULT_RUNTIME:
            return inspect_runtime(tier, settings, runtime=declared)
        return runtimes.get(tier, run.manifest.runtime)

    return Succession(storage, run, spec, runtime, retry_errors)


def submit_successor(succession: Succession) -> str:
    """Submits the successor and returns its id. Idempotent."""
    run, run_id = succession.run, successor_id(succession.run.id)
    request = SuccessorRequest(predecessor=run.id, spec=succession.spec, retry_errors=succession.retry_errors)
    digest = sha256(request.spec.to_bytes())
    new = NewSubmission(run_id, str(run.owner), None, digest, request.to_bytes().decode(), [])
    if submissions.add_successor(succession.storage.database, run.id, new).intent_digest != digest:
        raise Conflict(f"run {run.id} is being continued as run {run_id}. Change that one, once it is prepared.")
    return run_id


def plan_successor(
    storage: Storage, settings: Settings, runtimes: Mapping[TierName, RuntimeInfo], request: SuccessorRequest
) -> Plan:
    """Plans the successor once the predecessor's leases have ended. A killed server's leases have to expire."""
    deadline = time.monotonic() + 2 * settings.lease_seconds + _DRAIN_SECONDS
    while (run := runs.get(storage.database, request.predecessor)) and run.state == "running":
        if time.monotonic() > deadline:
            raise StopRun(f"run {run.id} is still being worked on. Stop the older servers, and resume it.")
        time.sleep(_POLL_SECONDS)
    if run is None:
        raise Conflict(f"run {request.predecessor} was deleted")
    succession = build_succession(storage, settings, runtimes, run, request.spec, request.retry_errors)
    if not succession.is_needed():
        raise Conflict(f"run {run.id} needs no successor on this server. Resume it again.")
    return succession.plan()


def continue_outdated_runs(storage: Storage, settings: Settings, runtimes: Mapping[TierName, RuntimeInfo]) -> None:
    """Submits successors for queued runs that an upgrade has made outdated. Call it before the workers start."""
    for queued in queue.queued(storage.database, Stage.GRADE, None):
        run = runs.get(storage.database, queued.id)
        if run is None or run.obstacle:
            continue
        succession, span = build_succession(storage, settings, runtimes, run, run.spec), SpanId.for_run(run.id)
        try:
            if not succession.is_needed():
                continue
            if succession.loses_boxes():
                raise Conflict(_NEEDS_CONSENT)
            log("a run is continued", span=span, run_id=run.id, successor=submit_successor(succession))
        except StorageDown:
            raise
        except EvalplaneError as error:
            successors.stop(storage.database, run.id, str(error))
            warn("a run met an obstacle", span=span, run_id=run.id, error=str(error))
