"""Frozen models, their canonical bytes, and digests."""

import hashlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical_json(value: Any) -> bytes:
    """ASCII with sorted keys. Unlike pydantic's own JSON, it carries any string, lone surrogates too."""
    return _CANONICAL.encode(value).encode()


def json_digest(*parts: Any) -> str:
    return sha256(canonical_json(parts))


def own_words(message: str) -> str:
    """Strips the prefix that pydantic adds to the messages of our own validators."""
    return message.removeprefix("Value error, ")


def optional(default: Any, description: str | None = None) -> Any:
    """A field that is omitted while it has its default, so that records stored without it keep their digests."""
    return Field(default=default, exclude_if=lambda value: value == default, description=description)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def to_bytes(self) -> bytes:
        return canonical_json(self.model_dump())

    @classmethod
    def from_bytes(cls, data: bytes | str) -> Self:
        return cls.model_validate(json.loads(data))
