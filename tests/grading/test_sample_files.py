"""Samples as people and other harnesses save them."""

import json

import pytest

from testkit.support import DOUBLE, task_row

BODY = "    return 2 * x\n"
TRIPLE = "def g(x):\n    return 3 * x\n"


def run(cli, here, text, *flags):
    tasks = here.jsonl("tasks.jsonl", [task_row("Mbpp/1000"), task_row("Mbpp/1001", "    return 3 * x\n", name="g")])
    (here.path / "samples.json").write_text(text)
    return cli("run", "starter", "--dataset", tasks, "--samples", "samples.json", "-o", "out", *flags)


@pytest.mark.parametrize("flags", [[], ["--sanitize"]])
def test_an_unused_column_and_a_byte_order_mark_change_nothing(cli, here, flags):
    rows = [
        *({"solution": unused, "completion": BODY} for unused in ("", " \n", None, float("nan"))),
        {"solution": DOUBLE, "completion": ""},
        {"solution": "\ufeff" + DOUBLE},
        {"completion": "\ufeff" + BODY},
        {"solution": "", "completion": ""},
    ]
    assert run(cli, here, "\n".join(json.dumps({"task_id": "Mbpp/1000", **row}) for row in rows), *flags).code == 0
    assert [trace["status"] for trace in here.traces()] == ["passed"] * 7 + ["compile_error"]


def test_bigcodes_lists_are_matched_by_position(cli, here):
    """`generations.json` of bigcode-project/bigcode-evaluation-harness."""
    assert run(cli, here, json.dumps([[DOUBLE, "def f(x): return x"], [TRIPLE]])).code == 0
    assert [verdict[:3] for verdict in here.verdicts()] == [
        ("Mbpp/1000", 0, "passed"),
        ("Mbpp/1000", 1, "test_failure"),
        ("Mbpp/1001", 0, "passed"),
    ]


@pytest.mark.parametrize(
    ("lists", "cause"),
    [
        ([["x = 1"]], "line 1: by position this list is for Mbpp/1000, but none of its programs names f"),
        ([[TRIPLE + "# f"]], "line 1: by position this list is for Mbpp/1000"),
        ([[DOUBLE], [TRIPLE], [DOUBLE]], "more lists of programs than the dataset has tasks"),
        ([[1]], "line 1: expected a list of programs"),
    ],
)
def test_lists_that_do_not_fit_their_position_are_refused(cli, here, lists, cause):
    done = run(cli, here, json.dumps(lists))
    assert (done.code, cause in done.err) == (2, True)


def test_lm_evals_samples_count_once_for_all_filters(cli, here):
    """`samples_*.jsonl` of EleutherAI/lm-evaluation-harness, which has a row for each document and filter."""
    rows = [
        {"doc_id": 0, "doc": {"task_id": "Mbpp/1000"}, "filter": "a", "filtered_resps": [[DOUBLE, DOUBLE]]},
        {"doc_id": 1, "doc": {"task_id": 1001}, "filter": "a", "filtered_resps": [TRIPLE]},
        {"doc_id": 0, "doc": {"task_id": "Mbpp/1000"}, "filter": "b", "filtered_resps": [[DOUBLE]]},
    ]
    assert run(cli, here, "\n".join(map(json.dumps, rows))).code == 0
    assert [trace["status"] for trace in here.traces()] == ["passed"] * 3
