"""Decodes LiveCodeBench's private tests, which are JSON wrapped in pickle, zlib and base64.

The pickle holds one string. This reader supports only the few opcodes that such a pickle needs, so it cannot load a
class or call a function. Unlike `pickle`, it streams the string, and never allocates a size that an opcode asks for.
"""

import binascii
import zlib
from collections.abc import Iterator

from evalplane.grading import BadInput, size_text
from evalplane.grading.contest import MAX_PACK_BYTES

_BLOCK = 1 << 20
# The size of each opcode's argument, in bytes.
_SKIPPED_OPCODES = {b"\x80": 1, b"\x95": 8, b"\x94": 0, b"q": 1, b"r": 4}  # PROTO, FRAME, MEMOIZE, BINPUT, LONG_BINPUT
_STRINGS = {b"\x8c": 1, b"X": 4, b"\x8d": 8, b"C": 1, b"B": 4, b"\x8e": 8}  # text and bytes, by the size of the length
_STOP = b"."
_MAX_SKIPPED_OPCODES = 4


def decode_private_tests(encoded: str, where: str) -> Iterator[bytes]:
    refusal = BadInput(f"{where}: the pickle holds something other than one string, so it is not loaded")
    stream = _ZlibStream(encoded, where)
    opcode = _next_opcode(stream)
    if opcode not in _STRINGS:
        raise refusal
    length = int.from_bytes(stream.read(_STRINGS[opcode]), "little")
    if length > MAX_PACK_BYTES:
        raise BadInput(
            f"{where}: the tests unpack to {size_text(length)}, over the limit of {size_text(MAX_PACK_BYTES)}"
        )
    for start in range(0, length, _BLOCK):
        yield stream.read(min(_BLOCK, length - start))
    if _next_opcode(stream) != _STOP or not stream.is_at_end():
        raise refusal


def _next_opcode(stream: "_ZlibStream") -> bytes:
    for _ in range(_MAX_SKIPPED_OPCODES):
        opcode = stream.read(1)
        if opcode not in _SKIPPED_OPCODES:
            break
        stream.read(_SKIPPED_OPCODES[opcode])
    return opcode


class _ZlibStream:
    def __init__(self, encoded: str, where: str) -> None:
        self._where = where
        self._inflater = zlib.decompressobj()
        try:
            packed = memoryview(binascii.a2b_base64(encoded))
        except ValueError as error:
            raise BadInput(f"{where}: neither JSON nor base64 ({error})") from None
        self._blocks = (packed[start : start + _BLOCK] for start in range(0, len(packed), _BLOCK))

    def read(self, length: int) -> bytes:
        data = self._read_up_to(length)
        if len(data) < length:
            raise BadInput(f"{self._where}: the data is cut short")
        return data

    def is_at_end(self) -> bool:
        """Tries to read past the end, which also makes zlib verify its checksum."""
        if self._read_up_to(1):
            return False
        if not self._inflater.eof:
            raise BadInput(f"{self._where}: the data is cut short")
        return True

    def _read_up_to(self, length: int) -> bytes:
        parts, inflater = [], self._inflater
        while length and not inflater.eof:
            packed = inflater.unconsumed_tail or next(self._blocks, b"")
            try:
                parts.append(inflater.decompress(packed, length))
            except zlib.error as error:
                raise BadInput(f"{self._where}: neither JSON nor valid zlib data in base64 ({error})") from None
            if not (packed or parts[-1]):
                break
            length -= len(parts[-1])
        return b"".join(parts)
