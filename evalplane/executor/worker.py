"""The worker for one run: it claims leases, runs attempts, renews their leases, and commits in batches.

Each stage has a lane, which decides how many of its trials to claim, so that neither stage starves the other.
"""

import asyncio
import math
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from evalplane.control_plane.artifacts import run_scope
from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import commits, leases, results, runs, usage
from evalplane.control_plane.store.commits import Failed
from evalplane.control_plane.store.leases import Lease
from evalplane.control_plane.store.results import CacheHit
from evalplane.domain.agents import JUDGE
from evalplane.domain.backend import WaitForWork
from evalplane.domain.errors import BudgetSpent, StopRun
from evalplane.domain.failures import Setback
from evalplane.domain.runs import MAX_TRIALS, Run
from evalplane.domain.runtimes import DEFAULT_RUNTIME
from evalplane.domain.trials import Stage, WorkerFacts
from evalplane.executor.context import Progress
from evalplane.executor.early_stop import EarlyStop
from evalplane.executor.solve_turns import SolveTurns
from evalplane.executor.stages import Product, Stages
from evalplane.executor.timeouts import wait_for_event
from evalplane.executor.worker_resources import WorkerResources
from evalplane.grading.registry import load_taskset
from evalplane.sandbox.box_clock import BoxClock, current_clock
from evalplane.sandbox.host import usable_cores
from evalplane.sandbox.pool import Account, Boxes, Pools
from evalplane.sandbox.proof import facts_without_boxes, prove
from evalplane.telemetry import instruments
from evalplane.telemetry.instruments import Span, SpanId, current_attempt

if TYPE_CHECKING:
    from evalplane.executor.gateway.gateway import Gateway
    from evalplane.executor.layer_affinity import LayerAffinity

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1.0
# Results are batched for this long. It is also the most finished grading that a crash can lose.
_COMMIT_SECONDS = 0.5
# A trial that has waited this long for its first box goes back to the queue, for a worker with a free one.
_STUCK_SECONDS = 2.0
# When the run has to stop, calls in flight are paid for, and get this long to finish.
_DRAIN_SECONDS = 4.0

# A worker claims ahead as much as it graded in this time, so slow trials are never hoarded.
_AHEAD_SECONDS = 0.2
_AHEAD_PER_SLOT = 1024
# With other runs in the process, claim at least this far ahead: a run with no trial ready loses its turn for a box.
_MIN_AHEAD_WHEN_SHARED = 3
_WAITING_PER_SLOT = 64
_STARTS_AT_ONCE = 8  # Between these, boxes that have finished get their next jobs.
_REWIND_SECONDS = 1.0
_EMPTY_QUEUE_SECONDS = 0.2
_SOLVES_WITHOUT_A_MODEL = 1024
_MIN_AGENT_BOXES = 4

_RUN_OUT_OF_TIME = "the budget is spent: the run has reached --max-time. Resume with more."
_SUITE_OUT_OF_TIME = "the suite's budget is spent: it has reached --max-time. Run it with more."


class _Held(NamedTuple):
    task: asyncio.Task[None]
    progress: Progress


class _Finished(NamedTuple):
    product: Product
    # Encoded at once. A thread that encoded a whole batch would keep the event loop waiting for the GIL.
    artifacts: Sequence[bytes] = ()


class _Lane:
    """Holds up to a fixed number of attempts, and refills in batches."""

    def __init__(self, stage: Stage, size: int) -> None:
        self.stage, self._size = stage, size
        self.held: dict[int, _Held] = {}
        self._empty_until = self._rewind_at = 0.0
        self._last_trial = -1
        self.finished = 0

    @property
    def load(self) -> int:
        return len(self.held)

    @property
    def found_nothing(self) -> bool:
        return time.monotonic() < self._empty_until

    def claim_after(self) -> int:
        """The trial after which the next claim starts.

        Until PostgreSQL vacuums, a claim from the start of the queue scans the dead rows of earlier trials. So claims
        continue from the last one, and only periodically rewind to find requeued trials.
        """
        if time.monotonic() >= self._rewind_at:
            self._last_trial, self._rewind_at = -1, time.monotonic() + _REWIND_SECONDS
        return self._last_trial

    def note_claim(self, wanted: int, claimed: Sequence[Lease]) -> None:
        is_short = len(claimed) < wanted
        self._empty_until = time.monotonic() + _EMPTY_QUEUE_SECONDS if is_short and self._last_trial < 0 else 0.0
        self._last_trial = -1 if is_short else claimed[-1].trial

    def look_again(self) -> None:
        self._empty_until = 0.0

    def finish(self, token: int) -> None:
        self.held.pop(token, None)
        self.finished += 1

    def close(self) -> None:
        """Called when the lane will claim no more."""

    def wanted(self, is_quiet: bool) -> int:
        """`is_quiet` says that no attempt has ended for a moment."""
        room = self._size - len(self.held)
        return room if is_quiet or room * 4 >= self._size else 0


