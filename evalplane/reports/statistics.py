"""Scores, intervals and tests. Nothing here is random.

The task is the unit, except that the translations of one problem pass and fail together, and so are one unit.

Scores come one for each task: as a sequence, or as a mapping from a score to the number of tasks that have it.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from evalplane.domain.errors import BadInput
from evalplane.domain.pass_rates import pass_all_k, pass_at_k
from evalplane.domain.report import MEAN, Estimate, RewardSums, Scores, TaskSums
from evalplane.domain.text import counted, printable, shorten

_PASS_METRIC = re.compile(r"pass([@^])([1-9]\d{0,6})")
PAIRED_METHOD = "paired t test over tasks, with Agresti and Min's adjustment"
CORRECTION = "Holm for p-values, Bonferroni for intervals"
ALPHA, POWER = 0.05, 0.8

PerTask = Iterable[float] | Mapping[float, int]

Z = 1.959963984540054
_FEW_TASKS = 20
_TINY, _CLOSE_ENOUGH, _MAX_TERMS = 1e-300, 1e-14, 10_000


def metric_names(scores: Scores, reward: str, ks: Sequence[int]) -> list[str]:
    """Returns the metrics that apply to a reward, with the headline metric first."""
    passes = [] if scores.is_scored else [f"pass@{k}" for k in ((1,) if scores.early else ks)]
    return [MEAN, *passes] if scores.is_scored or scores.rewards[reward].shares else passes


def check_metric(scores: Scores, reward: str, metric: str, name: str) -> None:
    if reward not in scores.rewards:
        has = printable(shorten(", ".join(scores.rewards), 200))
        raise BadInput(f"{name} has no reward {shorten(reward)!r}. It has: {has}")
    if scores.early and (reward not in scores.early or metric not in ("pass@1", MEAN)):
        raise BadInput(f"{name} stopped early, so it has no {shorten(metric)} of {shorten(reward)}")
    if metric == MEAN:
        return
    found = _PASS_METRIC.fullmatch(metric)
    if not found:
        raise BadInput(f"--metric takes pass@K, pass^K or mean, and not {shorten(metric)!r}")
    if scores.is_scored:
        raise BadInput(f"{name} is graded by a number, and so has no {metric}. Give --metric mean.")
    fewest = min(scores.planned)
    if int(found[2]) > fewest:
        raise BadInput(f"{name} has no {metric}, since a task of it has only {counted(fewest, 'trial')}")


def task_range(metric: str, reward: RewardSums) -> Callable[[TaskSums], tuple[float, float]]:
    """Returns a function that gives a task's lowest and highest possible score, given its missing trials."""

    def mean_range(sums: TaskSums) -> tuple[float, float]:
        missing = (sums.planned - sums.judged) / sums.planned
        worst, best = sums.share + missing * reward.lowest, sums.share + missing * reward.highest
        # Rounding errors could take these just past the reward's range.
        return min(reward.highest, max(reward.lowest, worst)), min(reward.highest, max(reward.lowest, best))

    found = _PASS_METRIC.fullmatch(metric)
    if not found:
        return mean_range
    chance, k = cache(pass_at_k if found[1] == "@" else pass_all_k), int(found[2])

    def pass_range(sums: TaskSums) -> tuple[float, float]:
        at_best = sums.correct + sums.planned - sums.judged
        return chance(sums.planned, sums.correct, k), chance(sums.planned, at_best, k)

    return pass_range


def estimate(
    tasks: Iterable[TaskSums] | Mapping[TaskSums, int], metric: str, reward: RewardSums, problems: Sequence[str] = ()
) -> Estimate:
    """Returns the score and its interval. A missing verdict widens the range, and never raises the score.

    With `problems`, `tasks` has the sums of each task, in the same order."""
    worst: Counter[float] = Counter()
    best: Counter[float] = Counter()
    scored = task_range(metric, reward)
    if problems:
        worst, best = (by_problem(scores, problems) for scores in zip(*map(scored, tasks), strict=True))
    else:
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


