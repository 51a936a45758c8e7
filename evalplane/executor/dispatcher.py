"""Keeps a worker going in this process for each queued run that has trials of its stage."""

import asyncio
import contextlib
import math
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from evalplane.control_plane.store import metrics as saved_metrics
from evalplane.control_plane.store import queue, runs
from evalplane.control_plane.store.queue import QueuedRun
from evalplane.domain.errors import EvalplaneError, StorageDown
from evalplane.domain.runs import WEIGHTS
from evalplane.domain.text import printable
from evalplane.domain.trials import Stage
from evalplane.executor.timeouts import wait_for_event
from evalplane.executor.worker import Worker
from evalplane.executor.worker_resources import WorkerResources
from evalplane.sandbox.pool import Account
from evalplane.telemetry.instruments import SpanId
from evalplane.telemetry.logs import warn

_POLL_SECONDS = 0.2
_SAVE_SECONDS = 1.0
_IDLE_SECONDS = 3.0
# Each worker polls the database, so their number is bounded. When more runs wait, they take turns.
_MAX_WORKERS = {Stage.GRADE: 8, Stage.SOLVE: 32}
_TURN_SECONDS = {Stage.GRADE: 1.0, Stage.SOLVE: 10.0}
# A box can fail by accident, so grading is tried again before the run is stopped.
_TRIES = {Stage.GRADE: 3, Stage.SOLVE: 1}
_LAST_CALLS_SECONDS = 4.0


@dataclass
class _Job:
    run: QueuedRun
    account: Account
    started_at: float = field(default_factory=time.monotonic)
    worker: Worker | None = None
    is_ending: bool = False

    def end(self, within: float = math.inf) -> None:
        self.is_ending = True
        if self.worker:
            self.worker.wind_down(within)


class Dispatcher:
    def __init__(self, resources: WorkerResources, name: str, only_run: str | None) -> None:
        self._resources, self._database = resources, resources.storage.database
        self._name, self._only_run = name, only_run
        (self._stage,) = resources.stages
        self._jobs: dict[str, _Job] = {}
        self._everyone = Account()
        self._owners: dict[str, Account] = {}
        self._last_turn: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._deadline: float | None = None
        self._loop, self._draining = asyncio.get_running_loop(), asyncio.Event()

    @property
    def load(self) -> int:
        return sum(job.worker.load for job in list(self._jobs.values()) if job.worker)

    def drain(self, within: float) -> None:
        """Stops taking work, and gives the workers `within` seconds to finish. Thread-safe."""
        self._deadline = time.monotonic() + within
        if within < math.inf:
            self._resources.shorten_outage_wait()
        with contextlib.suppress(RuntimeError):  # The event loop may have closed.
            self._loop.call_soon_threadsafe(self._draining.set)

    async def work(self) -> None:
        """Runs until it is drained, or until a storage outage lasts longer than its timeout."""
        save_at = 0.0
        async with asyncio.TaskGroup() as group:
            while self._deadline is None:
                queued = await asyncio.to_thread(queue.queued, self._database, self._stage, self._only_run)
                self._follow(queued)
                waiting = [run for run in queued if run.has_backlog and run.id not in self._jobs]
                for run in self._next_to_start(waiting):
                    group.create_task(self._work_on(self._add(run)))
                if time.monotonic() >= save_at:
                    save_at = time.monotonic() + _SAVE_SECONDS
                    await self._save_metrics()
                await wait_for_event(self._draining, _POLL_SECONDS)
            while self._jobs:
                for job in self._jobs.values():
                    job.end(self._deadline - time.monotonic())
                await asyncio.sleep(_POLL_SECONDS / 4)
        await self._save_metrics()

    def _follow(self, queued: Sequence[QueuedRun]) -> None:
        """Applies changes to the runs: ends workers whose run left the queue or changed, and updates priorities."""
        now = {run.id: run for run in queued}
        for run_id, job in self._jobs.items():
            if run_id not in now:
                job.end(_LAST_CALLS_SECONDS if self._stage is Stage.SOLVE else 0.0)
            elif now[run_id].revision != job.run.revision:
                job.end()
        weights: dict[str, int] = {}
        for run in queued:
            weights[run.owner] = max(weights.get(run.owner, 0), WEIGHTS[run.priority])
        self._owners = {owner: self._owners.get(owner) or Account(self._everyone) for owner in weights}
        for owner, account in self._owners.items():
            account.weight = weights[owner]
        self._last_turn = {run_id: at for run_id, at in self._last_turn.items() if run_id in now}
        self._failures = Counter({run_id: times for run_id, times in self._failures.items() if run_id in now})

    def _next_to_start(self, waiting: list[QueuedRun]) -> list[QueuedRun]:
        """Owners with the fewest workers go first, and then runs that have waited longest, new ones foremost."""
        max_workers, now = _MAX_WORKERS[self._stage], time.monotonic()
        active = [job for job in self._jobs.values() if not job.is_ending]
        workers = Counter(job.run.owner for job in active)
        chosen: list[QueuedRun] = []
        while waiting and len(self._jobs) + len(chosen) < 2 * max_workers:
            run = min(waiting, key=lambda run: (workers[run.owner], self._last_turn.get(run.id, 0.0)))
            if len(active) + len(chosen) >= max_workers:
                due = [
                    job
                    for job in active
                    if now - job.started_at > _TURN_SECONDS[self._stage] * WEIGHTS[job.run.priority]
                    or workers[job.run.owner] > workers[run.owner] + 1
                    or run.id not in self._last_turn
                ]
                if not due:
                    break
                leaving = min(due, key=lambda job: (-workers[job.run.owner], job.started_at))
                leaving.end()
                active.remove(leaving)
                workers[leaving.run.owner] -= 1
            waiting.remove(run)
            chosen.append(run)
            workers[run.owner] += 1
        return chosen

    def _add(self, run: QueuedRun) -> _Job:
        self._jobs[run.id] = job = _Job(run, Account(self._owners[run.owner], WEIGHTS[run.priority]))
        self._last_turn[run.id] = job.started_at
        return job

    async def _work_on(self, job: _Job) -> None:
        run_id = job.run.id
        try:
            run = await asyncio.to_thread(runs.get, self._database, run_id)
            if run and not job.is_ending:
                job.worker = Worker(run, self._resources, job.account, self._name)
                await job.worker.work(_IDLE_SECONDS)
            self._failures.pop(run_id, None)
        except StorageDown:
            raise
        except Exception as error:
            is_known = isinstance(error, EvalplaneError)
            why = printable(str(error) if is_known else f"a worker failed: {type(error).__name__}: {error}")
            details = {} if is_known else {"traceback": traceback.format_exc()}
            warn("a run met an obstacle", span=SpanId.for_run(run_id), run_id=run_id, error=why, **details)
            self._failures[run_id] += 1
            if self._failures[run_id] >= _TRIES[self._stage]:
                del self._failures[run_id]
                await asyncio.to_thread(queue.stop, self._database, job.run, self._stage, why)
            await asyncio.sleep(2 * _POLL_SECONDS)  # A poll in progress must not restart the run.
        finally:
            del self._jobs[run_id]

    async def _save_metrics(self) -> None:
        with contextlib.suppress(StorageDown):
            await asyncio.to_thread(saved_metrics.save, self._database)
