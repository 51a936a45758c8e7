"""Distinguishes an endpoint outage, which uses up no trial's retries, from failures of a few trials."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from evalplane.domain.errors import StopRun
from evalplane.executor.gateway.faults import Fault, Remedy
from evalplane.executor.timeouts import wait_for_event

DEFAULT_WAIT_SECONDS = 300.0

# An endpoint that fails before its first reply is more likely misconfigured than temporarily down.
_FIRST_WAIT_SECONDS = {"unreachable": 1.5, "rate_limited": DEFAULT_WAIT_SECONDS}
_FIRST_WAIT_OTHERWISE = 15.0
# This many failures in a row, on more than one task, are an outage.
_OUTAGE_FAILURES = 6
_MAX_PROBE_PAUSE = 5.0


class EndpointHealth:
    def __init__(self, url: str, wait: float | None, halted: asyncio.Event) -> None:
        self._url, self._wait, self._halted = url, wait, halted
        self.successes = 0
        self.outage: Fault | None = None
        self.rejected: set[str] = set()  # ids of the tasks rejected since the last success
        self._streak: list[str] = []
        self._failing_since: float | None = None
        self._in_flight = 0
        self._probing, self._alone = asyncio.Lock(), asyncio.Lock()

    def succeeded(self) -> None:
        self.successes += 1
        self.outage = self._failing_since = None
        self._streak.clear()
        self.rejected.clear()

    def failed(self, fault: Fault, task_id: str, *, is_suspect: bool) -> None:
        """A suspect request has failed while others succeeded, so its failure says little about the endpoint."""
        self._failing_since = self._failing_since or time.monotonic()
        if not is_suspect:
            self._streak.append(task_id)
        is_loading = fault.status == 503 and not self.successes
        is_widespread = len(self._streak) >= _OUTAGE_FAILURES and len(set(self._streak)) > 1
        if self.outage or fault.remedy is Remedy.WAIT or is_loading or is_widespread:
            self.outage = fault

    @asynccontextmanager
    async def turn(self, *, is_alone: bool) -> AsyncIterator[None]:
        """Admits a call. During an outage, one call at a time probes the endpoint. An `is_alone` call waits for open
        calls to end, and blocks new ones."""
        async with AsyncExitStack() as held:
            await held.enter_async_context(self._alone)
            while is_alone and self._in_flight and not self._halted.is_set():
                await wait_for_event(self._halted, 0.1)
            if not is_alone:
                await held.aclose()
            async with self._probing_in_outage():
                yield

    @asynccontextmanager
    async def _probing_in_outage(self) -> AsyncIterator[None]:
        if self.outage:
            async with self._probing:
                if self.outage:
                    await self._pause_or_give_up(self.outage)
                    yield
                    return
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def _pause_or_give_up(self, outage: Fault) -> None:
        down_for = time.monotonic() - (self._failing_since or time.monotonic())
        wait = self._wait
        if wait is None:
            first_wait = _FIRST_WAIT_SECONDS.get(outage.cause, _FIRST_WAIT_OTHERWISE)
            wait = DEFAULT_WAIT_SECONDS if self.successes else first_wait
        if down_for >= wait and not self._in_flight:
            raise StopRun(
                f"{self._url} has failed every call for {down_for:.0f} s: {outage}. "
                "--wait-for-endpoint TIME waits longer."
            )
        await wait_for_event(self._halted, min(0.1 + down_for / 5, _MAX_PROBE_PAUSE) * random.uniform(0.7, 1.0))
