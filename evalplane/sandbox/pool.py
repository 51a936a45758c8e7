"""A process's warm boxes: one pool for each tier and runtime, and the scheduler that shares the slots among them.

Time in boxes is shared evenly between owners, then between an owner's runs, in both cases weighted by priority.
"""

import asyncio
import heapq
import itertools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from evalplane.domain.boxes import TierName
from evalplane.domain.errors import BadInput, EvalplaneError, StopRun
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Outcome, Runnable
from evalplane.domain.runs import RuntimeInfo
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.sandbox.box_clock import BoxClock
from evalplane.sandbox.box_template import BoxTemplate
from evalplane.sandbox.registry import plugin_errors
from evalplane.sandbox.runner import TRIES_WHEN_KILLED, Killed, OutcomeDeduplicator, Runner, Usage
from evalplane.sandbox.tier import LiveAttempts, Tier, TierFactory
from evalplane.telemetry import instruments
from evalplane.telemetry.logs import warn

_REAP_SECONDS = 60.0
_UNUSED_SECONDS = 60.0
_DEFAULT_LIMITS = Limits()
_MAX_SLEEPERS_PER_SLOT = 2


@dataclass(eq=False)
class Account:
    """A run, an owner of runs, or the root of all owners."""

    parent: "Account | None" = None
    weight: float = 1.0
    box_seconds: float = 0.0
    _used: float = 0.0
    _clock: BoxClock = field(default_factory=BoxClock)
    _max_served: float = 0.0  # the highest usage of any child at the time it was served
    waiting: list[tuple[int, int, asyncio.Future[None]]] = field(default_factory=list)

    def used(self) -> float:
        """Returns the seconds spent in boxes, divided by the weight."""
        seconds = self._clock.take_seconds()
        self.box_seconds += seconds
        self._used += seconds / self.weight
        return self._used

    @contextmanager
    def charged(self) -> Iterator[None]:
        self._add_boxes(1)
        try:
            yield
        finally:
            self._add_boxes(-1)

    def _add_boxes(self, boxes: int) -> None:
        self.used()
        self._clock.add_boxes(boxes)
        if self.parent:
            self.parent._add_boxes(boxes)

    def catch_up(self) -> None:
        """Raises the usage to that of the siblings being served, so that idle time earns no credit."""
        if self.parent:
            self._used = max(self.used(), self.parent._max_served)
            self.parent.catch_up()

    def mark_served(self) -> None:
        if self.parent:
            self.parent._max_served = max(self.parent._max_served, self.used())
            self.parent.mark_served()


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
                account.mark_served()
            return
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(account.waiting, (rank, next(self._arrivals), granted))
        self._waiting.add(account)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self.free += 1
        # Deferred, so that a trial that goes straight on to its next suite keeps its slot.
        asyncio.get_running_loop().call_soon(self._serve_next)

    def _serve_next(self) -> None:
        while self.free and self._waiting:
            account = _least_served(self._waiting)
            granted = heapq.heappop(account.waiting)[2]
            if not account.waiting:
                self._waiting.remove(account)
            if not granted.cancelled():
                self.free -= 1
                account.mark_served()
                granted.set_result(None)


def _least_served(runs: Collection[Account]) -> Account:
    owner = min((run.parent or run for run in runs), key=Account.used)
    return min((run for run in runs if (run.parent or run) is owner), key=Account.used)


class BoxPool:
    """The warm boxes of one tier and runtime. They start on demand, and a broken one is replaced.

    Where boxes are forked from a template, another one costs little. So a job that sleeps gives up its slot there.
    """

    def __init__(
        self,
        tier: Tier,
        slots: int,
        niceness: int = 0,
        scheduler: FairScheduler | None = None,
        warm: Sequence[str] = (),
        preload: Sequence[str] = (),
    ) -> None:
        """`warm` names the modules of `standalone.harness` that each box loads in advance, and `preload` others."""
        self.tier, self.slots, self._niceness, self._warm = tier, slots, niceness, warm
        self._preload = preload
        self.used_at = time.monotonic()
        self._scheduler = scheduler or FairScheduler(slots)
        self._idle: list[Runner] = []
        self._template = BoxTemplate(tier) if preload and tier.confinement == "namespaces" else None
        self._users = self._sleepers = 0

    @property
    def free_slots(self) -> int:
        return self._scheduler.free

    @asynccontextmanager
    async def runner(
        self,
        rank: int = 0,
        account: Account | None = None,
        limits: Limits = _DEFAULT_LIMITS,
        on_slot: Callable[[], object] = lambda: None,
    ) -> AsyncIterator[Runner]:
        """Waits for a slot and yields a box. `on_slot` is called before the box starts, which takes a pod seconds."""
        account = account or Account()
        await self._scheduler.take(account, rank)
        has_slot = True

        def give_up_slot() -> None:
            nonlocal has_slot
            if has_slot and self._template and self._sleepers < _MAX_SLEEPERS_PER_SLOT * self.slots:
                has_slot, self._sleepers = False, self._sleepers + 1
                self._scheduler.release()

        self._users += 1
        try:
            on_slot()
            facts: instruments.Attributes = {"evalplane.tier": self.tier.name, "evalplane.box.warm": bool(self._idle)}
            with account.charged(), instruments.within_attempt("box", facts):
                runner = await self._find_runner(limits)
                runner.on_sleep = give_up_slot
                try:
                    yield runner
                finally:
                    if runner.is_idle:
                        self._idle.append(runner)
                    else:
                        await runner.stop()
        finally:
            self.used_at, self._users = time.monotonic(), self._users - 1
            if has_slot:
                self._scheduler.release()
            else:
                self._sleepers -= 1

    async def _find_runner(self, limits: Limits) -> Runner:
        while self._idle:
            runner = self._idle.pop()
            if runner.can_serve(limits):
                return runner
            await runner.stop()
        return await Runner.start(self.tier, self._niceness, limits, self._warm, self._preload, self._template)

    async def stop_idle(self) -> None:
        idle, self._idle = self._idle, []
        await asyncio.gather(*(runner.stop() for runner in idle))
        if self._template and not (self._users or self._idle):
            await self._template.stop()

    async def close(self) -> None:
        try:
            await self.stop_idle()
        finally:
            await self.tier.close()


