"""Frozen models, and the JSON that stores them: its canonical form, its limits, and digests."""

import hashlib
import json
import operator
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

P = ParamSpec("P")
T = TypeVar("T")

# Converting an integer takes quadratic time: about a quarter of a second at this length.
MAX_DIGITS = 200_000
MAX_DEPTH = 64

_digit_limit_lock = threading.RLock()

_EMPTY: dict[str, Any] = {"default": {}}
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical_json(value: Any) -> bytes:
    """ASCII with sorted keys. Unlike pydantic's own JSON, it carries any string, lone surrogates too."""
    return _CANONICAL.encode(value).encode()


def json_digest(*parts: Any) -> str:
    return sha256(canonical_json(parts))


def with_long_integers(convert: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Calls `convert`, and allows integers longer than the 4,300 digits at which Python stops.

    The limit applies to the whole process, which may be a user's. So it is raised only after it has refused the call.
    """
    try:
        return convert(*args, **kwargs)
    except (ValueError, SyntaxError) as error:
        if "integer string conversion" not in str(error):
            raise
    with _digit_limit_lock:
        before = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(MAX_DIGITS)
        try:
            return convert(*args, **kwargs)
        finally:
            sys.set_int_max_str_digits(before)


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = (
            node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list)
        )
        level = [item for container in containers for item in container]
        if not level:
            return False
    return True


def without_pydantic_prefix(message: str) -> str:
    """Strips the prefix that pydantic adds to the messages of our own validators."""
    return message.removeprefix("Value error, ")


def optional(default: Any, description: str | None = None) -> Any:
    """A field that is omitted while it has its default, so that records stored without it keep their digests."""
    is_default = partial(operator.eq, default)
    if default == {}:  # Pydantic would make a deep copy for each record, which is slow.
        return Field(default_factory=dict, exclude_if=is_default, description=description, json_schema_extra=_EMPTY)
    return Field(default=default, exclude_if=is_default, description=description)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    def to_bytes(self) -> bytes:
        return canonical_json(self.model_dump())

    @classmethod
    def from_bytes(cls, data: bytes | str) -> Self:
        return cls.model_validate(json.loads(data))
