"""A suite's average and its interval, and its table in each format."""

import csv
import io
import random
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.domain.report import Estimate
from evalplane.grading.registry import load_taskset
from evalplane.reports import statistics
from evalplane.reports.suites.table import weighted_average
from testkit.shown_runs import FORMULA, MARKDOWN, SCRIPT
from testkit.suites import manual_suite

TEX = r"[1] \input{x} 50% a_b & #1 ~^ $"


def estimate(passes):
    value, (low, high) = statistics.mean(passes), statistics.interval(passes)
    return Estimate(value=value, low=low, high=high, value_if_missing_pass=value)


@given(st.lists(st.tuples(st.lists(st.sampled_from([0.0, 0.5, 1.0]), min_size=1), st.floats(0.01, 100)), min_size=1))
def test_an_average_lies_in_its_interval_which_shared_problems_only_widen(columns):
    scores, weights = [estimate(passes) for passes, _ in columns], [weight for _, weight in columns]
    apart, shared = (weighted_average(scores, weights, [[flag] * len(scores)] * len(scores)) for flag in (False, True))
    ends = [0, shared.low, apart.low, apart.value, apart.high, shared.high, 1]
    assert all(first <= second + 1e-12 for first, second in pairwise(ends))
    assert shared.low == pytest.approx(sum(s.low * w for s, w in zip(scores, weights, strict=True)) / sum(weights))


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_interval_of_an_average_covers_the_true_one(is_shared):
    """With shared problems, a task's difficulty is the same in every column."""
    rng, rates, covered = random.Random(0), (0.9, 0.55, 0.3), 0
    for _ in range(600):
        draws = [[rng.random() for _ in range(60)] for _ in rates]
        columns = zip(rates, [draws[0]] * 3 if is_shared else draws, strict=True)
        scores = [estimate([float(draw < rate) for draw in column]) for rate, column in columns]
        average = weighted_average(scores, [1, 2, 1], [[is_shared] * 3] * 3)
        covered += average.low <= 0.575 <= average.high
    assert 0.93 <= covered / 600 <= (1 if is_shared else 0.97)


def test_a_translation_is_the_problem_that_it_translates():
    translated = ["cpp/HumanEval_12_longest", "go/HumanEval_12_longest", "go/mbpp_12_sort_matrix", "go/own"]
    originals = [load_taskset("humaneval+").problem_name("HumanEval/12"), load_taskset("mbpp+").problem_name("Mbpp/12")]
    assert list(map(load_taskset("multipl-e").problem_name, translated)) == [originals[0], *originals, "own"]


VERSIONS = """
import evalplane

class Version(evalplane.TaskData):
    number: int

class Versions(evalplane.Taskset[Version]):
    def tasks(self):
        return [Version(id=f"{version}/{number}", number=number) for version in range(COUNT) for number in range(6)]
    def prompt(self, task):
        return "Answer."
    def problem_name(self, task_id):
        return task_id.partition("/")[2]
    async def grade(self, task, answer, ctx):
        return evalplane.Verdict(status="passed" if task.number % 2 else "test_failure")
"""


def test_versions_of_a_problem_do_not_narrow_the_interval_of_a_users_taskset(cli, here):
    metrics = []
    for count in (1, 4):
        (here.path / f"versions{count}.py").write_text(VERSIONS.replace("COUNT", str(count)))
        done = cli("run", f"./versions{count}.py", "--solver", "nop", "-o", f"out{count}", "--json")
        assert done.json["counts"] == {"passed": 3 * count, "test_failure": 3 * count}
        metrics.append(done.json["metrics"])
    assert metrics[0] == metrics[1]
    assert cli("export", "out4", "-o", "run.zip").code == cli("verify", "run.zip").code == 0


def test_each_format_has_the_figures_and_keeps_names_as_text(cli, storage):
    passed = {FORMULA: {"a": 6, "b": 3, MARKDOWN: 0}, TEX: {"a": 3, "b": None, MARKDOWN: 1}}
    suite = manual_suite(storage, passed, SCRIPT, weights={"a": 3, MARKDOWN: 0})
    text = {
        kind: cli("suite", "report", suite.id, "--format", kind).out for kind in ("text", "markdown", "latex", "csv")
    }
    assert re.search(r"^b +50.0% \[18.8%, 81.2%\] +unfinished$", text["text"], re.MULTILINE)
    # The columns have the same tasks, so the ends are the weighted means of [61.0, 100] and [18.8, 81.2].
    assert re.search(r"^average +87.5% \[50.4%, 95.3%\] +-$", text["text"], re.MULTILINE)
    assert f"average: the mean of 2 scores, with the weights a 3, b 1, without {MARKDOWN}." in text["text"]
    assert f"{TEX} has no average, since it has no score on b" in text["text"]

    assert {len(re.findall(r"(?<!\\)\|", line)) for line in text["markdown"].splitlines() if line[:1] == "|"} == {4}
    assert not re.search(r"(?<!\\)[<\[]", text["markdown"])

    assert r"average & $87.5_{-37.1}^{+7.8}$ & - \\" in text["latex"]
    assert (
        r"{[}1{]} \textbackslash{}input\{x\} 50\% a\_b \& \#1 \textasciitilde{}\textasciicircum{} \$" in text["latex"]
    )

    rows = list(csv.DictReader(io.StringIO(text["csv"])))
    assert [(row["taskset"], row["value"]) for row in rows[:4]] == [
        ("a", "1.0"),
        ("b", "0.5"),
        (MARKDOWN, "0.0"),
        ("average", "0.875"),
    ]
    assert rows[0]["model"].startswith("'=") and (rows[5]["value"], rows[5]["pending"]) == ("", "6")
