"""The standard streams of a process that `exec` started, which share one WebSocket."""

import asyncio
import contextlib
import json
from collections.abc import Callable

import aiohttp

_INPUT, _OUTPUT, _ERRORS, _ENDING = b"\0", b"\1", b"\2", b"\3"
_MAX_MESSAGE_BYTES = 256 << 10
_KEPT_ERRORS = 1 << 12


class _PausableTransport(asyncio.ReadTransport):
    """Gives a StreamReader backpressure, to pause a box that sends faster than it is read."""

    def __init__(self) -> None:
        self.is_open = asyncio.Event()
        self.is_open.set()

    def pause_reading(self) -> None:
        self.is_open.clear()

    def resume_reading(self) -> None:
        self.is_open.set()


class AttachStream:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, on_end: Callable[[], object]) -> None:
        self._socket, self._valve = socket, _PausableTransport()
        self.output = asyncio.StreamReader(limit=1 << 20)
        self.output.set_transport(self._valve)
        self._errors, self._ending = b"", "the connection to it broke"
        self._unsent, self._has_unsent = bytearray(), asyncio.Event()
        self._reader, self._writer = asyncio.create_task(self._read()), asyncio.create_task(self._write())
        self._reader.add_done_callback(lambda _: self.output.feed_eof())
        self._reader.add_done_callback(lambda _: on_end())

    @property
    def has_ended(self) -> bool:
        return self._reader.done()

    @property
    def was_killed(self) -> bool:
        return "exit code 137" in self._ending

    @property
    def last_words(self) -> str:
        said = self._errors.decode(errors="replace").strip().splitlines()
        return said[-1] if said else self._ending

    def send(self, data: bytes) -> None:
        if not self.has_ended:
            self._unsent += data
            self._has_unsent.set()

    def cut(self) -> None:
        self._reader.cancel()
        self._writer.cancel()

    async def close(self) -> None:
        """Closes the WebSocket, so that the process sees EOF on stdin."""
        self.cut()
        await asyncio.wait([self._reader, self._writer])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._socket.close()

    async def _read(self) -> None:
        async for message in self._socket:
            if message.type is not aiohttp.WSMsgType.BINARY:
                return
            stream, data = message.data[:1], message.data[1:]
            if stream == _OUTPUT:
                self.output.feed_data(data)
                await self._valve.is_open.wait()
            elif stream == _ERRORS:
                self._errors = (self._errors + data)[-_KEPT_ERRORS:]
            elif stream == _ENDING and data:
                with contextlib.suppress(ValueError):
                    self._ending = json.loads(data).get("message") or "its main process exited"

    async def _write(self) -> None:
        # The reader task detects the broken connection too.
        with contextlib.suppress(ConnectionError, aiohttp.ClientError):
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                while self._unsent:
                    message = _INPUT + self._unsent[:_MAX_MESSAGE_BYTES]
                    del self._unsent[:_MAX_MESSAGE_BYTES]
                    await self._socket.send_bytes(message)
