"""One container, and the streams of its main process."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

from evalplane.domain.boxes import BoxOutOfMemory
from evalplane.domain.errors import InfraFault
from evalplane.sandbox.containers.engine import ContainerEngine, EngineError, end_group, in_thread, last_error
from evalplane.telemetry.logs import warn

# An engine that is interrupted while creating a container can leave a partial one, which no command lists.
_SECONDS_TO_START, _SECONDS_TO_END = 60.0, 5.0
_STDERR_BYTES = 8000
_KILLED = 137


class Container:
    def __init__(
        self, engine: ContainerEngine, folder: Path, arguments: Sequence[str], on_bad_start: Callable[[], None]
    ) -> None:
        """`folder` is empty, is named after the container, and is removed with it."""
        self._engine, self._folder, self._name, self._on_bad_start = engine, folder, folder.name, on_bad_start
        self._stderr = b""
        self._has_answered = False
        self._writer: asyncio.StreamWriter | None = None
        self._removal: asyncio.Future[None] | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._client = engine.start(arguments, stdin=theirs, stdout=theirs, stderr=subprocess.PIPE, cwd=folder)
            except EngineError:
                self._socket.close()
                shutil.rmtree(self._folder, ignore_errors=True)
                raise
        assert self._client.stderr
        self._errors = self._client.stderr
        os.set_blocking(self._errors.fileno(), False)
        asyncio.get_running_loop().add_reader(self._errors, self._read_stderr)

    async def connect(self) -> Self:
        try:
            self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket, limit=1 << 20)
        except BaseException:
            await self.stop()
            raise
        return self

    @property
    def is_gone(self) -> bool:
        return self._client.poll() is not None

    def send(self, data: bytes) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(data)

    async def receive(self, length: int) -> bytes:
        try:
            data = await self._reader.readexactly(length)
        except (asyncio.IncompleteReadError, ConnectionError):
            raise await self._cause() from None
        self._has_answered = True
        return data

    async def stop(self) -> None:
        if not self._removal:
            if self._writer:
                self._writer.transport.abort()
            # The main process exits when its stdin closes.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            if not self._writer:
                self._socket.close()
            asyncio.get_running_loop().remove_reader(self._errors)
            self._removal = in_thread(self._remove)
        await asyncio.shield(self._removal)

    def _read_stderr(self) -> None:
        """Reads the container's stderr. Only the tail is kept, since root in the box can write to this stream."""
        more = self._errors.raw.read(1 << 16)  # type: ignore[attr-defined]
        if more == b"":
            asyncio.get_running_loop().remove_reader(self._errors)
        self._stderr = (self._stderr + (more or b""))[-_STDERR_BYTES:]

    async def _cause(self) -> Exception:
        if self._removal:
            return InfraFault("the box was stopped")
        code = await in_thread(self._wait, _SECONDS_TO_END)
        if not self._removal:
            self._read_stderr()
        # A box may survive the OOM kill of a command, and fail later with an error message of its own. Under gVisor, an
        # OOM kill can give any exit code.
        if (code == _KILLED or (code != 0 and not last_error(self._stderr))) and await self._had_memory_kill():
            return BoxOutOfMemory("the box was killed at its memory limit")
        cause = last_error(self._stderr) or ("it was killed" if code in (None, -9, _KILLED) else f"exit code {code}")
        if self._has_answered:
            return EngineError("the box ended", cause)
        self._on_bad_start()
        return EngineError("the box did not start", cause)

    async def _had_memory_kill(self) -> bool:
        # After an OOM kill, Podman 4's monitor creates this file in its working directory, where Podman does not look.
        if (self._folder / "oom").exists():
            return True
        with contextlib.suppress(EngineError):
            said = await self._engine.ask("container", "inspect", "--format", "{{.State.OOMKilled}}", self._name)
            return said.strip() == "true"
        return False

    def _wait(self, seconds: float) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._client.wait(seconds)
        return None

    def _remove(self) -> None:
        self._wait(_SECONDS_TO_END if self._has_answered else _SECONDS_TO_START)
        end_group(self._client)
        self._errors.close()
        try:
            remove(self._engine, [self._name])
        except EngineError as error:
            warn("a box could not be removed, and is left to the reaper", box=self._name, error=str(error))
        shutil.rmtree(self._folder, ignore_errors=True)


def remove(engine: ContainerEngine, names: Sequence[str]) -> None:
    """Removes containers, with one retry, since a busy engine may stop a container and yet fail to remove it."""
    command = ["rm", "--force", "--volumes", *(["--ignore", "--time=0"] if engine.is_podman else []), *names]
    with contextlib.suppress(EngineError):
        engine.call(*command)
        return
    try:
        engine.call(*command)
    except EngineError as error:
        # Another process may be removing them too.
        if not any(sign in str(error).lower() for sign in ("no such container", "already in progress")):
            raise
