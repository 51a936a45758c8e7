"""The worker's side of one warm box: sends it a job, and turns its records and measurements into outcomes."""

import asyncio
import json
import os
import re
import shlex
import signal
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from string import Template
from typing import Any, Self

from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.programs import (
    Cases,
    Failure,
    Feed,
    Invocation,
    Outcome,
    Program,
    Returned,
    Runnable,
    Script,
    returned_from_tuple,
)
from evalplane.domain.runtimes import DEFAULT_PACKAGES
from evalplane.domain.text import printable, size_text
from evalplane.domain.trials import Resources
from evalplane.sandbox.box_python import LanguageFolders
from evalplane.sandbox.box_template import BoxTemplate
from evalplane.sandbox.tier import Channel, Launch, Tier, standalone_files
from evalplane.standalone.runner import wire
from evalplane.standalone.runner.job import encode

# The server reports many times a second while a job runs, so this much silence means that it is stuck.
SILENCE_SECONDS = 60.0

# A fed job always has its next input waiting, and further ones while they are small.
_INPUTS_AHEAD, _BYTES_PER_INPUT_AHEAD = 32, 32 << 10
_TIMES_AHEAD_WHEN_REMOTE = 4  # so that most programs get all their tests in one round trip

_MANY_TESTS = 50
_SLEEP_SECONDS = 0.2
_MAX_BUILDS_PER_SERVICE = 2000

# A SIGKILL may come from the host or be caused by the program. If the program caused it, it recurs on a retry.
TRIES_WHEN_KILLED = 3

# /proc counts CPU time in steps of 10 ms. The job's own, exact figure decides the close cases.
_METER_SLACK = 0.03
# What a command that runs once gets beyond its limit, for starting and for writing its files.
_START_SECONDS, _WRITTEN_BYTES_PER_SECOND = 0.05, 100e6
_STOPPED = {
    wire.NOT_COMPILED: Status.COMPILE_ERROR,
    wire.RAISED: Status.TEST_FAILURE,
    wire.VIOLATED: Status.POLICY_VIOLATION,
}

_PACKAGES = frozenset({"gmpy2", "mpmath", *(name.replace("-", "_") for name in DEFAULT_PACKAGES)})
# A regex rather than a parser: a grader may hold the program in a string literal, where a line break is `\n`. A false
# match costs only time.
_IMPORT = re.compile(
    r"(?:^|\\[nt]|[;:'\"])[ \t]{0,80}(?:from +(?P<package>[\w.]+) +)?import +\(?(?P<names>[\w., *]{1,400})",
    re.ASCII | re.MULTILINE,
)
_SCIPY_SUBMODULE = re.compile(r"\bscipy\.[a-z]+")  # `import scipy` loads its submodules lazily, on first use.
_MAX_MODULES = 32
# numpy takes 200 MiB of address space, which a program must not lose to an import that it never reaches.
_MIN_MEMORY_TO_PRELOAD = 1 << 30

_START = "import sys; sys.path[0] = '/evalplane'; {}from standalone.runner.fork_server import main; main({!r}, {!r})"
_LOAD_COMMANDS = "import standalone.runner.commands; "
# For our own process, and the threads that a language's runtime starts by itself.
_SPARE_TASKS = 32
_OWN_MEMORY = 16 << 20
# gVisor fixes the size of a stack when its program starts, at up to 128 MiB. It reports a fixed kernel version.
_WITH_A_DEEP_STACK = """\
import os, resource, sys
soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
if os.uname().version.endswith(" PST 2016") and soft != 128 << 20 and not 0 <= hard < 128 << 20:
    resource.setrlimit(resource.RLIMIT_STACK, (128 << 20, hard))
    os.execv(sys.executable, [sys.executable, "-sB", "-c", *sys.argv[1:]])
exec(sys.argv.pop(1))
"""
_ENVIRONMENT = {
    "HOME": "/tmp",
    "USER": "box",  # for `getpass`, since the box has no /etc/passwd
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",  # The order of a set is the same in every run.
    "PYTHONINTMAXSTRDIGITS": "0",  # The time limit already bounds a long conversion.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # Each thread would otherwise reserve 64 MiB of the memory limit.
}
_COMMAND_ENVIRONMENT = {
    "PATH": "$PREFIX/bin",
    "HOME": "$HOME",
    "TMPDIR": "$HOME",
    "USER": "box",
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}


