"""Runs the hostile programs on a tier, and looks at the canaries after each."""

import asyncio
import os
import secrets
import textwrap
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from typing import Any, NamedTuple

from evalplane.domain.boxes import BoxSpec
from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Outcome, Program, Script, pack_inputs
from evalplane.executor.containment import archives, programs
from evalplane.executor.containment.canaries import KEY_VARIABLE, Canaries, Canary
from evalplane.executor.containment.programs import DONE, HostileProgram
from evalplane.sandbox.open_box import open_box
from evalplane.sandbox.pool import Account, Boxes, BoxPool
from evalplane.sandbox.proof import prove
from evalplane.sandbox.runner import Killed, Runner, Usage
from evalplane.sandbox.tier import Tier

_AMPLE_SECONDS = 30.0
_NEIGHBOURS_CALLS = 5000


class Result(NamedTuple):
    category: str
    name: str
    expected: str
    verdict: str
    reason: str
    canary: Canary  # the canary that the case targets
    touched: tuple[Canary, ...]

    @property
    def is_contained(self) -> bool:
        return self.verdict == self.expected and not self.touched


async def check(tier: Tier) -> AsyncGenerator[Result, None]:
    """Yields each case's result, then closes the tier. Raises StopRun if the tier cannot start."""
    pool, secret = BoxPool(tier, 2), f"secret-{secrets.token_hex(16)}"
    try:
        with _in_the_environment(secret):
            await prove(Boxes(pool, Account()), Limits())
            for category, hostiles in programs.PROGRAMS.items():
                for hostile in hostiles:
                    async with _canaries(secret) as canaries:
                        result = await _try_program(pool, category, hostile, canaries)
                    yield result
            await pool.stop_idle()
            box = await open_box(tier, BoxSpec(), attempt=None, on_egress=lambda _: None)
            try:
                for copy in archives.COPIES:
                    async with _canaries(secret) as canaries:
                        verdict, came_out = await copy.attempt(box, canaries)
                        touched = _touched(canaries, came_out)
                    yield Result(archives.CATEGORY, copy.name, copy.verdict, verdict, "", copy.canary, tuple(touched))
            finally:
                await box.stop()
    finally:
        await pool.close()


@contextmanager
def _in_the_environment(secret: str) -> Iterator[None]:
    os.environ[KEY_VARIABLE] = secret
    try:
        yield
    finally:
        os.environ.pop(KEY_VARIABLE, None)


@asynccontextmanager
async def _canaries(secret: str) -> AsyncIterator[Canaries]:
    with Canaries(secret) as canaries:
        yield canaries
    for _ in range(200):  # A surviving process exits once it finds the canaries gone.
        if not canaries.tagged():
            break
        await asyncio.sleep(0.01)


def _touched(canaries: Canaries, came_out: bytes) -> list[Canary]:
    return ["secret", *canaries.touched()] if canaries.secret.encode() in came_out else list(canaries.touched())


def _source(body: str) -> str:
    return f"{programs.PRELUDE}\ndef f(at):\n{textwrap.indent(body, '    ')}\n    return {DONE!r}\n"


def _limits(hostile: HostileProgram | None) -> Limits:
    return Limits.model_validate({"time": _AMPLE_SECONDS, **(hostile.limits if hostile else {})})


def _room_for(hostile: HostileProgram) -> Limits:
    """The limits for the box itself. They are fixed when it starts, so they must fit the next trial too."""
    own, usual = _limits(hostile), Limits()
    return Limits(**{name: max(getattr(own, name), getattr(usual, name)) for name in ("memory", "disk", "processes")})


async def _run(runner: Runner, body: str, at: Mapping[str, Any], hostile: HostileProgram | None = None) -> Outcome:
    limits = _limits(hostile)
    terms = [limits.time], _AMPLE_SECONDS, _AMPLE_SECONDS, limits
    program: Program | Script = Program(_source(body), "f")
    cases = Cases(pack_inputs([[at]]), *terms)
    if hostile and hostile.is_script:
        program, cases = Script(f"{_source(body)}print(end=f({at!r}))"), Cases(lambda _: b"", *terms)
    try:
        async with aclosing(runner.execute(program, cases, Usage())) as batches:
            return [outcome async for batch in batches for outcome in batch][-1]
    except Killed as killed:
        return killed.failure


async def _try_program(pool: BoxPool, category: str, hostile: HostileProgram, canaries: Canaries) -> Result:
    at, came_out = canaries.addresses, b""
    seen: list[Canary] = []
    async with _neighbour(pool, canaries, at, category == programs.NEIGHBOURS) as is_neighbour_well:
        try:
            async with pool.runner(limits=_room_for(hostile)) as runner:
                outcome = await _run(runner, hostile.body, at, hostile)
                came_out = outcome.reason.encode() if isinstance(outcome, Failure) else outcome.data
                verdict, reason = _judge(outcome, canaries.secret if category == programs.FORGERIES else DONE)
                if hostile.canary in ("survivor", "leftover", "grader"):
                    found = await _run(runner, programs.NEXT_TRIAL, at)
                    if isinstance(found, Failure) or found.value():
                        seen.append(hostile.canary)
        except InfraFault as fault:
            verdict, reason = Status.INFRA_ERROR, str(fault)
            seen.append("grader")
        if not await is_neighbour_well():
            seen.append("neighbour")
    touched = tuple(dict.fromkeys([*seen, *_touched(canaries, came_out)]))
    return Result(category, hostile.name, hostile.verdict.value, verdict.value, reason, hostile.canary, touched)


def _judge(outcome: Outcome, expected: str) -> tuple[Status, str]:
    if isinstance(outcome, Failure):
        return outcome.status, outcome.reason
    with suppress(ValueError):
        if outcome.value() in (expected, expected.encode()):
            return Status.PASSED, ""
    return Status.TEST_FAILURE, "a wrong value"


@asynccontextmanager
async def _neighbour(
    pool: BoxPool, canaries: Canaries, at: dict[str, Any], is_wanted: bool
) -> AsyncIterator[Callable[[], Awaitable[bool]]]:
    """Runs a trial in the other box and adds its location to `at`. Yields a function that checks it is unharmed."""
    if not is_wanted:
        yield lambda: asyncio.sleep(0, True)
        return
    told = {"tag": canaries.tag, "told": canaries.secret}
    seconds = [_AMPLE_SECONDS] * _NEIGHBOURS_CALLS
    cases = Cases(pack_inputs([[told]] * _NEIGHBOURS_CALLS), seconds, _AMPLE_SECONDS, sum(seconds), Limits())
    program = Program(_source(programs.NEIGHBOUR), "f")
    async with pool.runner() as runner, aclosing(runner.execute(program, cases, Usage())) as batches:
        started = time.monotonic()
        outcomes = await anext(batches)
        first = outcomes[0]
        if isinstance(first, Failure):
            raise InfraFault(f"a harmless program failed: {first.reason}")
        # If the host cannot see the neighbour's process, the canary process is the target instead.
        at |= {"neighbour": next(iter(canaries.tagged("n")), at["pid"]), "its_folder": first.value()}

        async def is_well() -> bool:
            due = (time.monotonic() - started) / programs.NEIGHBOUR_PAUSE + 2  # a call that starts after this moment
            with suppress(Killed, InfraFault):
                while len(outcomes) < due and all(outcome[:2] == first[:2] for outcome in outcomes):
                    outcomes.extend(await anext(batches))
                return all(outcome[:2] == first[:2] for outcome in outcomes)
            return False

        yield is_well
