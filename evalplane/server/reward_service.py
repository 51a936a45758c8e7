"""Serves rewards: admits each request once, has a worker grade it, and records the result before answering.

While its sender waits, a request exists only in this process: if the process dies, the sender asks again. A request
that was answered with a ticket is a row under a lease, which any server with workers can take over.
"""

import asyncio
import json
import secrets
import socket
import traceback
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from evalplane import __version__
from evalplane.app.rewards.catalog import Catalog, NamedItem
from evalplane.app.settings import Settings
from evalplane.control_plane.store import rewards as store
from evalplane.control_plane.store.database import Database, TransactionBatcher
from evalplane.control_plane.store.rewards import RewardLookup, RewardRow, Stored
from evalplane.domain.base import json_digest
from evalplane.domain.boxes import TierName
from evalplane.domain.errors import BadInput, Conflict, DamagedArtifact, InfraFault, StopRun
from evalplane.domain.rewards import Grading, Reward
from evalplane.domain.runs import RuntimeInfo
from evalplane.domain.service import Token
from evalplane.executor.rewards.engine import missing
from evalplane.executor.rewards.protocol import PULSE_SECONDS, EncodedReward, Hello, RoutedJob, encode
from evalplane.grading.jobs import JOBS_DIGEST
from evalplane.server.config import ServerConfig
from evalplane.server.messages import Refusal
from evalplane.server.policy import Policy
from evalplane.server.reward_requests import (
    NewRecord,
    ParsedRequest,
    RequestParser,
    parse_run_code,
    replay_text,
    request_text,
    routed_task,
)
from evalplane.server.reward_workers import RewardHosting, RewardWorkers
from evalplane.server.subprocesses import Parsers
from evalplane.telemetry import instruments
from evalplane.telemetry.logs import log, warn

_MAX_QUEUED_BYTES = 512 << 20
_LARGE_ROW_BYTES = 256 << 10

_LEASE_SECONDS, _RENEW_SECONDS = 5.0, 1.0
_POLL_SECONDS = 0.2
_DELAY_SHARE, _MAX_DELAY_SECONDS = 0.4, 0.06
_TICKETS_AT_ONCE = 64
_ITEMS_IN_ONE_GO = 32
_SWEEP_SECONDS, _SWEPT_AT_ONCE = 60.0, 2000


class QueueLimit:
    """Limits the programs that wait for a box, and so their memory."""

    def __init__(self, max_programs: int) -> None:
        self._max_programs, self.programs, self._bytes = max_programs, 0, 0
        self._freed = asyncio.Event()

    def fits(self, programs: int, size: int) -> bool:
        """An empty queue takes a request of any size."""
        return not self.programs or (
            self.programs + programs <= self._max_programs and self._bytes + size <= _MAX_QUEUED_BYTES
        )

    def check(self, programs: int, size: int) -> None:
        if not self.fits(programs, size):
            raise Refusal(429, f"the queue of rewards is full: {self.programs:,} programs are in it")

    @contextmanager
    def taken(self, programs: int, size: int) -> Iterator[None]:
        self.programs += programs
        self._bytes += size
        try:
            yield
        finally:
            self.programs -= programs
            self._bytes -= size
            self._freed.set()

    async def wait_for(self, size: int) -> None:
        while not self.fits(1, size):
            self._freed.clear()
            await self._freed.wait()


@dataclass
class _Open:
    record: NewRecord
    work: asyncio.Task[bytes]
    has_ticket: bool = False


