"""Turns what a program returned into bytes, at C speed wherever the value is plain data.

The encoding is `marshal` version 2: it has no back-references, so equal values of equal types give
equal bytes. The worker never hands these bytes to `marshal`; it has a decoder of its own.
"""

from __future__ import annotations

import hashlib
import marshal
import reprlib
import struct
import sys
from collections import UserDict, UserList, UserString
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from . import wire

_MARSHAL_VERSION = 2
_CHUNK = 4096
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NUMBERS = frozenset({bool, int, float})
_SET_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.items()))


class NotPlain(Exception):
    """The value holds something other than plain data. The argument says what."""


def encode(value: Any) -> bytes:
    return marshal.dumps(value, _MARSHAL_VERSION)


def describe(value: Any, whole_up_to: int = 0) -> tuple[int, bytes]:
    """The record for a value: its encoding if that is small, or at most `whole_up_to`, else its digest."""
    try:
        # marshal would write an array, or a numpy number, as its raw bytes.
        if "numpy" not in sys.modules and "array" not in sys.modules:
            try:
                return _describe_plain(value, wire.VALUE, whole_up_to)
            except ValueError:
                pass
        plain = to_plain(value)
        return _describe_plain(plain, wire.VALUE if type(plain) is type(value) else wire.CONVERTED, whole_up_to)
    except NotPlain as error:
        return wire.OPAQUE, str(error)[:200].encode("utf-8", "replace")
    except (RecursionError, ValueError):
        return wire.OPAQUE, b"a value that contains itself or is nested too deeply"


def _describe_plain(value: Any, kind: int, whole_up_to: int) -> tuple[int, bytes]:
    if not whole_up_to and type(value) in (list, tuple) and len(value) > _CHUNK:
        digest, size = _digest_in_chunks(value)
    else:
        encoded = marshal.dumps(value, _MARSHAL_VERSION)
        size = len(encoded)
        if size <= wire.INLINE_BYTES or size <= whole_up_to:
            return kind, encoded
        digest = hashlib.sha256(encoded).digest()
    return wire.DIGEST, wire.SUMMARY.pack(digest, size, 0.0) + preview(value).encode("utf-8", "replace")


def _digest_in_chunks(items: Sequence[Any]) -> tuple[bytes, int]:
    """Equal digests mean equal values. The whole encoding, which can be gigabytes, is never held."""
    digest = hashlib.sha256(b"\0" + type(items).__name__.encode())
    size = 0
    for start in range(0, len(items), _CHUNK):
        encoded = _encode_chunk(list(items[start : start + _CHUNK]))
        digest.update(len(encoded).to_bytes(8, "little"))
        digest.update(encoded)
        size += len(encoded)
    return digest.digest(), size


def _encode_chunk(chunk: list[Any]) -> bytes:
    """Writes 2 and 2.0 alike where that is exact, so that such answers need no second look."""
    if set(map(type, chunk)) <= _NUMBERS:
        try:
            doubles = struct.pack(f"{len(chunk)}d", *chunk)
        except (OverflowError, struct.error):
            return encode(chunk)
        if memoryview(doubles).cast("d").tolist() == chunk:
            return b"\0" + doubles
    return encode(chunk)


def to_plain(value: Any) -> Any:
    """The built-in value that `value` holds. A subclass's own `__eq__` has no part in it."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    for container in (list, tuple, set, frozenset):
        if issubclass(kind, container):
            items = container(container.__iter__(value))
            return items if set(map(type, items)) <= _SCALARS else container(map(to_plain, items))
    if issubclass(kind, dict):
        return {to_plain(key): to_plain(item) for key, item in dict.items(value)}
    if issubclass(kind, _SET_VIEWS):
        return set(map(to_plain, value))
    return to_plain(value.data) if issubclass(kind, (UserDict, UserList, UserString)) else _to_scalar(value)


def _to_scalar(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, int):
        return int.__int__(value)
    if issubclass(kind, float):
        return float.__float__(value)
    if issubclass(kind, complex):
        return complex(value.real, value.imag)
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, (bytes, bytearray)):
        return bytes(memoryview(value))
    if kind in (Fraction, Decimal):
        for convert in (int, float):
            try:
                if convert(value) == value:
                    return convert(value)
            except (ArithmeticError, ValueError):
                pass
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0 and type(value.item()) in _SCALARS:
        return value.item()
    raise NotPlain(f"an instance of {kind.__name__}")


class _Preview(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel = 4
        self.maxlist = self.maxtuple = self.maxset = self.maxfrozenset = self.maxdict = 24
        self.maxstring = self.maxlong = self.maxother = 400

    def repr_int(self, x: int, level: int) -> str:
        # Python refuses to print very long integers.
        if x.bit_length() > 10_000:
            return f"<an integer of {x.bit_length()} bits>"
        return super().repr_int(x, level)


def preview(value: Any) -> str:
    """A `repr` of plain data, cut to a readable length."""
    text = _Preview().repr(value)
    return text if len(text) <= 1000 else text[:997] + "..."
