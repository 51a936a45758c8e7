"""What a Ray actor does: it runs one stage of any queued run. A server's box actors also grade its rewards.

It needs no access to the control plane's files.
"""

import asyncio
import math
import os
import time
from collections import deque
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from evalplane import __version__
from evalplane.control_plane.storage import Storage, StorageAddress
from evalplane.control_plane.store.schema import current_revision
from evalplane.domain.boxes import TierName
from evalplane.domain.errors import EvalplaneError, StopRun, StorageDown
from evalplane.domain.limits import Limits
from evalplane.domain.runs import RuntimeInfo
from evalplane.domain.runtimes import Runtime
from evalplane.domain.service import RewardWorkerAddress
from evalplane.domain.trials import Stage
from evalplane.executor.dispatcher import Dispatcher
from evalplane.executor.ray_connection import restore_home
from evalplane.executor.worker import default_agent_boxes
from evalplane.executor.worker_resources import WorkerResources
from evalplane.sandbox.pool import Account, Boxes
from evalplane.sandbox.proof import prove
from evalplane.sandbox.tier import Tier, TierFactory
from evalplane.telemetry.exporters import exporting, variables
from evalplane.telemetry.logs import log_as_json

if TYPE_CHECKING:
    from evalplane.executor.rewards.worker import RewardWorker

_OUTAGE_SECONDS_AT_START = 3.0
_LOG_LINES_KEPT = 10_000


@dataclass(frozen=True)
class Assignment:
    """The settings that an orchestrator gives to all its actors."""

    address: StorageAddress
    make_tier: TierFactory  # called on the actor's own machine
    tiers: Mapping[TierName, RuntimeInfo | None]  # allowed tiers and their expected runtimes, default first
    lease_seconds: float
    niceness: int
    only_run: str | None = None  # or a suite's id. None takes every run that was submitted to a server
    version: str = __version__
    telemetry: dict[str, str] = field(default_factory=variables, repr=False)


class Heartbeat(NamedTuple):
    is_ready: bool
    load: int
    cpu_seconds: float
    stalled_seconds: float
    log: list[str]
    reward_address: RewardWorkerAddress | None


class ActorLoop:
    def __init__(self) -> None:
        self._dispatcher: Dispatcher | None = None
        self._rewards: RewardWorker | None = None
        self._reward_address: RewardWorkerAddress | None = None
        self._drain_within: float | None = None
        self._leave_by = math.inf
        self._alive_at: float | None = None
        self._log: deque[str] = deque(maxlen=_LOG_LINES_KEPT)

    def work(self, assignment: Assignment, name: str, stage: Stage, slots: int) -> str | None:
        """Works until drained. Returns the reason if this machine cannot work, otherwise None."""
        restore_home()
        log_as_json(self._log.append)
        for variable, value in assignment.telemetry.items():
            os.environ.setdefault(variable, value)
        try:
            with exporting():
                asyncio.run(self._work(assignment, name, stage, slots))
        except EvalplaneError as error:
            return str(error)
        except ExceptionGroup as group:
            first = group.exceptions[0]
            if isinstance(first, StorageDown):
                return str(first)
            raise
        return None

    def heartbeat(self) -> Heartbeat:
        dispatcher = self._dispatcher
        stalled = time.monotonic() - self._alive_at if self._alive_at else 0.0
        log = [self._log.popleft() for _ in range(len(self._log))]
        load = sum(part.load for part in (dispatcher, self._rewards) if part)
        return Heartbeat(bool(dispatcher), load, time.process_time(), stalled, log, self._reward_address)

    def drain(self, within: float) -> None:
        self._drain_within, self._leave_by = within, time.monotonic() + within
        if self._rewards:
            self._rewards.leave()
        if self._dispatcher:
            self._dispatcher.drain(within)

    async def _work(self, assignment: Assignment, name: str, stage: Stage, slots: int) -> None:
        if assignment.version != __version__:
            raise StopRun(f"a Ray node has evalplane {__version__}, and not {assignment.version}")
        resources = WorkerResources(_reach_storage(assignment), (stage,), assignment.lease_seconds)
        async with AsyncExitStack() as stack:
            pools = resources.add_boxes(partial(_allowed_tier, assignment), slots, assignment.niceness)
            stack.push_async_callback(pools.close)
            if not assignment.only_run:
                resources.agent_slots = asyncio.Semaphore(default_agent_boxes())
            if stage is Stage.GRADE:
                # Check only the default tier, so that a problem with another stops only the runs that use it.
                tier, wanted = next(iter(assignment.tiers.items()))
                pool, runtime = await pools.open(tier)
                if wanted not in (None, runtime):
                    raise StopRun(f"a Ray node's boxes have {runtime}, and the server's {wanted}")
                await prove(Boxes(pool, Account()), Limits())
            if stage is Stage.GRADE and not assignment.only_run:
                from evalplane.executor.rewards.worker import RewardWorker  # A command's actors need none of it.

                # One box more than its cores, so that none idles while this process deals with a result.
                self._rewards = RewardWorker(assignment.make_tier, slots + 1)
                self._reward_address = await stack.enter_async_context(self._rewards.listening(_node_address()))
            stack.callback(asyncio.create_task(self._keep_signalling_liveness()).cancel)
            self._dispatcher = Dispatcher(resources, name, assignment.only_run)
            if self._drain_within is None:
                await self._dispatcher.work()
                while self._rewards and self._rewards.is_in_use and time.monotonic() < self._leave_by:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)

    async def _keep_signalling_liveness(self) -> None:
        while True:
            self._alive_at = time.monotonic()
            await asyncio.sleep(1)


def _allowed_tier(assignment: Assignment, name: TierName, *, runtime: Runtime) -> Tier:
    if name not in assignment.tiers:
        raise StopRun(f"this server no longer offers the {name} sandbox")
    return assignment.make_tier(name, runtime=runtime)


def _reach_storage(assignment: Assignment) -> Storage:
    storage = Storage(assignment.address)
    usual, storage.patience.seconds = storage.patience.seconds, _OUTAGE_SECONDS_AT_START
    try:
        current_revision(storage.database)
        storage.artifacts.check()
    except StopRun as error:
        raise StopRun(
            f"a Ray node cannot reach the storage: {error}. The embedded servers listen only on loopback, so a "
            "cluster needs EVALPLANE_DATABASE_URL and S3 settings that every node can reach."
        ) from error
    # A server's actors wait out any outage, since nobody is there to resume a stopped run.
    storage.patience.seconds = usual if assignment.only_run else math.inf
    return storage


def _node_address() -> str:
    """The address that Ray's own processes listen on. For a private Ray, that is loopback."""
    import ray

    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
