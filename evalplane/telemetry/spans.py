"""Spans. A trial's and an attempt's ids derive from their rows, so no context is propagated between processes."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

Attributes = dict[str, str | int | float | bool | tuple[str, ...] | None]


class SpanId(NamedTuple):
    trace: str
    span: str

    @classmethod
    def for_run(cls, run_id: str) -> "SpanId":
        digest = hashlib.sha256(run_id.encode()).hexdigest()
        return cls(digest[:32], digest[32:48])

    @classmethod
    def for_trial(cls, trace: str) -> "SpanId":
        return cls(trace, trace[:16])

    @classmethod
    def for_attempt(cls, trace: str, token: int) -> "SpanId":
        return cls(trace, f"{token:016x}")


@dataclass
class Span:
    name: str
    attributes: Attributes = field(default_factory=dict)
    id: SpanId | None = None  # None means a random id in the parent's trace
    parent: SpanId | None = None
    link: SpanId | None = None
    start: float = field(default_factory=time.time)
    end: float | None = None
    error: str | None = None
    is_call: bool = False


class SpanSink(Protocol):
    def record(self, span: Span) -> None: ...

    def flush(self) -> None: ...


sink: SpanSink | None = None
current_attempt: ContextVar[SpanId | None] = ContextVar("current_attempt", default=None)


@contextmanager
def within_attempt(name: str, attributes: Attributes, *, is_call: bool = False) -> Iterator[Span]:
    span = Span(name, attributes, parent=current_attempt.get(), is_call=is_call)
    try:
        yield span
    except Exception as error:
        span.error = span.error or type(error).__name__
        raise
    finally:
        if sink and span.parent:
            sink.record(span)
