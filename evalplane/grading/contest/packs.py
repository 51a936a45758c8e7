"""A pack holds all of a task's tests in one file, and allows reading any single test.

The layout is MAGIC, each test's input and output, the two sizes of each test, and the number of tests. It is not
compressed: a compressor's output changes with its version, and a task's digest must not.
"""

import base64
import codecs
import hashlib
import itertools
import os
import struct
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, NamedTuple

from evalplane.domain.errors import BadInput
from evalplane.domain.text import size_text

MAX_TESTS = 100_000
MAX_TEST_BYTES = 256 << 20
MAX_PACK_BYTES = 1 << 30

_MAGIC = b"evalplane tests 1\n"
_SIZES, _COUNT = struct.Struct("<II"), struct.Struct("<I")
# A pack up to this size is stored inside its task, which saves a request.
_INLINE_BYTES = 16 << 10


class IOPair(NamedTuple):
    input: bytes
    output: bytes


class Packed(NamedTuple):
    digest: str
    tests: int
    size: int
    inline: str  # base64, or empty if the pack is a file that is named by its digest


def write_pack(pairs: Iterable[IOPair], folder: Path, where: str) -> Packed:
    with ExitStack() as stack:
        writer = _Writer(folder, stack)
        writer.write(_MAGIC)
        sizes = []
        for pair in pairs:
            sizes.append(_SIZES.pack(*map(len, pair)))
            for part in pair:
                writer.write(part)
            if len(sizes) > MAX_TESTS or writer.size > MAX_PACK_BYTES:
                raise BadInput(f"{where}: a task may have {MAX_TESTS:,} tests, of {size_text(MAX_PACK_BYTES)} in all")
        if not sizes:
            raise BadInput(f"{where}: the task has no tests, and needs at least one")
        writer.write(b"".join([*sizes, _COUNT.pack(len(sizes))]))
        return writer.finish(len(sizes))


def pack_inline(pairs: Sequence[IOPair]) -> Packed:
    """Builds an inline pack of any size, for tests that are already in memory."""
    sizes = (_SIZES.pack(*map(len, pair)) for pair in pairs)
    data = b"".join([_MAGIC, *itertools.chain.from_iterable(pairs), *sizes, _COUNT.pack(len(pairs))])
    return Packed(hashlib.sha256(data).hexdigest(), len(pairs), len(data), base64.b64encode(data).decode())


def _without_bom_and_crlf(text: bytes) -> bytes:
    """A BOM and CRLF only reflect how a file was saved. They are removed on reading, so task digests stay the same."""
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


class _Writer:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._stack = folder, stack
        self._digest, self._buffer = hashlib.sha256(), b""
        self._file: IO[bytes] | None = None
        self.size = 0

    def write(self, data: bytes) -> None:
        self._digest.update(data)
        self.size += len(data)
        if self.size <= _INLINE_BYTES:
            self._buffer += data
            return
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            scratch = self._stack.enter_context(tempfile.TemporaryDirectory(dir=self._folder, prefix="."))
            self._file = self._stack.enter_context(Path(scratch, "pack").open("wb"))  # noqa: SIM115
            self._file.write(self._buffer)
        self._file.write(data)

    def finish(self, tests: int) -> Packed:
        digest = self._digest.hexdigest()
        if self._file is None:
            return Packed(digest, tests, self.size, base64.b64encode(self._buffer).decode())
        self._file.close()
        os.replace(self._file.name, self._folder / digest)
        return Packed(digest, tests, self.size, "")


class PackReader:
    """Reads a pack whose digest has been checked."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        end = file.seek(-_COUNT.size, os.SEEK_END)
        (count,) = _COUNT.unpack(file.read(_COUNT.size))
        file.seek(end - count * _SIZES.size)
        self.sizes: list[tuple[int, int]] = list(_SIZES.iter_unpack(file.read(count * _SIZES.size)))
        self._starts = list(itertools.accumulate(map(sum, self.sizes), initial=len(_MAGIC)))

    def input(self, test: int, max_size: int = MAX_PACK_BYTES) -> bytes:
        self._file.seek(self._starts[test])
        return _without_bom_and_crlf(self._file.read(min(self.sizes[test][0], max_size)))

    def output(self, test: int, max_size: int = MAX_PACK_BYTES) -> bytes:
        self._file.seek(self._starts[test] + self.sizes[test][0])
        return _without_bom_and_crlf(self._file.read(min(self.sizes[test][1], max_size)))
