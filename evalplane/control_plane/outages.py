"""Waits out a storage server that is restarting, full or cut off. An outage costs no trial an attempt."""

import random
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from evalplane.domain.errors import StopRun

T = TypeVar("T")


class Unavailable(Exception):
    """A transient failure, which is worth a retry."""


class StorageDown(StopRun):
    """An outage has lasted longer than the OutageTimer allows. Unlike a refusal, it may still end."""


def is_transient(http_status: int) -> bool:
    """Whether the status is transient. 507 (disk full) is, and 501 (not implemented) is not."""
    return http_status in (408, 429) or (http_status >= 500 and http_status != 501)


class OutageTimer:
    """Retries transient failures for up to `seconds`. The default of 0 reports a wrong address at once."""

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
