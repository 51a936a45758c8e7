"""Hosts one command's workers in Ray actors."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import runs
from evalplane.domain.backend import WaitForWork
from evalplane.domain.errors import StopRun
from evalplane.domain.runs import Run, RunSpec
from evalplane.domain.suites import WaitForSuite
from evalplane.executor.actor import Assignment
from evalplane.executor.pool_size import command_sizes
from evalplane.executor.ray_connection import connected_ray, cpus_by_node
from evalplane.sandbox.host import usable_cores

if TYPE_CHECKING:
    from evalplane.executor.orchestrator import Orchestrator

_POLL_SECONDS = 0.05


@contextmanager
def work_on_ray(run: Run, storage: Storage, assignment: Assignment) -> Iterator[WaitForWork]:
    with _orchestrator(run.spec, run.spec.wanted_boxes, storage, assignment) as orchestrator:

        def wait(seconds: float) -> None:
            if orchestrator.has_backlog:
                orchestrator.step(seconds)
            else:  # The last trials have been claimed, and the command should end as soon as they do.
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline and runs.is_open(storage.database, run.id):
                    orchestrator.step(_POLL_SECONDS)
            now = runs.get(storage.database, run.id)
            obstacles = [now.obstacle] if now and now.state == "stopped" else []
            for obstacle in filter(None, [*obstacles, *(pool.problem for pool in orchestrator.status.values())]):
                raise StopRun(obstacle)

        yield wait


@contextmanager
def work_on_suite_on_ray(unfinished: Sequence[Run], storage: Storage, assignment: Assignment) -> Iterator[WaitForSuite]:
    spec, run_ids = unfinished[0].spec, [run.id for run in unfinished]
    with _orchestrator(spec, spec.boxes, storage, assignment) as orchestrator:

        def wait(seconds: float) -> Mapping[str, str] | None:
            orchestrator.step(seconds)
            now = [run for run in runs.get_many(storage.database, run_ids) if not run.finished_at]
            problem = next(filter(None, (pool.problem for pool in orchestrator.status.values())), None)
            causes = {run.id: (run.state == "stopped" and run.obstacle) or problem for run in now}
            return {run_id: str(cause) for run_id, cause in causes.items()} if all(causes.values()) else None

        yield wait


@contextmanager
def _orchestrator(
    spec: RunSpec, boxes: int | None, storage: Storage, assignment: Assignment
) -> Iterator["Orchestrator"]:
    address = spec.ray_address
    with connected_ray(address, boxes or usable_cores()):
        from evalplane.executor.orchestrator import Orchestrator  # Ray reads its settings when it is imported.

        sizes = command_sizes(boxes if address else None, cpus_by_node())
        orchestrator = Orchestrator(storage, assignment, sizes, write_log=lambda _: None)
        try:
            yield orchestrator
        finally:
            orchestrator.drain(0.0)