class Pools:
    """All of a process's pools. They share its slots, which bound the number of boxes at work."""

    def __init__(self, make_tier: TierFactory, slots: int, niceness: int, live: LiveAttempts) -> None:
        self.slots, self._make_tier, self._niceness, self._live = slots, make_tier, niceness, live
        self._scheduler = FairScheduler(slots)
        self._opened: dict[tuple[TierName, Runtime], tuple[BoxPool, RuntimeInfo]] = {}
        self._opening: dict[tuple[TierName, Runtime], asyncio.Lock] = {}
        self._housekeeping: asyncio.Task[None] | None = None

    @property
    def free_slots(self) -> int:
        return self._scheduler.free

    async def open(self, name: TierName, runtime: Runtime = DEFAULT_RUNTIME) -> tuple[BoxPool, RuntimeInfo]:
        key = name, runtime
        async with self._opening.setdefault(key, asyncio.Lock()):
            if key not in self._opened:
                try:
                    tier = await asyncio.to_thread(self._make_tier, name, runtime=runtime)
                except BadInput as error:  # The run was admitted, so it is this machine that lacks something.
                    raise StopRun(str(error)) from error
                with plugin_errors(name):
                    info = await asyncio.to_thread(tier.runtime_info)
                await self._reap(tier)
                pool = BoxPool(tier, self.slots, self._niceness, self._scheduler, preload=runtime.preload)
                self._opened[key] = pool, info
                self._housekeeping = self._housekeeping or asyncio.create_task(self._clean_up_periodically())
        return self._opened[key]

    async def close(self) -> None:
        if self._housekeeping:
            self._housekeeping.cancel()
            await asyncio.wait([self._housekeeping])
        await asyncio.gather(*(pool.close() for pool, _ in self._opened.values()))

    async def _clean_up_periodically(self) -> None:
        """Stops the idle boxes of unused pools, except the last one used, and removes what dead workers have left."""
        while True:
            await asyncio.sleep(_REAP_SECONDS)
            pools = sorted((pool for pool, _ in self._opened.values()), key=lambda pool: pool.used_at)
            for pool in pools:
                if pool is not pools[-1] and time.monotonic() - pool.used_at > _UNUSED_SECONDS:
                    await pool.stop_idle()
                await self._reap(pool.tier)

    async def _reap(self, tier: Tier) -> None:
        try:
            with plugin_errors(tier.name):
                await tier.reap(self._live)
        except (EvalplaneError, OSError) as error:
            warn("boxes of dead workers could not be removed", tier=tier.name, error=str(error))


class Boxes(NamedTuple):
    """A pool, with the account and the limits of the run that uses it."""

    pool: BoxPool
    account: Account
    limits: Limits = _DEFAULT_LIMITS

    def runner(self, rank: int, on_slot: Callable[[], object] = lambda: None) -> AbstractAsyncContextManager[Runner]:
        return self.pool.runner(rank, self.account, self.limits, on_slot)

    async def execute(
        self, program: Runnable, cases: Cases, usage: Usage, rank: int = 0, on_slot: Callable[[], object] = lambda: None
    ) -> AsyncGenerator[Outcome, None]:
        """Yields each outcome once. A program that is killed from outside is started again."""
        deduplicator = OutcomeDeduplicator()
        async with self.runner(rank, on_slot) as runner:
            for tries_left in reversed(range(TRIES_WHEN_KILLED)):
                deduplicator.start_again()
                try:
                    async with aclosing(runner.execute(program, cases, usage)) as batches:
                        async for batch in batches:
                            for outcome in deduplicator.new_in(batch):
                                yield outcome
                    return
                except Killed as killed:
                    if not tries_left:
                        yield killed.failure
