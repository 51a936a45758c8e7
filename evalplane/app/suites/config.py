"""Reads a suite from its file, and builds the spec of each of its runs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from evalplane.app.config import SAY_WHICH_SANDBOX, InvalidSetting, with_absolute_paths, with_usual_types
from evalplane.app.notices import notify
from evalplane.domain import config_files
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import RunSpec
from evalplane.domain.suite_config import RunSettings, SuiteConfig, overlay
from evalplane.domain.suites import SuiteBudget
from evalplane.domain.text import shorten
from evalplane.domain.user_files import read_text
from evalplane.reports.suites.folder import SuiteFolder

_READY = Path(__file__).with_name("ready")
_MAX_EXTENDS = 8


class Choices(NamedTuple):
    """What the user adds to a suite's file. `settings` are keys of a run's config, and apply to every cell."""

    models: Sequence[str] = ()
    tasksets: Sequence[str] = ()
    settings: Mapping[str, Any] = {}
    offline: bool = False


class _Source(NamedTuple):
    path: Path  # for messages
    text: str
    folder: Path  # where relative paths start
    offline: bool


def ready_suites() -> list[str]:
    return sorted(path.stem for path in _READY.glob("*.toml"))


def load_suite(given: str | Mapping[str, Any], choices: Choices) -> SuiteConfig:
    """`given` is a file, the name of a ready suite, or what a file would hold."""
    if isinstance(given, str):
        fields = _read(_locate(given, Path()), 0, offline=choices.offline)
    else:
        fields = _checked({"name": "suite", **given}, _Source(Path("the suite"), "", Path(), choices.offline), 0)
    config = _with_choices(fields, choices)
    name = given if isinstance(given, str) else "the suite"
    if not config.models:
        raise BadInput(f"{name} names no model: give -m MODEL, or add a table such as [models.NAME]")
    try:
        cells = config.cells()
    except BadInput as error:
        raise BadInput(f"{name}: {error}") from None
    is_unsafe = any(cell.settings.get("sandbox") == "unsafe" for cell in cells)
    if is_unsafe and isinstance(given, str) and "sandbox" not in choices.settings:
        raise BadInput(f"{name}: a file cannot turn the sandbox off. {SAY_WHICH_SANDBOX}")
    return config


@contextmanager
def naming(cell: object) -> Iterator[None]:
    """Says in an error which cell it is about."""
    try:
        yield
    except BadInput as error:
        error.args = (f"{cell}: {error}",)
        raise


def _locate(name: str, folder: Path) -> Path:
    path = folder / os.path.expanduser(name)
    if name in ready_suites() and not os.path.isfile(path):
        return _READY / f"{name}.toml"
    if not os.path.lexists(path):
        raise BadInput(f"there is no file {shorten(str(path), 200)}. The ready suites: {', '.join(ready_suites())}.")
    if SuiteFolder(path).holds_table:
        raise BadInput(f"{path} holds a suite's results. To go on, name the suite's file again, with -o {path}")
    return path


def _read(path: Path, depth: int, *, offline: bool) -> dict[str, Any]:
    text = read_text(path, config_files.MAX_BYTES)
    source = _Source(path, text, path.parent, offline)
    return _checked({"name": path.stem, **config_files.parse(path, text)}, source, depth)


def _checked(given: dict[str, Any], source: _Source, depth: int) -> dict[str, Any]:
    """Validates one file, makes its paths absolute, and applies it over the suite that it extends."""
    parent = _parent(given.pop("extends", None), source, depth)
    try:
        own = SuiteConfig.model_validate(given)
    except ValidationError as error:
        raise config_files.explain(error, SuiteConfig, source.path, source.text, "extends") from None

    def table(layer: RunSettings, place: Sequence[int | str], **implied: str) -> dict[str, Any]:
        declared = {name: getattr(layer, name) for name in layer.model_fields_set & type(layer).model_fields.keys()}
        return declared | _run_settings({**implied, **layer.settings}, type(layer), source, place)

    models, tasksets = dict(parent.get("models", {})), dict(parent.get("tasksets", {}))
    for name, row in own.models.items():
        models[name] = overlay(models.get(name, {}), table(row, ["models", name]))
    for name, column in own.tasksets.items():
        implied = {} if name in tasksets else {"taskset": name}
        tasksets[name] = overlay(tasksets.get(name, {}), table(column, ["tasksets", name], **implied))
    overrides = [table(override, ["overrides", number]) for number, override in enumerate(own.overrides)]
    return {
        "name": own.name,
        "labels": parent.get("labels", {}) | own.labels,
        "budget": parent.get("budget", {}) | own.budget.model_dump(exclude_unset=True),
        "defaults": overlay(parent.get("defaults", {}), _run_settings(own.defaults, None, source, ["defaults"])),
        "models": models,
        "tasksets": tasksets,
        "overrides": [*parent.get("overrides", ()), *overrides],
    }


def _parent(name: object, source: _Source, depth: int) -> dict[str, Any]:
    if name is None:
        return {}
    if not isinstance(name, str) or "\0" in name:
        raise BadInput(f"{source.path}: extends should be a file, or one of: {', '.join(ready_suites())}")
    if depth >= _MAX_EXTENDS:
        raise BadInput(f"{source.path}: extends goes in a circle, or through more than {_MAX_EXTENDS} files")
    return _read(_locate(name, source.folder), depth + 1, offline=source.offline)


def _run_settings(
    given: Mapping[str, Any], kind: type[RunSettings] | None, source: _Source, place: Sequence[int | str]
) -> dict[str, Any]:
    settings = with_absolute_paths(with_usual_types(dict(given)), source.folder, offline=source.offline)
    try:
        RunSpec.model_validate({"taskset": "", **settings})
    except ValidationError as error:
        own_keys = kind.model_fields if kind else ()
        raise config_files.explain(error, RunSpec, source.path, source.text, *own_keys, within=place) from None
    return settings


def _with_choices(fields: dict[str, Any], choices: Choices) -> SuiteConfig:
    """The given limits on spending are the whole suite's, and the given labels too."""
    settings = with_absolute_paths(with_usual_types(dict(choices.settings)), Path(), offline=choices.offline)
    try:
        spec = RunSpec.model_validate({"taskset": "", **settings})
    except ValidationError as error:
        raise InvalidSetting(".".join(map(str, error.errors()[0]["loc"][:2])), error) from None
    budget = spec.budget.model_dump(exclude_unset=True)
    limits = {name: budget.pop(name) for name in SuiteBudget.model_fields if name in budget}
    models = fields["models"] | {name: {} for name in choices.models if name not in fields["models"]}
    if fields["models"] and (added := [name for name in models if name not in fields["models"]]):
        notify(f"adding {', '.join(added)} to the suite, whose own models are {', '.join(fields['models'])}")
    for name in choices.tasksets:
        if name not in fields["tasksets"]:
            raise BadInput(f"the suite has no taskset {shorten(name)!r}. It has: {', '.join(fields['tasksets'])}.")
    overrides = [*fields["overrides"]]
    for key, chosen, known in (("models", choices.models, models), ("tasksets", choices.tasksets, fields["tasksets"])):
        others = [name for name in known if name not in chosen]
        if chosen and others:
            overrides.append({key: others, "skip": True})
    fields = fields | {"models": models, "labels": fields["labels"] | spec.labels, "budget": fields["budget"] | limits}
    try:
        if spec.endpoint.base_url or spec.endpoint.name:
            _check_one_address(SuiteConfig.model_validate(fields | {"overrides": overrides}))
        return SuiteConfig.model_validate(fields | {"overrides": [*overrides, settings | {"budget": budget}]})
    except ValidationError as error:
        raise config_files.explain(error, SuiteConfig, Path("the suite"), "") from None


def _check_one_address(config: SuiteConfig) -> None:
    """Many servers answer under any model's name, so one address for all would score one model in every row."""
    endpoints = (cell.settings.get("endpoint", {}) for cell in config.cells() if cell.settings.get("model"))
    if len({endpoint.get("base_url") or endpoint.get("name") for endpoint in endpoints}) > 1:
        raise BadInput(
            "the suite's models have different addresses, so --base-url or --endpoint needs -m to say whose it "
            "replaces. An address for the models that have none goes in [defaults], as endpoint.base_url."
        )
