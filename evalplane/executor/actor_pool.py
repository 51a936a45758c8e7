"""Starts the Ray actors of one stage, collects their heartbeats, and replaces dead or unresponsive ones."""

import contextlib
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayError

from evalplane.domain.service import PoolStatus, RewardWorkerAddress
from evalplane.domain.trials import Stage
from evalplane.executor.actor import Assignment, Heartbeat
from evalplane.executor.pool_actor import box_actor, model_actor
from evalplane.telemetry import instruments
from evalplane.telemetry.logs import log, warn

_HEARTBEAT_SECONDS, _AWAY_SECONDS = 0.5, 5.0
_SILENT_LEASES, _MIN_SILENCE_SECONDS = 4, 15.0
_BACKLOG_SECONDS = 1.0
_BUSY_CPU = 0.7
_MAX_PAUSE_SECONDS = 8.0
_NAMES = {Stage.SOLVE: "models", Stage.GRADE: "boxes"}


@dataclass(eq=False)
class _Member:
    name: str  # the prefix of its workers' ids
    slots: int
    actor: Any
    work: Any
    heartbeat: Any = None
    next_heartbeat_at: float = 0.0
    heard_at: float | None = None  # None until Ray has scheduled the actor
    busy_at: float = field(default_factory=time.monotonic)
    is_ready: bool = False
    is_leaving: bool = False
    cpu_seconds: float = 0.0
    cpu_share: float = 0.0
    reward_address: RewardWorkerAddress | None = None


class ActorPool:
    def __init__(
        self, stage: Stage, assignment: Assignment, on_death: Callable[[str], bool], write_log: Callable[[str], object]
    ) -> None:
        self.stage, self.name, self._assignment = stage, _NAMES[stage], assignment
        self._on_death, self._write_log = on_death, write_log
        self._members: list[_Member] = []
        self._wanted = 0
        self._backlog_since = math.inf
        self._start_at = self._listened_at = 0.0
        self._failed_starts = 0
        self._problem: str | None = None

    @property
    def status(self) -> PoolStatus:
        ready = sum(member.is_ready and not member.is_leaving for member in self._members)
        return PoolStatus(ready=ready, wanted=self._wanted, problem=None if ready else self._problem)

    @property
    def reward_workers(self) -> list[RewardWorkerAddress]:
        return [member.reward_address for member in self._members if member.reward_address and not member.is_leaving]

    @property
    def calls(self) -> list[Any]:
        return [call for member in self._members for call in (member.work, member.heartbeat) if call is not None]

    def listen(self, ended: set[Any]) -> None:
        now = time.monotonic()
        max_silence = max(_SILENT_LEASES * self._assignment.lease_seconds, _MIN_SILENCE_SECONDS)
        was_away, self._listened_at = now - self._listened_at > _AWAY_SECONDS, now
        for member in list(self._members):
            if was_away and member.heard_at:  # This process was stalled, so the actor is not to blame.
                member.heard_at = now
            if member.heartbeat in ended:
                with contextlib.suppress(RayError):  # The actor's `work` call will raise the same error.
                    self._hear(member, ray.get(member.heartbeat))
                member.heartbeat, member.next_heartbeat_at = None, now + _HEARTBEAT_SECONDS
            if member.work in ended:
                self._see_off(member)
            elif member.heard_at and now - member.heard_at > max_silence:
                self._bury(member, "it went silent")
            elif member.heartbeat is None and now >= member.next_heartbeat_at:
                member.heartbeat = member.actor.heartbeat.remote()

    def resize(self, bounds: tuple[int, int], slots: int, has_backlog: bool, idle_seconds: float) -> None:
        for member in [member for member in self._members if member.slots != slots and not member.is_leaving]:
            self._dismiss(member, math.inf)
        now, staying = time.monotonic(), [member for member in self._members if not member.is_leaving]
        self._backlog_since = min(self._backlog_since, now) if has_backlog else math.inf
        if has_backlog and not self._wanted:
            self._wanted = 1
        elif now - self._backlog_since >= _BACKLOG_SECONDS and all(map(self._is_stretched, staying)):
            self._wanted, self._backlog_since = max(self._wanted, 2 * len(staying)), now
        elif not has_backlog:
            idle = sum(now - member.busy_at > idle_seconds for member in staying)
            self._wanted = min(self._wanted, len(staying) - idle) if idle else self._wanted
        self._wanted = min(max(self._wanted, bounds[0]), bounds[1])
        for member in sorted(staying, key=lambda member: (member.is_ready, member.busy_at))[: -self._wanted or None]:
            self._dismiss(member, math.inf)
        for _ in range(self._wanted - len(staying) if now >= self._start_at else 0):
            self._start(slots)

    def drain(self, within: float) -> None:
        self._wanted = 0
        for member in list(self._members):
            self._dismiss(member, within)

    def kill(self) -> None:
        for member in list(self._members):
            self._bury(member, "it did not stop in time")

    def _is_stretched(self, member: _Member) -> bool:
        """Whether more actors would help. A model actor counts only if its CPU is busy, since calls mostly wait on the
        endpoint's limits."""
        return member.is_ready and (self.stage is Stage.GRADE or member.cpu_share > _BUSY_CPU)

    def _start(self, slots: int) -> None:
        name = f"{secrets.token_hex(6)}-"
        actor = box_actor(slots) if self.stage is Stage.GRADE else model_actor()
        self._members.append(_Member(name, slots, actor, actor.work.remote(self._assignment, name, self.stage, slots)))

    def _hear(self, member: _Member, heartbeat: Heartbeat) -> None:
        now = time.monotonic()
        member.cpu_share = (heartbeat.cpu_seconds - member.cpu_seconds) / max(now - (member.heard_at or 0.0), 0.1)
        member.cpu_seconds, member.heard_at = heartbeat.cpu_seconds, now - heartbeat.stalled_seconds
        if heartbeat.is_ready and not member.is_ready:
            member.is_ready, member.busy_at, self._failed_starts, self._problem = True, now, 0, None
            log("a worker is ready", pool=self.name, worker=member.name)
        member.reward_address = heartbeat.reward_address
        if heartbeat.load:
            member.busy_at = now
        for line in heartbeat.log:
            self._write_log(line)

    def _dismiss(self, member: _Member, within: float) -> None:
        member.is_leaving = True
        if member.heard_at is None:
            self._remove(member)
        else:
            member.actor.drain.remote(within)

    def _see_off(self, member: _Member) -> None:
        try:
            problem = ray.get(member.work)
        except RayError as error:
            self._bury(member, " ".join(str(error).split())[-500:])
            return
        with contextlib.suppress(RayError):
            for line in ray.get(member.actor.heartbeat.remote(), timeout=1).log:
                self._write_log(line)
        self._remove(member)
        if problem:
            warn("a worker cannot work", pool=self.name, worker=member.name, error=problem)
            self._hold_back(problem)

    def _bury(self, member: _Member, why: str) -> None:
        warn("a worker was lost", pool=self.name, worker=member.name, error=why)
        instruments.WORKERS_LOST.record(1, pool=self.name)
        had_work = self._remove(member)
        if not (member.is_ready or had_work):
            self._hold_back(None if self._failed_starts < 2 else f"Ray's workers die as they start: {why}")

    def _remove(self, member: _Member) -> bool:
        self._members.remove(member)
        ray.kill(member.actor)
        return self._on_death(member.name)

    def _hold_back(self, problem: str | None) -> None:
        self._problem = problem
        self._failed_starts += 1
        self._start_at = time.monotonic() + min(0.25 * 2 ** min(self._failed_starts, 10), _MAX_PAUSE_SECONDS)
