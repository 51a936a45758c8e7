"""EvalPlus's rules, through the whole product."""

import hashlib

import pytest

from evalplane.reports.run_folder import TraceLine
from testkit.support import DOUBLE, task_row


@pytest.fixture
def grade(cli, here):
    def statuses(task, bodies, *flags, taskset="starter"):
        solutions = [f"def {task['entry_point']}(x):\n    {body}\n" for body in bodies]
        done = cli(*here.job(solutions, [task], taskset), "-o", "out", *flags)
        assert done.code == 0, done
        return [trace["status"] for trace in here.traces()]

    return statuses


def test_the_starter_shows_every_verdict_that_a_program_can_earn(cli, here):
    done = cli("run", "starter", "-o", "out", "--no-cache", "-k", "1,3")
    assert done.code == 0
    assert done.out.splitlines()[-1].startswith("starter v1, 6 tasks: plus pass@1 55.6% [")
    report = here.read("out/report.json")
    counts = {"passed": 10, "compile_error": 1, "test_failure": 3, "timeout": 1, "oom": 1, "policy_violation": 2}
    assert (report["counts"], report["validity"], report["subset"]) == (counts, "valid", False)
    assert report["metrics"]["base"]["pass@1"]["value"] == pytest.approx(13 / 18)
    assert report["metrics"]["plus"]["pass@3"]["value"] == 1
    assert len([TraceLine.model_validate(trace) for trace in here.traces()]) == 18


def test_a_plus_pass_needs_the_base_tests_too_and_upstreams_file_has_both(grade, here):
    bodies = ["return 2 * x", "return 2 * x if x < 3 else 0", "return 2 * x if x != 2 else 0", "import os; os._exit(0)"]
    grade(task_row(), [*bodies, "while x == 3: pass\n    return 2 * x"], "--time-limit", "0.2")
    assert [list(trace["rewards"].values()) for trace in here.traces()] == [[1, 1], [1, 0], [0, 0], [0, 0], [1, 0]]
    upstream = here.read("out/eval_results.json")
    assert upstream["hash"] == hashlib.md5((here.path / "tasks.jsonl").read_bytes()).hexdigest()
    assert upstream["pass_at_k"]["plus"]["pass@1"] == pytest.approx(0.2)
    keys = ("base_status", "base_fail_tests", "plus_status", "plus_fail_tests")
    assert [[entry[key] for key in keys] for entry in upstream["eval"]["Own/0"]] == [
        ["pass", [], "pass", []],
        ["pass", [], "fail", [[3]]],
        ["fail", [[2]], "pass", []],
        ["timeout", [[1]], "timeout", [[3]]],
        ["pass", [], "fail", [[3]]],
    ]


def test_each_suite_gets_a_fresh_process(grade):
    counting = "f.calls = getattr(f, 'calls', 0) + 1\n    return 2 * x if f.calls <= 2 else 0"
    assert grade(task_row(), [counting]) == ["passed"]


def test_equality_is_pythons_and_tolerance_is_upstreams(grade):
    bodies = ["return x", "return x + 1e-9", "return x + 1e-3", "import numpy; return numpy.float64(x + 1e-9)"]
    assert grade(task_row(body="    return float(x)\n"), bodies) == ["passed", "passed", "test_failure", "test_failure"]


def test_the_tolerance_stays_on_once_a_float_was_expected(grade, here):
    task = task_row(body="    return [0.5] if x == 0 else [x, 0.5]\n", base=[[1]], plus=[[0], [1]])
    grade(task, ["return [0.5] if x == 0 else [x, 0.5 + 1e-9]"])
    assert [suite["status"] for suite in here.traces()[0]["suites"].values()] == ["test_failure", "passed"]


def test_large_values_that_differ_in_their_digest_are_compared_in_full(grade, here):
    task = task_row(body="    return [n / 7 for n in range(x)]\n", base=[[3], [9000], [9001]], plus=[])
    bodies = ["n / 7", "n / 7 + 1e-9", "n / 7 + (n == 9000)", "n / 7 if x < 9 else 'x' * 999"]
    statuses = grade(task, [f"return [{item} for n in range(x)]" for item in bodies])
    assert statuses == ["passed", "passed", "test_failure", "test_failure"]
    assert [trace["reason"] for trace in here.traces()[2:]] == ["base test 2: wrong value", "base test 1: wrong value"]


def test_a_large_dict_may_come_in_any_order(grade):
    task = task_row(body="    return {n: n for n in range(x)}\n", base=[[9000]], plus=[])
    assert grade(task, ["return {n: n for n in reversed(range(x))}"]) == ["passed"]


@pytest.mark.parametrize(
    ("taskset", "name", "reference", "argument", "right", "wrong"),
    [
        ("humaneval+", "find_zero", "2.0", [-4, 0, 1], "-2.0", "'x'"),
        ("mbpp+", "similar_elements", "(1, 2)", 0, "iter([2, 1, 1])", "[1]"),
        ("mbpp+", "check_str", "__import__('re').match('a', 'a')", 0, "'yes'", "False"),
        ("mbpp+", "sum_div", "7", 0, "0", "1"),
        ("mbpp+", "are_equivalent", "True", 0, "object()", "1 / 0"),
    ],
)
def test_special_oracles(grade, taskset, name, reference, argument, right, wrong):
    task = task_row(name=name, body=f"    return {reference}\n", base=[[argument]], plus=[])
    assert grade(task, [f"return {right}", f"return {wrong}"], taskset=taskset) == ["passed", "test_failure"]


