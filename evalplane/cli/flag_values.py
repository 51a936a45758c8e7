"""Parses the flags whose values have a syntax of their own."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalplane.domain.errors import BadInput
from evalplane.domain.text import shorten

_MAX_SOURCE_BYTES = 1 << 20
_ROLE = re.compile(r"(?P<name>[^=]+)=(?P<model>.+?)(?:@(?P<url>https?://[^,]+)(?:,(?P<key>.+))?)?", re.DOTALL)


def parse_options(values: Sequence[str]) -> dict[str, Any]:
    """Parses KEY=VALUE options. A value is read as JSON if it is valid JSON, and otherwise as text."""
    options = {}
    for value in values:
        key, equals, text = value.partition("=")
        if not (key and equals):
            raise BadInput(f"--option takes KEY=VALUE, and not {shorten(value)!r}")
        try:
            options[key.replace("-", "_")] = json.loads(text, parse_constant=int)
        except (ValueError, RecursionError):
            options[key.replace("-", "_")] = text
    return options


def parse_roles(values: Sequence[str]) -> dict[str, Any]:
    roles = {}
    for value in values:
        found = _ROLE.fullmatch(value)
        if not found:
            raise BadInput("--role takes ROLE=MODEL, or ROLE=MODEL@URL, or ROLE=MODEL@URL,KEY_VARIABLE")
        endpoint = {"endpoint": {"base_url": found["url"], "api_key_env": found["key"]}} if found["url"] else {}
        roles[found["name"]] = {"model": found["model"], **endpoint}
    return roles


def read_rubric(path: Path) -> dict[str, Any]:
    from evalplane.domain.config_files import read_model
    from evalplane.grading.agents.rubrics import Rubric

    return read_model(path, Rubric).model_dump(mode="json")


def read_source(path: Path) -> str:
    from evalplane.domain.user_files import read_text

    return read_text(path, _MAX_SOURCE_BYTES).replace("\r\n", "\n")


def parse_extra_body(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError):
        raise BadInput('--extra-body takes a JSON object, such as {"top_k": 20}') from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    for key, value in pairs:
        if fields[key] != value:
            raise BadInput(f"--extra-body gives {shorten(key)!r} twice, with different values. Give it once.")
    return fields


def parse_k(values: Sequence[str]) -> list[int]:
    try:
        return [int(part) for value in values for part in value.split(",")]
    except ValueError:
        raise BadInput(f"-k takes whole numbers, such as -k 1,10, and not {' '.join(values)}") from None


def parse_labels(values: Sequence[str]) -> dict[str, str]:
    for value in values:
        if value.find("=") < 1:
            raise BadInput(f"--label takes KEY=VALUE, and not {shorten(value)!r}")
    return dict(value.split("=", 1) for value in values)
