"""One rented sandbox, from its creation to its termination, and the streams of its supervisor."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from functools import partial

from evalplane.domain.errors import EvalplaneError, InfraFault, Unavailable
from evalplane.domain.text import printable
from evalplane.sandbox.box_clock import BoxClock, current_clock
from evalplane.sandbox.hosted.client import ProviderClient
from evalplane.sandbox.hosted.provider import HostedSandbox, SandboxShape
from evalplane.standalone.container.supervisor import HEARTBEAT_TIMEOUT_SECONDS, frame
from evalplane.telemetry.logs import warn

_HEARTBEAT_SECONDS = HEARTBEAT_TIMEOUT_SECONDS / 4
_UNUSED_SECONDS = 300.0
_ANSWER_SECONDS, _STOP_SECONDS = 20.0, 60.0
_START_SECONDS = 3600.0  # Prime converts an image on its first use.
_MAX_WRITE_BYTES = 2 << 20
# Prime's SDK reads without backpressure, and root in a box can write to the stream.
_MAX_UNREAD_BYTES = 256 << 20
_KEPT_ERRORS = 1 << 12


class HostedChannel:
    _sandbox: HostedSandbox

    def __init__(self, client: ProviderClient, shape: SandboxShape, on_stop: Callable[["HostedChannel"], None]) -> None:
        """Starts to create the sandbox, so the caller must call `stop`."""
        self._client, self._shape, self._on_stop = client, shape, on_stop
        self.id = ""
        self._output, self._unread, self._errors = asyncio.StreamReader(), 0, b""
        self._unsent, self._has_unsent = bytearray(), asyncio.Event()
        self._created_at = self._used_at = time.monotonic()
        self._clock: BoxClock | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._error_reader: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._ending: Exception | None = None
        self._breakage = ""  # why the streams have ended
        self._is_creating = False
        self._creation = asyncio.create_task(client.call(self._create))

    async def _create(self) -> None:
        if self._stopping:
            return
        self._is_creating = True
        try:
            self._sandbox = await self._client.provider.create(self._shape)
        finally:
            self._is_creating = False
        self.id, self._created_at = self._sandbox.id, time.monotonic()
        self._charge_to(current_clock.get())

    async def run(self, command: list[str]) -> None:
        try:
            async with asyncio.timeout(_START_SECONDS):
                await asyncio.shield(self._creation)
                output, errors = await self._client.call(partial(self._sandbox.run, command))
        except TimeoutError:
            raise InfraFault(f"the box did not start in {_START_SECONDS:g} s") from None
        self._error_reader = asyncio.create_task(self._read_errors(errors))
        self._tasks = [self._error_reader, asyncio.create_task(self._read(output)), asyncio.create_task(self._write())]

    async def public_address(self, port: int) -> tuple[str, int]:
        return await self._client.call(partial(self._sandbox.public_address, port))

    def start_heartbeats(self, *, ends_when_unused: bool) -> None:
        self._tasks.append(asyncio.create_task(self._send_heartbeats(ends_when_unused)))

    @property
    def is_gone(self) -> bool:
        """Also true after half of its lifetime, so that a pool replaces it before the provider ends it in a job."""
        return bool(self._breakage or self._stopping) or time.monotonic() - self._created_at > self._shape.seconds / 2

    def send(self, data: bytes) -> None:
        if not self._stopping:
            self._charge_to(current_clock.get() or self._clock)
            self.send_unframed(frame(data))

    def send_unframed(self, data: bytes) -> None:
        if not self._breakage:
            self._unsent += data
            self._has_unsent.set()

    async def receive(self, length: int) -> bytes:
        try:
            data = await self._output.readexactly(length)
        except asyncio.IncompleteReadError:
            self._ending = self._ending or await self._find_ending()
            raise self._ending from None
        self._unread, self._used_at = self._unread - length, time.monotonic()
        return data

    async def stop(self) -> None:
        stopping = self._begin_stop()
        try:
            await asyncio.shield(stopping)
        except asyncio.CancelledError:
            await asyncio.wait([stopping])  # The event loop may close next, which would cancel the termination.
            raise

    def _begin_stop(self) -> asyncio.Task[None]:
        self._stopping = self._stopping or asyncio.create_task(self._stop())
        return self._stopping

    async def _stop(self) -> None:
        self._ending = self._ending or InfraFault("the box was stopped")
        self._break("it was stopped")
        for task in self._tasks:
            task.cancel()
        if not self._is_creating:  # A request that is on its way may make a sandbox, even if it is cancelled.
            self._creation.cancel()
        try:
            async with asyncio.timeout(_STOP_SECONDS):
                await asyncio.gather(self._creation, *self._tasks, return_exceptions=True)
                if self.id:
                    await self._client.call(self._sandbox.terminate)
        except (EvalplaneError, TimeoutError) as error:
            warn("a sandbox could not be terminated, and ends by itself in minutes", sandbox=self.id, error=str(error))
        finally:
            self._charge_to(None)
            self._on_stop(self)

    def _charge_to(self, clock: BoxClock | None) -> None:
        if clock is not self._clock:
            if self._clock:
                self._clock.add_boxes(-1)
            if clock:
                clock.add_boxes(1)
            self._clock = clock

    def _break(self, cause: str) -> None:
        self._breakage = self._breakage or cause
        self._output.feed_eof()

    async def _read(self, output: AsyncIterator[bytes]) -> None:
        try:
            with self._client.provider.translated():
                async for data in output:
                    self._unread += len(data)
                    if self._unread > _MAX_UNREAD_BYTES:
                        raise InfraFault("it sent more than was asked for")
                    if not self._breakage:
                        self._output.feed_data(data)
        except (EvalplaneError, Unavailable) as error:
            self._break(str(error))
        self._break("its main process exited")

    async def _read_errors(self, errors: AsyncIterator[bytes]) -> None:
        with contextlib.suppress(Exception):  # The other stream fails too, and reports it.
            async for data in errors:
                self._errors = (self._errors + data)[-_KEPT_ERRORS:]

    async def _write(self) -> None:
        """Sends all that has gathered in one request, since each takes a round trip."""
        try:
            while await self._has_unsent.wait():
                self._has_unsent.clear()
                while self._unsent:
                    data = bytes(self._unsent[:_MAX_WRITE_BYTES])
                    del self._unsent[:_MAX_WRITE_BYTES]
                    with self._client.provider.translated():
                        await self._sandbox.write(data)
        except (EvalplaneError, Unavailable) as error:  # A part may have arrived, so it cannot be sent again.
            self._break(str(error))

    async def _send_heartbeats(self, ends_when_unused: bool) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            if ends_when_unused and time.monotonic() - self._used_at > _UNUSED_SECONDS:
                self._begin_stop()
                return
            self.send_unframed(frame(b""))
            with contextlib.suppress(Exception):  # The streams tell whether the sandbox is lost.
                async with asyncio.timeout(_ANSWER_SECONDS):
                    await self._sandbox.keep_alive()

    async def _find_ending(self) -> Exception:
        with contextlib.suppress(Exception):  # The provider may be what is lost.
            async with asyncio.timeout(_ANSWER_SECONDS):
                ending = await self._sandbox.find_ending()
                if ending:
                    return ending
                assert self._error_reader
                await asyncio.wait([self._error_reader], timeout=_ANSWER_SECONDS / 4)
        said = self._errors.decode(errors="replace").strip().splitlines()
        return InfraFault(f"the box ended: {printable(said[-1]) if said else self._breakage}")