@pytest.mark.parametrize(
    ("name", "arguments", "other_reading"), [("surface_Area", [6, 4], 96), ("digit_distance_nums", [123, 7], 7)]
)
def test_oracles_accept_an_alternative_answer(cli, here, name, arguments, other_reading):
    task = task_row(name=name, prompt=f"def {name}(a, b):\n", body="    return -1\n", base=[arguments], plus=[])
    solutions = [f"{name} = lambda a, b: {result}" for result in (-1, other_reading, other_reading + 1)]
    cli(*here.job(solutions, [task], "mbpp+"), "-o", "out")
    assert [trace["status"] for trace in here.traces()] == ["passed", "passed", "test_failure"]


def test_the_limit_grows_with_the_references_time(grade):
    burn = "import time; end = time.process_time() + {}\n    while time.process_time() < end: pass"
    task = task_row(body=f"    {burn.format(0.1)}\n", base=[[0]], plus=[])
    assert grade(task, [burn.format(0.3), burn.format(0.6)], "--time-limit", "0.05") == ["passed", "timeout"]


def test_a_reference_that_is_slower_here_than_when_it_was_timed_widens_the_limit(grade):
    # Alone, the second input finds the reference cold: that stands in for a slower machine.
    burn = "import time; end = time.process_time() + {}\n    while x and time.process_time() < end: pass"
    task = task_row(body=f"    {burn.format('getattr(f, chr(119), 0.2)')}\n    f.w = 0.05\n", base=[[0], [1]], plus=[])
    assert grade(task, [burn.format(0.4), burn.format(2)], "--time-limit", "0.05") == ["passed", "timeout"]


def test_a_program_that_causes_its_own_sigkill_still_fails(grade):
    body = "import resource; resource.setrlimit(resource.RLIMIT_CPU, (1, 1))\n    while x == 2: pass\n    return 2 * x"
    assert grade(task_row(), [body], "--time-limit", "10") == ["test_failure"]


def test_odd_answers_are_graded_and_stored_unchanged(cli, here):
    solutions = [None, "", " \n", "\0", "x = '\ud800'", DOUBLE + "# \u2028 \x1b[2J 😀"]
    assert cli(*here.job(solutions), "-o", "out").code == 0
    assert [trace["status"] for trace in here.traces()] == ["compile_error"] * 5 + ["passed"]
    assert [trace["answer"]["text"] for trace in here.traces()] == solutions
    assert "\x1b" not in cli("show", "out", "Own/0", "--sample", "5").out


def test_sanitize_stores_the_raw_text_and_the_code(cli, here):
    reply = f"Sure!\n```python\n{DOUBLE}print(f(1))\n```"
    cli(*here.job([reply, "No."]), "--sanitize", "-o", "out")
    found, empty = here.traces()
    assert (found["status"], found["answer"]["text"], found["answer"]["code"]) == ("passed", reply, DOUBLE.strip())
    assert (empty["status"], empty["reason"]) == ("compile_error", "the answer holds no code")
    assert "raw text:\n  Sure!" in cli("show", "out", "Own/0").out


def test_a_broken_reference_is_never_a_wrong_answer(cli, here):
    tasks = [task_row(f"Own/{n}") for n in range(9)] + [task_row("Own/9", "    return 1 / 0\n")]
    done = cli(*here.job([DOUBLE], tasks), "--json")
    assert (done.code, done.json["validity"], done.json["counts"]) == (1, "partial", {"passed": 9, "infra_error": 1})
    estimate = done.json["metrics"]["plus"]["pass@1"]
    assert (estimate["value"], estimate["value_if_missing_pass"]) == (0.9, 1)
    assert "90.0% to 100.0%" in cli("show", done.json["run_id"]).out

    done = cli(*here.job([DOUBLE], [tasks[0], task_row("Own/9", "    return object()\n")]))
    assert done.code == 1
    assert "no score; invalid" in done.out
    assert "first infra_error: Own/9: the task's reference solution fails on input 0" in done.out
    assert [line for line in done.out.splitlines() if "%" in line and not line.startswith("reliability: ")] == []


def test_validate_names_the_tasks_that_are_not_sound(cli, here):
    assert "6/6 tasks are valid" in cli("validate", "starter").out
    flaky = task_row("Own/1", "    import time\n    return time.time_ns()\n")
    arguments = ["validate", "starter", "--dataset", here.jsonl("tasks.jsonl", [task_row(), flaky])]
    done = cli(*arguments)
    assert (done.code, done.out.splitlines()[0]) == (1, "Own/1: reference got test_failure: base test 0: wrong value")
    assert cli(*arguments, "--json").json["passed"] == 1
