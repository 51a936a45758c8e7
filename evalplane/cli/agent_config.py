"""Reads the flags for agents, roles, judges and a taskset's own options into a config."""

import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evalplane.domain.errors import BadInput
from evalplane.domain.text import shorten
from evalplane.domain.user_files import read_text

GIT_URL = re.compile(r"(https?|ssh|file)://|git@")

_MAX_RUBRIC_BYTES = 1 << 20
_ROLE = re.compile(r"(?P<name>[^=]+)=(?P<model>.+?)(?:@(?P<url>https?://[^,]+)(?:,(?P<key>.+))?)?", re.DOTALL)


def parse_options(values: Sequence[str]) -> dict[str, Any]:
    """A value is JSON where it can be, and otherwise text."""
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
        if not (found := _ROLE.fullmatch(value)):
            raise BadInput("--role takes ROLE=MODEL, or ROLE=MODEL@URL, or ROLE=MODEL@URL,KEY_VARIABLE")
        endpoint = {"endpoint": {"base_url": found["url"], "api_key_env": found["key"]}} if found["url"] else {}
        roles[found["name"]] = {"model": found["model"], **endpoint}
    return roles


def read_rubric(name: str) -> dict[str, Any]:
    from evalplane.adapters.agentic.rubrics import Rubric

    text = read_text(path := Path(name), _MAX_RUBRIC_BYTES)
    is_json = text.lstrip().startswith("{")
    try:
        return Rubric.model_validate(json.loads(text) if is_json else tomllib.loads(text)).model_dump(mode="json")
    except ValidationError as error:
        problem = error.errors()[0]
        key = shorten(".".join(map(str, problem["loc"]))) or "the rubric"
        causes = {"missing": "is needed", "extra_forbidden": "is not a known key"}
        cause = causes.get(problem["type"]) or problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise BadInput(f"{path}: {key} {cause}") from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not valid {'JSON' if is_json else 'TOML'}: {shorten(str(error), 200)}") from None
