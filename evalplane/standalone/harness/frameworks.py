"""Runs one test at a time under the real unittest or pytest. Each is imported only if the tests need it.

A runner raises whatever made a test fail. It returns True if the test ran, and False if it was skipped.
"""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

TESTS_FILE = "tests.py"

_PYTEST_ARGUMENTS = "--assert=plain --capture=no --noconftest -p no:cacheprovider -p no:faulthandler -p no:terminal"

# Whether the tests themselves raised this exception to skip a test. A program may not.
MaySkip = Callable[[BaseException], bool]


class UnknownFixture(Exception):
    pass


class _Outcome:
    def __init__(self, may_skip: MaySkip) -> None:
        self._may_skip = may_skip
        self.errors: list[BaseException] = []
        self.has_passed = self.was_skipped = False

    def skip(self, error: BaseException | None) -> None:
        if error is None or self._may_skip(error):
            self.was_skipped = True
        else:
            self.errors.append(AssertionError("the program tried to skip the test"))

    def conclude(self) -> bool:
        if self.errors:
            raise self.errors[0]
        if not (self.has_passed or self.was_skipped):
            raise AssertionError("the test did not run to its end")
        return self.has_passed


class UnittestRunner:
    """Runs unittest cases, and plain test functions that need no framework."""

    def __init__(self, may_skip: MaySkip) -> None:
        self._may_skip = may_skip
        self._result: Any = None
        self._failed_set_up = _Outcome(may_skip)

    def run(self, tests: types.ModuleType, owner: str, name: str) -> bool:
        if owner:
            return self.run_cases([vars(tests)[owner](name)])
        vars(tests)[name]()
        return True

    def finish(self, tests: types.ModuleType, known: Collection[str]) -> None:
        """Runs the tests that were made at run time, and tears down what is still set up."""
        for name, value in list(vars(tests).items()):
            is_own = type(value) is types.FunctionType and value.__code__.co_filename == TESTS_FILE
            if is_own and name.startswith("test") and name not in known and not value.__code__.co_argcount:
                value()
        unittest = sys.modules.get("unittest")
        if unittest:
            cases: list[Any] = []
            for owner, value in list(vars(tests).items()):
                if type(value) is type and issubclass(value, unittest.TestCase) and value.__module__ == tests.__name__:
                    names = unittest.defaultTestLoader.getTestCaseNames(value)
                    cases += [value(name) for name in names if f"{owner}.{name}" not in known]
            self.run_cases(cases, is_last=True)

    def run_cases(self, cases: list[Any], *, is_last: bool = False) -> bool:
        import unittest

        result = self._result = self._result or _unittest_result()
        result.outcome = _Outcome(self._may_skip)
        # As for a suite inside another, so that a class stays set up for its next test.
        result._testRunEntered = not is_last
        unittest.TestSuite(cases).run(result)
        if cases and (result._moduleSetUpFailed or getattr(type(cases[0]), "_classSetupFailed", False)):
            # unittest reports a failed set-up once, and silently skips the other tests that needed it.
            if result.outcome.errors or result.outcome.was_skipped:
                self._failed_set_up = result.outcome
            result.outcome = self._failed_set_up
        result.outcome.has_passed |= not cases
        return bool(result.outcome.conclude())


def _unittest_result() -> Any:
    import unittest

    class Result(unittest.TestResult):
        outcome: _Outcome

        def addSuccess(self, test: Any) -> None:
            self.outcome.has_passed = True

        def addError(self, test: Any, err: Any) -> None:
            self.outcome.errors.append(err[1])

        addFailure = addError

        def addSubTest(self, test: Any, subtest: Any, err: Any) -> None:
            if err:
                self.addError(test, err)

        def addSkip(self, test: Any, reason: str) -> None:
            self.outcome.skip(sys.exc_info()[1])

        def addExpectedFailure(self, test: Any, err: Any) -> None:
            self.outcome.skip(None)

        def addUnexpectedSuccess(self, test: Any) -> None:
            self.outcome.errors.append(AssertionError("the test was expected to fail"))

    return Result()


