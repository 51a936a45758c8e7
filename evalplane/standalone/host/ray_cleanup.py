"""Cleans up after a private Ray when the command that started it ends, even by `kill -9`.

usage: ray_cleanup.py FOLDER, with a pipe from that command as standard input.

Ray's agents outlive it by a minute. They are recognised by their HOME, which is FOLDER. A process whose title has
overwritten its environment is recognised by its open log file in FOLDER.
"""

import contextlib
import os
import shutil
import signal
import sys


def _belongs_to_ray(pid: str, folder: str) -> bool:
    with open(f"/proc/{pid}/environ", "rb") as environment:
        has_the_home = os.fsencode(f"HOME={folder}") in environment.read().split(b"\0")
    with open(f"/proc/{pid}/cmdline", "rb") as title:
        if has_the_home or not title.read().startswith(b"ray::"):
            return has_the_home
    files = (os.path.realpath(f"/proc/{pid}/fd/{number}") for number in os.listdir(f"/proc/{pid}/fd"))
    return any(file.startswith(f"{folder}/") for file in files)


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A batch system signals every process of a job.
    sys.stdin.buffer.read()
    for _ in range(2):  # A process may have started another just before it was killed.
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if _belongs_to_ray(pid, folder):
                    os.kill(int(pid), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
