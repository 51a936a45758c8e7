"""Holds each job to its limits: gives it scratch space, drops its privileges, and meters it through /proc."""

from __future__ import annotations

import contextlib
import mmap
import os
import resource
from collections.abc import Callable, Collection, Iterable, Iterator
from resource import setrlimit  # The real one: `compatibility` replaces the module's for programs.
from typing import TYPE_CHECKING, Any, NamedTuple

from ..common import linux, memory, scratch, seccomp
from . import wire

if TYPE_CHECKING:
    from .contention import Contention

_SERVER_PROCESSES = 2
_OPEN_FILES, _OPEN_FILES_OF_A_COMMAND = 256, 1024  # Each worker thread of Node.js holds five.
# The JVM, V8 and Go reserve far more than they use. Some bound remains, since the meter cannot see page tables.
_SPARE_ADDRESS_SPACE = 64 << 30
_PROC_FLAGS = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC

_CLOCK_TICK = 1 / os.sysconf("SC_CLK_TCK")
_PAGE = os.sysconf("SC_PAGE_SIZE")
# Time spent waiting for a disk is mostly caused by the host. It still has to count for something, since a
# program can put itself in that state.
_DISK_WAIT_WEIGHT = 0.1
# The same goes for brief processes that wait for a core. A parent that ignores SIGCHLD leaves no record of their CPU.
_BRIEF_WAIT_WEIGHT = 0.1
_AWAKE_OR_JUST_ENDED = frozenset((b"R", b"Z", b"X"))


class JobLimits(NamedTuple):
    memory: int
    processes: int
    disk: int
    output: int
    seconds: float  # for the whole job
    spare_address_space: int = 0  # beyond `memory`, which the meter still enforces

    def with_spare_address_space(self) -> JobLimits:
        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        room = _SPARE_ADDRESS_SPACE if hard == resource.RLIM_INFINITY else max(0, hard - self.memory)
        return self._replace(spare_address_space=min(room, _SPARE_ADDRESS_SPACE))


class ScratchSpace(NamedTuple):
    folder: str
    is_own: bool  # The job is pid 1, and the folder is a file system of its own.
    shuts_inputs: bool = False  # Inputs get mode 0, or a job's child could open them through /proc.


class Confinement:
    """The steps that the server takes before, during and after each job."""

    scratch_space = ScratchSpace("/tmp", is_own=True)
    counts_processes = is_gvisor = False
    is_dirty = False  # A job has left something that cannot be removed, so the box must not run another.
    _own_processes = _SERVER_PROCESSES
    _reserved = 0  # address space that does not count against the job's limit

    def abilities(self) -> dict[str, Any]:
        return {"process_rlimit": self.counts_processes, "gvisor": self.is_gvisor, "kernel": os.uname().release}

    @contextlib.contextmanager
    def preloading(self) -> Iterator[None]:
        """Lets the server import modules, whose address space no job pays for and whose files no job sees."""
        before = _address_space()
        yield
        self._reserved += _address_space() - before
        scratch.empty(self.scratch_space.folder)

    def shield_streams(self) -> None:
        """Called once the server has opened all its descriptors, to hide them from jobs."""

    def fork(self, limits: JobLimits) -> int:
        raise NotImplementedError

    def descriptors(self) -> dict[int, int]:
        """Returns the descriptors that `enter` needs, keyed by the number that each must have in the job."""
        return {}

    def enter(self, limits: JobLimits, largest_file: int) -> None:
        """Confines the calling process. The job calls this before it reads the program."""
        raise NotImplementedError

    def prepare_for_commands(self) -> Callable[[], None] | None:
        """Called before `enter` in a job that only starts other programs. Each must first call the result, if any."""
        return None

    def members(self) -> list[str]:
        """Returns the pids of the job's processes."""
        raise NotImplementedError

    def new_meter(self, buffer: mmap.mmap) -> Meter:
        return Meter(buffer, self.members)

    def watched(self) -> list[int]:
        """Returns descriptors to watch. When one is readable, the server calls `handle_notifications`."""
        return []

    def handle_notifications(self) -> None:
        pass

    def is_over_disk(self, members: list[str], limits: JobLimits) -> bool:
        return False

    def clear(self, limits: JobLimits) -> int:
        """Cleans up after the job's first process has ended. Returns the limit that its leftovers exceed, if any."""
        return wire.NO_BREACH

    def shut_down(self) -> None:
        """Called when the worker has disconnected."""

    @staticmethod
    def _raise_oom_score() -> None:
        score = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(score, b"1000")
        os.close(score)

    def _set_limits(self, limits: JobLimits) -> None:
        setrlimit(resource.RLIMIT_AS, (limits.memory + limits.spare_address_space + self._reserved,) * 2)
        files = _OPEN_FILES_OF_A_COMMAND if limits.spare_address_space else _OPEN_FILES
        setrlimit(resource.RLIMIT_NOFILE, (min(files, resource.getrlimit(resource.RLIMIT_NOFILE)[1]),) * 2)
        # With a limit of 1 byte, unlike 0, the kernel also skips the host's crash handler.
        with contextlib.suppress(ValueError):
            setrlimit(resource.RLIMIT_CORE, (1, 1))
        # The stack is part of the address space, so deep recursion may use all of the memory. A large finite limit
        # would become the size of each thread's stack in the programs that the job starts.
        setrlimit(resource.RLIMIT_STACK, (resource.getrlimit(resource.RLIMIT_STACK)[1],) * 2)
        if self.counts_processes:
            # One more than allowed, so that the meter sees a program that tries.
            max_tasks = limits.processes + self._own_processes + 1
            setrlimit(resource.RLIMIT_NPROC, (max_tasks, max_tasks))


