"""Rows of published RL data sets, as rewards and as the taskset `rl`."""

import json
import textwrap

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evalplane
from evalplane.domain.dataset_rows import layouts, statements
from evalplane.domain.errors import BadInput
from evalplane.domain.limits import TEST_LIMITS, Limits
from evalplane.domain.rewards import as_tests
from evalplane.grading import read_published_row
from evalplane.grading.program_rewrites import with_top_level_in_a_function
from evalplane.grading.registry import load_taskset
from evalplane.standalone import trainer

SUM = "print(sum(map(int, open(0).read().split())))"
PAIRS = [{"input": "1 2\n", "output": "3\n"}, {"input": "10 20\n", "output": "30\n"}]
COLUMNS = {"inputs": ["1 2\n", ["10", "20"]], "outputs": ["3\n", ["30"]]}
SINGULAR = {"input": ["1 2\n"], "output": ["3\n"]}
ADD, METHOD = "def add(x, y): return x + y", "class Solution:\n    def add(self, x, y): return x + y"
WRONG = "def add(x, y): return 3\nclass Solution:\n    def add(self, x, y): return 3\nprint(3)"
CHECK = "def check(candidate):\n    assert candidate(x = 1, y = 2) == 3\n    assert candidate(x = 5, y = 5) == 10\n"
CALLS = [{"type": "function_call", "fn_name": "add", "input": [x, x], "output": [2 * x]} for x in (1, 2)]
ROWS = {
    "apps": {"problem_id": 7, "question": "Add.", "solutions": json.dumps([SUM]), "input_output": json.dumps(COLUMNS), "starter_code": ""},
    "taco": {"question": "Add.", "name": None, "solutions": [ADD], "starter_code": "def add(x, y):\n\t", "time_limit": None, "input_output": {"fn_name": "add", "inputs": [[1, 2], [2, 2]], "outputs": [[3], [4]]}},
    "codecontests": {"name": "1_A. Add", "description": "Add.", "public_tests": SINGULAR, "private_tests": {"input": [], "output": []}, "generated_tests": {"input": ["4 4"], "output": ["8"]}, "solutions": {"language": [1, 2, 3], "solution": ["print 3", "int main(){}", SUM]}, "time_limit": {"seconds": 1, "nanos": 500_000_000}},
    "verifiable": {"problem_id": "vfc_1", "prompt": "Add.", "gold_standard_solution": f"```python\n{ADD}\n```", "verification_info": repr({"language": "python", "test_cases": CALLS})},
    "codeforces": {"id": "1/A", "title": "Add", "description": "Add.", "input_format": "Two numbers.", "output_format": "One.", "examples": PAIRS[:1], "official_tests": PAIRS, "time_limit": 2.0, "input_mode": "stdio", "generated_checker": None, "solution": SUM},
    "deepcoder": {"problem": "Add.", "tests": json.dumps(PAIRS), "solutions": [SUM]},
    "deepcoder lcb": {"problem": "Add.", "starter_code": "class Solution:", "metadata": {"func_name": "add"}, "solutions": METHOD, "tests": json.dumps([{"input": f"{x}\n{x}", "output": str(2 * x), "testtype": "functional"} for x in (1, 2)])},
    "deepcoder leetcode": {"problem": "Add.", "solutions": METHOD, "tests": {"functional": f"{CHECK}\ncheck(Solution().add)"}},
    "eurus": {"data_source": "taco", "ability": "code", "prompt": [{"role": "system", "content": "Think."}, {"role": "user", "content": "Add."}], "reward_model": {"style": "rule", "ground_truth": json.dumps(COLUMNS)}, "solution": SUM},
    "kodcode": {"question_id": "K_1", "question": "Add.", "solution": ADD, "test": "def add(x, y): return x + y\ndef test_add():\n    assert add(1, 2) == 3 and add(2, 2) == 4", "test_info": [{"function_name": "add", "function_declaration": "def add(x, y):"}]},
    "kodcode online judge": {"style": "online_judge", "question": "Add.", "solution": SUM, "test": repr({"stdin": ["1 2", "5 5"], "stdout": ["3", "10"]}), "test_info": []},
    "acecode": {"id": "oss_1", "question": "Add.", "test_cases": ["assert add(1, 2) == 3", "assert add(2, 2) == 4"], "inferences": [{"completion": WRONG, "pass_rate": 0.5}, {"completion": ADD, "pass_rate": 1.0}]},
    "leetcodedataset": {"task_id": "add-two", "query": "Add.", "prompt": "from math import *\nONE = 1\n", "completion": METHOD + " * ONE", "entry_point": "Solution().add", "test": CHECK, "input_output": [{"input": "x = 1, y = 2", "output": "3"}]},
}  # fmt: skip


