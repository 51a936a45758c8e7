"""Bounds what waits for a box, so that memory does."""

import asyncio
from collections.abc import Callable

from evalplane.server.problems import Refusal

_MAX_BYTES = 512 << 20


class QueueLimit:
    def __init__(self, max_programs: int) -> None:
        self._most, self.programs, self._bytes = max_programs, 0, 0
        self._freed = asyncio.Event()

    def fits(self, programs: int, size: int) -> bool:
        """Any one request fits an empty queue."""
        return not self.programs or (self.programs + programs <= self._most and self._bytes + size <= _MAX_BYTES)

    def check(self, programs: int, size: int) -> None:
        if not self.fits(programs, size):
            raise Refusal(429, f"the queue of rewards is full: {self.programs:,} programs are in it")

    def take(self, programs: int, size: int) -> Callable[[], None]:
        """Gives the function that frees it."""
        self.programs += programs
        self._bytes += size

        def free() -> None:
            self.programs -= programs
            self._bytes -= size
            self._freed.set()

        return free

    async def wait_for(self, size: int) -> None:
        while not self.fits(1, size):
            self._freed.clear()
            await self._freed.wait()
