"""Hands finished spans to the OpenTelemetry SDK, with the ids that we chose."""

import os
import threading
from collections.abc import Sequence

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from evalplane import __version__
from evalplane.domain.text import printable
from evalplane.telemetry.instruments import Span, SpanId

# One commit batch would overflow the SDK's default queue.
_QUEUE_SIZE = 65_536


class _ChosenIds(RandomIdGenerator, threading.local):
    next: SpanId | None = None

    def generate_trace_id(self) -> int:
        return int(self.next.trace, 16) if self.next else super().generate_trace_id()

    def generate_span_id(self) -> int:
        return int(self.next.span, 16) if self.next else super().generate_span_id()


class OtelSpanSink:
    def __init__(self, resource: Resource, exporters: Sequence[SpanExporter]) -> None:
        self._ids = _ChosenIds()
        self._provider = TracerProvider(resource=resource, id_generator=self._ids, shutdown_on_exit=False)
        size = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else _QUEUE_SIZE
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=size))
        self._tracer = self._provider.get_tracer("evalplane", __version__)

    def close(self) -> None:
        self._provider.shutdown()

    def record(self, span: Span) -> None:
        self._ids.next = span.id
        parent = trace.NonRecordingSpan(self._context(span.parent)) if span.parent else trace.INVALID_SPAN
        started = self._tracer.start_span(
            printable(span.name),
            trace.set_span_in_context(parent),
            trace.SpanKind.CLIENT if span.is_call else trace.SpanKind.INTERNAL,
            {
                name: printable(value) if isinstance(value, str) else value
                for name, value in span.attributes.items()
                if value is not None
            },
            [trace.Link(self._context(span.link))] if span.link else (),
            int(span.start * 1e9),
        )
        if span.error:
            started.set_status(trace.StatusCode.ERROR, printable(span.error))
        started.end(None if span.end is None else int(span.end * 1e9))

    def flush(self) -> None:
        self._provider.force_flush()

    def _context(self, span_id: SpanId) -> trace.SpanContext:
        """Builds a span context. Every process repeats the sampling decision for the trace's root, so a trace is
        exported whole or not at all."""
        trace_id = int(span_id.trace, 16)
        no_parent = trace.set_span_in_context(trace.INVALID_SPAN)
        is_sampled = self._provider.sampler.should_sample(no_parent, trace_id, "trial").decision.is_sampled()  # type: ignore[no-untyped-call]
        return trace.SpanContext(trace_id, int(span_id.span, 16), True, trace.TraceFlags(int(is_sampled)))
