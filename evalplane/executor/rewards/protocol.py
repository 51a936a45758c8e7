"""The messages between a server's router and a reward worker."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from evalplane.domain.base import with_long_integers
from evalplane.domain.boxes import TierName
from evalplane.domain.limits import Limits
from evalplane.domain.rewards import Grading, Reward, RewardKind
from evalplane.domain.runtimes import Runtime
from evalplane.domain.trials import Answer, StoredFile

# Larger tests are fetched by the worker that lacks them, in chunks, so that they hold up no other message.
INLINE_BYTES, CHUNK_BYTES = 4 << 10, 1 << 20
PULSE_SECONDS = 1.0


class TaskRecipe(NamedTuple):
    """What a worker needs to build a task's grader."""

    id: str
    digest: str  # of the task's data
    data: bytes | None  # None if it must be fetched
    limits: Limits
    grader_digest: str = ""
    runtime: Runtime | None = None  # None for the default
    taskset: str | None = None  # None for a request's own tests
    options: dict[str, Any] | None = None
    task_id: str = ""
    files: tuple[StoredFile, ...] = ()

    @property
    def is_light(self) -> bool:
        """Whether any worker can build its grader at once."""
        return self.data is not None and not self.taskset


@dataclass(eq=False)
class RoutedTask:
    """The server's side of a task: its recipe, and the data that a worker may fetch."""

    recipe: TaskRecipe
    data: bytes


class RoutedJob(NamedTuple):
    """A job without an answer is a `run_code` request, which is its task's data."""

    task: RoutedTask
    key: str
    answer: Answer | str | None = None  # A string is a bare program.
    kind: RewardKind = "all"


class EncodedReward(NamedTuple):
    """A reward as JSON, with the fields that the server reads. The worker encodes it, so the server need not."""

    reward: float | None
    status: str
    reason: str
    text: str

    @classmethod
    def from_reward(cls, reward: Reward) -> Self:
        verdict = reward.verdict
        reason = verdict.reason if reward.reward is None else ""
        return cls(reward.reward, verdict.status.value, reason, encode(reward.model_dump()))


def encode(fields: object) -> str:
    return with_long_integers(json.dumps, fields, default=str, separators=(",", ":"))


# Server to worker.


class Hello(NamedTuple):
    tier: TierName
    runtime_digest: str
    jobs_digest: str


class StartJob(NamedTuple):
    number: int
    recipe: TaskRecipe
    key: str
    answer: Answer | str | None
    kind: RewardKind
    owner: str
    seconds_left: float
    lane: int


class CancelJob(NamedTuple):
    number: int


class Chunk(NamedTuple):
    number: int
    data: bytes | None  # None if the server no longer has it


# Worker to server.


class Ready(NamedTuple):
    slots: int
    grading: Grading


class NotReady(NamedTuple):
    reason: str


class Pulse(NamedTuple):
    is_leaving: bool  # It finishes its jobs, and wants no more.


class MovedToLane(NamedTuple):
    number: int
    lane: int


class JobDone(NamedTuple):
    number: int
    result: EncodedReward | str  # The string is a `run_code` response.
    grading: Grading | None  # None for the default runtime's


class JobFailed(NamedTuple):
    number: int
    reason: str
    retry: bool


class FetchChunk(NamedTuple):
    number: int
    recipe_id: str
    digest: str
    offset: int
