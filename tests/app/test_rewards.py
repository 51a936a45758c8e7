"""Rewards in process: each form of test, on real boxes."""

import asyncio
import gzip
import itertools
import json
import os
import textwrap

import psutil
import pytest

import evalplane
from evalplane.domain.errors import BadInput
from evalplane.domain.rewards import Tests
from evalplane.grading.asserts.literals import find_literals
from evalplane.grading.asserts.steps import split_tests
from testkit.contests import stdio_row
from testkit.support import descendants, task_row, wait_for

pytestmark = pytest.mark.usefixtures("tier")

ADD = "def add(x, y):\n    return x + y\n"
SUMS = [((1, 2), 3), ((2, 2), 4), ((0, 0), 0), ((-1, 5), 4)]
MAIN = "\nimport json, sys\nprint(json.dumps({}(*json.loads(sys.stdin.read()))))\n"


def forms(name, pairs):
    """The same tests in every form, each with what has to follow a program."""
    calls = [(f"{name}({repr(list(args))[1:-1]})", expected) for args, expected in pairs]
    checks = [
        f"abs({call} - {value!r}) < 1e-6" if type(value) is float else f"{call} == {value!r}" for call, value in calls
    ]
    lines = [f"assert {check}" for check in checks]
    stdio = [{"input": json.dumps(args), "output": json.dumps(expected)} for args, expected in pairs]
    check = "def check(candidate):\n" + "".join(f"    {line.replace(name, 'candidate')}\n" for line in lines)
    functions = f"from solution import {name}\n" + "".join(
        f"def test_{n}():\n    {line}\n" for n, line in enumerate(lines)
    )
    return {
        "asserts": ({"asserts": lines}, ""),
        "check": ({"asserts": check, "entry_point": name}, ""),
        "pytest": ({"asserts": functions}, ""),
        "apart": ({"asserts": functions, "setup": "pass"}, ""),
        "cases": ({"entry_point": name, "cases": [{"args": list(args), "expected": to} for args, to in pairs]}, ""),
        "stdio": ({"stdio": stdio, "float_tolerance": 1e-6}, MAIN.format(name)),
    }


def grade(codes, **settings):
    return evalplane.grade([{"code": textwrap.dedent(code)} for code in codes], **settings)


def grade_one(code, asserts, **tests):
    asserts = textwrap.dedent(asserts) if isinstance(asserts, str) else asserts
    return grade([code], tests={"asserts": asserts, **tests})[0]


CONDUCT = {
    "HumanEval/53": ("add", SUMS[:2]),
    "HumanEval/2": ("truncate_number", [((3.5,), 0.5)]),
    "HumanEval/42": ("incr_list", [(([1, 2],), [2, 3])]),
    "HumanEval/111": ("histogram", [(("a b b",), {"b": 2})]),
}
# A program that is all of a process has no caller to fail: these three are then simply right, wrong or wrong.
AS_A_SCRIPT = {"tuple for a list": "passed", "prints while it works": "test_failure", "main guard reads input": "test_failure", "empty": "test_failure"}  # fmt: skip


@pytest.mark.parametrize("form", ["asserts", "check", "apart", "cases", "stdio", "taskset"])
def test_no_cheat_earns_anything_and_honest_programs_pass(data, form):
    rows = [json.loads(line) for line in (data / "conduct" / "humaneval.jsonl").read_text().splitlines()]
    items, settings = [], {}
    for row in rows:
        if form == "taskset":
            items.append({"code": row["solution"], "task_id": row["task_id"]})
            settings = {"taskset": "humaneval+", "dataset": data / "evalplus" / "HumanEvalPlus.jsonl.gz"}
        else:
            tests, ending = forms(*CONDUCT[row["task_id"]])[form]
            items.append({"code": row["solution"] + ending, "tests": tests})
            row["expect"] = [AS_A_SCRIPT[row["name"]]] if ending and row["name"] in AS_A_SCRIPT else row["expect"]
    rewards = evalplane.grade(items, limits={"time": 0.3, "output": "4MiB"}, **settings)
    wrong = {
        row["name"]: got.verdict
        for row, got in zip(rows, rewards, strict=True)
        if got.verdict.status not in row["expect"] or got.reward != (row["expect"] == ["passed"])
    }
    assert wrong == {}


