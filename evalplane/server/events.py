"""A run's progress as server-sent events. Event ids are trial sequence numbers, so any API process can resume."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from fastapi.concurrency import run_in_threadpool

from evalplane.control_plane.store import results
from evalplane.domain.errors import EvalplaneError
from evalplane.domain.service import HIDDEN, Token
from evalplane.server.access import may_read_tests
from evalplane.server.messages import json_text
from evalplane.server.service import Service

_POLL_SECONDS = 0.2
# The status is resent as a heartbeat, so that clients can detect a dead connection. The token is rechecked each time.
_REPEAT_SECONDS = 2.0
_PAGE = 500


async def run_events(
    service: Service, token: Token, run_id: str, after: int | None, check_token: Callable[[], object]
) -> AsyncIterator[str]:
    """Streams a run's events, without trial events if `after` is None.

    On an error the stream just ends, and the client's next request gets the error.
    """
    yield "retry: 1000\n\n"
    last_said, repeat_at = None, 0.0
    with suppress(EvalplaneError):
        while not service.is_stopping:
            status = await run_in_threadpool(service.status_for, token, run_id)
            while after is not None and after < status.last_sequence and not service.is_stopping:
                text, after = await run_in_threadpool(_trials, service, token, run_id, after, status.last_sequence)
                yield text
            if not status.is_active and (after is None or after >= status.last_sequence):
                yield _event("end", status)
                return
            is_due = time.monotonic() >= repeat_at
            if is_due:
                await run_in_threadpool(check_token)
                repeat_at = time.monotonic() + _REPEAT_SECONDS
            if is_due or status != last_said:
                last_said = status
                yield _event("status", status)
            await asyncio.sleep(_POLL_SECONDS)


def _trials(service: Service, token: Token, run_id: str, after: int, last_sequence: int) -> tuple[str, int]:
    rows = results.after_sequence(service.database, run_id, after, _PAGE)
    tasks = service.backend.run_records(run_id).tasks
    shows_reasons = may_read_tests(token, service.status(run_id))
    events = []
    for row in rows:
        fields = {name: getattr(row, name) for name in ("sequence", "sample", "status", "reason", "rewards")}
        if row.reason and not shows_reasons:
            fields["reason"] = HIDDEN
        events.append(f"id: {row.sequence}\n" + _event("trial", {"task_id": tasks[row.task].task_id, **fields}))
    return "".join(events), rows[-1].sequence if rows else last_sequence


def _event(name: str, data: object) -> str:
    return f"event: {name}\ndata: {json_text(data)}\n\n"
