"""Drives a pool of actors for model calls and one for boxes. Ray holds no state of a run."""

import contextlib
import time
from collections.abc import Callable

import ray

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import leases, orchestrators, queue
from evalplane.control_plane.store.commits import take_back_expired, take_back_from_dead
from evalplane.domain.errors import StorageDown
from evalplane.domain.service import PoolStatus, RewardWorkerAddress
from evalplane.domain.trials import Stage
from evalplane.executor.actor import Assignment
from evalplane.executor.actor_pool import ActorPool
from evalplane.executor.pool_size import PoolSizes, box_capacity, model_capacity
from evalplane.executor.ray_connection import cpus_by_node

_REVIEW_SECONDS = 0.5
_LAST_COMMIT_SECONDS = 5.0


class Orchestrator:
    """Ray must be connected. `write_log` gets the actors' log lines. A server names its `cluster`, for which rewards
    may wait."""

    def __init__(
        self,
        storage: Storage,
        assignment: Assignment,
        sizes: PoolSizes,
        write_log: Callable[[str], object],
        cluster: str | None = None,
    ) -> None:
        self._database, self._only_run = storage.database, assignment.only_run
        self._sizes, self._cluster = sizes, cluster
        self._pools = [ActorPool(stage, assignment, self._take_back, write_log) for stage in (Stage.GRADE, Stage.SOLVE)]
        self._slots = sizes.slots
        self._review_at = 0.0
        self.has_backlog = True  # whether trials or rewards were waiting at the last review

    @property
    def status(self) -> dict[str, PoolStatus]:
        return {pool.name: pool.status for pool in self._pools}

    @property
    def reward_workers(self) -> list[RewardWorkerAddress]:
        return [address for pool in self._pools for address in pool.reward_workers]

    def step(self, seconds: float) -> None:
        if time.monotonic() >= self._review_at:
            self._review_at = time.monotonic() + _REVIEW_SECONDS
            with contextlib.suppress(StorageDown):
                self._review()
        self._listen(seconds)

    def drain(self, within: float, show_life: Callable[[], object] = lambda: None) -> None:
        """Actors get `within` seconds to finish what they hold, and give the rest back."""
        deadline = time.monotonic() + within + _LAST_COMMIT_SECONDS
        for pool in self._pools:
            pool.drain(within)
        while any(pool.calls for pool in self._pools) and time.monotonic() < deadline:
            self._listen(0.1)
            show_life()
        for pool in self._pools:
            pool.kill()

    def _listen(self, seconds: float) -> None:
        ended: list[object] = []
        calls = [call for pool in self._pools for call in pool.calls]
        if calls:
            ray.wait(calls, timeout=seconds)
            ended, _ = ray.wait(calls, num_returns=len(calls), timeout=0)
        else:
            time.sleep(seconds)
        for pool in self._pools:
            pool.listen(set(ended))

    def _review(self) -> None:
        cpus, sizes = cpus_by_node(), self._sizes
        # Chosen once, since actors of mixed sizes would leave CPUs unused. Until a node has CPUs, use one slot.
        self._slots = self._slots or sizes.slots_on(cpus)
        slots = self._slots or 1
        rooms = {
            Stage.GRADE: (sizes.boxes, box_capacity(cpus, slots)),
            Stage.SOLVE: (sizes.models, model_capacity(cpus)),
        }
        self.has_backlog = False
        for pool in self._pools:
            has_backlog = any(run.has_backlog for run in queue.queued(self._database, pool.stage, self._only_run))
            if self._cluster and pool.stage is Stage.GRADE and not has_backlog:
                has_backlog = orchestrators.waiting_rewards(self._database, self._cluster) > 0
            self.has_backlog |= has_backlog
            size, capacity = rooms[pool.stage]
            # An autoscaler adds the first node only for an actor that waits for one.
            pool.resize(size.bounds(capacity or int(has_backlog)), slots, has_backlog, sizes.idle_seconds)
        # If a lost worker held a run's last trials, no other worker is left to notice the expired leases.
        for run_id in queue.with_expired_leases(self._database, self._only_run):
            take_back_expired(self._database, run_id)

    def _take_back(self, actor_name: str) -> bool:
        """Releases a dead actor's leases without waiting for them to expire. Returns whether it held any."""
        held: dict[str, list[int]] = {}
        with contextlib.suppress(StorageDown):
            held = leases.held_by(self._database, actor_name)
            take_back_from_dead(self._database, held)
        return bool(held)
