"""Seeded simulations of the statistics. The tests run a few of them briefly, and benchmarks/statistics.py runs all."""

from collections import Counter

import numpy as np

from evalplane.domain.report import MEAN
from evalplane.domain.scores import RewardSums, TaskSums
from evalplane.reports.estimates import estimate
from evalplane.reports.statistics import ALPHA, holm, paired

# The sum of the two parameters of the Beta distribution from which each task's chance of passing is drawn.
SPREADS = {"mostly all or nothing": 0.3, "mixed": 2.0, "all alike": None}

_PASS_OR_FAIL = RewardSums(correct=[], shares=[])


def chances(rng, truth, spread, shape):
    return np.full(shape, truth) if spread is None else rng.beta(truth * spread, (1 - truth) * spread, shape)


def coverage(truth, tasks, samples, spread, rounds, seed=0):
    """Of the interval for pass@1."""
    rng = np.random.default_rng(seed)
    correct = rng.binomial(samples, chances(rng, truth, spread, (rounds, tasks)))
    return _covered(correct, samples, "pass@1", truth)


def coverage_at_k(metric, mean, tasks, samples, spread, rounds, seed=0):
    """Also gives the true pass@k or pass^k, which follows from the Beta distribution's moments."""
    rng, k = np.random.default_rng(seed), int(metric[5:])
    a = (mean if "^" in metric else 1 - mean) * spread
    moment = float(np.prod([(a + n) / (spread + n) for n in range(k)]))
    truth = moment if "^" in metric else 1 - moment
    return _covered(rng.binomial(samples, chances(rng, mean, spread, (rounds, tasks))), samples, metric, truth), truth


def coverage_of_rewards(draw, truth, tasks, rounds, seed=0):
    """`draw(rng, shape)` gives one reward for each task."""
    covered = 0
    for rewards in draw(np.random.default_rng(seed), (rounds, tasks)).tolist():
        of = RewardSums(correct=[], shares=[], lowest=min(0, *rewards), highest=max(1, *rewards))
        found = estimate([TaskSums(1, 1, 0, reward) for reward in rewards], MEAN, of)
        covered += found.low <= truth <= found.high
    return covered / rounds


def findings(truth, tasks, samples, spread, rounds, candidates=1, seed=0):
    """How often `compare` finds any difference between models that have the same chance on each task."""
    rng = np.random.default_rng(seed)
    same = chances(rng, truth, spread, (rounds, tasks))
    baseline = rng.binomial(samples, same)
    p_values = [
        [paired(one).p_value for one in _differences(rng.binomial(samples, same) - baseline, samples)]
        for _ in range(candidates)
    ]
    return sum(min(holm(together)) < ALPHA for together in zip(*p_values, strict=True)) / rounds


def with_a_real_difference(difference, tasks, changed, rounds, seed=0):
    """With one sample a task, of which the share `changed` turn: how often the difference is found, how often its
    interval covers it, and the mean of the smallest differences that were said to be detectable."""
    rng, shares = np.random.default_rng(seed), [(changed - difference) / 2, 1 - changed, (changed + difference) / 2]
    results = [paired(one) for one in _differences(rng.choice([-1, 0, 1], (rounds, tasks), p=shares), 1)]
    found = sum(one.p_value < ALPHA for one in results) / rounds
    covered = sum(one.low <= difference <= one.high for one in results) / rounds
    return found, covered, sum(one.detectable for one in results) / rounds


def _covered(correct, samples, metric, truth):
    covered = 0
    for histogram, rounds in _histograms(correct, samples + 1).items():
        tasks = {TaskSums(samples, samples, n, n / samples): number for n, number in enumerate(histogram) if number}
        found = estimate(tasks, metric, _PASS_OR_FAIL)
        covered += rounds * (found.low <= truth <= found.high)
    return covered / len(correct)


def _differences(counts, samples):
    for row in counts + samples:
        yield {(n - samples) / samples: number for n, number in enumerate(np.bincount(row).tolist()) if number}


def _histograms(rows, length):
    return Counter(tuple(np.bincount(row, minlength=length).tolist()) for row in rows)