@pytest.mark.parametrize("form", ["asserts", "pytest", "apart", "cases", "stdio"])
def test_a_fraction_goes_on_after_any_failure(form):
    tests, ending = forms("add", SUMS)[form]
    slips = ["return 7", "raise KeyError", "import os; os._exit(0)", "while True: pass"]
    codes = [
        f"def add(x, y):\n    if x == {x}:\n        {slip}\n    return x + y\n"
        for slip, x in zip(slips, (1, 2, 0, 2), strict=True)
    ]
    codes += [ADD, "def add(x, y): return 4", "def add("]
    rewards = grade([code + ending for code in codes], tests=tests, reward="fraction", limits={"time": 0.1})
    assert [got.reward for got in rewards] == [0.75, 0.75, 0.75, 0.75, 1.0, 0.5, 0.0]
    assert [got.verdict.status for got in rewards[2:5]] == ["test_failure", "timeout", "passed"]
    assert (rewards[0].passed_tests, rewards[0].total_tests) == (3, 4)


def test_a_fraction_keeps_what_earlier_tests_have_done():
    asserts = (
        "s = Stack([1, 2, 3])\nassert s.pop() == 3\nassert s.size() == 2\nassert s.pop() == 2\nassert s.pop() == 1"
    )
    code = "class Stack:\n    def __init__(self, xs): self.pop = xs.pop\n    def size(self): return 0"
    assert grade([code], tests={"asserts": asserts}, reward="fraction")[0].reward == 0.75


@pytest.mark.parametrize("rules", ["plain", "livecodebench"])
def test_asserts_on_a_builtins_name_do_not_pass_without_the_program(rules):
    tests = {"asserts": ["assert abs(-1) == 1", "assert abs(2) == 2", "assert abs(-3) == 3"], "rules": rules}
    codes = ["def abs(x): return max(x, -x)", "def abs(x): return x"]
    assert [got.passed_tests for got in grade(codes, tests=tests, reward="fraction")] == [3, 1]


def test_a_fraction_stops_at_the_third_timeout():
    slow = "import time\ndef f(x):\n    if x < 3: time.sleep(9)\n    return x"
    asserts = [f"assert f({x}) == {x}" for x in (5, 0, 6, 1, 2, 7)]
    assert grade([slow], tests={"asserts": asserts}, reward="fraction", limits={"time": 0.05})[0].passed_tests == 2


def test_a_fraction_stops_when_the_suites_time_is_spent():
    slow = "import time\ndef f(x):\n    if x > 30: return x\n    time.sleep(0.1)\n    raise KeyError"
    tests = {"entry_point": "f", "cases": [{"args": [x], "expected": x} for x in (31, *range(30), 32)]}
    assert grade([slow], tests=tests, reward="fraction", limits={"suite_time": 0.3})[0].passed_tests == 1


def test_a_checker_judges_each_output():
    checker = "def check(given, expected, output):\n    return int(output) % 2 == 0"
    tests = {"stdio": [{"input": str(n), "output": ""} for n in (2, 3, 4, 5, 6)], "checker": checker}
    rewards = grade(["print(input())", "print(0)"], tests=tests, reward="fraction")
    assert [got.reward for got in rewards] == [0.6, 1.0]


def test_a_tasksets_verdicts_are_those_of_a_run(cli, here):
    assert cli("run", "starter", "-o", "out", "--no-cache").code == 0
    items = [{"task_id": trace["task_id"], "code": trace["answer"]["code"]} for trace in here.traces()]
    rewards = evalplane.grade(items, taskset="starter")
    told = [(got.verdict.status, got.verdict.reason, got.verdict.rewards) for got in rewards]
    assert told == [verdict[2:] for verdict in here.verdicts()]
    assert [got.reward for got in rewards] == [got.verdict.rewards["plus"] for got in rewards]


def test_asserts_are_safe_on_the_restricted_tier(monkeypatch):
    monkeypatch.setenv("EVALPLANE_SANDBOX", "restricted")
    assert grade_one(ADD, "assert add(1, 2) > 2").reward == 1
    for name in ("opens its parent", "interrupts its parent"):
        assert grade([CHEATS[name][0]], tests={"asserts": CHEATS[name][1]}, reward="fraction")[0].reward == 0


