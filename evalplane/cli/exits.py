"""Signals, errors and exit codes."""

import atexit
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from evalplane.domain.errors import BadInput, EvalplaneError
from evalplane.domain.garbage_collector import collect_rarely
from evalplane.domain.text import printable

OK, INCOMPLETE, BAD_INPUT = 0, 1, 2

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_THREAD_POOL_SECONDS = 1.0

_early_exit_codes: list[int] = []


class Interrupted(BaseException):
    """A signal stopped the command while no trial's work could be lost."""


class _Signals:
    """The first signal decides the exit code. Later ones must not cut the clean-up short."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._deferring = False
        self._cause: int | None = None

    def install(self) -> None:
        self.received, self._deferring = None, False
        for number in _SIGNALS:
            if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # nohup
                signal.signal(number, self._handle)

    def defer(self) -> None:
        """From now on, a signal raises nothing. The command polls `received` and shuts down cleanly."""
        self._deferring = True

    def stop_for(self, number: int) -> None:
        """Stops the command from another thread, as if it had received this signal."""
        self._cause = self._cause or number
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    @property
    def exit_code(self) -> int | None:
        return None if self.received is None else 128 + self.received

    def _handle(self, number: int, _: object) -> None:
        if self.received is None:
            self.received = self._cause or number
            if not self._deferring:
                raise Interrupted


signals = _Signals()


def complain(message: object) -> None:
    print(f"error: {printable(str(message), keep=chr(10))}", file=sys.stderr)


def exit_beside_threads(code: int = OK) -> NoReturn:
    """Exits without waiting for threads that cannot be stopped, such as a server's count of a run or a taskset's hook.

    After its exit handlers, Python unwinds such threads, which aborts the process if one is in Rust code, such as
    pydantic's. So `_last_exit_handler` ends the process before that.
    """
    _early_exit_codes.append(code)
    # Python waits for thread pools before it runs any exit handler.
    timer = threading.Timer(_THREAD_POOL_SECONDS, _last_exit_handler)
    timer.daemon = True
    timer.start()
    atexit.register(timer.cancel)
    sys.exit(code)


@atexit.register  # On import, since exit handlers run in reverse order.
def _last_exit_handler() -> None:
    if _early_exit_codes:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError):
                stream.flush()
        os._exit(_early_exit_codes[0])


def guarded(command: Callable[[], object]) -> int:
    """Runs a command, and turns user-facing errors into a message and an exit code."""
    signals.install()
    collect_rarely()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _notices():
            command()
    except Interrupted:
        if signals.received != signal.SIGPIPE:
            print("interrupted", file=sys.stderr)
        return signals.exit_code or INCOMPLETE
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (EvalplaneError, OSError) as error:
        complain(error)
        return signals.exit_code or (BAD_INPUT if isinstance(error, BadInput) else INCOMPLETE)
    return OK


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looks up sys.stderr each time, since the progress bar replaces it to keep itself below the messages.
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def _notices() -> Iterator[None]:
    logger, handler = logging.getLogger("evalplane"), _Notices()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
