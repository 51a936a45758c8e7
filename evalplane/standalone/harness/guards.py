"""Guards tests that share the program's process.

The tests are compiled with checks around their comparisons, and with an observer that confirms that each test function
ran to its end. The functions that they assert with are watched for changes. A program that inspects its own process can
still get past all this.
"""

from __future__ import annotations

import ast
import builtins
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from . import probes
from .link import TESTS_MODULE

globals()["__builtins__"] = dict(vars(builtins))  # The program may replace the real ones.

_PROBES: dict[str, Callable[[Any], bool]] = {
    "equals": probes.equals_anything,
    "is in order with": probes.is_in_any_order,
    "is near": probes.is_near_anything,
    "contains": probes.contains_anything,
}
_OPERATORS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((ast.Eq, ast.NotEq), ("equals",)),
    **dict.fromkeys((ast.Lt, ast.LtE, ast.Gt, ast.GtE), ("equals", "is in order with")),
    **dict.fromkeys((ast.In, ast.NotIn), ("equals", "contains")),
}
_COMPARING_CALLS = (
    (re.compile(r"(?i)(assert\w*|is|all)(almost_?equals?|close)"), ("equals", "is near")),
    (re.compile(r"(?i)assert\w*equals?|array_equal|eq|assert_(called_\w*with|any_call)"), ("equals",)),
    (re.compile(r"assert(Less|Greater)(Equal)?"), ("is in order with",)),
    (re.compile(r"assert(Not)?In"), ("equals", "contains")),
)
_WATCHED_MODULES = (
    "builtins math cmath operator re unittest unittest.case unittest.mock unittest.result pytest _pytest.approx "
    "_pytest.outcomes _pytest.python_api _pytest.raises numpy numpy.testing pandas.testing"
)
# Programs replace these for their own input and output, and libraries for their imports.
_FREE_BUILTINS = ("input", "print", "open", "exit", "quit", "__import__")


class _Rewriter(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        claims = tuple(claim for op in node.ops for claim in _OPERATORS.get(type(op), ()))
        node.left = _checked(node.left, claims)
        node.comparators = [_checked(operand, claims) for operand in node.comparators]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.Sub):
            node.left, node.right = _checked(node.left, ("is near",)), _checked(node.right, ("is near",))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = _called_name(node)
        if isinstance(node.func, ast.Attribute) and len(node.args) == 1 and probes.EQUALITY_METHOD.fullmatch(name):
            return _guard_call("ask_equality", node.func.value, ast.Constant(name), *node.args, keywords=node.keywords)
        if name == "patch" and node.args:  # Tests that were written to follow the program in one file.
            for part in ast.walk(node.args[0]):
                if isinstance(part, ast.Name) and part.id == "__name__":
                    part.id = "__program_name__"
        claims = tuple(claim for pattern, claims in _COMPARING_CALLS if pattern.fullmatch(name) for claim in claims)
        node.args = [_checked(argument, claims) for argument in node.args]
        return node

    def visit_With(self, node: ast.With) -> ast.stmt:
        self.generic_visit(node)
        node.body = [_within("block", node.body)]
        return _within("manager", [node])

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.stmt:
        self.generic_visit(node)
        if node.name.startswith("test") or node.name == "runTest":
            node.body = [_within("test", node.body)]
        return node

    visit_AsyncFunctionDef = visit_FunctionDef


def _called_name(node: ast.Call) -> str:
    return getattr(node.func, "id", getattr(node.func, "attr", ""))


