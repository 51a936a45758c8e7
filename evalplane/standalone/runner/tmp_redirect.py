"""Redirects /tmp to the job's scratch space in Python's file functions, since the host's /tmp is closed to it."""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

_WITH_ONE_PATH = (
    "access chdir chmod listdir listxattr lstat mkdir mkfifo open readlink remove rmdir scandir stat statvfs "
    "unlink utime"
)
_WITH_TWO_PATHS = "link rename replace symlink"
_PATH_KEYWORDS = frozenset({"file", "path", "src", "dst"})


def install(scratch: str) -> None:
    # The box's own folder and its Python may really be below /tmp.
    real = tuple(f"{folder}/" for folder in (os.path.dirname(scratch), sys.prefix, sys.base_prefix))

    def redirect(path: Any) -> Any:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if isinstance(name, str) and f"{name}/".startswith("/tmp/") and not f"{name}/".startswith(real):
            return scratch + name[len("/tmp") :]
        return path

    def call(function: Callable[..., Any], paths: int, /, *arguments: Any, **named: Any) -> Any:
        for keyword in _PATH_KEYWORDS.intersection(named):
            named[keyword] = redirect(named[keyword])
        return function(*map(redirect, arguments[:paths]), *arguments[paths:], **named)

    def wrap(function: Callable[..., Any], paths: int) -> Any:
        """Like the built-in function, and unlike a `def`, the result does not become a method in a class."""
        return update_wrapper(partial(call, function, paths), function)

    for paths, names in ((1, _WITH_ONE_PATH), (2, _WITH_TWO_PATHS)):
        for name in names.split():
            original = getattr(os, name, None)
            if original is None:
                continue
            replacement = wrap(original, paths)
            setattr(os, name, replacement)
            for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in supporting:
                    supporting.add(replacement)
    builtins.open = io.open = wrap(io.open, 1)
    os.truncate = _truncate


def _truncate(path: Any, length: int) -> None:
    """The filter refuses `truncate` by name, since older versions of Landlock do not check it."""
    with open(path, "r+b", buffering=0, closefd=not isinstance(path, int)) as file:
        file.truncate(length)
