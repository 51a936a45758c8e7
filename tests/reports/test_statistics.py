import itertools
import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalplane.domain.failures import Validity, validity
from evalplane.domain.pass_rates import pass_all_k, pass_at_k
from evalplane.domain.trials import Verdict
from evalplane.reports import terminal
from evalplane.reports.comparison import compare
from evalplane.reports.statistics import by_problem, holm, interval, mean, paired, score, t_quantile
from testkit import simulations
from testkit.runs import SyntheticRun


@pytest.mark.parametrize(("samples", "k"), [(1, 1), (5, 1), (6, 3), (7, 7)])
def test_pass_at_k_is_the_share_of_draws_with_a_correct_sample(samples, k):
    for correct in range(samples + 1):
        draws = list(itertools.combinations(range(samples), k))
        assert pass_at_k(samples, correct, k) == pytest.approx(sum(min(draw) < correct for draw in draws) / len(draws))
        assert pass_all_k(samples, correct, k) == pytest.approx(sum(max(draw) < correct for draw in draws) / len(draws))


@pytest.mark.parametrize(("correct", "k"), [(1500, 3), (1998, 700), (2000, 2000), (5, 6)])
def test_many_samples_give_the_same_chances(correct, k):
    assert pass_all_k(2000, correct, k) == pytest.approx(math.comb(correct, k) / math.comb(2000, k))


