"""Tabulates runs by label and taskset. Each column is one grading setup, and no score hides a different one."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from evalplane.domain.agents import JUDGE
from evalplane.domain.base import json_digest
from evalplane.domain.comparison import Cell, Column, Table, TableRow
from evalplane.domain.errors import BadInput
from evalplane.domain.failures import Status, Validity, trials_that_count, validity
from evalplane.domain.report import Estimate, Scores
from evalplane.domain.runs import Manifest, Run
from evalplane.domain.sources import PREFIX
from evalplane.domain.text import counted, natural_key, shorten, size_text
from evalplane.reports import phrases
from evalplane.reports.comparison import ComparedRun, default_metric
from evalplane.reports.statistics import check_metric, interval_method, is_unbounded, score

_BUILT_IN = ("solver", "run")
_MAX_RUNS_NAMED = 20


class TabledRun(Protocol):
    """What a table needs of a run's reader."""

    @property
    def name(self) -> str: ...

    @property
    def run(self) -> Run: ...

    def scores(self) -> Scores: ...

    def trials_per_task(self) -> dict[str, int]: ...


_Cells = dict[tuple[str, ...], list[TabledRun]]  # by row key; the first run is the one that is shown
Settings = Mapping[str, str]

_DIGEST_LENGTH, _MAX_VALUE_LENGTH = 12, 40
_SIZES = ("memory", "disk", "output")


class Checkpoint(NamedTuple):
    label: str
    score: Estimate
    cut_off: int = 0
    source: str = ""  # the id of its run or suite


Series = Mapping[str, Sequence[Checkpoint]]


def build_table(
    readers: Sequence[TabledRun], by: Sequence[str] = (), reward: str | None = None, metric: str | None = None
) -> Table:
    runs = [source.run for source in readers]
    keys = list(dict.fromkeys(by)) or default_keys(runs)
    for key in keys:
        if key not in _BUILT_IN and not any(key in run.spec.labels for run in runs):
            raise BadInput(f"none of these runs has the label {shorten(key)!r}")
    solvers, groups = _solver_names(runs), _by_grading(readers)
    placed = [_placed(group, keys, solvers) for group in groups]
    if any(key[-1] for cells in placed for key in cells):
        keys.append("variant" if "variant" not in keys else "run variant")
    else:
        placed = [{key[:-1]: sources for key, sources in cells.items()} for cells in placed]
    filled = [_column(title, cells, reward, metric) for title, cells in zip(_titles(groups), placed, strict=True)]
    row_keys = sorted({key for cells in placed for key in cells}, key=lambda key: list(map(natural_key, key)))
    rows = [TableRow(key=list(key), cells=[cells.get(key) for _, cells, _ in filled]) for key in row_keys]
    return Table(
        by=keys,
        columns=[column for column, *_ in filled],
        rows=rows,
        interval_method=interval_method(has_unbounded=any(has_unbounded for *_, has_unbounded in filled)),
        notes=list(_notes(groups, rows)),
    )


def default_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the default row keys: every label, and the solver if a run has no label or models would share a cell."""
    labels, solvers = sorted({key for run in runs for key in run.spec.labels}), _solver_names(runs)
    models: dict[object, set[str]] = defaultdict(set)
    for run in runs:
        if run.manifest.solver.model or run.spec.samples:
            models[run.manifest.taskset, frozenset(run.spec.labels.items())].add(solvers[run.id])
    is_enough = all(run.spec.labels for run in runs) and all(len(names) == 1 for names in models.values())
    return labels if is_enough else list(dict.fromkeys(["solver", *labels]))


def checkpoint_series(table: Table, across: str) -> dict[str, list[Checkpoint]]:
    """Returns a series for each column and each combination of the other labels, with its checkpoints in order."""
    return {
        " ".join(filter(None, [column.title, column.reward, column.metric, others])): points
        for place, column in enumerate(table.columns)
        for others, points in column_series(table, across, place).items()
    }


def column_series(table: Table, across: str, column: int) -> dict[str, list[Checkpoint]]:
    """One column's series, by the values of the other labels."""
    place = table.by.index(across)
    series: dict[str, list[Checkpoint]] = defaultdict(list)
    for row in sorted(table.rows, key=lambda row: natural_key(row.key[place])):
        others = [f"{key}={value}" for key, value in zip(table.by, row.key, strict=True) if key != across and value]
        cell = row.cells[column]
        if cell and cell.score and row.key[place]:
            series[" ".join(others)].append(Checkpoint(row.key[place], cell.score, cell.cut_off, cell.run_id))
    return dict(series)


def left_out(run_ids: Collection[str], why: str) -> list[str]:
    """The note on runs that have no cell, if there are any."""
    named = phrases.first_few(list(run_ids), _MAX_RUNS_NAMED)
    return [f"Not shown: {counted(len(run_ids), 'run')} {why}: {named}"] if run_ids else []


def has_score(run: Run) -> bool:
    if Status.SKIPPED in run.counts:
        return not run.damage
    trials = trials_that_count(run.manifest.trials, run.counts)
    return validity(trials, phrases.judged(run.counts), damaged=bool(run.damage)) is not Validity.INVALID


