"""What the workers of one process share."""

import asyncio
import math
import sys
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import holds, leases
from evalplane.control_plane.store.database import Database
from evalplane.control_plane.store.leases import Lease
from evalplane.domain.failures import max_attempts_in_worker
from evalplane.domain.garbage_collector import collect_rarely
from evalplane.domain.trials import Stage
from evalplane.executor.person import Person
from evalplane.executor.solve_turns import SolveTurns
from evalplane.sandbox.pool import Pools
from evalplane.sandbox.tier import TierFactory

# Finished but uncommitted attempts count too, so this also bounds memory during a storage outage.
_MAX_ATTEMPTS = 16_384
_PRIORITY_SECONDS = 1.0

# Replies and API requests need little CPU, but need it at once. Waiting for a core costs a graded program nothing.
LOW_NICENESS = 10

_OUTAGE_SECONDS_WHEN_STOPPING = 3.0


class ClaimLimiter:
    """Limits how many attempts one process holds, across all runs.

    If the process dies, each of its trials counts a loss. The more losses a trial has, the fewer attempts may share its
    process.
    """

    def __init__(self) -> None:
        self.claiming = asyncio.Lock()
        self._tokens: set[int] = set()
        self._max_attempts_by_token: dict[int, float] = {}
        self._priority: tuple[object, float] = None, 0.0

    def room_for(self, asker: object, losses: Sequence[int]) -> int:
        """How many of these trials may be claimed, in order. While a trial waits for the process to hold fewer
        attempts, other callers get none."""
        holder, until = self._priority
        if holder is not asker and time.monotonic() < until:
            return 0
        max_attempts = min([_MAX_ATTEMPTS, *self._max_attempts_by_token.values()])
        self._priority = None, 0.0
        for place, lost in enumerate(losses):
            own = max_attempts_in_worker(lost)
            max_attempts = min(max_attempts, own)
            size = len(self._tokens) + place + 1
            if size > max_attempts:
                if size > own:
                    self._priority = asker, time.monotonic() + _PRIORITY_SECONDS
                return place
        return len(losses)

    def enter(self, leases: Iterable[Lease]) -> None:
        for lease in leases:
            self._tokens.add(lease.token)
            company = max_attempts_in_worker(lease.losses)
            if company < math.inf:
                self._max_attempts_by_token[lease.token] = company

    def leave(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._tokens.discard(token)
            self._max_attempts_by_token.pop(token, None)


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
    # By endpoint, in a process whose runs take turns there. Otherwise only the ledger shares an endpoint out.
    solve_turns: dict[object, SolveTurns] | None = None
    has_all_boxes: bool = False  # No other worker would have a free box for a trial that is given back.

    def __post_init__(self) -> None:
        # A thread in a transaction needs the GIL after each statement, and by default waits 5 ms for it.
        sys.setswitchinterval(0.0005)
        collect_rarely()

    def add_boxes(self, make_tier: TierFactory, slots: int, niceness: int) -> Pools:
        self.pools = Pools(make_tier, slots, niceness, Leases(self.storage.database))
        return self.pools

    def shorten_outage_wait(self) -> None:
        self.storage.patience.seconds = _OUTAGE_SECONDS_WHEN_STOPPING
