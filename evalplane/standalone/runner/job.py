"""Loads one program and calls it on each input. This shares a process with the program, and is not trusted."""

from __future__ import annotations

import contextlib
import errno
import gc
import json
import marshal
import os
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from time import monotonic, process_time
from typing import Any

from . import compatibility, wire
from .encoding import describe

FILENAME = compatibility.FILENAME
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


class Reporter:
    clock_slack = 0.0001

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._pid = os.getpid()
        self._cpu, self._stale_at = 0.0, 0.0

    def clock(self) -> float:
        """CPU time. Reading it is a system call, which costs more than many tests. Reading the wall's clock is none."""
        if (now := monotonic()) > self._stale_at:
            self._cpu, self._stale_at = process_time(), now + self.clock_slack
        return self._cpu

    def send(self, kind: int, payload: bytes = b"", seconds: float = 0.0) -> None:
        """Writes at once: the next call may never return."""
        if os.getpid() != self._pid:
            os._exit(0)  # A copy that the program forked has wandered back here.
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
    """Before the program, and its time limits. It meets an error itself, if it gets as far as that import."""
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
    """Each input is a file with one JSON argument to a line. Only the one at hand is in memory."""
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
    """The preamble is compiled apart, so that line numbers and `from __future__` are the program's own."""
    sys.modules[module.__name__] = module
    compatibility.register_program(module, source, preamble)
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


def _load(
    source: str, entry_point: str, reporter: Reporter, preamble: str = "", owner: str = ""
) -> Callable[..., Any] | None:
    module = types.ModuleType("solution")
    if (code := prepare(source, preamble, module, reporter)) is None:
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
        del value  # Freeing a large value takes time, which must not fall on the next call.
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
