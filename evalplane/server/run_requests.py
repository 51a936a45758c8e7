"""Accepts requests for runs: once for each idempotency key, and only while the queue has room."""

import asyncio
import time
from functools import partial

from fastapi.concurrency import run_in_threadpool

from evalplane.control_plane.store import orchestrators, submissions
from evalplane.control_plane.store.submissions import KnownSubmission, NewSubmission
from evalplane.domain.base import canonical_json, json_digest
from evalplane.domain.errors import BadInput, Conflict, NotFound, StopRun
from evalplane.domain.runs import new_run_id
from evalplane.domain.service import RunRequest, RunStatus, Token
from evalplane.domain.text import shorten
from evalplane.server.access import check_may_read_tests
from evalplane.server.messages import Refusal
from evalplane.server.planner_process import build_spec
from evalplane.server.policy import Policy, objection
from evalplane.server.service import Service

# Most input is parsed within this time, so a refusal can usually be returned in the response itself.
_WAIT_SECONDS = 1.25
_POLL_SECONDS = 0.025


async def submit(service: Service, token: Token, request: RunRequest, key: str | None) -> tuple[RunStatus, bool]:
    """Returns the run, and whether this request created it."""
    deadline, run_id = time.monotonic() + _WAIT_SECONDS, new_run_id()
    known = await run_in_threadpool(_record, service, token, request, key, run_id)
    service.planner.wake()
    while True:
        try:
            status = await run_in_threadpool(service.status_for, token, known.id)
        except NotFound:
            raise Conflict(f"run {known.id} was refused or deleted while this request waited for it") from None
        if status.state == "refused":
            await run_in_threadpool(service.backend.delete, status.id)
            raise BadInput(str(status.error))
        if status.state != "preparing" or time.monotonic() >= deadline:
            return status, known.id == run_id
        await asyncio.sleep(_POLL_SECONDS)


def checked(service: Service, token: Token, request: RunRequest) -> RunRequest:
    """Runs every check that does not need the request's files, and returns the completed request."""
    request = Policy(service.config, token).settle(request)
    build_spec(request, service.settings)
    stored = service.uploaded(token, [upload.digest for upload in request.uploads.values()])
    for field, upload in request.uploads.items():
        if upload.digest not in stored:
            raise BadInput(f"{field}: the server has no upload {upload.digest} of yours. Send it to /v1/uploads first.")
    if request.answers_from:
        source = service.backend.find(request.answers_from)
        if not source:
            raise BadInput(f"run {shorten(request.answers_from)}, whose answers are to be graded, is not in this store")
        check_may_read_tests(token, source)
        # Use the full id, so that the planner reads the same run that was checked.
        return request.model_copy(update={"answers_from": source.id})
    return request


def _record(service: Service, token: Token, request: RunRequest, key: str | None, run_id: str) -> KnownSubmission:
    # The digest includes which limits were set: an omitted limit is the taskset's, which may differ from the default.
    without_names = request.model_dump(exclude={field: {"name"} for field in request.uploads})
    intent = json_digest(without_names, sorted(request.limits.model_fields_set))
    known: KnownSubmission | str | None = submissions.with_key(service.database, token.owner, key) if key else None
    if known is None:
        request = checked(service, token, request)
        boxes = orchestrators.pools(service.database).get("boxes")
        if boxes and boxes.problem:
            raise StopRun(f"no worker can grade: {boxes.problem}")
        text = canonical_json(request.model_dump(exclude_unset=True)).decode()
        new = NewSubmission(
            run_id, token.owner, key, intent, text, [upload.digest for upload in request.uploads.values()]
        )
        known = submissions.add(service.database, new, partial(objection, service.config.admission))
    if isinstance(known, str):
        raise Refusal(429, known)
    if known.intent_digest != intent:
        raise Conflict(f"this Idempotency-Key belongs to run {known.id}, which was asked for with another intent")
    return known
