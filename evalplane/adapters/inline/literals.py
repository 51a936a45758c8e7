"""Asserts that only compare calls on literals with literals, as most of MBPP's do, are function cases in disguise.

They need no process of their own, which would double a reward's cost, and their expected values stay outside the box.
"""

import ast
import builtins
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from evalplane.adapters.inline.steps import Step, parse
from evalplane.domain.programs import pack_inputs

# What the tests' own process would not look for in the program.
_NOT_THE_PROGRAMS = frozenset({*dir(builtins), *sys.stdlib_module_names, "np", "numpy", "pytest", "isclose"})


class Literals(NamedTuple):
    function: str
    inputs: bytes
    expected: list[Any]


def literals_of(steps: Sequence[Step], entry_point: str | None) -> Literals | None:
    """`steps` come without the one that looks up the entry point."""
    names, arguments, expected = set(), [], []
    try:
        for step in steps:
            match parse(step.code, "asserts").body:
                case [
                    ast.Assert(
                        ast.Compare(ast.Call(ast.Name(name), given, keywords=[]), [ast.Eq()], [wanted]), msg=None
                    )
                ]:
                    names.add(name)
                    arguments.append(list(map(ast.literal_eval, given)))
                    expected.append(ast.literal_eval(wanted))
                case _:
                    return None
        name = names.pop()
        is_the_programs = name == entry_point if entry_point else name not in _NOT_THE_PROGRAMS
        return Literals(name, pack_inputs(arguments), expected) if is_the_programs and not names else None
    except (ValueError, TypeError, RecursionError):
        return None
