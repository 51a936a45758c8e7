"""The worker's side of one warm box."""

import asyncio
import json
import os
import signal
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import InfraFault
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Feed, Outcome, Program, Script
from evalplane.sandbox.imports import modules_to_preload
from evalplane.sandbox.limit_checker import LimitChecker
from evalplane.sandbox.tier import Channel, Launch, Tier, standalone_files
from evalplane.standalone.runner import wire
from evalplane.standalone.runner.encoding import encode

# The server reports many times a second while a job runs, so this much silence means that it is stuck.
SILENCE_SECONDS = 60.0

# A job that is fed has its next input waiting, and more of them while they are small.
_INPUTS_AHEAD, _BYTES_AHEAD = 32, 1 << 20

_MANY_TESTS = 50
# numpy takes 200 MiB of address space, which a program must not lose to an import that it never reaches.
_MIN_MEMORY_TO_PRELOAD = 1 << 30

_START = "import sys; sys.path[0] = '/evalplane'; from standalone.runner.fork_server import main; main({!r})"
# gVisor fixes the size of a stack when its program starts, at up to 128 MiB. It is known by its made-up version.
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


@dataclass
class Usage:
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0


class Killed(Exception):
    """The job died of a SIGKILL that the box did not send."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Runner:
    def __init__(self, box: Channel, limits: Limits | None) -> None:
        self._box, self._limits = box, limits
        self.is_idle = False
        self.abilities: dict[str, Any] = {}

    @classmethod
    async def start(cls, tier: Tier, niceness: int, limits: Limits, warm: Sequence[str] = ()) -> Self:
        start = _START.format(list(warm))
        is_boxed = tier.confinement == "box"
        arguments = ["-sB", "-c", *[_WITH_A_DEEP_STACK] * is_boxed, start, tier.confinement, str(niceness)]
        files = standalone_files("common/*", "runner/*", "harness/*")
        box = await tier.start(Launch(arguments, files, _ENVIRONMENT, limits=limits))
        runner = cls(box, limits if is_boxed else None)
        try:
            _, hello = await runner._frame()
        except BaseException as error:
            await runner.stop()
            if isinstance(error, BoxOutOfMemory):
                raise InfraFault("the box ran out of memory as it started") from error
            raise
        runner.abilities, runner.is_idle = json.loads(hello), True
        return runner

    def can_serve(self, limits: Limits) -> bool:
        """A container's own bounds were set for the limits that it was started with."""
        own = self._limits or limits
        has_room = own.memory >= limits.memory and own.disk >= limits.disk and own.processes >= limits.processes
        return has_room and not getattr(self._box, "is_gone", False)

    async def stop(self) -> None:
        self.is_idle = False
        await self._box.stop()

    async def execute(
        self, program: Program | Script, cases: Cases, usage: Usage, should_end: Callable[[float], bool] | None = None
    ) -> AsyncGenerator[list[Outcome], None]:
        """Gives outcomes in batches. If the runner is not idle afterwards, it has to be stopped.
        `should_end` is told the seconds that the job has been charged so far, and may have it Killed."""
        self.is_idle = False
        preloaded = modules_to_preload(program) if cases.limits.memory >= _MIN_MEMORY_TO_PRELOAD else []
        self._box.send(_run_frame(program, cases, preloaded))
        checker = LimitChecker(cases, preloads=bool(preloaded))
        feeding = _Feeding(self._box, cases.inputs, len(cases.seconds)) if callable(cases.inputs) else None
        try:
            while True:
                if feeding:
                    feeding.feed_beyond(checker.finished_cases)
                kind, payload = await self._frame()
                outcomes: list[Outcome] = []
                if kind == wire.RESULTS:
                    was_preloading = checker.is_preloading
                    outcomes = checker.on_results(payload)
                    if was_preloading and not checker.is_preloading:
                        self._box.send(wire.FRAME.pack(wire.START_CLOCK, 0))
                elif kind == wire.TICK:
                    if failure := checker.on_tick(*wire.CHARGED.unpack(payload)):
                        outcomes = [failure]
                    elif should_end and should_end(wire.CHARGED.unpack(payload)[0]):
                        self._box.send(wire.FRAME.pack(wire.KILL, 0))
                else:
                    status, breach = self._on_exit(payload, usage)
                    if failure := checker.on_exit(status, breach):
                        if not breach and os.waitstatus_to_exitcode(status) == -signal.SIGKILL:
                            raise Killed(failure)
                        yield [failure]
                    return
                if outcomes:
                    yield outcomes
                    if isinstance(outcomes[-1], Failure):
                        break
        except BoxOutOfMemory:
            if failure := checker.on_exit(0, wire.MEMORY_BREACH):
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


class _Feeding:
    def __init__(self, box: Channel, feed: Feed, count: int) -> None:
        self._box, self._feed, self._count = box, feed, count
        self._sizes: list[int] = []

    def feed_beyond(self, finished: int) -> None:
        sizes, frames = self._sizes, []
        while len(sizes) < min(self._count, finished + _INPUTS_AHEAD):
            if len(sizes) > finished + 1 and sum(sizes[finished:]) >= _BYTES_AHEAD:
                break
            data = self._feed(len(sizes))
            sizes.append(len(data))
            frames += [wire.FRAME.pack(wire.INPUT, len(data)), data]
        if frames:
            self._box.send(b"".join(frames))


def _run_frame(program: Program | Script, cases: Cases, preloaded: Sequence[str]) -> bytes:
    limits, count = cases.limits, len(cases.seconds)
    processes = limits.processes + isinstance(program, Script)  # The one that starts each test is ours.
    seconds = cases.most_seconds + (wire.PRELOAD_SECONDS if preloaded else 0.0)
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
