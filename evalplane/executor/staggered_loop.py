"""An event loop for a process that feeds many boxes."""

import asyncio
import selectors
from collections import deque

_Event = tuple[selectors.SelectorKey, int]


class _OneAtATime(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self._ready: deque[_Event] = deque()

    def select(self, timeout: float | None = None) -> list[_Event]:
        if not self._ready:
            self._ready.extend(super().select(timeout))
        while self._ready:
            key, events = self._ready.popleft()
            if self.get_map().get(key.fd) is key:  # It may have been closed or changed since.
                return [(key, events)]
        return []


def staggered_loop() -> asyncio.AbstractEventLoop:
    """Handles one ready socket in each iteration.

    The usual loop reads all finished boxes before any gets its next job. They then finish together again, and each
    waits for all the others in every round.
    """
    return asyncio.SelectorEventLoop(_OneAtATime())
