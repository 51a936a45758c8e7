"""Expected values and time limits, from running a task's reference solution in a box."""

import struct
import zlib
from collections.abc import Mapping
from contextlib import aclosing

from evalplane.grading import Cases, Context, Failure, InfraFault, Limits, Program, Returned, returned_from_tuple

# Part of the cache key of reference results. Change it with their layout, so that old results are not misread.
RESULTS_KEY = "reference/1"

_RECORD = struct.Struct("<BIf")
_SECONDS_PER_CALL, _SECONDS_PER_SUITE = 120.0, 1200.0


async def run_reference(
    ctx: Context, program: Program, inputs: bytes, count: int, fetch: Mapping[int, int]
) -> list[Returned]:
    """Runs the reference with its own generous limits, so that a run's tight limits for candidates cannot break it."""
    limits = Limits(memory=max(ctx.limits.memory, Limits().memory))
    cases = Cases(inputs, [_SECONDS_PER_CALL] * count, _SECONDS_PER_CALL, _SECONDS_PER_SUITE, limits, fetch=fetch)
    results: list[Returned] = []
    async with aclosing(ctx.execute(program, cases)) as outcomes:
        async for outcome in outcomes:
            if isinstance(outcome, Failure):
                raise _broken(outcome.case, outcome.reason)
            if outcome.is_opaque:
                raise _broken(len(results), f"it returns {outcome.preview()}, which is not plain data")
            results.append(outcome)
    return results


def _broken(case: int | None, cause: str) -> InfraFault:
    where = "" if case is None else f" on input {case}"
    return InfraFault(f"the task's reference solution fails{where}: {cause}", retry=False)


def pack_results(results: list[Returned]) -> bytes:
    return zlib.compress(b"".join(_RECORD.pack(kind, len(data), seconds) + data for kind, data, seconds in results), 1)


def unpack_results(packed: bytes) -> list[Returned]:
    data = zlib.decompress(packed)
    results, at, end, head, unpack = [], 0, len(data), _RECORD.size, _RECORD.unpack_from
    while at < end:
        kind, length, seconds = unpack(data, at)
        at += head + length
        results.append(returned_from_tuple((kind, data[at - length : at], seconds)))
    return results


_START_UP_SECONDS = 2.0

# Approximate run times of the slowest references. These tasks are queued first until the store has timed them.
LIKELY_SECONDS = {
    **{f"HumanEval/{task}": seconds for task, seconds in {139: 6, 15: 6, 130: 4, 59: 3, 94: 2, 36: 2, 83: 2}.items()},
    **{f"Mbpp/{task}": seconds for task, seconds in {599: 39, 255: 23, 271: 12, 392: 9, 603: 5}.items()},
    **{f"Mbpp/{task}": 4 for task in (300, 592, 389, 84, 583)},
}


def suite_seconds(expected: list[Returned], limits: Limits, slowdown: float = 1.0) -> float:
    return min(limits.suite_time, sum(_test_seconds(expected, limits, slowdown))) + _START_UP_SECONDS


def timed_cases(
    inputs: bytes, expected: list[Returned], load_seconds: float, limits: Limits, slowdown: float = 1.0
) -> Cases:
    digest_seconds = {case: 1 + 4 * output.digest_seconds for case, output in enumerate(expected) if output.is_digest}
    seconds, total = _test_seconds(expected, limits, slowdown), suite_seconds(expected, limits, slowdown)
    return Cases(inputs, seconds, load_seconds, total, limits, digest_seconds)


def _test_seconds(expected: list[Returned], limits: Limits, slowdown: float) -> list[float]:
    floor, factor = limits.time, limits.time_factor * slowdown
    return [scaled if (scaled := factor * output.seconds) > floor else floor for output in expected]
