"""What the leaderboard gives every program, and the tasks that upstream knows to be flawed."""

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
RULES = Rules("\n".join(_PREAMBLE), may_exit_with_any_code=True)

# By kind: what is wrong, and the tasks. LeetCode's are listed by title.
ERRATA = {
    "errata_several_answers": (
        "on upstream's errata list, as several answers are right and one is accepted",
        (
            *("abc311_c", "abc326_d", "abc327_b", "abc333_e", "abc343_a", "abc343_e", "abc362_c", "arc185_c"),
            *("find-words-containing-character", "find-the-peaks", "generate-binary-strings-without-adjacent-zeros"),
        ),
    ),
    "errata_interactive": (
        "on upstream's errata list, as interactive and so not solvable here",
        ("abc337_e", "abc355_e"),
    ),
    "errata_faulty_tests": (
        "on upstream's errata list, for a faulty test",
        ("abc350_c", "arc189_a", "apply-operations-to-make-string-empty", "most-frequent-ids"),
    ),
}
