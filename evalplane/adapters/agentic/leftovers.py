"""Ends the processes that an agent has left in the box in which it is about to be graded."""

from collections.abc import Awaitable, Callable

from evalplane.domain.boxes import Box


async def end_unneeded(box: Box, task_needs_them: Callable[[], Awaitable[bool]]) -> str:
    """Services stay. The task is asked only if there are other processes. Gives a remark for the log."""
    if not await box.find_leftovers(spare_services=True):
        return ""
    if await task_needs_them():
        return ""
    names = await box.find_leftovers(spare_services=True)
    await box.end_leftovers(spare_services=True)
    return "".join(f"[ended before grading: {name}]\n" for name in names)