@dataclass
class Usage:
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0

    @property
    def resources(self) -> Resources:
        return Resources(cpu_seconds=round(self.cpu_seconds, 4), peak_memory_bytes=self.peak_memory_bytes)


class Killed(Exception):
    """The job died of a SIGKILL that the box did not send."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Runner:
    def __init__(self, box: Channel, limits: Limits | None, languages: Mapping[str, LanguageFolders]) -> None:
        self._box, self._limits, self._languages = box, limits, languages
        self._build_service: BuildService | None = None
        self._times_ahead = 1
        self.is_idle = False
        self.abilities: dict[str, Any] = {}
        self.on_sleep: Callable[[], object] = lambda: None  # called while a job has mostly slept

    @classmethod
    async def start(
        cls,
        tier: Tier,
        niceness: int,
        limits: Limits,
        warm: Sequence[str] = (),
        preload: Sequence[str] = (),
        template: BoxTemplate | None = None,
    ) -> Self:
        languages = tier.language_folders()
        start = _START.format(_LOAD_COMMANDS if languages else "", list(warm), list(preload))
        is_boxed = tier.confinement in ("box", "user")
        arguments = ["-sB", "-c", *([_WITH_A_DEEP_STACK] if is_boxed else []), start, tier.confinement, str(niceness)]
        files = standalone_files("common/*", "runner/*", "harness/*")
        box = await (template.fork if template else tier.start)(Launch(arguments, files, _ENVIRONMENT, limits=limits))
        runner = cls(box, limits if is_boxed else None, languages)
        try:
            _, hello = await runner._frame()
        except BaseException as error:
            await runner.stop()
            if isinstance(error, BoxOutOfMemory):
                raise InfraFault("the box ran out of memory as it started") from error
            raise
        runner.abilities, runner.is_idle = json.loads(hello), True
        runner._times_ahead = _TIMES_AHEAD_WHEN_REMOTE if tier.is_remote else 1
        if languages and not tier.is_remote:  # A second remote box would reserve cores of its own.
            runner._build_service = BuildService(partial(cls.start, tier, niceness))
        return runner

    def can_serve(self, limits: Limits) -> bool:
        """Whether the box is alive and large enough. A container's size is fixed by the limits that it started with."""
        own = self._limits or limits
        has_room = own.memory >= limits.memory and own.disk >= limits.disk and own.processes >= limits.processes
        return has_room and not getattr(self._box, "is_gone", False)

    async def stop(self) -> None:
        self.is_idle = False
        try:
            if self._build_service:
                await self._build_service.stop()
        finally:
            await self._box.stop()

    async def execute(
        self, program: Runnable, cases: Cases, usage: Usage, should_end: Callable[[float], bool] | None = None
    ) -> AsyncGenerator[list[Outcome], None]:
        """Yields outcomes in batches. If the runner is not idle afterwards, the caller must stop it.

        `should_end` is called with the seconds charged so far. If it returns True, the job ends and Killed is raised.
        """
        self.is_idle = False
        preloaded: list[str] = []
        if isinstance(program, Invocation):
            built = await self._build_service.build(program, cases) if self._build_service else None
            if built:
                usage.cpu_seconds += built.seconds
                self.is_idle = True
                yield [built]
                return
            self._box.send(_command_frame(program, cases, self._languages[program.language.name]))
        else:
            preloaded = modules_to_preload(program) if cases.limits.memory >= _MIN_MEMORY_TO_PRELOAD else []
            self._box.send(_run_frame(program, cases, preloaded))
        checker = LimitChecker(cases, preloads=bool(preloaded), grace=_grace_until_ended(program))
        ahead = 1 if isinstance(program, Invocation) and program.is_service else _INPUTS_AHEAD * self._times_ahead
        # Most wrong programs fail their first test, and each further one costs a process. A remote box cannot wait.
        first = 1 if isinstance(program, Script) and self._times_ahead == 1 else ahead
        sender = _InputSender(self._box, cases.inputs, len(cases.seconds), ahead) if callable(cases.inputs) else None
        try:
            while True:
                if sender:
                    sender.feed_beyond(checker.finished_cases, ahead if checker.finished_cases else first)
                kind, payload = await self._frame()
                outcomes: list[Outcome] = []
                if kind == wire.RESULTS:
                    was_preloading = checker.is_preloading
                    outcomes = checker.on_results(payload)
                    if was_preloading and not checker.is_preloading:
                        self._box.send(wire.FRAME.pack(wire.START_CLOCK, 0))
                elif kind == wire.TICK:
                    charged, fed, excused, computed = wire.CHARGED.unpack(payload)
                    if charged - computed > max(computed, _SLEEP_SECONDS):
                        self.on_sleep()
                    failure = checker.on_tick(charged, fed, excused)
                    if failure:
                        outcomes = [failure]
                    elif should_end and should_end(charged):
                        self._box.send(wire.FRAME.pack(wire.KILL, 0))
                else:
                    status, breach = self._on_exit(payload, usage)
                    failure = checker.on_exit(status, breach)
                    if failure:
                        code = os.waitstatus_to_exitcode(status)
                        if isinstance(program, Invocation) and code == wire.OUT_OF_PROCESSES:
                            raise Killed(failure._replace(reason="no process could be started"))
                        if not breach and code == -signal.SIGKILL:
                            raise Killed(failure)
                        yield [failure]
                    return
                if outcomes:
                    yield outcomes
                    if isinstance(outcomes[-1], Failure):
                        break
        except BoxOutOfMemory:
            failure = checker.on_exit(0, wire.MEMORY_BREACH)
            if failure:
                yield [failure]
            return
        except GeneratorExit:
            pass
        with suppress(BoxOutOfMemory):  # The job has its verdict, and the box is replaced.
            await self._end_job(usage)

    async def _end_job(self, usage: Usage) -> None:
        if not self.is_idle:
            self._box.send(wire.FRAME.pack(wire.KILL, 0))
        while not self.is_idle:
            kind, payload = await self._frame()
            if kind == wire.EXIT:
                self._on_exit(payload, usage)

    def _on_exit(self, payload: bytes, usage: Usage) -> tuple[int, int]:
        status, breach, cpu_seconds, peak = wire.ENDING.unpack(payload)
        usage.cpu_seconds += cpu_seconds
        usage.peak_memory_bytes = max(usage.peak_memory_bytes, peak)
        self.is_idle = True
        return status, breach

    async def _frame(self) -> tuple[int, bytes]:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                kind, length = wire.FRAME.unpack(await self._box.receive(wire.FRAME.size))
                return kind, await self._box.receive(length)
        except TimeoutError:
            raise InfraFault(f"the box did not answer for {SILENCE_SECONDS:g} s") from None