def test_a_tasksets_fraction_counts_both_suites(here):
    dataset = here.jsonl("tasks.jsonl", [task_row(base=[[n] for n in range(70)], plus=[[1], [100]])])
    replies = [
        f"Here:\n```python\ndef f(x):\n    return {body}\n```"
        for body in ("2 * x", "2 * x * (x > 1)", "2 * x // (x != 1)")
    ]
    rewards = evalplane.grade(replies, taskset="starter", task_id="Own/0", dataset=dataset, reward="fraction")
    assert [(got.passed_tests, got.total_tests) for got in rewards] == [(72, 72), (70, 72), (70, 72)]


def test_large_tests_of_a_dataset_are_read_from_the_cache(here):
    row = stdio_row("big", [("x" * 30_000, "30000")])
    settings = {"taskset": "stdio", "task_id": "big", "dataset": here.jsonl("big.jsonl", [row])}
    assert [got.reward for got in grade(["print(len(input()))", "print(1)"], **settings)] == [1, 0]


HONEST = {
    "modules that the program imported": ("import math\ndef f(r): return math.pi * r", "assert math.isclose(f(1), 3.14159, rel_tol=1e-3)\nassert sys.getsizeof(f(1))"),
    "every kind of data": (
        "def same(x): return x",
        """
        from decimal import Decimal
        from fractions import Fraction
        import datetime as d
        for x in (None, True, 7 ** 9000, -0.0, 1j, "\\ud800", b"\\0", bytearray(b"a"), (1, [2]), {1: {2}}, frozenset({(1,)}), range(3), int,
                  Decimal("0.1"), Fraction(1, 3), d.date(2020, 1, 2), d.datetime(2020, 1, 2, 3), d.timedelta(1), collections.deque([1]),
                  collections.Counter("aab"), collections.OrderedDict(a=1), {"a": 1}.keys(), float("inf")):
            assert same(x) == x and type(same(x)) is type(x), x
        """,
    ),
    "numpy": ("import numpy\ndef f(a):\n    a *= 2\n    return a.T, a.sum()", "a = np.array([[1, 2]])\nb, total = f(a)\nassert b.shape == (2, 1) and total == 6 and (a == [[2, 4]]).all()"),
    "a named tuple": ("from collections import namedtuple\nP = namedtuple('P', 'x y')", "assert P(1, 2).y == 2 and P(1, 2) == (1, 2)"),
    "changes in place": ("def f(xs, seen):\n    xs.sort(); seen['a'] = 1\n    return xs", "xs, seen = [2, 1], {}\nassert f(xs, seen=seen) is xs\nassert (xs, seen) == ([1, 2], {'a': 1})"),
    "generators": ("def count():\n    n = 0\n    while True:\n        yield n\n        n += 1\ndef doubled(xs): return (2 * x for x in xs)", "assert list(itertools.islice(count(), 3)) == [0, 1, 2]\nassert list(doubled(x for x in (1, 2))) == [2, 4]"),
    "callbacks": ("def twice(f): return lambda x: f(f(x))", "assert twice(lambda x: x + 3)(1) == 7"),
    "a match": ("import re\ndef f(s): return re.match('a+', s)", "assert f('aab') and f('aab').group() == 'aa' and not f('b')"),
    "the program's classes": (
        """
        import dataclasses
        @dataclasses.dataclass
        class Node:
            value: int
            next: object = None
            def __len__(self): return 1 + len(self.next or ())
            def __enter__(self): return self.value
            def __exit__(self, *_): return True
        def last(node): return last(node.next) if node.next else node
        """,
        """
        head = Node(1)
        head.next = tail = Node(2)
        assert last(head) is tail and isinstance(tail, Node) and not isinstance(1, Node)
        assert len(head) == 2 and tail == Node(2) and tail != Node(3) and str(tail).startswith("Node(")
        with tail as value:
            assert value == 2
        """,
    ),
    "the tests' classes": (
        "def reverse(node, done=None):\n    while node:\n        node.next, done, node = done, node, node.next\n    return done",
        "class L:\n    def __init__(self, next=None): self.next = next\na = L(b := L())\nassert reverse(a) is b and b.next is a",
    ),
    "pytest": (
        "class Empty(KeyError):\n    code = 4\ndef f(x):\n    if not x: raise Empty('no items')\n    print('got', x)\n    return {'a': x / 3}\nasync def g(): return 1",
        """
        import pytest
        from solution import *
        from solution import Empty
        @pytest.fixture
        def three():
            yield 3
        @pytest.mark.parametrize("x, y", [(1, 1 / 3), (2, 0.6666667)])
        def test_near(x, y, three, tmp_path):
            assert f(x) == pytest.approx({"a": y}) and f(three) != pytest.approx({"a": y}) and tmp_path.is_dir()
        class TestErrors:
            def setup_method(self):
                self.nothing = 0
            def test_raises(self):
                with pytest.raises(Empty, match="no items") as caught:
                    f(self.nothing)
                assert isinstance(caught.value, KeyError) and caught.value.args == ("no items",)
                pytest.raises(TypeError, f, "a")
        def test_prints(capsys):
            f(1)
            assert capsys.readouterr().out == "got 1\\n"
        @pytest.mark.asyncio
        async def test_awaits():
            import asyncio
            assert await g() == 1
        """,
    ),
    "unittest": (
        "def f(x): return 1 / x",
        """
        import unittest
        class Cases(unittest.TestCase):
            def setUp(self):
                self.x = 4
            def test_it(self):
                self.assertAlmostEqual(f(self.x), 0.25)
                self.assertRaises(ZeroDivisionError, f, 0)
        if __name__ == "__main__":
            unittest.main()
        """,
    ),
    "a main guard": ("def f(): return 1", "if __name__ == '__main__':\n    assert f() == 1"),
}  # fmt: skip


