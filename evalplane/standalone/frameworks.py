"""Runs one test function of pytest's or unittest's style. Real pytest takes longer to import than a reward may."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import numbers
import re
import types
from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any

_Captured = namedtuple("_Captured", "out err")


class Unsupported(BaseException):
    """The tests ask for what is not here. That is no fault of the program's."""


class _Raises:
    def __init__(self, expected: Any, match: str | None) -> None:
        self._expected, self._match = expected, match

    def __enter__(self) -> _Raises:
        return self

    def __exit__(self, kind: Any, error: Any, _: object) -> bool:
        if kind is None:
            raise AssertionError("did not raise")
        self.type, self.value = kind, error
        return issubclass(kind, self._expected) and (self._match is None or self.match(self._match))

    def match(self, pattern: str) -> bool:
        if not re.search(pattern, str(self.value)):
            raise AssertionError(f"{str(self.value)!r} does not match {pattern!r}")
        return True


def _raises(expected: Any, *call: Any, match: str | None = None, **keywords: Any) -> _Raises:
    raises = _Raises(expected, match)
    if call:
        with raises:
            call[0](*call[1:], **keywords)
    return raises


class _Approx:
    __array_ufunc__ = None  # So that numpy leaves `array == approx` to this class.
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, expected: Any, rel: Any = None, abs: Any = None, nan_ok: bool = False) -> None:
        self._expected, self._nan_ok = expected, nan_ok
        self._relative = rel if rel is not None else 1e-6 if abs is None else 0
        self._absolute = 1e-12 if abs is None else abs

    def __eq__(self, actual: object) -> bool:
        return self._is_near(actual, self._expected)

    def _is_near(self, actual: Any, expected: Any) -> bool:
        actual, expected = (one.tolist() if type(one).__module__ == "numpy" else one for one in (actual, expected))
        if isinstance(expected, dict):
            is_alike = isinstance(actual, dict) and actual.keys() == expected.keys()
            return is_alike and all(self._is_near(actual[key], expected[key]) for key in expected)
        if isinstance(expected, (list, tuple)):
            is_alike = isinstance(actual, (list, tuple)) and len(actual) == len(expected)
            return is_alike and all(map(self._is_near, actual, expected))
        if actual == expected or not all(isinstance(one, numbers.Number) for one in (actual, expected)):
            return bool(actual == expected)
        if not math.isfinite(abs(expected)):
            return self._nan_ok and math.isnan(abs(expected)) and math.isnan(abs(actual))
        return bool(abs(actual - expected) <= max(self._relative * float(abs(expected)), self._absolute))


def _fail(reason: str = "", **_: object) -> None:
    raise AssertionError(reason)


def _fixture(function: Any = None, *, autouse: bool = False, scope: str = "", **others: object) -> Any:
    if others:
        raise Unsupported(f"a fixture's {min(others)} is not supported")
    if function is None:
        return lambda function: _fixture(function, autouse=autouse)
    function.is_used_by_all = autouse
    return function


class _Marks:
    def parametrize(self, names: Any, rows: Any, **_: object) -> Callable[[Any], Any]:
        is_bare = isinstance(names, str) and "," not in names
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        choices = [dict(zip(names, [row] if is_bare else row)) for row in rows]

        def mark(function: Any) -> Any:
            function.choices = [*getattr(function, "choices", ()), choices]
            return function

        return mark

    def __getattr__(self, name: str) -> Any:
        if name in ("skip", "skipif", "xfail", "usefixtures"):
            raise Unsupported(f"pytest.mark.{name} is not supported")
        return lambda *given, **_: given[0] if given and callable(given[0]) else lambda function: function


def _absent(name: str) -> Any:
    raise AttributeError(name) if name.startswith("_") else Unsupported(f"pytest.{name} is not supported")


pytest = types.ModuleType("pytest")
vars(pytest).update(raises=_raises, approx=_Approx, fail=_fail, fixture=_fixture, mark=_Marks(), __getattr__=_absent)


def _capsys() -> Iterator[Any]:
    def readouterr() -> _Captured:
        text = printed.getvalue()
        printed.seek(0)
        printed.truncate()
        return _Captured(text, "")

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        yield types.SimpleNamespace(readouterr=readouterr)


def _tmp_path() -> Any:
    import pathlib
    import tempfile

    return pathlib.Path(tempfile.mkdtemp())


_FIXTURES = {"capsys": _capsys, "capfd": _capsys, "tmp_path": _tmp_path}


class _Call:
    """One call of a test, with its fixtures."""

    def __init__(self, names: dict[str, Any], values: dict[str, Any], stack: contextlib.ExitStack) -> None:
        self._values, self._stack = values, stack
        own = {name: one for name, one in names.items() if _is_fixture(one)}
        self._fixtures = {**_FIXTURES, **own}
        for name, fixture in own.items():
            if fixture.is_used_by_all:
                self._value(name)

    def invoke(self, function: Any) -> Any:
        code, defaults = function.__code__, len(function.__defaults__ or ())
        wanted = code.co_varnames[isinstance(function, types.MethodType) : code.co_argcount - defaults]
        return function(*map(self._value, wanted))

    def _value(self, name: str) -> Any:
        if name not in self._values:
            if name not in self._fixtures:
                raise Unsupported(f"the fixture {name} is not supported")
            value = self.invoke(self._fixtures[name])
            if isinstance(value, types.GeneratorType):
                self._stack.callback(next, value, None)
                value = next(value)
            self._values[name] = value
        return self._values[name]


def _is_fixture(value: Any) -> bool:
    return type(value) is types.FunctionType and hasattr(value, "is_used_by_all")


def run(names: dict[str, Any], owner: str, name: str) -> None:
    """`owner` is the test's class, if it has one. Any exception is a failure, so a program cannot skip a test."""
    test = getattr(names[owner], name) if owner else names[name]
    for choice in itertools.product(*getattr(test, "choices", ())):
        with contextlib.ExitStack() as stack:
            call = _Call(names, {key: value for part in choice for key, value in part.items()}, stack)
            result = call.invoke(getattr(_set_up(names[owner], name, stack), name) if owner else test)
            if isinstance(result, types.CoroutineType):
                import asyncio

                asyncio.run(result)


def _set_up(kind: Any, name: str, stack: contextlib.ExitStack) -> Any:
    if hasattr(kind, "setUpClass"):
        kind.setUpClass()
        stack.callback(kind.tearDownClass)
        case = kind(name)
        stack.callback(case.doCleanups)
        case.setUp()
        stack.callback(case.tearDown)
        return case
    case = kind()

    def perform(step: str) -> None:
        if method := getattr(case, step, None):
            method(*[getattr(case, name)][: method.__code__.co_argcount - 1])

    perform("setup_class")
    perform("setup_method")
    stack.callback(perform, "teardown_method")
    return case
