"""Decides who gets the next free box.

Time in boxes is shared evenly between owners, then between an owner's runs, in both cases weighted by priority.
"""

import asyncio
import heapq
import itertools
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass(eq=False)
class Account:
    """A run, an owner of runs, or the root of all owners."""

    parent: "Account | None" = None
    weight: float = 1.0
    _used: float = 0.0
    _boxes: int = 0
    _since: float = 0.0
    _front: float = 0.0  # the highest usage of any child at the time it was served
    waiting: list[tuple[int, int, asyncio.Future[None]]] = field(default_factory=list)

    def used(self) -> float:
        """Returns the seconds spent in boxes, divided by the weight."""
        now = time.monotonic()
        self._used += self._boxes * (now - self._since) / self.weight
        self._since = now
        return self._used

    @contextmanager
    def charged(self) -> Iterator[None]:
        self._take(1)
        try:
            yield
        finally:
            self._take(-1)

    def _take(self, boxes: int) -> None:
        self.used()
        self._boxes += boxes
        if self.parent:
            self.parent._take(boxes)

    def catch_up(self) -> None:
        """Raises the usage to that of the siblings being served, so that idle time earns no credit."""
        if self.parent:
            self._used = max(self.used(), self.parent._front)
            self.parent.catch_up()

    def lead(self) -> None:
        if self.parent:
            self.parent._front = max(self.parent._front, self.used())
            self.parent.lead()


class FairScheduler:
    """Gives each free slot to the least served run. Within one run, the lowest rank is served first."""

    def __init__(self, slots: int) -> None:
        self.free = slots
        self._waiting: set[Account] = set()
        self._arrivals = itertools.count()

    async def take(self, account: Account, rank: int) -> None:
        account.catch_up()
        if self.free:
            self.free -= 1
            if not self._waiting:
                account.lead()
            return
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(account.waiting, (rank, next(self._arrivals), turn))
        self._waiting.add(account)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.give_back()
            raise

    def give_back(self) -> None:
        self.free += 1
        # Deferred, so that a trial that goes straight on to its next suite keeps its slot.
        asyncio.get_running_loop().call_soon(self._serve_next)

    def _serve_next(self) -> None:
        while self.free and self._waiting:
            account = _least_served(self._waiting)
            turn = heapq.heappop(account.waiting)[2]
            if not account.waiting:
                self._waiting.remove(account)
            if not turn.cancelled():
                self.free -= 1
                account.lead()
                turn.set_result(None)


def _least_served(runs: Collection[Account]) -> Account:
    owner = min((run.parent or run for run in runs), key=Account.used)
    return min((run for run in runs if (run.parent or run) is owner), key=Account.used)
