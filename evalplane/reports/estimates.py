"""Turns per-task sums into scores with intervals. A missing verdict widens the range, and never raises the score."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

from evalplane.domain.errors import BadInput
from evalplane.domain.report import MEAN, Estimate
from evalplane.domain.scores import RewardSums, Scores, TaskSums
from evalplane.domain.text import counted, printable, shorten
from evalplane.reports.statistics import interval, mean, pass_all_k, pass_at_k, unbounded_interval

_PASS_METRIC = re.compile(r"pass([@^])([1-9]\d{0,6})")


def metric_names(scores: Scores, reward: str, ks: Sequence[int]) -> list[str]:
    """Returns the metrics that apply to a reward, with the headline metric first."""
    passes = [] if scores.is_scored else [f"pass@{k}" for k in ks]
    return [MEAN, *passes] if scores.is_scored or scores.rewards[reward].shares else passes


def check_metric(scores: Scores, reward: str, metric: str, name: str) -> None:
    if reward not in scores.rewards:
        has = printable(shorten(", ".join(scores.rewards), 200))
        raise BadInput(f"{name} has no reward {shorten(reward)!r}. It has: {has}")
    if metric == MEAN:
        return
    found = _PASS_METRIC.fullmatch(metric)
    if not found:
        raise BadInput(f"--metric takes pass@K, pass^K or mean, and not {shorten(metric)!r}")
    if scores.is_scored:
        raise BadInput(f"{name} is graded by a number, and so has no {metric}. Give --metric mean.")
    if int(found[2]) > (fewest := min(scores.planned)):
        raise BadInput(f"{name} has no {metric}, since a task of it has only {counted(fewest, 'trial')}")


def task_range(metric: str, reward: RewardSums) -> Callable[[TaskSums], tuple[float, float]]:
    """Returns a function that gives a task's lowest and highest possible score, given its missing trials."""

    def of_mean(sums: TaskSums) -> tuple[float, float]:
        missing = (sums.planned - sums.judged) / sums.planned
        worst, best = sums.share + missing * reward.lowest, sums.share + missing * reward.highest
        return min(reward.highest, max(reward.lowest, worst)), min(
            reward.highest, max(reward.lowest, best)
        )  # clamped against rounding error

    found = _PASS_METRIC.fullmatch(metric)
    if not found:
        return of_mean
    chance, k = cache(pass_at_k if found[1] == "@" else pass_all_k), int(found[2])

    def of_passes(sums: TaskSums) -> tuple[float, float]:
        at_best = sums.correct + sums.planned - sums.judged
        return chance(sums.planned, sums.correct, k), chance(sums.planned, at_best, k)

    return of_passes


def estimate(tasks: Iterable[TaskSums] | Mapping[TaskSums, int], metric: str, reward: RewardSums) -> Estimate:
    worst: Counter[float] = Counter()
    best: Counter[float] = Counter()
    scored = task_range(metric, reward)
    for sums, number in Counter(tasks).items():
        at_worst, at_best = scored(sums)
        worst[at_worst] += number
        best[at_best] += number

    def figures(scores: Counter[float]) -> tuple[float, float, float]:
        ends = (
            unbounded_interval(scores, reward.lowest, reward.highest)
            if is_unbounded(metric, reward)
            else interval(scores)
        )
        return mean(scores), *ends

    value, low, high = figures(worst)
    upper, _, high = (value, low, high) if best.items() == worst.items() else figures(best)
    return Estimate(value=value, low=low, high=high, value_if_missing_pass=upper)


def is_unbounded(metric: str, reward: RewardSums) -> bool:
    return metric == MEAN and (reward.lowest < 0 or reward.highest > 1)