def rewards(programs, tests, **settings):
    return [result.reward for result in evalplane.grade([{"code": code} for code in programs], tests=tests, **settings)]


def stdio(*pairs, **fields):
    return {"inputs": [given for given, _ in pairs], "outputs": [wanted for _, wanted in pairs], **fields}


@pytest.mark.parametrize("name", ROWS)
def test_a_whole_row_rewards_its_reference_and_not_a_wrong_program(any_tier, name):
    problem = read_published_row(ROWS[name])
    assert ("Add." in problem.statement, "Think." in problem.statement, len(problem.references)) == (True, False, 1)
    assert rewards([problem.references[0], WRONG], ROWS[name]) == [1, 0]
    # TRL hands over the data set's columns, and its adapter has to send all that the reader needs.
    columns = {key: [value] for key, value in ROWS[name].items() if key != "prompt"}
    sent = trainer._read_target(trainer._Row(*trainer.TrlReward()._read_row(columns, 0), {}), None)["tests"]
    assert as_tests(sent).model_dump(exclude={"preamble"}) == problem.tests.model_dump(exclude={"preamble"})


def sent_by_trl(reward, **row):
    read = reward._read_row({name: [value] for name, value in row.items()}, 0)
    return trainer._read_target(trainer._Row(*read, {}), reward._options.taskset)


@pytest.mark.parametrize("encode", [dict, json.dumps, lambda fields: json.dumps(json.dumps(fields))])
@pytest.mark.parametrize("column", ["tests", "ground_truth"])
def test_a_column_of_tests_may_hold_limits_settings_or_a_tasks_name(column, encode):
    for tests in (COLUMNS, {"stdio": PAIRS}):
        truth = encode({**tests, "limits": {"time": 20}, "float_tolerance": 0.01})
        sent = sent_by_trl(trainer.TrlReward(), **{column: truth}, float_tolerance=0.1, question="Add.")
        assert (sent["limits"], as_tests(sent["tests"]).float_tolerance) == ({"time": 20}, 0.01)
    task = {"taskset": "humaneval+", "task_id": "HumanEval/0"}
    assert sent_by_trl(trainer.TrlReward(), **{column: encode(task)}) == {**task, "limits": {}}
    assert sent_by_trl(trainer.TrlReward(column, taskset="humaneval+"), **{column: "HumanEval/0"}) == {
        **task,
        "limits": {},
    }


@pytest.mark.parametrize("hidden", [{"input_output": COLUMNS}, {"public_tests": SINGULAR, "private_tests": SINGULAR}])
@pytest.mark.parametrize("examples", [PAIRS[:1], "Input: 1 2. Output: 3"])
def test_examples_do_not_take_the_place_of_hidden_tests(hidden, examples):
    assert len(as_tests({**hidden, "examples": examples}).stdio) == 2
    assert len(as_tests({"official_tests": [], "generated_tests": 0, "examples": PAIRS[:1]}).stdio) == 1


def test_a_row_that_is_costly_to_match_or_to_parse_is_answered():
    """With patterns that backtrack, each of the first two takes hours."""
    assert statements.stated_tolerance("error 10" + " " * 100_000 + ". The error is at most 10^-4.") == 1e-4
    assert not statements.is_interactive("\n" * 1_000_000)
    with pytest.raises(ValueError, match="not valid JSON"):
        as_tests("[" + "'' " * 1_000_001 + "]")


