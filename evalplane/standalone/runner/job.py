"""Loads one program, calls it on each input, and encodes the results. This shares the program's process, so the
worker trusts none of it.

The encoding is `marshal` version 2, which has no back-references, so equal values of equal types give equal bytes.
The worker never passes these bytes to `marshal`; it has a decoder of its own.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import hashlib
import json
import marshal
import os
import random
import reprlib
import struct
import sys
import types
from collections import UserDict, UserList, UserString
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from time import monotonic, process_time
from typing import Any

from . import wire

FILENAME = "solution.py"
PROGRAM_PATH = f"{os.environ.get('HOME')}/{FILENAME}"  # A job's home is its working folder.
_MESSAGE_LENGTH = 500
_VIOLATIONS = {
    errno.ENOSPC: "over the disk limit",
    errno.EFBIG: "over the disk limit",
    errno.EAGAIN: "over the process limit",
    errno.ENETDOWN: "tried to use the network",
}
_VIEWS: dict[str, Callable[[Any], Any]] = {
    "set": set,
    "list": lambda value: list(value) if isinstance(value, tuple) else value,
    "presence": lambda value: value if isinstance(value, bool) else value is not None,
}

_MARSHAL_VERSION = 2
_CHUNK = 4096
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_NUMBERS = frozenset({bool, int, float})
_SET_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.items()))

program: tuple[types.ModuleType, str, str] | None = None  # the loaded program's module, source and preamble


class Reporter:
    clock_slack = 0.0001

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._cpu, self._stale_at = 0.0, 0.0

    def clock(self) -> float:
        """Returns the CPU time. It is cached briefly, since the system call costs more than many tests do."""
        now = monotonic()
        if now > self._stale_at:
            self._cpu, self._stale_at = process_time(), now + self.clock_slack
        return self._cpu

    def send(self, kind: int, payload: bytes = b"", seconds: float = 0.0) -> None:
        """Writes a record without buffering, since the next call may never return."""
        if os.getpid() != self._pid:
            os._exit(0)  # A process that the program forked has returned into our code.
        self.write(wire.RECORD.pack(kind, len(payload), seconds) + payload)

    def write(self, data: bytes) -> None:
        written = os.write(self._descriptor, data)
        while written < len(data):
            written += os.write(self._descriptor, memoryview(data)[written:])

    def close(self) -> None:
        os.close(self._descriptor)

    def fail(self, kind: int, message: str) -> None:
        self.send(kind, message[:_MESSAGE_LENGTH].encode("utf-8", "backslashreplace"))


def preload(names: list[str], reporter: Reporter) -> None:
    """Imports modules before the time limit starts. Errors are ignored: the program's own import will raise them."""
    for name in names:
        package, _, member = name.rpartition(".")
        with contextlib.suppress(Exception):
            __import__(package or member, fromlist=[member] if package else [])
    random.seed(0)
    reporter.send(wire.PRELOADED)


def run(request: bytes | memoryview, reporter: Reporter) -> None:
    source, entry_point, view, arguments, count, fetch = marshal.loads(request)
    try:
        gc.disable()
        inputs = marshal.loads(arguments)[:count]
        gc.freeze()
        gc.enable()
        function = _load(source, entry_point, reporter)
        if function is not None:
            reporter.send(wire.LOADED)
            call_each(function, _VIEWS.get(view), inputs, fetch, reporter)
    except BaseException as error:
        reporter.fail(*explain(error))
    _flush()


def run_fed(request: dict[str, Any], inputs: Iterable[int], reporter: Reporter) -> None:
    """Like `run`, but each input arrives as a file with one JSON argument per line. Only one is held in memory."""
    try:
        function = _load(request["source"], request["entry_point"], reporter, request["preamble"], request["owner"])
        if function is not None:
            reporter.send(wire.LOADED)
            call_each(function, _VIEWS.get(request["view"]), _arguments(inputs), request["fetch"], reporter)
    except BaseException as error:
        reporter.fail(*explain(error))
    _flush()


def _arguments(inputs: Iterable[int]) -> Iterator[list[Any]]:
    for descriptor in inputs:
        with open(descriptor, "rb") as file:
            arguments = [json.loads(line) for line in file if not line.isspace()]
        yield arguments


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def prepare(source: str, preamble: str, module: types.ModuleType, reporter: Reporter) -> types.CodeType | None:
    """Runs the preamble and compiles the program separately, which keeps its line numbers and `__future__` imports."""
    sys.modules[module.__name__] = module
    register_program(module, source, preamble)
    if preamble:
        exec(preamble, module.__dict__)
    try:
        return compile(source, FILENAME, "exec", dont_inherit=True)
    except SyntaxError as error:
        line = f" (line {error.lineno})" if error.lineno else ""
        reporter.fail(wire.NOT_COMPILED, f"{type(error).__name__}: {error.msg}{line}")
    except (ValueError, RecursionError, MemoryError, OverflowError) as error:
        reporter.fail(wire.NOT_COMPILED, f"{type(error).__name__}: {error}")
    return None


def register_program(module: types.ModuleType, source: str, preamble: str) -> None:
    """Lets `inspect`, `traceback` and spawned processes find the source."""
    global program  # noqa: PLW0603
    program = module, source, preamble
    module.__file__ = PROGRAM_PATH
    save_program()


