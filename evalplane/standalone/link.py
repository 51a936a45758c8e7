"""Lets the tests' process and the program's call each other. Data is copied, and other objects are lent by number.

The tests' end trusts nothing. It never asks the program whether a result equals some data, and it opens to the
program only what a test has handed over.
"""

from __future__ import annotations

import contextlib
import io
import operator
import sys
import types
from _thread import RLock
from collections.abc import Callable
from typing import Any

from . import carrying, job

TESTS_MODULE = "tests"
_LONGEST_LINE = 128 << 20


def _await(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


_ALONE: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (bool, len, iter, next, reversed, str, repr, int, float, hash, abs)},
    **{name: getattr(operator, name) for name in ("neg", "getitem", "setitem", "delitem", "mul")},
    "enter": lambda target: target.__enter__(),
}
# Only between two lent objects. With data on one side, the program could make any answer equal or near.
_PAIRED: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, f"__{name}__") for name in "eq ne lt le gt ge add sub truediv matmul and or".split()},  # noqa: SIM905
    "instancecheck": lambda kind, value: isinstance(value, kind),
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_ALONE,
    **_PAIRED,
    "getattr": getattr,
    "setattr": setattr,
    "call": lambda target, /, *arguments, **keywords: target(*arguments, **keywords),
    "exit": lambda target, error: target.__exit__(error and type(error), error, None),
    "await": _await,
}


class Broken(BaseException):
    """The other end is gone, or has said what makes no sense."""


class Lent:
    """An object of the other process."""

    __slots__ = ("_lent_by", "_lent_number")
    _lent_by: Link
    _lent_number: int

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for special names, such as __array__, and would hand the comparison to the program.
        if name.startswith(("__", "_lent_")) and name not in ("__name__", "__dict__", "__next__"):
            raise AttributeError(name)
        return self._lent_by.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._lent_by.ask("setattr", self, name, value)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._lent_by.ask("call", self, *arguments, **keywords)

    def __exit__(self, _: object, error: object, __: object) -> None:
        self._lent_by.ask("exit", self, error)  # It may not swallow a failed assert.


def _forward(name: str) -> None:
    def method(self: Lent, *others: Any) -> Any:
        if name in _PAIRED and type(others[0]) is not Lent:
            return False if name == "instancecheck" else NotImplemented
        return self._lent_by.ask(name, self, *others)

    setattr(Lent, f"__{name}__", method)


for _name in (*_ALONE, *_PAIRED):
    _forward(_name)


