"""How many trials of each stage a worker takes on. The stages have a lane each, so neither starves the other."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from evalplane.control_plane.store.leases import Lease
from evalplane.domain.runs import Run
from evalplane.domain.trials import Stage
from evalplane.executor.context import Progress
from evalplane.executor.worker_resources import WorkerResources
from evalplane.sandbox.host import usable_cores
from evalplane.sandbox.pool import Pools

# A worker claims ahead as much as it graded in this time, so slow trials are never hoarded.
_AHEAD_SECONDS = 0.2
_AHEAD_PER_SLOT = 1024
# With other runs in the process, claim at least this far ahead: a run with no trial ready loses its turn for a box.
_AHEAD_IN_COMPANY = 3
_WAITING_PER_SLOT = 64
_REWIND_SECONDS = 1.0
_EMPTY_QUEUE_SECONDS = 0.2
_SOLVES_WITHOUT_A_MODEL = 1024
_LEAST_AGENT_BOXES = 4


class Held(NamedTuple):
    task: asyncio.Task[None]
    progress: Progress


class StageLane:
    """Holds up to a fixed number of attempts, and refills in batches."""

    def __init__(self, stage: Stage, size: int) -> None:
        self.stage, self._size = stage, size
        self.held: dict[int, Held] = {}
        self._empty_until = self._rewind_at = 0.0
        self._last_trial = -1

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

    def wanted(self, is_quiet: bool) -> int:
        """`is_quiet` says that no attempt has ended for a moment."""
        room = self._size - len(self.held)
        return room if is_quiet or room * 4 >= self._size else 0


class GradeLane(StageLane):
    """Claims trials at the rate at which the boxes grade them."""

    def __init__(self, pool: Pools, has_company: Callable[[], bool]) -> None:
        super().__init__(Stage.GRADE, _AHEAD_PER_SLOT * pool.slots)
        self._pool, self._slots, self._has_company = pool, pool.slots, has_company
        self._finish_times: deque[float] = deque(maxlen=self._size)

    def finish(self, token: int) -> None:
        super().finish(token)
        self._finish_times.append(time.monotonic())

    def wanted(self, is_quiet: bool) -> int:
        horizon = time.monotonic() - _AHEAD_SECONDS
        while self._finish_times and self._finish_times[0] < horizon:
            self._finish_times.popleft()
        ahead, held = max(len(self._finish_times), _AHEAD_IN_COMPANY * self._has_company()), len(self.held)
        if held < self._slots + (ahead + 1) // 2:
            return self._slots + ahead - held
        # Boxes can stand idle while the held trials wait for something else, such as a reference.
        return self._pool.free_slots if is_quiet and held < _WAITING_PER_SLOT * self._slots else 0


def lanes_for(run: Run, resources: WorkerResources) -> list[StageLane]:
    spec, agents = run.spec, run.manifest.agents
    if agents and agents.has_boxes:
        return [StageLane(stage, spec.boxes or spec.concurrency or usual_agent_boxes()) for stage in resources.stages]
    # Hold twice as many trials as concurrent requests, so that trials waiting to retry leave no request slot idle.
    size = 2 * spec.model_concurrency + 2 if agents or run.manifest.solver.asks_model else _SOLVES_WITHOUT_A_MODEL
    lanes = [StageLane(stage, size) for stage in resources.stages if agents or stage is Stage.SOLVE]
    if resources.pools and Stage.GRADE in resources.stages and not agents:
        lanes.append(GradeLane(resources.pools, lambda: resources.workers > 1))
    return lanes


def usual_agent_boxes() -> int:
    """The default number of agent boxes. It can exceed the cores, since agents mostly wait for their model."""
    return max(_LEAST_AGENT_BOXES, usable_cores())
