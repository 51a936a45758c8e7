"""Runs a program and a unittest class as one module, for tests that were written to follow the program in its file.

As in `shared_process`, the module lives in a child of the job's process, and a test counts only once the child has
answered with that test's token.
"""

from __future__ import annotations

import ast
import builtins
import os
import signal
import sys
import types
import unittest
import unittest.mock  # The guard watches only modules that are loaded.
from collections.abc import Callable
from typing import Any

from ..runner import job
from .asserts import _SharedSession
from .frameworks import TESTS_FILE, UnittestRunner
from .guards import Guard
from .link import TESTS_MODULE, Link
from .shared_process import _LoadReporter
from .suite import PASSED, STATUSES, StepResult

_MODULE = "solution"


class _RealBuiltins(ast.NodeTransformer):
    """Makes the tests use the real `len` or `isinstance`, where the program has defined one of its own."""

    def __init__(self, names: set[str]) -> None:
        self._names = names

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._names:
            return node
        return ast.copy_location(ast.Attribute(ast.Name("__real_builtins__", ast.Load()), node.id, ast.Load()), node)


def _names_bound_in(tree: ast.AST) -> set[str]:
    nodes = [node for node in ast.walk(tree) if not isinstance(getattr(node, "ctx", None), ast.Load)]
    return {str(getattr(node, field, "")) for node in nodes for field in ("id", "arg", "name", "asname")}


class _Module:
    """The program and its tests, in the child."""

    def __init__(self, source: str, preamble: str, tests: str, case: str) -> None:
        self._source, self._preamble, self._tests, self._case = source, preamble, tests, case
        self._module, self._guard = types.ModuleType(_MODULE), Guard()
        self._runner = UnittestRunner(may_skip=lambda _: True)  # The worker knows which tests may be skipped.
        self._waiting: list[str] = []

    def serve(self, link: Link) -> None:
        pid, get_pid = os.getpid(), os.getpid
        action: Callable[[list[str]], StepResult] = self._load
        while True:
            token, names = link.receive()
            try:
                result = action(names)
            except BaseException as error:
                kind, reason = job.explain(error)
                result = StepResult(STATUSES.get(kind, "test_failure"), reason[:500])
            if get_pid() != pid:  # A process that the program forked has returned into this loop.
                return
            changed = self._guard.find_tampering()
            if changed:
                result = StepResult("policy_violation", f"changed {changed}, which the tests rely on", is_last=True)
            link.send(token, *result)
            action = self._run

    def _load(self, _: list[str]) -> StepResult:
        reporter: Any = _LoadReporter()
        tree, names = self._guard.rewrite(self._tests), vars(self._module)
        sys.modules[TESTS_MODULE] = types.ModuleType(TESTS_MODULE)  # The guard trusts the classes that it finds there.
        os.mkdir("work")  # Tests list and remove their working folder, so it is not the one for temporary files.
        os.chdir("work")
        code = job.prepare(self._source, self._preamble, self._module, reporter)
        if code is None:
            return StepResult(*reporter.result)
        given = dict(names)
        exec(code, names)
        shadowed = {name for name in names.keys() & vars(builtins).keys() if names[name] is not given.get(name)}
        if shadowed:
            tree = ast.fix_missing_locations(_RealBuiltins(shadowed - _names_bound_in(tree)).visit(tree))
        names.update(__guard__=self._guard, __real_builtins__=builtins, __program_name__=_MODULE)
        exec(compile(tree, TESTS_FILE, "exec", dont_inherit=True), names)
        self._waiting = list(unittest.TestLoader().getTestCaseNames(names[self._case]))
        self._guard.watch_class(names[self._case])
        return PASSED

    def _run(self, names: list[str]) -> StepResult:
        """Runs the named test. Without a name, runs the tests that were made at run time, and tears the class down."""
        if not names[0]:
            case = vars(self._module)[self._case]
            self._runner.run_cases([case(name) for name in self._waiting], is_last=True)
            return PASSED
        self._waiting = [name for name in self._waiting if name != names[0]]
        finished = self._guard.finished_tests
        if not self._runner.run(self._module, self._case, names[0]):
            return StepResult("skipped")
        if self._guard.finished_tests == finished:
            raise AssertionError("the test did not run to its end")
        return PASSED


class _ModuleSession(_SharedSession):
    def __init__(self, module: _Module) -> None:
        self._module, self._source = module, ""
        self._ending, self._child = None, 0

    def _run(self, steps: list[str]) -> StepResult:
        result = super()._run(steps)
        if steps == [""] and not self._link.is_broken:  # The child's CPU time counts only once it is waited for.
            os.kill(self._child, signal.SIGKILL)
            os.waitpid(self._child, 0)
        return result

    def _load(self, source: str) -> StepResult:
        self._fork(self._module.serve)
        result = self._run([])
        return result if result == PASSED else result._replace(is_last=True)


def start(source: str, preamble: str, tests: str, case: str) -> Callable[[Any], tuple[Any, ...]]:
    """Returns the function to call once to load the module, once with each test's name, and once to finish."""
    return _ModuleSession(_Module(source, preamble, tests, case))
