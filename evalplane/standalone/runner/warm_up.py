"""Prepares the fork server's memory, so that its jobs have fewer pages to copy.

A job has to copy each inherited page that it changes, and for a small program that is much of its time.
"""

from __future__ import annotations

import json
import marshal
import os
import sys
from types import ModuleType
from typing import Any

from . import job

_ROUNDS = 20  # Python specialises a function after a few calls.
_PROGRAM = "def add(x, y):\n    total = x + y\n    return total\n"
_SMALL_OBJECT_SIZES = range(32, 513, 16)  # Python's allocator has pools for each of these.
_FREE_RUN_BYTES, _MAX_FILLERS_FOR_EACH_SIZE = 8192, 5000
_EMPTY_BYTES_SIZE = sys.getsizeof(b"")

_fillers: list[object] = []


def fill_heap_gaps() -> None:
    """Fills the free blocks that imports leave all over the heap, so that a job's new objects share a few pages."""
    for size in _SMALL_OBJECT_SIZES:
        previous_address = run_bytes = 0
        for number in range(_MAX_FILLERS_FOR_EACH_SIZE):
            filler = bytes(size - _EMPTY_BYTES_SIZE) if size > _EMPTY_BYTES_SIZE else float(number)
            _fillers.append(filler)
            run_bytes = run_bytes + size if id(filler) == previous_address + size else 0
            previous_address = id(filler)
            if run_bytes >= _FREE_RUN_BYTES:
                break


def run_common_code(harnesses: list[ModuleType]) -> None:
    """Runs a job's code once, so that the interpreter specialises it and fills its caches before any fork."""
    reporter = job.Reporter(os.open(os.devnull, os.O_WRONLY))
    for _ in range(_ROUNDS):
        names: dict[str, Any] = {}
        exec(compile(_PROGRAM, job.FILENAME, "exec", dont_inherit=True), names)
        inputs = marshal.loads(job.encode([[1, 2], json.loads(b"[[1], [2]]")]))
        job.call_each(names["add"], None, inputs, {}, reporter)
        for harness in harnesses:
            if hasattr(harness, "warm_up"):
                harness.warm_up(names["add"])
    reporter.close()
