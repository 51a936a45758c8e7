"""Hosts one command's workers in Ray actors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import runs
from evalplane.domain.backend import Work
from evalplane.domain.errors import StopRun
from evalplane.domain.runs import Run
from evalplane.executor.actor import Assignment
from evalplane.executor.pool_size import COMMAND_SIZES, sizes_for
from evalplane.executor.ray_connection import connected_ray
from evalplane.sandbox.host import usable_cores

if TYPE_CHECKING:
    from evalplane.executor.orchestrator import Orchestrator


class _RayWork:
    def __init__(self, orchestrator: "Orchestrator", storage: Storage, run_id: str) -> None:
        self._orchestrator, self._database, self._run_id = orchestrator, storage.database, run_id

    def wait(self, seconds: float) -> None:
        self._orchestrator.step(seconds)
        run = runs.get(self._database, self._run_id)
        obstacles = [run.obstacle] if run and run.state == "stopped" else []
        for obstacle in filter(None, [*obstacles, *(pool.problem for pool in self._orchestrator.status.values())]):
            raise StopRun(obstacle)


@contextmanager
def work_on_ray(run: Run, storage: Storage, assignment: Assignment) -> Iterator[Work]:
    address, boxes = run.spec.ray_address, run.spec.wanted_boxes
    with connected_ray(address, boxes or usable_cores()):
        from evalplane.executor.orchestrator import Orchestrator  # Ray reads its settings when it is imported.

        sizes = sizes_for(boxes, Orchestrator.cpus_by_node()) if address and boxes else COMMAND_SIZES
        orchestrator = Orchestrator(storage, assignment, sizes, write_log=lambda _: None)
        try:
            yield _RayWork(orchestrator, storage, run.id)
        finally:
            orchestrator.drain(0.0)
