"""A process's warm boxes, one for each slot."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple

from evalplane.executor.sandbox.runner import Runner
from evalplane.executor.sandbox.tier import Tier
from evalplane.executor.sandbox.turns import Account, Turns
from evalplane.telemetry import spans


class BoxPool:
    """Boxes start when they are first needed, and a broken one is replaced."""

    def __init__(self, tier: Tier, slots: int, niceness: int = 0) -> None:
        self.tier, self.slots, self._niceness = tier, slots, niceness
        self._turns = Turns(slots)
        self._idle: list[Runner] = []

    @property
    def free_slots(self) -> int:
        return self._turns.free

    @asynccontextmanager
    async def runner(self, rank: int = 0, account: Account | None = None) -> AsyncIterator[Runner]:
        account = account or Account()
        await self._turns.take(account, rank)
        try:
            facts: spans.Attributes = {"evalplane.tier": self.tier.name, "evalplane.box.warm": bool(self._idle)}
            with account.charged(), spans.within_attempt("box", facts):
                runner = self._idle.pop() if self._idle else await Runner.start(self.tier, self._niceness)
                try:
                    yield runner
                finally:
                    if runner.is_idle:
                        self._idle.append(runner)
                    else:
                        await runner.stop()
        finally:
            self._turns.give_back()

    async def close(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(runner.stop() for runner in idle))


class Boxes(NamedTuple):
    """One run's way to a pool."""

    pool: BoxPool
    account: Account

    def runner(self, rank: int) -> AbstractAsyncContextManager[Runner]:
        return self.pool.runner(rank, self.account)