def test_only_a_script_that_needs_it_becomes_a_functions_body():
    counter = "count = 0\ndef step():\n    nonlocal count\n    count += 1\n"
    valid = f"def main():\n{textwrap.indent(counter, '    ')}main()"
    assert with_top_level_in_a_function(valid) == valid
    for source in (counter, f"{valid}\nreturn"):
        exec(with_top_level_in_a_function(source), {})


def test_what_verl_forgives_is_forgiven_and_a_wrong_answer_is_not(any_tier):
    right = [
        "n = int(input())\nif n:\n    print(n * n)\n    return\nprint(0)",
        "n, total = int(input()), 0\ndef add():\n    nonlocal total\n    total += n * n\nadd()\nprint(total)",
        "print(math.prod([int(input())] * 2))",
        "def depth(n): return n and 1 + depth(n - 1)\nprint(int(input()) ** 2 + depth(200_000) - 200_000)",
        "print(int(input()) ** 2 + len(str(10**9000)) - 9001)\nexit(1)",
    ]
    wrong = ["print(9)\nreturn", "print(int(input()) ** 2)\nraise ValueError", "print(int(input()) ** 2, 0)", ""]
    assert rewards(right + wrong, stdio(("3", "9"), ("4", "16"))) == [1] * len(right) + [0] * len(wrong)
    assert rewards(["print(9)\nreturn"], stdio(("4", "16"), ("3", "9")), reward="fraction") == [0.5]
    lines = stdio(("", "a b\n\nc 0.66667"))
    programs = [
        f"print({text!r})" for text in ("a b\nc 0.6666666", "b a\nc 0.66667", "a b", "a b\nc 0.667", "A b\nc 0.66667")
    ]
    assert rewards(programs, lines) == [1, 0, 0, 0, 0]


def test_codecontests_ignores_spacing_and_the_case_of_verdicts_but_not_of_other_words(any_tier):
    row = {"public_tests": {"input": [""], "output": ["YES\n1 2\nWord"]}}
    assert rewards([f"print({text!r})" for text in ("Yes 1\n2 Word", "YES\n1 2\nword", "YES 12 Word")], row) == [
        1,
        0,
        0,
    ]


def test_results_may_be_tuples_and_have_integer_keys(any_tier):
    row = {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[{"1": [[1, 2]]}]] * 2}
    programs = [f"def f(x): return {value}" for value in ("{1: [(1, 2)]}", "{1: [(2, 1)]}", "[{1: [[1, 2]]}]")]
    assert rewards(programs, row) == [1, 0, 0]


def test_the_starter_code_says_whether_results_are_wrapped(any_tier):
    tests = {"fn_name": "f", "inputs": [[1]], "outputs": [[1]]}
    programs = [f"class Solution:\n    def f(self, x): return {value}" for value in ("x", "[x]")]
    assert rewards(programs, {"input_output": tests, "starter_code": "class Solution:"}) == [1, 1]
    assert rewards(programs, {"input_output": tests, "starter_code": "def f(x):"}) == [1, 0]
    assert rewards(programs, tests) == [1, 1]


def test_the_built_in_checkers(any_tier):
    def graded(checker, expected, *printed):
        return rewards(
            [f"print({text!r})" for text in printed], {"stdio": [{"input": "", "output": expected}], "checker": checker}
        )

    assert graded("any_case", "Größe\nNO", "GRÖSSE\nno", "größe no") == [1, 0]
    assert graded("any_order", "1 2\n3 4", "3 4\n1 2", "2 1\n3 4", "1 2") == [1, 0, 0]
    assert graded("any_order", "1 1 2", "2 1 1", "1 2 2") == [1, 0]
    cases = {"cases": [{"args": [], "expected": [[1, 2], [3]]}], "entry_point": "f", "checker": "any_order"}
    assert rewards([f"def f(): return {value}" for value in ("[[3], [1, 2]]", "[[2, 1], [3]]")], cases) == [1, 0]


