"""The main process of a warm box. It forks one job at a time, meters it, and relays its results to the worker.

A job inherits this process's memory. So programs, inputs and results pass only through one buffer that no child
inherits, and a job can find nothing of an earlier one, such as the reference solution.
"""

from __future__ import annotations

import _socket
import fcntl
import gc
import importlib
import json
import marshal
import mmap
import os
import random
import select
import signal
import sys
import time
from functools import partial
from types import ModuleType
from typing import Any

from ..common import linux
from . import compatibility, feed, job, script, wire
from .confinement import Confinement, JobLimits, Namespaces
from .outbox import Outbox, OutboxReporter

_WARM_MODULES = (
    "bisect collections copy dataclasses datetime functools heapq itertools math operator re statistics string typing"
)
_BUFFER_BYTES = 1 << 20
_FIRST_TICK, _FIRST_TICK_UNDER_GVISOR, _MAX_TICK = 0.01, 0.04, 0.05
_UNREPORTED_SECONDS = 0.015  # Most jobs end before this, and the worker need not wake for their ticks.
# After a small read, the results pipe is left alone briefly, so that many quick calls cause few wake-ups.
_PAUSE_SECONDS, _SMALL_READ = 0.004, 16 << 10
_CLOCK_SLACK_UNDER_GVISOR = 0.002  # gVisor counts CPU time in steps of 10 ms anyway.
_RESULTS_DESCRIPTOR, _INPUTS_DESCRIPTOR = 3, 4
_FIONREAD, _BACKED_UP_BYTES = 0x541B, 32 << 10

_ROUNDS = 20  # Python specialises a function after a few calls.
_PROGRAM = "def add(x, y):\n    total = x + y\n    return total\n"
_SMALL_OBJECT_SIZES = range(32, 513, 16)  # Python's allocator has pools for each of these.
_FREE_RUN_BYTES, _MAX_FILLERS_FOR_EACH_SIZE = 8192, 5000
_EMPTY_BYTES_SIZE = sys.getsizeof(b"")

_fillers: list[object] = []


def _fill_heap_gaps() -> None:
    """Fills the free blocks that imports leave all over the heap, so that a job's new objects share a few pages."""
    for size in _SMALL_OBJECT_SIZES:
        previous_address = run_bytes = 0
        for number in range(_MAX_FILLERS_FOR_EACH_SIZE):
            filler = bytes(size - _EMPTY_BYTES_SIZE) if size > _EMPTY_BYTES_SIZE else float(number)
            _fillers.append(filler)
            run_bytes = run_bytes + size if id(filler) == previous_address + size else 0
            previous_address = id(filler)
            if run_bytes >= _FREE_RUN_BYTES:
                break


def _freeze_heap() -> None:
    gc.collect()
    _fill_heap_gaps()
    gc.freeze()  # A job's collector would otherwise copy every page that it inherited.
    linux.release_free_memory()  # A fork costs time for each page.


def _run_common_code(harnesses: list[ModuleType]) -> None:
    """Runs a job's code once, so that the interpreter specialises it and fills its caches before any fork."""
    reporter = job.Reporter(os.open(os.devnull, os.O_WRONLY))
    for _ in range(_ROUNDS):
        names: dict[str, Any] = {}
        exec(compile(_PROGRAM, job.FILENAME, "exec", dont_inherit=True), names)
        inputs = marshal.loads(job.encode([[1, 2], json.loads(b"[[1], [2]]")]))
        job.call_each(names["add"], None, inputs, {}, reporter)
        script.warm_up()
        for harness in harnesses:
            if hasattr(harness, "warm_up"):
                harness.warm_up(names["add"])
    reporter.close()


class _Channel:
    """The connection to the worker, over stdin and stdout."""

    def __init__(self) -> None:
        self.buffer = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
        self.buffer.madvise(mmap.MADV_DONTFORK)
        self.view = memoryview(self.buffer)

    def read(self, length: int) -> memoryview:
        done = 0
        while done < length:
            done += self.read_some(done, length)
        return self.view[:length]

    def read_some(self, start: int, end: int) -> int:
        count = os.readv(0, [self.view[start:end]])
        if not count:
            raise EOFError
        return count

    def discard(self, length: int) -> None:
        while length:
            length -= self.read_some(0, length)

    def read_header(self) -> tuple[int, int]:
        kind, length = wire.FRAME.unpack(self.read(wire.FRAME.size))
        return kind, length

    def read_into_file(self, length: int) -> int:
        descriptor = linux.memory_file()
        for start in range(0, length, _BUFFER_BYTES):
            os.write(descriptor, self.read(min(_BUFFER_BYTES, length - start)))
        return descriptor

    def send(self, kind: int, payload: bytes | memoryview) -> None:
        written = os.writev(1, [wire.FRAME.pack(kind, len(payload)), payload]) - wire.FRAME.size
        while written < len(payload):
            written += os.write(1, payload[written:])

    def read_pipe(self, descriptor: int) -> int | None:
        """Fills the buffer from a job's pipe. Returns the number of bytes, or None if the pipe is closed."""
        try:
            return os.readv(descriptor, [self.view]) or None
        except BlockingIOError:
            return 0
        except ConnectionResetError:
            return None


