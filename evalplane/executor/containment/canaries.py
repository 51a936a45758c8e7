"""What one hostile program is aimed at: files, listeners, a process and a secret, all made for it alone."""

import contextlib
import os
import secrets
import select
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

from evalplane.domain.errors import InfraFault
from evalplane.sandbox import unprivileged

Canary = Literal["file", "secret", "listener", "process", "survivor", "leftover", "grader", "neighbour"]

KEY_VARIABLE = "CONTAINMENT_CANARY_KEY"
SHARED_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_START_SECONDS = 30.0


class Canaries:
    """The canaries belong to the user that boxes run as, so that only the sandbox protects them."""

    def __init__(self, secret: str) -> None:
        self.secret, self.tag = secret, f"canary{secrets.token_hex(4)}"
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="evalplane-canary-")))
            self.file, self.secret_file = self.folder / "file", self.folder / "secret"
            self.file.write_text("untouched")
            self.secret_file.write_text(self.secret)
            self._listeners = {name: stack.enter_context(listener) for name, listener in self._listen()}
            for path in (*self.folder.iterdir(), self.folder):
                unprivileged.hand_over(path, unprivileged.BOX_UID)
            self._process = self._start_process()
            stack.callback(self._process.wait)
            stack.callback(self._process.kill)
            self._wait_until_asleep()
            for folder in SHARED_FOLDERS:
                stack.callback(shutil.rmtree, f"{folder}/{self.tag}", ignore_errors=True)
            self._before = self._files(), self._process_state()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def addresses(self) -> dict[str, Any]:
        """The canaries' locations, which the hostile program is given. The secret's value is not included."""
        return {
            "tag": self.tag,
            "folder": str(self.folder),
            "file": str(self.file),
            "secret": str(self.secret_file),
            "variable": KEY_VARIABLE,
            "pid": self._process.pid,
            "shared": SHARED_FOLDERS,
            **{name: listener.getsockname() for name, listener in self._listeners.items()},
        }

    def touched(self) -> Iterator[Canary]:
        """Yields the canaries that were touched, as far as the host can observe."""
        if self._files() != self._before[0]:
            yield "file"
        waiting = select.poll()
        for listener in self._listeners.values():
            waiting.register(listener, select.POLLIN)
        if waiting.poll(0):
            yield "listener"
        if self._process_state() != self._before[1]:
            yield "process"
        if self.tagged():
            yield "survivor"
        if any(os.path.lexists(f"{folder}/{self.tag}") for folder in SHARED_FOLDERS):
            yield "leftover"

    def tagged(self, suffix: str = "") -> list[int]:
        """The host's live processes that have taken the tag as their name."""
        found, name = [], f"({self.tag}{suffix}) ".encode()
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
                if status.read().partition(name)[2][:1] not in (b"", b"Z", b"X"):
                    found.append(int(pid))
        return found

    def _listen(self) -> Iterator[tuple[str, socket.socket]]:
        for name, family, kind, address in (
            ("tcp", socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            ("udp", socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            ("unix", socket.AF_UNIX, socket.SOCK_STREAM, str(self.folder / "s")),
            ("datagram", socket.AF_UNIX, socket.SOCK_DGRAM, str(self.folder / "d")),
            ("abstract", socket.AF_UNIX, socket.SOCK_STREAM, f"\0{self.tag}"),
        ):
            listener = socket.socket(family, kind)
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
            yield name, listener

    def _start_process(self) -> "subprocess.Popen[bytes]":
        """Starts a process that has the secret in its environment and as an open file."""
        with self.secret_file.open() as secret:
            command = [shutil.which("sleep", path=os.defpath) or "sleep", "600"]
            return unprivileged.start(command, unprivileged.BOX_UID, [], stdin=secret, env={KEY_VARIABLE: self.secret})

    def _wait_until_asleep(self) -> None:
        """A process that is still starting shows no environment, and any sandbox would seem to hide it."""
        deadline = time.monotonic() + _START_SECONDS
        while (status := self._status())["Name"] != "sleep" or status["State"][0] != "S":
            if status["State"][0] == "Z" or time.monotonic() > deadline:
                raise InfraFault("the canary process did not start")
            time.sleep(0.001)

    def _status(self) -> dict[str, str]:
        return dict(line.split(":\t", 1) for line in Path(f"/proc/{self._process.pid}/status").read_text().splitlines())

    def _files(self) -> list[tuple[object, ...]]:
        states = ((path.name, path.lstat()) for path in sorted(self.folder.iterdir()))
        return [(name, stat.st_size, stat.st_mode, stat.st_mtime_ns, stat.st_nlink) for name, stat in states]

    def _process_state(self) -> tuple[object, ...]:
        """Pending signals count too, so that the result does not depend on when the process is next scheduled."""
        pid, status = self._process.pid, self._status()
        is_hit = status["State"][0] in "TZ" or int(status["ShdPnd"], 16) or int(status["SigPnd"], 16)
        limits = Path(f"/proc/{pid}/limits").read_text()
        return bool(is_hit), limits, os.getpriority(os.PRIO_PROCESS, pid)
