"""Handles the system calls that a filter cannot decide alone (Linux 5.5): forks, signals, file modes and times.

A call is allowed to continue only if its registers are enough to decide. A call that names a path is performed here, on
a checked descriptor, since the caller could change the path after the check.
"""

from __future__ import annotations

import _socket
import contextlib
import errno
import fcntl
import os
import select
import struct
from collections.abc import Callable

from . import linux, process_tree, seccomp

_RECEIVE, _SEND, _CONTINUE = 0xC050_2100, 0xC018_2101, 1
_REQUEST = struct.Struct("<QI4xi12x6Q")  # id, caller, call, arguments
_RESPONSE = struct.Struct("<QqiI")  # id, result, error, flags
_DESCRIPTOR = struct.Struct("i")
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_MAX_PATH_BYTES, _TIMES_BYTES = 4096, 32


def is_possible(syscall_filter: seccomp.Filter) -> bool:
    """Whether notifications work. The kernel allows only one handler, and some containers already have one."""
    release = os.uname().release.split(".")
    if (int(release[0]), int(release[1].partition("-")[0])) < (5, 5):
        return False
    child = os.fork()
    if not child:
        try:
            syscall_filter.install_with_listener()
            os._exit(0)
        finally:
            os._exit(1)
    return not os.waitpid(child, 0)[1]


def _signed(register: int) -> int:
    return ((register & 0xFFFF_FFFF) ^ 0x8000_0000) - 0x8000_0000


class NotifyHandler:
    """Handles one job's notifications. It is created before the fork."""

    def __init__(self, members: Callable[[], list[str]], max_tasks: int, folder: str) -> None:
        self._members, self._max_tasks, self._folder = members, max_tasks, folder
        self._ours, self.job_end = (end.detach() for end in _socket.socketpair())
        self._has_listener = False
        self._tasks = 1  # an upper bound
        self.trusted = 0  # a process of ours that hides its memory, and unpacks a box's files

    @property
    def watched(self) -> list[int]:
        return [self._ours] if self._ours >= 0 else []

    @staticmethod
    def submit(syscall_filter: seccomp.Filter, job_end: int) -> None:
        """Called in the job: installs the filter, and sends its listener to the handler."""
        listener, channel = syscall_filter.install_with_listener(), _socket.socket(fileno=job_end)
        channel.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _DESCRIPTOR.pack(listener))])
        channel.close()
        os.close(listener)

    def handle_notifications(self) -> None:
        """Called when a descriptor in `watched` is readable."""
        if not self._has_listener:
            channel = _socket.socket(fileno=self._ours)
            attached = channel.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTOR.size))[1]
            channel.close()
            self._ours, self._has_listener = _DESCRIPTOR.unpack_from(attached[0][2])[0] if attached else -1, True
            return
        waiting = select.poll()
        waiting.register(self._ours, select.POLLIN)
        for _, events in waiting.poll(0):
            if not events & select.POLLIN:
                self.close()
                return
            with contextlib.suppress(OSError):  # The caller was killed, or interrupted.
                request = bytearray(_REQUEST.size)
                fcntl.ioctl(self._ours, _RECEIVE, request)
                request_id, caller, call, *arguments = _REQUEST.unpack(request)
                error = self._decide(call, caller, arguments)
                flags = _CONTINUE if error is None else 0
                fcntl.ioctl(self._ours, _SEND, _RESPONSE.pack(request_id, 0, -(error or 0), flags))

    def close(self) -> None:
        """Makes the notified calls fail from now on, so that nothing can fork while it is being killed."""
        if self._ours >= 0:
            os.close(self._ours)
            self._ours = -1

    def _decide(self, number: int, caller: int, arguments: list[int]) -> int | None:
        """Returns None to let the call continue, or else its result: an errno, or 0 for success."""
        call = seccomp.syscall_name(number)
        if call in seccomp.SIGNALS:
            return None if self._is_own(_signed(arguments[0])) else errno.ESRCH
        if call in seccomp.MODES_AND_TIMES:
            if caller == self.trusted:
                return None
            try:
                self._change_file(call, number, caller, arguments)
            except OSError as error:
                return error.errno
            return 0
        if self._tasks > self._max_tasks:
            self._tasks = process_tree.count_tasks(self._members())
        if self._tasks > self._max_tasks:  # One more than allowed, so that the meter sees a program that tries.
            return errno.EAGAIN
        self._tasks += 1
        return None

    def _is_own(self, target: int) -> bool:
        """Whether a signal's target belongs to the job. It has its own session, so its groups hold no other process."""
        if target >= 0:
            return not target or process_tree.is_descendant(target)
        for pid in self._members():
            with contextlib.suppress(ProcessLookupError):
                if os.getpgid(int(pid)) == -target:
                    return True
        return False

    def _change_file(self, call: str, number: int, caller: int, arguments: list[int]) -> None:
        start, address, change, flags = {
            "chmod": (_AT_FDCWD, arguments[0], arguments[1], 0),
            "fchmod": (_signed(arguments[0]), 0, arguments[1], 0),
            "fchmodat": (_signed(arguments[0]), *arguments[1:3], 0),
            "utimensat": (_signed(arguments[0]), *arguments[1:4]),
        }[call]
        path = f"/proc/{caller}/{'cwd' if start == _AT_FDCWD else f'fd/{start}'}"
        if address:
            given = os.fsdecode(_memory(caller, address, _MAX_PATH_BYTES).partition(b"\0")[0])
            path = os.path.join(path, given).replace("/proc/self/", f"/proc/{caller}/", 1)
        file = os.open(path, os.O_PATH | (os.O_NOFOLLOW if flags & _AT_SYMLINK_NOFOLLOW else 0))
        try:
            held = f"/proc/self/fd/{file}"
            if not f"{os.readlink(held)}/".startswith(f"{self._folder}/"):
                raise PermissionError(errno.EPERM, "outside the scratch space")
            if call == "utimensat":
                times = _memory(caller, change, _TIMES_BYTES).ljust(_TIMES_BYTES, b"\0") if change else 0
                linux.call(number, _AT_FDCWD, held.encode(), times, 0)
            else:
                os.chmod(held, change & 0o1777)
        finally:
            os.close(file)


def _memory(pid: int, address: int, length: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), length, address & (1 << 62) - 1)
