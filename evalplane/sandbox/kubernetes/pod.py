"""One box's pod, from its Job's creation to its deletion. It is the box's channel."""

import asyncio
import contextlib
import json
import time
from collections.abc import Mapping
from typing import Any, Self

from evalplane.domain.errors import EvalplaneError, InfraFault
from evalplane.sandbox.kubernetes import jobs, states
from evalplane.sandbox.kubernetes.api import Credentials, KubernetesApi, KubernetesError, Object
from evalplane.sandbox.kubernetes.options import KubernetesOptions
from evalplane.sandbox.kubernetes.states import PodState
from evalplane.sandbox.kubernetes.stream import AttachStream
from evalplane.telemetry.logs import warn

_FIRST_LOOK_SECONDS, _MAX_POLL_SECONDS = 2.0, 15.0
_ANSWER_SECONDS = 60.0
_ENDING_SECONDS = 20.0  # for a node to report that a container has ended


class Pod:
    _stream: AttachStream

    def __init__(self, options: KubernetesOptions, credentials: Credentials, shape: jobs.PodShape) -> None:
        self.name, self._options, self._shape = jobs.new_name(), options, shape
        self.described: Object = {}
        self._api = KubernetesApi(credentials, options.namespace)
        self._state = PodState("queued", "its Job has no pod")
        self._has_stopped = False
        self._changed = asyncio.Event()
        self._creating: asyncio.Task[None] | None = None
        self._follower: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._streams: list[AttachStream] = []
        self._ending: Exception | None = None

    @classmethod
    async def start(
        cls, options: KubernetesOptions, credentials: Credentials, shape: jobs.PodShape, owner: Mapping[str, str]
    ) -> Self:
        pod = cls(options, credentials, shape)
        try:
            await pod._create(jobs.job(pod.name, shape, options, owner))
            pod._follower = asyncio.create_task(pod._follow())
            await pod._until_running()
        except BaseException:
            await pod.stop()
            raise
        return pod

    async def enter(
        self,
        arguments: list[str],
        files: dict[str, bytes] | None = None,
        environment: dict[str, str] | None = None,
        processes: int | None = None,
    ) -> Object:
        """Starts the main process, and returns its first message: facts about the pod, as seen from inside."""
        socket = await self._api.exec(
            self.described["metadata"]["name"], jobs.CONTAINER, jobs.entry_command(self._shape)
        )
        self._stream = AttachStream(socket, self._changed.set)
        self._streams.append(self._stream)
        self.send(jobs.entry_line(self._shape, arguments, files or {}, environment or {}, processes))
        return dict(await self.hear())

    @property
    def is_gone(self) -> bool:
        return self._state.is_over or self._stream.has_ended

    def send(self, data: bytes) -> None:
        self._stream.send(data)

    async def receive(self, length: int) -> bytes:
        try:
            return await self._stream.output.readexactly(length)
        except asyncio.IncompleteReadError:
            raise await self._why_it_ended() from None

    def tell(self, message: object) -> None:
        self.send(json.dumps(message).encode() + b"\n")

    async def hear(self) -> Any:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                line = await self._stream.output.readline()
            if line.endswith(b"\n"):
                return json.loads(line)
        except (TimeoutError, ValueError):
            raise InfraFault("the box's Python does not answer as it should") from None
        raise await self._why_it_ended()

    async def stop(self, *, patiently: bool = True) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop(patiently))
        try:
            await asyncio.shield(self._stopping)
        except asyncio.CancelledError:
            await asyncio.wait([self._stopping])  # The event loop may close next, which would cancel the deletion.
            raise

    async def _stop(self, patiently: bool) -> None:
        self._ending = self._ending or InfraFault("the box was stopped")
        try:
            async with asyncio.timeout(_ENDING_SECONDS):
                for stream in self._streams:
                    await stream.close()
                if self._creating:  # A cancelled request can still create its Job, even after the deletion.
                    await asyncio.wait([self._creating], timeout=_ENDING_SECONDS / 2)
                    self._creating.cancel()
                    await asyncio.gather(self._creating, return_exceptions=True)
                await self._api.delete("jobs", self.name)
                while patiently and self._streams and not self._has_stopped:
                    await self._next_change()
        except (EvalplaneError, TimeoutError) as error:  # The pod exits when its stdin closes, and its Job soon after.
            warn("a box's Job may be left for now", job=self.name, error=str(error))
        finally:
            if self._follower:
                self._follower.cancel()
                await asyncio.wait([self._follower])
            await self._api.close()

    async def _create(self, job: Object) -> None:
        """Creates the Job, retrying temporary refusals: a quota can count Jobs too, and no controller retries this."""
        deadline = time.monotonic() + self._options.queue_seconds
        while True:
            try:
                self._creating = asyncio.create_task(self._api.create("jobs", job))
                return await asyncio.shield(self._creating)
            except KubernetesError as refusal:
                if not states.may_pass(str(refusal)) or (left := deadline - time.monotonic()) <= 0:
                    raise
            await asyncio.sleep(min(left, _FIRST_LOOK_SECONDS))

    async def _follow(self) -> None:
        try:
            async for described in self._api.follow("pods", labelSelector=f"{jobs.NAME}={self.name}"):
                if described:
                    self.described, self._has_stopped = described, states.has_stopped(described)
                    self._learn(states.of_pod(described))
                elif self.described:
                    self._has_stopped = True
                    self._learn(states.DELETED)
        except EvalplaneError as error:
            self._has_stopped = True
            self._learn(PodState("ended", str(error)))

    def _learn(self, state: PodState) -> None:
        if not self._state.is_over:  # Keep the first cause: an evicted pod is deleted next.
            self._state = state
        if state.is_over and state != states.EXITED:
            for stream in self._streams:  # A lost node does not close its connections.
                stream.cut()
        self._changed.set()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _until_running(self) -> None:
        started, pause = time.monotonic(), _FIRST_LOOK_SECONDS
        warned: PodState | None = None
        while (state := self._state).phase != "running":
            if warned and (warned.is_over or not self.described or state.phase == warned.phase):
                state = warned
            if state.is_over:
                raise InfraFault(f"the box did not start: {state.cause}")
            timeout = self._options.queue_seconds if state.phase == "queued" else self._options.start_seconds
            left = started + min(timeout, self._options.start_seconds) - time.monotonic()
            if left <= 0:
                raise InfraFault(f"the box did not start in {timeout:g} s: {state.cause or 'its node is silent'}")
            try:
                await asyncio.wait_for(self._next_change(), min(pause, left))
            except TimeoutError:
                pause = min(pause * 1.5, _MAX_POLL_SECONDS)
                warned = await self._latest_warning()
            else:
                warned = None

    async def _latest_warning(self) -> PodState | None:
        about = self.described["metadata"]["name"] if self.described else self.name
        with contextlib.suppress(InfraFault):
            events = await self._api.find("events", fieldSelector=f"involvedObject.name={about},type=Warning")
            return states.of_warnings(events)
        return None

    async def _why_it_ended(self) -> Exception:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ENDING_SECONDS):
                while not self._state.is_over and not self._ending:
                    await self._next_change()
        if not self._ending:
            state = self._state
            if state == states.EXITED and self._stream.was_killed:
                state = states.of_pod(self.described, main_was_killed=True)
            if self._stream.was_killed and (state == states.EXITED or not state.is_over):
                state = await self._latest_warning() or state  # A node reports its eviction as an event first.
            cause = state.cause if state.is_over and state != states.EXITED else self._stream.last_words
            self._ending = state.error() if state.phase == "out_of_memory" else InfraFault(f"the box ended: {cause}")
        return self._ending
