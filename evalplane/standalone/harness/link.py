"""Lets the tests' process and the program's call each other. Data is copied, and other objects are lent by number.

Records, such as the nodes of a tree, exist at both ends, and their fields travel with each message that names them.

The tests' end trusts nothing. It never takes the program's word that a result equals some data, and it opens
to the program only what a test has handed over.
"""

from __future__ import annotations

import contextlib
import io
import operator
import sys
import types
from _thread import RLock
from collections.abc import Callable, Iterator
from typing import Any

from ..runner import job
from . import serialization

TESTS_MODULE = "tests"
_MAX_LINE_BYTES = 128 << 20


def _await(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


def _probe(name: str, value: Any) -> bool:
    from . import probes

    return bool(getattr(probes, name)(value))


def _copy(name: str, value: Any) -> Any:
    import copy

    return getattr(copy, name)(value)


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_ALONE: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (bool, len, iter, next, reversed, str, repr, int, float, hash, abs, round, format)},
    **{name: getattr(operator, name) for name in ("neg", "pos", "invert", "index", "getitem", "setitem", "delitem")},
    "enter": lambda target: target.__enter__(),
    "copy": lambda target: _copy("copy", target),
}
# Only between two lent objects. With data on one side, the program could make any answer equal or near.
_PAIRED: dict[str, Callable[..., Any]] = {
    name: getattr(operator, f"__{name}__") for name in ("lt", "le", "gt", "ge", *_ARITHMETIC)
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **_ALONE,
    **_PAIRED,
    "eq": operator.eq,
    "contains": operator.contains,
    "instancecheck": lambda kind, value: isinstance(value, kind),
    "deepcopy": lambda target: _copy("deepcopy", target),
    "data": serialization.to_data,
    "probe": lambda target, name: _probe(name, target),
    "find": lambda find, name: find(name),
    "getattr": getattr,
    "setattr": setattr,
    "call": lambda target, /, *arguments, **keywords: target(*arguments, **keywords),
    "exit": lambda target, error: target.__exit__(error and type(error), error, None),
    "await": _await,
}


class LinkBroken(BaseException):
    """The other end is gone, or has said what makes no sense."""


