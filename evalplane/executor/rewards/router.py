"""A server's queue of reward jobs: places them on workers, and retries them as the failure table says.

A worker gets only a few jobs more than it has boxes. The rest wait here, so that a worker that joins has work at once.
There is a queue for each lane (see context.py), so quick programs never wait behind slow ones.
"""

import asyncio
import heapq
import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import SETBACK_LIMITS, Setback, is_spent, retry_delay
from evalplane.domain.rewards import Grading
from evalplane.executor.rewards import protocol
from evalplane.executor.rewards.channel import MessagePort
from evalplane.executor.rewards.context import LANE_COUNT
from evalplane.executor.rewards.engine import DEADLINE_PASSED, missing
from evalplane.executor.rewards.protocol import EncodedReward, RoutedJob, RoutedTask
from evalplane.telemetry import instruments
from evalplane.telemetry.logs import warn

_JOBS_PER_QUICK_BOX = 6
# A job that has been on a worker for this many pulses is also given to an idle box elsewhere.
_STRAGGLER_PULSES = 5
# After this many lost workers, a job may be their cause, and shares its next worker with no other such job.
_LOSSES_OF_A_SUSPECT = 2
# A worker looks this far down the queue for a task that it has, and passes over no job more often than this.
_LOOKAHEAD = 64
_TASKS_REMEMBERED = 256
# A client that was told to try again finds its program still in the queue, or done.
_LINGER_SECONDS = 5.0


class _Result(NamedTuple):
    value: EncodedReward | str | InfraFault
    grading: Grading | None = None


@dataclass(eq=False)
class _Job:
    number: int
    routed: RoutedJob
    owner: str
    deadline: float
    lane: int
    result: asyncio.Future[_Result]
    holders: int = 0
    workers: list["WorkerLink"] = field(default_factory=list)
    placed_at: int = 0  # in pulses
    passed_over: int = 0
    losses: int = 0
    faulty_hosts: tuple[str, ...] = ()  # one for each fault


# By deadline, and then in order of arrival.
_Queue = list[tuple[float, int, _Job]]


class WorkerLink:
    """The router's view of one worker."""

    def __init__(self, channel: MessagePort, name: str) -> None:
        self.channel, self.name = channel, name
        self.slots, self.host = 0, ""  # until it is ready
        self.grading: Grading | None = None
        self.is_leaving = False
        self.silent_pulses = 0
        self.jobs: dict[_Job, int] = {}  # with their lanes
        self.held = [0] * LANE_COUNT
        self.tasks: OrderedDict[str, None] = OrderedDict()  # that it probably has in its cache

    def has_room(self, lane: int) -> bool:
        """There is always room for a job to wait, since only a waiting job moves a slow one to the next lane."""
        return self.held[lane] < (self.slots + 1 if lane else self.slots * _JOBS_PER_QUICK_BOX)

    @property
    def has_idle_core(self) -> bool:
        """An actor has one box more than it has cores."""
        return len(self.jobs) < max(self.slots - 1, 1)

    @property
    def load(self) -> float:
        return len(self.jobs) / self.slots


