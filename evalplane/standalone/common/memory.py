"""Measures the memory of a changing set of processes. Pages that forked processes share count once."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import TypeVar

_Pid = TypeVar("_Pid", int, str)
_MAX_SAMPLES = 8
# The child of a `vfork` shows all of its parent's memory as its own, until it gets a core and starts its program.
_SECONDS_TO_SETTLE = 0.02


def shares_if_over(limit: int, resident: dict[_Pid, int], look_again: Callable[[], dict[_Pid, int]]) -> dict[_Pid, int]:
    """Returns each process's proportional share (PSS) if together they exceed `limit`, and otherwise nothing.

    Shares are slow to read, so they only confirm what the resident sizes suggest. When a process exits during a sample,
    its shared pages can be counted twice, so only the processes that survive the sample are added up.
    """
    shares: dict[_Pid, int] = {}
    for _ in range(_MAX_SAMPLES):
        if sum(resident.values()) <= limit:
            return {}
        shares = {pid: _share(pid, whole) for pid, whole in resident.items()}
        if sum(shares.values()) <= limit:
            return {}
        time.sleep(_SECONDS_TO_SETTLE)
        resident = look_again()
        lasting = {pid: min(share, resident[pid]) for pid, share in shares.items() if pid in resident}
        if sum(lasting.values()) > limit:
            return lasting
    return shares  # Passing memory on to ever new processes must not hide it.


def _share(pid: int | str, whole: int) -> int:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/smaps_rollup", "rb") as file:
        for line in file:
            if line.startswith(b"Pss:"):
                return int(line.split()[1]) << 10
    return whole