class Link:
    def __init__(self, reading: int, writing: int, *, is_guarded: bool) -> None:
        self._reader, self._writer = open(reading, "rb"), open(writing, "wb")  # noqa: SIM115
        self._is_guarded, self._lock = is_guarded, RLock()
        self._own: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._borrowed: dict[int, Any] = {}
        self.is_broken = self.has_ended = False
        self.last_result: Any = ...

    def send(self, *message: Any) -> None:
        try:
            self._writer.write(carrying.to_line(message))
            self._writer.flush()
        except OSError:
            self.is_broken = self.has_ended = True
            raise Broken from None

    def receive(self) -> list[Any]:
        with self._checking():
            line = self._reader.readline(_LONGEST_LINE)
            self.has_ended = not line
            return list(carrying.from_line(line))

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            if self.is_broken:
                raise Broken
            given = [*arguments, *keywords.values()]
            is_captured = self._is_guarded and sys.stdout is not sys.__stdout__
            self.send("ask", operation, [self.pack(one) for one in given], list(keywords), is_captured)
            while (message := self.receive())[:1] == ["ask"]:
                self._answer(message)
            with self._checking():
                kind, tree, changed, printed = message
                for place, change in changed:
                    if carrying.is_changeable(given[place]):
                        carrying.overwrite(given[place], self.unpack(change))
                if is_captured:
                    sys.stdout.write(printed)
                if kind != "raised":
                    result = given[tree] if kind == "argument" else self.unpack(tree)
                    if operation == "call":
                        self.last_result = result
                    return result
                error = self.unpack(tree)
                if not isinstance(error, (Exception, SystemExit)):
                    raise TypeError
            if isinstance(error, StopIteration) and operation != "next":  # It would end `all(map(...))` with a pass.
                error = RuntimeError("the program raised StopIteration")
            error.__dict__["_is_borrowed"] = True
            raise error

    def serve(self) -> None:
        while True:
            self._answer(self.receive())

    def pack(self, value: Any) -> Any:
        return carrying.pack(value, self._refer)

    def unpack(self, tree: Any) -> Any:
        return carrying.unpack(tree, self._resolve)

    def _checking(self) -> _Checking:
        return _Checking(self)

    def _answer(self, message: list[Any]) -> None:
        with self._checking():
            _, operation, trees, names, is_captured = message
            given, perform = [self.unpack(tree) for tree in trees], _OPERATIONS[operation]
        split, printed = len(given) - len(names), io.StringIO()
        try:
            if self._is_guarded:
                self._check_access(operation, given)
            with contextlib.redirect_stdout(printed) if is_captured else contextlib.nullcontext():
                result = perform(*given[:split], **dict(zip(names, given[split:])))
            same = [place for place, one in enumerate(given) if one is result and carrying.is_changeable(one)]
            outcome = ("argument", same[0]) if same else ("returned", self.pack(result))
        except (Exception, SystemExit) as error:
            outcome = "raised", self.pack(error)
        now = ((place, self.pack(one)) for place, one in enumerate(given) if carrying.is_changeable(one))
        changed = [(place, tree) for place, tree in now if carrying.to_line(tree) != carrying.to_line(trees[place])]
        self.send(*outcome, changed, printed.getvalue())

    def _check_access(self, operation: str, given: list[Any]) -> None:
        """A function's globals, a generator's frame or `str.format` would lead to the expected values."""
        target = given[0]
        if id(target) not in self._numbers:
            raise TypeError("the tests have not lent this object")
        if operation in ("getattr", "setattr"):
            kind, name = type(target), given[1]
            is_open = kind.__module__ == TESTS_MODULE or issubclass(kind, (io.StringIO, types.SimpleNamespace))
            if not is_open or name.startswith("_"):
                raise AttributeError(f"the tests do not lend {name!r}")

    def _refer(self, value: Any) -> list[Any]:
        if type(value) is Lent:
            return ["yours", [value._lent_number]]
        if isinstance(value, BaseException):
            # The tests' own errors tell the program their kind, and nothing that they hold.
            explained = (0, "") if self._is_guarded else job.explain(value)
            fields = {} if self._is_guarded else {k: v for k, v in vars(value).items() if not k.startswith("_")}
            said = ((), "") if self._is_guarded else (value.args, str(value))
            return ["error", [self.pack(one) for one in (type(value), *said, fields, explained)]]
        if isinstance(value, type) and issubclass(value, BaseException):
            bases = [base for base in value.__bases__ if issubclass(base, BaseException)]
            return ["error type", [id(value), value.__module__, value.__name__, self.pack(bases)]]
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._own[number] = value
        return ["coroutine" if isinstance(value, types.CoroutineType) else "mine", [number]]

    def _resolve(self, kind: str, parts: list[Any]) -> Any:
        if kind == "yours":
            return self._own[parts[0]]
        if kind == "error":
            return _error(*parts)
        if (number := parts[0]) not in self._borrowed:
            self._borrowed[number] = _error_type(*parts[1:]) if kind == "error type" else self._borrow(number)
        return self._awaited(self._borrowed[number]) if kind == "coroutine" else self._borrowed[number]

    def _borrow(self, number: int) -> Lent:
        lent = Lent()
        object.__setattr__(lent, "_lent_by", self)
        object.__setattr__(lent, "_lent_number", number)
        return lent

    async def _awaited(self, coroutine: Lent) -> Any:
        return self.ask("await", coroutine)


class _Checking:
    """Whatever goes wrong in reading a message breaks the link for good, even if a test catches that."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self._link.is_broken = True
            raise Broken from None


def _error_type(module: str, name: str, bases: list[type]) -> type:
    """The very class where this process has it too, and otherwise one of the same name and descent."""
    known = vars(sys.modules[module]).get(name) if module in sys.modules and module != "solution" else None
    if isinstance(known, type) and (issubclass(known, Exception) or known is SystemExit):
        return known
    sound = tuple(base for base in bases if issubclass(base, (Exception, SystemExit)))
    return type(name, sound or (Exception,), {"__str__": lambda error: str(vars(error).get("_text", ""))})


def _error(kind: type[BaseException], arguments: Any, text: str, fields: dict[str, Any], explained: Any) -> Any:
    if not issubclass(kind, (Exception, SystemExit)):
        raise TypeError
    try:
        error = kind(*arguments)
    except Exception:
        error = kind.__new__(kind)
        error.args = arguments
    vars(error).update(fields, _text=text, _explained=(int(explained[0]), str(explained[1])))
    return error
