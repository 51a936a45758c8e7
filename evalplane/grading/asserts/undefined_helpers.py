"""Finds checking helpers that the tests call but never define, when the task does not name its entry point.

In `f(g(1))`, both functions may well belong to the program. But in `assert is_ok(add(1, 2))`, with no other use of
`is_ok`, a program could pass by defining it to return True. Such a helper is called a judge here.
"""

import ast
from collections.abc import Iterator

from evalplane.grading.asserts.steps import called_name


def find_judges(nodes: list[ast.AST], unknown: set[str]) -> set[str]:
    """The undefined functions that check another's result, and would pass every test by returning a constant."""
    if len(unknown) < 2:
        return set()
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") in unknown]
    functions = {name for name in map(called_name, calls) if not name[0].isupper()}
    wanted = {call: outcome for node in nodes for call, outcome in _wanted_outcomes(node)}
    judges = set()
    for name in functions:
        own = [call for call in calls if called_name(call) == name]
        if {wanted.get(call) for call in own} in ({True}, {False}):
            results = _with_variables((functions - {name}) | {"candidate"}, nodes)
            if any(_mentions(call, results) for call in own):
                judges.add(name)
    return judges


def _wanted_outcomes(node: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """The expressions that this test takes as its verdict, each with the truth value that passes."""
    match node:
        case ast.Assert(test) | ast.Call(ast.Attribute(_, "assertTrue"), [test, *_]):
            yield from _conditions(test, wanted=True)
        case ast.Call(ast.Attribute(_, "assertFalse"), [test, *_]):
            yield from _conditions(test, wanted=False)
        case ast.Call(ast.Attribute(_, "assertEqual"), [left, right, *_]):
            yield from _conditions(ast.Compare(left, [ast.Eq()], [right]), wanted=True)
        case ast.Expr(ast.Call(ast.Name(name)) as call) if name.startswith(("assert", "check")):
            yield call, True


def _conditions(test: ast.expr, *, wanted: bool) -> Iterator[tuple[ast.expr, bool]]:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            yield from _conditions(operand, wanted=not wanted)
        case ast.BoolOp(_, operands):
            for operand in operands:
                yield from _conditions(operand, wanted=wanted)
        case ast.Compare(left, [ast.Eq() | ast.Is()], [ast.Constant(bool(value))]):
            yield from _conditions(left, wanted=wanted == value)
        case ast.Compare(ast.Call() as left, [ast.Eq()], [ast.Call() as right]):
            if wanted and called_name(left) == called_name(right):  # As in `normalize(f(x)) == normalize(y)`.
                yield from ((left, True), (right, True))
        case _:
            yield test, wanted


def _with_variables(functions: set[str], nodes: list[ast.AST]) -> set[str]:
    """These functions, and the variables that hold their results."""
    names = set(functions)
    for node in sorted((node for node in nodes if isinstance(node, ast.Assign)), key=lambda node: node.lineno):
        if _mentions(node.value, names):
            names.update(part.id for target in node.targets for part in ast.walk(target) if isinstance(part, ast.Name))
    return names


def _mentions(node: ast.AST, names: set[str]) -> bool:
    return any(isinstance(part, ast.Name) and part.id in names for part in ast.walk(node))