class RewardRouter:
    """Belongs to one event loop. Deadlines use that loop's clock."""

    def __init__(self, hello: protocol.Hello, max_silent_pulses: int) -> None:
        self._hello, self._max_silent_pulses = hello, max_silent_pulses
        self._links: list[WorkerLink] = []
        self.ready: list[WorkerLink] = []  # those that take jobs
        self._jobs: dict[int, _Job] = {}
        self._shared: dict[str, _Job] = {}
        self._queues: list[dict[str, _Queue]] = [{} for _ in range(LANE_COUNT)]  # by lane and owner
        self._placed: list[Counter[str]] = [Counter() for _ in range(LANE_COUNT)]
        self._retries: deque[_Job] = deque()  # those that cannot go to just any worker
        self._tasks: WeakValueDictionary[str, RoutedTask] = WeakValueDictionary()
        self._fetches: set[asyncio.Task[None]] = set()
        self._numbers = itertools.count()
        self._pulses = self._done_in_this_pulse = 0
        self.jobs_per_second = 0.0  # in the last pulse

    @property
    def open_jobs(self) -> int:
        return len(self._jobs)

    async def rewards(
        self, jobs: Sequence[RoutedJob], owner: str, deadline: float, *, shared: bool = True
    ) -> tuple[list[EncodedReward], Grading | None]:
        """Also returns where the first job was graded. `shared` lets identical jobs under way share one reward."""
        held = [self._hold(job, owner, deadline, shared) for job in jobs]
        try:
            self._dispatch()
            if held:
                await asyncio.wait({job.result for job in held}, timeout=deadline - asyncio.get_running_loop().time())
            late = _Result(InfraFault(DEADLINE_PASSED if self.ready else f"{DEADLINE_PASSED}: there is no worker"))
            results = [job.result.result() if job.result.done() else late for job in held]
        finally:
            self._release(held)
        rewards = [_as_reward(job, result) for job, result in zip(jobs, results, strict=True)]
        return rewards, next((result.grading for result in results if result.grading), None)

    async def run_code(self, routed: RoutedJob, owner: str, deadline: float) -> str:
        """Returns the response as JSON. Raises InfraFault, also at the deadline."""
        loop, job = asyncio.get_running_loop(), self._hold(routed, owner, deadline, shared=True)
        try:
            self._dispatch()
            await asyncio.wait([job.result], timeout=deadline - loop.time())
        finally:
            loop.call_later(0 if job.result.done() else _LINGER_SECONDS, self._release, [job])
        if not job.result.done():
            raise InfraFault("the server is too busy to finish this program in time. Ask again.")
        value = job.result.result().value
        if isinstance(value, InfraFault):
            raise value
        return cast(str, value)

    async def use(self, link: WorkerLink, on_ready: Callable[[], object] = lambda: None) -> None:
        """Gives the worker jobs until it leaves. Raises ConnectionError if it is lost, or refuses."""
        self._links.append(link)
        link.channel.send(self._hello)
        try:
            while not link.is_leaving or link.jobs:
                messages, link.silent_pulses = await link.channel.receive(), 0
                for message in messages:
                    self._handle(link, message)
                    if isinstance(message, protocol.Ready):
                        on_ready()
                self._dispatch()
        finally:
            link.channel.close()
            self._links.remove(link)
            self.retire(link)
            for job in list(link.jobs):
                self._take_back(job, link)
                self._after_loss(job)
            self._dispatch()

    def retire(self, link: WorkerLink) -> None:
        """The worker finishes the jobs that it has, and gets no more."""
        link.is_leaving = True
        if link in self.ready:
            self.ready.remove(link)

    def review(self) -> None:
        """Call this once in each pulse. Counting calls, and not seconds, blames no worker for a stalled server."""
        self._pulses += 1
        self.jobs_per_second, self._done_in_this_pulse = self._done_in_this_pulse / protocol.PULSE_SECONDS, 0
        for link in self._links:
            link.silent_pulses += 1
            if link.silent_pulses > self._max_silent_pulses:
                warn("a reward worker went silent", worker=link.name)
                link.channel.close()
        idle = [link for link in self.ready if link.has_idle_core and link.silent_pulses < _STRAGGLER_PULSES]
        for link in self._links if idle else ():
            self._duplicate_stragglers(link, idle)
        for queues in () if self.ready else self._queues:  # With no worker, nothing else drops the jobs that expired.
            for owner, queue in list(queues.items()):
                queue[:] = sorted(entry for entry in queue if entry[2].number in self._jobs)
                if not queue:
                    del queues[owner]

    def _hold(self, routed: RoutedJob, owner: str, deadline: float, shared: bool) -> _Job:
        job = self._shared.get(routed.key) if shared else None
        if not job:
            task = self._tasks.setdefault(routed.task.recipe.id, routed.task)
            routed = routed if task is routed.task else routed._replace(task=task)
            # Another language takes too long to start for the first lane.
            lane = int(bool(task.recipe.runtime and task.recipe.runtime.find(None)))
            job = _Job(next(self._numbers), routed, owner, deadline, lane, asyncio.get_running_loop().create_future())
            if shared:
                self._shared[routed.key] = job
            self._jobs[job.number] = job
            self._enqueue(job)
        job.holders += 1
        return job

    def _release(self, jobs: Sequence[_Job]) -> None:
        for job in jobs:
            job.holders -= 1
            if not job.holders:
                if self._shared.get(job.routed.key) is job:
                    del self._shared[job.routed.key]
                self._close(job)
        self._dispatch()

    def _close(self, job: _Job, result: _Result | None = None) -> None:
        if self._jobs.pop(job.number, None) and result:
            job.result.set_result(result)
        for link in list(job.workers):
            self._cancel(job, link)

    def _handle(self, link: WorkerLink, message: object) -> None:
        match message:
            case protocol.JobDone(number, value, grading) if job := self._jobs.get(number):
                if job in link.jobs:
                    self._take_back(job, link)
                self._close(job, _Result(value, grading or link.grading))
                self._done_in_this_pulse += 1
            case protocol.MovedToLane(number, lane) if (job := self._jobs.get(number)) and job in link.jobs:
                self._after_move(job, link, lane)
            case protocol.JobFailed(number, reason, retry) if (job := self._jobs.get(number)) and job in link.jobs:
                self._take_back(job, link)
                self._after_fault(job, link, InfraFault(reason, retry=retry))
            case protocol.FetchChunk():
                fetch = asyncio.create_task(self._send_chunk(link, message))
                self._fetches.add(fetch)
                fetch.add_done_callback(self._fetches.remove)
            case protocol.Pulse(is_leaving=True):
                self.retire(link)
            case protocol.Ready(slots, grading) if not link.is_leaving:
                link.slots, link.host, link.grading = slots, grading.host, grading
                self.ready.append(link)
            case protocol.NotReady(reason):
                raise ConnectionError(reason)

    def _after_move(self, job: _Job, link: WorkerLink, lane: int) -> None:
        """The job stays if its new lane has a free box on this worker. Otherwise it waits here for the next one."""
        if lane <= link.jobs[job]:
            return
        job.lane = max(job.lane, lane)
        if link.held[lane] < link.slots and not self._queues[lane]:
            self._take_back(job, link)
            self._count(job, link, lane)
        else:
            self._cancel(job, link)
            self._enqueue(job)

    def _after_fault(self, job: _Job, link: WorkerLink, fault: InfraFault) -> None:
        """A fault may be one machine's. So even one that a retry there cannot fix is tried on another machine."""
        job.faulty_hosts += (link.host,)
        if job.workers:
            return
        faults = len(job.faulty_hosts)
        has_other_host = any(other.host not in job.faulty_hosts for other in self.ready)
        if faults >= SETBACK_LIMITS[Setback.FAULT] or not (fault.retry or (has_other_host and faults == 1)):
            self._close(job, _Result(fault, link.grading))
            return
        instruments.RETRIES.record(1, cause=Setback.FAULT)
        delay = 0.0 if has_other_host else retry_delay(Setback.FAULT, faults - 1)
        asyncio.get_running_loop().call_later(delay, self._retry, job)

    def _after_loss(self, job: _Job) -> None:
        if job.workers:
            return
        job.losses += 1
        if is_spent(Setback.LOST, job.losses):
            self._close(job, _Result(InfraFault(f"{job.losses} workers were lost while they graded it")))
            return
        instruments.RETRIES.record(1, cause=Setback.LOST)
        if job.losses >= _LOSSES_OF_A_SUSPECT:
            self._retries.append(job)
        else:
            self._enqueue(job)

    def _retry(self, job: _Job) -> None:
        self._retries.append(job)
        self._dispatch()

    def _duplicate_stragglers(self, link: WorkerLink, idle: list[WorkerLink]) -> None:
        """The first verdict counts. On one machine, a copy helps only if the job is waiting or its worker is stuck."""
        is_stuck = link.silent_pulses >= _STRAGGLER_PULSES
        for job, lane in reversed(list(link.jobs.items())):
            if len(job.workers) > 1 or job.losses or self._pulses - job.placed_at < _STRAGGLER_PULSES:
                continue
            is_held_up = is_stuck or link.held[lane] > link.slots
            others = (other for other in idle if other.has_idle_core and (is_held_up or other.host != link.host))
            other = next((other for other in others if other is not link), None)
            if not other:
                return
            self._start(job, other)

    def _enqueue(self, job: _Job) -> None:
        if not job.workers:
            heapq.heappush(self._queues[job.lane].setdefault(job.owner, []), (job.deadline, job.number, job))

    def _dispatch(self) -> None:
        if self._retries and self.ready:
            self._dispatch_retries()
        for lane, queues in enumerate(self._queues):
            links = [link for link in self.ready if link.has_room(lane)] if queues else []
            while queues and links:
                # Owners get equally many places, and so equal time in boxes.
                owner = min(queues, key=self._placed[lane].__getitem__)
                job = heapq.heappop(queues[owner])[2]
                if job.number in self._jobs:
                    job, link = self._match(job, queues[owner], links)
                    self._start(job, link)
                    if not link.has_room(lane):
                        links.remove(link)
                queue = queues.pop(owner)
                if queue:
                    queues[owner] = queue  # Last, so that owners with equally many places take turns.

    def _dispatch_retries(self) -> None:
        for _ in range(len(self._retries)):
            job = self._retries.popleft()
            if job.number not in self._jobs:
                continue
            links = [link for link in self.ready if link.host not in job.faulty_hosts] or self.ready
            if job.losses >= _LOSSES_OF_A_SUSPECT:
                links = [link for link in links if all(other.losses < _LOSSES_OF_A_SUSPECT for other in link.jobs)]
            if links:
                self._start(job, min(links, key=lambda link: link.load))
            else:
                self._retries.append(job)

    def _match(self, first: _Job, queue: _Queue, links: list[WorkerLink]) -> tuple[_Job, WorkerLink]:
        """Chooses a worker for the first job: one with an idle core, and then one that has the task.

        A busy worker that would have to fetch a task which another has, takes a later job if that saves the fetch.
        """
        recipe = first.routed.task.recipe
        link = min(links, key=lambda link: (not link.has_idle_core, recipe.id not in link.tasks, link.load))
        if recipe.is_light or link.has_idle_core or first.passed_over >= _LOOKAHEAD or self._suits(first, link):
            return first, link
        passed, chosen = [first], first
        while queue and len(passed) < _LOOKAHEAD and chosen is first:
            job = heapq.heappop(queue)[2]
            if job.number in self._jobs:
                passed.append(job)
                is_new_task = job.routed.task is not passed[-2].routed.task
                chosen = job if is_new_task and self._suits(job, link) else first
        first.passed_over += 1
        for job in passed:
            if job is not chosen:
                heapq.heappush(queue, (job.deadline, job.number, job))
        return chosen, link

    def _suits(self, job: _Job, link: WorkerLink) -> bool:
        task = job.routed.task.recipe.id
        return task in link.tasks or not any(task in other.tasks for other in self.ready)

    def _start(self, job: _Job, link: WorkerLink) -> None:
        routed, seconds_left = job.routed, job.deadline - asyncio.get_running_loop().time()
        recipe = routed.task.recipe
        link.channel.send(
            protocol.StartJob(
                job.number, recipe, routed.key, routed.answer, routed.kind, job.owner, seconds_left, job.lane
            )
        )
        job.placed_at = self._pulses
        self._count(job, link, job.lane)
        link.tasks[recipe.id] = None
        link.tasks.move_to_end(recipe.id)
        if len(link.tasks) > _TASKS_REMEMBERED:
            link.tasks.popitem(last=False)

    def _count(self, job: _Job, link: WorkerLink, lane: int) -> None:
        job.workers.append(link)
        link.jobs[job] = lane
        link.held[lane] += 1
        self._placed[lane][job.owner] += 1

    def _take_back(self, job: _Job, link: WorkerLink) -> None:
        job.workers.remove(link)
        lane = link.jobs.pop(job)
        link.held[lane] -= 1
        self._placed[lane][job.owner] -= 1

    def _cancel(self, job: _Job, link: WorkerLink) -> None:
        link.channel.send(protocol.CancelJob(job.number))
        self._take_back(job, link)

    async def _send_chunk(self, link: WorkerLink, wanted: protocol.FetchChunk) -> None:
        task, data = self._tasks.get(wanted.recipe_id), None
        if task and wanted.digest == task.recipe.digest:
            data = task.data[wanted.offset : wanted.offset + protocol.CHUNK_BYTES]
        elif task and (path := dict(task.recipe.files).get(wanted.digest)):
            data = await asyncio.to_thread(_read_chunk, path, wanted.offset)
        link.channel.send(protocol.Chunk(wanted.number, data))


def _read_chunk(path: Path, offset: int) -> bytes | None:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(protocol.CHUNK_BYTES)
    except OSError:
        return None


def _as_reward(job: RoutedJob, result: _Result) -> EncodedReward:
    if isinstance(result.value, InfraFault):
        return EncodedReward.from_reward(missing(str(result.value), job.key, job.task.recipe.grader_digest))
    return cast(EncodedReward, result.value)
