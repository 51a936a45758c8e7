"""What the workers of one process share."""

import asyncio
import gc
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import holds, leases
from evalplane.control_plane.store.database import Database
from evalplane.domain.boxes import TierName
from evalplane.domain.trials import Stage
from evalplane.executor.claim_limiter import ClaimLimiter
from evalplane.executor.person import Person
from evalplane.sandbox.pool import Pools
from evalplane.sandbox.tier import Tier

# Replies and API requests need little CPU, but need it at once. Waiting for a core costs a graded program nothing.
LOW_NICENESS = 10

_OUTAGE_SECONDS_WHEN_STOPPING = 3.0


@dataclass(frozen=True)
class Leases:
    """Tells a reaper which database this is, and which leases are still live."""

    database: Database

    async def store(self) -> str:
        return await asyncio.to_thread(holds.database_id, self.database)

    async def __call__(self, tokens: Collection[int]) -> Collection[int]:
        return await asyncio.to_thread(leases.live, self.database, tokens)


@dataclass
class WorkerResources:
    storage: Storage
    stages: tuple[Stage, ...]
    lease_seconds: float
    pools: Pools | None = None
    claim_limiter: ClaimLimiter = field(default_factory=ClaimLimiter)
    workers: int = 0
    person: Person | None = None
    # Limits the attempts that hold their own boxes. Lanes limit a single run, but a server has many runs at once.
    agent_slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(1 << 16))

    def __post_init__(self) -> None:
        # A thread in a transaction needs the GIL after each statement, and by default waits 5 ms for it.
        sys.setswitchinterval(0.0005)
        gc.set_threshold(100_000, 20, 100)  # Trials make many small objects and few cycles.

    def add_boxes(self, make_tier: Callable[[TierName], Tier], slots: int, niceness: int) -> Pools:
        self.pools = Pools(make_tier, slots, niceness, Leases(self.storage.database))
        return self.pools

    def lose_patience(self) -> None:
        self.storage.patience.seconds = _OUTAGE_SECONDS_WHEN_STOPPING
