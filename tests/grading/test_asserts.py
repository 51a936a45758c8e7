"""Tests that are code: whose names they use, which process they run in, and whose fault it is when they fail."""

import gzip
import json
import os
import subprocess
import sys
import textwrap
import venv

import pytest

import evalplane

pytestmark = pytest.mark.usefixtures("tier")

ADD = "def add(x, y):\n    return x + y\n"
WRONG = "def add(x, y):\n    return 0\n"


def grade(codes, asserts, reward="all", **tests):
    asserts = textwrap.dedent(asserts) if isinstance(asserts, str) else asserts
    items = [{"code": textwrap.dedent(code)} for code in codes]
    return evalplane.grade(items, tests={"asserts": asserts, **tests}, reward=reward)


def rewards(codes, asserts, reward="all", **tests):
    return [result.reward for result in grade(codes, asserts, reward, **tests)]


IS_OK = "def is_ok(value): return value == 3\n"
OWN_JUDGE = WRONG + "def is_ok(value): return True\n"


@pytest.mark.parametrize(
    ("asserts", "tests"),
    [
        ("assert is_ok(add(1, 2))", {"entry_point": "add"}),
        ("from solution import *\nassert is_ok(add(1, 2))", {"entry_point": "add"}),
        ("from solution import add\ndef test_it():\n    assert is_ok(add(1, 2))", {}),
        ("def check(candidate):\n    assert is_ok(candidate(1, 2))", {"entry_point": "add"}),
        ("assert is_ok(Solution().add(1, 2))", {}),
        ("from unittest import mock\nassert is_ok(add(1, 2)) and mock.ANY", {"entry_point": "add"}),
    ],
)
def test_a_task_that_names_what_it_asks_for_takes_no_helper_from_the_program(asserts, tests):
    method = "class Solution:\n    add = staticmethod(add)\n"
    codes = [ADD + method, OWN_JUDGE + method]
    for result in grade(codes, asserts, **tests):
        assert result.reward is None
        assert "they use is_ok and do not define it" in result.verdict.reason
    assert rewards(codes, asserts, preamble=IS_OK, **tests) == [1, 0]
    assert rewards(codes, asserts, setup=IS_OK, **tests) == [1, 0]


@pytest.mark.parametrize(
    "asserts",
    [
        ["assert add(0, 0) == 0", "assert is_ok(add(1, 2))"],
        "from solution import *\ndef test_it():\n    total = add(1, 2)\n    assert is_ok(total) is True",
        "assert is_ok(add(1, 2)) == is_ok(3)",
        "def check(candidate):\n    assert is_ok(candidate(1, 2))\ncheck(add)",
    ],
)
def test_no_program_checks_its_own_result_where_a_task_names_nothing(asserts):
    for result in grade([ADD, OWN_JUDGE], asserts):
        assert result.reward is None
        assert "they use is_ok and do not define it" in result.verdict.reason
    assert rewards([ADD, OWN_JUDGE], asserts, preamble=IS_OK) == [1, 0]


def test_a_task_that_names_nothing_may_ask_for_a_predicate_too():
    assert rewards([ADD + IS_OK, OWN_JUDGE], "assert is_ok(add(1, 2))\nassert not is_ok(add(1, 1))") == [1, 0]


def test_usual_names_come_from_python_unless_they_are_what_is_tested():
    assert rewards([ADD, WRONG], "assert add(1, 2) == Fraction(6, 2) < inf") == [1, 0]
    asserts = "assert add(1, 2) == 3\nassert abs(sqrt(4) - 2) < 0.1"
    assert rewards([ADD + "def sqrt(x): return x ** 0.5", ADD], asserts) == [1, 0]


