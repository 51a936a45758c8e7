"""Splits tests that are code into single tests and their set-up statements, without running anything."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from evalplane.domain.base import with_long_integers
from evalplane.domain.errors import BadInput
from evalplane.domain.rewards import MAX_TESTS, Tests
from evalplane.domain.text import BOM

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
FUTURE_IMPORT = re.compile(r"(?m)^from __future__ import [\w, ]+")

_MAX_CHARACTERS = 2 << 20
_RUNNERS = re.compile(r"\b(unittest\.main|pytest\.main|TextTestRunner)\b")


class Step(NamedTuple):
    code: str
    name: str = ""  # shown for a test, and empty for a set-up step
    case: str = ""  # the test function or `Class.method` that a framework runs


class _Statement(NamedTuple):
    node: ast.stmt
    code: str
    is_in_main_guard: bool = False


def split_tests(tests: Tests) -> list[Step]:
    """Splits `asserts` into steps. In a string, each statement that checks something is a test. In a list, each item is
    a test."""
    assert tests.asserts
    is_module = isinstance(tests.asserts, str)
    sources = [tests.asserts] if isinstance(tests.asserts, str) else tests.asserts
    if sum(map(len, sources)) > _MAX_CHARACTERS or len(sources) > MAX_TESTS:
        raise BadInput(f"asserts may have {_MAX_CHARACTERS:,} characters in all, in {MAX_TESTS:,} items")
    setup_source = tests.setup.removeprefix(BOM)
    setup = parse(setup_source, "setup").body
    helpers, classes = _functions(setup), {node.name: node for node in setup if isinstance(node, ast.ClassDef)}
    steps, has_cases = [Step(setup_source)] if setup_source else [], False
    for index, given in enumerate(sources):
        where = "asserts" if is_module else f"asserts.{index}"
        source = given.removeprefix(BOM)
        body = parse(source, where).body
        helpers |= _functions(body)
        uncalled = list(_uncalled_tests(body, classes, tests.entry_point, where))
        has_cases = has_cases or bool(uncalled)
        own = helpers - {tests.entry_point}
        if uncalled or is_module or any(map(_is_main_guard, body)) or (has_cases and _RUNNERS.search(source)):
            statements = list(_statements(source, body))
            if has_cases:
                statements = _without_runners(statements, uncalled, own)
            steps += [Step(code, code if _checks(node, own) else "") for node, code, _ in statements] + uncalled
        else:
            steps.append(Step(source, source if any(_checks(node, helpers) for node in body) else ""))
    while steps and not steps[-1].name:
        steps.pop()
    if not steps:
        raise BadInput("the asserts check nothing, and a task needs at least one test")
    return steps


def with_futures(steps: Iterable[Step]) -> Iterator[Step]:
    """Prepends `from __future__` imports to each later step, since steps are compiled separately."""
    future = ""
    for step in steps:
        if FUTURE_IMPORT.fullmatch(step.code):
            future += step.code + "\n"
        else:
            yield step._replace(code=future + step.code)


def parse(source: str, where: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return with_long_integers(ast.parse, source)
    except SyntaxError as error:
        raise BadInput(f"{where}, line {error.lineno or 1}: {error.msg}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise BadInput(f"{where} is not Python: {error or 'it is nested too deeply'}") from None


def called_name(node: ast.Call) -> str:
    return getattr(node.func, "id", getattr(node.func, "attr", ""))


def is_test_case(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> bool:
    """Whether the class derives from unittest's TestCase, directly or through the tests' own `classes`."""
    return any(
        name.endswith("TestCase") for ancestor in _with_ancestors(node, classes) for name in _base_names(ancestor)
    )


def _uncalled_tests(
    body: list[ast.stmt], classes: dict[str, ast.ClassDef], entry_point: str | None, where: str
) -> Iterator[Step]:
    """What a framework would call: pytest's functions, unittest's methods and HumanEval's `check`."""
    definitions = {node.name: node for node in body if isinstance(node, (*FUNCTIONS, ast.ClassDef))}
    if not definitions:
        return
    classes |= {name: node for name, node in definitions.items() if isinstance(node, ast.ClassDef)}
    used, called = set(), set()
    for part in (part for node in body if not _is_main_guard(node) for part in ast.walk(node)):
        if isinstance(part, ast.Name):
            used.add(part.id)
        elif isinstance(part, ast.Call) and isinstance(part.func, ast.Name):
            called.add(part.func.id)
    for name, node in definitions.items():
        if isinstance(node, ast.ClassDef):
            for method in _test_methods(node, classes):
                yield Step(f"__run_test__({name!r}, {method!r})", f"{name}.{method}", f"{name}.{method}")
        elif name.startswith("test") and name != entry_point and not _is_fixture(node):
            if name not in (used if node.args.args else called):
                yield Step(f"__run_test__('', {name!r})", name, name)
        elif name == "check" and name not in used and len(node.args.args) <= 1:
            if node.args.args and not entry_point:
                if any(_is_main_guard(guard) and _calls(guard, {name}) for guard in body):
                    continue
                raise BadInput(f"{where} defines check(candidate) and does not call it, so it needs an entry_point")
            call = f"check({entry_point})" if node.args.args else "check()"
            yield Step(f"check(__solution__.{entry_point})" if node.args.args else call, call)