class BuildService:
    """Keeps the compiler of the language that a runner last used, in a box of its own where no program ever runs.

    Only a finished build counts. After anything else the box is dropped, and the language's `build` decides.
    """

    def __init__(self, start_runner: Callable[[Limits], Awaitable[Runner]]) -> None:
        self._start_runner = start_runner
        self._job: tuple[Runner, AsyncGenerator[list[Outcome], None]] | None = None
        self._serves: tuple[str, Limits] | None = None
        self._files = b""

    async def build(self, command: Invocation, cases: Cases) -> Returned | None:
        language = command.language
        if self._serves and self._serves[0] != language.digest:
            await self.stop()
        if not language.build_service or command.lines != language.build:
            return None
        self._files = encode(dict(command.files))
        with suppress(InfraFault, Killed):
            if not self._job or self._serves != (language.digest, cases.limits):
                await self.stop()
                self._job = await self._start(replace(command, lines=(language.build_service,)), cases)
                self._serves = language.digest, cases.limits
            match await anext(self._job[1], None):
                case [Returned() as built]:
                    return built
        await self.stop()
        return None

    async def _start(self, command: Invocation, cases: Cases) -> tuple[Runner, AsyncGenerator[list[Outcome], None]]:
        # Half the time, so that what builds here would also build in a fresh process.
        seconds = [cases.limits.time / 2] * _MAX_BUILDS_PER_SERVICE
        fetch = dict.fromkeys(range(len(seconds)), cases.fetch[0])
        builds = Cases(lambda _: self._files, seconds, cases.load_seconds, sum(seconds), cases.limits, fetch=fetch)
        runner = await self._start_runner(cases.limits)
        return runner, runner.execute(replace(command, files={}, is_service=True), builds, Usage())

    async def stop(self) -> None:
        if self._job:
            (runner, batches), self._job = self._job, None
            await runner.stop()
            with suppress(InfraFault):
                await batches.aclose()