def test_with_one_sample_a_task_the_interval_is_wilsons():
    assert interval([1.0] * 81 + [0.0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert interval([0.0] * 20) == pytest.approx((0, 0.1611), abs=1e-4)


@given(st.lists(st.floats(0, 1), min_size=1))
def test_an_interval_holds_its_score_and_is_never_a_point(scores):
    low, high = interval(scores)
    assert 0 <= low <= mean(scores) <= high <= 1
    assert low < high


def test_a_nearly_perfect_score_is_no_more_certain_than_a_perfect_score():
    perfect, nearly = interval([1.0] * 164), interval([1.0] * 163 + [0.975])
    assert (nearly[0], perfect[0]) == pytest.approx((0.9771, 0.9771), abs=1e-4)
    assert interval([0.0] * 163 + [0.025])[1] == pytest.approx(1 - nearly[0])
    assert interval([1.0]) == pytest.approx((0.2065, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("truth", "samples", "spread"), [(0.1, 1, 2), (0.5, 1, 2), (0.3, 10, 0.3), (0.9, 10, 2), (0.5, 40, None)]
)
def test_intervals_cover_the_truth_93_to_97_times_in_100(truth, samples, spread):
    assert 0.93 <= simulations.coverage(truth, 164, samples, spread, rounds=3000) <= 0.97


def test_intervals_for_pass_at_k_and_unbounded_rewards_cover_the_truth():
    assert 0.93 <= simulations.coverage_at_k("pass@5", 0.3, 164, 10, 2, rounds=1000)[0] <= 0.97
    assert 0.93 <= simulations.coverage_of_rewards(lambda rng, shape: rng.normal(-3, 9, shape), -3, 40, 600) <= 0.97


@pytest.mark.parametrize(("truth", "samples", "candidates"), [(0.1, 1, 1), (0.5, 1, 1), (0.7, 10, 1), (0.5, 1, 3)])
def test_the_false_positive_rate_is_at_most_6_percent(truth, samples, candidates):
    assert 0.025 <= simulations.findings(truth, 164, samples, 2, 8000, candidates) <= 0.06


def test_skewed_differences_keep_the_false_positive_rate():
    assert 0.025 <= simulations.findings_between_unlike(0.1, 164, 10, [0.3, None], 8000) <= 0.06


def test_the_simulated_tasks_have_the_score_and_the_spread_that_was_asked_for():
    chances = [simulations.joint_probability([correct], 0.3, 10, 2) for correct in range(11)]
    moments = [sum(chance * correct**power for correct, chance in enumerate(chances)) for power in range(3)]
    assert moments == pytest.approx([1, 3, 9 + 10 * 0.3 * 0.7 * (2 + 10) / (2 + 1)])


def test_the_smallest_detectable_difference_is_found_four_times_in_five():
    *_, detectable = simulations.with_a_real_difference(0, 378, 0.2, rounds=100)
    found, covered, _ = simulations.with_a_real_difference(detectable, 378, 0.2, rounds=1000)
    assert (found, covered) == (pytest.approx(0.8, abs=0.04), pytest.approx(0.95, abs=0.02))


@pytest.mark.parametrize(
    ("tails", "freedom", "t"), [(0.05, 1, 12.706), (0.05, 10, 2.228), (0.001, 30, 3.646), (0.4, 10**6, 0.8416)]
)
def test_students_t_agrees_with_its_tables(tails, freedom, t):
    assert t_quantile(tails, freedom) == pytest.approx(t, abs=1e-3)


def test_with_wins_and_losses_the_interval_is_agresti_and_mins():
    won, lost, tasks = 150.5, 86.5, 1602  # each with its share of the two imaginary tasks
    reach = 1.9614 * ((won + lost) - (won - lost) ** 2 / tasks) ** 0.5 / tasks
    found = paired({1: 150, -1: 86, 0: 1364})
    assert (found.low, found.high) == pytest.approx((64 / tasks - reach, 64 / tasks + reach), abs=1e-5)


@given(st.lists(st.floats(-1, 1).map(lambda value: round(value, 3)), min_size=1, max_size=30))
def test_a_differences_interval_and_p_value_agree(differences):
    found = paired(differences)
    assert -1 <= found.low <= found.difference <= found.high <= 1
    assert (found.p_value < 0.05) == (found.low > 0 or found.high < 0)
    assert paired([-value for value in differences]).p_value == pytest.approx(found.p_value)


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_a_report_has_pass_all_means_and_a_breakdown():
    outcomes = [[True, True, True], [True, True, False], [False, False, False], [True, False, False]]
    report = SyntheticRun(outcomes, k=(1, 2)).report({"level": {"easy": ["T/0", "T/1"], "hard": ["T/2", "T/3"]}})
    assert {name: score.value for name, score in report.metrics["reward"].items()} == pytest.approx(
        {"pass@1": 0.5, "pass@2": 2 / 3}
    )
    assert report.pass_all["reward"]["pass^2"].value == pytest.approx(1 / 3)
    assert report.mean_rewards["reward"] == report.metrics["reward"]["pass@1"]
    assert [group.metrics["pass@1"].value for group in report.breakdown["level"].values()] == pytest.approx(
        [5 / 6, 1 / 6]
    )


def test_a_missing_verdict_widens_the_range_and_is_counted_by_cause():
    report = SyntheticRun([[4.0], [-2.0], [None], *[[1.0]] * 7]).report()
    reward, metric, score = report.headline
    assert (reward, metric, list(report.metrics[reward]), report.validity) == ("reward", "mean", ["mean"], "partial")
    assert (score.value, score.value_if_missing_pass) == pytest.approx((0.7, 1.3))
    assert score.low < 0.7 < 1.3 < score.high
    assert "Student" in report.interval_method
    assert (report.reliability.final_success, report.reliability.infra_errors) == (0.9, {"the box did not start": 1})
    assert "reward mean 0.7 to 1.3 [" in terminal.outcome(report)[-1]


@given(
    st.lists(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=3), min_size=1, max_size=4)
)
@settings(max_examples=60)
def test_any_finite_rewards_give_finite_figures(outcomes):
    first, other = SyntheticRun(outcomes), SyntheticRun([[-reward for reward in task] for task in outcomes], "b")
    score = first.report().mean_rewards["reward"]
    assert score.low <= score.value <= score.high
    json.dumps([first.report().model_dump(), compare([first.entrant, other.entrant]).model_dump()], allow_nan=False)


def test_percentiles_and_further_figures():
    def verdict(n):
        resources = {"cpu_seconds": n / 100}
        return Verdict(
            status="passed", rewards={"reward": 1, "style": n % 2}, metrics={"turns": n}, resources=resources
        )

    report = SyntheticRun([[verdict(n) for n in range(1, 201)]]).report()
    assert dict(report.reliability.grading_cpu) == {"count": 200, "p50": 1.0, "p90": 1.8, "p99": 1.98, "max": 2.0}
    assert report.measures == pytest.approx({"style": 0.5, "turns": 100.5})


def test_translations_that_always_agree_say_no_more_than_one_language_does():
    def figures(*languages):
        task_ids = [f"{language}/HumanEval_{number}" for language in languages for number in range(30)]
        old, new = (
            SyntheticRun(
                [[number < passed] for number in range(30)] * len(languages), task_ids=task_ids, taskset="multipl-e"
            )
            for passed in (20, 17)
        )
        (contrast,) = compare([old.entrant, new.entrant]).contrasts
        estimates = [old.report().headline[2], score(old.scores(), "reward", "pass@1"), contrast.candidate.score]
        return [*(end for estimate in estimates for _, end in estimate), contrast.low, contrast.high, contrast.p_value]

    assert figures("cpp", "java", "js") == pytest.approx(figures("cpp"))


def test_an_interval_covers_the_score_when_each_problem_has_several_translations():
    rng, covered = random.Random(0), 0
    problems = [f"{number}" for number in range(50) for _ in range(2 + number % 5)]
    for _ in range(500):
        chances = {problem: rng.betavariate(0.3, 0.2) for problem in dict.fromkeys(problems)}
        passes = [float(rng.random() < chances[problem]) for problem in problems]
        units = by_problem(passes, problems)
        assert mean(units) == pytest.approx(mean(passes))
        low, high = interval(units)
        covered += low <= 0.6 <= high
    assert 0.93 <= covered / 500 <= 0.98


def test_pass_at_k_equals_evalplus_on_a_real_file(cli, data, here):
    """`make evidence` does this for the whole file."""
    upstream = pytest.importorskip("evalplus.eval", reason="needs: pip install --no-deps evalplus==0.3.1")
    files = ["--dataset", data / "evalplus/HumanEvalPlus.jsonl.gz"]
    files += ["--samples", data / "evalplus/humaneval/qwen2.5-coder-7b-instruct-n40.jsonl.gz"]
    files += [f"--task=HumanEval/{number}" for number in (0, 26, 74, 86, 89, 119, 121)]
    metrics = cli("run", "humaneval+", *files, "-k", "1,5,10,40", "-o", "out", "--json").json["metrics"]
    tasks = here.read("out/eval_results.json")["eval"].values()
    correct = [sum(trial["base_status"] == trial["plus_status"] == "pass" for trial in task) for task in tasks]
    assert len(set(correct) - {0, 40}) > 1
    for k in (1, 5, 10, 40):
        theirs = upstream.estimate_pass_at_k([len(task) for task in tasks], correct, k).mean()
        assert metrics["plus"][f"pass@{k}"]["value"] == pytest.approx(theirs, abs=1e-12)


@pytest.mark.parametrize(
    ("judged", "damaged", "expected"),
    [
        (100, False, "valid"),
        (99, False, "partial"),
        (90, False, "partial"),
        (89, False, "invalid"),
        (100, True, "invalid"),
    ],
)
def test_validity(judged, damaged, expected):
    assert validity(100, judged, damaged=damaged) is Validity(expected)