class Proxy:
    """An object of the other process."""

    __slots__ = ("_lent_base", "_lent_by", "_lent_number")
    _lent_by: Link
    _lent_number: int
    _lent_base: type | None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(x, dict)`."""
        return self._lent_base or Proxy

    def __getattr__(self, name: str) -> Any:
        # Libraries probe for special names, such as __array__, and would hand the comparison to the program.
        if name.startswith(("__", "_lent_", "_pytest", "_fixture")) and name not in (
            "__name__",
            "__dict__",
            "__next__",
        ):
            raise AttributeError(name)
        return self._lent_by.ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._lent_by.ask("setattr", self, name, value)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._lent_by.ask("call", self, *arguments, **keywords)

    def __exit__(self, _: object, error: object, __: object) -> bool:
        return self._lent_by.ask("exit", self, error) is True and not isinstance(error, AssertionError)

    def __deepcopy__(self, _: object) -> Any:
        return self._lent_by.ask("deepcopy", self) if self._lent_by.is_guarded else self

    def __instancecheck__(self, value: Any) -> bool:
        if type(value) is not Proxy and hasattr(value, "_fields"):  # A named tuple is copied, with its class's name.
            return bool(type(value).__name__ == self.__name__)
        return type(value) is Proxy and self._lent_by.ask("instancecheck", self, value) is True

    def __eq__(self, other: object) -> Any:
        """The program says which data its object stands for before it learns what that is compared with."""
        ask = self._lent_by.ask
        if not self._lent_by.is_guarded:
            return ask("eq", self, other)
        if type(other) is Proxy:
            if ask("probe", self, "equals_anything") or ask("probe", other, "equals_anything"):
                return False
            return ask("eq", self, other)
        data = _as_data(self, other)
        if data is None:
            return NotImplemented
        return data == other and (not serialization.is_builtin(other) or ask("eq", self, other) is True)

    def __contains__(self, item: Any) -> bool:
        try:
            items = iter(self)
        except TypeError:
            ask = self._lent_by.ask
            return ask("contains", self, item) is True and ask("probe", self, "contains_anything") is False
        return item in items

    __hash__: Any  # `_forward` sets it.


def _as_data(lent: Proxy, like: Any) -> Any:
    """What is no built-in data, such as pytest's `approx`, can only be compared with a built-in value or a number."""
    kind = type(like) if serialization.is_builtin(like) else serialization.builtin_base(like) or float
    data = lent._lent_by.ask("data", lent, kind)
    return None if type(data) is Proxy else data


def _forward(name: str) -> None:
    def method(self: Proxy, *others: Any) -> Any:
        return self._lent_by.ask(name, self, *others)

    setattr(Proxy, f"__{name}__", method)


def _forward_pair(name: str, *, is_reflected: bool = False) -> None:
    def method(self: Proxy, other: Any) -> Any:
        if type(other) is Proxy:
            return self._lent_by.ask(name, self, other)
        data = _as_data(self, other)
        if data is None:
            return self._lent_by.ask(name, self, other) if name == "mul" and not is_reflected else NotImplemented
        return _PAIRED[name](other, data) if is_reflected else _PAIRED[name](data, other)

    setattr(Proxy, f"__r{name}__" if is_reflected else f"__{name}__", method)


for _name in _ALONE:
    _forward(_name)
for _name in _PAIRED:
    _forward_pair(_name)
for _name in _ARITHMETIC:
    _forward_pair(_name, is_reflected=True)


def record_classes(names: dict[str, Any]) -> dict[str, type]:
    """Those of a preamble's classes whose instances are all in their fields."""
    return {
        name: kind
        for name, kind in names.items()
        if type(kind) is type and kind.__module__ == "solution" and kind.__bases__ == (object,) and kind.__dictoffset__
    }


class _StandIn(type):
    """Of a class that only the tests have."""

    original: Proxy

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls.original(*arguments, **keywords)


class _Records:
    """The tests' end counts up from 1, and the program's down from -1."""

    def __init__(self, link: Link, *, is_guarded: bool) -> None:
        self._link, self._is_guarded = link, is_guarded
        self.classes: dict[str, type] = {}
        self.names: dict[type, str] = {}
        self.unsent: dict[int, Any] = {}
        self._records: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}

    def refer(self, value: Any) -> list[Any] | None:
        kind = type(value)
        if kind not in self.names:
            is_plain = kind.__bases__ == (object,) and kind.__dictoffset__
            if not (self._is_guarded and kind.__module__ == TESTS_MODULE and is_plain):
                return None
            self.names[kind] = name = f"{kind.__name__}.{len(self.classes)}"
            self.classes[name] = kind
        number = self._numbers.get(id(value)) or (len(self._records) + 1) * (1 if self._is_guarded else -1)
        self._keep(number, value)
        self.unsent[number] = value
        return ["record", [number]]

    def resolve(self, number: int) -> Any:
        return self._records[number]

    def pack_unsent(self) -> list[Any]:
        """One by one, so that a long list of nodes needs no deep recursion."""
        rows = {}
        while self.unsent:
            number, record = self.unsent.popitem()
            if number not in rows:
                name = self.names[type(record)]
                original = self._link.pack(type(record)) if self._is_guarded and "." in name else None
                rows[number] = [number, name, original, self._link.pack(vars(record))]
        return list(rows.values())

    def update(self, rows: list[Any]) -> dict[int, Any]:
        for number, name, original, _ in rows:
            if name not in self.classes and not self._is_guarded:
                self.classes[name] = _StandIn(name.partition(".")[0], (), {"original": self._link.unpack(original)})
                self.names[self.classes[name]] = name
            if number not in self._records:
                self._keep(number, object.__new__(self.classes[name]))
        for number, _, _, tree in rows:
            record, fields = self._records[number], dict(self._link.unpack(tree))
            vars(record).clear()
            # A field must not hide a method, such as one that compares.
            vars(record).update({k: v for k, v in fields.items() if not callable(getattr(type(record), k, None))})
        return {row[0]: self._records[row[0]] for row in rows}

    def _keep(self, number: int, record: Any) -> None:
        self._records[number], self._numbers[id(record)] = record, number


class Link:
    def __init__(self, reading: int, writing: int, *, is_guarded: bool) -> None:
        self._reader, self._writer = open(reading, "rb"), open(writing, "wb")  # noqa: SIM115
        self.is_guarded, self._lock = is_guarded, RLock()
        self._own: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._borrowed: dict[int, Any] = {}
        self._fields_read: dict[int, tuple[Any, list[Any]]] = {}  # since the last call
        self._look_alikes: dict[int, int] = {}
        self._records = _Records(self, is_guarded=is_guarded)
        self.is_broken = self.has_ended = False
        self.last_result: Any = ...

    def share_records(self, classes: dict[str, type]) -> None:
        self._records.classes.update(classes)
        self._records.names.update({kind: name for name, kind in classes.items()})

    def send(self, *message: Any) -> None:
        try:
            self._writer.write(serialization.to_line(message))
            self._writer.flush()
        except OSError:
            self.is_broken = self.has_ended = True
            raise LinkBroken from None

    def receive(self) -> list[Any]:
        with self._checking():
            line = self._reader.readline(_MAX_LINE_BYTES)
            self.has_ended = not line
            return list(serialization.from_line(line))

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            if self.is_broken:
                raise LinkBroken
            given = [*arguments, *keywords.values()]
            is_captured = self.is_guarded and (sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__)
            trees = [self._pack_argument(value) for value in given]
            if operation == "call":
                self._fields_read.clear()
            self.send("ask", operation, trees, list(keywords), is_captured, self._records.pack_unsent())
            while (message := self.receive())[:1] == ["ask"]:
                self._answer(message)
            with self._checking():
                kind, tree, changed, printed, records = message
                self._records.update(records)
                for place, change in changed:
                    if serialization.is_changeable(given[place]):
                        serialization.overwrite(given[place], self.unpack(change))
                if is_captured:
                    sys.stdout.write(printed[0])
                    sys.stderr.write(printed[1])
                if kind != "raised":
                    result = given[tree] if kind == "argument" else self.unpack(tree)
                    if operation == "call":
                        self.last_result = result
                    elif operation == "getattr" and self.is_guarded and serialization.is_changeable(result):
                        self._fields_read[id(result)] = result, given
                    return result
                error = self.unpack(tree)
                if not isinstance(error, (Exception, SystemExit)):
                    raise TypeError
            if isinstance(error, StopIteration) and operation != "next":  # It would end `all(map(...))` with a pass.
                error = RuntimeError("the program raised StopIteration")
            error.__dict__["_is_borrowed"] = True
            raise error

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def serve(self) -> None:
        while True:
            self._answer(self.receive())

    def pack(self, value: Any) -> Any:
        return serialization.pack(value, self._refer)

    def unpack(self, tree: Any) -> Any:
        return serialization.unpack(tree, self._resolve)

    def _pack_argument(self, value: Any) -> Any:
        """In `push(stack.items)` the program must get its own list, and not a copy of a copy."""
        if id(value) in self._fields_read:
            return ["field", [self.pack(part) for part in self._fields_read[id(value)][1]]]
        return self.pack(value)

    def _checking(self) -> _Checking:
        return _Checking(self)

    def _answer(self, message: list[Any]) -> None:
        with self._checking():
            _, operation, trees, names, is_captured, rows = message
            records = self._records.update(rows)
            given, perform = [self.unpack(tree) for tree in trees], _OPERATIONS[operation]
        split, printed = len(given) - len(names), [io.StringIO(), io.StringIO()] if is_captured else []
        try:
            if self.is_guarded:
                self._check_access(operation, given)
            with _capturing(*printed) if printed else contextlib.nullcontext():
                result = perform(*given[:split], **dict(zip(names, given[split:])))
            same = [
                place for place, value in enumerate(given) if value is result and serialization.is_changeable(value)
            ]
            outcome = ("argument", same[0]) if same else ("returned", self.pack(result))
        except (Exception, SystemExit) as error:
            outcome = "raised", self.pack(error)
        now = ((place, self.pack(value)) for place, value in enumerate(given) if serialization.is_changeable(value))
        changed = [
            (place, tree) for place, tree in now if serialization.to_line(tree) != serialization.to_line(trees[place])
        ]
        self._records.unsent.update(records)
        self.send(*outcome, changed, [stream.getvalue() for stream in printed], self._records.pack_unsent())

    def _check_access(self, operation: str, given: list[Any]) -> None:
        """A function's globals, a generator's frame or `str.format` would lead to the expected values."""
        target = given[0]
        if id(target) not in self._numbers or operation in ("find", "probe", "copy", "deepcopy"):
            raise TypeError("the tests have not lent this object")
        if operation in ("getattr", "setattr"):
            kind, name = type(target), given[1]
            is_open = kind.__module__ == TESTS_MODULE or issubclass(kind, (io.StringIO, types.SimpleNamespace))
            is_name = (operation, name) == ("getattr", "__name__")
            if not is_name and (not is_open or name.startswith("_")):
                raise AttributeError(f"the tests do not lend {name!r}")

    def _refer(self, value: Any) -> list[Any]:
        if type(value) is Proxy:
            return ["yours", [value._lent_number]]
        if id(value) in self._look_alikes:
            return ["yours", [self._look_alikes[id(value)]]]
        if isinstance(value, BaseException):
            # The tests' own errors tell the program their kind, and nothing that they hold.
            explained = (0, "") if self.is_guarded else job.explain(value)
            fields = {} if self.is_guarded else {k: v for k, v in vars(value).items() if not k.startswith("_")}
            said = ((), "") if self.is_guarded else (value.args, str(value))
            parts = [self.pack(part) for part in (type(value), *said, fields, explained)]
            return ["error", [*parts, None if self.is_guarded else ["mine", [self._lend(value), None]]]]
        if isinstance(value, type) and issubclass(value, BaseException):
            bases = [base for base in value.__bases__ if issubclass(base, BaseException)]
            return ["error type", [id(value), value.__module__, value.__name__, self.pack(bases)]]
        if record := self._records.refer(value):
            return record
        number = self._lend(value)
        if self.is_guarded and type(value) is types.FunctionType:
            return ["function", [number, self.pack(_describe(value))]]
        kind = "coroutine" if isinstance(value, types.CoroutineType) else "mine"
        return [kind, [number, self.pack(serialization.builtin_base(value))]]

    def _lend(self, value: Any) -> int:
        number = self._numbers.setdefault(id(value), len(self._numbers))
        self._own[number] = value
        return number

    def _resolve(self, kind: str, parts: list[Any]) -> Any:
        if kind == "yours":
            return self._own[parts[0]]
        if kind == "field" and not self.is_guarded:
            return getattr(*parts)
        if kind == "record":
            return self._records.resolve(parts[0])
        if kind == "error":
            return _error(*parts)
        number = parts[0]
        if kind == "function" and not self.is_guarded and number not in self._borrowed:
            self._borrowed[number] = _look_alike(self._borrow(number, None), *parts[1])
            self._look_alikes[id(self._borrowed[number])] = number
        if number not in self._borrowed:
            self._borrowed[number] = _error_type(*parts[1:]) if kind == "error type" else self._borrow(*parts)
        return self._awaited(self._borrowed[number]) if kind == "coroutine" else self._borrowed[number]

    def _borrow(self, number: int, base: type | None) -> Proxy:
        lent = Proxy()
        object.__setattr__(lent, "_lent_base", base if type(base) is type else None)
        object.__setattr__(lent, "_lent_by", self)
        object.__setattr__(lent, "_lent_number", number)
        return lent

    async def _awaited(self, coroutine: Proxy) -> Any:
        return self.ask("await", coroutine)


@contextlib.contextmanager
def _capturing(output: io.StringIO, errors: io.StringIO) -> Iterator[None]:
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        yield


class _Checking:
    """Whatever goes wrong in reading a message breaks the link for good, even if a test catches that."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self._link.is_broken = True
            raise LinkBroken from None


def _describe(function: Any) -> list[Any]:
    """Only simple defaults and annotations go along, since others might lead to the expected values."""
    import inspect

    def shown(value: Any) -> Any:
        return value if serialization.is_simple(value) or type(value) is types.FunctionType else None

    parameters = [
        [name, int(parameter.kind), [] if parameter.default is parameter.empty else [shown(parameter.default)]]
        for name, parameter in inspect.signature(function).parameters.items()
    ]
    annotations = {name: shown(value) for name, value in function.__annotations__.items()}
    return [function.__name__, function.__doc__, parameters, annotations]


def _look_alike(lent: Proxy, name: str, doc: str | None, parameters: list[Any], annotations: dict[str, Any]) -> Any:
    """A real function for one of the tests', so that the program can inspect it, wrap it or make it a method."""
    from inspect import Parameter, Signature

    def call(*arguments: Any, **keywords: Any) -> Any:
        return lent(*arguments, **keywords)

    call.__name__ = call.__qualname__ = name
    call.__doc__, call.__annotations__ = doc, annotations
    made = [
        Parameter(key, kind, default=(*default, Parameter.empty)[0], annotation=annotations.get(key, Parameter.empty))
        for key, kind, default in parameters
    ]
    vars(call)["__signature__"] = Signature(made, return_annotation=annotations.get("return", Signature.empty))
    return call


def _error_type(module: str, name: str, bases: list[type]) -> type:
    """The very class where this process has it too, and otherwise one of the same name and descent."""
    known = vars(sys.modules[module]).get(name) if module in sys.modules and module != "solution" else None
    if isinstance(known, type) and (issubclass(known, Exception) or known is SystemExit):
        return known
    sound = tuple(base for base in bases if issubclass(base, (Exception, SystemExit)))
    methods = {"__str__": lambda error: str(vars(error).get("_text", "")), "__getattr__": _ask_original}
    return type(name, sound or (Exception,), methods)


def _ask_original(error: BaseException, name: str) -> Any:
    original = vars(error).get("_original")
    if name.startswith("_") or type(original) is not Proxy:
        raise AttributeError(name)
    return getattr(original, name)


def _error(
    kind: type[BaseException], arguments: Any, text: str, fields: dict[str, Any], explained: Any, original: Any
) -> Any:
    if not issubclass(kind, (Exception, SystemExit)):
        raise TypeError
    try:
        error = kind(*arguments)
    except Exception:
        error = kind.__new__(kind)
        error.args = arguments
    vars(error).update(fields, _original=original, _text=text, _explained=(int(explained[0]), str(explained[1])))
    return error
