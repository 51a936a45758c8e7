"""Turns a reward request into its record and its jobs. This takes only CPU time, and works in any process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, NamedTuple, Self

from evalplane.app.rewards.catalog import ItemReader, NamedItem, OwnItem
from evalplane.control_plane.store.rewards import RewardRow, Stored
from evalplane.domain.base import sha256
from evalplane.domain.boxes import TierName
from evalplane.domain.errors import BadInput, DamagedArtifact
from evalplane.domain.limits import Limits
from evalplane.domain.rewards import (
    Grading,
    Replay,
    Replayed,
    Reward,
    RewardBatch,
    RewardKind,
    RewardRequest,
    RewardSummary,
    Tests,
    ordered_json,
    parse_ordered_json,
)
from evalplane.domain.run_code import RunCodeRequest
from evalplane.domain.runtimes import DEFAULT_RUNTIME, Runtime
from evalplane.domain.text import shorten
from evalplane.domain.trials import program_digest
from evalplane.executor.rewards import protocol
from evalplane.executor.rewards.engine import GradingSpec
from evalplane.executor.rewards.protocol import EncodedReward, RoutedJob, RoutedTask, TaskRecipe
from evalplane.server.messages import json_text, parse_model

_FORMAT_VERSION = 1
# Larger tests are stored once, apart from the requests that name them.
_INLINE_BYTES = 2048
_MIN_MEBIBYTES = 64
# veRL gives up ten seconds after its two time-outs, and retries only if it has had its 504 by then.
_RUN_CODE_SPARE_SECONDS = 7.0


@dataclass(frozen=True)
class NewRecord:
    """A request in the form in which it is stored."""

    summary: RewardSummary
    deadline: datetime
    intent_digest: str
    text: str
    tests: dict[str, bytes]

    @classmethod
    def from_request(cls, request_id: str, owner: str, request: RewardRequest, retention: float) -> Self:
        """`deadline` and `wait` are left out of the stored text, so that a retry may change them."""
        large: dict[str, bytes] = {}

        def stored(tests: Tests | None) -> dict[str, Any]:
            if tests and len(tests.data) > _INLINE_BYTES:
                large[tests.digest] = tests.data
                return {"tests": tests.digest}
            return {"tests": parse_ordered_json(tests.data)} if tests else {}

        fields = request.model_dump(exclude={"tests", "items", "deadline", "wait"}) | stored(request.tests)
        fields["labels"] = dict(sorted(request.labels.items()))
        items = [item.model_dump(exclude={"tests"}, exclude_none=True) | stored(item.tests) for item in request.items]
        data, now = ordered_json({"format_version": _FORMAT_VERSION, **fields, "items": items}), datetime.now(UTC)
        summary = RewardSummary(
            id=request_id,
            state="pending",
            owner=owner,
            labels=request.labels,
            created_at=now,
            expires_at=now + timedelta(seconds=retention),
            items=len(items),
        )
        return cls(summary, now + timedelta(seconds=request.deadline), sha256(data), data.decode(), large)

    @classmethod
    def from_store(cls, stored: Stored) -> Self:
        return cls(stored.summary, stored.deadline, stored.intent_digest, stored.request.decode(), stored.tests)

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.tests.values()))

    def request(self) -> RewardRequest:
        """Parses the stored request, and checks every part against its digest."""
        fields = parse_ordered_json(self.text)
        sound = {digest: data for digest, data in self.tests.items() if sha256(data) == digest}
        parsed = {digest: Tests.model_validate(parse_ordered_json(data)) for digest, data in sound.items()}
        named = [target for target in (fields, *fields["items"]) if isinstance(target.get("tests"), str)]
        if sha256(self.text.encode()) != self.intent_digest or any(target["tests"] not in parsed for target in named):
            raise DamagedArtifact(f"the record of request {self.summary.id} does not match its digest")
        for target in named:
            target["tests"] = parsed[target["tests"]]
        del fields["format_version"]
        return RewardRequest.model_validate(fields)

    def as_ticket(self) -> RewardRow:
        """The row of a pending request. It does not expire before the deadline."""
        retention = self.summary.expires_at - self.summary.created_at
        summary = self.summary.model_copy(update={"expires_at": self.deadline + retention})
        return RewardRow(summary, self.intent_digest, self.deadline, self.text, None, {}, self.tests)

    def finished(
        self, rewards: Sequence[EncodedReward], grading: Grading, retention: float, cached: Mapping[str, str]
    ) -> RewardRow:
        given = [reward.reward for reward in rewards if reward.reward is not None]
        summary = self.summary.model_copy(
            update={
                "state": "finished",
                "missing": len(rewards) - len(given),
                "mean": sum(given) / len(given) if given else None,
                "expires_at": datetime.now(UTC) + timedelta(seconds=retention),
            }
        )
        head = json_text({**dict(summary), "format_version": _FORMAT_VERSION, "graded_by": grading})
        result = f'{head[:-1]},"rewards":[{",".join(reward.text for reward in rewards)}]}}'
        return RewardRow(summary, self.intent_digest, self.deadline, self.text, result, cached, self.tests)


class ParsedRequest(NamedTuple):
    record: NewRecord
    items: list[RoutedJob | NamedItem | Reward]
    kind: RewardKind
    limits: Limits
    tasksets: set[str]
    cache: bool
    deadline: float
    wait: float | None


class RequestParser(NamedTuple):
    tier: TierName
    runtime_digest: str
    max_limits: tuple[tuple[str, float], ...]
    retention: float

    def parse(self, request_id: str, owner: str, body: bytes) -> ParsedRequest:
        request = parse_model(body, RewardRequest)
        return self._parsed(NewRecord.from_request(request_id, owner, request, self.retention), request)

    def parse_record(self, record: NewRecord) -> ParsedRequest:
        try:
            return self._parsed(record, record.request())
        except ValueError as error:  # A newer server may have written it.
            raise BadInput(f"this server cannot read request {record.summary.id}: {shorten(str(error), 300)}") from None

    def _parsed(self, record: NewRecord, request: RewardRequest) -> ParsedRequest:
        items: list[RoutedJob | NamedItem | Reward] = []
        tasks: dict[tuple[str, str], RoutedTask] = {}
        for item in _item_reader(self.max_limits).read(request):
            if not isinstance(item, OwnItem):
                items.append(item)
                continue
            spec, program = item
            name = spec.digest, spec.task.digest
            task = tasks.get(name) or tasks.setdefault(name, routed_task(spec))
            key = spec.key(program_digest(program), request.reward, self.tier, self.runtime_digest)
            items.append(RoutedJob(task, key, program, request.reward))
        tasksets = {target.taskset for target in (request, *request.items) if target.taskset}
        return ParsedRequest(
            record, items, request.reward, request.limits, tasksets, request.cache, request.deadline, request.wait
        )


@cache
def _item_reader(max_limits: tuple[tuple[str, float], ...]) -> ItemReader:
    return ItemReader(dict(max_limits))


def routed_task(spec: GradingSpec) -> RoutedTask:
    task, taskset = spec.task, spec.taskset
    recipe = TaskRecipe(
        id=f"{spec.digest} {task.digest} {task.id}",
        digest=task.digest,
        data=_if_small(task.data),
        limits=spec.limits,
        grader_digest=spec.grader_digest,
        runtime=_unless_default(spec.runtime),
        taskset=taskset.name if taskset else None,
        options=taskset.recorded_options() if taskset else None,
        task_id=task.id,
        files=task.files,
    )
    return RoutedTask(recipe, task.data)


def parse_run_code(body: bytes) -> tuple[RoutedJob, float]:
    """Also returns the seconds within which the client needs its answer."""
    request = parse_model(body, RunCodeRequest)
    memory = {"memory": max(request.memory_limit_MB, _MIN_MEBIBYTES) << 20} if request.memory_limit_MB > 0 else {}
    limits, data = Limits.model_validate({"time": request.run_timeout, **memory}), request.to_bytes()
    digest, runtime = sha256(data), _unless_default(Runtime.named(request.language))
    task = RoutedTask(TaskRecipe(digest, digest, _if_small(data), limits, runtime=runtime), data)
    return RoutedJob(task, digest), request.compile_timeout + request.run_timeout + _RUN_CODE_SPARE_SECONDS


def request_text(record: NewRecord) -> str:
    return json_text(record.request().model_dump(exclude_unset=True))


def replay_text(request_id: str, result: bytes, replayed: Sequence[EncodedReward]) -> str:
    before, after = RewardBatch.from_bytes(result).rewards or [], [Reward.from_bytes(new.text) for new in replayed]
    pairs = list(enumerate(zip(before, after, strict=True)))
    replay = Replay(
        id=request_id,
        items=len(after),
        differences=[
            Replayed(item=item, recorded=old, replayed=new)
            for item, (old, new) in pairs
            if (old.reward, old.verdict.status) != (new.reward, new.verdict.status)
        ],
        changed_keys=sum(old.key != new.key for _, (old, new) in pairs),
        recorded_graders=list(dict.fromkeys(reward.grader_digest for reward in before)),
        replayed_graders=list(dict.fromkeys(reward.grader_digest or "" for reward in after)),
    )
    return json_text(replay)


def _if_small(data: bytes) -> bytes | None:
    return data if len(data) <= protocol.INLINE_BYTES else None


def _unless_default(runtime: Runtime) -> Runtime | None:
    return None if runtime is DEFAULT_RUNTIME or runtime == DEFAULT_RUNTIME else runtime