class _SharedSolveLane(_Lane):
    """Claims only in its run's turn at the endpoint."""

    def __init__(self, turns: SolveTurns, trials: int, account: Account, lanes: Sequence[_Lane]) -> None:
        super().__init__(Stage.SOLVE, turns.size)
        self._turns, self._trials, self._account = turns, trials, account
        self._grade_lanes = [lane for lane in lanes if lane.stage is Stage.GRADE]

    @property
    def grading_seconds(self) -> float:
        return self._account.box_seconds / max(1, sum(lane.finished for lane in self._grade_lanes))

    def note_claim(self, wanted: int, claimed: Sequence[Lease]) -> None:
        super().note_claim(wanted, claimed)
        self._turns.note_claim(self, len(claimed), is_last=self.found_nothing)

    def close(self) -> None:
        self._turns.leave(self)

    def wanted(self, is_quiet: bool) -> int:
        room = self._turns.room_for(self, self._trials)
        return room if room > 0 and (is_quiet or room * 4 >= self._size) else 0


class _GradeLane(_Lane):
    """Claims trials at the rate at which the boxes grade them."""

    def __init__(self, pool: Pools, is_shared: Callable[[], bool]) -> None:
        super().__init__(Stage.GRADE, _AHEAD_PER_SLOT * pool.slots)
        self._pool, self._slots, self._is_shared = pool, pool.slots, is_shared
        self._finish_times: deque[float] = deque(maxlen=self._size)

    def finish(self, token: int) -> None:
        super().finish(token)
        self._finish_times.append(time.monotonic())

    def wanted(self, is_quiet: bool) -> int:
        horizon = time.monotonic() - _AHEAD_SECONDS
        while self._finish_times and self._finish_times[0] < horizon:
            self._finish_times.popleft()
        ahead, held = max(len(self._finish_times), _MIN_AHEAD_WHEN_SHARED * self._is_shared()), len(self.held)
        if held < self._slots + (ahead + 1) // 2:
            return self._slots + ahead - held
        # Boxes can stand idle while the held trials wait for something else, such as a reference.
        return self._pool.free_slots if is_quiet and held < _WAITING_PER_SLOT * self._slots else 0


def _lanes_for(run: Run, resources: WorkerResources, account: Account) -> list[_Lane]:
    spec, agents = run.spec, run.manifest.agents
    if agents and agents.has_boxes:
        return [_Lane(stage, spec.boxes or spec.concurrency or default_agent_boxes()) for stage in resources.stages]
    # Hold twice as many trials as concurrent requests, so that trials waiting to retry leave no request slot idle.
    size = 2 * spec.model_concurrency + 2 if agents or run.manifest.solver.asks_model else _SOLVES_WITHOUT_A_MODEL
    lanes = [_Lane(stage, size) for stage in resources.stages if agents or stage is Stage.SOLVE]
    if resources.pools and Stage.GRADE in resources.stages and not agents:
        lanes.append(_GradeLane(resources.pools, lambda: resources.workers > 1))
    if resources.solve_turns is not None and run.manifest.solver.asks_model:
        turns = resources.solve_turns.setdefault((spec.endpoint.base_url, size), SolveTurns(size))
        shared = _SharedSolveLane(turns, run.manifest.trials - run.committed, account, lanes)
        lanes = [shared if lane.stage is Stage.SOLVE else lane for lane in lanes]
    return lanes


def default_agent_boxes() -> int:
    """The default number of agent boxes. It can exceed the cores, since agents mostly wait for their model."""
    return max(_MIN_AGENT_BOXES, usable_cores())