def by_problem(scores: Sequence[float], problems: Sequence[str]) -> Counter[float]:
    """Returns a score for each problem. Their mean is the tasks' mean, and its variance is the cluster-robust one.

    That is the problem's own mean if all have as many tasks. Without `problems`, each task is one."""
    if not problems:
        return Counter(scores)
    clusters = defaultdict(list)
    for problem, score in zip(problems, scores, strict=True):
        clusters[problem].append(score)
    centre, usual_size = mean(scores), len(scores) / len(clusters)
    return Counter(centre + (mean(own) - centre) * (len(own) / usual_size) for own in clusters.values())


def score(scores: Scores, reward: str, metric: str) -> Estimate:
    """Returns the score of a whole run, or of one that stopped early."""
    return scores.early.get(reward) or estimate(
        scores.sums(reward), metric, scores.rewards[reward], scores.shared_problems()
    )


def is_unbounded(metric: str, reward: RewardSums) -> bool:
    return metric == MEAN and (reward.lowest < 0 or reward.highest > 1)


def interval_method(*, has_unbounded: bool) -> str:
    unbounded = "; for rewards beyond 0 to 1, a 95 % Student t interval over tasks"
    return "95 % Wilson interval over tasks, with an effective sample size" + (unbounded if has_unbounded else "")


def mean(scores: PerTask) -> float:
    counts = Counter(scores)
    unit = _choose_unit(counts)
    return math.fsum(score / unit * number for score, number in counts.items()) / counts.total() * unit


def interval(scores: PerTask) -> tuple[float, float]:
    """Returns a 95% interval for the mean of scores in [0, 1]. For scores of 0 and 1 it is the Wilson interval.

    Scores between 0 and 1 vary less than coin flips do, which raises the effective sample size. A pseudo-observation of
    maximum variance keeps a few tasks that happen to agree from looking certain, and fades as tasks are added.
    """
    counts = Counter(scores)
    tasks, p = counts.total(), mean(counts)
    max_variance = p * (1 - p)
    spread = _squares(counts, p) / tasks / max_variance if max_variance > 0 else 1.0
    pseudo = min(1.0, _FEW_TASKS / tasks)
    n = tasks * (tasks + pseudo) / (tasks * spread + pseudo) if tasks > 1 else 1.0
    centre = (p + Z**2 / (2 * n)) / (1 + Z**2 / n)
    half_width = Z * math.sqrt(max_variance / n + Z**2 / (4 * n**2)) / (1 + Z**2 / n)
    # This share of tasks could differ from all those seen, even when the score is nearly perfect.
    unseen = Z**2 / (tasks + Z**2)
    return max(0.0, min(p, centre - half_width, 1 - unseen)), min(1.0, max(p, centre + half_width, unseen))


def unbounded_interval(scores: PerTask, lowest: float, highest: float) -> tuple[float, float]:
    """Returns a t interval for rewards of any size. If all scores are equal, `lowest` and `highest` act as bounds."""
    unit = _choose_unit([lowest, highest])
    counts = _divided(scores, unit)
    tasks, centre, lowest, highest = counts.total(), mean(counts), lowest / unit, highest / unit
    if len(counts) > 1:
        half_width = t_quantile(ALPHA, tasks - 1) * math.sqrt(_squares(counts, centre) / (tasks - 1) / tasks)
        return _finite((centre - half_width) * unit), _finite((centre + half_width) * unit)
    unseen = Z**2 / (tasks + Z**2)
    return (centre - unseen * (centre - lowest)) * unit, (centre + unseen * (highest - centre)) * unit


class Paired(NamedTuple):
    difference: float
    low: float
    high: float
    p_value: float
    detectable: float  # the true difference that the test detects with probability POWER