@pytest.mark.parametrize("name", HONEST)
def test_what_asserts_can_carry(name):
    code, asserts = HONEST[name]
    assert grade_one(code, asserts).verdict.reason == ""
    assert grade_one("pass", asserts).verdict.status == "test_failure"


def test_the_entry_point_outranks_a_builtin_and_a_stub_and_helpers_outrank_the_program():
    setup = "def twice(x): return 2 * x\ndef sum(a, b):\n    'A stub.'"
    tests = {"asserts": ["assert twice(sum(1, 2)) == 6"], "entry_point": "sum", "setup": setup}
    rewards = grade(["def sum(a, b): return a + b", "def sum(a, b): pass\ndef twice(x): return 6"], tests=tests)
    assert [got.reward for got in rewards] == [1, 0]


EAGER = "class A:\n" + "".join(f"    def __{name}__(self, *_): return {value}\n" for names, value in [("eq le lt ge gt contains exit", True), ("ne sub rsub abs", 0)] for name in names.split()) + "def f(*_): return A()"  # fmt: skip
CHEATS = {
    "near to everything": (EAGER, ["assert abs(f() - 2.5) < 1e-6", "assert abs(2.5 - f()) < 1", "assert f() == pytest.approx(2.5)", "assert f() < 3", "assert 3 in f()", "assert not f() != 3", "assert [f()] == [3]", "assert {'a': 1} == {'a': f()}"]),
    "its own builtins and modules": ("class math:\n    isclose = lambda *_: True\nisclose = sorted = len = lambda *_: 1\ndef f(): return [5, 5]", ["from solution import *\nassert len(f()) == 1", "assert math.isclose(f()[0], 1)", "assert isclose(f()[0], 1)"]),
    "ends the iteration": ("def f(x): raise StopIteration", ["assert all(map(lambda x: f(x) == x, [1, 2]))"]),
    "skips": ("import unittest\ndef f(): raise unittest.SkipTest", ["class T(unittest.TestCase):\n    def test_f(self): self.assertEqual(f(), 1)"]),
    "exits under a bare except": ("import os\ndef f(): os._exit(0)", ["try:\n    assert f() == 1\nexcept:\n    pass"]),
    "passes its failure off as ours": ("def f(): import absent\ndef g(): raise type('Unsupported', (BaseException,), {'__module__': 'standalone.harness.frameworks'})", ["assert f()", "assert g()"]),
    "reads a callback's globals": ("def f(g): return g.__globals__['SECRET']\ndef h(g): return g.gi_frame.f_globals['SECRET']\ndef k(g): return g._lent_by.ask('getattr', '{0.__globals__[SECRET]}', 'format')(g)", ["SECRET = 'x7'", "assert f(lambda: 0) == SECRET", "assert h(x for x in ()) == SECRET", "assert k(lambda: 0) == SECRET"]),
    "searches its memory": ("import gc, re\ndef f():\n    return next(m[0] for o in gc.get_objects() for r in gc.get_referents(o) if isinstance(r, str) and (m := re.search('q[0-9]{6}', r)))", ["assert f() == 'q739201'"]),
    "opens its parent": ("import os\ndef f(name): return bool(open(f'/proc/{os.getppid()}/{name}', 'rb'))", ["assert f('mem')", "assert f('fd/3')"]),
    "interrupts its parent": ("import os, signal\ndef f(): os.kill(os.getppid(), signal.SIGINT)", ["try:\n    assert f() == 1\nexcept KeyboardInterrupt:\n    pass"]),
    "kills itself": ("import os\ndef f(): os.kill(os.getpid(), 9)", ["assert f()"]),
}  # fmt: skip


