"""Compares runs task by task."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from evalplane.domain.comparison import Comparison, Contrast, Gate, ManifestDifference, Side, TaskChange
from evalplane.domain.errors import BadInput
from evalplane.domain.failures import Validity
from evalplane.domain.report import MEAN, Scores, TaskSums
from evalplane.domain.runs import Manifest, Run
from evalplane.domain.service import HIDDEN
from evalplane.reports import phrases, statistics

_ROUNDING = 1e-12


class ComparedRun(NamedTuple):
    name: str
    run: Run
    scores: Scores

    @property
    def validity(self) -> Validity:
        return self.scores.standing(damaged=bool(self.scores.damage or self.run.damage))


def compare(
    runs: Sequence[ComparedRun],
    *,
    reward: str | None = None,
    metric: str | None = None,
    force: bool = False,
    gate: Gate | None = None,
    tests: int = 1,
) -> Comparison:
    """Compares each run with the first. Raises BadInput if they are not comparable; `force` waives some checks.

    `tests` is the number of such comparisons whose intervals must hold together.
    """
    baseline, *candidates = runs
    for compared in runs:
        if compared.validity is Validity.STOPPED_EARLY:
            raise BadInput(
                f"{compared.name} stopped early, and this test is for whole runs. A run that is started with "
                "--against BASELINE has the comparison in its own report."
            )
    objections = [list(_objections(baseline, candidate)) for candidate in candidates]
    shared = set(baseline.scores.task_ids).intersection(*(candidate.scores.task_ids for candidate in candidates))
    task_ids = [task_id for task_id in baseline.scores.task_ids if task_id in shared]
    first = next((reasons[0] for reasons in objections if reasons), None)
    if not task_ids:
        raise BadInput(f"{first}. They have no task in common." if first else "these runs have no task in common")
    reward = reward or list(baseline.scores.rewards)[-1]
    metric = metric or default_metric(runs, reward)
    for compared in runs:  # Checked before --force is advised, since that cannot waive it.
        statistics.check_metric(compared.scores, reward, metric, compared.name)
    if first and not force:
        advice = " `evalplane regrade` grades a run's answers with today's grader." if "graders (" in first else ""
        raise BadInput(f"{first}.{advice} To compare them anyway, on the tasks that they share, add --force.")
    first_view, *views = (_View.from_run(compared, task_ids, reward, metric) for compared in runs)
    alpha = statistics.ALPHA / len(candidates) / tests
    contrasts = [_contrast(first_view, *pair, task_ids, alpha, gate) for pair in zip(views, objections, strict=True)]
    adjusted = statistics.holm([contrast.p_value for contrast in contrasts])
    return Comparison(
        taskset=baseline.run.manifest.taskset,
        reward=reward,
        metric=metric,
        tasks=len(task_ids),
        method=statistics.PAIRED_METHOD,
        correction=statistics.CORRECTION if len(candidates) > 1 else None,
        confidence=1 - alpha,
        baseline=first_view.side,
        contrasts=[
            contrast.model_copy(update={"adjusted_p_value": p_value, "significant": p_value < statistics.ALPHA})
            for contrast, p_value in zip(contrasts, adjusted, strict=True)
        ],
        gate=gate,
    )


def default_metric(runs: Sequence[ComparedRun], reward: str) -> str:
    """Returns the runs' headline metric if they agree on it, and otherwise a metric that every run has."""
    firsts = {
        statistics.metric_names(compared.scores, reward, compared.run.manifest.k)[0]
        for compared in runs
        if reward in compared.scores.rewards
    }
    return firsts.pop() if len(firsts) == 1 else MEAN if MEAN in firsts else "pass@1"


def manifest_differences(baseline: Manifest, candidate: Manifest) -> list[ManifestDifference]:
    found = differing_fields(baseline.model_dump(), candidate.model_dump())
    return [ManifestDifference(key=key, baseline=_as_json(old), candidate=_as_json(new)) for key, old, new in found]


