"""The flags that say how a command behaves, and are no part of its run."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self


class CommandOptions(NamedTuple):
    offline: bool = False
    as_json: bool = False
    continues: bool = False
    dry_run: bool = False
    server: str | None = None
    detach: bool = False
    idempotency_key: str | None = None

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any]) -> Self:
        given = {**parameters, "continues": parameters.get("resume", False)}
        return cls(**{name: given[name] for name in cls._fields if name in given})
