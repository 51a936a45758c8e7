"""Builds a RunSpec from a saved config and the user's settings, and vets a config that comes from someone else."""

import os
import re
import shutil
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from evalplane.app.notices import notify
from evalplane.app.settings import load_settings
from evalplane.domain import config_files
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import Limits
from evalplane.domain.models import Endpoint
from evalplane.domain.runs import Manifest, RunSpec
from evalplane.domain.text import shorten, size_text
from evalplane.domain.urls import OPENAI_URL, is_loopback
from evalplane.domain.user_files import read_text
from evalplane.grading.registry import load_taskset, locate, taskset_names
from evalplane.reports.run_folder import CONFIG, MAX_CONFIG_BYTES, SavedRun

SAY_WHICH_SANDBOX = "Name a tier with --sandbox, or confirm with --sandbox unsafe."
_PATHS = ("dataset", "samples", "source", "python", "output")
_SOURCES = ("samples", "solver", "model", "answers_from")
_TABLES = ("limits", "generation", "endpoint", "budget", "agent", "labels", "options", "roles", "until")
_SAVED_RUN_KEYS = SavedRun.model_fields.keys() - RunSpec.model_fields.keys()
_GIT_URL = re.compile(r"(https?|ssh|file)://|git@")
# What an untrusted config may set: the fields that identify the run, and its spending caps.
# The paths are opened only to compare digests.
_TRUSTED_KEYS = {
    *("taskset", "options", "solver", "model", "answers_from", "sanitize", "tasks", "num_tasks", "repeats", "k"),
    *("labels", "cache", "generation", "budget", "dataset", "samples", "until", "shard", "grade"),
}
_PACE = {"api", "stream", "timeout", "max_retries", "requests_per_second", "tokens_per_minute", "samples_per_request"}
_MAX_CONCURRENCY = 64
CEILINGS = {"memory": 16 << 30, "processes": 256, "disk": 1 << 30, "output": 1 << 30}
_FLAGS = {"processes": "--process-limit"}


class InvalidSetting(BadInput):
    """A setting that the user gave is wrong. The command line reports it under the name of its flag."""

    def __init__(self, key: str, error: ValidationError) -> None:
        self.key, self.error, self.problem = key, error, config_files.explain_error(error)
        super().__init__(f"{key} {self.problem}")


def load_spec(
    settings: Mapping[str, Any], path: Path | None = None, *, offline: bool = False
) -> tuple[RunSpec, Path | None]:
    """Applies `settings` over the config file at `path`. Also returns the output folder if the file names one."""
    if path and os.path.isdir(path):
        path /= CONFIG
    text = read_text(path, MAX_CONFIG_BYTES) if path else ""
    saved = with_absolute_paths(_parse(path, text), path.parent, offline=offline) if path else {}
    given = with_absolute_paths(dict(settings), Path(), offline=offline)
    # Choosing another kind of solver discards the saved solver's settings.
    source = next((name for name in _SOURCES if name in given), None)
    if source and not saved.get(source):
        discarded = {*_SOURCES, "sanitize"} if any(saved.get(name) for name in _SOURCES) else set()
        discarded |= {"generation", "endpoint", "budget", "concurrency", "agent"} if saved.get("model") else set()
        saved = {name: value for name, value in saved.items() if name not in discarded}
    if "taskset" in given:
        saved.pop("source", None)
    is_saved_run = '"manifest"' in text
    if path and is_saved_run and _is_beside(saved.get("source"), path):
        raise BadInput(f"{path}: a run's folder cannot bring its own Python. If you trust it, name the file too.")
    if "tasks" in given:
        saved["num_tasks"] = None
    merged = _merged(saved, given)
    if merged.get("sandbox") == "unsafe" and "sandbox" not in given:
        raise BadInput(f"{path}: a file cannot turn the sandbox off. {SAY_WHICH_SANDBOX}")
    if "tasksets" in merged:
        raise BadInput(f"{path} is a suite's file. Run it with: evalplane suite run {path}")
    if "taskset" not in merged:
        raise BadInput(f"{path}: no taskset is named" if path else "name a taskset, as in: evalplane run starter")
    output = merged.pop("output", None)
    if not isinstance(output, Path | None):
        raise BadInput(f"{path}: output should be the path of a folder")
    try:
        spec = RunSpec.model_validate(merged)
    except ValidationError as error:
        raise _explain(error, given, path, text) from None
    return _with_given_limits(spec, given if is_saved_run else merged), output


def _with_given_limits(spec: RunSpec, given: Mapping[str, Any]) -> RunSpec:
    """Whole limits look like an earlier run's, so they must say which of them the user gave."""
    names = dict(given.get("limits", {})) if spec.limits.is_whole else {}
    return spec.model_copy(update={"limits": spec.limits.with_fixed(names)})


def _is_beside(source: object, config: Path) -> bool:
    folder = config.parent.absolute()
    return isinstance(source, Path) and (
        source.is_relative_to(folder) or source.resolve().is_relative_to(folder.resolve())
    )


def with_changes(spec: RunSpec, given: Mapping[str, Any]) -> RunSpec:
    try:
        return _with_given_limits(RunSpec.model_validate(_merged(spec.model_dump(), given)), given)
    except ValidationError as error:
        raise _explain(error, given, None, "") from None