class Worker:
    def __init__(self, run: Run, resources: WorkerResources, account: Account, name: str = "") -> None:
        self.id = name + secrets.token_hex(6)
        self._run, self._resources, self._database = run, resources, resources.storage.database
        self._account, self._rental_clock = account, BoxClock()
        self._boxes: Boxes | None = None
        self._affinity: LayerAffinity | None = None
        self._gateways: dict[str, Gateway] = {}
        self._lanes = _lanes_for(run, resources, account)
        self._open_lanes = list(self._lanes)
        self._attempts: dict[int, SpanId] = {}  # every attempt that is claimed and not yet committed
        self._uncommitted: dict[int, _Finished] = {}
        self._obstacle: StopRun | None = None
        self._early_stop: EarlyStop | None = None
        self._drained_at = self._out_of_time_at = math.inf
        self._out_of_time = _RUN_OUT_OF_TIME
        self._changed = asyncio.Event()
        self._committing = asyncio.Lock()

    @property
    def load(self) -> int:
        return len(self._attempts)

    def wind_down(self, within: float = math.inf) -> None:
        """Stops claiming, so that the worker ends once its attempts finish. Attempts still open after `within` seconds
        are requeued. Thread-safe."""
        self._open_lanes = []
        self._drained_at = min(self._drained_at, time.monotonic() + within)

    async def work(self, idle_seconds: float = math.inf) -> None:
        """Works until the run has no open trial, or has had none for this worker for `idle_seconds`. Raises StopRun if
        it cannot continue."""
        self._resources.workers += 1
        try:
            await self._work(idle_seconds)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            for lane in self._lanes:
                lane.close()
            self._resources.workers -= 1
            self._resources.claim_limiter.leave(self._attempts)
        if self._obstacle:
            raise self._obstacle

    async def _work(self, idle_seconds: float) -> None:
        run = self._run
        current_clock.set(self._rental_clock)
        async with AsyncExitStack() as stack:
            await asyncio.to_thread(self._register, await self._facts())
            loops = [self._keep_leases, self._keep_committing]
            if run.manifest.until:
                self._early_stop = await asyncio.to_thread(EarlyStop, self._database, run, run.manifest.until)
                await asyncio.to_thread(self._early_stop.check)
                loops.append(self._keep_deciding)
            for role in self._roles():
                from evalplane.executor.gateway.gateway import Gateway  # Its HTTP client is slow to import.

                self._gateways[role] = gateway = Gateway(self._database, run, self.id, role)
                stack.push_async_callback(gateway.close)
                loops.append(gateway.ledger_batcher.keep_exchanging)
            stages = await asyncio.to_thread(Stages, run, self._resources, self._boxes, self._gateways)
            cache = self._boxes.pool.tier.cache if self._boxes else None
            if cache and run.manifest.agents and run.manifest.agents.has_layers:
                from evalplane.executor.layer_affinity import LayerAffinity

                self._affinity = await asyncio.to_thread(LayerAffinity, run, self._resources.storage, cache)
            async with asyncio.TaskGroup() as group:
                running = [group.create_task(step()) for step in loops]
                await self._keep_claiming(stages, group, idle_seconds)
                for lane in self._lanes:
                    for token in list(lane.held):
                        self._release(lane, token, "the worker was stopped")
                for task in running:
                    task.cancel()
        await self._commit()
        await asyncio.to_thread(self._clock_in, _HEARTBEAT_SECONDS)

    def _roles(self) -> list[str]:
        """A machine that only grades needs no key but the judge's."""
        return [role for role in self._run.manifest.models if Stage.SOLVE in self._resources.stages or role == JUDGE]

    async def _facts(self) -> WorkerFacts:
        manifest = self._run.manifest
        agents, grades = manifest.agents, Stage.GRADE in self._resources.stages
        needs_boxes = agents.has_boxes or (agents.runs_programs and grades) if agents else grades
        if not (self._resources.pools and needs_boxes and manifest.grades):
            return facts_without_boxes()
        declared = manifest.runtime.declared
        if declared != DEFAULT_RUNTIME and declared != load_taskset(manifest.taskset, manifest.options).runtime:
            raise StopRun(f"run {self._run.id} names a runtime ({declared}) that its taskset here does not declare")
        pool, runtime = await self._resources.pools.open(manifest.tier, declared)
        self._boxes = Boxes(pool, self._account, manifest.limits)
        if runtime != manifest.runtime:
            started_with = [manifest.runtime.image or manifest.runtime.python, *manifest.runtime.differences(runtime)]
            raise StopRun(
                f"run {self._run.id} was started with another Python or other packages in its boxes "
                f"({'; '.join(started_with[:6])}). Give every machine the same, and resume it."
            )
        return await prove(self._boxes, manifest.limits)

    def _register(self, facts: WorkerFacts) -> None:
        leases.register_worker(self._database, self.id, facts)
        self._clock_in(0.0)

    async def _keep_claiming(self, stages: Stages, group: asyncio.TaskGroup, idle_seconds: float) -> None:
        is_quiet, busy_at = False, time.monotonic()
        while time.monotonic() < self._drained_at:
            if time.monotonic() >= self._out_of_time_at:
                self._obstacle = BudgetSpent(self._out_of_time)
                return
            if not self._open_lanes and any(gateway.ledger_batcher.pause for gateway in self._gateways.values()):
                self.wind_down(_DRAIN_SECONDS)  # The endpoint may never come back.
            self._changed.clear()
            for lane in self._open_lanes:
                if not lane.found_nothing and (wanted := lane.wanted(is_quiet)):
                    await self._claim_and_start(stages, group, lane, wanted)
            if any(lane.held for lane in self._lanes):
                busy_at = time.monotonic()
            elif all(lane.found_nothing for lane in self._open_lanes):
                if await self._commit():
                    continue
                if self._open_lanes != self._lanes or time.monotonic() - busy_at > idle_seconds:
                    return
                if idle_seconds == math.inf and not await asyncio.to_thread(runs.is_open, self._database, self._run.id):
                    return
            is_quiet = not await wait_for_event(self._changed, _POLL_SECONDS)

    async def _claim_and_start(self, stages: Stages, group: asyncio.TaskGroup, lane: _Lane, wanted: int) -> None:
        claim_limiter = self._resources.claim_limiter
        async with claim_limiter.claiming:
            claimed, cached = await asyncio.to_thread(self._claim, lane, wanted)
            claim_limiter.enter(claimed)
        lane.note_claim(wanted, claimed)
        if len(claimed) < wanted and not lane.found_nothing:
            self._changed.set()
        for count, lease in enumerate(claimed, start=1):
            self._attempts[lease.token] = SpanId.for_attempt(lease.trace_id, lease.token)
            progress = Progress()
            attempt = self._attempt(stages, lane, lease, cached.get(lease.grade_key or ""), progress)
            lane.held[lease.token] = _Held(group.create_task(attempt), progress)
            if count % _STARTS_AT_ONCE == 0:
                await asyncio.sleep(0)

    def _claim(self, lane: _Lane, count: int) -> tuple[list[Lease], dict[str, CacheHit]]:
        seconds, room_for = self._resources.lease_seconds, partial(self._resources.claim_limiter.room_for, lane)
        before = self._early_stop.solve_before if self._early_stop and lane.stage is Stage.SOLVE else MAX_TRIALS
        preferred = self._affinity.preferred_tasks() if self._affinity else []
        after = -1 if preferred else lane.claim_after()
        claimed = leases.claim(
            self._database, self._run.id, lane.stage, self.id, count, seconds, after, room_for, before, preferred
        )
        keys = [lease.grade_key for lease in claimed if lease.grade_key] if self._run.manifest.cache else []
        return claimed, results.cached_verdicts(self._database, keys) if keys else {}

    async def _attempt(
        self, stages: Stages, lane: _Lane, lease: Lease, cached: CacheHit | None, progress: Progress
    ) -> None:
        current_attempt.set(self._attempts[lease.token])
        try:
            product = await stages.attempt(lease, cached, progress)
        except StopRun as obstacle:
            if lane.stage is Stage.GRADE and JUDGE not in self._gateways:
                raise
            product = Failed(lease.token, Setback.RELEASED, str(obstacle))
            self._open_lanes = [other for other in self._open_lanes if other is not lane]
            lane.close()
            if not self._obstacle:
                self._obstacle = obstacle
                # A spent budget leaves no call in flight, and every answer that was paid for is still graded.
                if not isinstance(obstacle, BudgetSpent):
                    self._drained_at = min(self._drained_at, time.monotonic() + _DRAIN_SECONDS)
        instruments.ATTEMPT_TIME.record(time.monotonic() - progress.claimed_at, stage=lease.stage)
        self._uncommitted[lease.token] = _Finished(product, () if isinstance(product, Failed) else product.artifacts())
        lane.finish(lease.token)
        self._changed.set()

    async def _keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_SECONDS)
            if not await self._commit():
                await self._record_sandbox_time()

    async def _record_sandbox_time(self) -> None:
        seconds = self._rental_clock.take_seconds()
        if seconds:
            await asyncio.to_thread(usage.add_sandbox_time, self._database, self._run.id, seconds)

    async def _keep_deciding(self) -> None:
        while self._early_stop:
            await asyncio.sleep(_EMPTY_QUEUE_SECONDS)
            await asyncio.to_thread(self._early_stop.check)

    async def _commit(self) -> bool:
        async with self._committing:
            batch = dict(self._uncommitted)
            if batch:
                attempts = [self._attempts[token] for token in batch]
                storage, finished = self._resources.storage, list(batch.values())
                await self._record_sandbox_time()
                await asyncio.to_thread(_commit_batch, storage, self._run.id, finished, attempts)
                for token in batch:
                    del self._uncommitted[token], self._attempts[token]
                self._resources.claim_limiter.leave(batch)
                for lane in self._lanes:
                    lane.look_again()
                self._changed.set()
            return bool(batch)

    async def _keep_leases(self) -> None:
        # A thread of its own, so that a stalled upload cannot cost the leases.
        thread = ThreadPoolExecutor(1)
        max_wait = math.inf if self._resources.has_all_boxes else _STUCK_SECONDS
        try:
            while True:
                await asyncio.sleep(min(_HEARTBEAT_SECONDS, self._resources.lease_seconds / 4))
                tokens = set(self._attempts)
                lost = tokens - await asyncio.get_running_loop().run_in_executor(thread, self._heartbeat, list(tokens))
                for lane in self._lanes:
                    for token, (_, progress) in list(lane.held.items()):
                        waited = time.monotonic() - progress.claimed_at
                        if token in lost:
                            self._release(lane, token, "the lease was lost")
                        elif progress.wants_box and not progress.had_box and waited > max_wait:
                            self._release(lane, token, "no box came free")
        finally:
            thread.shutdown(wait=False)

    def _heartbeat(self, tokens: list[int]) -> set[int]:
        good = leases.renew(self._database, tokens, self._resources.lease_seconds)
        commits.take_back_expired(self._database, self._run.id)
        self._clock_in(self._resources.lease_seconds)
        return good

    def _clock_in(self, max_seconds: float) -> None:
        worked = usage.clock_in(self._database, self._run.id, max_seconds)
        seconds_left = (self._run.spec.budget.time or math.inf) - worked.seconds
        if worked.suite_seconds_left is not None and worked.suite_seconds_left <= seconds_left:
            seconds_left, self._out_of_time = worked.suite_seconds_left, _SUITE_OUT_OF_TIME
        self._out_of_time_at = time.monotonic() + seconds_left

    def _release(self, lane: _Lane, token: int, why: str) -> None:
        lane.held.pop(token).task.cancel()
        self._uncommitted[token] = _Finished(Failed(token, Setback.RELEASED, why))
        self._changed.set()


