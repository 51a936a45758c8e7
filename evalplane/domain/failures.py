"""The failure table, and the retry of storage outages. Everything that retries, scores or reports reads it."""

import math
import random
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from enum import StrEnum
from typing import TypeVar

from evalplane.domain.errors import StorageDown, Unavailable

T = TypeVar("T")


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
    LEFT_OUT = "left_out"  # The task's reference fails here, so the task is no part of the score.
    SKIPPED = "skipped"  # The run's stop rule was met before the trial was needed.

    @property
    def is_capability(self) -> bool:
        """Whether the status says something about the candidate, and so counts in the score."""
        return self not in _UNSCORED


_UNSCORED = frozenset({Status.INFRA_ERROR, Status.CANCELLED, Status.UNGRADED, Status.LEFT_OUT, Status.SKIPPED})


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
    STOPPED_EARLY = "stopped_early"
    INVALID = "invalid"


def trials_that_count(planned: int, counts: Mapping[Status, int]) -> int:
    """Drops the trials that were left out. Over a quarter point to a broken runtime, and count as missing instead."""
    left_out = counts.get(Status.LEFT_OUT, 0)
    return planned if left_out * 4 > planned else planned - left_out


def validity(planned: int, with_capability_verdict: int, *, damaged: bool) -> Validity:
    missing = planned - with_capability_verdict
    if damaged or missing * 10 > planned:
        return Validity.INVALID
    return Validity.PARTIAL if missing else Validity.VALID


def is_transient(http_status: int) -> bool:
    """Whether the status is transient. 507 (disk full) is, and 501 (not implemented) is not."""
    return http_status in (408, 429) or (http_status >= 500 and http_status != 501)


class OutageTimer:
    """Waits out a storage server that is restarting, full or cut off, so that an outage costs no trial an attempt.

    It retries for up to `seconds`. The default of 0 reports a wrong address at once.
    """

    def __init__(self, seconds: float = 0.0) -> None:
        self.seconds = seconds
        self.around: Callable[[], AbstractContextManager[object]] = nullcontext  # wraps each try

    def retry(self, server: str, action: Callable[[], T]) -> T:
        first_failure = None
        pause = 0.02
        while True:
            try:
                with self.around():
                    return action()
            except Unavailable as error:
                first_failure = first_failure or time.monotonic()
                if time.monotonic() - first_failure >= self.seconds:
                    raise StorageDown(f"{server} is not available: {error}") from error
            time.sleep(pause * random.uniform(0.5, 1.0))
            pause = min(pause * 2, 0.5)
