"""A suite as users write it: models, tasksets and overrides, from which each run's settings follow."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from evalplane.domain.base import Frozen
from evalplane.domain.config_files import explain
from evalplane.domain.errors import BadInput
from evalplane.domain.runs import RunIntent, RunLabels
from evalplane.domain.suites import MAX_CELLS, SuiteBudget, SuiteColumn, SuiteLayout, SuiteName, Weight
from evalplane.domain.text import shorten

SOURCES = ("model", "samples", "solver", "answers_from")

_Intent = TypeVar("_Intent", bound=RunIntent)

_TABLES = ("limits", "generation", "endpoint", "budget", "agent", "labels", "options", "roles", "until")
_ONLY_WITH_A_MODEL = ("generation", "endpoint", "budget", "concurrency", "agent")


def _as_names(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _as_tables(given: Any) -> Any:
    """A list of names is short for tables with no settings."""
    names = _as_names(given)
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        return {name: {} for name in names}
    return given


def _check_not_empty(names: tuple[str, ...]) -> tuple[str, ...]:
    if not names:
        raise ValueError("should name at least one. Leave it out to mean all.")
    return names


_Names = Annotated[tuple[str, ...], BeforeValidator(_as_names), AfterValidator(_check_not_empty)]


class RunSettings(Frozen):
    """Takes every key of a run's config."""

    model_config = ConfigDict(extra="allow")

    skip: bool | None = Field(default=None, description="Leaves these cells out.")

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class TasksetSettings(RunSettings):
    """A column: how it is scored, and any keys of a run's config. `taskset` defaults to the column's name."""

    reward: Annotated[str, Field(max_length=200)] | None = None
    metric: Annotated[str, Field(pattern=r"^(mean|pass[@^][1-9][0-9]{0,6})$")] | None = None
    weight: Weight = 1.0


class Override(RunSettings):
    """Keys of a run's config, for the cells of these models and tasksets."""

    models: _Names | None = Field(default=None, description="By default, all.")
    tasksets: _Names | None = Field(default=None, description="By default, all.")

    def applies_to(self, model: str, taskset: str) -> bool:
        return model in (self.models or [model]) and taskset in (self.tasksets or [taskset])


class CellSettings(NamedTuple):
    model: str
    taskset: str
    settings: dict[str, Any]  # in the layout of a run's config

    def __str__(self) -> str:
        return f"{self.model} on {self.taskset}"

    def parsed(self, kind: type[_Intent]) -> _Intent:
        try:
            return kind.model_validate(self.settings)
        except ValidationError as error:
            raise explain(error, kind, Path(str(self)), "") from None


class SuiteConfig(Frozen):
    """A cell's settings are the defaults, then its taskset's, then its model's, then each override in order."""

    name: SuiteName
    labels: RunLabels = Field(default={}, description="Of the suite, and of each of its runs.")
    budget: SuiteBudget = SuiteBudget()
    defaults: dict[str, Any] = Field(default={}, description="Keys of a run's config.")
    models: Annotated[dict[SuiteName, RunSettings], BeforeValidator(_as_tables)] = Field(
        default={}, description="The rows. `model` defaults to the row's name."
    )
    tasksets: Annotated[dict[SuiteName, TasksetSettings], BeforeValidator(_as_tables)] = {}
    overrides: Annotated[tuple[Override, ...], Field(max_length=2 * MAX_CELLS)] = ()

    def cells(self) -> list[CellSettings]:
        """The cells that are not skipped, row by row. Raises BadInput if there are none, or too many."""
        size = len(self.models) * len(self.tasksets)
        if size > MAX_CELLS:
            raise BadInput(f"a suite may have up to {MAX_CELLS:,} cells, and this one has {size:,}")
        for number, override in enumerate(self.overrides, start=1):
            _check_known(f"override {number} names the model", override.models, self.models)
            _check_known(f"override {number} names the taskset", override.tasksets, self.tasksets)
        cells = list(self._cells())
        if not cells:
            raise BadInput("a suite needs a model and a taskset that are not skipped")
        for cell in cells:
            if cell.settings.get("grade") is False:
                raise BadInput(f"{cell} has grade = false, and a suite needs a score in each cell")
        return cells

    def layout(self) -> SuiteLayout:
        cells = self.cells()
        used = {cell.taskset for cell in cells}
        columns = [
            SuiteColumn(name=name, reward=column.reward, metric=column.metric, weight=column.weight)
            for name, column in self.tasksets.items()
            if name in used
        ]
        models = tuple(dict.fromkeys(cell.model for cell in cells))
        return SuiteLayout(name=self.name, labels=self.labels, models=models, tasksets=tuple(columns))

    def _cells(self) -> Iterator[CellSettings]:
        for model, row in self.models.items():
            for taskset, column in self.tasksets.items():
                layers = [column, row, *(entry for entry in self.overrides if entry.applies_to(model, taskset))]
                if next((layer.skip for layer in reversed(layers) if layer.skip is not None), False):
                    continue
                settings = overlay({"taskset": taskset, "labels": self.labels}, self.defaults)
                for layer in layers:
                    settings = overlay(settings, layer.settings)
                beside_samples = next((layer.settings for layer in reversed(layers) if "samples" in layer.settings), {})
                yield CellSettings(model, taskset, _with_solver(settings, model, beside_samples))


class SuiteRequest(SuiteConfig):
    """A suite's config, with uploads in place of paths."""

    fresh: bool = Field(default=False, description="Starts every run anew, although it is done.")
    retry_errors: bool = Field(default=False, description="Gives `infra_error` trials a new start.")


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Applies one layer of a run's settings over another. A layer that names a solver replaces the earlier one."""
    replaced = {*SOURCES} if any(above.get(name) for name in SOURCES) else set()
    replaced |= {"source"} if "taskset" in above else set()
    tables = [name for name in _TABLES if isinstance(below.get(name), dict) and isinstance(above.get(name), dict)]
    kept = {name: value for name, value in below.items() if name not in replaced}
    return {**kept, **above, **{name: below[name] | above[name] for name in tables}}


def _check_known(subject: str, named: tuple[str, ...] | None, known: Mapping[str, object]) -> None:
    for name in named or ():
        if name not in known:
            raise BadInput(f"{subject} {shorten(name)!r}. The suite has: {shorten(', '.join(known), 200)}.")


def _with_solver(settings: dict[str, Any], row: str, beside_samples: Mapping[str, Any]) -> dict[str, Any]:
    """Lets one suite hold both models and samples files, by leaving out the shared settings that need a model.

    A batch's results were generated and paid for, so the table that names them may give the sampling and the prices.
    """
    if not any(settings.get(name) for name in SOURCES):
        return {**settings, "model": row}
    if settings.get("model") or settings.get("roles"):
        return settings
    unused = {*_ONLY_WITH_A_MODEL, "sanitize"} if settings.get("solver") else {*_ONLY_WITH_A_MODEL}
    if settings.get("samples"):
        unused -= beside_samples.keys() & {"generation", "budget"}
    return {name: value for name, value in settings.items() if name not in unused}
