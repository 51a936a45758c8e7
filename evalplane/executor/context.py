"""The Context that solvers and graders get."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, BinaryIO

from evalplane.control_plane.storage import Storage
from evalplane.control_plane.store import shared_results
from evalplane.control_plane.store.leases import Lease
from evalplane.domain.base import json_digest
from evalplane.domain.errors import InfraFault
from evalplane.domain.interface import Context, Model, Workshop
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Outcome, Program, Script
from evalplane.domain.runs import Manifest
from evalplane.domain.trials import Task
from evalplane.executor.task_files import TaskFiles
from evalplane.sandbox.pool import Boxes
from evalplane.sandbox.runner import TRIES_WHEN_KILLED, Killed, OutcomeDeduplicator, Usage

if TYPE_CHECKING:
    from evalplane.executor.gateway.gateway import Gateway

_ONCE_POLL_SECONDS = 0.05


@dataclass
class Progress:
    claimed_at: float = field(default_factory=time.monotonic)
    wants_box: bool = False
    had_box: bool = False

    def take_box(self) -> None:
        self.had_box = True


@dataclass
class AttemptContext:
    manifest: Manifest
    storage: Storage
    files: TaskFiles
    boxes: Boxes | None
    lease: Lease
    task: Task
    progress: Progress
    gateway: "Gateway | None"
    usage: Usage = field(default_factory=Usage)
    own_workshop: Workshop | None = None
    person: Model | None = None

    @property
    def limits(self) -> Limits:
        return self.manifest.limits

    def model(self, role: str) -> Model:
        if self.person:
            return self.person
        if self.gateway is None or role != "solver":
            raise InfraFault(f"this run has no model in the role {role!r}", retry=False)
        from evalplane.executor.gateway.trial_model import TrialModel  # Its HTTP client is slow to import.

        return TrialModel(self.gateway, self.lease, self.task.id)

    @property
    def workshop(self) -> Workshop:
        if self.own_workshop is None:
            raise InfraFault("only a taskset for agents has a workshop", retry=False)
        return self.own_workshop

    async def execute(self, program: Program | Script, cases: Cases) -> AsyncGenerator[Outcome, None]:
        if self.boxes is None:
            raise InfraFault("this worker has no boxes", retry=False)
        deduplicator = OutcomeDeduplicator()
        self.progress.wants_box = True
        async with self.boxes.runner(self.lease.trial, self.progress.take_box) as runner:
            for tries_left in reversed(range(TRIES_WHEN_KILLED)):
                deduplicator.start_again()
                try:
                    async with aclosing(runner.execute(program, cases, self.usage)) as batches:
                        async for batch in batches:
                            for outcome in deduplicator.new_in(batch):
                                yield outcome
                    return
                except Killed as killed:
                    if not tries_left:
                        yield killed.failure

    async def open(self, digest: str) -> BinaryIO:
        return await self.files.open(digest)

    async def once(self, key: str, make: Callable[[Context], Awaitable[bytes]]) -> bytes:
        maker = replace(self, usage=Usage())  # The candidate is not charged for this work.
        if self.manifest.own_references:
            return await make(maker)
        key = json_digest(key, self.task.digest, self.manifest.grader_digest, self.manifest.runtime.digest)
        if self.manifest.tier != "namespace":  # Timings and trust differ between tiers.
            key = json_digest(key, self.manifest.tier)
        while True:
            found = await asyncio.to_thread(
                shared_results.read_or_reserve, self.storage.database, key, self.task.digest, self.lease.token
            )
            if isinstance(found, bytes):
                return found
            if found:
                data = await make(maker)
                await asyncio.to_thread(shared_results.fill, self.storage.database, key, data, maker.usage.cpu_seconds)
            else:
                await asyncio.sleep(_ONCE_POLL_SECONDS)