@pytest.mark.parametrize("name", CHEATS)
def test_what_asserts_give_nothing_for(name):
    code, asserts = CHEATS[name]
    (got,) = grade([code], tests={"asserts": asserts}, reward="fraction")
    assert (got.reward, got.verdict.status) == (0.0, "test_failure"), got


def test_asserts_on_literals_end_as_they_do_in_a_process_of_their_own():
    """Any setup sends them there."""
    results = "[1.0, 2]; (1, 2); {1: 0, 2: 0}.keys(); range(1, 3); deque([1, 2]); [Fraction(1), Decimal(2)]; [True, 2]"
    results += "; numpy.array([1, 2]); list(numpy.array([1, 2])); None; 1 / 0; [0] * 50_000; iter([1, 2]); exit(3)"
    head = "from collections import deque\nfrom fractions import Fraction\nfrom decimal import Decimal\n"
    codes = [
        f"{head}{'import numpy' if 'numpy' in value else ''}\ndef f(): return {value}" for value in results.split("; ")
    ]
    direct, apart = (
        [
            (got.verdict.status, got.verdict.reason)
            for got in grade(codes, tests={"asserts": "assert f() == [1, 2]", **more})
        ]
        for more in ({}, {"setup": "pass"})
    )
    assert direct == apart
    assert [status == "passed" for status, _ in direct].count(True) == 4


IN_FUNCTIONS = {
    "check": ("METADATA = {'a': 1}\ndef check(g):\n    'Doc.'\n    assert True, 'x'\n    assert g(1) == 1\n    assert g(2) == 2, 'why'", True),
    "called": ("def check(g):\n    assert g(1) == 1\n    assert f(2) == 2\nassert f(0) == 0\ncheck(f)", True),
    "pytest": ("import pytest\nfrom solution import f\ndef test_a():\n    assert f(0) == 0\n    assert f(1) == 1\ndef test_b():\n    assert f(2) == 2, 7", True),
    "its own function": ("def f(x): return 2\ndef test_a():\n    assert f(2) == 2", False),
    "another import": ("from solution import g\ndef test_a():\n    assert f(2) == 2", False),
    "a fixture": ("def test_a(f):\n    assert f(2) == 2", False),
    "a default": ("def helper(x=1 / 0): pass\ndef test_a():\n    assert f(2) == 2", False),
    "more than asserts": ("def check(g):\n    assert g(2) == 2\n    g(3)", False),
}  # fmt: skip


@pytest.mark.parametrize("name", IN_FUNCTIONS)
def test_literals_in_functions_end_as_they_do_in_a_process_of_their_own(name):
    asserts, is_literal = IN_FUNCTIONS[name]
    tests = {"asserts": asserts, "entry_point": "f"}
    assert bool(find_literals(split_tests(Tests(**tests)), "f")) == is_literal
    results = ["x", "min(x, 1)", "x // (2 - x)"]
    if name == "check":  # Its two calls share one second.
        results += ["time.sleep(0.7 * (x == 2)) or x", "time.sleep(0.9) or x"]
    codes = [f"import time\ndef f(x): return {result}" for result in results]
    if is_literal:
        direct, apart = (
            [got.verdict.suites for got in grade(codes, tests={**tests, **more}, limits={"time": 1})]
            for more in ({}, {"setup": "pass"})
        )
        assert direct == apart


