"""What stands for the other process's objects: proxies, and local copies of its functions and exceptions.

The tests' end never lets the program decide whether a result equals some data. It fetches the data and compares that.
"""

from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable
from typing import Any, Protocol

from . import serialization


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
OPERATIONS: dict[str, Callable[..., Any]] = {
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


class _Peer(Protocol):
    is_guarded: bool

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any: ...


class Proxy:
    """Stands for an object in the other process, and forwards operations to it."""

    __slots__ = ("_lent_base", "_lent_by", "_lent_number")
    _lent_by: _Peer
    _lent_number: int
    _lent_base: type | None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(x, dict)` work."""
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
        """The program converts its object to data before it learns what that will be compared with."""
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


def _as_data(proxy: Proxy, like: Any) -> Any:
    """Fetches a proxy's value as data like `like`. An object such as pytest's `approx` gets its base type or a
    float."""
    kind = type(like) if serialization.is_builtin(like) else serialization.builtin_base(like) or float
    data = proxy._lent_by.ask("data", proxy, kind)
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


def describe_function(function: Any) -> list[Any]:
    """Describes a function's signature. Only simple defaults and annotations are kept: others may reveal answers."""
    import inspect

    def shown(value: Any) -> Any:
        return value if serialization.is_simple(value) or type(value) is types.FunctionType else None

    parameters = [
        [name, int(parameter.kind), [] if parameter.default is parameter.empty else [shown(parameter.default)]]
        for name, parameter in inspect.signature(function).parameters.items()
    ]
    annotations = {name: shown(value) for name, value in function.__annotations__.items()}
    return [function.__name__, function.__doc__, parameters, annotations]


def wrap_function(proxy: Proxy, name: str, doc: str | None, parameters: list[Any], annotations: dict[str, Any]) -> Any:
    """Wraps a test's function in a real one, so that the program can inspect it, wrap it or use it as a method."""
    from inspect import Parameter, Signature

    def call(*arguments: Any, **keywords: Any) -> Any:
        return proxy(*arguments, **keywords)

    call.__name__ = call.__qualname__ = name
    call.__doc__, call.__annotations__ = doc, annotations
    made = [
        Parameter(key, kind, default=(*default, Parameter.empty)[0], annotation=annotations.get(key, Parameter.empty))
        for key, kind, default in parameters
    ]
    vars(call)["__signature__"] = Signature(made, return_annotation=annotations.get("return", Signature.empty))
    return call


def find_error_type(module: str, name: str, bases: list[type]) -> type:
    """Returns the same exception class if this process has it, and otherwise a new one with its name and bases."""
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


def rebuild_error(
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
