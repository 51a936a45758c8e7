"""Passes inputs to a running job one at a time, each as a read-only file in memory."""

from __future__ import annotations

import _socket  # `socket` would import `array`, and so take `job.describe` off its fast path.
import os
import struct
from collections import deque
from collections.abc import Iterator

from ..common import linux

_DESCRIPTOR = struct.Struct("i")


class Feeder:
    """The server's end of the socket that carries the inputs."""

    def __init__(self, shuts_inputs: bool = False) -> None:
        self._shuts_inputs = shuts_inputs
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        ours.shutdown(_socket.SHUT_RD)
        ours.setblocking(False)
        self._socket, self.job_end = ours, theirs.detach()
        self._files: deque[int] = deque()
        self.missing = 0  # bytes of the last file that have not arrived yet
        self.fed = 0

    def begin(self, length: int) -> None:
        self._files.append(linux.memory_file(linux.MFD_ALLOW_SEALING))
        if self._shuts_inputs:
            os.fchmod(self._files[-1], 0)
        self.missing = length
        self.add(b"")

    def add(self, piece: bytes | memoryview) -> None:
        file = self._files[-1]
        if piece:
            self.missing -= os.write(file, piece)
        if not self.missing:
            os.lseek(file, 0, os.SEEK_SET)
            linux.seal(file)  # What a program wrote there would escape its memory limit.

    def hand_over(self) -> None:
        while len(self._files) > bool(self.missing):
            try:
                self._socket.sendmsg(
                    [b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _DESCRIPTOR.pack(self._files[0]))]
                )
            except (BrokenPipeError, BlockingIOError):
                pass  # The program has closed its end or does not read it, so any wait is charged to it.
            except OSError:
                return  # Too many descriptors are in flight. Try again later.
            os.close(self._files.popleft())
            self.fed += 1

    def close(self) -> None:
        self._socket.close()
        for descriptor in (self.job_end, *self._files):
            os.close(descriptor)


class Inputs:
    """The job's end. It yields a descriptor for each input, which the caller must close."""

    def __init__(self, descriptor: int, count: int) -> None:
        self._socket, self._count = _socket.socket(fileno=descriptor), count

    def __iter__(self) -> Iterator[int]:
        for _ in range(self._count):
            attached = self._socket.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTOR.size))[1]
            yield _DESCRIPTOR.unpack_from(attached[0][2])[0]

    def close(self) -> None:
        self._socket.close()