class RewardService:
    """Every method but the constructor runs on the API's event loop."""

    def __init__(
        self,
        settings: Settings,
        config: ServerConfig,
        database: Database,
        hostings: Sequence[RewardHosting],
        tier: TierName,
        runtime: RuntimeInfo,
    ) -> None:
        self._config, self._database, self._retention = config, database, config.rewards.retention
        # For a request that no worker has seen.
        self._grading = Grading(
            version=__version__,
            host=socket.gethostname(),
            tier=tier,
            python=runtime.python,
            runtime_digest=runtime.digest,
        )
        self._parser = RequestParser(tier, runtime.digest, tuple(config.max_limits), self._retention)
        self._parsers = Parsers()
        self._catalog = Catalog(settings, {dataset.name: dataset for dataset in config.rewards.datasets})
        hello = Hello(tier, runtime.digest, JOBS_DIGEST)
        self._pools = [RewardWorkers(hello, hosting, settings, database) for hosting in hostings]
        self._queue_limit = QueueLimit(config.rewards.queue)
        self._lookups = TransactionBatcher(partial(store.look_up, database), self.batch_delay)
        write = partial(store.write, database, _LEASE_SECONDS)
        # PostgreSQL takes a while to compress megabytes, so small rows do not share a transaction with large ones.
        self._writes, self._large_writes = (TransactionBatcher(write, self.batch_delay) for _ in range(2))
        self._open: dict[str, _Open] = {}

    def batch_delay(self) -> float:
        """Seconds that a request may wait to share a transaction with others.

        The delay grows with the queue, so it saves CPU time and leaves no box idle.
        """
        return min(max(pool.seconds_of_work for pool in self._pools) * _DELAY_SHARE, _MAX_DELAY_SECONDS)

    async def run_maintenance(self) -> None:
        """Runs until cancelled. Requests in progress are then dropped, and are not recorded as missing."""
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(_repeat(self._renew_tickets, _RENEW_SECONDS))
                group.create_task(_repeat(self._sweep, _SWEEP_SECONDS))
                for pool in self._pools:
                    group.create_task(_repeat(pool.run, PULSE_SECONDS))
        finally:
            for opened in self._open.values():
                opened.work.cancel()
            self._parsers.close()

    async def submit(self, token: Token, body: bytes, key: str | None) -> tuple[str, bytes | None]:
        """Returns the request's id and its result. The result is None if the answer is a ticket."""
        request_id = json_digest(token.owner, key)[:24] if key else secrets.token_hex(12)
        if request_id not in self._open:
            self._queue_limit.check(1, 0)
        request = await self._parsers.call(token.owner, len(body), self._parser.parse, request_id, token.owner, body)
        record = request.record
        del body
        if request.tasksets or request.limits.model_fields_set:
            Policy(self._config, token).check_rewards(request.tasksets, request.limits)
        if request_id not in self._open:
            self._queue_limit.check(len(request.items), 0)
            jobs, ungradable = await self._jobs(request)
            question = RewardLookup(key and request_id, [job.key for job in jobs] if request.cache else [])
            # Regrading one program costs little more than a lookup, and the first stored result wins anyway.
            needs_lookup = request.cache or (key and len(jobs) > 1)
            known, cached = await self._lookups.ask(question) if needs_lookup else (None, {})
            if known:
                _check_same(known, record)
                wait = request.deadline if request.wait is None else request.wait
                return request_id, known.result or await self.result(request_id, wait)
            if request_id not in self._open:
                self._queue_limit.check(len(jobs), record.size)
                self._start(record, self._finish(record, jobs, ungradable, cached, feeds_cache=request.cache))
        opened = self._open[request_id]
        _check_same(opened.record, record)
        await asyncio.wait([opened.work], timeout=request.wait)
        if opened.work.cancelled():
            raise StopRun("the server is stopping")
        if opened.work.done():
            return request_id, opened.work.result()
        known = await self._write(opened.record, opened.record.as_ticket())
        opened.has_ticket = True
        return request_id, known.result if known else None

    async def result(self, request_id: str, wait: float) -> bytes | None:
        """Waits for a ticket's result, whichever server is grading it."""
        loop = asyncio.get_running_loop()
        until = loop.time() + wait
        while True:
            opened = self._open.get(request_id)
            if opened:
                await asyncio.wait([opened.work], timeout=until - loop.time())
            known = (await self._lookups.ask(RewardLookup(request_id, []))).known
            if not known or known.result or loop.time() >= until:
                return known.result if known else None
            await asyncio.sleep(_POLL_SECONDS)

    async def request_text(self, stored: Stored) -> str:
        record = NewRecord.from_store(stored)
        return await self._parsers.call(record.summary.owner, record.size, request_text, record)

    async def replay(self, stored: Stored) -> str:
        """Grades the request again without the cache, and returns a `Replay` as JSON. The record does not change."""
        record, owner, result = NewRecord.from_store(stored), stored.summary.owner, stored.result or b""
        request = await self._parsers.call(owner, record.size, self._parser.parse_record, record)
        jobs, ungradable = await self._jobs(request)
        self._queue_limit.check(len(jobs), record.size)
        with self._queue_limit.taken(len(jobs), record.size):
            deadline = asyncio.get_running_loop().time() + request.deadline
            graded, _ = await self._pool(jobs).router.rewards(jobs, owner, deadline, shared=False)
        after = _in_order(graded, ungradable)
        return await self._parsers.call(owner, len(result), replay_text, record.summary.id, result, after)

    async def run_code(self, token: Token, body: bytes) -> str:
        """Returns a `RunCodeResponse` as JSON."""
        started, size = asyncio.get_running_loop().time(), len(body)
        job, seconds = await self._parsers.call(token.owner, size, parse_run_code, body)
        del body
        Policy(self._config, token).check_rewards(set(), job.task.recipe.limits)
        self._pool([job]).require()
        try:
            async with asyncio.timeout_at(started + seconds):
                await self._queue_limit.wait_for(size)
        except TimeoutError:
            raise InfraFault("the queue of rewards is full. Ask again.") from None
        with self._queue_limit.taken(1, size):
            return await self._pool([job]).router.run_code(job, token.owner, started + seconds)

    async def _jobs(self, request: ParsedRequest) -> tuple[list[RoutedJob], dict[int, Reward]]:
        """Also returns the missing rewards of the items that cannot be graded, by their places."""
        jobs, ungradable = [], {}
        for place, item in enumerate(request.items):
            found = await self._catalog.find(place, item, request.limits) if isinstance(item, NamedItem) else item
            if isinstance(found, RoutedJob):
                jobs.append(found)
            elif isinstance(found, Reward):
                ungradable[place] = found
            else:
                spec, answer = found
                key = spec.key(answer.code_digest, request.kind, self._parser.tier, self._parser.runtime_digest)
                jobs.append(RoutedJob(routed_task(spec), key, answer, request.kind))
                if place % _ITEMS_IN_ONE_GO == _ITEMS_IN_ONE_GO - 1:
                    await asyncio.sleep(0)
        self._pool(jobs).require()
        return jobs, ungradable

    def _pool(self, jobs: Sequence[RoutedJob]) -> RewardWorkers:
        return self._pools[-1 if all(job.task.recipe.is_light for job in jobs) else 0]

    def _start(self, record: NewRecord, work: Coroutine[Any, Any, bytes], *, has_ticket: bool = False) -> None:
        room, task = ExitStack(), asyncio.create_task(work)
        room.enter_context(self._queue_limit.taken(record.summary.items, record.size))
        self._open[record.summary.id] = _Open(record, task, has_ticket)

        def close(_: object) -> None:
            del self._open[record.summary.id]
            room.close()
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, Conflict):
                warn("rewards were not recorded", request=record.summary.id, error=str(error))

        task.add_done_callback(close)

    async def _finish(
        self,
        record: NewRecord,
        jobs: list[RoutedJob],
        ungradable: Mapping[int, Reward],
        cached: Mapping[str, tuple[str, bytes]],
        *,
        feeds_cache: bool,
    ) -> bytes:
        deadline = asyncio.get_running_loop().time() + (record.deadline - datetime.now(UTC)).total_seconds()
        found = {job.key: _hit(*cached[job.key]) for job in jobs if feeds_cache and job.key in cached}
        new = [job for job in jobs if job.key not in found]
        earned, grading = await self._pool(jobs).router.rewards(new, record.summary.owner, deadline)
        graded = {job.key: reward for job, reward in zip(new, earned, strict=True)}
        to_cache = {key: reward.text for key, reward in graded.items() if feeds_cache and reward.reward is not None}
        rewards = _in_order([found.get(job.key) or graded[job.key] for job in jobs], ungradable)
        return await self._record(record, rewards, grading, to_cache)

    async def _record(
        self, record: NewRecord, rewards: Sequence[EncodedReward], grading: Grading | None, to_cache: Mapping[str, str]
    ) -> bytes:
        row = record.finished(rewards, grading or self._grading, self._retention, to_cache)
        known = await self._write(record, row)
        if known and known.result:
            return known.result
        for status, count in Counter(reward.status for reward in rewards).items():
            instruments.REWARDS.record(count, status=status)
        absent = [reward.reason for reward in rewards if reward.reward is None]
        if absent:
            warn("rewards are missing", request=record.summary.id, count=len(absent), error=absent[0])
        return (row.result or "").encode()

    async def _write(self, record: NewRecord, row: RewardRow) -> store.KnownRequest | None:
        known = await (self._large_writes if record.size > _LARGE_ROW_BYTES else self._writes).ask(row)
        _check_same(known, record)
        return known

    async def _renew_tickets(self) -> None:
        held = [request_id for request_id, opened in self._open.items() if opened.has_ticket]
        max_tickets = _TICKETS_AT_ONCE if self._pools[0].exist and self._queue_limit.fits(1, 0) else 0
        if held or max_tickets:
            for request_id in await asyncio.to_thread(
                store.renew_and_claim, self._database, held, _LEASE_SECONDS, max_tickets
            ):
                stored = await asyncio.to_thread(store.get, self._database, request_id)
                if stored and request_id not in self._open:
                    log("a ticket is taken over", request=request_id)
                    record = NewRecord.from_store(stored)
                    self._start(record, self._take_over(record), has_ticket=True)

    async def _take_over(self, record: NewRecord) -> bytes:
        try:
            request = await self._parsers.call(record.summary.owner, record.size, self._parser.parse_record, record)
            jobs, ungradable = await self._jobs(request)
        except (BadInput, DamagedArtifact, StopRun) as error:
            if datetime.now(UTC) < record.deadline:  # Another server may be able to grade it.
                raise
            rewards = [EncodedReward.from_reward(missing(str(error)))] * record.summary.items
            return await self._record(record, rewards, None, {})
        return await self._finish(record, jobs, ungradable, {}, feeds_cache=request.cache)

    async def _sweep(self) -> None:
        while await asyncio.to_thread(store.sweep, self._database, _SWEPT_AT_ONCE) == _SWEPT_AT_ONCE:
            pass


async def _repeat(step: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await step()
        except StopRun:
            pass
        except Exception:
            warn("the upkeep of rewards failed", traceback=traceback.format_exc())
        await asyncio.sleep(seconds)


def _check_same(earlier: store.KnownRequest | NewRecord | None, record: NewRecord) -> None:
    if earlier and earlier.intent_digest != record.intent_digest:
        raise Conflict(f"this Idempotency-Key belongs to request {record.summary.id}, which asked for something else")


def _in_order(graded: Sequence[EncodedReward], ungradable: Mapping[int, Reward]) -> list[EncodedReward]:
    rewards = list(graded)
    for place, reward in ungradable.items():
        rewards.insert(place, EncodedReward.from_reward(reward))
    return rewards


def _hit(request_id: str, data: bytes) -> EncodedReward:
    fields = json.loads(data) | {"cached_from": request_id}
    return EncodedReward(fields["reward"], fields["verdict"]["status"], "", encode(fields))
