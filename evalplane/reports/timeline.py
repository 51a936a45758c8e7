"""When a run's attempts took place: each one of a small run, and counts by slice of time for a large one."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from evalplane.domain.trials import Attempt

MAX_SPANS, SLICES = 400, 90


class AttemptSpan(NamedTuple):
    """Times are in seconds since 1970. An attempt that is open has no outcome."""

    start: float
    end: float
    stage: str
    outcome: str | None
    task_id: str
    sample: int

    @classmethod
    def from_attempt(cls, attempt: Attempt) -> "AttemptSpan":
        start, end = attempt.started_at.timestamp(), (attempt.ended_at or attempt.started_at).timestamp()
        return cls(start, max(start, end), attempt.stage, attempt.outcome, attempt.task_id, attempt.sample)


class Slice(NamedTuple):
    """The attempts of one kind that ended in one of the `SLICES` equal parts of the time."""

    number: int
    stage: str
    outcome: str | None
    attempts: int


class Timeline(NamedTuple):
    """A run's attempts over time, as either spans or slices but never both."""

    start: float = 0.0
    end: float = 0.0
    spans: list[AttemptSpan] = []
    slices: list[Slice] = []

    @classmethod
    def from_spans(cls, given: Iterable[AttemptSpan]) -> "Timeline":
        spans = list(given)
        if not spans:
            return cls()
        start, end = min(span.start for span in spans), max(span.end for span in spans)
        if len(spans) <= MAX_SPANS:
            return cls(start, end, spans=sorted(spans, key=lambda span: span[:2]))
        scale = SLICES / (end - start or 1)
        counts = Counter((min(int((span.end - start) * scale), SLICES - 1), span.stage, span.outcome) for span in spans)
        return cls(start, end, slices=[Slice(*kind, attempts) for kind, attempts in counts.items()])