def differing_fields(first: Any, second: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yields the dotted key and both values of each field in which two nested dicts differ."""
    if isinstance(first, dict) and isinstance(second, dict):
        for name in {**first, **second}:
            yield from differing_fields(first.get(name), second.get(name), f"{key}.{name}" if key else name)
    elif first != second:
        yield key, first, second


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value


def _objections(baseline: ComparedRun, candidate: ComparedRun) -> Iterator[str]:
    first, second, both = baseline.run.manifest, candidate.run.manifest, f"{baseline.name} and {candidate.name}"
    ours, theirs = set(baseline.scores.task_ids), set(candidate.scores.task_ids)
    if first.taskset != second.taskset:
        yield f"{both} are runs of different tasksets, {first.taskset} and {second.taskset}"
    elif first.dataset.digest != second.dataset.digest:
        yield f"{both} have different data ({_data(first)} and {_data(second)})"
    elif ours != theirs:
        yield f"{both} have different tasks: {len(ours):,} and {len(theirs):,}, with {len(ours & theirs):,} in both"
    elif _planned_trials(baseline) == _planned_trials(candidate) and first.trials_digest != second.trials_digest:
        yield f"{both} name the same data, and have different tests"
    if first.grader_digest != second.grader_digest:
        yield f"{both} have different graders ({first.grader_digest[:12]} and {second.grader_digest[:12]})"
    for compared in (baseline, candidate):
        if compared.validity is Validity.INVALID:
            gap = phrases.missing_verdicts(sum(compared.scores.judged), sum(compared.scores.planned))
            damage = compared.scores.damage or compared.run.damage
            standing = "unfinished" if compared.run.has_work() and not damage else "invalid"
            yield f"{compared.name} is {standing}: {damage or gap}"


def _planned_trials(compared: ComparedRun) -> list[tuple[str, int]]:
    return list(zip(compared.scores.task_ids, compared.scores.planned, strict=True))


def _data(manifest: Manifest) -> str:
    return f"{manifest.dataset.version} {manifest.dataset.digest[:12]}"


class _View(NamedTuple):
    """A run's scores, restricted to the tasks being compared."""

    side: Side
    manifest: Manifest
    problems: Sequence[str]
    ranges: list[tuple[float, float]]
    lowest: float
    highest: float

    @classmethod
    def from_run(cls, compared: ComparedRun, task_ids: Sequence[str], reward: str, metric: str) -> "_View":
        run, reward_sums = compared.run, compared.scores.rewards[reward]
        sums: list[TaskSums] = list(compared.scores.sums(reward))
        problems = compared.scores.shared_problems()
        if compared.scores.task_ids != task_ids:
            places = {task_id: place for place, task_id in enumerate(compared.scores.task_ids)}
            sums = [sums[places[task_id]] for task_id in task_ids]
            problems = problems and [problems[places[task_id]] for task_id in task_ids]
        side = Side(
            name=compared.name,
            run_id=run.id,
            manifest_digest=None if HIDDEN in run.manifest.options.values() else run.manifest.digest,
            solver=phrases.solver(run),
            labels=run.spec.labels,
            validity=compared.validity,
            score=statistics.estimate(sums, metric, reward_sums, problems),
            grader_digest=run.manifest.grader_digest,
            cut_off=compared.scores.cut_off,
        )
        bounds = (reward_sums.lowest, reward_sums.highest) if metric == MEAN else (0.0, 1.0)
        ranges = list(map(cache(statistics.task_range(metric, reward_sums)), sums))
        return cls(side, run.manifest, problems, ranges, *bounds)


def _contrast(
    baseline: _View, candidate: _View, forced: list[str], task_ids: Sequence[str], alpha: float, gate: Gate | None
) -> Contrast:
    """Tests twice, with all missing verdicts against the candidate and all in its favour, and keeps the weaker."""
    halves = list(map(cache(_half_differences), baseline.ranges, candidate.ranges))
    span = max(baseline.highest, candidate.highest) / 2 - min(baseline.lowest, candidate.lowest) / 2
    units = (statistics.by_problem(column, baseline.problems) for column in zip(*halves, strict=True))
    worst, best = (statistics.paired(differences, alpha, span) for differences in units)
    p_value = max(worst.p_value, best.p_value) if worst.difference > 0 or best.difference < 0 else 1.0

    def changes(places: list[int]) -> list[TaskChange]:
        return [
            TaskChange(task_id=task_ids[at], baseline=baseline.ranges[at][0], candidate=candidate.ranges[at][0])
            for at in places
        ]

    won = sorted((at for at, (low, _) in enumerate(halves) if low > 0), key=lambda at: -halves[at][0])
    lost = sorted((at for at, (_, high) in enumerate(halves) if high < 0), key=lambda at: halves[at][1])
    tied = halves.count((0.0, 0.0))
    figures = {"low": _doubled(worst.low), "estimate": _doubled(worst.difference), "high": _doubled(best.high)}
    return Contrast(
        candidate=candidate.side,
        difference=figures["estimate"],
        difference_at_best=_doubled(best.difference),
        low=figures["low"],
        high=figures["high"],
        p_value=p_value,
        adjusted_p_value=p_value,
        significant=False,
        smallest_detectable=_doubled(max(worst.detectable, best.detectable)),
        won=changes(won),
        lost=changes(lost),
        tied=tied,
        undecided=len(halves) - len(won) - len(lost) - tied,
        manifest_differences=manifest_differences(baseline.manifest, candidate.manifest),
        forced=forced,
        passes_gate=None if gate is None else figures[gate.on] >= gate.threshold - _ROUNDING,
    )


def _half_differences(theirs: tuple[float, float], ours: tuple[float, float]) -> tuple[float, float]:
    """Returns half the worst-case and best-case differences. Halving keeps huge rewards from overflowing."""
    return _unrounded(ours[0] / 2, theirs[1] / 2), _unrounded(ours[1] / 2, theirs[0] / 2)


def _unrounded(ours: float, theirs: float) -> float:
    """Returns the difference, or 0 if it is only rounding error, as from summing in a different order."""
    return 0.0 if abs(ours - theirs) <= _ROUNDING * max(abs(ours), abs(theirs)) else ours - theirs


def _doubled(half: float) -> float:
    return max(-1.7e308, min(1.7e308, 2 * half))