class _InputSender:
    def __init__(self, box: Channel, feed: Feed, count: int, max_ahead: int) -> None:
        self._box, self._feed, self._count, self._max_ahead = box, feed, count, max_ahead
        self._sizes: list[int] = []

    def feed_beyond(self, finished: int, ahead: int) -> None:
        sizes, frames = self._sizes, []
        while len(sizes) < min(self._count, finished + ahead):
            if len(sizes) > finished + 1 and sum(sizes[finished:]) >= self._max_ahead * _BYTES_PER_INPUT_AHEAD:
                break
            data = self._feed(len(sizes))
            sizes.append(len(data))
            frames += [wire.FRAME.pack(wire.INPUT, len(data)), data]
        if frames:
            self._box.send(b"".join(frames))


def _grace_until_ended(program: Runnable) -> float | None:
    if isinstance(program, Invocation) and program.stderr_bytes and not program.is_service:
        return _START_SECONDS + program.size / _WRITTEN_BYTES_PER_SECOND
    return None


def _run_frame(program: Program | Script, cases: Cases, preloaded: Sequence[str]) -> bytes:
    limits, count = cases.limits, len(cases.seconds)
    processes = limits.processes + isinstance(program, Script)  # Our process forks each test.
    seconds = cases.max_seconds + (wire.PRELOAD_SECONDS if preloaded else 0.0)
    head = wire.LIMITS.pack(limits.memory, processes, limits.disk, limits.output, seconds)
    head += " ".join(preloaded).encode() + b"\n"
    if isinstance(program, Program) and isinstance(cases.inputs, bytes):
        kind = wire.RUN_MANY if count >= _MANY_TESTS else wire.RUN
        request = encode((program.source, program.entry_point, program.view, cases.inputs, count, dict(cases.fetch)))
    else:
        kind = wire.RUN_FED
        given = {"count": count, "fetch": dict(cases.fetch), "output_limit": limits.output}
        request = encode({"entry_point": "", **vars(program), **given})
    return wire.FRAME.pack(kind, len(head) + len(request)) + head + request


def _command_frame(command: Invocation, cases: Cases, folders: LanguageFolders) -> bytes:
    language, limits = command.language, cases.limits
    values = {"PREFIX": folders.prefix, "ASSETS": folders.assets, "MEMORY_MB": limits.memory >> 20}
    environment = {**_COMMAND_ENVIRONMENT, **language.variables}
    request = encode(
        {
            "entry_point": "",
            "count": len(cases.seconds),
            "commands": [
                [Template(word).safe_substitute(values) for word in shlex.split(line)] for line in command.lines
            ],
            "environment": {name: Template(value).safe_substitute(values) for name, value in environment.items()},
            "files": dict(command.files),
            "is_service": command.is_service,
            "collect": list(command.collect),
            "stderr_bytes": command.stderr_bytes,
            "out_of_memory": language.out_of_memory.encode(),
            "hidden_folders": [f"{folders.prefix}/bin", *folders],
            "stack": language.stack,
            "memory": limits.memory,
            "output_limit": limits.output,
        }
    )
    processes, disk = limits.processes + _SPARE_TASKS, limits.disk + command.size
    memory = limits.memory + _OWN_MEMORY + 3 * command.size  # The job checks the program's own peak exactly.
    head = wire.LIMITS.pack(memory, processes, disk, limits.output, cases.max_seconds) + b"\n"
    return wire.FRAME.pack(wire.RUN_COMMAND, len(head) + len(request)) + head + request


