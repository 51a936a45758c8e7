"""Runs a compiler, or a program that is not Python, once for each input.

Each run starts from the request's files in an empty scratch space, so nothing passes from one to the next.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import marshal
import os
import resource
import signal
import stat
import time
from collections.abc import Callable
from typing import Any

from ..common import linux, scratch, seccomp
from . import script, wire
from .confinement import ScratchSpace
from .feed import Inputs
from .job import Reporter, encode, explain

_MAX_TRIES = 3
_MAX_IDLE_SECONDS = 600  # for a build service, which then gives its memory back
_STDERR_BYTES = 16 << 10
_NOT_STARTED = 127  # as in a shell
_GCC_CHILD_KILLED = b"Killed signal terminated program"
# Python ignores these, and a program would inherit that.
_DEFAULT_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)
_IS_GVISOR = linux.is_gvisor()
# gVisor gives no more, whatever the limit says. Ruby believes the limit, and would crash.
_MAX_STACK = 128 << 20 if _IS_GVISOR else 1 << 62
_FILTER = seccomp.Filter(os.uname().machine, code=seccomp.build_for_toolchains(os.uname().machine))


def capture_stderr() -> None:
    """Called before the job is confined, since it cannot make a file in memory afterwards."""
    descriptor = linux.memory_file()
    os.dup2(descriptor, 2)
    os.close(descriptor)


def run(
    confine: Callable[[], None] | None,
    request: dict[str, Any],
    inputs: Inputs,
    reporter: Reporter,
    scratch_space: ScratchSpace,
    disk: int,
) -> None:
    """`confine` is for each new process to call before it starts its program."""
    try:
        runner = (_BuildService if request["is_service"] else _CommandRunner)(request, reporter, scratch_space, disk)
        runner.start(confine)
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


def _may_be_the_hosts_fault(code: int, stderr: bytes, *, is_build: bool) -> bool:
    """The command is then tried again. A failure that the program causes itself recurs."""
    if code == -signal.SIGKILL or (code and _GCC_CHILD_KILLED in stderr):
        return True
    # Under gVisor on a busy host, the JVM has aborted and GCC has failed on right programs, though rarely.
    return _IS_GVISOR and (code == -signal.SIGABRT or (is_build and code != 0))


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
        resource.setrlimit(resource.RLIMIT_STACK, (min(stack, _MAX_STACK), hard))
        linux.install_filter(_FILTER.address)

    def start(self, confine: Callable[[], None] | None) -> None:
        """Raises if the host has no process to spare, before anything of the program's could be the cause."""
        self._confine = confine
        with contextlib.suppress(FileNotFoundError):
            os.waitpid(os.posix_spawn("/nonexistent", ["probe"], {}), 0)

    def _spawn(self, command: list[str]) -> int:
        if not self._confine:
            return os.posix_spawn(command[0], command, self._environment, setsigdef=_DEFAULT_SIGNALS)
        child = linux.fork_plainly()
        if not child:
            try:
                self._confine()
                for number in _DEFAULT_SIGNALS:
                    signal.signal(number, signal.SIG_DFL)
                os.execve(command[0], command, self._environment)
            except OSError as error:
                os.write(2, f"{command[0]}: {error.strerror}".encode())
            finally:
                os._exit(_NOT_STARTED)
        return child

    def _messages(self) -> bytes:
        """What was written to stderr, without the paths that differ between hosts."""
        text = _both_ends(2, self._request["stderr_bytes"] or _STDERR_BYTES)
        for folder in (*self._request["hidden_folders"], self._scratch_space.folder):
            text = text.replace(os.fsencode(f"{folder}/"), b"")
        return text

    def run_and_report(self) -> bool:
        """Returns whether the next input may run."""
        request, reporter = self._request, self._reporter
        for tries in range(_MAX_TRIES):
            code, seconds, peak = self._run_once()
            if request["stderr_bytes"] and not tries:
                reporter.send(wire.ENDED)
            script.end_processes(self._scratch_space)
            files = _collect(request["collect"], self._disk)
            left = script.clean_up(self._scratch_space)
            stderr = self._messages()
            is_full = code and request["out_of_memory"] and request["out_of_memory"] in stderr
            if is_full or not _may_be_the_hosts_fault(code, stderr, is_build=bool(request["collect"])):
                break
        size = os.fstat(1).st_size
        if peak <= resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10:
            peak = 0  # A child inherits our own peak, which includes the built files.
        if peak > request["memory"] or is_full:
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
        _reset(self._request["files"])
        code, seconds, peak = 0, 0.0, 0
        for command in self._commands:
            try:
                child = self._spawn(command)
            except OSError as error:
                if error.errno in (errno.EAGAIN, errno.ENOMEM):
                    os._exit(wire.OUT_OF_PROCESSES)
                # The build has made no program, or not one that can run.
                os.write(2, f"{command[0]}: {error.strerror}".encode())
                return _NOT_STARTED, seconds, peak
            while (ended := os.wait4(-1, 0))[0] != child:  # The program's orphans are reaped here too.
                pass
            code, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
            seconds, peak = seconds + usage.ru_utime + usage.ru_stime, max(peak, usage.ru_maxrss << 10)
            if code:
                break
        return code, seconds, peak


class _BuildService(_CommandRunner):
    """Keeps one compiler running. Each input is the files of one build, which gets an empty folder as usual."""

    def start(self, confine: Callable[[], None] | None) -> None:
        super().start(confine)
        (requests, self._requests), (self._replies, replies) = os.pipe(), os.pipe()
        output = os.dup(1)
        os.dup2(requests, 0)
        os.dup2(replies, 1)
        self._clock = ~self._spawn(self._commands[0]) << 3 | 2  # as clock_getcpuclockid makes it
        os.dup2(output, 1)
        for descriptor in (requests, replies, output):
            os.close(descriptor)
        self._seconds = 0.0
        signal.signal(signal.SIGALRM, lambda *_: os._exit(0))

    def run_and_report(self) -> bool:
        signal.alarm(0)
        _reset(marshal.loads(os.pread(0, os.fstat(0).st_size, 0)))
        os.write(self._requests, b"\n")
        with open(self._replies, "rb", closefd=False) as replies:
            reply = replies.readline(10)
        files = _collect(self._request["collect"], self._disk)
        left = scratch.empty(self._scratch_space.folder)
        if reply not in (b"0\n", b"1\n") or files is None or left.exceeds(self._disk):
            return False
        before, self._seconds = self._seconds, time.clock_gettime(self._clock)
        self._reporter.send(wire.VALUE, encode((int(reply), b"", self._messages(), files)), self._seconds - before)
        signal.alarm(_MAX_IDLE_SECONDS)
        return True


def _reset(files: dict[str, bytes]) -> None:
    """Writes the files, rewinds the input and empties the outputs."""
    for path, content in files.items():
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "wb") as file:
            file.write(content)
    for descriptor in (0, 1, 2):
        if descriptor:
            os.ftruncate(descriptor, 0)
        os.lseek(descriptor, 0, os.SEEK_SET)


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
