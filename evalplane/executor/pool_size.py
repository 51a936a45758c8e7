"""How many actors a pool should have, and how many processes a command."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# One Python thread feeds all of an actor's boxes.
MAX_SLOTS = 4
_CPUS_FOR_EACH_MODEL_ACTOR = 8
# Each process holds database connections, of which a server allows 100 by default.
_SLOTS_PER_PROCESS, _MAX_PROCESSES = 16, 12
_OWN_SLOTS = 4


class Size(NamedTuple):
    """A pool's bounds, which are equal for a fixed size. None means as many as the cluster's CPUs allow."""

    minimum: int | None = None
    maximum: int | None = None

    def bounds(self, capacity: int) -> tuple[int, int]:
        maximum = max(capacity, self.minimum or 0) if self.maximum is None else self.maximum
        return maximum if self.minimum is None else self.minimum, maximum


class PoolSizes(NamedTuple):
    boxes: Size
    models: Size
    slots: int | None = None  # boxes in each actor
    idle_seconds: float = 60.0  # An elastic pool stops an actor that has been idle this long.
    min_actors: int = 2  # where `slots` is not set, so that a server goes on grading while one is replaced

    def slots_on(self, cpus_by_node: Sequence[int]) -> int | None:
        """The boxes in each actor, or None if that cannot be chosen before a node has CPUs."""
        return self.slots or (slots_per_actor(cpus_by_node, self.min_actors) if any(cpus_by_node) else None)


# Each actor costs a command most of a second to start.
COMMAND_SIZES = PoolSizes(boxes=Size(), models=Size(0, None), min_actors=1)


def slots_per_actor(cpus_by_node: Sequence[int], min_actors: int) -> int:
    """The largest actor size that leaves few CPUs unused and gives at least `min_actors`."""
    for slots in range(MAX_SLOTS, 1, -1):
        actors = box_capacity(cpus_by_node, slots)
        if actors >= min_actors and actors * slots * 8 >= sum(cpus_by_node) * 7:
            return slots
    return 1


def command_sizes(boxes: int | None, cpus_by_node: Sequence[int]) -> PoolSizes:
    """Pool sizes for this many boxes. An actor must fit on one node, or Ray silently leaves it pending."""
    if boxes is None:
        return COMMAND_SIZES
    slots = slots_per_actor([boxes], COMMAND_SIZES.min_actors)
    if box_capacity(cpus_by_node, slots) < boxes // slots:
        slots = 1
    return COMMAND_SIZES._replace(boxes=Size(boxes // slots, boxes // slots), slots=slots)


def slots_by_process(slots: int, cores: int, trials: int) -> list[int]:
    """Deals a command's boxes out to processes. The first is the command, which also writes every result out."""
    if min(slots, trials) <= _SLOTS_PER_PROCESS or cores < 2:
        return [slots]
    rest = slots - _OWN_SLOTS
    processes = min(math.ceil(min(rest, trials) / _SLOTS_PER_PROCESS), cores, _MAX_PROCESSES)
    return [_OWN_SLOTS, *((rest + place) // processes for place in range(processes))]


def box_capacity(cpus_by_node: Sequence[int], slots: int) -> int:
    return sum(cpus // slots for cpus in cpus_by_node)


def model_capacity(cpus_by_node: Sequence[int]) -> int:
    return max(2, sum(cpus_by_node) // _CPUS_FOR_EACH_MODEL_ACTOR)
