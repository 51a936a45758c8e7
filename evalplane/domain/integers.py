"""Reads and writes integers that are longer than the 4,300 digits at which Python stops."""

import sys
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The conversion takes quadratic time: about a quarter of a second at this length.
MAX_DIGITS = 200_000

_lock = threading.RLock()


def with_long_integers(convert: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """The limit is the whole process's, which may be a user's. So it is raised only for a call that it has refused."""
    try:
        return convert(*args, **kwargs)
    except (ValueError, SyntaxError) as error:
        if "integer string conversion" not in str(error):
            raise
    with _lock:
        before = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(MAX_DIGITS)
        try:
            return convert(*args, **kwargs)
        finally:
            sys.set_int_max_str_digits(before)
