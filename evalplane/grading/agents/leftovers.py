"""Ends the processes that an agent has left in the box in which it is about to be graded."""

import re
from collections.abc import Awaitable, Callable

from evalplane.domain.boxes import Box

_ASKS_FOR_PROCESSES = re.compile(
    r"\b(?:daemon\w*|nohup|cron\w*|watcher|long-running|in the background"
    r"|background (?:process|job|task|script|serv)\w*"
    r"|(?:keep|kept|leav|left|stay|remain|continu)\w* (?:\S+ ){0,5}(?:running|alive)"
    r"|(?:be|is|are|still|up and) running"
    r"|(?:start|launch|run|serve)\w* (?:\S+ ){0,5}(?:server|service|worker)s?)\b",
    re.IGNORECASE,
)


def asks_for_processes(instruction: str) -> bool:
    """Whether the instruction asks for a process to be left running.

    The reference alone cannot tell: it may be missing, fail, or start its daemon another way. The pattern is broad,
    since wrongly ending a process fails a right answer, and an agent can keep one anyway by listening on a socket.
    """
    return _ASKS_FOR_PROCESSES.search(" ".join(instruction.split())) is not None


async def end_unneeded(box: Box, task_needs_them: Callable[[], Awaitable[bool]]) -> str:
    """Ends leftover processes other than services, unless the task needs them. Calls `task_needs_them` only if there
    are any. Returns a remark for the log."""
    if not await box.find_leftovers(spare_services=True):
        return ""
    if await task_needs_them():
        return ""
    names = await box.find_leftovers(spare_services=True)
    await box.end_leftovers(spare_services=True)
    return "".join(f"[ended before grading: {name}]\n" for name in names)
