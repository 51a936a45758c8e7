"""Plans one request in a subprocess, so that parsing a large file neither blocks the API nor uses up its memory."""

import math
import multiprocessing
import os
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from evalplane.app.endpoints import with_prices
from evalplane.app.local_backend import LocalBackend
from evalplane.app.plan import plan_run
from evalplane.app.settings import Settings
from evalplane.app.tier_choice import check_languages, choose_tier, inspect_runtime
from evalplane.control_plane.admission import admit
from evalplane.control_plane.storage import Storage, StorageAddress
from evalplane.domain.boxes import TierName
from evalplane.domain.errors import BadInput, EvalplaneError, StopRun
from evalplane.domain.garbage_collector import collect_rarely
from evalplane.domain.runs import Plan, RunIntent, RunSpec, RuntimeInfo
from evalplane.domain.runtimes import DEFAULT_RUNTIME
from evalplane.domain.service import Preview, RunRequest, UploadedFile
from evalplane.domain.text import printable, shorten
from evalplane.grading.contest.problems import ContestProblem
from evalplane.server.successors import SuccessorRequest, plan_successor
from evalplane.server.upload_archives import unpack
from evalplane.telemetry.logs import log_as_json

_NICENESS = 5


class PlanningSettings(NamedTuple):
    settings: Settings
    address: StorageAddress
    runtimes: Mapping[TierName, RuntimeInfo]  # for each tier that the server offers
    longest_test: float  # in seconds


class PlanningJob(NamedTuple):
    request: RunRequest | SuccessorRequest
    run_id: str | None = None  # None asks only for a preview
    owner: str | None = None


def prepare(planning: PlanningSettings, job: PlanningJob, folder: Path, outcome: Connection) -> None:
    """Plans the job, admits it if it has a run id, and sends the preview or the error through `outcome`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_server, args=(folder,), daemon=True).start()
    os.nice(_NICENESS)
    collect_rarely()
    log_as_json()
    tempfile.tempdir = str(folder)
    storage = Storage(planning.address)
    if job.run_id:
        storage.patience.seconds = math.inf
    request = job.request
    uploads = request.uploads if isinstance(request, RunRequest) else {}
    names = {field: Path(upload.name or field) for field, upload in uploads.items()}
    try:
        if isinstance(request, RunRequest):
            plan = _plan(planning, storage, request, folder)
        else:
            plan = plan_successor(storage, planning.settings, planning.runtimes, request)
        plan = replace(plan, spec=plan.spec.model_copy(update=names))
        if job.run_id:
            admit(storage, job.run_id, plan, job.owner)
        outcome.send(Preview(spec=plan.spec, manifest=plan.manifest))
    except EvalplaneError as error:
        refusal = str(error)
        for field, name in names.items():
            refusal = refusal.replace(str(upload_path(folder, field, uploads[field])), str(name))
        kind = StopRun if isinstance(error, StopRun) else BadInput
        outcome.send(kind(printable(shorten(refusal, 8000), keep="\n")))
    finally:
        storage.close()


def build_spec(request: RunRequest, settings: Settings) -> RunSpec:
    """Builds the request's spec, leaving out its uploaded files."""
    spec = RunSpec(**{name: getattr(request, name) for name in RunIntent.model_fields})
    return with_prices(spec, settings, has_samples=bool(request.samples))


def _plan(planning: PlanningSettings, storage: Storage, request: RunRequest, folder: Path) -> Plan:
    paths = {field: upload_path(folder, field, upload) for field, upload in request.uploads.items()}
    for field, upload in request.uploads.items():
        unpack(storage, upload, paths[field])
    spec = build_spec(request, planning.settings).model_copy(update=paths)
    stored = LocalBackend(planning.settings, storage).stored_answers(spec.answers_from) if spec.answers_from else None
    # An upload's index is cached in the temporary folder, or submitters could fill the server's cache.
    settings = (
        planning.settings.model_copy(update={"cache": folder / "cache"})
        if request.dataset or request.source
        else planning.settings
    )
    tier = choose_tier(spec, settings)
    if tier not in planning.runtimes:  # Another server on this database accepted the request.
        raise StopRun(f"this server does not offer the {tier} sandbox")
    plan = plan_run(
        spec,
        settings,
        lambda declared: (
            planning.runtimes[tier]
            if declared == DEFAULT_RUNTIME
            else inspect_runtime(tier, planning.settings, None, declared)
        ),
        stored,
    )
    if plan.manifest.models:
        check_languages(tier, planning.settings, plan.manifest.runtime.declared)
    if request.dataset and plan.manifest.taskset == "stdio":
        _check_own_time_limits(plan, max(planning.longest_test, plan.manifest.limits.time))
    return plan


def _check_own_time_limits(plan: Plan, max_seconds: float) -> None:
    """Rejects tasks whose own time limit exceeds `max_seconds`. An admin can raise that by raising the run's limit."""
    for task, _ in plan.tasks:
        if (ContestProblem.from_task(task).time_limit or 0) > max_seconds:
            raise BadInput(
                f"{plan.spec.dataset}: the time_limit of {task.id} may be up to {max_seconds:g} s on this server"
            )


def upload_path(folder: Path, field: str, upload: UploadedFile) -> Path:
    """Returns where to unpack an upload. A folder keeps its name, which Harbor uses as the task's id."""
    name = PurePosixPath(upload.name or "").name
    return folder / field / name if upload.is_folder and re.fullmatch(r"\w[\w .+-]{0,59}", name) else folder / field


def _exit_with_server(folder: Path) -> None:
    server = multiprocessing.parent_process()
    if server:
        server.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)
