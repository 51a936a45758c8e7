"""What LiveCodeBench's leaderboard gives every program."""

from evalplane.grading.contest.grader import Rules

# The order matters: `pow` ends up as the builtin, and `bisect`, `copy` and `datetime` as modules.
_MODULES = (
    "string re datetime collections heapq bisect copy math random statistics itertools functools operator io sys json"
)
_PREAMBLE = [
    *(f"from {name} import *" for name in (*_MODULES.split(), "builtins", "typing")),
    f"import {_MODULES.replace(' ', ', ')}",
    "sys.setrecursionlimit(50_000)",
    "if hasattr(sys, 'set_int_max_str_digits'): sys.set_int_max_str_digits(50_000)",
]
LIVECODEBENCH_RULES = Rules("\n".join(_PREAMBLE), may_exit_with_any_code=True)
