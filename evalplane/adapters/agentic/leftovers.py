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
    """A task may have no reference, or one that fails or gets its daemon in another way. The pattern is wide, since a
    process that is wrongly ended fails a right answer, and an agent can keep one anyway by listening on a socket."""
    return _ASKS_FOR_PROCESSES.search(" ".join(instruction.split())) is not None


async def end_unneeded(box: Box, task_needs_them: Callable[[], Awaitable[bool]]) -> str:
    """Services stay. The task is asked only if there are other processes. Gives a remark for the log."""
    if not await box.find_leftovers(spare_services=True):
        return ""
    if await task_needs_them():
        return ""
    names = await box.find_leftovers(spare_services=True)
    await box.end_leftovers(spare_services=True)
    return "".join(f"[ended before grading: {name}]\n" for name in names)
