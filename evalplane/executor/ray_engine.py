"""Hosts one command's workers in Ray actors."""

from collections.abc import Iterator
from contextlib import contextmanager

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import runs
from evalplane.domain.backend import WaitForWork
from evalplane.domain.errors import StopRun
from evalplane.domain.runs import Run
from evalplane.executor.actor import Assignment
from evalplane.executor.pool_size import COMMAND_SIZES, sizes_for
from evalplane.executor.ray_connection import connected_ray
from evalplane.sandbox.host import usable_cores


@contextmanager
def work_on_ray(run: Run, storage: Storage, assignment: Assignment) -> Iterator[WaitForWork]:
    address, boxes = run.spec.ray_address, run.spec.wanted_boxes
    with connected_ray(address, boxes or usable_cores()):
        from evalplane.executor.orchestrator import Orchestrator  # Ray reads its settings when it is imported.

        sizes = sizes_for(boxes, Orchestrator.cpus_by_node()) if address and boxes else COMMAND_SIZES
        orchestrator = Orchestrator(storage, assignment, sizes, write_log=lambda _: None)

        def wait(seconds: float) -> None:
            orchestrator.step(seconds)
            now = runs.get(storage.database, run.id)
            obstacles = [now.obstacle] if now and now.state == "stopped" else []
            for obstacle in filter(None, [*obstacles, *(pool.problem for pool in orchestrator.status.values())]):
                raise StopRun(obstacle)

        try:
            yield wait
        finally:
            orchestrator.drain(0.0)
