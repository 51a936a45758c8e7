"""A server process that outlives the command that started it, and that any later command can find."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from evalplane.app.stack.folders import open_lock, try_lock
from evalplane.domain.errors import StopRun
from evalplane.sandbox import unprivileged

_POLL_SECONDS = 0.005
_STOP_SECONDS = 30.0
_LOG_BYTES = 4 << 20
# The server records its own pid, so that there is no moment at which it runs unrecorded.
_RECORD_PID = 'echo "$$ $(readlink /proc/self/ns/pid)" >&0 && exec "$@"'


class Daemon:
    """A server whose processes inherit a locked file. It counts as alive while that lock is held."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._lock_path, self._log_path = folder / f"{name}.pid", folder / f"{name}.log"
        self._child: subprocess.Popen[bytes] | None = None

    def is_alive(self) -> bool:
        if self._child:
            self._child.poll()  # A zombie's pid would make PostgreSQL think that it still runs.
        lock = open_lock(self._lock_path)
        try:
            return not try_lock(lock)
        finally:
            os.close(lock)

    def start(self, command: Sequence[str | Path], environment: Mapping[str, str], needs: Sequence[Path]) -> None:
        lock = open_lock(self._lock_path)
        try:
            if not try_lock(lock):
                return
            os.ftruncate(lock, 0)
            if self._log_path.exists() and self._log_path.stat().st_size > _LOG_BYTES:
                self._log_path.replace(self._log_path.with_suffix(".log.old"))
            with self._log_path.open("ab") as log:
                self._child = unprivileged.start(
                    ["/bin/sh", "-c", _RECORD_PID, "sh", *command],
                    unprivileged.SERVER_UID,
                    needs,
                    stdin=lock,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock],
                    env={"PATH": os.defpath, **environment},
                )
        finally:
            os.close(lock)

    def wait_until(self, is_ready: Callable[[], bool], seconds: float) -> bool:
        """Waits for `is_ready`. Returns False if the daemon exits, or is still not ready after `seconds`."""
        deadline = time.monotonic() + seconds
        while self.is_alive() and time.monotonic() < deadline:
            if is_ready():
                return True
            time.sleep(_POLL_SECONDS)
        return False

    def is_known(self) -> bool:
        """Whether the daemon has recorded its pid, which it does as it starts."""
        return self._pid() is not None

    def has_lost_its_leader(self) -> bool:
        """Whether the main process is dead, even if others remain."""
        pid = self._pid()
        try:
            return pid is not None and b") Z " in Path(f"/proc/{pid}/stat").read_bytes()
        except OSError:
            return True

    def is_down(self) -> bool:
        """Whether the daemon has died, even before it could record its pid, as on a full disk."""
        return self.has_lost_its_leader() or not (self.is_known() or self.is_alive())

    def signal(self, number: signal.Signals) -> None:
        if self.is_alive() and (pid := self._pid()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def wait_for_end(self) -> None:
        if not self.is_known():
            return
        self.wait_until(lambda: False, _STOP_SECONDS)
        self.signal(signal.SIGKILL)
        if self._child:
            self._child.wait()

    def failure(self) -> StopRun:
        said = self._log_path.read_text(errors="replace").strip().splitlines()[-4:] if self._log_path.exists() else []
        return StopRun("\n  ".join([f"{self.name} does not answer. The end of {self._log_path}:", *said]))

    def _pid(self) -> int | None:
        """The recorded pid, or None if there is none or it is from another pid namespace, such as another
        container's."""
        pid, _, namespace = self._lock_path.read_text().strip().partition(" ")
        return int(pid) if namespace == os.readlink("/proc/self/ns/pid") else None
