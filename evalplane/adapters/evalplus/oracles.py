"""Decides whether a result is correct, with EvalPlus's float tolerance and special oracles."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from evalplane.grading import ResultView

FLOAT_ATOL = 1e-6
_RTOL = 1e-7


@dataclass(frozen=True)
class Oracle:
    view: ResultView = "value"
    accepts_anything: bool = False
    # Takes the result, the arguments and the task's atol, and says whether the result is an alternative right answer.
    also_accepts: Callable[[Any, Sequence[Any], float], bool] | None = None
    tolerant: bool = True

    def accepts_instead(self, result: Any, arguments: Sequence[Any], atol: float) -> bool:
        try:
            return bool(self.also_accepts and self.also_accepts(result, arguments, atol))
        except (TypeError, ValueError, ArithmeticError):
            return False


def _is_root(x: Any, arguments: Sequence[Any], atol: float) -> bool:
    (coefficients,) = arguments
    return bool(abs(sum(c * math.pow(x, power) for power, c in enumerate(coefficients))) <= atol)


def _is_pyramid_area_by_height(area: Any, arguments: Sequence[Any], atol: float) -> bool:
    edge, height = arguments
    slant = math.sqrt((edge / 2) ** 2 + height**2)
    return bool(abs(area - round(edge**2 + 2 * (edge * slant))) <= atol)


def _is_padded_digit_distance(distance: Any, arguments: Sequence[Any], _: float) -> bool:
    width = max(len(str(number)) for number in arguments)
    first, second = (map(int, str(number).zfill(width)) for number in arguments)
    return bool(distance == sum(abs(a - b) for a, b in zip(first, second, strict=True)))


_AS_SETS = (
    "similar_elements find_char_long common_in_nested_lists extract_singly larg_nnum intersection_array "
    "find_dissimilar Diff"
)

# Keyed by entry point, as in upstream.
HUMANEVAL_ORACLES = {"find_zero": Oracle(also_accepts=_is_root, tolerant=False)}
MBPP_ORACLES = {
    "are_equivalent": Oracle(accepts_anything=True),
    "sum_div": Oracle(also_accepts=lambda result, _arguments, _atol: bool(result == 0)),
    "surface_Area": Oracle(also_accepts=_is_pyramid_area_by_height),
    "digit_distance_nums": Oracle(also_accepts=_is_padded_digit_distance),
    **dict.fromkeys(_AS_SETS.split(), Oracle(view="set")),
    **dict.fromkeys(["check_str", "text_match_three", "text_starta_endb"], Oracle(view="presence")),
}


def is_floats(value: Any) -> bool:
    """Whether an expected value turns on the float tolerance, for its own test and the rest of the suite."""
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, float) for item in value)
    return isinstance(value, float)


def is_close(result: Any, expected: Any, atol: float) -> bool:
    """numpy's `allclose`, for values of one type and one shape."""
    if type(result) is not type(expected):
        return False
    left, right = [result], [expected]
    while right and all(isinstance(item, list | tuple) for item in (*left, *right)):
        if len({len(item) for item in (*left, *right)}) > 1:
            return False
        left = [item for items in left for item in items]
        right = [item for items in right for item in items]
    try:
        return all(_numbers_close(a, b, atol) for a, b in zip(left, right, strict=True))
    except OverflowError:
        return False


def _numbers_close(a: Any, b: Any, atol: float) -> bool:
    if not (isinstance(a, int | float | complex) and isinstance(b, int | float | complex)):
        return False
    return a == b or (math.isfinite(abs(b)) and abs(a - b) <= atol + _RTOL * abs(b))