def _solver_names(runs: Sequence[Run]) -> dict[str, str]:
    """Returns solver names by run id. A regrade takes its source's name, if the source is among the runs."""
    names: dict[str, str] = {}
    for run in sorted(runs, key=_is_regrade):
        solver = run.manifest.solver
        source = solver.origin.run_id if solver.origin else solver.run_id
        names[run.id] = names.get(source or "") or phrases.solver_name(run)
    return names


def _by_grading(readers: Sequence[TabledRun]) -> list[list[TabledRun]]:
    """Groups runs into columns, oldest first. Within a taskset, columns that hold only regrades come last."""
    groups: dict[str, list[TabledRun]] = defaultdict(list)
    # A run may be named twice, as by its folder and its bundle.
    unique = {(source.run.id, source.run.manifest.digest, source.run.committed): source for source in readers}
    for source in sorted(unique.values(), key=lambda source: source.run.created_at):
        groups[json_digest(source.run.manifest.taskset, grading_settings(source))].append(source)

    def place(group: list[TabledRun]) -> tuple[str, bool]:
        return _title(group[0].run), all(_is_regrade(source.run) for source in group)

    return sorted(groups.values(), key=place)


def _placed(group: Sequence[TabledRun], keys: Sequence[str], solvers: Mapping[str, str]) -> _Cells:
    """Assigns runs to cells. Each row key ends with a variant, which is empty unless runs compete for the cell."""
    candidates: _Cells = defaultdict(list)
    for source in reversed(group):
        built_in = {"solver": solvers[source.run.id], "run": source.run.id}
        candidates[tuple(source.run.spec.labels.get(key, built_in.get(key, "")) for key in keys)].append(source)
    return {
        (*key, variant): sources
        for key, newest_first in candidates.items()
        for variant, sources in _split_into_variants(newest_first, solvers).items()
    }


def _title(run: Run) -> str:
    manifest = run.manifest
    version = "(custom)" if manifest.dataset.version == "custom" else manifest.dataset.version
    title = f"{manifest.taskset} {version}"
    return f"{title} ({manifest.tasks:,} of its tasks)" if manifest.subset else title


def _titles(groups: Sequence[Sequence[TabledRun]]) -> Iterator[str]:
    """Yields the column titles. Columns of the same taskset name the options and settings in which they differ."""
    firsts = [(group[0].run, user_options(group[0].run.manifest), grading_settings(group[0])) for group in groups]
    for run, options, own in firsts:
        related = [first for first in firsts if first[0].manifest.taskset == run.manifest.taskset]
        alike = [(other, settings) for other, other_options, settings in related if other_options == options]
        keys = differing_keys([other_options for _, other_options, _ in related])
        keys += differing_keys([settings for other, settings in alike if _title(other) == _title(run)])
        if len({settings["grader"] for _, settings in alike}) > 1 and "grader" not in keys:
            keys.append("grader")
        text = settings_text({**options, **own}, keys)
        yield f"{_title(run)} [{text}]" if text else _title(run)


def user_options(manifest: Manifest) -> Settings:
    """A taskset that is stored as source keeps the user's options under `values`."""
    options = manifest.options.get("values") if manifest.taskset.startswith(PREFIX) else manifest.options
    return {name: _text(value) for name, value in options.items()} if isinstance(options, dict) else {}


def _column(
    title: str, cells: _Cells, reward: str | None, metric: str | None
) -> tuple[Column, dict[tuple[str, ...], Cell], bool]:
    """Returns the column, its cells, and whether any score is a mean of rewards beyond 0 to 1."""
    shown = {key: ComparedRun(runs[0].name, runs[0].run, runs[0].scores()) for key, runs in cells.items()}
    manifest = next(iter(shown.values())).run.manifest
    reward = reward or manifest.rewards[-1]
    metric = metric or default_metric(list(shown.values()), reward)
    filled = {}
    for key, compared in shown.items():
        scores, is_invalid = compared.scores, compared.validity is Validity.INVALID
        check_metric(scores, reward, metric, compared.name)
        filled[key] = Cell(
            run_id=compared.run.id,
            validity=compared.validity,
            score=None if is_invalid else score(scores, reward, metric),
            cut_off=scores.cut_off,
            regrade_of=compared.run.manifest.solver.run_id,
            older_runs=[source.run.id for source in cells[key][1:]],
        )
    column = Column(
        title=title,
        taskset=manifest.taskset,
        tasks=manifest.tasks,
        reward=reward,
        metric=metric,
        grader_digest=manifest.grader_digest,
    )
    return column, filled, any(is_unbounded(metric, compared.scores.rewards[reward]) for compared in shown.values())


