"""Spreads a command's boxes over several processes, since one Python thread can feed only so many.

Each further process is one more worker on the run's queue, so the run goes on if it dies.
"""

import asyncio
import contextlib
import math
import os
import pickle
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import leases
from evalplane.control_plane.store.commits import take_back_from_dead
from evalplane.control_plane.store.database import Database
from evalplane.domain.errors import StopRun
from evalplane.domain.trials import Stage
from evalplane.executor.actor import Assignment
from evalplane.executor.dispatcher import Dispatcher
from evalplane.executor.staggered_loop import staggered_loop
from evalplane.executor.worker_resources import WorkerResources
from evalplane.telemetry.exporters import exporting

T = TypeVar("T")
Wait = Callable[[float], T | None]

_POLL_SECONDS = 0.02
_STOP_SECONDS = 10.0
# Each thread may hold a database connection, and the leases have one more. So twelve processes leave 28 of PostgreSQL's
# usual 100 to the command and to other clients.
_THREADS = 5


@contextmanager
def with_grading_processes(
    engine: AbstractContextManager[Wait[T]], database: Database, assignment: Assignment, slots: list[int]
) -> Iterator[Wait[T]]:
    """Runs `engine` beside one process for each number of `slots`."""
    processes = _Processes(database)

    def wait_for_all(seconds: float) -> T | None:
        processes.forget_ended()
        try:
            outcome = wait(seconds)
        except StopRun:
            if processes.finish():
                raise
            return None
        return outcome if outcome is None or processes.finish() else None

    try:
        for count in slots:
            processes.start(assignment, count)
        with engine as wait:
            try:
                yield wait_for_all
            finally:
                processes.close_inputs()
    finally:
        processes.stop()


class _Processes:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_name: dict[str, subprocess.Popen[bytes]] = {}  # The name starts the ids of a process's workers.
        self._is_finishing = False

    def start(self, assignment: Assignment, slots: int) -> None:
        name = f"{secrets.token_hex(6)}-"
        self._by_name[name] = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=sys.__stderr__,  # The command's output is its report.
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C goes to the command, which then stops the process.
        )
        _send(process, pickle.dumps((assignment, name, slots)))

    def finish(self) -> bool:
        """Lets the processes grade what they hold and no more. Returns whether all have ended."""
        if not self._is_finishing:
            self._is_finishing = True
            for process in self._by_name.values():
                _send(process, b"\n")
        time.sleep(_POLL_SECONDS)
        self.forget_ended()
        return not self._by_name

    def forget_ended(self) -> None:
        for name, process in list(self._by_name.items()):
            if process.poll() is None:
                continue
            del self._by_name[name]
            _close_input(process)
            if process.returncode:
                take_back_from_dead(self._database, leases.held_by(self._database, name))

    def close_inputs(self) -> None:
        for process in self._by_name.values():
            _close_input(process)

    def stop(self) -> None:
        self.close_inputs()
        deadline = time.monotonic() + _STOP_SECONDS
        for process in self._by_name.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.wait()


def _send(process: "subprocess.Popen[bytes]", message: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(message)


def _close_input(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin
    process.stdin.close()


async def _work(assignment: Assignment, name: str, slots: int) -> None:
    resources = WorkerResources(Storage(assignment.address), (Stage.GRADE,), assignment.lease_seconds)
    pools = resources.add_boxes(assignment.make_tier, slots, assignment.niceness)
    dispatcher, loop = Dispatcher(resources, name, assignment.only_run), asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(_THREADS))

    def on_input() -> None:
        """The input is closed when the command ends, even by SIGKILL."""
        if os.read(0, 1):
            dispatcher.drain(math.inf)
        else:
            loop.remove_reader(0)
            dispatcher.drain(0.0)

    loop.add_reader(0, on_input)
    try:
        await dispatcher.work()
    finally:
        await pools.close()


if __name__ == "__main__":
    with (
        exporting(),
        open(0, "rb", buffering=0, closefd=False) as commands,
        asyncio.Runner(loop_factory=staggered_loop) as runner,
    ):
        runner.run(_work(*pickle.load(commands)))
