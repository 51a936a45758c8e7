"""The process that drives Ray for a server. Ray's client can hang or end its process when the head is lost, so it
is kept apart from the API.

It reads its orders from standard input, and drains when that closes. Each byte on the pulse pipe is a heartbeat.
"""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import metrics as saved_metrics
from evalplane.control_plane.store import orchestrators
from evalplane.control_plane.trace_export import tracing_trials
from evalplane.domain.errors import StopRun, StorageDown
from evalplane.domain.service import PoolStatus, RewardWorkerAddress
from evalplane.executor.actor import Assignment
from evalplane.executor.pool_size import PoolSizes
from evalplane.executor.ray_connection import connected_ray, cpus_by_node
from evalplane.sandbox.host import usable_cores
from evalplane.telemetry.exporters import exporting
from evalplane.telemetry.logs import log, log_as_json, warn, write_line

DRAIN_SECONDS = 20.0
CONNECTING, WAITING, STARTING, READY, IN_STORAGE = b"c", b"w", b"s", b"r", b"d"

_LEASE_SECONDS, _RENEW_SECONDS = 10.0, 0.5
_LAST_SPANS_SECONDS = 3.0


class Orders(NamedTuple):
    assignment: Assignment
    sizes: PoolSizes
    ray_address: str | None
    holder: str

    @property
    def cluster(self) -> str:
        """Each private Ray counts as a separate cluster."""
        return self.ray_address or f"private {self.holder}"


class _Leadership:
    """The lease that lets only one server drive a Ray cluster."""

    def __init__(self, storage: Storage, orders: Orders) -> None:
        self._database, self._holder = storage.database, orders.holder
        self._cluster = orders.cluster
        self._is_held = False
        self._renew_at = 0.0

    def keep(self, pools: Mapping[str, PoolStatus], workers: Sequence[RewardWorkerAddress] = ()) -> bool:
        """Takes or renews the lease, and returns whether it is held. A database outage keeps the last answer."""
        if time.monotonic() >= self._renew_at:
            with suppress(StorageDown):
                self._is_held = orchestrators.hold(
                    self._database, self._cluster, self._holder, _LEASE_SECONDS, pools, workers
                )
                saved_metrics.save(self._database)
            self._renew_at = time.monotonic() + _RENEW_SECONDS
        return self._is_held

    def give_up(self) -> None:
        with suppress(StorageDown):
            orchestrators.release(self._database, self._holder)


@contextmanager
def _in_storage(pulse: Callable[[bytes], None]) -> Iterator[None]:
    """Tells the supervisor not to time out a storage call: a restart would not help, and would lose every actor."""
    pulse(IN_STORAGE)
    try:
        yield
    finally:
        pulse(WAITING)


def _orchestrate(orders: Orders, ending: threading.Event, pulse: Callable[[bytes], None]) -> None:
    storage = Storage(orders.assignment.address)
    storage.patience.seconds = 0.1  # Enough to drop dead connections. Every step here is retried soon anyway.
    storage.patience.around = partial(_in_storage, pulse)
    traced = Storage(orders.assignment.address).database
    leadership, sizes = _Leadership(storage, orders), orders.sizes
    cpus = (sizes.boxes.maximum or 0) * (sizes.slots or 1) or usable_cores()
    with connected_ray(orders.ray_address, cpus), tracing_trials(traced, None, _LAST_SPANS_SECONDS):
        from evalplane.executor.orchestrator import Orchestrator  # Ray reads its settings when it is imported.

        log("connected to Ray", address=orders.ray_address or "private")
        orchestrator = Orchestrator(storage, orders.assignment, sizes, write_line, orders.cluster)
        # A standby stays connected to Ray, so that it takes over at once and no lease expires during a slow start.
        while not (leadership.keep({}) or ending.wait(_RENEW_SECONDS)):
            cpus_by_node()
            pulse(WAITING)
        while not ending.is_set() and leadership.keep(orchestrator.status, orchestrator.reward_workers):
            orchestrator.step(0.2)
            pulse(READY if all(pool.ready >= pool.wanted for pool in orchestrator.status.values()) else STARTING)
        leadership.give_up()  # Before draining, so that another server's actors can start as these stop.
        orchestrator.drain(DRAIN_SECONDS, partial(pulse, WAITING))


def main(pulse_descriptor: int) -> int:
    orders: Orders = pickle.load(sys.stdin.buffer)
    ending = threading.Event()

    def wait_for_the_end() -> None:
        os.read(0, 1)
        ending.set()
        time.sleep(2 * DRAIN_SECONDS)  # If the server was killed, no other process can end a hung drain.
        os._exit(1)

    def pulse(state: bytes) -> None:
        with suppress(OSError):
            os.write(pulse_descriptor, state)

    os.set_inheritable(pulse_descriptor, False)
    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    threading.Thread(target=wait_for_the_end, daemon=True).start()
    log_as_json()
    try:
        with exporting():
            _orchestrate(orders, ending, pulse)
    except StopRun as error:
        warn("the orchestrator cannot go on", error=str(error))
        return 1
    except Exception as error:  # Ray raises many kinds of error when its head node is lost.
        warn("the orchestrator cannot go on", error=repr(error), where=traceback.format_tb(error.__traceback__))
        return 1
    return 0
