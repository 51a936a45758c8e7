"""Parses untrusted rows, and collects what is wrong with them."""

import json
from collections.abc import Iterator
from typing import IO, TypeVar

from pydantic import ValidationError

from evalplane.domain.base import Frozen
from evalplane.domain.errors import BadInput
from evalplane.domain.proofs import Finding, FindingKind
from evalplane.domain.text import shorten, size_text
from evalplane.reports.bundles.archive import UnreadableFile

M = TypeVar("M", bound=Frozen)

MAX_ROW_BYTES = 128 << 20
MAX_DOCUMENT_BYTES = 64 << 20

_MAX_FINDINGS = 1000


class FindingLog:
    def __init__(self) -> None:
        self.found: dict[Finding, None] = {}  # An ordered set, since rows may be read more than once.

    def add(
        self, kind: FindingKind, file: str, text: str, task_id: str | None = None, sample: int | None = None
    ) -> None:
        if len(self.found) >= _MAX_FINDINGS:
            raise UnreadableFile(file, f"was not read to its end, after {_MAX_FINDINGS:,} findings")
        task_id, text = task_id and shorten(task_id, 200), shorten(text, 500)
        self.found[Finding(kind=kind, file=shorten(file), text=text, task_id=task_id, sample=sample)] = None


def parse(model: type[M], data: bytes) -> M:
    """Parses JSON into `model`, or raises ValueError with a short message."""
    try:
        return model.model_validate(json.loads(data))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise ValueError(f"{shorten('.'.join(map(str, first['loc'])) or 'it')}: {first['msg']}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"not valid JSON: {getattr(error, 'msg', error)}") from None


def parse_document(model: type[M], name: str, data: bytes) -> M:
    try:
        return parse(model, data)
    except ValueError as error:
        if str(error).startswith("format_version:"):
            raise BadInput(f"{name} has a format version that needs a newer evalplane") from None
        raise UnreadableFile(name, str(error)) from None


def lines(name: str, file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yields each line with its number, counted from 1."""
    number = 0
    while line := file.readline(MAX_ROW_BYTES + 1):
        number += 1
        if len(line) > MAX_ROW_BYTES:
            raise UnreadableFile(name, f"line {number} is over the limit of {size_text(MAX_ROW_BYTES)}")
        yield number, line