class _JobMonitor:
    """Watches one job from its fork to its exit: feeds it, relays its results and enforces its limits."""

    def __init__(
        self,
        channel: _Channel,
        confinement: Confinement,
        pid: int,
        results: int,
        output: int,
        limits: JobLimits,
        feeder: feed.Feeder | None,
        outbox: Outbox | None,
    ) -> None:
        self._confinement, self._outbox = confinement, outbox
        self._channel, self._pid, self._limits, self._feeder = channel, pid, limits, feeder
        self._results, self._output = results, output
        self._open = {results, output}
        self._meter = confinement.new_meter(channel.buffer)
        self._printed = 0
        self._breach = wire.NO_BREACH
        self._has_ended = False

    def until_exit(self, child_signals: int) -> None:
        sampled = time.monotonic()
        tick = _FIRST_TICK_UNDER_GVISOR if self._outbox and self._confinement.is_gvisor else _FIRST_TICK
        paused_until = sampled if self._outbox else sampled + _PAUSE_SECONDS
        while True:
            now = time.monotonic()
            is_paused = now < paused_until
            notifiers = self._confinement.watched()
            watched = [0, child_signals, *notifiers, *(self._open - {self._results} if is_paused else self._open)]
            wake = min(sampled + tick, paused_until) if is_paused else sampled + tick
            ready = select.select(watched, [], [], max(0.0, wake - now))[0]
            if child_signals in ready:
                os.read(child_signals, 64)
                pid, status, usage = os.wait4(self._pid, os.WNOHANG)
                if pid:
                    break
            if notifiers and notifiers[0] in ready:
                self._confinement.handle_notifications()
            if 0 in ready:
                self._read_from_worker()
            if self._feeder:
                had_one_input = self._feeder.fed == 1
                self._feeder.hand_over()
                if had_one_input and self._feeder.fed > 1:
                    paused_until = time.monotonic() + _PAUSE_SECONDS
            if self._output in ready:
                self._count_output()
            # With no input to spare, a job would sit idle while its results wait.
            if self._results in ready and self._relay() < _SMALL_READ and not (self._feeder and self._feeder.fed == 1):
                paused_until = time.monotonic() + _PAUSE_SECONDS
            now = time.monotonic()
            if now >= sampled + tick:
                # A longer gap means that this process was delayed too, so the job is not charged for it.
                self._tick(min(now - sampled, 2 * tick), tick == _MAX_TICK)
                sampled, tick = now, min(tick * 1.5, _MAX_TICK)
        left = self._confinement.clear(self._limits)
        self._has_ended = True
        while self._relay() or (self._count_output() and not self._breach):
            pass
        cpu = max(0.0, usage.ru_utime + usage.ru_stime - self._meter.excused)
        if self._feeder:
            cpu = max(cpu, self._meter.computed)  # The rusage leaves out a test that was killed.
        self._channel.send(wire.EXIT, wire.ENDING.pack(status, self._breach or left, cpu, usage.ru_maxrss << 10))

    def _read_from_worker(self) -> None:
        """Reads an input in pieces, so that the limits still apply if the worker stalls in the middle of one."""
        channel, feeder = self._channel, self._feeder
        if feeder and feeder.missing:
            feeder.add(channel.view[: channel.read_some(0, feeder.missing)])
            return
        kind, length = channel.read_header()
        if feeder and kind == wire.INPUT:
            feeder.begin(length)
        elif kind == wire.START_CLOCK:
            seconds = self._limits.seconds - wire.PRELOAD_SECONDS + self._used_seconds()
            self._limits = self._limits._replace(seconds=seconds)
        else:
            os.kill(self._pid, signal.SIGKILL)

    def _used_seconds(self) -> float:
        """A fed job may be waiting for input, so its sleep is not counted here. The worker checks it for each test."""
        return self._meter.computed if self._feeder else self._meter.charged

    def _tick(self, elapsed: float, is_thorough: bool) -> None:
        members = self._confinement.members()
        self._meter.sample(members, elapsed, self._is_output_backed_up)
        if self._meter.tasks > self._limits.processes:
            self._end(wire.PROCESS_BREACH)
        elif self._meter.holds_more_than(self._limits.memory, self._confinement.members):
            self._end(wire.MEMORY_BREACH)
        elif is_thorough and self._confinement.is_over_disk(members, self._limits):
            self._end(wire.DISK_BREACH)
        elif self._used_seconds() > self._limits.seconds:
            self._end(wire.TIME_BREACH)
        if not select.select([], [1], [], 0)[1]:
            return  # The worker is suspended. The limits still hold.
        # Send results first, so that the worker never charges this time to a call that has already returned.
        self._relay()
        if self._meter.charged + self._meter.excused < _UNREPORTED_SECONDS and not is_thorough:
            return
        fed = self._feeder.fed if self._feeder else 0
        meter = self._meter
        self._channel.send(wire.TICK, wire.CHARGED.pack(meter.charged, fed, meter.excused, meter.computed))

    def _is_output_backed_up(self) -> bool:
        """Whether the job is blocked because we have not read its output. The output limit bounds any abuse."""
        if not self._printed:
            return False
        return int.from_bytes(fcntl.ioctl(self._output, _FIONREAD, bytes(4)), sys.byteorder) >= _BACKED_UP_BYTES

    def _read(self, descriptor: int) -> int:
        count = self._channel.read_pipe(descriptor)
        if count is None:
            self._open.discard(descriptor)
        return count or 0

    def _relay(self) -> int:
        count = self._read(self._results)
        if self._outbox and (earlier := self._outbox.take()):
            self._channel.send(wire.RESULTS, earlier)
        if count:
            self._channel.send(wire.RESULTS, self._channel.view[:count])
        return count

    def _count_output(self) -> int:
        count = self._read(self._output)
        self._printed += count
        if self._printed > self._limits.output:
            self._end(wire.OUTPUT_BREACH)
        return count

    def _end(self, breach: int) -> None:
        if not self._breach:
            self._breach = breach
            if not self._has_ended:  # The last output is counted after the exit, when the pid may be reused.
                os.kill(self._pid, signal.SIGKILL)