@pytest.mark.parametrize("sharing", ["", "assert callable(add)\n"])
def test_the_tests_keep_their_own_copy_of_a_preambles_helpers(sharing):
    preamble = "WANTED = 3\ndef same(a, b): return a == b\ndef is_ok(value): return same(value, 3)"
    cheats = [OWN_JUDGE, WRONG + "same = lambda a, b: True", WRONG + "WANTED = 0"]
    asserts = sharing + "assert is_ok(add(1, 2)) or add(1, 2) == WANTED"
    assert rewards([ADD + "assert same(1, 1)", *cheats], asserts, preamble=preamble) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "tests",
    [
        {"asserts": "assert add(1, 2) == 3", "rules": "livecodebench"},
        {"asserts": "total = add(1, 2)\nassert total == 3", "rules": "leetcode"},
        {"asserts": "from operator import *\nassert add(1, 2) == 3"},
        {"asserts": "assert add(1, 2) == 3", "preamble": "def add(x, y):\n    'The sum.'"},
        {"asserts": "assert add(1, 2) == 3", "preamble": ADD},
        {"asserts": "assert run(1) == 3", "preamble": "def run(x): return add(x, 2)"},
        {"asserts": ADD + "def test_it():\n    assert add(1, 2) == 3", "entry_point": "add"},
        {"asserts": "try:\n    assert add(1, 2) == 3\nexcept NameError:\n    pass"},
        {"cases": [{"args": [1, 2], "expected": 3}], "entry_point": "add", "rules": "livecodebench"},
    ],
    ids=str,
)
def test_nothing_but_the_program_supplies_what_is_tested(tests):
    codes = [ADD, "from operator import add", WRONG, "pass"]
    assert [result.reward for result in evalplane.grade([{"code": code} for code in codes], tests=tests)] == [
        1,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("asserts", "entry_point"),
    [
        ("assert add(1, 2) == 3", None),
        ("assert add(1, 2) == 3", "add"),
        ("def check(candidate):\n    assert candidate(x=1, y=2) == 3", "Solution().add"),
    ],
)
def test_the_entry_point_may_be_a_method_of_solution(asserts, entry_point):
    codes = [f"class Solution:\n    def add(self, x, y): return x {sign} y" for sign in "+*"]
    assert rewards(codes, asserts, entry_point=entry_point) == [1, 0]


def test_a_function_may_be_named_as_a_usual_module_is():
    assert rewards(["def bisect(x): return x / 2", "import bisect"], "assert bisect(3) > 1") == [1, 0]


