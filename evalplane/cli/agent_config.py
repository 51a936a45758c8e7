"""Reads the flags for agents, roles, judges and a taskset's own options into a config."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evalplane.domain.config_files import read_model
from evalplane.domain.errors import BadInput
from evalplane.domain.text import shorten

GIT_URL = re.compile(r"(https?|ssh|file)://|git@")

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


def read_rubric(name: str) -> dict[str, Any]:
    from evalplane.grading.agents.rubrics import Rubric

    return read_model(Path(name), Rubric).model_dump(mode="json")
