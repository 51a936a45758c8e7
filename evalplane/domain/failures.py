"""The failure table. Everything that retries, scores or reports reads it from here."""

import math
from enum import StrEnum


class Status(StrEnum):
    PASSED = "passed"
    SCORED = "scored"
    COMPILE_ERROR = "compile_error"
    TEST_FAILURE = "test_failure"
    TIMEOUT = "timeout"
    OOM = "oom"
    POLICY_VIOLATION = "policy_violation"
    INFRA_ERROR = "infra_error"
    CANCELLED = "cancelled"
    UNGRADED = "ungraded"

    @property
    def is_capability(self) -> bool:
        """Whether the status says something about the candidate, and so counts in the score."""
        return self not in (Status.INFRA_ERROR, Status.CANCELLED, Status.UNGRADED)


class Setback(StrEnum):
    """The ways in which an attempt can end without a result to commit."""

    FAULT = "fault"
    FATAL = "fatal"  # a fault that a retry cannot fix
    LOST = "lost"  # its worker died, or its lease ran out
    RELEASED = "released"  # the command was stopped or killed


# A trial becomes `infra_error` at this many setbacks of one kind. A lost worker takes all its trials with
# it, even those that did not kill it, so losses have a higher limit than faults. A release is nobody's fault.
SETBACK_LIMITS = {Setback.FAULT: 3, Setback.FATAL: 1, Setback.LOST: 8}


# With each loss a trial shares its worker with fewer others, and in the end with none. So a trial that kills its
# worker reaches the limit alone.
_MAX_ATTEMPTS_AFTER_LOSSES = (math.inf, math.inf, 64, 16, 4, 1)


def max_attempts_in_worker(losses: int) -> float:
    """How many trials, this one included, may share a worker after this trial has lost `losses` workers."""
    return _MAX_ATTEMPTS_AFTER_LOSSES[min(losses, len(_MAX_ATTEMPTS_AFTER_LOSSES) - 1)]


def is_spent(setback: Setback, count: int) -> bool:
    return setback in SETBACK_LIMITS and count >= SETBACK_LIMITS[setback]


def retry_delay(setback: Setback, count: int) -> float:
    return 0.25 * 2.0**count if setback is Setback.FAULT else 0.0


class Validity(StrEnum):
    VALID = "valid"
    PARTIAL = "partial"
    INVALID = "invalid"


def validity(planned: int, with_capability_verdict: int, *, damaged: bool) -> Validity:
    missing = planned - with_capability_verdict
    if damaged or missing * 10 > planned:
        return Validity.INVALID
    return Validity.PARTIAL if missing else Validity.VALID