def _guard_call(method: str, *arguments: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.expr:
    guard = ast.Attribute(ast.Name("__guard__", ast.Load()), method, ast.Load())
    return ast.Call(guard, list(arguments), keywords or [])


def _checked(node: ast.expr, claims: tuple[str, ...]) -> ast.expr:
    is_approx = isinstance(node, ast.Call) and _called_name(node) == "approx"
    if not claims or is_approx or isinstance(node, (ast.Constant, ast.Starred)):
        return node
    return _guard_call("check", node, *map(ast.Constant, claims))


def _within(kind: str, body: list[ast.stmt]) -> ast.stmt:
    return ast.copy_location(ast.With([ast.withitem(_guard_call("observe", ast.Constant(kind)))], body), body[0])


class _ExitObserver:
    """A context manager that records how a test function, the body of a `with`, or a whole `with` ended."""

    def __init__(self, guard: Guard, kind: str) -> None:
        self._guard, self._kind = guard, kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        guard = self._guard
        if self._kind == "test":
            guard.finished_tests += error is None
        elif self._kind == "block":
            guard.failed_assert = error if kind is AssertionError and not guard.expects_failures else None
        else:
            swallowed, guard.failed_assert = guard.failed_assert, None
            if swallowed and not error:
                raise swallowed


class Guard:
    """The checks that rewritten tests call. It is created before the program loads."""

    def __init__(self) -> None:
        self.finished_tests = 0
        self.failed_assert: BaseException | None = None
        self.expects_failures = self._uses_any = False
        self._patched_by_tests = set(_FREE_BUILTINS)
        own = (__name__, probes.__name__, f"{__package__}.suite", f"{__package__}.frameworks")
        self._modules = {name: sys.modules[name] for name in (*_WATCHED_MODULES.split(), *own) if name in sys.modules}
        self._frameworks = [part for module in self._modules.values() for part in _snapshots(module)]
        self._tests: list[_Snapshot] = []

    def rewrite(self, source: str) -> ast.Module:
        tree = ast.parse(source)
        self._uses_any |= bool(re.search(r"\bANY\b", source))
        # A `with` of the tests' own may then swallow a failed assert.
        self.expects_failures |= bool(re.search(r"(?i)subtest|(raises\w*|suppress)\([^:]*Exception|AssertionE", source))
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                self._patched_by_tests.add(node.attr)
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                self._patched_by_tests.add(node.id)
            elif isinstance(node, ast.Call) and _called_name(node) in ("patch", "object", "setattr"):
                texts = [str(given.value) for given in node.args if isinstance(given, ast.Constant)]
                self._patched_by_tests.update(text.rpartition(".")[2] for text in texts)
        _Rewriter().visit(tree)
        return ast.fix_missing_locations(tree)

    def watch(self, tests: types.ModuleType, test: str) -> None:
        """Takes a snapshot of the tests' functions and classes, except those that this test defines."""
        self._tests = list(_snapshots(tests))
        self._tests[0].forget(re.findall(r"\b(?:def|class|import|as) (\w+)", test))

    def watch_class(self, case: type) -> None:
        self._tests = [_Snapshot(case)]

    def find_tampering(self) -> str:
        """Returns the name of a watched object that has changed, or ""."""
        for name, module in self._modules.items():
            if sys.modules.get(name) is not module:
                return name
        for snapshot in (*self._frameworks, *self._tests):
            for name in snapshot.changes():
                if name not in self._patched_by_tests:
                    return f"{snapshot.owner}.{name}"
        return ""

    def observe(self, kind: str) -> _ExitObserver:
        return _ExitObserver(self, kind)

    def check(self, value: Any, *claims: str) -> Any:
        for part in probes.objects_in(value):
            kind = type(part)
            if self._is_the_tests_own(kind) or (self._uses_any and kind.__name__ == "_ANY"):
                continue
            for claim in claims:
                if _PROBES[claim](part):
                    raise AssertionError(f"an instance of {kind.__name__} claims that it {claim} anything")
        return value

    def ask_equality(self, target: Any, name: str, expected: Any, /, *others: Any, **keywords: Any) -> Any:
        method, kind = getattr(target, name), type(target)
        if not (kind is types.ModuleType or probes.is_library_class(kind) or self._is_the_tests_own(kind)):
            if probes.is_library_class(type(expected)) and name != "__eq__" and hasattr(expected, name):
                return getattr(expected, name)(target, *others, **keywords)
            if probes.accepts_anything(lambda decoy: method(decoy, *others, **keywords), expected):
                raise AssertionError(f"{kind.__name__}.{name} accepts anything")
        return method(expected, *others, **keywords)

    def _is_the_tests_own(self, kind: type) -> bool:
        return vars(sys.modules[TESTS_MODULE]).get(kind.__name__) is kind and kind.__module__ == TESTS_MODULE


class _Snapshot:
    """A record of the functions and classes of one module or class."""

    def __init__(self, owner: Any) -> None:
        self.owner, self._names = owner.__name__, vars(owner)
        self._is_class = isinstance(owner, type)
        self._known = {name: value for name, value in self._names.items() if callable(value) or self._is_class}
        self._code = {name: value.__code__ for name, value in self._known.items() if type(value) is types.FunctionType}

    def forget(self, names: list[str]) -> None:
        for name in names:
            self._known.pop(name, None)
            self._code.pop(name, None)

    def changes(self) -> Iterator[str]:
        names, known = self._names, self._known
        if not all(map(operator.is_, map(names.get, known), known.values())):
            yield from (name for name, value in known.items() if names.get(name) is not value and callable(value))
        yield from (name for name, code in self._code.items() if known[name].__code__ is not code)
        if self._is_class and len(names) != len(known):
            yield from (name for name in names.keys() - known.keys() if callable(names[name]))


def _snapshots(module: types.ModuleType) -> Iterator[_Snapshot]:
    yield _Snapshot(module)
    for name, value in list(vars(module).items()):
        if isinstance(value, type) and value.__module__ == module.__name__ not in ("builtins", "numpy"):
            is_test_class = name.startswith("Test") or hasattr(value, "assertEqual")
            if module.__name__ != TESTS_MODULE or is_test_class:
                yield _Snapshot(value)
