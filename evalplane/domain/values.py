"""Decodes the plain data that a box returns. The bytes are untrusted, so decoding never builds other objects."""

import operator
import struct
from typing import Any

from evalplane.standalone.runner.job import preview

__all__ = ["MAX_DEPTH", "decode", "preview"]

MAX_DEPTH = 200

_INT, _DOUBLE, _COMPLEX = struct.Struct("<i"), struct.Struct("<d"), struct.Struct("<dd")
_CONSTANTS = {b"N": None, b"T": True, b"F": False}
_CONTAINERS: dict[bytes, Any] = {b"[": list, b"(": tuple, b"<": set, b">": frozenset}
_DIGIT_BITS = 15
_MAX_COLLISIONS = 256


def decode(data: bytes, like: Any = ...) -> Any:
    """Decodes exactly one value, or raises ValueError.

    Members with colliding hashes make a set or a dict take quadratic time to build. So if the value will only be
    compared with `like`, it may have no more members than `like` has.
    """
    try:
        value, end = _Reader(data, len(data) if like is ... else _count_members(like)).read(0, 0)
    except (struct.error, TypeError) as error:
        raise ValueError(f"malformed value: {error}") from None
    if end != len(data):
        raise ValueError("malformed value: wrong length")
    return value


def _count_members(value: Any) -> int:
    if not isinstance(value, list | tuple | set | frozenset | dict):
        return 0
    inner = sum(map(_count_members, [*value, *value.values()] if isinstance(value, dict) else value))
    return inner if isinstance(value, list | tuple) else inner + len(value)


class _Reader:
    def __init__(self, data: bytes, members: int) -> None:
        self._data, self._members = data, members

    def read(self, at: int, depth: int) -> tuple[Any, int]:
        data = self._data
        tag = data[at : at + 1]
        at += 1
        if tag == b"i":
            return _INT.unpack_from(data, at)[0], at + 4
        if tag == b"g":
            return _DOUBLE.unpack_from(data, at)[0], at + 8
        if tag in _CONSTANTS:
            return _CONSTANTS[tag], at
        if tag == b"y":
            return complex(*_COMPLEX.unpack_from(data, at)), at + 16
        if depth > MAX_DEPTH:
            raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")
        items = []
        if tag == b"{":
            while data[at : at + 1] != b"0":
                item, at = self.read(at, depth + 1)
                items.append(item)
            return dict(zip(self._hashable(items[::2]), items[1::2], strict=True)), at + 1
        (count,) = _INT.unpack_from(data, at)
        at += 4
        if tag == b"l":
            magnitude = _join_digits(struct.unpack_from(f"<{abs(count)}H", data, at))
            return (-magnitude if count < 0 else magnitude), at + 2 * abs(count)
        if not 0 <= count <= len(data) - at:
            raise ValueError("malformed value: wrong length")
        if tag == b"u":
            return data[at : at + count].decode("utf-8", "surrogatepass"), at + count
        if tag == b"s":
            return data[at : at + count], at + count
        if tag not in _CONTAINERS:
            raise ValueError("malformed value: not plain data")
        for _ in range(count):
            item, at = self.read(at, depth + 1)
            items.append(item)
        return _CONTAINERS[tag](items if tag in b"[(" else self._hashable(items)), at

    def _hashable(self, members: list[Any]) -> list[Any]:
        self._members -= len(members)
        if self._members < 0:
            raise ValueError("more members than the expected value has")
        if len(members) > _MAX_COLLISIONS:
            hashes = sorted(map(hash, members))
            if any(map(operator.eq, hashes, hashes[_MAX_COLLISIONS:])):
                raise ValueError("too many members have one hash")
        return members


def _join_digits(digits: tuple[int, ...]) -> int:
    """Joins the digits by divide and conquer, since adding one digit at a time is quadratic."""
    if len(digits) <= 16:
        return sum(digit << (_DIGIT_BITS * place) for place, digit in enumerate(digits))
    half = len(digits) // 2
    return _join_digits(digits[:half]) + (_join_digits(digits[half:]) << (_DIGIT_BITS * half))
