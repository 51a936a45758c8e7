"""Landlock (Linux 5.13): closes the host's files to a process, and other processes to its /proc and ptrace."""

from __future__ import annotations

import contextlib
import os
import posix
import stat
import struct
from collections.abc import Iterable

from . import linux

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_RIGHTS_BY_VERSION = {1: 13, 2: 14}  # Later ones have 15 that matter here.
_SCOPES_SINCE, _SOCKETS_AND_SIGNALS = 6, 3


def version() -> int:
    """Returns Landlock's ABI version, or 0 if it is missing or turned off."""
    try:
        return linux.call(_CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def restrict(abi: int, readable: Iterable[str], writable: Iterable[str]) -> None:
    everything = (1 << _RIGHTS_BY_VERSION.get(abi, 15)) - 1
    handled = struct.pack("<QQQ", everything, 0, _SOCKETS_AND_SIGNALS if abi >= _SCOPES_SINCE else 0)
    ruleset = linux.call(_CREATE_RULESET, handled, len(handled), 0)
    for paths, rights in ((readable, _EXECUTE | _READ_FILE | _READ_FOLDER), (writable, everything)):
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                place = posix.open(path, os.O_PATH)  # `os.open` may redirect /tmp.
                fitting = rights if stat.S_ISDIR(os.fstat(place).st_mode) else rights & _FOR_FILES
                linux.call(_ADD_RULE, ruleset, 1, struct.pack("<Qi", fitting, place), 0)
                os.close(place)
    linux.call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