def _test_methods(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> list[str]:
    members = [member for ancestor in _with_ancestors(node, classes) for member in ancestor.body]
    methods = {member.name: member for member in members if isinstance(member, FUNCTIONS)}
    names = [name for name, method in methods.items() if name.startswith("test") and not _is_fixture(method)]
    if is_test_case(node, classes):
        return sorted(names) or [name for name in methods if name == "runTest"]
    # As in pytest, a class is not collected if it sets `__test__ = False` or its name does not start with Test.
    is_hidden = any(_is_test_switch(member) for member in node.body)
    return names if node.name.startswith("Test") and "__init__" not in methods and not is_hidden else []


def _is_test_switch(node: ast.stmt) -> bool:
    match node:
        case ast.Assign([ast.Name("__test__")], ast.Constant(False)):
            return True
    return False


def _with_ancestors(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> list[ast.ClassDef]:
    """The class and those of its ancestors that are in `classes`, ancestors first."""
    found = [node]
    for ancestor in found:
        found += [classes[name] for name in _base_names(ancestor) if name in classes and classes[name] not in found]
    return found[::-1]


def _base_names(node: ast.ClassDef) -> list[str]:
    return [getattr(base, "id", getattr(base, "attr", "")) for base in node.bases]


def _is_fixture(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    parts = (decorator.func if isinstance(decorator, ast.Call) else decorator for decorator in node.decorator_list)
    return any(getattr(part, "id", getattr(part, "attr", "")) == "fixture" for part in parts)


def _is_main_guard(node: ast.stmt) -> bool:
    left = node.test.left if isinstance(node, ast.If) and isinstance(node.test, ast.Compare) else None
    return isinstance(left, ast.Name) and left.id == "__name__"


def _functions(body: list[ast.stmt]) -> set[str]:
    return {node.name for node in body if isinstance(node, FUNCTIONS)}


def _calls(node: ast.AST, names: set[str]) -> bool:
    return any(isinstance(part, ast.Call) and called_name(part) in names for part in ast.walk(node))


def _statements(source: str, body: list[ast.stmt]) -> Iterator[_Statement]:
    lines = [line.encode("utf-8", "surrogatepass") for line in re.split(r"\r\n|\r|\n", source)]
    for node in body:
        if isinstance(node, ast.If) and _is_main_guard(node):
            yield from (_Statement(inner, with_long_integers(ast.unparse, inner), True) for inner in node.body)
            continue
        first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))])
        text = lines[first - 1 : node.end_lineno]
        text[-1] = text[-1][: node.end_col_offset]
        text[0] = text[0][node.col_offset :]
        yield _Statement(node, b"\n".join(text).decode("utf-8", "surrogatepass"))


def _without_runners(statements: list[_Statement], uncalled: list[Step], own: set[str]) -> list[_Statement]:
    """Drops `unittest.main()` and similar calls, and whatever uses their result, since each test is run separately."""
    tests = {step.name.partition("(")[0].rpartition(".")[2] for step in uncalled}
    kept: list[_Statement] = []
    dropped: set[str] = set()
    for statement in statements:
        node, code, is_in_main_guard = statement
        if isinstance(node, ast.ImportFrom) and node.module in ("unittest", "pytest"):
            dropped |= {alias.asname or alias.name for alias in node.names if alias.name == "main"}
        elif isinstance(node, ast.Import):
            aliases = (alias.asname for alias in node.names if alias.name in ("unittest", "pytest"))
            dropped |= {f"{alias}.main" for alias in aliases if alias}
        elif isinstance(node, FUNCTIONS):
            dropped |= {node.name} if _RUNNERS.search(code) else set()
        elif not isinstance(node, ast.ClassDef):
            is_runner = _RUNNERS.search(code) or (is_in_main_guard and _calls(node, tests))
            if is_runner or _uses(node, dropped):
                stored = (part for part in ast.walk(node) if isinstance(part, ast.Name))
                dropped |= {part.id for part in stored if isinstance(part.ctx, ast.Store)}
                continue
        kept.append(statement)
    if any(statement.is_in_main_guard and _checks(statement.node, own) for statement in kept):
        return kept
    return [statement for statement in kept if not statement.is_in_main_guard]


def _uses(node: ast.AST, names: set[str]) -> bool:
    return bool(names) and any(
        (isinstance(part, ast.Name) and part.id in names)
        or (isinstance(part, ast.Attribute) and f"{getattr(part.value, 'id', '')}.{part.attr}" in names)
        for part in ast.walk(node)
    )


def _checks(node: ast.stmt, own: set[str]) -> bool:
    """Whether the statement is a test: it asserts, raises, or exits on a condition. So is a call, with its result
    unused, to one of the tests' own functions or to one named like `assert*` or `check*`."""
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return False
    for part in ast.walk(node):
        if isinstance(part, ast.Assert | ast.Raise):
            return True
        call = part.value if isinstance(part, ast.Expr) else getattr(part, "context_expr", None)
        if isinstance(call, ast.Call):
            name = called_name(call)
            is_exit = name == "exit" and part is not node and any(getattr(code, "value", 1) for code in call.args)
            if is_exit or name in own or name == "fail" or name.startswith(("assert", "raises", "warns", "check")):
                return True
    return False
