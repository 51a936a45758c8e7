"""Joins a saved config and the flags into one RunSpec."""

import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evalplane.cli import agent_config
from evalplane.cli.flags import KEYS, SHORT_NAMES
from evalplane.domain import config_files
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import RunSpec
from evalplane.domain.text import shorten
from evalplane.domain.user_files import read_text
from evalplane.grading.registry import locate
from evalplane.reports.run_folder import CONFIG, MAX_CONFIG_BYTES, SavedRun

SAY_WHICH_SANDBOX = "Name a tier with --sandbox, or confirm with --sandbox unsafe."

_PATHS = ("dataset", "samples", "source", "python", "output")
_SOURCES = ("samples", "solver", "model", "answers_from")
_TABLES = ("limits", "generation", "endpoint", "budget", "agent", "labels", "options", "roles")
_OF_A_SAVED_RUN = SavedRun.model_fields.keys() - RunSpec.model_fields.keys()
_MAX_SOURCE_BYTES = 1 << 20


def from_flags(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that were given, laid out as a config file is."""
    parsers: dict[str, Callable[[Any], Any]] = {
        "k": _parse_k,
        "label": parse_labels,
        "extra_body": _parse_extra_body,
        "prompt_template": _read_source,
        "checker": _read_source,
        "difficulty": list,
        "platform": list,
        "role": agent_config.parse_roles,
        "judge": agent_config.read_rubric,
    }
    given: dict[str, Any] = {}
    for name, value in parameters.items():
        table, _, key = KEYS.get(name, name).rpartition(".")
        if value not in (None, (), []) and (table or key in RunSpec.model_fields):
            (given.setdefault(table, {}) if table else given)[key] = parsers[name](value) if name in parsers else value
    options = agent_config.parse_options(parameters.get("option") or ())
    if options:
        for key, value in given.get("options", {}).items():
            if options.get(key, value) != value:
                raise BadInput(f"--{key.replace('_', '-')} and -O {key}=... set the same option. Give it once.")
        given["options"] = options | given.get("options", {})
    return _anchored(given, Path())


def _read_source(path: str) -> str:
    return read_text(Path(path), _MAX_SOURCE_BYTES).replace("\r\n", "\n")


def _parse_extra_body(text: str) -> Any:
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


def _parse_k(values: Sequence[str]) -> list[int]:
    try:
        return [int(part) for value in values for part in value.split(",")]
    except ValueError:
        raise BadInput(f"-k takes whole numbers, such as -k 1,10, and not {' '.join(values)}") from None


def parse_labels(values: Sequence[str]) -> dict[str, str]:
    for value in values:
        if value.find("=") < 1:
            raise BadInput(f"--label takes KEY=VALUE, and not {shorten(value)!r}")
    return dict(value.split("=", 1) for value in values)


def resolve(words: Sequence[str], flags: Mapping[str, Any]) -> tuple[RunSpec, Path | None]:
    """The spec, and the output folder if the file names one."""
    taskset, path = _split(words)
    text = read_text(path, MAX_CONFIG_BYTES) if path else ""
    saved = _anchored(_parse(path, text), path.parent) if path else {}
    given = {**flags, **_anchored({"taskset": taskset}, Path())} if taskset else dict(flags)
    # Choosing another kind of solver discards the saved solver's settings.
    source = next((name for name in _SOURCES if name in given), None)
    if source and not saved.get(source):
        void = {*_SOURCES, "sanitize"} if any(saved.get(name) for name in _SOURCES) else set()
        void |= {"generation", "endpoint", "budget", "concurrency", "agent"} if saved.get("model") else set()
        saved = {name: value for name, value in saved.items() if name not in void}
    if "taskset" in given:
        saved.pop("source", None)
    if path and '"manifest"' in text and _is_beside(saved.get("source"), path):
        raise BadInput(f"{path}: a run's folder cannot bring its own Python. If you trust it, name the file too.")
    if "tasks" in given:
        saved["num_tasks"] = None
    merged = _merged(saved, given)
    if merged.get("sandbox") == "unsafe" and "sandbox" not in given:
        raise BadInput(f"{path}: a file cannot turn the sandbox off. {SAY_WHICH_SANDBOX}")
    if "taskset" not in merged:
        raise BadInput(f"{path}: no taskset is named" if path else "name a taskset, as in: evalplane run starter")
    output = merged.pop("output", None)
    if not isinstance(output, Path | None):
        raise BadInput(f"{path}: output should be the path of a folder")
    try:
        return RunSpec.model_validate(merged), output
    except ValidationError as error:
        raise _explain(error, given, path, text) from None


def _is_beside(source: object, config: Path) -> bool:
    folder = config.parent.absolute()
    return isinstance(source, Path) and (
        source.is_relative_to(folder) or source.resolve().is_relative_to(folder.resolve())
    )


def with_changes(spec: RunSpec, given: Mapping[str, Any]) -> RunSpec:
    try:
        return RunSpec.model_validate(_merged(spec.model_dump(), given))
    except ValidationError as error:
        raise _explain(error, given, None, "") from None


def _merged(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    tables = [name for name in _TABLES if isinstance(saved.get(name), dict)]
    return {**saved, **given, **{name: saved[name] | given.get(name, {}) for name in tables}}


def _split(words: Sequence[str]) -> tuple[str | None, Path | None]:
    names, files = [], []
    remaining = iter(words)
    for word in remaining:
        if not word.startswith("@"):
            names.append(word)
        elif file := word[1:] or next(remaining, ""):
            files.append(Path(os.path.expanduser(file)))
        else:
            raise BadInput("@ should be followed by a run.toml or a run.json")
    if len(names) > 1 or len(files) > 1:
        raise BadInput(
            f"expected one taskset, one @ FILE, or one of each, and got: {' '.join(words)}. Does a flag lack its value?"
        )
    path = files[0] / CONFIG if files and os.path.isdir(files[0]) else next(iter(files), None)
    return next(iter(names), None), path


def _parse(path: Path, text: str) -> dict[str, Any]:
    fields = config_files.parse(path, text)
    version = fields.pop("format_version", 1)
    if version != 1:
        raise BadInput(f"{path}: format version {shorten(repr(version))} needs a newer evalplane")
    fields = {name: value for name, value in fields.items() if name not in _OF_A_SAVED_RUN}
    for name in ("k", "tasks"):
        if isinstance(fields.get(name), int | str):
            fields[name] = [fields[name]]
    labels = fields.get("labels")
    if isinstance(labels, dict):  # step = 1000
        fields["labels"] = {
            key: json.dumps(value) if isinstance(value, int | float) else value for key, value in labels.items()
        }
    options = fields.get("options")
    if isinstance(options, dict):  # start_date = 2025-01-01
        fields["options"] = {
            key: value.isoformat() if isinstance(value, date) else value for key, value in options.items()
        }
    return fields


def _anchored(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Makes paths absolute, so that the saved config works from any folder. Links are kept: a venv's python is one."""
    word = fields.get("taskset")
    if isinstance(word, str) and "\0" not in word:
        fields["taskset"], source = locate(word, folder)
        fields |= {"source": source} if source else {}
    url = fields.get("dataset")
    if isinstance(url, str) and agent_config.GIT_URL.match(url):
        options = fields.get("options", {})
        fields |= {"dataset": None, "options": options | {"git": url} if isinstance(options, dict) else options}
    for name in _PATHS:
        value = fields.get(name)
        if isinstance(value, str | Path):
            if "\0" in str(value):
                raise BadInput(f"{name}: a path cannot hold a NUL character")
            path = folder / os.path.expanduser(value)
            on_path = shutil.which(value) if name == "python" and not os.path.exists(path) else None
            fields[name] = Path(on_path or path).absolute()
    return fields


def _explain(error: ValidationError, given: Mapping[str, Any], path: Path | None, text: str) -> BadInput:
    keys = [part for part in error.errors()[0]["loc"][:2] if isinstance(part, str)] or ["config"]
    if path and not (keys[0] in given and (len(keys) == 1 or keys[1] in given[keys[0]])):
        return config_files.explain(error, RunSpec, path, text, "output")
    key = ".".join(keys)
    name = next((name for name, place in KEYS.items() if place == key), "role" if keys[0] == "roles" else key)
    return BadInput(f"{SHORT_NAMES.get(name) or '--' + name.replace('_', '-')} {config_files.explain_error(error)}")
