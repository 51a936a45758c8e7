"""A server's log: one JSON object a line, with the trace that the event belongs to."""

import json
import logging
import sys
from collections.abc import Callable
from datetime import UTC, datetime

from evalplane.telemetry.instruments import SpanId

# Silent in a command, whose user reads the report instead.
_events = logging.getLogger("evalplane-events")
_events.addHandler(logging.NullHandler())
_events.propagate = False


def log(message: str, *, level: int = logging.INFO, span: SpanId | None = None, **fields: object) -> None:
    ids = {"trace_id": span.trace, "span_id": span.span} if span else {}
    _events.log(level, "%s", message, extra={"fields": {**ids, **fields}})


def warn(message: str, *, span: SpanId | None = None, **fields: object) -> None:
    log(message, level=logging.WARNING, span=span, **fields)


def write_line(line: str) -> None:
    """Writes the line in a single call, since several processes share the stream."""
    sys.stderr.write(line + "\n")
    sys.stderr.flush()


class _JsonLines(logging.Handler):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self._write = write

    def emit(self, record: logging.LogRecord) -> None:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {"logger": record.name}),
        }
        if record.exc_info:
            entry["traceback"] = logging.Formatter().formatException(record.exc_info)
        try:
            self._write(json.dumps(entry, default=str))
        except OSError:
            self.handleError(record)


def log_as_json(write: Callable[[str], object] = write_line) -> None:
    """Switches this process's logging to JSON lines for good, including libraries' warnings."""
    handler = _JsonLines(write)
    logging.captureWarnings(True)
    logging.getLogger().handlers = [handler]
    for logger in (_events, logging.getLogger("evalplane")):
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
