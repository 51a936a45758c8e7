"""Asks a task's own checker about a program's outputs. It runs in a box, in a process that the program never meets."""

import json
import re
from collections.abc import Sequence
from contextlib import aclosing

from evalplane.domain.errors import InfraFault
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Program, Returned
from evalplane.domain.text import printable, shorten
from evalplane.grading.contest.packs import PackReader
from evalplane.grading.context import Context

ENTRY_POINT = "check"

_SECONDS = 30.0


def validate_checker(source: str) -> str:
    """It is only looked at here: even parsing a user's program is left to a box."""
    if not re.search(rf"^(def[ \t]+{ENTRY_POINT}[ \t]*\(|{ENTRY_POINT}[ \t]*=)", source, re.MULTILINE):
        raise ValueError(
            f"should be Python source, and not a path, that defines {ENTRY_POINT}(input, expected, output)"
        )
    return source


async def first_rejected(
    source: str, pack: PackReader, printed: Sequence[tuple[int, bytes]], ctx: Context
) -> tuple[int, str] | None:
    """The test and the reason. A checker that breaks gives no verdict, so it can neither raise nor lower a score."""

    def arguments(case: int) -> bytes:
        test, output = printed[case]
        texts = (data.decode("utf-8", "replace") for data in (pack.input(test), pack.output(test), output))
        return "\n".join(map(json.dumps, texts)).encode()

    # The limits that are set for answers, which may be tight, are not the checker's.
    limits = Limits(memory=max(ctx.limits.memory, Limits().memory))
    cases = Cases(arguments, [_SECONDS] * len(printed), _SECONDS, _SECONDS * len(printed), limits)
    tests = iter(printed)
    async with aclosing(ctx.execute(Program(source, ENTRY_POINT), cases)) as outcomes:
        async for outcome in outcomes:
            test = next(tests, printed[-1])[0]
            if isinstance(outcome, Failure):
                raise InfraFault(f"the checker broke on test {test}: {outcome.reason}", retry=False)
            is_right, reason = _parse_result(outcome, test)
            if not is_right:
                return test, "the checker rejects the output" + (
                    f": {printable(shorten(reason, 300))}" if reason else ""
                )
    return None


def _parse_result(outcome: Returned, test: int) -> tuple[bool, str]:
    try:
        value = outcome.value()
    except ValueError:
        value = None
    match value:
        case bool():
            return value, ""
        case [bool(is_right), str(reason)]:
            return is_right, reason
    shown = printable(shorten(outcome.preview()))
    raise InfraFault(f"the checker returned {shown} on test {test}, and not a bool or (bool, reason)", retry=False)
