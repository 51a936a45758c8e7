"""The memory of a command and of all that it starts."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Sequence

import psutil


def peak_memory(command: Sequence[str], environment: dict[str, str]) -> int:
    """Returns the peak in bytes. A shared page is counted once."""
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        size = 0
        with contextlib.suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    size += member.memory_full_info().pss
        peak = max(peak, size)
        time.sleep(0.02)
    if process.returncode:
        sys.exit(f"{command} ended with {process.returncode}")
    return peak