def modules_to_preload(program: Program | Script) -> list[str]:
    """Returns the default packages' modules that a program imports, to be loaded before its time limit starts."""
    found: list[str] = []
    for text in (program.preamble, program.source):
        if not any(package in text for package in _PACKAGES):
            continue
        for match in _IMPORT.finditer(text):
            names = [part.split()[0] for part in match["names"].split(",") if part.strip()]
            package = match["package"]
            found += [package, *(f"{package}.{name}" for name in names if name != "*")] if package else names
        if "scipy" in found:
            found += _SCIPY_SUBMODULE.findall(text)
    # Private modules are left out, since importing a `__main__` runs it.
    modules = [name for name in dict.fromkeys(found) if name.partition(".")[0] in _PACKAGES and "._" not in name]
    return modules[:_MAX_MODULES]


class LimitChecker:
    """Applies the limits to one job. After READY, nothing that the program writes can cause an InfraFault."""

    def __init__(self, cases: Cases, *, preloads: bool = False, grace: float | None = None) -> None:
        """`grace` is for a job that reports ENDED. Until then it replaces the time allowed for handling the result."""
        self._cases, self.is_preloading, self._grace = cases, preloads, grace
        self._unread = bytearray()
        self._ready = self._loaded = False
        self._case = 0
        self._spent = 0.0
        self._quiet_ticks = 0
        self._charged_before = 0.0
        self._excused = self._credit = 0.0  # in all, and since the last record

    @property
    def finished_cases(self) -> int:
        return self._case

    def on_results(self, data: bytes) -> list[Outcome]:
        """Parses the job's records into outcomes. A Failure, if there is one, comes last."""
        unread, header, seconds = self._unread, wire.RECORD, self._cases.seconds
        unread += data
        outcomes: list[Outcome] = []
        at, end = 0, len(unread)
        while end - at >= header.size:
            kind, length, spent = header.unpack_from(unread, at)
            if length > wire.INLINE_BYTES and length > self._cases.fetch.get(self._case, 0):
                return [*outcomes, self._tampered()]
            if at + header.size + length > end:
                break
            at += header.size + length
            payload = bytes(unread[at - length : at])
            if kind > wire.OPAQUE:
                failure = self._on_event(kind, payload)
                if failure:
                    return [*outcomes, failure]
                continue
            malformed = not kind or not spent >= 0 or (kind == wire.DIGEST and length < wire.SUMMARY.size)
            if malformed or not self._loaded or self._case >= len(seconds):
                return [*outcomes, self._tampered()]
            if self._credit:
                spent = self._less_its_credit(spent, wire.SUMMARY.unpack_from(payload)[2] if kind == wire.DIGEST else 0)
            self._spent += spent
            if spent > seconds[self._case]:
                return [*outcomes, self._call_too_slow()]
            if self._spent > self._cases.total_seconds:
                return [*outcomes, self._suite_too_slow()]
            outcomes.append(returned_from_tuple((kind, payload, spent)))
            self._case += 1
        if at:
            del unread[:at]
            self._quiet_ticks, self._credit = 0, 0.0
        return outcomes

    def on_tick(self, charged: float, fed: int = 0, excused: float = 0.0) -> Failure | None:
        """Catches a call that does not return, whatever the program says of its own time."""
        self._credit, self._excused = max(0.0, self._credit + excused - self._excused), excused
        if self._loaded and callable(self._cases.inputs) and fed <= self._case < len(self._cases.seconds):
            self._quiet_ticks = 0  # The job is waiting for its next input.
        self._quiet_ticks += 1
        # The first tick after a record may have been measured before it. The second is a safe start.
        if self._quiet_ticks <= 2:
            self._charged_before = charged
        waited = charged - self._charged_before - _METER_SLACK
        if not self._ready:
            return None
        if not self._loaded:
            limit = wire.PRELOAD_SECONDS if self.is_preloading else self._cases.load_seconds
            if waited > limit:
                return self._failure(Status.TIMEOUT, f"still loading after {limit:.3g} s", cut_short=True)
            return None
        if not self._cases.seconds:
            return None
        case = min(self._case, len(self._cases.seconds) - 1)
        grace = self._cases.digest_seconds.get(case, 0.0) if self._grace is None else self._grace
        return self._call_too_slow() if waited > self._cases.seconds[case] + grace else None

    def _less_its_credit(self, call: float, digest: float) -> float:
        """Deducts the excused wait from a call's time, except the part that fell on hashing its result."""
        whole = call + max(0.0, digest)
        own = self._credit * call / whole if whole > call else self._credit
        self._credit = max(0.0, self._credit - whole)
        return max(0.0, call - own)

    def on_exit(self, status: int, breach: int) -> Failure | None:
        if not self._ready:
            raise InfraFault(f"the box's job ended before it read the program (wait status {status})")
        if breach == wire.MEMORY_BREACH:
            return self._out_of_memory()
        if breach == wire.TIME_BREACH:
            return self._suite_too_slow()
        if breach == wire.PROCESS_BREACH:
            return self._failure(Status.POLICY_VIOLATION, "over the process limit")
        if breach == wire.DISK_BREACH:
            return self._failure(Status.POLICY_VIOLATION, "over the disk limit")
        if breach == wire.OUTPUT_BREACH:
            return self._too_much_output()._replace(case=None)
        if self._loaded and self._case == len(self._cases.seconds):
            return None
        code = os.waitstatus_to_exitcode(status)
        if code == -signal.SIGSYS:
            return self._failure(Status.POLICY_VIOLATION, "made a forbidden system call", cut_short=True)
        how = f"exited with code {code}" if code >= 0 else f"crashed, or was ended by signal {-code}"
        return self._failure(Status.TEST_FAILURE, how, cut_short=True)

    def _on_event(self, kind: int, payload: bytes) -> Failure | None:
        text = printable(payload[:2000].decode(errors="replace"))
        if not self._ready:
            if kind != wire.READY:
                raise InfraFault(f"the box could not confine a job: {text}")
            self._ready = True
            return None
        if kind == wire.PRELOADED and self.is_preloading:  # No code of the program's has run yet.
            self.is_preloading = False
            return None
        if kind == wire.LOADED and not self._loaded:
            self._loaded = True
            return None
        if kind == wire.ENDED and self._loaded and self._grace is not None:
            self._grace = None
            return None
        if kind == wire.OUT_OF_MEMORY:
            return self._out_of_memory()
        if kind == wire.PRINTED_TOO_MUCH:
            return self._too_much_output()
        return self._failure(_STOPPED[kind], text) if kind in _STOPPED else self._tampered()

    def _failure(self, status: Status, reason: str, *, cut_short: bool = False) -> Failure:
        case = self._case if self._loaded and self._case < len(self._cases.seconds) else None
        return Failure(status, reason, case, self._loaded, cut_short)

    def _call_too_slow(self) -> Failure:
        limit = self._cases.seconds[min(self._case, len(self._cases.seconds) - 1)]
        return self._failure(Status.TIMEOUT, f"over the time limit of {limit:.3g} s")

    def _suite_too_slow(self) -> Failure:
        reason = f"the tests together took more than {self._cases.total_seconds:.3g} s"
        return Failure(Status.TIMEOUT, reason, None, cut_short=True)

    def _out_of_memory(self) -> Failure:
        return self._failure(Status.OOM, f"over the memory limit of {size_text(self._cases.limits.memory)}")

    def _too_much_output(self) -> Failure:
        reason = f"over the output limit of {size_text(self._cases.limits.output)}"
        return self._failure(Status.POLICY_VIOLATION, reason)

    def _tampered(self) -> Failure:
        return self._failure(Status.POLICY_VIOLATION, "wrote to the grader's channel")


class OutcomeDeduplicator:
    """Drops repeated outcomes when a killed job is run again, so that the grader gets each case once."""

    def __init__(self) -> None:
        self._delivered = self._seen = 0

    def start_again(self) -> None:
        self._seen = 0

    def new_in(self, batch: list[Outcome]) -> list[Outcome]:
        """Returns the outcomes not yet delivered. A failure is last in its batch, and is never skipped."""
        skip = min(max(0, self._delivered - self._seen), len(batch) - isinstance(batch[-1], Failure))
        self._seen += len(batch)
        self._delivered = max(self._delivered, self._seen)
        return batch[skip:]