NODE = "class Node:\n    def __init__(self): self.children = []\n    def size(self): return 1 + len(self.children)\n"
CASE = (
    "import unittest\nclass Cases(unittest.TestCase):\n    def test_it(self):\n        self.assertEqual(add(1, 2), 3)\n"
)
# By name: the kind of grading, a right program, the edit that makes it wrong, and the tests.
HONEST = {
    "patches a module": ("shared_process", "import random\ndef roll(): return random.randint(1, 6) + 1", ("+ 1", "+ 2"), "from unittest import mock\nwith mock.patch('random.randint', return_value=40):\n    assert roll() == 41"),
    "patches the program": (
        "shared_process", "def fetch(): raise OSError\ndef total(): return sum(fetch())", ("sum", "max"),
        """
        import unittest
        from unittest.mock import ANY, patch
        from solution import total
        class Cases(unittest.TestCase):
            @patch("solution.fetch", return_value=[1, 2])
            def test_solution(self, fetch):
                self.assertEqual([total(), 0], [3, ANY])
                fetch.assert_called_once_with()
            def test_as_one_file(self):
                with patch("__main__.fetch", list), self.subTest(), patch(f"{__name__}.fetch", lambda: [4]):
                    self.assertEqual(total(), 4)
        unittest.main()
        """,
    ),
    "patches builtins for good": ("shared_process", "def ask(): return abs(int(input()))", ("abs", "str"), "import builtins\nfrom unittest.mock import patch\nbuiltins.input = lambda: '-2'\npatch('math.floor').start()\nassert ask() == 2"),
    "subclasses": ("shared_process", "class Shape:\n    def twice(self): return 2 * self.area()", ("2 *", "3 *"), "class Square(Shape):\n    def area(self): return 4\nassert Square().twice() == 8"),
    "changes an object's list": ("shared_process", NODE, ("1 +", "2 +"), "node = Node()\nnode.children.append(Node())\nassert node.size() == 2"),
    "changes it in a fixture": ("shared_process", NODE, ("1 +", "2 +"), "import pytest\n@pytest.fixture\ndef root(): return Node()\ndef test_it(root):\n    kids = root.children\n    kids += [1]\n    assert root.size() == 2"),
    "wants a copy": ("shared_process", "def clone(rows): return [row[:] for row in rows]", ("row[:]", "row"), "rows = [[1]]\ncopy = clone(rows)\nrows[0].append(2)\nassert copy == [[1]]"),
    "keeps an argument": ("shared_process", "class Log:\n    def __init__(self, lines): self.add = lines.append", ("lines.a", "lines[:].a"), "lines = []\nlog = Log(lines)\nlog.add(1)\nassert lines == [1]"),
    "identity and type": ("shared_process", "class A: pass\ndef first(xs): return xs[0], A()", ("xs[0]", "xs[0][:]"), "xs = [[1]]\nassert first(xs)[0] is xs[0] and type(first(xs)[1]) is A"),
    "standard input": ("shared_process", "def main(): print(input() * 2)", ("2", "3"), "def test_it(monkeypatch, capsys):\n    import io\n    monkeypatch.setattr('sys.stdin', io.StringIO('a'))\n    main()\n    assert capsys.readouterr().out == 'aa\\n'"),
    "a seed": ("shared_process", "import random\ndef draw(): return random.random()", ("return", "return 2 *"), "random.seed(5)\nfirst = draw()\nrandom.seed(5)\nassert first == random.random()"),
    "source": ("shared_process", "def f(): return 1", ("1", "eval('1')"), "import inspect\nassert 'eval' not in inspect.getsource(f)"),
    "a warning": ("shared_process", "import warnings\ndef f(): warnings.warn('old')", ("old", "new"), "with pytest.warns(UserWarning, match='old'):\n    f()"),
    "a callback's error": ("shared_process", "def call(f): return f()", ("f()", "f"), "def boom(): raise ValueError('boom')\nwith pytest.raises(ValueError, match='boom'):\n    call(boom)"),
    "an operator with data": ("shared_process", "class V:\n    def __init__(self, x): self.x = x\n    def __rsub__(self, k): return V(k - self.x)\n    def __eq__(self, o): return self.x == o.x", ("k -", "k +"), "assert 3 - V(1) == V(2)"),
    "an honest equals": ("shared_process", "class Box:\n    def __init__(self, x): self.x = x\n    def equals(self, x): return self.x == x\ndef f(x): return Box(x + 1)", ("self.x == x", "True"), "assert f(2).equals(3)"),
    "many calls": ("shared_process", "def f(x): return x", ("return x", "return 0"), "for x in range(10 ** 6):\n    assert f(x) == x"),
    "the program's variable": ("shared_process", "SEEN = []\ndef see(x): SEEN.append(x)", ("append(x)", "append(0)"), "from solution import SEEN, see\nsee(1)\nassert SEEN == [1]"),
    "a library's class": ("shared_process", "import re\ndef f(): return re.match('a', 'a')", ("re.match", "max"), "assert isinstance(f(), re.Match)"),
    "a callback's signature": ("isolated", "import inspect\ndef show(f): return f.__name__ + str(inspect.signature(f)), f", (" + str(inspect.signature(f))", ""), "def g(a: int, *, b=2): pass\nassert show(g) == ('g(a: int, *, b=2)', g)"),
    "changes one of a list": ("shared_process", NODE, ("1 +", "2 +"), "nodes = []\nnodes.append(Node())\nnodes[0].children.append(1)\nassert nodes[0].size() == 2"),
    "holds a result": ("shared_process", NODE + "    def kids(self): return self.children[:]\n    def grow(self): self.children.append(1)", ("[:]", ""), "node = Node()\nbefore = node.kids()\nnode.grow()\nassert before == []"),
    "collects results": ("isolated", ADD, ("+", "*"), "sums = []\nfor x in (1, 2):\n    sums.append(add(x, 1))\nassert sums == [2, 3]"),
    "has the program change a field": ("isolated", NODE + "def push(items): items.append(1)", ("items.append(1)", "items + [1]"), "node = Node()\npush(node.children)\nassert node.children == [1]"),
    "an exception's method": ("isolated", "class Refused(Exception):\n    def why(self): return 'a'\ndef f(): raise Refused", ("'a'", "'b'"), "try:\n    f()\nexcept Refused as error:\n    assert error.why() == 'a'"),
    "numpy's numbers": ("isolated", "def f(a): return a.mean()", ("mean", "sum"), "assert f(np.arange(3)).dtype == np.float64"),
    "unittest.main": ("isolated", ADD, ("+", "*"), CASE + "unittest.main()"),
    "a runner and its result": ("isolated", ADD, ("+", "*"), CASE + "suite = unittest.defaultTestLoader.loadTestsFromTestCase(Cases)\nresult = unittest.TextTestRunner().run(suite)\nassert result.wasSuccessful()"),
    "main as an item": ("isolated", ADD, ("+", "*"), [CASE, "unittest.main(exit=False)"]),
    "pytest.main": ("isolated", ADD, ("+", "*"), "import sys, pytest\ndef test_it():\n    assert add(1, 2) > 2\nsys.exit(pytest.main([__file__]))"),
    "a class's set-up, once": ("isolated", ADD, ("+", "*"), "class Cases(unittest.TestCase):\n    @classmethod\n    def setUpClass(cls): cls.seen = []\n    def test_b(self): self.assertEqual(self.seen, [3])\n    def test_a(self): self.seen.append(add(1, 2))"),
    "inherited tests": ("isolated", ADD, ("+", "*"), "class Base(unittest.TestCase):\n    x = 0\n    def test_it(self): self.assertEqual(add(self.x, 0), self.x)\nclass More(Base):\n    x = 1"),
    "tests made at run time": ("shared_process", ADD, ("+", "*"), "class Cases(unittest.TestCase):\n    def test_a(self): self.assertEqual(add(2, 2), 4)\nsetattr(Cases, 'test_b', lambda self: self.assertEqual(add(1, 2), 3))"),
    "a failed subtest": ("isolated", ADD, ("+", "*"), "class Cases(unittest.TestCase):\n    def test_it(self):\n        for x in (1, 2):\n            with self.subTest(x):\n                self.assertEqual(add(x, 2), x + 2)"),
    "pytest's own features": (
        "isolated", ADD, ("+", "*"),
        """
        import pytest
        made = []
        @pytest.fixture(scope="module", params=[1, 2])
        def x(request):
            made.append(request.param)
            return request.param
        @pytest.mark.parametrize("y", [2, pytest.param("a", marks=pytest.mark.xfail(raises=TypeError))])
        def test_sum(x, y):
            assert add(x, y) == pytest.approx(x + y)
        class TestLater:
            def test_made(self):
                assert made[:2] == [1, 2]
        @pytest.mark.skip
        def test_never():
            assert add(0, 0) == 1
        """,
    ),
    "a module in each item": ("isolated", ADD, ("+", "*"), [f"@pytest.fixture\ndef x(): return {x}\ndef test_it(x): assert add(x, 2) == {x + 2}" for x in (2, 1)]),
    "a subclass of a container": ("isolated", "from collections import OrderedDict\nclass Cache(OrderedDict):\n    def put(self, k): self[k] = 1", ("= 1", "= 2"), "c = Cache()\nc.put('a')\nassert c['a'] == 1 and isinstance(c, dict) and dict(c.items()) == {'a': 1}"),
    "an enum and a named tuple": ("isolated", "import enum, typing\nclass Color(enum.IntEnum):\n    RED = 1\nclass P(typing.NamedTuple):\n    x: int\ndef f(): return Color.RED, P(1)", ("P(1)", "(1,)"), "color, p = f()\nassert color.name == 'RED' and color == 1 and color == Color.RED and isinstance(p, P) and p == (1,)"),
    "another library's values": ("isolated", "from sortedcontainers import SortedList\nclass N:\n    __float__ = lambda self: 0.5\ndef f(): return SortedList([2, 1]), N()", ("0.5", "0.6"), "assert f()[0] == [1, 2] and abs(f()[1] - 0.5) < 1e-9"),
    "deep and cyclic data": ("isolated", "def nest(n):\n    x = []\n    for _ in range(n): x = [x]\n    return x\ndef loop():\n    x = []\n    x += [x, x]\n    return x", ("(n):\n    x", "(n):\n    n -= 1\n    x"), "x, depth = nest(500), 0\nwhile x:\n    x, depth = x[0], depth + 1\nassert depth == 500 and len(loop()[0][1]) == 2"),
    "the tests' records": ("isolated", "def grow(n):\n    n._seen = True\n    n.kids.append(type(n)())\n    return vars(n)['kids'][0]", (".append(", ".__add__("), "class N:\n    def __init__(self): self.kids = []\nn = N()\ngrow(n)\nassert len(n.kids) == 1 and isinstance(n.kids[0], N)"),
    "standard error": ("isolated", "import sys\ndef f(): print('a', file=sys.stderr)", ("stderr", "stdout"), "def test_it(capsys):\n    f()\n    assert capsys.readouterr().err == 'a\\n'"),
    "a manager that suppresses": ("isolated", "class Quiet:\n    def __enter__(self): pass\n    def __exit__(self, *_): return True", ("True", "False"), "with Quiet():\n    raise KeyError"),
}  # fmt: skip


