"""Keeps quick programs from waiting behind slow ones, which cannot be told apart beforehand.

Every program starts in the first lane. One that has outstayed a lane while others wait for it is ended, and starts
again in the next. Each lane has boxes of its own, so a program waits only for those that are about as quick.
"""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from evalplane.domain.limits import Limits
from evalplane.sandbox.pool import Account, BoxPool
from evalplane.sandbox.runner import Runner
from evalplane.sandbox.tier import Tier

# The seconds that a program may spend on one test, and the niceness of the boxes. A run's boxes are nicer than all of
# these, so the kernel puts rewards first and still gives runs a share.
_LANES = ((0.02, 0), (0.3, 3), (math.inf, 6))
# A program that keeps finishing tests is no endless loop, and may stay this many times as long.
_GRACE = 12
_WARM = ("asserts", "whole_program")


class RewardLane:
    def __init__(self, tier: Tier, slots: int, seconds: float, niceness: int) -> None:
        self.pool, self._seconds = BoxPool(tier, slots, niceness, warm=_WARM), seconds
        self._waiting = 0
        self._everyone = Account()
        self._owners: WeakValueDictionary[str, Account] = WeakValueDictionary()

    @asynccontextmanager
    async def runner(self, owner: str, rank: int, limits: Limits) -> AsyncIterator[Runner]:
        """Owners share the boxes evenly."""
        account = self._owners.get(owner) or self._owners.setdefault(owner, Account(Account(self._everyone)))
        self._waiting += 1
        is_waiting = True
        try:
            async with self.pool.runner(rank, account, limits) as runner:
                self._waiting -= 1
                is_waiting = False
                yield runner
        finally:
            self._waiting -= is_waiting

    def is_outstayed(self, on_this_test: float, in_all: float) -> bool:
        is_slow = on_this_test > self._seconds or in_all > _GRACE * self._seconds
        return is_slow and bool(self._waiting) and not self.pool.free_slots


class RewardLanes:
    def __init__(self, tier: Tier, slots: int) -> None:
        self._tier = tier
        self.all = [RewardLane(tier, slots, *lane) for lane in _LANES]

    async def stop_idle(self) -> None:
        await asyncio.gather(*(lane.pool.stop_idle() for lane in self.all))

    async def close(self) -> None:
        await self.stop_idle()
        await self._tier.close()
