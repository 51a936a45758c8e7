"""Counts the tests that a program passes, for a reward that is a fraction."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress

from evalplane.domain.failures import Status
from evalplane.domain.programs import Failure
from evalplane.domain.rewards import CountingTimedOut
from evalplane.domain.trials import SuiteResult

# Otherwise an endless loop would cost the time limit once for each test.
MAX_TIMEOUTS = 3

# Runs the tests from a given index, and yields whether each passed. It may stop early, and always stops at a Failure.
Marking = Callable[[int], AsyncGenerator[bool | Failure, None]]


async def count_passed(result: SuiteResult, total: int, marks: Marking, skipped: int = 0) -> int:
    """Counts passes, continuing after `result`'s first failure. `skipped` tests passed before that suite began."""
    if result.status is Status.PASSED:
        return total
    if result.failed_test is None:  # The program did not load, or broke a limit of the whole suite.
        return 0
    passed = skipped + result.failed_test
    test, timeouts = passed + 1, int(result.status is Status.TIMEOUT)
    with suppress(CountingTimedOut):
        while test < total and timeouts < MAX_TIMEOUTS:
            async with aclosing(marks(test)) as stream:
                async for mark in stream:
                    test += 1
                    if isinstance(mark, Failure):
                        if mark.case is None:
                            return passed
                        timeouts += mark.status is Status.TIMEOUT
                        break
                    passed += mark
    return passed
