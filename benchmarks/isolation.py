"""Moves a benchmark that starts Ray into a network namespace with no route out."""

import os
import sys
from collections.abc import Sequence

from testkit import isolation


def enter_namespace(wrapper: Sequence[object], module: str) -> None:
    """Restarts the benchmark under `wrapper`. Returns only in the restarted process."""
    if not os.environ.get(isolation.MARK):
        command = [*map(str, wrapper), sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe(command[0], command, {**os.environ, isolation.MARK: "1"})
    isolation.check_isolated()
