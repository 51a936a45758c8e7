"""Tasks, answers and verdicts: what one trial consists of."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from functools import cached_property
from json.encoder import encode_basestring_ascii
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field, JsonValue

from evalplane.domain.base import Frozen, json_digest, optional, sha256
from evalplane.domain.boxes import EgressDecision
from evalplane.domain.failures import Status
from evalplane.domain.models import Flag, ModelCall
from evalplane.domain.traces import Trace


class Stage(StrEnum):
    SOLVE = "solve"
    GRADE = "grade"


class StoredFile(NamedTuple):
    """A large file that goes into the store as an object of its own."""

    digest: str
    path: Path | None  # None if the file is already in the store


@dataclass(frozen=True)
class Task:
    """One problem. Only its taskset reads `data`, which is all that a worker needs to grade it."""

    id: str
    data: bytes
    files: tuple[StoredFile, ...] = ()  # `data` names their digests, for `Context.open`.
    likely_seconds: float = 0.0  # The estimated time to grade an answer, so that slow tasks can go first.

    @cached_property
    def digest(self) -> str:
        return sha256(self.data)


class Answer(Frozen):
    format_version: Literal[1] = 1
    text: str | None = Field(description="What the solver gave, unchanged.")
    code: str = Field(description="The program that is graded.")
    own_code: str | None = optional(
        None, "The program by evalplane's extraction, where `code` follows a leaderboard's rule and differs from it."
    )
    continues_prompt: bool = Field(default=False, description="The text continues the task's prompt.")
    is_reply: bool = optional(False, "The code was extracted from the text, and the grader may read both.")
    flags: tuple[Flag, ...] = ()
    calls: tuple[ModelCall, ...] = ()
    traces: tuple[Trace, ...] = optional(())
    by_person: bool = optional(False)
    unfinished: bool = optional(False, "The attempt was interrupted. The answer is stored, but never graded.")
    files: dict[str, str] = optional({}, "The digest of a tar of each artifact, by its name.")
    state: dict[str, JsonValue] = optional({}, "What the solver keeps for the grader.")
    logs: dict[str, str] = optional({})
    egress: tuple[EgressDecision, ...] = optional(())
    extra: dict[str, JsonValue] = optional({}, "The other fields of its row in a samples file. No grader gets them.")

    def without_extra(self) -> "Answer":
        return self.model_copy(update={"extra": {}}) if self.extra else self

    @property
    def code_digest(self) -> str:
        """The digest of everything in the answer that a grader may read."""
        if self.traces or self.files or self.state or self.logs:
            return sha256(self.without_extra().to_bytes())
        if self.is_reply:
            return json_digest("reply", self.text, self.code)
        if self.own_code is not None:
            return json_digest(self.code, self.own_code)
        return program_digest(self.code)


def program_digest(code: str) -> str:
    """The `code_digest` of an answer that is only a program."""
    return sha256(code.encode("utf-8", "surrogatepass"))


def grade_key(grading_digest: str, task_digest: str, code_digest: str) -> str:
    """The verdict cache key. Trials with the same key get the same verdict."""
    return sha256(f"{grading_digest}:{task_digest}:{code_digest}".encode())


_FIELDS_OF_A_PROGRAM = {"text", "code", "continues_prompt", "own_code", "is_reply"}
_PROGRAM_AS_JSON = '{"calls":[],"code":%s,"continues_prompt":%s,"flags":[],"format_version":1,"text":%s}'


class GivenAnswer(NamedTuple):
    """An answer that is known before the run starts, as it will be stored."""

    data: bytes
    code_digest: str
    digest: str  # of its text and code, for the manifest

    @classmethod
    def from_answer(cls, answer: Answer) -> "GivenAnswer":
        text = "null" if answer.text is None else encode_basestring_ascii(answer.text)
        code = text if answer.code == answer.text else encode_basestring_ascii(answer.code)
        digest = sha256(f"[{text},{code}]".encode())
        if answer.own_code is not None or answer.is_reply or not answer.model_fields_set <= _FIELDS_OF_A_PROGRAM:
            return cls(answer.to_bytes(), answer.code_digest, digest)
        # The same bytes as `to_bytes` gives, in a third of the time. Nearly all rows of a samples file are like this.
        continues_prompt = "true" if answer.continues_prompt else "false"
        data = _PROGRAM_AS_JSON % (code, continues_prompt, text)
        return cls(data.encode(), program_digest(answer.code), digest)


class SuiteResult(Frozen):
    """The result of one list of tests. All but the first two fields describe its first failure."""

    status: Status
    tests: int
    reason: str = ""
    failed_test: int | None = Field(default=None, description="Counted from 0. Null if no single test is at fault.")
    cut_short: bool = Field(default=False, description="The process died, or the suite's own time ran out.")
    input: str | None = None
    expected: str | None = None
    actual: str | None = None


class TestOutcome(Frozen):
    """The result of one named test."""

    __test__ = False  # Stops pytest from collecting this class.

    name: str
    status: Literal["passed", "failed", "skipped", "not_run"]
    reason: str = optional("")


class Resources(Frozen):
    cpu_seconds: float = 0.0
    peak_memory_bytes: int = 0


class Verdict(Frozen):
    format_version: Literal[1] = 1
    status: Status
    reason: str = ""
    rewards: dict[str, float] = {}
    suites: dict[str, SuiteResult] = {}
    tests: tuple[TestOutcome, ...] = optional((), "From a grader whose tests have names.")
    resources: Resources = Resources()
    reference_digest: str | None = Field(default=None, description="The digest of the expected values and times.")
    notes: tuple[str, ...] = optional((), "The kinds of report notes that apply to this trial.")
    metrics: dict[str, float] = optional({}, "Figures that are not part of the reward.")
    recorded: bool = optional(False, "It needed a judge or a live box, and cannot be derived again.")
    grading: Literal["isolated", "shared_process"] = optional(
        "isolated", "Whether the tests had to run in the program's own process, where a result is easier to forge."
    )
    traces: tuple[Trace, ...] = optional((), "The judges' traces.")
    logs: dict[str, str] = optional({})
    egress: tuple[EgressDecision, ...] = optional(())

    @classmethod
    def from_tests(cls, tests: Iterable[TestOutcome]) -> "Verdict":
        """Passes if at least one test passed, and all others were skipped."""
        tests = tuple(tests)
        unmet = next((test for test in tests if test.status in ("failed", "not_run")), None)
        if unmet:
            reason = f"{unmet.name}: {unmet.reason or unmet.status.replace('_', ' ')}"
        else:
            reason = "" if any(test.status == "passed" for test in tests) else "no test ran"
        return cls(status=Status.TEST_FAILURE if reason else Status.PASSED, reason=reason, tests=tests)


class TrialName(Frozen):
    run_id: str
    task_id: str
    sample: int


class TrialRecord(Frozen):
    """A committed trial, as read from the store."""

    sequence: int
    task_id: str
    sample: int
    answer: Answer | None
    verdict: Verdict
    cached: bool = Field(description="The verdict came from the cache across runs.")
    graded_as: TrialName | None = Field(description="The trial with the same program that was actually graded.")
    damage: str | None = Field(default=None, description="Why an artifact of this trial cannot be trusted.")


class WorkerFacts(Frozen):
    """Facts about the machine and sandbox that only a worker knows. Each of its attempts refers to them."""

    format_version: Literal[1] = 1
    host: str
    process: str = Field(description="Boot, pid namespace, pid and start time.")
    version: str
    kernel: str
    machine: str
    tier: str | None = Field(description="Null for a worker that has no boxes.")
    proof: dict[str, str] = Field(description="What a program saw from inside the box.")
    enforced_by: dict[str, str]


class Attempt(Frozen):
    task_id: str
    sample: int
    trace_id: str = Field(description="The id of the trial's OpenTelemetry trace, which the logs also show.")
    stage: Stage
    started_at: datetime
    ended_at: datetime | None
    outcome: str | None
    error: str | None
    worker: WorkerFacts