def test_a_generated_checker_and_named_files(any_tier):
    checker = "import sys\ngiven, _, output = (open(path).read() for path in sys.argv[1:])\nprint(100 * (sum(map(int, output.split())) == int(given)))"
    row = {"official_tests": [{"input": "5", "output": "1 4"}], "generated_checker": checker}
    assert rewards(["print(2, 3)", "print(2, 2)", "print('five')"], row) == [1, 0, 0]
    assert rewards(["print(2, 3)"], {**row, "generated_checker": "import absent"}) == [None]
    files = {"official_tests": PAIRS, "input_mode": "file"}
    assert rewards(["open('output.txt', 'w').write(str(sum(map(int, open('input.txt').read().split()))))"], files) == [
        1
    ]


def test_open_r1s_tests_have_windows_line_ends_and_codeforces_comparison(any_tier):
    row = {"official_tests": [{"input": "abc\r\n", "output": "YES\r\n3\r\n"}], "input_mode": "stdio"}
    assert rewards(["print('Yes', len(input()))", "print('Yes', 4)"], row) == [1, 0]


def test_kodcodes_only_function_may_have_any_name(any_tier):
    row = {**ROWS["kodcode"], "test": "from solution import add\ndef test_add():\n    assert add(1, 2) == 3"}
    assert "def add(x, y):" in read_published_row(row).statement
    assert rewards(["def plus(x, y): return x + y", "def plus(x, y): return x"], row) == [1, 0]


def test_max_tests_keeps_the_longest_inputs(any_tier):
    tests = stdio(("1 1", "wrong"), ("100 200", "300"), ("10 20", "30"))
    assert [rewards([SUM], tests, max_tests=count)[0] for count in (2, 3)] == [1, 0]
    asserts = as_tests(["x = 1", "assert f(x)", "assert f(x + 100)"]).capped(1).asserts
    assert asserts == ["x = 1", "assert f(x + 100)"]


@pytest.mark.parametrize(
    ("limit", "seconds"), [({"seconds": 1, "nanos": 500_000_000}, 1.5), ("0.5 - 1 seconds", 1), ("800 ms", 0.8), (2, 2)]
)
def test_a_rows_time_limit_applies_unless_the_user_sets_one(limit, seconds):
    tests = as_tests(stdio(*[("", "")] * 100, time_limit=limit))
    own = [tests.limits_from(TEST_LIMITS, is_python=is_python) for is_python in (True, False)]
    assert [(limits.time, limits.suite_time) for limits in own] == [(3 * seconds, 200), (seconds, 200)]
    bounded = tests.limits_from(TEST_LIMITS, is_python=True, maximums={"time": 1, "suite_time": 70})
    assert (bounded.time, bounded.suite_time) == (1, 70)
    assert tests.limits_from(Limits(time=9, suite_time=30), is_python=True) == Limits(time=9, suite_time=30)


def test_a_given_limit_comes_before_a_rows_even_if_it_equals_the_default(cli, here):
    slow = f"import time\nwhile time.process_time() < 0.5: pass\n{SUM}"
    dataset = here.jsonl("rows.jsonl", [{"question": "Add.", "tests": PAIRS[:1], "time_limit": 0.05}])
    samples = here.jsonl("samples.jsonl", [{"task_id": "row-1", "solution": slow}])

    def status(*words):
        (found,) = cli(*words, "--json").json["counts"]
        return found

    job = ["run", "rl", "--dataset", dataset, "--samples", samples]
    assert (status(*job, "-o", "own"), status(*job, "--time-limit", 6, "-o", "given")) == ("timeout", "passed")
    assert "fixed" not in here.read("own/run.json")["manifest"]["limits"]
    for again in (lambda name: ["regrade", name], lambda name: ["run", "@", f"{name}/run.json"]):
        assert [status(*again(name)) for name in ("own", "given")] == ["timeout", "passed"]
        assert status(*again("own"), "--time-limit", 6) == "passed"
    assert cli("replay", "given").code == 0
    for pair in (("own", "given"), ("given", "own")):
        assert [part["cause"] for part in cli("explain", *pair, "--json").json["parts"]] == ["time_limits"]
    asked = {"taskset": "rl", "dataset": dataset, "task_id": "row-1"}
    for target in (asked, {"tests": stdio(("1 2", "3"), time_limit=0.05)}):
        results = [evalplane.grade([{"code": slow}], limits=limits, **target)[0] for limits in ({}, {"time": 6})]
        assert [result.reward for result in results] == [0, 1]


