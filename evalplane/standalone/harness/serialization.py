"""Converts values to and from JSON. The input is untrusted, so reading it can only create plain data.

A scalar stands for itself, and every other value is a list that starts with its kind.
"""

from __future__ import annotations

import datetime
import json
import sys
from collections import Counter, OrderedDict, UserDict, UserList, UserString, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from numbers import Rational
from typing import Any

_MAX_DEPTH = 100
_SCALARS = frozenset({type(None), bool, int, float, str})
_NUMPY_SCALARS = _SCALARS | {complex, bytes}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
_TYPES = {kind.__name__: kind for kind in (*_SCALARS, *_SEQUENCES.values(), dict, bytes, complex)}
_BASES = (*_SEQUENCES.values(), dict, int, float, str)
_KEYS: type = type({}.keys())
_ITEMS: type = type({}.items())

# By type: the parts of a value, and how to make it from them.
_COMPOUNDS: dict[Any, tuple[Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    complex: (lambda value: (value.real, value.imag), complex),
    bytes: (lambda value: [value.hex()], bytes.fromhex),
    bytearray: (lambda value: [value.hex()], bytearray.fromhex),
    range: (lambda value: (value.start, value.stop, value.step), range),
    slice: (lambda value: (value.start, value.stop, value.step), slice),
    Decimal: (lambda value: [str(value)], Decimal),
    Fraction: (lambda value: (value.numerator, value.denominator), Fraction),
    datetime.datetime: (lambda value: [value.isoformat()], datetime.datetime.fromisoformat),
    datetime.date: (lambda value: [value.isoformat()], datetime.date.fromisoformat),
    datetime.time: (lambda value: [value.isoformat()], datetime.time.fromisoformat),
    datetime.timedelta: (lambda value: (value.days, value.seconds, value.microseconds), datetime.timedelta),
    _KEYS: (list, lambda *keys: dict.fromkeys(keys).keys()),
    _ITEMS: (list, lambda *items: dict(items).items()),
}
_MAKERS = {kind.__name__: make for kind, (_, make) in _COMPOUNDS.items()}
_ENCODER, _DECODER = json.JSONEncoder(separators=(",", ":"), check_circular=False), json.JSONDecoder()


def to_line(tree: Any) -> bytes:
    text: str = _with_any_integer(_ENCODER.encode, tree)
    return text.encode() + b"\n"


def from_line(line: bytes) -> Any:
    return _with_any_integer(_DECODER.decode, line.decode())


def _with_any_integer(convert: Callable[[Any], Any], given: Any) -> Any:
    try:
        return convert(given)
    except ValueError:
        if not hasattr(sys, "get_int_max_str_digits"):
            raise
    max_digits = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    try:
        return convert(given)
    finally:
        sys.set_int_max_str_digits(max_digits)


def pack(value: Any, refer: Callable[[Any], Any], path: tuple[int, ...] = ()) -> Any:
    """Converts a value to a JSON tree. `path` holds the ids of the enclosing containers.

    `refer` is called for a value that is not data, contains itself or is nested too deeply. An instance of a subclass
    is sent as its built-in value, unless the program has added behaviour to it.
    """
    kind = type(value)
    if kind in _SCALARS:
        return value
    if len(path) > _MAX_DEPTH or id(value) in path or (kind.__module__ == "solution" and _has_behaviour(kind)):
        return refer(value)

    def each(values: Iterable[Any]) -> list[Any]:
        items = list(values)
        if set(map(type, items)) <= _SCALARS:
            return items
        inner = (*path, id(value))
        return [pack(item, refer, inner) for item in items]

    if issubclass(kind, defaultdict) and value.default_factory in _TYPES.values():
        return ["defaultdict", each([value.default_factory, dict(dict.items(value))])]
    if kind is deque and value.maxlen is not None:
        return ["bounded deque", each([list(value), value.maxlen])]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return ["namedtuple", each([kind.__name__, list(kind._fields), *tuple.__iter__(value)])]
    for name, base in _SEQUENCES.items():
        if issubclass(kind, base):
            return [name, each(base.__iter__(value))]
    for name, base in _MAPPINGS.items():
        if issubclass(kind, base):
            return [name, each([*base.keys(value), *base.values(value)])]
    if kind in _COMPOUNDS:
        return [kind.__name__, each(_COMPOUNDS[kind][0](value))]
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0 and type(value.tolist()) in _NUMPY_SCALARS:
        return ["numpy scalar", each([value.tolist(), value.dtype.str])]
    for base, plain in ((int, int.__int__), (float, float.__float__), (str, str.__str__)):
        if issubclass(kind, base):
            return plain(value)
    if issubclass(kind, (UserDict, UserList, UserString)):
        return pack(value.data, refer, (*path, id(value)))
    if kind is type and value in _TYPES.values():
        return ["type", [value.__name__]]
    if kind.__module__ == "numpy" and kind.__name__ == "ndarray":
        return ["ndarray", each([value.ravel().tolist(), value.dtype.str, value.shape])]
    return refer(value)


def _has_behaviour(kind: type) -> bool:
    """Whether a copy as a built-in value would lose the class's own methods or its instances' fields."""
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    return (
        not is_named_tuple
        or any(
            not name.startswith("_") and name not in kind._fields  # type: ignore[attr-defined]
            for base in kind.__mro__[:-2]
            for name in vars(base)
        )
    )


def is_simple(value: Any) -> bool:
    return type(value) in _SCALARS or (type(value) is type and value in _TYPES.values())


def is_builtin(value: Any) -> bool:
    return type(value) in _TYPES.values()


def builtin_base(value: Any) -> type | None:
    return next((base for base in _BASES if issubclass(type(value), base)), None)


def to_data(value: Any, kind: type) -> Any:
    """Converts an object to the type that it is compared with. Returns None if they are not comparable."""
    is_number = kind in (bool, int, float)
    own_class: Any = type(value)
    if own_class.__eq__ is object.__eq__ and not is_number:
        return None
    try:
        base = builtin_base(value)
        if base:
            return base.__str__(value) if base is str else base(value)
        if is_number and isinstance(value, Rational):
            return Fraction(int(value.numerator), int(value.denominator))
        if is_number:
            return int(value) if kind is not float and int(value) == float(value) else float(value)
        return kind(value)
    except (TypeError, ValueError, ArithmeticError):
        return None


def unpack(tree: Any, resolve: Callable[[str, list[Any]], Any]) -> Any:
    """Rebuilds a value from its JSON tree. `resolve` handles the kinds that `refer` made."""
    if type(tree) is not list:
        return tree
    kind, parts = tree
    parts = [unpack(part, resolve) for part in parts] if list in set(map(type, parts)) else list(parts)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](parts)
    if kind in _MAPPINGS:
        half = len(parts) // 2
        return _MAPPINGS[kind](dict(zip(parts[:half], parts[half:])))
    if kind in _MAKERS:
        return _MAKERS[kind](*parts)
    if kind == "type":
        return _TYPES[parts[0]]
    if kind == "namedtuple":
        return namedtuple(parts[0], parts[1], rename=True)(*parts[2:])
    if kind == "defaultdict":
        return defaultdict(_TYPES[parts[0].__name__], parts[1])
    if kind == "bounded deque":
        return deque(*parts)
    if kind == "numpy scalar":  # Tests that do not use numpy are spared its import.
        return sys.modules["numpy"].dtype(str(parts[1])).type(parts[0]) if "numpy" in sys.modules else parts[0]
    if kind == "ndarray":
        import numpy

        return numpy.array(parts[0], dtype=str(parts[1])).reshape(parts[2])
    return resolve(kind, parts)


def is_changeable(value: Any) -> bool:
    return issubclass(type(value), (list, dict, set, deque, bytearray)) or type(value).__name__ == "ndarray"


def overwrite(target: Any, source: Any) -> None:
    """Applies to a caller's argument the changes that the callee made to its copy."""
    if isinstance(target, (dict, set)):
        target.clear()
        target.update(source)
    elif isinstance(target, deque):
        target.clear()
        target.extend(source)
    else:
        target[:] = source
