"""The embedded servers of one state folder. Commands share them, and the last command to exit stops them."""

import fcntl
import json
import math
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from evalplane.app.notices import notify
from evalplane.app.settings import Settings
from evalplane.app.stack.folders import make_folder, open_lock, release, try_lock, write_private
from evalplane.app.stack.programs import Programs
from evalplane.app.stack.servers import LOOPBACK, STOP_SIGNALS, Daemon, Minio, Postgres, Server
from evalplane.domain.errors import EvalplaneError, StopRun

_FORMAT_VERSION, _STATE = 1, "stack.json"
_START_SECONDS = 120.0
_STARTS = 3
_WATCH_SECONDS = 0.25
_LOCK_POLL_SECONDS, _QUIET_SECONDS, _LEAVE_SECONDS = 0.01, 10.0, 3.0
# Below the range from which the kernel gives ports to clients.
_PORTS = range(20_000, 32_000)


class _GaveUp(EvalplaneError):
    """The command is ending, and no longer waits for another."""


def has_state(home: Path) -> bool:
    """Whether servers have been started in this folder before."""
    return os.path.exists(home / _STATE)


class EmbeddedStack:
    def __init__(self, settings: Settings, programs: Programs) -> None:
        self._home = settings.home
        self._servers: dict[str, Server] = {}
        programs.install(["postgresql", "minio"])
        if not settings.has_own_bucket:
            self._servers["minio"] = Minio(self._home, programs.minio())
        if not settings.database_url:
            self._servers["postgresql"] = Postgres(self._home, programs.postgres_bin(), programs.nss_wrapper())
        self._state: dict[str, Any] = {}
        self._membership: int | None = None
        self._leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="stack", daemon=True)
        # Ctrl-C raises at any point of the main thread, and could leave a lock held there that `leave` then waits for.
        self._starter = ThreadPoolExecutor(1, "stack-start")
        self._joined: Future[None] | None = None
        self.has_new_database = "postgresql" in self._servers and not has_state(self._home)

    def login(self, name: str) -> tuple[int, str]:
        """A server's port and password."""
        return self._state[name]["port"], self._state[name]["password"]

    def join(self) -> None:
        """Starts what is not running, in the background. `wait_until_ready` raises its errors. `leave` must follow."""
        if self._servers:
            self._joined = self._starter.submit(self._join)

    def _join(self) -> None:
        make_folder(self._home, 0o711)
        with self._in_control(self._leaving.is_set):
            self._check_host()
            self._membership = open_lock(self._home / "users.lock")
            fcntl.flock(self._membership, fcntl.LOCK_SH)
            self._load_state()
            self._check_network()
            for name in self._servers:
                self._start_if_down(name)

    def wait_until_ready(self) -> None:
        if self._joined:
            self._joined.result()
            self._starter.submit(self._mend, self._servers).result()
            self._watcher.start()

    def leave(self) -> None:
        self._leaving.set()
        self._starter.shutdown()
        if self._membership is None:
            return
        # Only a command that uses the servers can keep the lock from one that does, and it will stop them.
        deadline = time.monotonic() + _LEAVE_SECONDS
        with suppress(_GaveUp), self._in_control(lambda: time.monotonic() > deadline):
            is_last = try_lock(self._membership)
            release(self._membership)
            self._membership = None
            if is_last:
                self._stop_all()
        if self._membership is not None:
            release(self._membership)
            self._membership = None

    @contextmanager
    def _in_control(self, gives_up: Callable[[], bool]) -> Iterator[None]:
        """Holds the lock for starting and stopping the servers. Its holder may be slow, or suspended by Ctrl-Z."""
        lock, quiet_until = open_lock(self._home / "control.lock"), time.monotonic() + _QUIET_SECONDS
        try:
            while not try_lock(lock):
                if gives_up():
                    raise _GaveUp
                if time.monotonic() > quiet_until:
                    quiet_until = math.inf
                    notify(f"waiting for another command, which is starting or stopping the servers of {self._home}")
                time.sleep(_LOCK_POLL_SECONDS)
            yield
        finally:
            release(lock)

    def _check_network(self) -> None:
        """The servers listen on the loopback of the network namespace in which they were started."""
        for name, server in self._servers.items():
            starter = server.daemon.foreign_starter() if server.daemon.is_alive() else None
            if not starter or name not in self._state or not _is_free(self.login(name)[0]):
                continue
            assert self._membership is not None
            is_abandoned = try_lock(self._membership)
            if is_abandoned:
                self._stop_all()
            fcntl.flock(self._membership, fcntl.LOCK_SH)
            if server.daemon.is_alive():
                fate = "still run" if is_abandoned else "are in use"
                cure = (
                    "Run any command there, which stops them" if is_abandoned else "Run this there, or wait for its end"
                )
                raise StopRun(
                    f"the servers of {self._home} {fate} in another network namespace, such as another container's, "
                    f"where {starter} started them. {cure}. Or else set another EVALPLANE_HOME here."
                )

    def _stop_all(self) -> None:
        """Stops every server, including those that only another command used."""
        own = {name: server.daemon for name, server in self._servers.items()}
        daemons = [own.get(name) or Daemon(name, self._home) for name in STOP_SIGNALS]
        for daemon in daemons:
            daemon.wait_until(daemon.is_known, 1.0)
            daemon.signal(STOP_SIGNALS[daemon.name])
        for daemon in daemons:
            daemon.wait_for_end()

    def _watch(self) -> None:
        """Restarts any server that dies while the command runs, so that the command's retries succeed."""
        while not self._leaving.wait(_WATCH_SECONDS):
            with suppress(EvalplaneError, OSError):
                dead = {name: server for name, server in self._servers.items() if server.daemon.is_down()}
                if dead:
                    self._mend(dead)

    def _mend(self, servers: dict[str, Server]) -> None:
        with self._in_control(self._leaving.is_set):
            for name, server in servers.items():
                if not any(self._leaving.is_set() or self._bring_up(name) for _ in range(_STARTS)):
                    raise server.daemon.failure()

    def _bring_up(self, name: str) -> bool:
        self._load_state()
        self._start_if_down(name)
        server, (port, _) = self._servers[name], self.login(name)
        daemon = server.daemon

        def is_ready() -> bool:
            return self._leaving.is_set() or (server.is_ready(port) and not daemon.has_lost_its_leader())

        while not (is_up := daemon.wait_until(is_ready, _START_SECONDS)):
            if self._leaving.is_set() or daemon.is_down() or not (daemon.is_alive() and server.is_recovering()):
                break
            notify(f"{name} is still recovering from a crash")
        if not is_up and daemon.is_alive():
            raise daemon.failure()  # Only a server that died is worth restarting.
        return is_up

    def _start_if_down(self, name: str) -> None:
        server = self._servers[name]
        if server.daemon.is_alive():
            return
        if name not in self._state and server.needs_its_password():
            raise self._damaged()
        login = self._state.setdefault(name, {"password": secrets.token_hex(24)})
        # The same port again where possible, so that running commands find it.
        if not ("port" in login and _is_free(login["port"])):
            taken = {entry.get("port") for entry in self._state.values() if isinstance(entry, dict)}
            login["port"] = next(port for port in random.sample(_PORTS, 500) if port not in taken and _is_free(port))
            write_private(self._home / _STATE, json.dumps(self._state))
        server.start(*self.login(name))

    def _load_state(self) -> None:
        path = self._home / _STATE
        try:
            state: Any = json.loads(path.read_text()) if path.exists() else {"format_version": _FORMAT_VERSION}
            is_newer = state["format_version"] > _FORMAT_VERSION
            logins = [] if is_newer else [state[name] for name in STOP_SIGNALS if name in state]
            is_whole = all(isinstance(login["password"], str) and isinstance(login["port"], int) for login in logins)
        except (ValueError, LookupError, TypeError):
            raise self._damaged() from None
        if is_newer:
            raise StopRun(f"{self._home} was written by a newer evalplane. Upgrade, or use another EVALPLANE_HOME.")
        if not is_whole:
            raise self._damaged()
        self._state = state

    def _damaged(self) -> StopRun:
        path = self._home / _STATE
        return StopRun(f"{path} is missing or damaged. It holds the servers' passwords: restore it from a backup.")

    def _check_host(self) -> None:
        path, this_host = self._home / "host", socket.gethostname()
        if not path.exists():
            write_private(path, this_host + "\n")
        owner = path.read_text().strip()
        if owner != this_host:
            raise StopRun(
                f"the state in {self._home} belongs to the host {owner}, and this is {this_host}. Give each host its "
                f"own EVALPLANE_HOME, or share one database and bucket. If {owner} no longer uses it, delete {path}."
            )


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.create_server((LOOPBACK, port)):
        return True
    return False
