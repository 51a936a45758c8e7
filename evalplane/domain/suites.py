"""A suite: a table whose rows are models, whose columns are tasksets, and each of whose cells is a run."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, Literal, NamedTuple, Self, TypeVar

from pydantic import AfterValidator, Field, model_validator

from evalplane.domain.base import Frozen, json_digest
from evalplane.domain.comparison import RunScore
from evalplane.domain.failures import Validity
from evalplane.domain.models import Duration, Positive
from evalplane.domain.proofs import Finding
from evalplane.domain.report import Estimate
from evalplane.domain.runs import RunIntent, RunLabels
from evalplane.domain.service import RunStatus

MAX_CELLS = 1000

_Intent = TypeVar("_Intent", bound=RunIntent)


def _check_name(name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= 200):
        raise ValueError("should have 1 to 200 printable characters")
    return name


SuiteName = Annotated[str, AfterValidator(_check_name)]
Id = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]
Weight = Annotated[float, Field(ge=0, le=1e6, description="In the average. With 0, the column is only shown.")]
SuiteState = Literal["running", "stopped", "finished"]
# Waits for up to the given seconds, and returns None while the work on a suite goes on. After that, it returns why
# runs could not go on, by their ids.
WaitForSuite = Callable[[float], Mapping[str, str] | None]


class Restart(NamedTuple):
    """What to do again when a suite is asked for again."""

    fresh: bool = False
    retry_errors: bool = False


class SuiteBudget(Frozen):
    """What all of a suite's runs may spend together."""

    tokens: Positive | None = None
    cost: Positive | None = None
    time: Annotated[Duration, Field(gt=0)] | None = Field(default=None, description="While any run is worked on.")

    def bound(self, spec: _Intent) -> _Intent:
        """Gives a run the suite's limits as its own too, so that it needs prices and reserves as under any budget."""
        if not (spec.model or spec.roles):
            return spec
        own = spec.budget
        pairs = {"tokens": (own.tokens, self.tokens), "cost": (own.cost, self.cost)}
        lowest = {name: min(filter(None, pair), default=None) for name, pair in pairs.items()}
        return spec.model_copy(update={"budget": own.model_copy(update=lowest)})


class SuiteColumn(Frozen):
    name: SuiteName
    reward: str | None = Field(default=None, description="By default, the headline reward.")
    metric: str | None = Field(default=None, description="By default, the headline metric.")
    weight: Weight = 1.0


class SuiteLayout(Frozen):
    name: SuiteName
    labels: RunLabels
    models: Annotated[tuple[SuiteName, ...], Field(max_length=MAX_CELLS)]
    tasksets: Annotated[tuple[SuiteColumn, ...], Field(max_length=MAX_CELLS)]


class SuiteCell(Frozen):
    model: str
    taskset: str = Field(description="The column's name.")
    run_id: Id

    def __str__(self) -> str:
        return f"{self.model} on {self.taskset}"


class StoredSuite(SuiteLayout):
    id: Id
    created_at: datetime
    owner: str | None = Field(description="Who submitted it to a server.")
    budget: SuiteBudget
    cells: Annotated[tuple[SuiteCell, ...], Field(max_length=MAX_CELLS)] = Field(
        description="Row by row. One that was skipped, or whose run was deleted, is left out."
    )

    @model_validator(mode="after")
    def _check_cells(self) -> Self:
        models, tasksets = set(self.models), {column.name for column in self.tasksets}
        fitting = (cell for cell in self.cells if cell.model in models and cell.taskset in tasksets)
        places = {(cell.model, cell.taskset) for cell in fitting}
        if len(places) < len(self.cells) or len(models) * len(tasksets) > MAX_CELLS:
            raise ValueError("its cells do not fit its models and tasksets")
        if len(models) < len(self.models) or len(tasksets) < len(self.tasksets):
            raise ValueError("it has a model or a taskset twice")
        return self

    @property
    def run_ids(self) -> list[str]:
        """Columns that differ only in how they are scored share a run."""
        return list(dict.fromkeys(cell.run_id for cell in self.cells))

    def cell_name(self, run_id: str) -> str:
        return next((str(cell) for cell in self.cells if cell.run_id == run_id), f"run {run_id}")


class SuiteSpending(Frozen):
    """As the budget counts it: a call that is still open counts as its worst case."""

    tokens: int
    cost: float | None = Field(description="Of the models that have prices.")
    seconds: float


class SuiteStatus(Frozen):
    suite: StoredSuite
    state: SuiteState
    spent: SuiteSpending
    runs: list[RunStatus]


def suite_state(suite: StoredSuite, runs: Sequence[RunStatus]) -> SuiteState:
    if any(run.is_active for run in runs):
        return "running"
    is_complete = len(runs) == len(suite.run_ids) and all(run.state == "finished" for run in runs)
    return "finished" if is_complete else "stopped"


def count_trials(runs: Sequence[RunStatus]) -> tuple[int, int]:
    """How many trials have ended, and how many are planned."""
    return sum(sum(run.counts.values()) for run in runs), sum(run.manifest.trials for run in runs if run.manifest)


def regrade_id(run_id: str, grader_digest: str) -> str:
    """Derives the id of a cell's regrade, so that two commands make the same one."""
    return json_digest("regrade", run_id, grader_digest)[:12]


class ScoredColumn(Frozen):
    name: str
    about: str = Field(description="The taskset, its version, its size and its options.")
    reward: str
    metric: str
    weight: float


class ScoredCell(RunScore):
    pending: int = Field(description="Trials that have not ended.")
    differences: list[str] = Field(description="This run's settings, where they are not those of its column.")


class ScoredRow(Frozen):
    model: str
    cells: list[ScoredCell | None] = Field(description="Goes with the table's `columns`. Null where there is no run.")
    average: Estimate | None = Field(description="Null unless every column with a weight has a score.")


class SuiteTable(Frozen):
    """Scores are fractions, so 31 % is 0.31."""

    format_version: Literal[1] = 1
    suite: StoredSuite
    columns: list[ScoredColumn]
    rows: list[ScoredRow]
    average_metric: str = Field(description="`mean` if some column is in a reward's own units, or else `pass`.")
    average_method: str
    interval_method: str
    notes: list[str]

    @property
    def is_valid(self) -> bool:
        """Whether every run of the suite has a verdict for each trial that it needed."""
        cells = [cell for row in self.rows for cell in row.cells if cell]
        complete = (Validity.VALID, Validity.STOPPED_EARLY)
        return len(cells) == len(self.suite.cells) and all(cell.validity in complete for cell in cells)


class SuiteVerification(Frozen):
    format_version: Literal[1] = 1
    ok: bool
    digest: str | None = Field(description="The root digest.")
    findings: list[Finding]
    unchecked: list[str] = Field(description="What the files of some run cannot show.")
    table: SuiteTable | None = Field(description="As recomputed from the runs. Null if any of them has a finding.")