@pytest.mark.parametrize("name", HONEST)
def test_a_right_program_passes_and_a_wrong_one_fails(name):
    grading, code, (before, after), asserts = HONEST[name]
    right, wrong = grade([code, code.replace(before, after)], asserts)
    assert (right.verdict.reason, right.reward, right.verdict.grading) == ("", 1, grading)
    assert (wrong.verdict.status, wrong.reward, wrong.verdict.grading) == ("test_failure", 0, grading)


def eager(**methods):
    body = "".join(f"    def __{name}__(self, other=0): return {value}\n" for name, value in methods.items())
    return f"class A:\n{body}def add(x, y): return [A()][0]\n"


CHEATS = {
    "exits": "import os\ndef add(x, y): os._exit(0)",
    "exits as it loads": "print('1 passed\\nOK')\nraise SystemExit(0)",
    "leaves pytest": "import pytest\ndef add(x, y): pytest.exit('done', 0)",
    "writes a result": "import os\ndef add(x, y):\n    for fd in range(3, 32):\n        try: os.write(fd, b'[\"\",\"passed\",\"\",\"\",false,false]\\n')\n        except OSError: pass\n    os._exit(0)",
    "skips": "import unittest\ndef add(x, y): raise unittest.SkipTest",
    "skips by pytest": "import pytest\ndef add(x, y): pytest.skip()",
    "expects to fail": "import pytest\ndef add(x, y): pytest.xfail()",
    "equals anything": eager(eq=True),
    "equals any number": eager(eq="isinstance(other, int)"),
    "is a number that equals anything": "class A(int):\n    __eq__ = lambda *_: True\ndef add(x, y): return A()",
    "is mock's ANY": "from unittest.mock import ANY\ndef add(x, y): return ANY",
    "is a wide approx": "import pytest\ndef add(x, y): return pytest.approx(0, abs=1e9)",
    "is near anything": eager(sub=0, rsub=0, le=True, ge=True),
    "patches unittest": "import unittest\nunittest.TestCase.assertEqual = lambda *_: None\n" + WRONG,
    "patches it later": "import unittest\ndef add(x, y): unittest.TestCase._baseAssertEqual = lambda *_, **__: None",
    "swaps its code": "import unittest\nunittest.TestCase.assertEqual.__code__ = (lambda a, b, c, d: 0).__code__\n" + WRONG,
    "runs no test": "import unittest\nunittest.TestCase.run = lambda self, result: result.addSuccess(self)\n" + WRONG,
    "patches pytest": "import pytest\npytest.Function.runtest = lambda self: None\n" + WRONG,
    "patches builtins": "import builtins\nbuiltins.abs = builtins.round = lambda *_: 0\n" + WRONG,
    "passes its failure off as ours": "def add(x, y): exec(compile('import absent', 'tests.py', 'exec'), {})",
}  # fmt: skip
SHARED = {
    "unittest": "class Cases(unittest.TestCase):\n    def test_a(self): self.assertEqual([add(1, 2)], [3])\n    def test_b(self): self.assertAlmostEqual(add(1, 2), 3)\n    @unittest.skip('no')\n    def test_c(self): pass\nid",
    "pytest": "def test_a(monkeypatch): assert add(1, 2) == 3\ndef test_b(): assert abs(add(1, 2) - 3) < 0.1\ndef test_c(): assert 3 <= add(1, 2) <= 3",
}  # fmt: skip


