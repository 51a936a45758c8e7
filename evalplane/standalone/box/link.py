"""Multiplexes streams over the one channel between a worker and its box. Both ends run this; neither trusts the other.

Flow control is by credit: a stream carries at most WINDOW unread bytes each way, so a slow one blocks no other. A peer
that reads nothing could forge credit, so the link also sends random nonces (marks), and pauses when too much data has
been sent since the last one that was echoed.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import struct
from collections import deque
from collections.abc import Awaitable
from typing import Any, Callable

FRAME = struct.Struct("<BII")  # kind, stream, length of the payload
COUNT = struct.Struct("<I")

OPEN = 1  # JSON: what is asked for
DATA = 2
CREDIT = 3  # COUNT: bytes that were read
END = 4  # The sender has no more data (a half-close).
INTERRUPT = 5
CLOSE = 6  # The stream is over. JSON: its result.
MARK = 7
ECHO = 8

CHUNK = 64 << 10
WINDOW = 4 * CHUNK
MAX_CONNECTIONS = 128

_MARK_BYTES = 8
_MARK_EVERY, _PAUSE_AT, _GIVE_UP_AT = 512 << 10, 4 << 20, 32 << 20
_FRAMES_PER_YIELD = 32
_ABORTED = {"aborted": True}

Message = dict[str, Any]


class ProtocolError(Exception):
    """The peer broke the protocol."""


class StreamClosed(ConnectionError):
    """The stream is over, and the link still works."""


def encode(message: Message) -> bytes:
    return json.dumps(message, separators=(",", ":")).encode()


def decode(data: bytes) -> Message:
    try:
        message = json.loads(data)
    except (ValueError, RecursionError):
        raise ProtocolError("a message is not JSON") from None
    if not isinstance(message, dict):
        raise ProtocolError("a message is not an object")
    return message


class LinkStream:
    def __init__(self, link: BoxLink, number: int) -> None:
        self._link, self._number = link, number
        self._unread = bytearray()
        self._credit, self._owed = WINDOW, 0
        self._has_ended = self._peer_has_ended = False
        self._changed = asyncio.Event()
        self.result: Message | None = None  # set once either end has closed the stream
        self.is_interrupted = False

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self._link.failure:
                raise self._link.failure.with_traceback(None)
            self._changed.clear()
            await self._changed.wait()

    async def read(self, max_bytes: int = WINDOW) -> bytes:
        """Returns up to `most` bytes, or b"" at the end of the stream."""
        await self.until(lambda: self._unread or self._peer_has_ended or self.result is not None)
        data = bytes(self._unread[:max_bytes])
        del self._unread[:max_bytes]
        self._owed += len(data)
        if self._owed >= CHUNK:
            self._send(CREDIT, COUNT.pack(self._owed))
            self._owed = 0
        return data

    async def read_exactly(self, length: int) -> bytes:
        data = bytearray()
        while len(data) < length:
            more = await self.read(length - len(data))
            if not more:
                raise StreamClosed
            data += more
        return bytes(data)

    async def read_message(self) -> Message:
        (length,) = COUNT.unpack(await self.read_exactly(COUNT.size))
        if length > CHUNK:
            raise ProtocolError("a message is too long")
        return decode(await self.read_exactly(length))

    async def write(self, data: bytes) -> None:
        done = 0
        while done < len(data):
            await self.until(lambda: (self._credit and self._link.has_room) or self.result is not None)
            if self.result is not None:
                raise StreamClosed
            part = data[done : done + min(CHUNK, self._credit)]
            self._credit -= len(part)
            done += len(part)
            self._send(DATA, part)

    async def write_message(self, message: Message, then: bytes = b"") -> None:
        data = encode(message)
        await self.write(COUNT.pack(len(data)) + data + then)

    def end(self) -> None:
        self._has_ended = True
        self._send(END)
        self.wake()

    def interrupt(self) -> None:
        self._send(INTERRUPT)

    def close(self, result: Message | None = None) -> None:
        if self.result is None:
            self._send(CLOSE, encode(result or {}))
            self._unread.clear()
            self._finish(result or {})

    def abort(self) -> None:
        self.close(_ABORTED)

    @property
    def is_aborted(self) -> bool:
        return self.result == _ABORTED

    async def sent_all(self) -> None:
        await self.until(lambda: self._has_ended or self.result is not None)

    async def closed(self) -> Message:
        await self.until(lambda: self.result is not None)
        return self.result or {}

    def wake(self) -> None:
        self._changed.set()

    def take(self, kind: int, payload: bytes) -> None:
        if kind == DATA:
            if len(self._unread) + self._owed + len(payload) > WINDOW or self._peer_has_ended:
                raise ProtocolError("data came that there was no room for")
            self._unread += payload
        elif kind == CREDIT:
            self._credit += int.from_bytes(payload[: COUNT.size], "little")
            if self._credit > WINDOW:
                raise ProtocolError("credit came for data that was never sent")
        elif kind == END:
            self._peer_has_ended = True
        elif kind == INTERRUPT:
            self.is_interrupted = True
        else:
            self._finish(decode(payload))
        self.wake()

    def _send(self, kind: int, payload: bytes = b"") -> None:
        if self.result is None:
            self._link.send(kind, self._number, payload)

    def _finish(self, result: Message) -> None:
        self.result = result
        self._link.streams.pop(self._number, None)
        self.wake()


class BoxLink:
    """One end of the multiplexed channel. Streams that the worker opens have odd numbers, and the box's even ones."""

    def __init__(
        self, send: Callable[[bytes], None], accept: Callable[[LinkStream, Message], None], first: int
    ) -> None:
        self._send, self._accept, self._next = send, accept, first
        self._sent = self._marked = self._confirmed = 0
        self._marks: deque[tuple[bytes, int]] = deque()
        self.streams: dict[int, LinkStream] = {}
        self.echoes = 0
        self.failure: Exception | None = None

    @property
    def has_room(self) -> bool:
        return self._sent - self._confirmed < _PAUSE_AT and not self.failure

    def open(self, request: Message) -> LinkStream:
        number, self._next = self._next, self._next + 2
        stream = self.streams[number] = LinkStream(self, number)
        self.send(OPEN, number, encode(request))
        return stream

    def send(self, kind: int, number: int, payload: bytes) -> None:
        if self.failure:
            return
        self._send(FRAME.pack(kind, number, len(payload)) + payload)
        self._sent += FRAME.size + len(payload)
        if self._sent - self._confirmed > _GIVE_UP_AT:
            self.fail(ProtocolError("it does not read what it is sent"))
        elif self._sent - self._marked >= _MARK_EVERY:
            self.mark()

    def mark(self) -> None:
        self._marked = self._sent
        self._marks.append((os.urandom(_MARK_BYTES), self._sent))
        self.send(MARK, 0, self._marks[-1][0])

    def fail(self, failure: Exception) -> None:
        """Fails the link. All current and future waits on its streams raise the first failure."""
        self.failure = self.failure or failure
        self._wake_all()

    async def run(self, receive: Callable[[int], Awaitable[bytes]], max_frame_bytes: int = CHUNK) -> None:
        """Reads and dispatches frames until the link fails."""
        try:
            while not self.failure:
                for _ in range(_FRAMES_PER_YIELD):
                    kind, number, length = FRAME.unpack(await receive(FRAME.size))
                    if not OPEN <= kind <= ECHO or length > max_frame_bytes:
                        raise ProtocolError("what came is no frame")
                    self._take(kind, number, await receive(length) if length else b"")
                await asyncio.sleep(0)  # Let other tasks run: `receive` never yields while data keeps coming.
        except Exception as error:
            self.fail(error)

    def _take(self, kind: int, number: int, payload: bytes) -> None:
        if kind == MARK:
            self.send(ECHO, 0, payload[:_MARK_BYTES])
        elif kind == ECHO:
            if not self._marks or self._marks[0][0] != payload:
                raise ProtocolError("a mark came back that was never sent")
            self._confirmed = self._marks.popleft()[1]
            self.echoes += 1
            self._wake_all()
        elif kind == OPEN:
            if number % 2 == self._next % 2 or number in self.streams:
                raise ProtocolError("a stream was opened under a wrong number")
            stream = self.streams[number] = LinkStream(self, number)
            self._accept(stream, decode(payload))
        elif number in self.streams:  # Otherwise the peer sent the frame before it saw our CLOSE.
            self.streams[number].take(kind, payload)

    def _wake_all(self) -> None:
        for stream in self.streams.values():
            stream.wake()


async def relay(stream: LinkStream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copies data both ways between a stream and a connection, then closes both. Either direction may end first."""

    async def pass_on() -> None:
        try:
            while data := await reader.read(WINDOW):
                await stream.write(data)
            stream.end()
        except Exception:
            stream.abort()

    passing = asyncio.ensure_future(pass_on())
    try:
        with contextlib.suppress(OSError):
            writer.transport.set_write_buffer_limits(0)  # So nothing is left to flush at the end.
            while data := await stream.read():
                writer.write(data)
                await writer.drain()
            if not stream.is_aborted:
                if writer.can_write_eof():
                    writer.write_eof()
                await stream.sent_all()
                stream.close()
    finally:
        passing.cancel()
        stream.abort()
        writer.transport.abort()
