"""EvalPlus's time limits, from the times that the reference took."""

from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Returned

_START_UP_SECONDS = 2.0

# Roughly what the releases' slowest references take. A store that has not yet timed them starts with these tasks.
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