@pytest.mark.parametrize("name", ["time", "suite_time", "memory"])
def test_a_limit_that_cannot_apply_is_refused_even_if_it_equals_the_default(name):
    harbor = load_taskset("harbor")
    with pytest.raises(BadInput, match=f"limits.{name} is for graded programs"):
        harbor.resolve_limits(Limits(**{name: getattr(Limits(), name)}))
    assert harbor.resolve_limits(Limits(**Limits().model_dump())) == Limits()


@pytest.mark.parametrize(
    ("statement", "tolerance", "any_case", "has_several"),
    [
        ("Its absolute or relative error must not exceed 10^{-4}.", 1e-4, False, False),
        ("The answer may differ by 10 - 3. You can print each letter in any case.", 1e-3, True, False),
        ("In any case, print the sum. The error log has 10 lines.", None, False, False),
        ("If there are several answers, print any of them.", None, False, True),
        ("Print YES or NO (in any case). The edges may be returned in arbitrary order.", None, True, True),
        ("Any answer which has the same score will be accepted.", None, False, True),
        ("Any answer within 1e-6 will be accepted. Return true if they fit in any order.", None, False, False),
        ("There are many tests, and you may print any case of letters.", None, True, False),
    ],
)
def test_what_a_statement_says_about_judging(statement, tolerance, any_case, has_several):
    assert statements.stated_tolerance(statement) == tolerance
    assert statements.allows_any_case(statement) == any_case
    assert bool(statements.several_answers_sentence(statement)) == has_several


NAMES = [*layouts.WRAPPERS, *layouts.ASSERT_FIELDS, *layouts.CODECONTESTS_FIELDS, *layouts.OWN_FORMS]
NAMES += [
    "inputs",
    "outputs",
    "input",
    "output",
    "fn_name",
    "time_limit",
    "seconds",
    "solutions",
    "test_info",
    "prompt",
    "language",
]
VALUES = st.recursive(
    st.sampled_from([None, 1, 0.5, True, "", "f", "[1", "{'a': 1}", '"[]"', "assert f()"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=4) | inner.map(json.dumps)
    ),
    max_leaves=12,
)


@given(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4))
def test_any_row_has_tests_or_a_defect(row):
    problem = read_published_row(row)
    assert (problem.tests is None) == bool(problem.defect)


def test_a_requests_limit_comes_before_a_rows_even_if_it_equals_the_default():
    row, slow = stdio(("", "1"), time_limit=0.01), "import time\nwhile time.process_time() < 0.2: pass\nprint(1)"
    assert [rewards([slow], row, limits=limits) for limits in ({}, {"time": TEST_LIMITS.time})] == [[0], [1]]


BROKEN_ROWS = [
    ({"question": "Add.", "test_code": "def test_add(:"}, "line 1"),
    ({"question": "Add.", "test": "def helper(): pass"}, "check nothing"),
    ({"question": "Add.", "input_output": ""}, "it has no tests"),
    ({"question": "Add.", "input_output": '{"inputs": ['}, "input_output is not valid JSON"),
    ({"question": "Add.", "tests": "{'fn_name': 'add', 'inputs': [[{1}]], 'outputs': [1]}"}, "set"),
    ({"question": "Add.", "tests": PAIRS, "checker": "checker.py"}, "checker should be"),
    ({"ability": "math", "reward_model": {"ground_truth": "5"}}, "math problem"),
]


