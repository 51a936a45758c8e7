"""Starts programs that must not run as root: PostgreSQL refuses to, and bubblewrap would keep root's privileges."""

import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from evalplane import standalone
from evalplane.standalone.host.drop_root import closed_ancestor, user_exists

# Two users, so that a program that got out of its box would still not own the database.
SERVER_UID = 65534
BOX_UID = 65533

_DROP_ROOT = "import sys; sys.path.append(sys.argv.pop(1)); from standalone.host.drop_root import main; main()"


def start(command: Sequence[str | Path], uid: int, needs: Iterable[Path], **options: Any) -> "subprocess.Popen[bytes]":
    """Starts a command out of Ctrl-C's reach. Under root, it runs as `uid`, with access to the paths in `needs`."""
    if os.geteuid() == 0:
        hidden = sorted({path for path in needs if closed_ancestor(path, uid)})
        if hidden or not user_exists(uid):
            packages = Path(standalone.__file__).parent.parent
            command = [sys.executable, "-ISB", "-c", _DROP_ROOT, packages, str(uid), *hidden, "--", *command]
        else:
            options |= {"user": uid, "group": uid, "extra_groups": []}
    return subprocess.Popen(command, cwd="/", start_new_session=True, **options)


def hand_over(path: Path, uid: int) -> None:
    if os.geteuid() == 0 and user_exists(uid):
        os.chown(path, uid, uid)
