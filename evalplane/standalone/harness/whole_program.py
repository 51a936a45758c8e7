"""Runs a program once, as `python solution.py` would, and returns its exit code, both streams and its files."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from typing import NoReturn

from ..common import linux
from ..runner import script
from ..runner.job import FILENAME, register_program


def run(
    source: str, stdin: str, files: dict[str, str], wanted: list[str], max_bytes: int
) -> tuple[int, bytes, bytes, dict[str, bytes], float]:
    """`files` are in base64. Returns at most `max_bytes` + 1 bytes in all, so that the caller can detect an excess."""
    for path, content in files.items():
        import binascii  # It loads zlib, whose mappings would slow every fork of the server.

        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            file.write(binascii.a2b_base64(content))
    streams = [_nameless_file() for _ in range(3)]
    os.pwrite(streams[0], stdin.encode("utf-8", "surrogatepass"), 0)
    gc.freeze()
    child = linux.fork_plainly()
    if not child:
        _run_as_main(source, streams)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _, status, usage = os.wait4(child, 0)
    room = max_bytes + 1

    def read(descriptor: int) -> bytes:
        nonlocal room
        data = os.pread(descriptor, min(room, os.fstat(descriptor).st_size), 0)
        room -= len(data)
        return data

    stdout, stderr, found = read(streams[1]), read(streams[2]), {}
    for path in wanted:
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
            try:
                found[path] = read(descriptor)
            finally:
                os.close(descriptor)
    return os.waitstatus_to_exitcode(status), stdout, stderr, found, usage.ru_utime + usage.ru_stime


def _nameless_file() -> int:
    descriptor = os.open(".stream", os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    os.unlink(".stream")
    return descriptor


def _run_as_main(source: str, streams: list[int]) -> NoReturn:
    code = 1
    try:
        for target, descriptor in enumerate(streams):
            os.dup2(descriptor, target)
        os.closerange(3, 32)
        main = sys.modules["__main__"] = script._main_module()
        register_program(main, source, "")
        sys.path.insert(0, os.getcwd())
        try:
            exec(compile(source, FILENAME, "exec", dont_inherit=True), vars(main))
            code = 0
        except SystemExit as exit_request:
            if isinstance(exit_request.code, int) or exit_request.code is None:
                code = exit_request.code or 0
            else:
                print(exit_request.code, file=sys.stderr)
        except BaseException as error:
            _print_traceback(error, source)
        script._shut_down()
        sys.stderr.flush()
    finally:
        os._exit(code & 0xFF)


def _print_traceback(error: BaseException, source: str) -> None:
    """Uses the interpreter's built-in printer, which needs no import but reads the source lines from the file."""
    with contextlib.suppress(OSError, ValueError), open(FILENAME, "x") as file:
        file.write(source)
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
    sys.excepthook(type(error), error, error.__traceback__)
