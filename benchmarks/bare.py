"""The CPU time that programs need by themselves: no sandbox, no comparison, no record.

As a script it imports only the standard library, and runs on the boxes' Python.
"""

import contextlib
import marshal
import os
import resource
import signal
import sys
import time
from typing import Any

MEMORY = 4 << 30


class _OutOfTime(BaseException):
    pass


def _stop(*_: object) -> None:
    raise _OutOfTime


def _run(source: str, entry_point: str, packed: bytes, timed_from: int, seconds: float) -> float:
    """Returns CPU time, without reading the inputs. Tests from `timed_from` on share `seconds`."""
    inputs = marshal.loads(packed)
    signal.signal(signal.SIGPROF, _stop)
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    started = time.process_time()
    with contextlib.suppress(BaseException):
        names: dict[str, Any] = {"__name__": "solution"}
        signal.setitimer(signal.ITIMER_PROF, seconds if timed_from < 0 else 0)
        exec(source, names)
        for case, arguments in enumerate(inputs):
            if case == timed_from:
                signal.setitimer(signal.ITIMER_PROF, seconds)
            names[entry_point](*arguments)
    signal.setitimer(signal.ITIMER_PROF, 0)
    return time.process_time() - started


def _in_a_child(suite: tuple[Any, ...]) -> float:
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        os.write(writing, repr(_run(*suite)).encode())
        os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        said = pipe.read()
    usage = os.wait4(child, 0)[2]
    return float(said) if said else usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    import bisect, collections, functools, heapq, itertools, math, re, string, typing  # noqa: E401, F401, I001

    with open(sys.argv[1], "rb") as programs, contextlib.suppress(EOFError):
        while True:
            print(sum(map(_in_a_child, marshal.load(programs))), flush=True)
