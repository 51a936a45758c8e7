"""Confines jobs without privileges or namespaces: in a container, under gVisor, or on the host.

A job then runs as the same user as its server. So a seccomp filter protects the server, which cleans up afterwards.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import resource
import signal
import stat
from collections.abc import Callable
from functools import partial
from typing import Any

from ..common import landlock, linux, process_tree, scratch, seccomp, seccomp_notify
from ..common.seccomp_notify import NotifyHandler
from . import kept_modules, outbox, tmp_redirect, wire
from .confinement import Confinement, JobLimits, Meter, ScratchSpace, process_limit_is_own
from .contention import Contention

_NOTIFY_DESCRIPTOR = 5
_SYSTEM_MOUNTS = ("proc", "sysfs", "devpts", "cgroup", "cgroup2", "mqueue")


class _SharedUser(Confinement):
    def __init__(self, folders: list[str]) -> None:
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
        linux.prctl(linux.PR_SET_DUMPABLE, 0)  # Its memory and its streams are then closed to its own user.
        # Descriptors in transit count for all boxes of a user together, and against the sender's limit of open files.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        kept_modules.keep_modules()
        self.scratch_space = ScratchSpace(folders[0], is_own=False)
        self._folders = {folder: os.stat(folder) for folder in folders}
        self._notify_handler: NotifyHandler | None = None
        self._uses_notify = False
        self._filter: seccomp.Filter | None = None

    def _choose_filter(self, rules: seccomp.SharedUserRules, may_notify: bool) -> None:
        machine = os.uname().machine
        self._filter = seccomp.Filter(machine, rules._replace(uses_notify=True))
        self._uses_notify = may_notify and seccomp_notify.is_possible(self._filter)
        if not self._uses_notify:
            self._filter = seccomp.Filter(machine, rules)

    def abilities(self) -> dict[str, Any]:
        return {**super().abilities(), "notify": self._uses_notify}

    def fork(self, limits: JobLimits) -> int:
        if self._uses_notify:
            self._notify_handler = NotifyHandler(self.members, limits.processes, self.scratch_space.folder)
        child = linux.fork_plainly()
        if child and self._notify_handler:
            os.close(self._notify_handler.job_end)
        return child

    def descriptors(self) -> dict[int, int]:
        return {_NOTIFY_DESCRIPTOR: self._notify_handler.job_end} if self._notify_handler else {}

    def enter(self, limits: JobLimits, largest_file: int) -> None:
        os.setsid()
        linux.prctl(linux.PR_SET_DUMPABLE, 1)
        linux.prctl(linux.PR_SET_CHILD_SUBREAPER, bool(self._filter))
        os.chdir(self.scratch_space.folder)
        self._restrict(limits)
        if self._filter and self._notify_handler:  # This sends a descriptor, so it must precede the limits.
            NotifyHandler.submit(self._filter, _NOTIFY_DESCRIPTOR)
        self._set_limits(limits)
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
        if self._filter and not self._notify_handler:
            linux.install_filter(self._filter.address)

    def _restrict(self, limits: JobLimits) -> None:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        self._raise_oom_score()

    def watched(self) -> list[int]:
        return self._notify_handler.watched if self._notify_handler else []

    def handle_notifications(self) -> None:
        if self._notify_handler:
            self._notify_handler.handle_notifications()

    def is_over_disk(self, members: list[str], limits: JobLimits) -> bool:
        return scratch.is_over(self._folders, members, limits.disk)

    def clear(self, limits: JobLimits) -> int:
        if self._notify_handler:
            self._notify_handler.close()
        is_flood = process_tree.has_children() and process_tree.count_tasks(self.members()) >= limits.processes
        self._end_all()
        try:
            usage = self._empty()
        except OSError:  # Keep the verdict: a job must not be able to cause an infrastructure error.
            usage, self.is_dirty = scratch.DiskUsage(), True
        return wire.PROCESS_BREACH if is_flood else wire.DISK_BREACH if usage.exceeds(limits.disk) else wire.NO_BREACH

    def _end_all(self) -> None:
        raise NotImplementedError

    def _empty(self) -> scratch.DiskUsage:
        files = size = 0
        for folder, before in self._folders.items():
            if before.st_uid == os.geteuid():
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder)  # Without Landlock, a job can remove it.
                os.chmod(folder, stat.S_IMODE(before.st_mode))
            usage = scratch.empty(folder)
            files, size = files + usage.files, size + usage.size
        return scratch.DiskUsage(files, size)


class InBox(_SharedUser):
    """Confinement in a container or pod that holds nothing else, except perhaps an init process."""

    def __init__(self) -> None:
        self._own = self._servers()
        if os.geteuid() == 0 or self.members():
            raise SystemExit("the runner needs a box to itself, and a user that is not root")
        folders, self._files = self._writable()
        super().__init__(folders)
        self.is_gvisor = linux.is_gvisor()
        self._own_processes = len(self._own)
        # Linux would count the processes of every container that has this user.
        self.counts_processes = self.is_gvisor and process_limit_is_own(self._own_processes)
        if self.is_gvisor:
            self.scratch_space = self.scratch_space._replace(shuts_inputs=True)
            self._reserved = resource.getrlimit(resource.RLIMIT_STACK)[0] + outbox.SIZE  # gVisor maps it all.
        spared = {1, -1, os.getpid(), -os.getpgrp(), -os.getpgid(1)} - {0}
        self._choose_filter(seccomp.SharedUserRules(tuple(spared), under_gvisor=self.is_gvisor), not self.is_gvisor)
        self._empty()

    def _servers(self) -> set[str]:
        return {"1", str(os.getpid())}

    def _writable(self) -> tuple[list[str], list[str]]:
        return _writable_mounts()

    def new_meter(self, buffer: mmap.mmap) -> Meter:
        return Meter(buffer, self.members, Contention() if self.is_gvisor else None)

    def shield_streams(self) -> None:
        """Older gVisor lets anyone follow the links in /proc/PID/fd, even those of a process that is not dumpable."""
        for pid in self._own if self.is_gvisor else ():
            with contextlib.suppress(PermissionError):
                for link in (f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd")):
                    with contextlib.suppress(OSError):
                        if not stat.S_ISCHR(os.stat(link).st_mode):
                            os.chmod(link, 0)

    def members(self) -> list[str]:
        return [pid for pid in process_tree.every_process() if pid not in self._own]

    def _restrict(self, limits: JobLimits) -> None:
        if not self.is_gvisor:  # The host sees only one process there.
            self._raise_oom_score()

    def _end_all(self) -> None:
        process_tree.end_all(at_once=True)
        for file in self._files:
            os.truncate(file, 0)

    def shut_down(self) -> None:
        process_tree.end_all(at_once=True)


class AsOwnUser(InBox):
    """Confinement in a hosted sandbox. All else there is root's, so the box consists of this user's processes."""

    def __init__(self) -> None:
        super().__init__()
        if self.is_gvisor and not self.counts_processes:  # It counts this process for root, who started it.
            self._own_processes, self.counts_processes = 0, process_limit_is_own(0)

    def _servers(self) -> set[str]:
        return {str(os.getpid())}

    def _writable(self) -> tuple[list[str], list[str]]:
        return ["/tmp", "/dev/shm"], []

    def members(self) -> list[str]:
        user, found = os.geteuid(), []
        for pid in super().members():
            with contextlib.suppress(OSError):
                if os.stat(f"/proc/{pid}").st_uid == user:  # This folder keeps its owner even if it is not dumpable.
                    found.append(pid)
        return found


def _writable_mounts() -> tuple[list[str], list[str]]:
    """Returns the writable folders, with /tmp first, and the writable empty files."""
    with open("/proc/self/mounts") as table:
        mounts = {place: (kind, options) for _, place, kind, options, *_ in map(str.split, table)}
    if "/tmp" not in mounts or not os.access("/tmp", os.W_OK):
        raise SystemExit("the runner needs /tmp to be a writable file system of its own")
    others = [
        place
        for place, (kind, options) in mounts.items()
        if kind not in _SYSTEM_MOUNTS and "rw" in options.split(",") and os.access(place, os.W_OK) and place != "/"
    ]
    # These get emptied after each job, so refuse a volume that may hold the host's files.
    folders = [place for place in others if os.path.isdir(place) and place != "/tmp"]
    for place in folders:
        if mounts[place][0] != "tmpfs" and os.listdir(place):
            raise SystemExit(f"the runner's box has a writable volume at {place}")
    return ["/tmp", *folders], [place for place in others if os.path.isfile(place) and not os.path.getsize(place)]


class OnHost(_SharedUser):
    """Confinement on the host. EVALPLANE_HOST gives its folder, the readable paths and the kernel features to use."""

    def __init__(self) -> None:
        config = json.loads(os.environ.pop("EVALPLANE_HOST"))
        self._root, self._readable = config["root"], config["readable"]
        super().__init__([config["scratch"]])
        self._landlock = landlock.version() if config["landlock"] else 0
        self._is_open, self._job = config["is_open"], 0
        self._readable_in_proc = "/proc/self"
        if self._is_open:
            linux.prctl(linux.PR_SET_DUMPABLE, 1)
            linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 0)  # What outlives its trial must not count against the next.
        else:
            spared = (-1, os.getpid(), -os.getpgrp(), os.getppid())
            self._rules = seccomp.SharedUserRules(spared, on_host=True, guards_files=bool(self._landlock))
            self._choose_filter(self._rules, config["notify"])
        if self._landlock:
            tmp_redirect.install(config["scratch"])

    def abilities(self) -> dict[str, Any]:
        return {**super().abilities(), "landlock": self._landlock}

    def members(self) -> list[str]:
        return process_tree.descendants()

    def _restrict(self, limits: JobLimits) -> None:
        super()._restrict(limits)
        if self._landlock:
            self._restrict_files(self._readable_in_proc)

    def prepare_for_commands(self) -> Callable[[], None] | None:
        """Mono and Dart read their own folder in /proc. A child can only narrow its parent's rules, so the job, which
        runs none of the program's code, keeps all of /proc."""
        if not self._landlock:
            return None
        self._readable_in_proc = "/proc"
        rules = self._rules._replace(uses_notify=self._uses_notify, allows_landlock=True)
        self._filter = seccomp.Filter(os.uname().machine, rules)
        return partial(self._restrict_files, "/proc/self")

    def _restrict_files(self, in_proc: str) -> None:
        folder = os.open(in_proc, os.O_PATH)  # Kept open, or the kernel could forget the folder and its rule.
        os.set_inheritable(folder, True)
        readable = [*self._readable, "/dev/urandom", "/dev/random", "/dev/zero", f"/proc/self/fd/{folder}"]
        landlock.restrict(self._landlock, readable, [self.scratch_space.folder, os.devnull])

    def fork(self, limits: JobLimits) -> int:
        self._job = super().fork(limits)
        return self._job

    def _end_all(self) -> None:
        if self._job and (self._is_open or process_tree.has_children()):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._job, signal.SIGKILL)
        self._job = 0
        process_tree.end_all()

    def shut_down(self) -> None:
        if self._notify_handler:
            self._notify_handler.close()
        self._end_all()
        scratch.remove(self._root)