def _commit_batch(storage: Storage, run_id: str, batch: Sequence[_Finished], attempts: Sequence[SpanId]) -> None:
    """Stores the artifacts first, and then runs one fenced transaction."""
    started = time.time()
    artifacts = (artifact for finished in batch for artifact in finished.artifacts)
    refs = map(str, storage.artifacts.put(run_scope(run_id), artifacts))
    endings = [product if isinstance(product, Failed) else product.stored(refs) for product, _ in batch]
    commits.commit(storage.database, run_id, endings)
    ended = time.time()
    instruments.COMMIT_TIME.record(ended - started)
    sink = instruments.sink
    if sink:
        for attempt in attempts:
            sink.record(Span("commit", {"evalplane.batch.size": len(batch)}, None, attempt, start=started, end=ended))


@contextmanager
def work_locally(run: Run, resources: WorkerResources) -> Iterator[WaitForWork]:
    """Hosts the worker in this process, which spares a run the seconds that Ray takes to start."""
    worker = Worker(run, resources, Account())

    async def work() -> None:
        try:
            await worker.work()
        finally:
            if resources.pools:
                await resources.pools.close()

    def wait_for_work(seconds: float) -> None:
        if wait([working], seconds).done:
            working.result()

    with ThreadPoolExecutor(1, "worker") as thread:
        try:
            working = thread.submit(asyncio.run, work())
            yield wait_for_work
        finally:
            resources.shorten_outage_wait()
            worker.wind_down(0.0)
