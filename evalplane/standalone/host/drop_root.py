"""Runs a program as an unprivileged user, where root cannot simply switch to one.

usage: drop_root.py UID [PATH...] -- PROGRAM [ARGUMENT...]

Each PATH lies below a folder that the user may not enter, such as /root. In a private mount namespace that
folder is replaced by an empty one that holds only the PATHs. No permission on the host changes.
"""

from __future__ import annotations

import os
import stat
import sys
from pathlib import Path

from ..common import linux


def user_exists(uid: int) -> bool:
    """Whether the uid is mapped. It is not in a user namespace that maps only root, as `unshare -r` makes."""
    with open("/proc/self/uid_map") as file:
        ranges = [[int(number) for number in line.split()] for line in file]
    return any(first <= uid < first + count for first, _, count in ranges)


def closed_ancestor(path: Path, uid: int) -> Path | None:
    """Returns the topmost folder above `path` that `uid` may not enter."""
    for folder in reversed(path.parents):
        status = folder.stat()
        if not status.st_mode & (stat.S_IXUSR if status.st_uid == uid else stat.S_IXOTH):
            return folder
    return None


def _reveal(paths: list[Path], uid: int) -> None:
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("none", "/", "", linux.MS_REC | linux.MS_PRIVATE)
    handles = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for folder in {closed_ancestor(path, uid) for path in paths}:
        linux.mount("revealed", str(folder), "tmpfs", 0, "mode=755")
    mask = os.umask(0o022)
    for path, handle in handles.items():
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            if stat.S_ISDIR(os.fstat(handle).st_mode):
                path.mkdir()
            else:
                path.touch()
            linux.mount(f"/proc/self/fd/{handle}", str(path), "", linux.MS_BIND | linux.MS_REC)
    os.umask(mask)


def main() -> None:
    split = sys.argv.index("--")
    uid, paths, command = int(sys.argv[1]), sys.argv[2:split], sys.argv[split + 1 :]
    try:
        if user_exists(uid):
            _reveal([Path(path) for path in paths], uid)
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
        else:
            linux.enter_user_namespace(uid)
        os.execv(command[0], command)
    except OSError as error:
        needs = f" It needs {', '.join(paths)}: use a folder that every user may enter." if paths else ""
        sys.exit(f"cannot run {command[0]} as user {uid} ({error}).{needs}")