def _notes(groups: Sequence[Sequence[TabledRun]], rows: Sequence[TableRow]) -> Iterator[str]:
    graders: dict[tuple[str, str], set[str]] = defaultdict(set)
    for first, *_ in groups:
        manifest = first.run.manifest
        graders[manifest.taskset, json_digest(user_options(manifest))].add(manifest.grader_digest)
    for (taskset, _), digests in graders.items():
        if len(digests) > 1:
            yield (
                f"{taskset} has scores from {len(digests)} graders, each in its own column. "
                "Compare scores only within a column. `evalplane regrade RUN` grades a run's answers with today's."
            )
    older = [run_id for row in rows for cell in row.cells if cell for run_id in cell.older_runs]
    yield from left_out(older, "with no score, or with the same answers and settings as a newer one")


def grading_settings(source: TabledRun) -> Settings:
    """Runs of one taskset share a column if these are equal."""
    return manifest_settings(source.run.manifest, source.trials_per_task())


def manifest_settings(manifest: Manifest, task_ids: Iterable[str]) -> Settings:
    limits = {
        name: size_text(value) if name in _SIZES else value for name, value in manifest.limits.model_dump().items()
    }
    settings = {
        "data": manifest.dataset.digest[:_DIGEST_LENGTH],
        "tasks": json_digest(sorted(task_ids))[:_DIGEST_LENGTH],
        "grader": manifest.grader_digest[:_DIGEST_LENGTH],
        **{f"limits.{name}": _text(value) for name, value in limits.items()},
    }
    judge = manifest.agents and manifest.agents.roles.get(JUDGE)
    if judge:
        settings["judge"] = f"{judge.name} {json_digest(judge.model_dump())[:4]}"
    return {**settings, "sandbox": "none"} if manifest.tier == "unsafe" else settings


def differing_keys(all_settings: Sequence[Settings]) -> list[str]:
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    differing = [key for key in keys if len({settings.get(key) for settings in all_settings}) > 1]
    # Different data usually means different tasks, so the data's digest is enough.
    if "data" in differing and len({settings["data"] for settings in all_settings}) == len(all_settings):
        return [key for key in differing if key != "tasks"]
    return differing


def settings_text(settings: Settings, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={settings[key]}" for key in keys if key in settings)


def _split_into_variants(newest_first: Sequence[TabledRun], solvers: Mapping[str, str]) -> dict[str, list[TabledRun]]:
    """Splits the runs that fit one cell into named variants.

    A run is listed behind another only if it has no score, or if it has the same answers and settings. A regrade never
    stands in for a run that is not one.
    """
    repeats: dict[str, list[TabledRun]] = defaultdict(list)
    for source in newest_first:
        run = source.run
        if has_score(run):
            repeats[json_digest(_is_regrade(run), run_settings(run, solvers), _answers(run))].append(source)
    groups = list(repeats.values())
    for source in newest_first:
        if not has_score(source.run):
            alike = [group for group in groups if _is_regrade(group[0].run) <= _is_regrade(source.run)]
            if alike:
                alike[0].append(source)
            else:
                groups.append([source])

    shown = [group[0].run for group in groups]
    among_all = differing_keys([run_settings(run, solvers) for run in shown])
    among_originals = differing_keys([run_settings(run, solvers) for run in shown if not _is_regrade(run)])
    variants: dict[str, list[TabledRun]] = {}
    for run, group in zip(shown, groups, strict=True):
        is_marked = _is_regrade(run) and len(shown) > 1
        differences = settings_text(run_settings(run, solvers), among_all if is_marked else among_originals)
        parts = ["regraded" if is_marked else "", differences]
        if ", ".join(filter(None, parts)) in variants:
            parts.append(f"earlier run {run.id}")
        variants.setdefault(", ".join(filter(None, parts)), []).extend(group)
    return variants


def _is_regrade(run: Run) -> bool:
    return run.manifest.solver.kind == "run"


def _answers(run: Run) -> str | None:
    """Returns a key that is equal for runs that graded the same programs. A model's answers differ in each run."""
    manifest = run.manifest
    return run.id if manifest.models or manifest.agents else manifest.solver.answers_digest


def run_settings(run: Run, solvers: Mapping[str, str]) -> Settings:
    manifest, solver = run.manifest, run.manifest.solver
    fields: dict[str, Any] = {"solver": solvers[run.id], "sanitize": solver.sanitize, "trials": manifest.trials}
    if solver.model:
        fields |= solver.model.model_dump(exclude={"name", "revision"})
    if solver.agent:
        fields |= {f"agent.{name}": value for name, value in solver.agent}
    if manifest.agents:
        fields["agent.builtin_version"] = manifest.agents.builtin_version if manifest.models else None
        fields |= {f"role.{role}": model.name for role, model in manifest.agents.roles.items()}
    fields |= {"sandbox": manifest.tier, "runtime": manifest.runtime.digest[:_DIGEST_LENGTH]}
    return {**user_options(manifest), **{name: _text(value) for name, value in fields.items()}}


def _text(value: object) -> str:
    """Formats a value briefly. Long values are truncated and given a digest, so that they stay distinct."""
    text = value if isinstance(value, str) else json.dumps(value, default=str).removesuffix(".0")
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:20]}...{json_digest(text)[:6]}"