def save_program() -> None:
    """Writes the source to disk if the program may open its own file. A write costs more than many tests do."""
    if program and ("__file__" in program[1] or "argv" in program[1]):
        with contextlib.suppress(OSError, ValueError), open(PROGRAM_PATH, "w", encoding="utf-8") as file:
            file.write(program[1])


def _load(
    source: str, entry_point: str, reporter: Reporter, preamble: str = "", owner: str = ""
) -> Callable[..., Any] | None:
    module = types.ModuleType("solution")
    code = prepare(source, preamble, module, reporter)
    if code is None:
        return None
    exec(code, module.__dict__)
    function: Callable[..., Any] | None
    if owner:
        function = getattr(module.__dict__[owner](), entry_point, None) if owner in module.__dict__ else None
    else:
        function = module.__dict__.get(entry_point)
    if function is None:
        reporter.fail(wire.RAISED, f"the program does not define {owner}{'.' if owner else ''}{entry_point}")
    return function


def call_each(
    function: Callable[..., Any],
    view: Callable[[Any], Any] | None,
    inputs: Iterable[Any],
    fetch: dict[int, int],
    reporter: Reporter,
) -> None:
    clock = reporter.clock
    for index, arguments in enumerate(inputs):
        started = clock()
        value = function(*arguments)
        if view:
            value = view(value)
        returned = clock()
        kind, payload = describe(value, fetch.get(index, 0))
        del value  # Freeing a large value takes time, which must not be charged to the next call.
        if kind == wire.DIGEST:
            digest, size, _ = wire.SUMMARY.unpack_from(payload)
            payload = wire.SUMMARY.pack(digest, size, clock() - returned) + payload[wire.SUMMARY.size :]
        reporter.send(kind, payload, returned - started)


def explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, MemoryError):
        error.__traceback__ = None  # Its frames hold the memory.
        return wire.OUT_OF_MEMORY, ""
    if isinstance(error, OSError):
        cause = getattr(error, "reason", error)  # urllib wraps the socket's error.
        number = errno.ENETDOWN if type(cause).__name__ == "gaierror" else getattr(cause, "errno", None)
        if number == errno.ENOMEM:
            return wire.OUT_OF_MEMORY, ""
        if number in _VIOLATIONS:
            return wire.VIOLATED, _VIOLATIONS[number]
    try:
        text = str(error)[: _MESSAGE_LENGTH - 100]
    except BaseException:
        text = ""
    if isinstance(error, RuntimeError) and text == "can't start new thread":
        return wire.VIOLATED, _VIOLATIONS[errno.EAGAIN]
    line = ""
    frame = error.__traceback__
    while frame:
        if frame.tb_frame.f_code.co_filename == FILENAME:
            line = f" (line {frame.tb_lineno})"
        frame = frame.tb_next
    return wire.RAISED, f"{type(error).__name__}{': ' if text else ''}{text}{line}"


class NotPlain(Exception):
    """The value holds something other than plain data. The argument says what."""


def encode(value: Any) -> bytes:
    return marshal.dumps(value, _MARSHAL_VERSION)


def describe(value: Any, whole_up_to: int = 0) -> tuple[int, bytes]:
    """Returns a value's record: its encoding if that is small or within `whole_up_to`, and otherwise its digest."""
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
    elif not whole_up_to and type(value) is str and len(value) > wire.INLINE_BYTES and value.isascii():
        digest, size = _digest_text(value)
    else:
        encoded = marshal.dumps(value, _MARSHAL_VERSION)
        size = len(encoded)
        if size <= wire.INLINE_BYTES or size <= whole_up_to:
            return kind, encoded
        digest = hashlib.sha256(encoded).digest()
    return wire.DIGEST, wire.SUMMARY.pack(digest, size, 0.0) + preview(value).encode("utf-8", "replace")


def _digest_in_chunks(items: Sequence[Any]) -> tuple[bytes, int]:
    """Hashes a long sequence without building its whole encoding, which can take gigabytes."""
    digest = hashlib.sha256(b"\0" + type(items).__name__.encode())
    size = 0
    for start in range(0, len(items), _CHUNK):
        encoded = _encode_chunk(list(items[start : start + _CHUNK]))
        digest.update(len(encoded).to_bytes(8, "little"))
        digest.update(encoded)
        size += len(encoded)
    return digest.digest(), size


def _digest_text(text: str) -> tuple[bytes, int]:
    """Hashes the encoding of ASCII text without building it, which would copy the text twice."""
    head = b"u" + len(text).to_bytes(4, "little")
    digest = hashlib.sha256(head)
    for start in range(0, len(text), wire.INLINE_BYTES):
        digest.update(text[start : start + wire.INLINE_BYTES].encode())
    return digest.digest(), len(head) + len(text)


def _encode_chunk(chunk: list[Any]) -> bytes:
    """Encodes 2 and 2.0 alike where that is exact, so that the worker need not fetch such values to compare them."""
    if set(map(type, chunk)) <= _NUMBERS:
        try:
            doubles = struct.pack(f"{len(chunk)}d", *chunk)
        except (OverflowError, struct.error):
            return encode(chunk)
        if memoryview(doubles).cast("d").tolist() == chunk:
            return b"\0" + doubles
    return encode(chunk)


def to_plain(value: Any) -> Any:
    """Converts a value to built-in types, so that a subclass's own `__eq__` cannot affect the comparison."""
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
    """Returns a `repr` of plain data, cut to a readable length."""
    text = _Preview().repr(value)
    return text if len(text) <= 1000 else text[:997] + "..."
