"""On the host, /tmp is closed to a job. Python's own file functions reach the job's scratch space by that name."""

from __future__ import annotations

import builtins
import io
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

_WITH_ONE_PATH = (
    "access chdir chmod listdir listxattr lstat mkdir mkfifo open readlink remove rmdir scandir stat statvfs "
    "unlink utime"
)
_WITH_TWO_PATHS = "link rename replace symlink"


def install(scratch: str) -> None:
    # The box's own folder and its Python may really be below /tmp.
    real = tuple(f"{folder}/" for folder in (os.path.dirname(scratch), sys.prefix, sys.base_prefix))

    def redirect(path: Any) -> Any:
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if isinstance(name, str) and f"{name}/".startswith("/tmp/") and not f"{name}/".startswith(real):
            return scratch + name[len("/tmp") :]
        return path

    def call(function: Callable[..., Any], paths: int, /, *arguments: Any, **named: Any) -> Any:
        return function(*map(redirect, arguments[:paths]), *arguments[paths:], **named)

    for paths, names in ((1, _WITH_ONE_PATH), (2, _WITH_TWO_PATHS)):
        for name in names.split():
            if (original := getattr(os, name, None)) is None:
                continue
            setattr(os, name, replacement := partial(call, original, paths))
            for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in supporting:
                    supporting.add(replacement)
    builtins.open = io.open = partial(call, io.open, 1)