class Namespaces(Confinement):
    """Gives each job namespaces and a scratch file system of its own."""

    def __init__(self) -> None:
        allowed, machine = os.environ.pop("EVALPLANE_ALLOW", "").split(), os.uname().machine
        self._has_loopback = "loopback" in allowed
        self._proc_options = "" if "system_info" in allowed else "subset=pid"
        self._filter = seccomp.Filter(machine, code=seccomp.build(machine, has_own_network=self._has_loopback))
        self._become_first_process()

    def become_template(self) -> None:
        """Returns in each box that the worker asks for, which has namespaces of its own inside this process's."""
        from .template import fork_boxes

        os.close(self._pid_namespace)
        fork_boxes()
        self._become_first_process()

    def _become_first_process(self) -> None:
        """Makes the caller pid 1 of namespaces that it owns, so that a job needs one fork and not two.

        The mounts that the box made become locked on the way: not even the server can make them writable.
        """
        linux.enter_user_namespace(os.geteuid(), also=linux.CLONE_NEWPID | linux.CLONE_NEWNS)
        server = os.fork()
        if server:
            os._exit(1 if os.waitpid(server, 0)[1] else 0)
        linux.mount("proc", "/proc", "proc", _PROC_FLAGS)
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        with open("/proc/sys/kernel/cap_last_cap") as file:
            for capability in range(int(file.read()) + 1):
                linux.prctl(linux.PR_CAPBSET_DROP, capability)
        self._pid_namespace = os.open("/proc/self/ns/pid", os.O_RDONLY)
        self.counts_processes = process_limit_is_own(_SERVER_PROCESSES)

    def preloading(self) -> contextlib._GeneratorContextManager[None]:
        linux.mount("scratch", "/tmp", "tmpfs", linux.MS_NOSUID | linux.MS_NODEV)  # matplotlib writes as it loads.
        return super().preloading()

    def fork(self, limits: JobLimits) -> int:
        """Forks pid 1 of a new namespace. When it ends, the kernel kills all that it started."""
        linux.unshare(linux.CLONE_NEWPID)
        child = linux.fork_plainly()
        if child:
            linux.setns(self._pid_namespace, linux.CLONE_NEWPID)
        return child

    def members(self) -> list[str]:
        return [name for name in os.listdir("/proc") if name.isdigit() and name != "1"]

    def enter(self, limits: JobLimits, largest_file: int) -> None:
        os.setpgid(0, 0)
        self._raise_oom_score()
        linux.unshare(linux.CLONE_NEWNS | linux.CLONE_NEWIPC)
        if self._has_loopback:
            linux.enter_network_namespace()
        bounds = f"size={limits.disk},nr_inodes={scratch.MAX_FILES}"
        linux.mount("scratch", "/tmp", "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, bounds)
        try:
            linux.mount("proc", "/proc", "proc", _PROC_FLAGS | linux.MS_RDONLY, self._proc_options)
        except OSError:  # The option came with Linux 5.8.
            linux.mount("proc", "/proc", "proc", _PROC_FLAGS | linux.MS_RDONLY)
        os.chdir("/tmp")
        self._set_limits(limits)
        linux.drop_capabilities()
        linux.install_filter(self._filter.address)


def _address_space() -> int:
    with open("/proc/self/statm") as file:
        return int(file.read().split()[0]) * _PAGE


def process_limit_is_own(processes: int) -> bool:
    """Whether RLIMIT_NPROC counts only this box. Before Linux 5.14 it counts all of the user's processes."""

    def can_fork_under(limit: int) -> bool:
        before = resource.getrlimit(resource.RLIMIT_NPROC)
        setrlimit(resource.RLIMIT_NPROC, (limit, before[1]))
        try:
            child = os.fork()
            if not child:
                os._exit(0)
            os.waitpid(child, 0)
        except BlockingIOError:
            return False
        finally:
            setrlimit(resource.RLIMIT_NPROC, before)
        return True

    return can_fork_under(processes + 1) and not can_fork_under(processes)


class _Stat(NamedTuple):
    state: bytes
    cpu: float
    threads: int
    resident: int
    reaped: float  # the CPU time of the children that it has waited for


class Meter:
    """Charges a job for CPU time and sleep, but not for waiting for a core, so that load changes no verdict."""

    def __init__(
        self, buffer: mmap.mmap, members: Callable[[], Iterable[str]], contention: Contention | None = None
    ) -> None:
        """`contention` is given only under gVisor."""
        # A process chooses its own name, so its stat line stays out of the heap that later jobs inherit.
        self._buffer, self._members, self._contention = buffer, members, contention
        self._cpu: dict[str, float] = {}
        self._reaped: dict[str, float] = {}
        self._reaped_unseen = 0.0  # CPU time of ended processes that no sample has charged. It can be negative.
        self._resident: dict[str, int] = {}
        self.charged = self.computed = self.excused = 0.0
        self.tasks = 0

    def sample(self, pids: Collection[str], elapsed: float, waits_for_us: Callable[[], bool]) -> None:
        cpu: dict[str, float] = {}
        reaped: dict[str, float] = {}
        states: set[bytes] = set()
        new_states: set[bytes] = set()
        self._resident = {}
        self.tasks = 0
        for pid in pids:
            stats = self._stats(pid)
            if not stats:
                continue
            cpu[pid], reaped[pid] = stats[0].cpu, stats[0].reaped
            self.tasks += stats[0].threads
            self._resident[pid] = max(stat.resident for stat in stats)
            # Only a process seen in two samples can stop the clock, or a stream of brief ones could stall it.
            (states if pid in self._cpu or not self._cpu else new_states).update(stat.state for stat in stats)
        computed = sum(max(0.0, seconds - self._cpu.get(pid, 0.0)) for pid, seconds in cpu.items())
        weight = 0.0 if b"R" in states or waits_for_us() else _DISK_WAIT_WEIGHT if b"D" in states else 1.0
        rest = max(0.0, elapsed - computed)
        briefly_computed = self._take_reaped(reaped, rest)
        if weight > _BRIEF_WAIT_WEIGHT and (new_states & _AWAKE_OR_JUST_ENDED or self._has_changed(pids)):
            weight = _BRIEF_WAIT_WEIGHT
        self._cpu = cpu
        excused = self._contention.excuse(computed, self._computed_since) if self._contention else 0.0
        self.charged += computed - excused + max(briefly_computed, weight * rest)
        self.computed += computed - excused + briefly_computed
        self.excused += excused

    def _has_changed(self, pids: Collection[str]) -> bool:
        """Whether a process has started or ended during the sample. Its parent then only seems to be idle."""
        return any(self._reaped.values()) and set(self._members()) != set(pids)

    def _take_reaped(self, reaped: dict[str, float], rest: float) -> float:
        """Returns the CPU time of ended processes that is to be charged now.

        An ended process's time moves to its parent's figure, though earlier samples have charged a part of it. One
        sample can see that time in both places, so what exceeds `rest` waits until the next has confirmed it.
        """
        left_over = max(0.0, self._reaped_unseen)
        self._reaped_unseen += sum(max(0.0, seconds - self._reaped.get(pid, 0.0)) for pid, seconds in reaped.items())
        self._reaped_unseen -= sum(self._cpu[pid] + self._reaped[pid] for pid in self._reaped.keys() - reaped.keys())
        self._reaped = reaped
        taken = min(rest + left_over, max(0.0, self._reaped_unseen))
        self._reaped_unseen -= taken
        return taken

    def _computed_since(self) -> float:
        return sum(now.cpu - seconds for pid, seconds in self._cpu.items() if (now := self._stat(pid)))

    def holds_more_than(self, limit: int, members: Callable[[], Iterable[str]]) -> bool:
        if sum(self._resident.values()) <= limit:
            return False
        if self._contention:
            return linux.anonymous_memory() > limit
        return bool(memory.shares_if_over(limit, self._resident, lambda: self._resident_now(members())))

    def _resident_now(self, pids: Iterable[str]) -> dict[str, int]:
        return {pid: max(stat.resident for stat in stats) for pid in pids if (stats := self._stats(pid))}

    def _stats(self, pid: str) -> list[_Stat]:
        """Returns the process's stat, then its threads' if it has several, since the main thread may have ended."""
        process = self._stat(pid)
        if process is None:
            return []
        return [process, *self._threads(pid)] if process.threads > 1 else [process]

    def _threads(self, pid: str) -> list[_Stat]:
        try:
            names = os.listdir(f"/proc/{pid}/task")
        except OSError:
            return []
        return [stat for name in names if (stat := self._stat(f"{pid}/task/{name}"))]

    def _stat(self, name: str) -> _Stat | None:
        try:
            descriptor = os.open(f"/proc/{name}/stat", os.O_RDONLY)
            try:
                length = os.readv(descriptor, [memoryview(self._buffer)[:_PAGE]])
            finally:
                os.close(descriptor)
        except OSError:
            return None
        fields = self._buffer[self._buffer.rfind(b")", 0, length) + 2 : length].split(None, 22)
        cpu, reaped = ((int(fields[at]) + int(fields[at + 1])) * _CLOCK_TICK for at in (11, 13))
        return _Stat(fields[0], cpu, int(fields[17]), int(fields[21]) * _PAGE, reaped)
