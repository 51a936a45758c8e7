"""Converts asserts of the form `f(literals) == literal` to function cases.

This covers most of MBPP's asserts, and many in `check(candidate)` or in pytest functions. They then need no second
process, which would double a reward's cost, and their expected values stay outside the box.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from evalplane.domain.programs import pack_inputs
from evalplane.domain.text import printable
from evalplane.grading.asserts.steps import Step, parse


class Call(NamedTuple):
    test: int
    expected: Any
    reason: str  # if it returns something else


class Literals(NamedTuple):
    function: str
    inputs: bytes
    calls: list[Call]


def find_literals(steps: Sequence[Step], entry_point: str | None) -> Literals | None:
    names, arguments, calls = {entry_point} if entry_point else set(), [], []
    defined: dict[str, ast.FunctionDef] = {}
    try:
        for test, (body, aliases) in enumerate(_tests(steps, defined, names)):
            for node in body:
                match node:
                    case ast.Expr(ast.Constant()) | ast.Assert(ast.Constant(True)):
                        pass
                    case ast.Assert(ast.Compare(ast.Call(ast.Name(name), given, []), [ast.Eq()], [wanted]), message):
                        names.add(aliases.get(name, name))
                        arguments.append(list(map(ast.literal_eval, given)))
                        text = printable(str(ast.literal_eval(message))[:400]) if message else ""
                        calls.append(Call(test, ast.literal_eval(wanted), f"AssertionError{text and ': '}{text}"))
                    case _:
                        return None
        is_one_function = calls and len(names) == 1 and names.isdisjoint(defined)
        return Literals(names.pop(), pack_inputs(arguments), calls) if is_one_function else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def _tests(
    steps: Sequence[Step], defined: dict[str, ast.FunctionDef], imported: set[str]
) -> Iterator[tuple[list[ast.stmt], dict[str, str]]]:
    """Yields each test's statements, and what its parameter refers to. Raises ValueError for any other set-up."""
    for step in steps:
        body = parse(step.code, "asserts").body
        match body:
            case [ast.Expr(ast.Call(ast.Name("__run_test__"), [ast.Constant(""), ast.Constant(str(name))]))]:
                yield _called(defined[name])
            case [ast.Expr(ast.Call(ast.Name(name), [ast.Name(it) | ast.Attribute(ast.Name("__solution__"), it)], []))]:
                yield _called(defined[name], it)
            case _ if step.name:
                yield body, {}
            case [ast.FunctionDef(name, decorator_list=[], returns=None) as function] if _is_plain(function.args):
                defined[name] = function
            case [ast.ImportFrom("solution", [ast.alias(name, None)], 0)]:
                imported |= {name} - {"*"}
            case [ast.Import([ast.alias("pytest", None)])]:
                pass
            case [ast.Assign([ast.Name("METADATA")], value)]:  # HumanEval's
                ast.literal_eval(value)
            case _:
                raise ValueError


def _is_plain(parameters: ast.arguments) -> bool:
    """Whether the parameters are plain names, without defaults, annotations or stars."""
    return set(ast.walk(parameters)) == {parameters, *parameters.args}


def _called(function: ast.FunctionDef, *given: str) -> tuple[list[ast.stmt], dict[str, str]]:
    return function.body, dict(zip((parameter.arg for parameter in function.args.args), given, strict=True))
