"""Turns OpenTelemetry on, as the standard variables say."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from typing import Any

from evalplane import __version__
from evalplane.domain.errors import BadInput
from evalplane.telemetry import instruments

_PROTOCOLS = {"http/protobuf": "http", "grpc": "grpc"}


def variables() -> dict[str, str]:
    """The `OTEL_*` variables, to pass to workers on other machines."""
    return {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}


@contextmanager
def exporting() -> Iterator[None]:
    """Exports spans and metrics within this context, and flushes them on exit."""
    with ExitStack() as stack:
        exporters = _exporters("TRACES")
        if exporters:
            from evalplane.telemetry.span_sink import OtelSpanSink

            instruments.sink = stack.enter_context(closing(OtelSpanSink(_resource(), exporters)))
            stack.callback(setattr, instruments, "sink", None)
        exporters = _exporters("METRICS")
        if exporters:
            from opentelemetry.sdk.metrics import MeterProvider
            from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

            readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
            provider = MeterProvider(readers, _resource(), shutdown_on_exit=False)
            stack.callback(provider.shutdown)
            instruments.export_metrics_to(provider.get_meter("evalplane", __version__))
            stack.callback(instruments.export_metrics_to, None)
        yield


def _exporters(signal: str) -> list[Any]:
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return []
    names = os.environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if _otlp_setting(signal, "ENDPOINT") else "none")
    return [_exporter(signal, name.strip()) for name in names.split(",") if name.strip() != "none"]


def _exporter(signal: str, name: str) -> Any:
    module, thing = ("trace", "Span") if signal == "TRACES" else ("metric", "Metric")
    if name == "console":
        package = import_module(f"opentelemetry.sdk.{'trace' if signal == 'TRACES' else 'metrics'}.export")
        return getattr(package, f"Console{thing}Exporter")(out=sys.stderr)
    if name != "otlp":
        raise BadInput(f"OTEL_{signal}_EXPORTER should be otlp, console or none")
    protocol = _PROTOCOLS.get(_otlp_setting(signal, "PROTOCOL") or "http/protobuf")
    if not protocol:
        raise BadInput("OTEL_EXPORTER_OTLP_PROTOCOL should be http/protobuf or grpc")
    package = import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.{module}_exporter")
    return getattr(package, f"OTLP{thing}Exporter")()


def _otlp_setting(signal: str, name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _resource() -> Any:
    from uuid import uuid4

    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    ours = {"service.name": "evalplane", "service.version": __version__, "service.instance.id": str(uuid4())}
    return Resource.create(ours).merge(OTELResourceDetector().detect())
