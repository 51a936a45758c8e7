"""The class that Ray hosts, and how its actors start. It imports little, so that a command can start them early."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from evalplane.domain.garbage_collector import collect_rarely
from evalplane.executor.pool_size import box_capacity, command_sizes
from evalplane.executor.ray_connection import connected_ray, cpus_by_node

if TYPE_CHECKING:
    from evalplane.domain.trials import Stage
    from evalplane.executor.actor import Assignment, Heartbeat

# Box actors that have no work yet, by their slots. Like the connection to Ray, they belong to the whole process.
_started_ahead: dict[int, list[Any]] = {}


class PoolActor:
    """Wraps `ActorLoop` in synchronous methods. Ray runs a class with coroutines on a single event loop, where a stall
    would block the heartbeat too."""

    def __init__(self) -> None:
        collect_rarely()
        from evalplane.executor.actor import ActorLoop

        self._loop = ActorLoop()

    def work(self, assignment: "Assignment", name: str, stage: "Stage", slots: int) -> str | None:
        return self._loop.work(assignment, name, stage, slots)

    def heartbeat(self) -> "Heartbeat":
        return self._loop.heartbeat()

    def drain(self, within: float) -> None:
        self._loop.drain(within)


@contextmanager
def starting_box_actors(address: str, boxes: int | None) -> Iterator[None]:
    """Connects to a cluster, whose actors can then load their modules while the command admits its run."""
    with connected_ray(address, 0):
        cpus = cpus_by_node()
        sizes = command_sizes(boxes, cpus)
        slots = sizes.slots_on(cpus)
        if slots:
            count, _ = sizes.boxes.bounds(box_capacity(cpus, slots))
            _started_ahead[slots] = [box_actor(slots) for _ in range(count)]
        try:
            yield
        finally:
            _started_ahead.clear()


def box_actor(slots: int) -> Any:
    waiting = _started_ahead.get(slots)
    if waiting:
        return waiting.pop(0)
    _started_ahead.clear()  # If the cluster has changed, these would hold its CPUs. Ray ends an actor with no handle.
    return _start(num_cpus=slots)


def model_actor() -> Any:
    return _start(**model_actor_placement())


def model_actor_placement() -> dict[str, Any]:
    """A model actor waits on the network, so it takes no CPU away from boxes. It still keeps off a node that offers no
    CPU, such as a cluster's head, which is not meant to work and may lack the models' keys."""
    import ray

    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    unfit = ",".join(node["NodeID"] for node in nodes if node["Alive"] and not node["Resources"].get("CPU"))
    selector = {"ray.io/node-id": f"!in({unfit})"} if unfit else None
    return {"num_cpus": 0, "scheduling_strategy": "SPREAD", "label_selector": selector}


def _start(**placement: Any) -> Any:
    import ray

    actor_class: Any = ray.remote(PoolActor)
    return actor_class.options(**placement, max_concurrency=3).remote()
