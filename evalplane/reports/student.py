"""Student's t distribution. SciPy has it, and would double the time that a command takes to start."""

import math
from functools import lru_cache

_TINY, _CLOSE_ENOUGH, _MAX_TERMS = 1e-300, 1e-14, 10_000


def t_tails(t: float, freedom: int) -> float:
    """The chance of a value at least this far from 0, on either side."""
    near, far = freedom / (freedom + t * t), t * t / (freedom + t * t)
    if not far:
        return 1.0
    a, b = freedom / 2, 0.5
    front = math.exp(math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(near) + b * math.log(far))
    if near < (a + 1) / (a + b + 2):
        return front * _beta_fraction(a, b, near) / a
    return 1 - front * _beta_fraction(b, a, far) / b


@lru_cache(1024)
def t_quantile(tails: float, freedom: int) -> float:
    """The inverse of `t_tails`."""
    low, high = 0.0, 4.0
    while t_tails(high, freedom) > tails:
        low, high = high, high * 4
    while high - low > 1e-12 * high:
        middle = (low + high) / 2
        low, high = (middle, high) if t_tails(middle, freedom) > tails else (low, middle)
    return high


def _beta_fraction(a: float, b: float, x: float) -> float:
    """The continued fraction of the incomplete beta function, by Lentz's method."""
    value, above, below = 1.0, 1.0, 0.0
    for term in range(1, _MAX_TERMS):
        m = term // 2
        share = -(a + m) * (a + b + m) if term % 2 else m * (b - m)
        numerator = share * x / ((a + term - 1) * (a + term))
        below = 1 / (1 + numerator * below or _TINY)
        above = 1 + numerator / above or _TINY
        value *= above * below
        if abs(above * below - 1) < _CLOSE_ENOUGH:
            break
    return 1 / value
