"""Scores each cell of a suite, and averages each row."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from evalplane.domain.failures import Validity
from evalplane.domain.report import MEAN, Estimate
from evalplane.domain.suites import ScoredCell, ScoredColumn, ScoredRow, StoredSuite, SuiteColumn, SuiteTable
from evalplane.domain.text import counted
from evalplane.reports import phrases, statistics
from evalplane.reports.comparison import ComparedRun, default_metric
from evalplane.reports.tables import manifest_settings, run_settings, user_options

_NOT_SETTINGS = ("solver", "sanitize", "sandbox", "runtime")
_NOT_GIVEN = ("", "null", "[]", "{}")


class _Column(NamedTuple):
    heading: ScoredColumn
    cells: dict[str, ScoredCell]  # by model
    problems: frozenset[str]
    is_unbounded: bool


def build_suite_table(suite: StoredSuite, runs: Mapping[str, ComparedRun]) -> SuiteTable:
    """`runs` has the suite's admitted runs, by id."""
    columns = []
    for column in suite.tasksets:
        cells = (cell for cell in suite.cells if cell.taskset == column.name and cell.run_id in runs)
        columns.append(_column(column, {cell.model: runs[cell.run_id] for cell in cells}))
    averaged = [column for column in columns if column.heading.weight]
    related = [[bool(first.problems & second.problems) for second in averaged] for first in averaged]
    rows = [
        ScoredRow(
            model=model,
            cells=[column.cells.get(model) for column in columns],
            average=_average(model, averaged, related),
        )
        for model in suite.models
    ]
    return SuiteTable(
        suite=suite,
        columns=[column.heading for column in columns],
        rows=rows,
        average_metric=MEAN if any(column.heading.metric == MEAN for column in averaged) else "pass",
        average_method=_average_method([column.heading for column in columns]),
        interval_method=statistics.interval_method(has_unbounded=any(column.is_unbounded for column in columns)),
        notes=[*_notes(columns, rows), *_sandbox_notes(runs.values())],
    )


def weighted_average(
    scores: Sequence[Estimate], weights: Sequence[float], related: Sequence[Sequence[bool]]
) -> Estimate:
    """Combines the intervals by the method of variance estimates recovery.

    Scores that are `related` are taken to be perfectly correlated, which can only widen the interval, and all others to
    be independent.
    """
    shares = [weight / math.fsum(weights) for weight in weights]

    def mean(values: Iterator[float]) -> float:
        return math.fsum(share * value for share, value in zip(shares, values, strict=True))

    def margin(distances: Iterator[float]) -> float:
        parts = [share * distance for share, distance in zip(shares, distances, strict=True)]
        unit = max(parts) or 1.0  # The squares of huge rewards would overflow.
        pairs = ((i, j) for i, j in product(range(len(parts)), repeat=2) if i == j or related[i][j])
        return math.sqrt(math.fsum(parts[i] / unit * (parts[j] / unit) for i, j in pairs)) * unit

    value, at_best = mean(score.value for score in scores), mean(score.value_if_missing_pass for score in scores)
    return Estimate(
        value=value,
        low=value - margin(score.value - score.low for score in scores),
        high=at_best + margin(score.high - score.value_if_missing_pass for score in scores),
        value_if_missing_pass=at_best,
    )


def _column(column: SuiteColumn, runs: Mapping[str, ComparedRun]) -> _Column:
    if not runs:
        heading = ScoredColumn(
            name=column.name, about="", reward=column.reward or "", metric=column.metric or "", weight=column.weight
        )
        return _Column(heading, {}, frozenset(), False)
    manifest = next(iter(runs.values())).run.manifest
    reward = column.reward or manifest.rewards[-1]
    metric = column.metric or default_metric(list(runs.values()), reward)
    cells, differences = {}, _differences(runs)
    for model, compared in runs.items():
        run, scores = compared.run, compared.scores
        statistics.check_metric(scores, reward, metric, compared.name)
        is_invalid = compared.validity is Validity.INVALID
        cells[model] = ScoredCell(
            run_id=run.id,
            validity=compared.validity,
            score=None if is_invalid else statistics.score(scores, reward, metric),
            pending=run.manifest.trials - run.committed,
            cut_off=scores.cut_off,
            differences=differences[model],
        )
    about = _about(next(iter(runs.values())))
    return _Column(
        ScoredColumn(name=column.name, about=about, reward=reward, metric=metric, weight=column.weight),
        cells,
        frozenset(name for _, _, scores in runs.values() for name in scores.problems or scores.task_ids),
        any(statistics.is_unbounded(metric, compared.scores.rewards[reward]) for compared in runs.values()),
    )