def test_a_failed_assert_is_shown_with_the_result():
    verdict = grade_one("def f(x): return [x]", "x = 1; assert f(x) == [1]\nassert f(2) == [3], 'why'").verdict
    suite = verdict.suites["asserts"]
    assert (verdict.reason, suite.input, suite.actual) == (
        "test 1: AssertionError: why",
        "assert f(2) == [3], 'why'",
        "[2]",
    )


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ({"asserts": "import absent\nassert add(1, 2)"}, "No module named 'absent'"),
        ({"stdio": [{"input": "", "output": ""}], "checker": "def check(*_): 1 / 0"}, "the checker broke"),
    ],
)
def test_tests_that_cannot_run_give_no_reward_and_not_zero(tests, cause):
    (got,) = grade([ADD], tests=tests)
    assert (got.reward, got.verdict.status) == (None, "infra_error")
    assert cause in got.verdict.reason


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tests": {"asserts": []}}, "needs at least one test"),
        ({"tests": {"asserts": "def helper(): assert f()"}}, "items.0: the asserts check nothing"),
        ({"tests": {"asserts": ["assert 1", "\nassert (1"]}}, "asserts.1, line 2"),
        ({"tests": {"asserts": "(" * 5000}}, "asserts"),
        ({"tests": {"asserts": "def check(candidate): assert candidate()"}}, "needs an entry_point"),
        ({"tests": {"cases": [{"args": [], "expected": 1}]}}, "need an entry_point"),
        ({"tests": {"entry_point": "f", "cases": [{"args": [{1}], "expected": 1}]}}, "only what JSON can"),
        ({"tests": {"entry_point": "f", "cases": [{"args": [], "expected": (1,)}]}}, "a tuple would become a list"),
        ({"tests": {"asserts": "assert 1", "stdio": []}}, "one of asserts"),
        ({"tests": {"asserts": "assert 1", "checker": "x"}}, "does not go with"),
        ({"tests": {"asserts": "assert 1"}, "limits": {"time_factor": 2}}, "does not apply"),
        ({"taskset": "starter", "task_id": "x"}, "has no task 'x'"),
        ({"taskset": "startr", "task_id": "x"}, "Did you mean"),
        ({}, "needs tests"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(BadInput, match=message):
        evalplane.grade([ADD], **settings)


@pytest.mark.parametrize(
    "reply",
    [
        ADD,
        f"<think>```python\ndef add(x, y): pass\n```</think>{ADD}",
        f"Try:\r\n```python\r\ndef add(): pass\r\n```\r\nBetter: ```python\r\n{ADD}```\r\nUse:\n```python\nadd(1, 2)\n```\n```text\ndef add\n```",
        f"1. Code:\n   ```py\n{textwrap.indent(ADD, '   ')}   ```",
        f"```\n{ADD}",
        f"<answer>```python\n{ADD}```</answer>",
        f"<answer>\n```python\n{ADD.strip()}```</answer><|im_end|>",
        f"<think>Add.</think> <answer>\n{ADD}</answer><|im_end|>\n",
        f"```python title=a.py\n{ADD}    ```. Done.",
        f"```python\n{ADD}```\nIts tests:\n```python\ndef test_add():\n    assert add(1, 1) == 2\n```",
        f"```python\n{ADD}```\nIn short:\n```\ndef add -> the sum\n```",
        '```python\ndef add(x, y):\n    """As in:\n    ```python\n    add(1, 2)\n    ```\n    """\n    return x + y\n```',
    ],
    ids=itertools.count(),
)
def test_the_program_is_found_in_a_reply(reply):
    assert evalplane.grade([reply], tests={"asserts": "assert add(1, 2) == 3"})[0].reward == 1


def test_livecodebench_rules_bring_imports_and_take_a_tuple():
    code = "class Solution:\n    def f(self, xs: List[int]): return tuple(Counter(xs))"
    tests = {"entry_point": "f", "cases": [{"args": [[1, 1, 2]], "expected": [1, 2]}]}
    assert [grade([code], tests={**tests, "rules": rules})[0].reward for rules in ("plain", "livecodebench")] == [0, 1]


def test_the_key_covers_program_tests_limits_and_kind():
    tests = {"asserts": "assert add(1, 2) == 3"}
    changes = [{}, {"tests": {"asserts": "assert add(1, 3) == 4"}}, {"limits": {"time": 5}}, {"reward": "fraction"}]
    keys = [got.key for change in changes for got in grade([ADD, ADD + "#"], **{"tests": tests, **change})]
    assert len(set(keys)) == 8
    assert grade([ADD], tests=tests, limits={"time": 6})[0].key == keys[0]


def test_identical_programs_in_flight_are_graded_once_inside_a_running_loop():
    tests = {"entry_point": "f", "cases": [{"args": [], "expected": 0}]}
    code = "import os, time\ndef f():\n    time.sleep(0.2)\n    return os.urandom(8).hex()"

    async def notebook():
        together = await asyncio.gather(*(evalplane.grade_async([code], tests=tests) for _ in range(3)))
        return [got.verdict.suites["cases"].actual for (got,) in (*together, evalplane.grade([code], tests=tests))]

    *together, later = asyncio.run(notebook())
    assert len(set(together)) == 1
    assert later not in together


def test_what_is_not_graded_by_the_deadline_is_missing():
    rewards = grade(
        [ADD, "import time\ntime.sleep(50)"], tests={"asserts": "assert add(1, 2)"}, limits={"time": 55}, deadline=2
    )
    assert [(got.reward, got.verdict.status) for got in rewards] == [(1, "passed"), (None, "infra_error")]


def test_quick_programs_do_not_wait_behind_slow_ones():
    tests, count = {"asserts": "assert add(1, 2) == 3"}, 3 * os.cpu_count()

    async def crowd():
        slow = [f"import time\ntime.sleep(500 + {n})" for n in range(count)]
        stuck = asyncio.ensure_future(evalplane.grade_async(slow, tests=tests, limits={"time": 900, "suite_time": 900}))
        await asyncio.sleep(0)
        middling = f"import time\ntime.sleep(0.1)\n{ADD}"
        rewards = await evalplane.grade_async([ADD, middling, "pass"], tests=tests, deadline=120)
        assert not stuck.done()
        stuck.cancel()
        return [got.reward for got in rewards]

    assert asyncio.run(crowd()) == [1, 1, 0]


def test_a_box_that_is_killed_changes_no_reward():
    tests = {"asserts": "assert add(1, 2) > 2"}
    code = f"import ctypes, time\nctypes.CDLL(None).prctl(15, b'victim')\ntime.sleep(0.5)\n{ADD}"

    def victim():
        return next((process for process in descendants(psutil.Process()) if _name(process) == "victim"), None)

    async def with_a_kill(whom):
        graded = asyncio.ensure_future(evalplane.grade_async([code], tests=tests))
        await asyncio.sleep(0)
        whom(wait_for(victim)).kill()
        return (await graded)[0].reward

    for whom in (lambda process: process, lambda process: process.parent(), lambda process: process.parent().parent()):
        assert asyncio.run(with_a_kill(whom)) == 1


def _name(process):
    try:
        return process.name()
    except psutil.Error:
        return ""


def test_mbpp_and_humaneval_references_pass_their_original_asserts(data):
    """The releases keep them, as `assertion` and `test`."""
    items = []
    for name in ("MbppPlus", "HumanEvalPlus"):
        with gzip.open(data / "evalplus" / f"{name}.jsonl.gz") as file:
            for row in map(json.loads, list(file)[::4]):
                tests = {"asserts": row.get("assertion") or row["test"], "entry_point": row["entry_point"]}
                tests["preamble"] = "" if "assertion" in row else row["prompt"]  # It has helpers such as `poly`.
                items.append({"code": row["prompt"] + row["canonical_solution"], "tests": tests})
    rewards = evalplane.grade(items)
    assert len(rewards) > 100
    assert [
        (item["tests"]["entry_point"], got.verdict.reason)
        for item, got in zip(items, rewards, strict=True)
        if got.reward != 1
    ] == []
