"""Reads server-sent events."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Event(NamedTuple):
    name: str
    id: str | None
    data: str


def parse_events(chunks: Iterable[bytes]) -> Iterator[Event]:
    """An event that the stream's end cuts short is dropped. Lines end with LF or CRLF."""
    rest = b""
    fields: dict[str, list[str]] = {}
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        for raw_line in lines:
            line = raw_line.removesuffix(b"\r")
            if line:
                name, _, value = line.decode(errors="replace").partition(":")
                fields.setdefault(name, []).append(value.removeprefix(" "))
                continue
            if "data" in fields:
                last_id = fields["id"][-1] if "id" in fields else None
                yield Event(fields.get("event", ["message"])[-1], last_id, "\n".join(fields["data"]))
            fields = {}
