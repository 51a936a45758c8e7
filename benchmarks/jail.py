"""Runs a command where a kubelet can do no harm. Anywhere else, one changes machine-wide kernel settings.

The jail has network, mount, process and cgroup namespaces of its own, no link to the outside, and a read-only
/proc/sys and /sys. Every process in it ends with the command.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

_MARK = "EVALPLANE_JAIL"
_CGROUPS = Path("/sys/fs/cgroup")
_PREFIX = "evalplane-jail-"
_NAMESPACES = "--net --mount --pid --cgroup --ipc --uts --fork --kill-child --mount-proc"
_PRIVATE_FOLDERS = ("/run", "/var/lib", "/var/log", "/var/tmp")


def why_not() -> str | None:
    if os.geteuid():
        return "the jail needs root"
    missing = [name for name in ("unshare", "setpriv", "ip", "catatonit") if not shutil.which(name)]
    if missing:
        return f"the jail needs {', '.join(missing)}"
    if "memory" not in _hierarchies():
        return "the jail needs cgroups v1"
    return None


def scratch() -> Path | None:
    """The jail's own folder, if this process is inside one."""
    return Path(os.environ[_MARK]) if _MARK in os.environ else None


def check_inside() -> None:
    if not scratch() or os.access("/proc/sys/vm/overcommit_memory", os.W_OK):
        sys.exit("this must run in the jail, and /proc/sys is writable here")


def run(command: Sequence[object], folder: Path) -> int:
    """Runs the command in the jail. The empty `folder` receives what the command writes to /var and /etc."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with _own_cgroups() as cgroups:

        def join() -> None:
            for cgroup in cgroups:
                (cgroup / "cgroup.procs").write_text("0")

        wrapper = ["setpriv", "--pdeathsig", "KILL", "unshare", *_NAMESPACES.split(), sys.executable, __file__]
        environment = {**os.environ, _MARK: str(folder)}
        with subprocess.Popen([*wrapper, *map(str, command)], env=environment, preexec_fn=join) as jail:  # noqa: PLW1509
            try:
                return jail.wait()
            finally:
                jail.kill()


def _hierarchies() -> dict[str, str]:
    """This process's cgroup in each hierarchy, by controllers. That of version 2 has none."""
    return dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())


def _mount_point(controllers: str) -> Path:
    return _CGROUPS / (controllers.removeprefix("name=") or "unified")


@contextlib.contextmanager
def _own_cgroups() -> Iterator[list[Path]]:
    parents = [_mount_point(controllers) / path.lstrip("/") for controllers, path in _hierarchies().items()]
    cgroups = [parent / f"{_PREFIX}{os.getpid()}" for parent in parents if parent.is_dir()]
    try:
        for cgroup in cgroups:
            for earlier in cgroup.parent.glob(f"{_PREFIX}*"):
                if not Path("/proc", earlier.name.removeprefix(_PREFIX)).exists():
                    _remove(earlier)
            cgroup.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (cgroup / name).exists():
                    (cgroup / name).write_text((cgroup.parent / name).read_text())
        yield cgroups
    finally:
        for cgroup in cgroups:
            _remove(cgroup)


def _remove(cgroup: Path) -> None:
    """Removes a cgroup, whose processes may still be exiting."""
    deadline = time.monotonic() + 20
    while cgroup.exists() and time.monotonic() < deadline:
        try:
            for folder, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(folder)
        except OSError:
            time.sleep(0.1)


def mount(*arguments: object) -> None:
    subprocess.run(["mount", "--no-mtab", *map(str, arguments)], check=True)


def _furnish(folder: Path) -> None:
    hierarchies = [controllers for controllers in _hierarchies() if _mount_point(controllers).is_dir()]
    # A fresh sysfs shows this namespace's interfaces. Only the mount is made read-only, never the file system.
    (folder / "sys").mkdir()
    mount("-t", "sysfs", "sysfs", folder / "sys")
    subprocess.run(["umount", "--no-mtab", "--recursive", _CGROUPS], check=True)
    mount("--move", folder / "sys", "/sys")
    mount("-o", "remount,bind,ro", "/sys")
    mount("-t", "tmpfs", "tmpfs", _CGROUPS)
    for controllers in hierarchies:
        _mount_point(controllers).mkdir()
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        mount(*(["-t", "cgroup", "-o", options] if controllers else ["-t", "cgroup2"]), "x", _mount_point(controllers))
    for part in ("/proc/sys", "/proc/sys/net"):  # The second belongs to the jail's network, and stays writable.
        mount("--bind", part, part)
    mount("-o", "remount,bind,ro", "/proc/sys")
    for place in _PRIVATE_FOLDERS:
        private = folder / "private" / place.lstrip("/")
        private.mkdir(parents=True)
        mount("--bind", private, place)
    for place in ("etc", "opt"):
        upper, work = folder / "private" / place, folder / "private" / f"{place}-work"
        upper.mkdir()
        work.mkdir()
        if not any(ours.is_relative_to(f"/{place}") for ours in (folder, Path.cwd())):
            mount("-t", "overlay", "-o", f"lowerdir=/{place},upperdir={upper},workdir={work}", "overlay", f"/{place}")
    mount("--make-rshared", "/")
    socket.sethostname("jail")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


if __name__ == "__main__":
    if os.getpid() != 1:
        sys.exit("this is the jail's first process: see run()")
    _furnish(Path(os.environ[_MARK]))
    check_inside()
    os.execvp("catatonit", ["catatonit", "--", *sys.argv[1:]])