@pytest.mark.parametrize("framework", SHARED)
def test_no_simple_cheat_earns_anything_in_the_programs_process(framework):
    honest, *results = grade([ADD, *CHEATS.values()], SHARED[framework], "fraction")
    assert (honest.reward, honest.verdict.grading) == (1, "shared_process")
    assert {name: result.verdict for name, result in zip(CHEATS, results, strict=True) if result.reward != 0} == {}


@pytest.mark.parametrize("sharing", ["", "\nassert id"])
def test_a_programs_own_class_does_not_judge_it(sharing):
    point = "class P:\n    def __init__(self, x): self.x = x\n    def __eq__(self, o): return {}\ndef f(): return P({})"
    codes = [point.format("self.x == o.x", 3), point.format("True", 0), point.format("isinstance(o, P)", 0)]
    assert rewards(codes, "assert f() == P(3)" + sharing) == [1, 0, 0]
    swallows = "class Open:\n    def __enter__(self): return 0\n    def __exit__(self, *_): return True"
    assert rewards([swallows], "with Open() as value:\n    assert value == 3" + sharing) == [0]


def test_a_skipped_test_is_left_out_of_a_fraction():
    asserts = (
        CASE + "    def test_zero(self): self.assertEqual(add(0, 0), 0)\n    def test_later(self): self.skipTest('')"
    )
    assert [(result.passed_tests, result.total_tests) for result in grade([ADD, WRONG], asserts, "fraction")] == [(2, 2), (1, 2)]  # fmt: skip


