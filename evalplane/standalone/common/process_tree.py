"""Finds and ends the descendants of a subreaper, where no pid namespace holds them."""

from __future__ import annotations

import contextlib
import os
import signal

_ALL_CHILDREN = 0x4000_0000  # __WALL
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def every_process() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


def _tasks(pid: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []


def _parent(pid: str) -> str | None:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 2)
    return fields[1].decode() if fields else None


def descendants(deep: bool = True) -> list[str]:
    """Returns this process's descendants, parents first. One that is reparented meanwhile can be missed."""
    by_parent: dict[str | None, list[str]] = {}
    for pid in () if _LISTS_CHILDREN else every_process():
        by_parent.setdefault(_parent(pid), []).append(pid)
    found = [str(os.getpid())]
    for pid in found:
        if _LISTS_CHILDREN:
            lists = (_read(f"/proc/{pid}/task/{task}/children").decode() for task in _tasks(pid))
            found += " ".join(lists).split()
        else:
            found += by_parent.pop(pid, [])
        if not deep:
            break
    return list(dict.fromkeys(found[1:]))


def count_tasks(pids: list[str]) -> int:
    return sum(len(_tasks(pid)) for pid in pids)


def is_descendant(task: int) -> bool:
    own, pid = str(os.getpid()), _parent(str(task))
    while pid not in (own, "0", None):
        pid = _parent(str(pid))
    return pid == own


def has_children() -> bool:
    """Whether any child is alive. Reaps those that have ended."""
    try:
        while os.waitpid(-1, os.WNOHANG | _ALL_CHILDREN)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def end_all(at_once: bool = False) -> None:
    """Kills all descendants, one generation at a time, since only an unreaped child's pid cannot be reused. `at_once`
    signals every process, and needs a pid namespace of our own."""
    while has_children():
        targets = [-1] if at_once else list(map(int, descendants(deep=False)))
        for target in targets:
            with contextlib.suppress(ProcessLookupError):
                os.kill(target, signal.SIGKILL)
        for target in targets:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(target, _ALL_CHILDREN)