class PytestRunner:
    """A pytest session that collects from the tests' module in memory. This object is also its plugin."""

    def __init__(self, may_skip: MaySkip) -> None:
        import pytest

        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        arguments = [*_PYTEST_ARGUMENTS.split(), "-c", os.devnull, f"--rootdir={os.getcwd()}"]
        config = pytest.Config.fromdictargs({"tbstyle": "native"}, arguments)
        config.pluginmanager.register(self)
        config.hook.pytest_configure.call_historic(kwargs={"config": config})
        self._session = pytest.Session.from_config(config)
        config.hook.pytest_sessionstart(session=self._session)
        self._may_skip, self._outcome = may_skip, _Outcome(may_skip)
        self._items: list[tuple[str, Any]] = []
        self._collected: dict[str, Any] = {}
        self._modules = 0

    def run(self, tests: types.ModuleType, owner: str, name: str) -> bool:
        if self._collected.get(owner or name) is not vars(tests)[owner or name]:
            self._collect(tests)
        wanted = f"{owner}.{name}" if owner else name
        items = [item for found, item in self._items if found == wanted]
        if not items:
            raise LookupError(f"pytest does not collect {wanted}")
        return self._run_items(items)

    def finish(self, tests: types.ModuleType, known: Collection[str]) -> None:
        """Runs the tests that were made at run time, and tears down what is still set up."""
        for name, item in self._items:
            if name not in known and getattr(item.function, "__module__", None) == tests.__name__:
                self._run_items([item])
        self._session._setupstate.teardown_exact(None)

    def _collect(self, tests: types.ModuleType) -> None:
        import pathlib

        import pytest

        class Module(pytest.Module):
            def _getobj(self) -> types.ModuleType:
                module = types.ModuleType(tests.__name__)  # pytest looks for fixtures only once in each.
                vars(module).update(vars(tests))
                return module

        def items_under(node: Any) -> Iterator[tuple[str, Any]]:
            for child in node.collect():
                if isinstance(child, pytest.Item):
                    classes = [parent.name for parent in child.listchain() if isinstance(parent, pytest.Class)]
                    yield ".".join([*classes, getattr(child, "originalname", child.name)]), child
                else:
                    yield from items_under(child)

        self._modules += 1
        path = pathlib.Path(self._session.config.rootpath, f"tests{self._modules}.py")
        self._items = list(items_under(Module.from_parent(self._session, path=path)))
        self._collected = dict(vars(tests))

    def _run_items(self, items: list[Any]) -> bool:
        has_run = False
        for item in items:
            self._outcome = _Outcome(self._may_skip)
            self._session._setupstate.teardown_exact(item)
            # Its class and module stay set up for the next test.
            item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent)
            has_run |= self._outcome.conclude()
        return has_run

    def pytest_runtest_makereport(self, call: Any) -> None:
        self._raised = call.excinfo and call.excinfo.value

    def pytest_runtest_logreport(self, report: Any) -> None:
        import pytest

        error = self._raised
        if isinstance(error, pytest.FixtureLookupError):
            error = UnknownFixture(f"pytest has no fixture {error.argname}")
        if report.failed:
            self._outcome.errors.append(error or AssertionError(str(report.longrepr)))
        elif report.skipped:
            is_marked_to_fail = hasattr(report, "wasxfail") and not isinstance(error, pytest.xfail.Exception)
            self._outcome.skip(None if is_marked_to_fail else error)
        elif report.when == "call":
            self._outcome.has_passed = True

    def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool | None:
        """Runs `async def` tests, for which pytest needs a plugin."""
        import inspect

        if not inspect.iscoroutinefunction(pyfuncitem.obj):
            return None
        import asyncio

        asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}))
        return True