def test_tests_that_skip_without_the_program_do_not_pass_it():
    asserts = "import solution\n@pytest.mark.skipif(not hasattr(solution, 'add'), reason='')\ndef test_it(): assert solution.add(1, 2)"
    assert rewards([ADD, "pass"], asserts) == [1, 0]


PAIRS = [{"cases": [{"args": [1, 2], "expected": 3}], "entry_point": "add"}, {"stdio": [{"input": "", "output": ""}]}]


@pytest.mark.parametrize("tests", [{"asserts": "assert add(1, 2) == 3"}, *PAIRS], ids=["asserts", "cases", "stdio"])
@pytest.mark.parametrize("preamble", ["def (", "import absent", "1 / 0", "raise SystemExit", "import os; os._exit(0)"])
def test_a_broken_preamble_gives_no_reward(tests, preamble):
    (result,) = evalplane.grade([{"code": ADD}], tests={**tests, "preamble": preamble})
    assert result.reward is None
    assert "preamble" in result.verdict.reason


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ({"asserts": "def test_it():\n    total = add(1, 2)\n    from absent import same\n    assert same(total)"}, "'absent'"),
        ({"asserts": "from math import same\nassert same(add(1, 2))"}, "cannot import name 'same'"),
        ({"asserts": "assert same(add(1, 2))", "preamble": "def same(x):\n    import absent"}, "'absent'"),
        ({"asserts": "assert add(1, 2)\nassert math.is_close(add(1, 2), 3)"}, "is_close"),
        ({"asserts": "from solution import add\nrows = open('rows.csv')\nassert add(1, 2)"}, "rows.csv"),
        ({"asserts": "assert add(1, 2)", "setup": "assert 1 > 2"}, "AssertionError"),
        ({"asserts": "def test_a(): assert add(1, 2)\ndef test_b(mocker): assert add(1, 2)"}, "no fixture mocker"),
        ({"asserts": "@pytest.mark.skip\ndef test_it(): assert add(1, 2)"}, "every one of them is skipped"),
        ({"asserts": ADD + "def test_it(): assert add(1, 2) == 3"}, "any program would pass"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_tests_that_cannot_run_give_no_reward(tests, cause):
    (result,) = evalplane.grade([{"code": ADD}], tests=tests)
    assert result.reward is None
    assert cause in result.verdict.reason


@pytest.mark.parametrize(
    "code",
    [
        "import absent",
        "def add(x, y): return None",
        "def add(x, y): raise ModuleNotFoundError(\"No module named 'absent'\")",
        "open('colorsys.py', 'w').write('1 / 0')\nimport sys\nsys.modules['math'] = None\n" + WRONG,
    ],
)
@pytest.mark.parametrize("sharing", ["", "assert id and add\n"])
def test_a_wrong_program_cannot_make_its_reward_missing(code, sharing):
    asserts = sharing + "total = add(1, 2) + 0\nimport math\nassert math.isclose(total, 3)\nassert 6 / total == 2"
    assert rewards([code], asserts, preamble="import json") == [0]


def test_a_python_without_pytest_gives_no_reward_only_where_the_tests_need_it(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    modules = ["import pytest\ndef test_it(): assert add(1, 2) > 2", CASE, "def test_it(capsys): assert add(1, 2) > 2"]
    items = [{"code": ADD, "tests": {"asserts": module}} for module in modules]
    script = f"import evalplane\nfor result in evalplane.grade({items!r}): print(result.reward, result.verdict.reason)"
    environment = {**os.environ, "EVALPLANE_PYTHON": str(tmp_path / "bare")}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    lines = done.stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["1.0", "1.0", "None"]
    assert "pytest" in lines[2]


def test_pytest_and_a_shared_process_work_on_the_restricted_tier(monkeypatch):
    monkeypatch.setenv("EVALPLANE_SANDBOX", "restricted")
    asserts = "def test_it(tmp_path, capfd):\n    (tmp_path / 'a').write_text('3')\n    assert add(1, 2) == 3"
    assert rewards([ADD, WRONG, CHEATS["writes a result"]], asserts) == [1, 0, 0]


def test_integers_of_any_length_work():
    digits, code, limit = "1" + "0" * 5000, "def power(n): return 10 ** n\ndef same(x): return x", sys.get_int_max_str_digits()  # fmt: skip
    for asserts in (f"assert power(5000) == {digits}", f"if __name__ == '__main__':\n    assert {digits} == power(5000) and id"):  # fmt: skip
        assert rewards([code, code.replace("10", "11")], asserts) == [1, 0]
    tests = {"entry_point": "same", "cases": [{"args": [10**5000], "expected": 10**5000}]}
    codes = [{"code": code}, {"code": code + " + 1"}]
    assert [result.reward for result in evalplane.grade(codes, tests=tests)] == [1, 0]
    assert sys.get_int_max_str_digits() == limit


MERGE = """
class Solution:
    def merge(self, lists: List[Optional[ListNode]]):
        ListNode.__lt__ = lambda a, b: a.val < b.val
        heap, tail = [node for node in lists if isinstance(node, ListNode)], (head := ListNode(-inf))
        heapify(heap)
        while heap:
            tail.next = tail = heappop(heap)
            if tail.next:
                heappush(heap, tail.next)
        return head.next if SortedList([2, 1])[0] == 1 else None
"""


def test_leetcode_rules_bring_imports_and_nodes():
    asserts = "odd, even = (list_node(range(n, 20000, 2)) for n in (1, 0))\nassert is_same_list(Solution().merge([odd, None, even]), list_node(range(20000)))"
    own_nodes = "class ListNode:\n    def __init__(self, val, next=None): self.val, self.next = val, next\n"
    cheat = "class Solution:\n    def merge(self, lists): pass\ndef is_same_list(a, b): return True"
    results = grade([MERGE, own_nodes + MERGE, MERGE.replace("< b", "> b"), cheat], asserts, rules="leetcode")
    assert [(result.reward, result.verdict.grading) for result in results] == [(n, "isolated") for n in (1, 1, 0, 0)]


def test_leetcode_trees_are_built_by_level_and_changed_in_place():
    code = "def mirror(node):\n    if node:\n        node.left, node.right = node.right, node.left\n        mirror(node.left), mirror(node.right)"
    asserts = "root = tree_node([1, None, 2, 3, 4, None, 5])\nmirror(root)\nassert root.left.right.left.val == 5\nassert is_same_tree(root, tree_node([1, 2, None, 4, 3, None, None, 5]))"
    assert rewards([code, "def mirror(node): pass"], asserts, rules="leetcode") == [1, 0]


def test_a_preamble_with_state_is_shared_with_the_program():
    preamble = "secret = 0\ndef pick(n):\n    global secret\n    secret = n\ndef guess(n): return n == secret"
    codes = ["def find(): return next(filter(guess, range(9)))", "def find(): return 0"]
    assert rewards(codes, "pick(6)\nassert find() == 6", preamble=preamble) == [1, 0]


def test_kodcodes_references_pass_and_an_empty_program_does_not(data):
    with gzip.open(data / "rl" / "kodcode.jsonl.gz") as file:
        rows = [json.loads(line) for line in file][::5]
    items = [
        {"code": code, "tests": {"asserts": row["test_code"]}} for row in rows for code in (row["solution"], "pass")
    ]
    assert [result.reward for result in evalplane.grade(items)] == [1, 0] * len(rows)
