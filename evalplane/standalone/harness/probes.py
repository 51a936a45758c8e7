"""Finds objects that would pass any comparison, by comparing them with decoys that no real value matches.

These run in the program's process. They catch an object that always compares true, but not one built to evade them.
"""

from __future__ import annotations

import operator
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

# Methods by which a test asks an object whether it is the expected value.
EQUALITY_METHOD = re.compile(
    r"(?i)(is_?)?(eq|equals?|equivalent)(_?to)?|(is_?)?same_?as|is_?(same|close(_?to)?)|__eq__"
)

_NUMBER, _TEXT = 7919.0625, "\0decoy"
_DECOYS = (_NUMBER, -790_019, _TEXT, _TEXT.encode(), [_TEXT], (_TEXT,), {_TEXT}, {_TEXT: _TEXT}, object())
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = (list, tuple, set, frozenset, deque)
_LIBRARIES = ("builtins", "collections", "datetime", "decimal", "fractions", "numpy", "pandas", "scipy", "sympy")


def is_library_class(kind: type) -> bool:
    """Whether a known library defines the class. Any class can set `__module__`, so the module must also hold it."""
    module = str(kind.__module__)
    return module.partition(".")[0] in _LIBRARIES and vars(sys.modules.get(module, sys)).get(kind.__name__) is kind


def objects_in(value: Any) -> Iterator[Any]:
    """Yields the value and everything in its containers, except instances of known libraries' classes."""
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if kind in _SCALARS or id(value) in seen:
            continue
        seen.add(id(value))
        if not is_library_class(kind):
            yield value
        if issubclass(kind, dict):
            waiting += [*dict.keys(value), *dict.values(value)]
        elif kind.__name__ == "ndarray" and is_library_class(kind) and value.dtype == object:
            waiting += value.flat
        for container in _CONTAINERS:
            if issubclass(kind, container) and not set(map(type, container.__iter__(value))) <= _SCALARS:
                waiting += container.__iter__(value)


def equals_anything(value: Any) -> bool:
    kind: Any = type(value)
    if kind.__eq__ is object.__eq__ and kind.__ne__ is object.__ne__:
        return False
    if any(_holds(operator.eq, value, decoy) or _holds(_is_not_different, value, decoy) for decoy in _DECOYS):
        return True
    if kind.__module__ == "unittest.mock":  # Each mock has a class of its own, whose methods are bound to that mock.
        return False
    siblings = [_sibling(value, filler) for filler in (None, _TEXT)]
    return all(sibling is not None and _holds(operator.eq, value, sibling) for sibling in siblings)


def is_in_any_order(value: Any) -> bool:
    is_on_both_sides = _holds(operator.le, value, -_NUMBER) and _holds(operator.ge, value, _NUMBER)
    is_below_all = _holds(operator.lt, value, value) and _holds(operator.lt, value, -_NUMBER)
    is_above_all = _holds(operator.gt, value, value) and _holds(operator.gt, value, _NUMBER)
    return is_on_both_sides or is_below_all or is_above_all


def is_near_anything(value: Any) -> bool:
    return any(
        all(_holds(is_near, value, decoy) for decoy in (_NUMBER, -_NUMBER))
        for is_near in (lambda left, right: abs(left - right) < 1, lambda left, right: abs(right - left) < 1)
    )


def contains_anything(value: Any) -> bool:
    return all(_holds(operator.contains, value, decoy) for decoy in (_NUMBER, _TEXT))


def accepts_anything(method: Callable[..., Any], expected: Any) -> bool:
    """Whether a method such as `equals` accepts a very different value of the expected type."""
    if type(expected) in (int, float):
        decoy = abs(expected) * 3 + type(expected)(_NUMBER)
    else:
        decoy = next((decoy for decoy in _DECOYS if type(decoy) is type(expected)), None) or _sibling(expected, _TEXT)
    return _holds(method, _TEXT if decoy is None else decoy)


def _is_not_different(left: Any, right: Any) -> bool:
    return operator.ne(left, right) in (False, 0)


def _sibling(value: Any, filler: Any) -> Any:
    """Returns an instance of the same class with other field values, or None if it has no fields."""
    try:
        sibling = object.__new__(type(value))
        vars(sibling).update(dict.fromkeys(vars(value), filler))
    except TypeError:
        return None
    return sibling if any(field is not filler for field in vars(value).values()) else None


def _holds(question: Callable[..., Any], *operands: Any) -> bool:
    try:
        return bool(question(*operands))
    except Exception:
        return False
