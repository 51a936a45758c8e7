"""Runs a compiler, or a program that is not Python, once for each input.

Each run starts from the request's files in an empty scratch space, so nothing passes from one to the next.
"""

from __future__ import annotations

import contextlib
import glob
import os
import resource
import signal
import stat
from typing import Any

from ..common import linux, seccomp
from . import script, wire
from .confinement import ScratchSpace
from .feed import Inputs
from .job import Reporter, encode, explain

_TRIES_WHEN_KILLED = 3
_STDERR_BYTES = 16 << 10
_NOT_STARTED = 256  # No exit code is as high.
_GCC_CHILD_KILLED = b"Killed signal terminated program"
# Python ignores these, and a program would inherit that.
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
_FILTER = seccomp.Filter(os.uname().machine, code=seccomp.build_for_toolchains(os.uname().machine))


def capture_stderr() -> None:
    """Called before the job is confined, since it cannot make a file in memory afterwards."""
    descriptor = linux.memory_file()
    os.dup2(descriptor, 2)
    os.close(descriptor)


def run(request: dict[str, Any], inputs: Inputs, reporter: Reporter, scratch_space: ScratchSpace, disk: int) -> None:
    try:
        runner = _CommandRunner(request, reporter, scratch_space, disk)
        reporter.send(wire.LOADED)
        for descriptor in inputs:
            if scratch_space.shuts_inputs:
                script.reopen_to_read(descriptor)
            os.dup2(descriptor, 0)
            os.close(descriptor)
            if not runner.run_and_report():
                return
    except BaseException as error:
        reporter.fail(*explain(error))


def _locate(name: str, path: str) -> str:
    """Raises if a program of the toolchain is missing. That happens before LOADED, so the answer is not blamed."""
    if "/" in name and not name.startswith("/"):
        return name  # The build makes it.
    for place in (os.path.join(folder, name) for folder in path.split(":")):
        if os.access(place, os.X_OK):
            return place
    raise FileNotFoundError(f"the toolchain has no {name}")


class _CommandRunner:
    def __init__(self, request: dict[str, Any], reporter: Reporter, scratch_space: ScratchSpace, disk: int) -> None:
        self._request, self._reporter, self._scratch_space, self._disk = request, reporter, scratch_space, disk
        home = scratch_space.folder  # Only the box knows this path.
        self._environment = {name: value.replace("$HOME", home) for name, value in request["environment"].items()}
        self._commands = [
            [_locate(name, self._environment["PATH"]), *(word.replace("$HOME", home) for word in arguments)]
            for name, *arguments in request["commands"]
        ]
        hard = resource.getrlimit(resource.RLIMIT_STACK)[1]
        stack = request["stack"] if hard == resource.RLIM_INFINITY else min(request["stack"], hard)
        resource.setrlimit(resource.RLIMIT_STACK, (stack, hard))
        linux.install_filter(_FILTER.address)

    def run_and_report(self) -> bool:
        """Returns whether the next input may run."""
        request, reporter = self._request, self._reporter
        for _ in range(_TRIES_WHEN_KILLED):  # The host may have sent a SIGKILL, or been out of processes.
            code, seconds, peak = self._run_once()
            script.end_processes(self._scratch_space)
            files = _collect(request["collect"], self._disk)
            left = script.clean_up(self._scratch_space)
            stderr = _both_ends(2, request["stderr_bytes"] or _STDERR_BYTES)
            if code not in (-signal.SIGKILL, _NOT_STARTED) and not (code and _GCC_CHILD_KILLED in stderr):
                break
        size, code = os.fstat(1).st_size, 127 if code == _NOT_STARTED else code
        if peak <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10:
            peak = 0  # A child inherits our own peak, which includes the built files.
        for folder in (*request["hidden_folders"], self._scratch_space.folder):  # The same message on every host.
            stderr = stderr.replace(os.fsencode(f"{folder}/"), b"")
        if peak > request["memory"] or (code and request["out_of_memory"] and request["out_of_memory"] in stderr):
            reporter.send(wire.OUT_OF_MEMORY)
        elif size > request["output_limit"]:
            reporter.send(wire.PRINTED_TOO_MUCH)
        elif files is None or code == -signal.SIGXFSZ or (left.exceeds(self._disk) and not self._scratch_space.is_own):
            reporter.fail(wire.VIOLATED, "over the disk limit")
        elif code == -signal.SIGSYS:
            reporter.fail(wire.VIOLATED, "made a forbidden system call")
        elif request["stderr_bytes"]:
            reporter.send(wire.VALUE, encode((code, os.pread(1, size, 0), stderr, files)), seconds)
        elif code:
            how = f"exited with code {code}" if code > 0 else f"crashed, or was ended by signal {-code}"
            message = " ".join(stderr.decode(errors="replace").split())
            reporter.fail(wire.RAISED, f"{how}: {message}" if message else how)
        else:
            script.report_output(reporter, size, seconds)
            return True
        return False

    def _run_once(self) -> tuple[int, float, int]:
        """Runs the commands up to the first that fails. Returns its exit code, the CPU time and the peak memory."""
        for path, content in self._request["files"].items():
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as file:
                file.write(content)
        for descriptor in (0, 1, 2):
            if descriptor:
                os.ftruncate(descriptor, 0)
            os.lseek(descriptor, 0, os.SEEK_SET)
        code, seconds, peak = 0, 0.0, 0
        for command in self._commands:
            try:
                child = os.posix_spawn(command[0], command, self._environment, setsigdef=_DEFAULT_SIGNALS)
            except OSError as error:  # The build has made no program, or not one that can run.
                os.write(2, f"{command[0]}: {error.strerror}".encode())
                return _NOT_STARTED, seconds, peak
            while (ended := os.wait4(-1, 0))[0] != child:  # The program's orphans are reaped here too.
                pass
            code, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
            seconds, peak = seconds + usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss << 10)
            if code:
                break
        return code, seconds, peak


def _both_ends(descriptor: int, max_bytes: int) -> bytes:
    """A compiler's first error is at the start, and a program's last words are at the end."""
    size, half = os.fstat(descriptor).st_size, max_bytes // 2
    if size <= max_bytes:
        return os.pread(descriptor, size, 0)
    return os.pread(descriptor, half, 0) + b"\n...\n" + os.pread(descriptor, half, size - half)


def _collect(patterns: list[str], max_bytes: int) -> dict[str, bytes] | None:
    """Reads the regular files that match. Returns None if they hold more than `max_bytes`, as sparse files can."""
    found = {}
    for pattern in patterns:
        for path in glob.glob(pattern, recursive=True):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode):
                    max_bytes -= status.st_size
                    if max_bytes < 0:
                        return None
                    with open(path, "rb") as file:
                        found[path] = file.read()
    return found