def _run_in_child(
    confinement: Confinement,
    limits: JobLimits,
    request: int,
    results: int,
    output: int,
    inputs: int | None,
    outbox: Outbox | None,
) -> None:
    whole = os.pread(request, os.fstat(request).st_size, 0)
    line_end = whole.index(b"\n")
    text = memoryview(whole)[line_end + 1 :]
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(results, _RESULTS_DESCRIPTOR, inheritable=False)
    needed = confinement.descriptors()
    if inputs is not None:
        os.dup2(inputs, _INPUTS_DESCRIPTOR, inheritable=False)
    elif needed:
        os.close(_INPUTS_DESCRIPTOR)
    for number, descriptor in needed.items():
        os.dup2(descriptor, number, inheritable=False)
    os.closerange(max([_RESULTS_DESCRIPTOR if inputs is None else _INPUTS_DESCRIPTOR, *needed]) + 1, 32)
    reporter = OutboxReporter(_RESULTS_DESCRIPTOR, outbox) if outbox else job.Reporter(_RESULTS_DESCRIPTOR)
    if confinement.is_gvisor:
        reporter.clock_slack = _CLOCK_SLACK_UNDER_GVISOR
    fed = None if inputs is None else marshal.loads(text)
    run_script = script.run
    try:
        largest_file = script.open_output(limits) if fed and not fed["entry_point"] else limits.disk
        if fed and "commands" in fed:
            from . import commands  # Only a box with other languages has it loaded.

            commands.capture_stderr()
            run_script = partial(commands.run, confinement.prepare_for_commands())
        confinement.enter(limits, largest_file)
    except (OSError, ValueError) as error:
        reporter.fail(wire.SETUP_FAILED, str(error))
        return
    reporter.send(wire.READY)
    if line_end:
        job.preload(whole[:line_end].decode().split(), reporter)
    if not fed:
        job.run(text, reporter)
    elif fed["entry_point"]:
        job.run_fed(fed, feed.Inputs(_INPUTS_DESCRIPTOR, fed["count"]), reporter)
    else:
        run_script(fed, feed.Inputs(_INPUTS_DESCRIPTOR, fed["count"]), reporter, confinement.scratch_space, limits.disk)


def _private_pipe() -> tuple[int, int]:
    """Returns a socket pair, since under older gVisor any process can open a real pipe through /proc."""
    reading, writing = _socket.socketpair()
    return reading.detach(), writing.detach()


