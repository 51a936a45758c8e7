"""Expected values and their times, from running a task's reference solution in a box."""

import struct
import zlib
from collections.abc import Mapping
from contextlib import aclosing

from evalplane.domain.errors import InfraFault
from evalplane.domain.interface import Context
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Program, Returned, make_returned

# Part of the key under which results are shared, so that another layout is never misread.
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
        results.append(make_returned((kind, data[at - length : at], seconds)))
    return results
