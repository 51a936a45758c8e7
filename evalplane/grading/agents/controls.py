"""Helps agent tasksets decide who caused a failure: the agent, the task or its set-up."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from evalplane.domain.boxes import Box, BoxOutOfMemory
from evalplane.domain.errors import BoxLost, InfraFault

REWARD = "reward"
BY_REFERENCE = "by_reference"  # a key in `Answer.state` that marks the reference's answers
BROKE_GRADING = "broke_grading"
TRIAL_NOTES = {BROKE_GRADING: "failed because the agent broke its box or its grading, which works in a fresh box"}
T = TypeVar("T")
_ASKS_FOR_PROCESSES = re.compile(
    r"\b(?:daemon\w*|nohup|cron\w*|watcher|long-running|in the background"
    r"|background (?:process|job|task|script|serv)\w*"
    r"|(?:keep|kept|leav|left|stay|remain|continu)\w* (?:\S+ ){0,5}(?:running|alive)"
    r"|(?:be|is|are|still|up and) running"
    r"|(?:start|launch|run|serve)\w* (?:\S+ ){0,5}(?:server|service|worker)s?)\b",
    re.IGNORECASE,
)


@contextmanager
def as_setup_fault() -> Iterator[None]:
    """Reports a lost or out-of-memory box as a set-up fault, since the solver has not acted in it yet."""
    try:
        yield
    except BoxLost as error:
        raise InfraFault(f"set-up: {error}", retry=error.retry) from None
    except BoxOutOfMemory as error:
        raise InfraFault(f"set-up: {error}") from None


class ControlResults:
    """Caches the results of control runs. Each key is computed once, even when trials ask at the same time."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, key: Hashable, compute: Callable[[], Awaitable[T]]) -> T:
        async with self._locks[key]:
            if key not in self._results:
                self._results[key] = await compute()
        return cast(T, self._results[key])


def asks_for_processes(instruction: str) -> bool:
    """Whether the instruction asks for a process to be left running.

    The reference alone cannot tell: it may be missing, fail, or start its daemon another way. The pattern is broad,
    since wrongly ending a process fails a right answer, and an agent can keep one anyway by listening on a socket.
    """
    return _ASKS_FOR_PROCESSES.search(" ".join(instruction.split())) is not None


async def end_unneeded_processes(box: Box, task_needs_them: Callable[[], Awaitable[bool]]) -> str:
    """Ends leftover processes other than services, unless the task needs them. Calls `task_needs_them` only if there
    are any. Returns a remark for the log."""
    if not await box.find_leftovers(spare_services=True):
        return ""
    if await task_needs_them():
        return ""
    names = await box.find_leftovers(spare_services=True)
    await box.end_leftovers(spare_services=True)
    return "".join(f"[ended before grading: {name}]\n" for name in names)
