"""How to set up, start, health-check and stop each embedded server."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import Protocol

from evalplane.app.stack.daemon import Daemon
from evalplane.app.stack.folders import make_folder
from evalplane.domain.errors import StopRun
from evalplane.sandbox import unprivileged

USER = "evalplane"
LOOPBACK = "127.0.0.1"

_POSTGRES_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "shared_buffers": "128MB",
    "max_wal_size": "2GB",
    "max_connections": "400",
    "dynamic_shared_memory_type": "mmap",  # In its own folder, so that a crash leaves nothing in /dev/shm.
    "jit": "off",
    "log_checkpoints": "off",
}
# MinIO has synced whatever it acknowledged, and its orderly shutdown takes up to a second.
STOP_SIGNALS = {"minio": signal.SIGKILL, "postgresql": signal.SIGINT}


class Server(Protocol):
    daemon: Daemon

    def start(self, port: int, password: str) -> None: ...

    def is_ready(self, port: int) -> bool: ...

    def is_recovering(self) -> bool:
        """Whether it is recovering from a crash. Stopping it would restart the recovery."""

    def needs_its_password(self) -> bool:
        """Whether its data was created with a password, which only the state file holds."""


def _private_folder(path: Path) -> Path:
    unprivileged.hand_over(make_folder(path, 0o700), unprivileged.SERVER_UID)
    return path


class Postgres:
    def __init__(self, home: Path, programs: Path, nss_wrapper: Path | None = None) -> None:
        self.daemon = Daemon("postgresql", home)
        self._programs, self._folder = programs, home / "postgresql"
        self._data = self._folder / "data"
        self._nss_wrapper = nss_wrapper
        self._needs = [self._folder, programs.parent, *filter(None, [nss_wrapper])]

    def start(self, port: int, password: str) -> None:
        _private_folder(self._folder)
        if not self._data.exists():
            self._initialize(password)
        # The old server is dead, but its pid may have been reused, and PostgreSQL would then refuse to start.
        (self._data / "postmaster.pid").unlink(missing_ok=True)
        settings = [f"--{name}={value}" for name, value in {**_POSTGRES_SETTINGS, "port": port}.items()]
        self.daemon.start([self._programs / "postgres", "-D", self._data, *settings], {}, self._needs)

    def is_ready(self, port: int) -> bool:
        return self._says("ready")

    def is_recovering(self) -> bool:
        return self._says("starting")

    def needs_its_password(self) -> bool:
        return self._data.exists()

    def _says(self, status: str) -> bool:
        with contextlib.suppress(OSError):
            return (self._data / "postmaster.pid").read_text().split()[-1:] == [status]
        return False

    def _initialize(self, password: str) -> None:
        """Runs initdb in a scratch folder and renames the result, so that a crash leaves no half-made database."""
        for abandoned in self._folder.glob("new-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        scratch = _private_folder(Path(tempfile.mkdtemp(prefix="new-", dir=self._folder)))
        (scratch / "password").write_text(password)
        unprivileged.hand_over(scratch / "password", unprivileged.SERVER_UID)
        options = [f"--username={USER}", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        with unprivileged.start(
            [self._programs / "initdb", *options, f"--pwfile={scratch / 'password'}", "-D", scratch / "data"],
            unprivileged.SERVER_UID,
            self._needs,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={"TZ": "UTC", **self._lend_a_name(scratch)},
        ) as initdb:
            try:
                said = initdb.communicate()[1].decode(errors="replace").strip()
            finally:
                initdb.terminate()
                initdb.wait()
        if initdb.returncode:
            raise StopRun(f"PostgreSQL could not make its database in {self._folder}: {said}")
        (scratch / "data").rename(self._data)
        shutil.rmtree(scratch)

    def _lend_a_name(self, scratch: Path) -> dict[str, str]:
        """The environment that gives the user a passwd entry through nss_wrapper. Only initdb requires one."""
        if self._nss_wrapper is None:
            return {}
        uid = os.geteuid() or unprivileged.SERVER_UID
        for name, entry in {"passwd": f"{USER}:x:{uid}:{uid}::/:/bin/false", "group": f"{USER}:x:{uid}:"}.items():
            (scratch / name).write_text(f"{entry}\n")
            unprivileged.hand_over(scratch / name, unprivileged.SERVER_UID)
        return {
            "LD_LIBRARY_PATH": str(self._nss_wrapper),  # LD_PRELOAD cannot hold a path with a space.
            "LD_PRELOAD": "libnss_wrapper.so",
            "NSS_WRAPPER_PASSWD": str(scratch / "passwd"),
            "NSS_WRAPPER_GROUP": str(scratch / "group"),
        }


class Minio:
    def __init__(self, home: Path, program: Path) -> None:
        self.daemon = Daemon("minio", home)
        self._program, self._folder = program, home / "minio"

    def start(self, port: int, password: str) -> None:
        environment = {
            "HOME": str(_private_folder(self._folder)),
            "MINIO_ROOT_USER": USER,
            "MINIO_ROOT_PASSWORD": password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command: list[str | Path] = [self._program, "server", "--quiet", "--address", f"{LOOPBACK}:{port}"]
        self.daemon.start([*command, self._folder / "data"], environment, [self._folder, self._program])

    def is_ready(self, port: int) -> bool:
        with (
            contextlib.suppress(OSError),
            socket.create_connection((LOOPBACK, port), timeout=5) as connection,
        ):
            connection.sendall(b"GET /minio/health/cluster HTTP/1.0\r\nHost: localhost\r\n\r\n")
            return connection.recv(64).split()[1:2] == [b"200"]
        return False

    def is_recovering(self) -> bool:
        return False

    def needs_its_password(self) -> bool:
        return False
