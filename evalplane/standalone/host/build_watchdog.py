"""Runs a build for a limited time, and no longer than the process that asked for it, even one killed by `kill -9`.

usage: build_watchdog.py INPUT_DESCRIPTOR SECONDS PATIENCE COMMAND..., with a pipe from that process as standard input.

When Podman is signalled, it leaves its build step running and mounted, but when a step fails, it cleans up. So for
PATIENCE seconds only the steps are killed. Only the end of the command's output is printed.
"""

from __future__ import annotations

import contextlib
import glob
import os
import select
import signal
import subprocess
import sys
import time

TIMED_OUT = 124
_KEPT_BYTES = 4000
_POLL_SECONDS, _GRACE_SECONDS = 0.1, 10.0


def _find_steps(command: int) -> list[int]:
    """Returns the command's descendants that have a session of their own."""
    parents, sessions = {}, {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            pid = int(path.split("/")[2])
            parents[pid], _, sessions[pid] = map(int, file.read().rpartition(b")")[2].split()[1:4])
    tree = [command]
    for member in tree:
        tree += [pid for pid, parent in parents.items() if parent == member]
    return [pid for pid in tree[1:] if sessions[pid] != command]


def _signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


class _Build:
    def __init__(self, command: list[str], source: int) -> None:
        self._output, theirs = os.pipe()
        self.process = subprocess.Popen(command, stdin=source, stdout=theirs, stderr=theirs, start_new_session=True)
        os.close(theirs)
        self.tail = b""

    def ends_within(self, seconds: float, *unless_ready: int) -> bool:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self._output, *unless_ready], [], [], left)[0] != [self._output]:
                break
            more = os.read(self._output, 1 << 16)
            if not more:
                return True
            self.tail = (self.tail + more)[-_KEPT_BYTES:]
        return False

    def end(self, patience: float) -> None:
        pid, deadline = self.process.pid, time.monotonic() + patience
        while time.monotonic() < deadline:
            _signal(_find_steps(pid), signal.SIGKILL)
            if self.ends_within(_POLL_SECONDS):
                return
        _signal([-pid], signal.SIGTERM)
        if not self.ends_within(_GRACE_SECONDS):
            _signal([-pid], signal.SIGKILL)


def main(source: int, seconds: float, patience: float, command: list[str]) -> int:
    build = _Build(command, source)
    in_time = build.ends_within(seconds, 0)
    if not in_time:
        build.end(patience)
    failed = build.process.wait() != 0
    sys.stdout.buffer.write(build.tail)
    return int(failed) if in_time else TIMED_OUT


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), sys.argv[4:]))