def test_a_broken_row_has_missing_rewards_and_the_rest_of_its_batch_is_graded():
    items = [{"code": SUM, "tests": row} for row, _ in BROKEN_ROWS]
    *broken, right, wrong = evalplane.grade([*items, SUM, WRONG], tests=ROWS["apps"])
    assert (right.reward, wrong.reward) == (1, 0)
    for result, (row, cause) in zip(broken, BROKEN_ROWS, strict=True):
        assert (result.reward, result.verdict.status, cause in result.verdict.reason) == (None, "infra_error", True)
        assert rewards([SUM, WRONG], row) == [None, None]


def test_a_mistake_in_the_request_is_refused_even_beside_a_broken_row():
    for settings, cause in [
        ({"tests": {"question": "Add."}}, "no tests, only: question"),
        ({"tests": BROKEN_ROWS[0][0], "limits": {"time_factor": 2}}, "does not apply"),
        ({"tests": BROKEN_ROWS[2][0], "language": "klingon"}, "klingon"),
    ]:
        with pytest.raises(BadInput, match=cause):
            evalplane.grade(["pass"], **settings)


def test_a_run_leaves_out_broken_rows_and_their_rewards_are_missing(cli, here):
    dataset = here.jsonl(
        "rows.jsonl", [{**ROWS["deepcoder"], "official_tests_complete": False}, *(row for row, _ in BROKEN_ROWS)]
    )
    ids = [f"row-{number + 1}" for number in range(len(BROKEN_ROWS) + 1)]
    samples = here.jsonl("samples.jsonl", [{"task_id": task_id, "solution": SUM} for task_id in ids])
    done = cli("run", "rl", "--dataset", dataset, "--samples", samples, "--json")
    assert (done.code, done.json["counts"]) == (0, {"passed": 1}) and "leaving out 7 rows" in done.err
    assert "a wrong program may pass 1 row with only a part" in done.err
    items = [{"task_id": task_id, "code": SUM} for task_id in ids]
    right, *broken = evalplane.grade(items, taskset="rl", dataset=dataset)
    assert [right.reward, *(result.reward for result in broken)] == [1, *[None] * len(BROKEN_ROWS)]
    assert all(cause in result.verdict.reason for result, (_, cause) in zip(broken, BROKEN_ROWS, strict=True))


def test_a_model_is_not_asked_to_solve_a_row_without_a_statement(cli, here, endpoint):
    cli("run", "rl", "--dataset", here.jsonl("rows.jsonl", [{"tests": PAIRS}]), *endpoint.flags, "-o", "out")
    (trace,) = here.traces()
    assert (trace["status"], "no statement" in trace["reason"], endpoint.seen) == ("infra_error", True, [])


def test_the_taskset_runs_every_layout_and_says_what_it_leaves_out(cli, here):
    large = {"question": "Add many.", "solutions": [SUM], "input_output": stdio(("1 " * 20_000, "20000"))}
    math = {"ability": "math", "reward_model": {"ground_truth": "5"}}
    dataset = here.jsonl("rows.jsonl", [*ROWS.values(), large, math, ROWS["apps"]])
    done = cli("run", "rl", "--dataset", dataset, "--solver", "reference", "-o", "out")
    assert "leaving out 1 row without usable tests, such as row-15: it is a math problem" in done.err
    statuses = {trace["task_id"]: trace["status"] for trace in here.traces()}
    assert (len(statuses), set(statuses.values())) == (15, {"passed"}) and {"7", "7 row-16", "row-2"} < statuses.keys()


def test_parquet_is_read_and_a_file_without_tests_is_refused(cli, here):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROWS["codecontests"]]), here.path / "rows.parquet")
    samples = here.jsonl(
        "samples.jsonl", [{"task_id": "1_A. Add", "completion": f"```python\n{code}\n```"} for code in (SUM, WRONG)]
    )
    report = cli("run", "rl", "--dataset", "rows.parquet", "--samples", samples, "--json").json
    assert report["counts"] == {"passed": 1, "test_failure": 1}
    refused = cli("run", "rl", "--dataset", samples, "--solver", "nop")
    assert refused.code == 2 and "samples.jsonl, line 1: it has no tests, only: task_id, completion" in refused.err