def _about(compared: ComparedRun) -> str:
    """What a reader needs to know to compare the column with another table's."""
    manifest, scores = compared.run.manifest, compared.scores
    parts = [phrases.taskset(manifest.taskset, manifest.dataset.version, manifest.tasks, manifest.dataset.tasks)]
    if len(scores.task_ids) < manifest.tasks:
        parts.append(f"{manifest.tasks - len(scores.task_ids):,} left out")
    if manifest.trials > manifest.tasks:
        parts.append(counted(manifest.trials, "trial"))
    parts += sorted(f"{name}={value}" for name, value in user_options(manifest).items() if value not in _NOT_GIVEN)
    return ", ".join(parts)


def _differences(runs: Mapping[str, ComparedRun]) -> dict[str, list[str]]:
    """For each model, the settings in which its run differs from most of the column, or else from the first run."""
    settings = {}
    for model, (_, run, scores) in runs.items():
        own = {**manifest_settings(run.manifest, scores.task_ids), **run_settings(run, {run.id: ""})}
        settings[model] = {key: value for key, value in own.items() if key not in _NOT_SETTINGS}
    keys = {key for own in settings.values() for key in own}
    usual = {key: Counter(own[key] for own in settings.values() if key in own).most_common(1)[0][0] for key in keys}
    return {
        model: [f"{key}={value}" for key, value in sorted(own.items()) if value != usual[key]]
        for model, own in settings.items()
    }


def _average(model: str, columns: Sequence[_Column], related: Sequence[Sequence[bool]]) -> Estimate | None:
    """A row with a gap has no average, since leaving out a hard taskset would raise it."""
    scores = [cell.score for column in columns if (cell := column.cells.get(model)) and cell.score]
    if not columns or len(scores) < len(columns):
        return None
    return weighted_average(scores, [column.heading.weight for column in columns], related)


def _average_method(columns: Sequence[ScoredColumn]) -> str:
    averaged = [column for column in columns if column.weight]
    if not averaged:
        return "none, since no taskset has a weight"
    method = f"the unweighted mean of {counted(len(averaged), 'score')}"
    if len({column.weight for column in averaged}) > 1:
        weights = ", ".join(f"{column.name} {column.weight:g}" for column in averaged)
        method = f"the mean of {counted(len(averaged), 'score')}, with the weights {weights}"
    if len(averaged) < len(columns):
        method += f", without {', '.join(column.name for column in columns if not column.weight)}"
    return f"{method}. Its interval combines theirs, and takes tasksets that share problems as fully correlated"


def _notes(columns: Sequence[_Column], rows: Sequence[ScoredRow]) -> Iterator[str]:
    for row in rows:
        pairs = [(column.heading, cell) for column, cell in zip(columns, row.cells, strict=True)]
        by_difference: dict[str, list[str]] = {}
        for heading, cell in pairs:
            if cell and cell.differences:
                by_difference.setdefault(", ".join(cell.differences), []).append(heading.name)
        for differences, names in by_difference.items():
            yield f"* {row.model} differs from the others on {', '.join(names)}: {differences}"
        cut_off = [f"{cell.cut_off:,} on {heading.name}" for heading, cell in pairs if cell and cell.cut_off]
        if cut_off:
            yield f"{row.model} had replies cut off: {', '.join(cut_off)}"
        partial = [heading.name for heading, cell in pairs if cell and cell.validity is Validity.PARTIAL]
        if partial:
            yield f"{row.model} lacks some verdicts on {', '.join(partial)}, so its score there is a range"
        early = [heading.name for heading, cell in pairs if cell and cell.validity is Validity.STOPPED_EARLY]
        if early:
            yield f"{row.model} stopped early on {', '.join(early)}, with an interval that allows for that"
        gaps = [heading.name for heading, cell in pairs if heading.weight and not (cell and cell.score)]
        if gaps:
            yield f"{row.model} has no average, since it has no score on {', '.join(gaps)}"


def _sandbox_notes(runs: Iterable[ComparedRun]) -> Iterator[str]:
    unsafe = [compared.name for compared in runs if compared.run.manifest.tier == "unsafe"]
    if unsafe:
        yield f"programs had no sandbox, and could change their own verdicts, in {phrases.first_few(unsafe)}"