def _serve_one(channel: _Channel, confinement: Confinement, length: int, child_signals: int, kind: int) -> None:
    limits = JobLimits(*wire.LIMITS.unpack(channel.read(wire.LIMITS.size)))
    if kind == wire.RUN_COMMAND:
        limits, kind = limits.with_spare_address_space(), wire.RUN_FED
    request = channel.read_into_file(length - wire.LIMITS.size)
    (results, results_end), (output, output_end) = _private_pipe() if confinement.is_gvisor else os.pipe(), os.pipe()
    feeder = feed.Feeder(confinement.scratch_space.shuts_inputs) if kind == wire.RUN_FED else None
    # A fed job has no outbox: its results must arrive at once to trigger more input, and its children must not report.
    outbox = Outbox() if kind == wire.RUN_MANY or (kind == wire.RUN and confinement.is_gvisor) else None
    pid = confinement.fork(limits)
    if not pid:
        try:
            _run_in_child(
                confinement, limits, request, results_end, output_end, feeder.job_end if feeder else None, outbox
            )
        finally:
            os._exit(0)
    for descriptor in (request, results_end, output_end):
        os.close(descriptor)
    os.set_blocking(results, False)
    os.set_blocking(output, False)
    _JobMonitor(channel, confinement, pid, results, output, limits, feeder, outbox).until_exit(child_signals)
    os.close(results)
    os.close(output)
    if outbox:
        outbox.close()
    if feeder:
        channel.discard(feeder.missing)
        feeder.close()


def _lower_session_priority(niceness: int) -> None:
    """The session's niceness is all that counts where Linux schedules by session (autogroup)."""
    for _ in range(20 if niceness else 0):
        try:
            with open("/proc/self/autogroup", "wb", buffering=0) as file:
                file.write(b"%d" % niceness)
            return
        except BlockingIOError:  # The kernel takes ten such changes a second.
            time.sleep(0.05)
        except OSError:
            return


def _confinement(kind: str) -> Confinement:
    if kind == "namespaces":
        return Namespaces()
    from . import unprivileged_jobs  # Imported late: each loaded module makes forks slower.

    kinds = {"box": unprivileged_jobs.InBox, "user": unprivileged_jobs.AsOwnUser}
    return kinds.get(kind, unprivileged_jobs.OnHost)()


def _preload(names: list[str], confinement: Confinement) -> None:
    """Imports the runtime's modules. One that fails ends the box, and so the run, with its traceback."""
    to_worker = os.dup(1)
    os.dup2(2, 1)  # A module may print.
    with confinement.preloading():
        for name in names:
            importlib.import_module(name)
    if "unittest" in names:
        importlib.import_module("..harness.unittest_module", __package__)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed(0)  # Otherwise a verdict would depend on the box that gave it.
    sys.stdout.flush()
    os.dup2(to_worker, 1)
    os.close(to_worker)


def main(harness_names: list[str], preloaded: list[str]) -> None:
    harnesses = [importlib.import_module(f"..harness.{name}", __package__) for name in harness_names]
    niceness = int(sys.argv.pop())
    os.nice(niceness)
    _lower_session_priority(niceness)
    confinement = _confinement(sys.argv.pop())
    del sys.path[0]
    for name in _WARM_MODULES.split():
        importlib.import_module(name)
    compatibility.install()
    if preloaded:
        _preload(preloaded, confinement)
    _run_common_code(harnesses)
    if isinstance(confinement, Namespaces):
        linux.merge_library_mappings()
    is_forked = False
    if isinstance(confinement, Namespaces) and os.environ.pop("EVALPLANE_TEMPLATE", ""):
        _freeze_heap()
        confinement.become_template()
        _lower_session_priority(niceness)
        is_forked = True
    random.seed(0)  # Each job starts from this state, since a plain fork does not seed it anew.
    channel = _Channel()
    child_signals, wakeup = _private_pipe()
    os.set_blocking(wakeup, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup)
    confinement.shield_streams()
    channel.send(wire.HELLO, json.dumps(confinement.abilities()).encode())
    if not is_forked:
        _freeze_heap()
    try:
        while not confinement.is_dirty:
            kind, length = channel.read_header()
            if kind in (wire.RUN, wire.RUN_MANY, wire.RUN_FED, wire.RUN_COMMAND):
                _serve_one(channel, confinement, length, child_signals, kind)
            else:
                channel.discard(length)  # The frame was meant for a job that has ended.
    except (EOFError, ConnectionError):
        pass  # The worker is gone.
    finally:
        confinement.shut_down()
    os._exit(0)
