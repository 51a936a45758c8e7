"""A process's warm boxes: a pool for each tier in use, which share its slots."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple

from evalplane.domain.boxes import TierName
from evalplane.domain.errors import EvalplaneError
from evalplane.domain.limits import Limits
from evalplane.domain.runs import RuntimeInfo
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.sandbox.fair_scheduler import Account, FairScheduler
from evalplane.sandbox.runner import Runner
from evalplane.sandbox.tier import LiveAttempts, Tier, TierFactory
from evalplane.telemetry import spans
from evalplane.telemetry.logs import warn

_REAP_SECONDS = 60.0
_UNUSED_SECONDS = 60.0
_USUAL = Limits()


class BoxPool:
    """Boxes start when they are first needed, and a broken one is replaced."""

    def __init__(
        self, tier: Tier, slots: int, niceness: int = 0, turns: FairScheduler | None = None, warm: Sequence[str] = ()
    ) -> None:
        """`warm` names the modules of `standalone.harness` that each box loads in advance."""
        self.tier, self.slots, self._niceness, self._warm = tier, slots, niceness, warm
        self.used_at = time.monotonic()
        self._turns = turns or FairScheduler(slots)
        self._idle: list[Runner] = []

    @property
    def free_slots(self) -> int:
        return self._turns.free

    @asynccontextmanager
    async def runner(
        self,
        rank: int = 0,
        account: Account | None = None,
        limits: Limits = _USUAL,
        on_turn: Callable[[], object] = lambda: None,
    ) -> AsyncIterator[Runner]:
        """`on_turn` is called once it has a slot. Its box may still have to start, which takes a pod seconds."""
        account = account or Account()
        await self._turns.take(account, rank)
        try:
            on_turn()
            facts: spans.Attributes = {"evalplane.tier": self.tier.name, "evalplane.box.warm": bool(self._idle)}
            with account.charged(), spans.within_attempt("box", facts):
                runner = await self._fitting(limits)
                try:
                    yield runner
                finally:
                    if runner.is_idle:
                        self._idle.append(runner)
                    else:
                        await runner.stop()
        finally:
            self.used_at = time.monotonic()
            self._turns.give_back()

    async def _fitting(self, limits: Limits) -> Runner:
        while self._idle:
            if (runner := self._idle.pop()).can_serve(limits):
                return runner
            await runner.stop()
        return await Runner.start(self.tier, self._niceness, limits, self._warm)

    async def stop_idle(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(runner.stop() for runner in idle))

    async def close(self) -> None:
        try:
            await self.stop_idle()
        finally:
            await self.tier.close()


class Pools:
    """No more boxes work at once than there are slots, whatever their tiers."""

    def __init__(self, make_tier: TierFactory, slots: int, niceness: int, live: LiveAttempts) -> None:
        self.slots, self._make_tier, self._niceness, self._live = slots, make_tier, niceness, live
        self._turns = FairScheduler(slots)
        self._opened: dict[tuple[TierName, Runtime], tuple[BoxPool, RuntimeInfo]] = {}
        self._opening: dict[tuple[TierName, Runtime], asyncio.Lock] = {}
        self._keeper: asyncio.Task[None] | None = None

    @property
    def free_slots(self) -> int:
        return self._turns.free

    async def open(self, name: TierName, runtime: Runtime = DEFAULT_RUNTIME) -> tuple[BoxPool, RuntimeInfo]:
        key = name, runtime
        async with self._opening.setdefault(key, asyncio.Lock()):
            if key not in self._opened:
                tier = await asyncio.to_thread(self._make_tier, name, runtime=runtime)
                info = await asyncio.to_thread(tier.runtime_info)
                await self._reap(tier)
                self._opened[key] = BoxPool(tier, self.slots, self._niceness, self._turns), info
                self._keeper = self._keeper or asyncio.create_task(self._keep_house())
        return self._opened[key]

    async def close(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        await asyncio.gather(*(pool.close() for pool, _ in self._opened.values()))

    async def _keep_house(self) -> None:
        """The tier that was used last stays warm."""
        while True:
            await asyncio.sleep(_REAP_SECONDS)
            pools = sorted((pool for pool, _ in self._opened.values()), key=lambda pool: pool.used_at)
            for pool in pools:
                if pool is not pools[-1] and time.monotonic() - pool.used_at > _UNUSED_SECONDS:
                    await pool.stop_idle()
                await self._reap(pool.tier)

    async def _reap(self, tier: Tier) -> None:
        try:
            await tier.reap(self._live)
        except (EvalplaneError, OSError) as error:
            warn("boxes of dead workers could not be removed", tier=tier.name, error=str(error))


class Boxes(NamedTuple):
    """One run's way to a pool."""

    pool: BoxPool
    account: Account
    limits: Limits = _USUAL

    def runner(self, rank: int, on_turn: Callable[[], object] = lambda: None) -> AbstractAsyncContextManager[Runner]:
        return self.pool.runner(rank, self.account, self.limits, on_turn)