def _merged(saved: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    tables = [name for name in _TABLES if isinstance(saved.get(name), dict)]
    return {**saved, **given, **{name: saved[name] | given.get(name, {}) for name in tables}}


def _parse(path: Path, text: str) -> dict[str, Any]:
    fields = config_files.parse(path, text)
    version = fields.pop("format_version", 1)
    if version != 1:
        raise BadInput(f"{path}: format version {shorten(repr(version))} needs a newer evalplane")
    return with_usual_types({name: value for name, value in fields.items() if name not in _SAVED_RUN_KEYS})


def with_usual_types(fields: dict[str, Any]) -> dict[str, Any]:
    """Accepts one value for a list, and TOML's dates for text."""
    for name in ("k", "tasks"):
        if isinstance(fields.get(name), int | str):
            fields[name] = [fields[name]]
    options = fields.get("options")
    if isinstance(options, dict):  # start_date = 2025-01-01
        fields["options"] = {
            key: value.isoformat() if isinstance(value, date) else value for key, value in options.items()
        }
    return fields


def with_absolute_paths(fields: dict[str, Any], folder: Path, *, offline: bool = False) -> dict[str, Any]:
    """Makes paths absolute, so that the saved config works from any folder. Links are kept: a venv's python is one.
    An `hf://` address becomes the path of its copy in the cache."""
    word = fields.get("taskset")
    if isinstance(word, str) and "\0" not in word:
        fields["taskset"], source = locate(word, folder)
        fields |= {"source": source} if source else {}
    url = fields.get("dataset")
    if isinstance(url, str) and _GIT_URL.match(url):
        options = fields.get("options", {})
        fields |= {"dataset": None, "options": options | {"git": url} if isinstance(options, dict) else options}
    for name in _PATHS:
        value = fields.get(name)
        if isinstance(value, str | Path):
            if "\0" in str(value):
                raise BadInput(f"{name}: a path cannot hold a NUL character")
            is_data = name in ("dataset", "samples")
            path = folder / os.path.expanduser(local_path(value, offline=offline) if is_data else value)
            on_path = shutil.which(value) if name == "python" and not os.path.exists(path) else None
            fields[name] = Path(on_path or path).absolute()
    return fields


def local_path(given: str | Path, *, offline: bool = False) -> Path:
    if not str(given).startswith("hf:/"):
        return Path(given)
    from evalplane.app import hub_files  # urllib is slow to import.

    return hub_files.fetch(str(given), load_settings(offline=offline))


def _explain(error: ValidationError, given: Mapping[str, Any], path: Path | None, text: str) -> BadInput:
    keys = [part for part in error.errors()[0]["loc"][:2] if isinstance(part, str)] or ["config"]
    if path and not (keys[0] in given and (len(keys) == 1 or keys[1] in given[keys[0]])):
        return config_files.explain(error, RunSpec, path, text, "output")
    return InvalidSetting(".".join(keys), error)


def vetted_spec(spec: RunSpec, manifest: Manifest) -> RunSpec:
    """Keeps only the allowed settings: no address, key variable, Python, cluster or sandbox."""
    concurrency = min(spec.concurrency, _MAX_CONCURRENCY) if spec.model and spec.concurrency else None
    return RunSpec(
        **{name: getattr(spec, name) for name in _TRUSTED_KEYS}, limits=manifest.limits, concurrency=concurrency
    )


def vetted_endpoint(named: Endpoint, given: Mapping[str, Any], name: str) -> Endpoint:
    """An untrusted config's endpoint, given the user's own settings in `given`. A key is sent only to an address that
    the user names, or to the default one."""
    pace = named.model_dump(include=_PACE)
    if given.get("base_url") or os.environ.get("OPENAI_BASE_URL") or named.base_url == OPENAI_URL:
        return Endpoint(**pace)
    if named.base_url is None:
        raise BadInput(f"{name} does not say where its model is: give --base-url")
    address = shorten(named.base_url, 200)
    if is_loopback(named.base_url) and not given.get("api_key_env"):
        notify(f"{name} names the address {address}, which gets no key. To send one, give --base-url.")
        return Endpoint(**pace, base_url=named.base_url, api_key_env=None)
    raise BadInput(
        f"{name} names the address {address}, and is not trusted to. Say where the model is with --base-url, "
        "and with --api-key-env if its key is not in OPENAI_API_KEY."
    )


def check_limits(
    manifest: Manifest, given: Mapping[str, Any], name: str, cure: str = "To allow it, give {flag}."
) -> None:
    """Refuses limits from a file that exceed the ceilings which protect this machine, unless the user gave them or
    they are the installed taskset's own."""
    usual = load_taskset(manifest.taskset).default_limits if manifest.taskset in taskset_names() else Limits()
    for field, general in CEILINGS.items():
        value, ceiling = getattr(manifest.limits, field), max(general, getattr(usual, field))
        if field not in given and value > ceiling:
            asked, maximum = (str(amount) if field == "processes" else size_text(amount) for amount in (value, ceiling))
            advice = cure.format(flag=_FLAGS.get(field, f"--{field}-limit"))
            raise BadInput(
                f"{name} sets the limit on {field} to {asked}, and a file may set at most {maximum}. {advice}"
            )
