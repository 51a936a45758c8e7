"""Runs the orchestrator's process, and restarts it if it exits or stops sending heartbeats."""

import math
import os
import pickle
import select
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Self

from evalplane.server import orchestration
from evalplane.server.orchestration import CONNECTING, DRAIN_SECONDS, IN_STORAGE, READY, Orders
from evalplane.telemetry.logs import warn

_SILENCE_SECONDS, _SILENCE_WHILE = 20.0, {CONNECTING: 90.0, IN_STORAGE: math.inf}
_LAST_SECONDS = 10.0
_MAX_PAUSE_SECONDS = 5.0
_MAIN = f"import sys, {orchestration.__name__} as it; sys.exit(it.main(int(sys.argv[1])))"


class Supervisor:
    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self.has_been_ready = False
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_alive, name="supervisor", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.drain()
        self._thread.join()

    def drain(self) -> None:
        self._stopping.set()

    def _keep_alive(self) -> None:
        pause = 0.0
        while not self._stopping.wait(pause):
            started = time.monotonic()
            try:
                why = self._run_once()
            except OSError as error:
                why = str(error)
            if not self._stopping.is_set():
                warn("the orchestrator is started again", error=why)
            is_flapping = time.monotonic() - started < _MAX_PAUSE_SECONDS
            pause = min(2 * pause + 0.25, _MAX_PAUSE_SECONDS) if is_flapping else 0.0

    def _run_once(self) -> str:
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as pulses:
            with open(writer, "wb"):
                # In a session of its own, so that Ctrl-C reaches only the server, which then drains it.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _MAIN, str(writer)],
                    stdin=subprocess.PIPE,
                    stdout=sys.stderr,
                    pass_fds=[writer],
                    start_new_session=True,
                )
            assert process.stdin
            try:
                pickle.dump(self._orders, process.stdin)
                process.stdin.flush()
                state, heard_at = CONNECTING, time.monotonic()
                waiting = select.poll()  # With thousands of trainers connected, file descriptors exceed select's limit.
                waiting.register(pulses, select.POLLIN)
                while process.poll() is None and not self._stopping.is_set():
                    if waiting.poll(100) and (said := pulses.read(4096)):
                        state, heard_at = said[-1:], time.monotonic()
                        self.has_been_ready |= READY in said
                    elif time.monotonic() - heard_at > _SILENCE_WHILE.get(state, _SILENCE_SECONDS):
                        return "it went silent"
                process.stdin.close()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1.0 if state == CONNECTING else DRAIN_SECONDS + _LAST_SECONDS)
                return f"it ended with code {process.returncode}"
            finally:
                process.kill()
                process.wait()
                with suppress(OSError):
                    process.stdin.close()