def paired(differences: PerTask, alpha: float = ALPHA, span: float = 1.0) -> Paired:
    """Runs a paired t test. The interval excludes 0 exactly when p < `alpha`. No difference can exceed `span`.

    Two pseudo-observations are added: one tie, half a win and half a loss. With wins and losses of 1, that gives the
    interval of Agresti and Min (2005). Here they are scaled to the observed differences, so that repeated samples lose
    no power.
    """
    unit = _choose_unit([span])
    counts, span = _divided(differences, unit), span / unit
    tasks, seen = counts.total(), mean(counts)
    squares = _squares(counts, 0.0)
    pseudo = (
        math.fsum(difference**4 * number for difference, number in counts.items()) / squares if squares else span**2
    )
    centre = seen * tasks / (tasks + 2)
    error = math.sqrt(((squares + pseudo) / (tasks + 2) - centre**2) / (tasks + 2))
    if tasks == 1 or not error:
        return Paired(seen * unit, _finite(-span * unit), _finite(span * unit), 1.0, _finite(span * unit))
    critical = t_quantile(alpha, tasks - 1)
    low, high = max(-span, min(seen, centre - critical * error)), min(span, max(seen, centre + critical * error))
    detectable = min(span, (critical + t_quantile(2 * (1 - POWER), tasks - 1)) * error * (tasks + 2) / tasks)
    p_value = t_tails(centre / error, tasks - 1)
    return Paired(seen * unit, _finite(low * unit), _finite(high * unit), p_value, _finite(detectable * unit))


def holm(p_values: Sequence[float]) -> list[float]:
    """Returns Holm-adjusted p-values, which control the family-wise error rate."""
    adjusted, largest = [1.0] * len(p_values), 0.0
    for rank, place in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        adjusted[place] = largest = min(1.0, max(largest, (len(p_values) - rank) * p_values[place]))
    return adjusted


def percentile(counts: Mapping[float, int], percent: int) -> float:
    """Returns the nearest-rank percentile, which is always a value that occurred."""
    rank = -(-sum(counts.values()) * percent // 100)
    for value in sorted(counts):
        rank -= counts[value]
        if rank <= 0:
            return value
    raise ValueError("there are no values")


def _squares(counts: Mapping[float, int], around: float) -> float:
    return math.fsum((score - around) ** 2 * number for score, number in counts.items())


def _choose_unit(values: Iterable[float]) -> float:
    """Returns a power of two to scale by, which divides exactly and keeps the squares of huge rewards finite."""
    return 2.0 ** (math.frexp(max(1.0, *map(abs, values)))[1] - 1)


def _divided(scores: PerTask, unit: float) -> Counter[float]:
    counts: Counter[float] = Counter()
    for score, number in Counter(scores).items():
        counts[score / unit] += number
    return counts


def _finite(value: float) -> float:
    return max(-1.7e308, min(1.7e308, value))


def t_tails(t: float, freedom: int) -> float:
    """The two-sided tail of Student's t distribution. SciPy has it, and would double a command's start-up time."""
    near, far = freedom / (freedom + t * t), t * t / (freedom + t * t)
    if not far:
        return 1.0
    a, b = freedom / 2, 0.5
    front = math.exp(math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b) + a * math.log(near) + b * math.log(far))
    if near < (a + 1) / (a + b + 2):
        return front * _beta_fraction(a, b, near) / a
    return 1 - front * _beta_fraction(b, a, far) / b


@lru_cache(1024)
def t_quantile(tails: float, freedom: int) -> float:
    """The inverse of `t_tails`."""
    low, high = 0.0, 4.0
    while t_tails(high, freedom) > tails:
        low, high = high, high * 4
    while high - low > 1e-12 * high:
        middle = (low + high) / 2
        low, high = (middle, high) if t_tails(middle, freedom) > tails else (low, middle)
    return high


def _beta_fraction(a: float, b: float, x: float) -> float:
    """The continued fraction of the incomplete beta function, by Lentz's method."""
    value, above, below = 1.0, 1.0, 0.0
    for term in range(1, _MAX_TERMS):
        m = term // 2
        share = -(a + m) * (a + b + m) if term % 2 else m * (b - m)
        numerator = share * x / ((a + term - 1) * (a + term))
        below = 1 / (1 + numerator * below or _TINY)
        above = 1 + numerator / above or _TINY
        value *= above * below
        if abs(above * below - 1) < _CLOSE_ENOUGH:
            break
    return 1 / value
