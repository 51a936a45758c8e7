import ast
import contextlib
import decimal
import io
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.grading.extraction.program import Target, extract_program

PROMPT = 'from typing import List\n\ndef two():\n    return 2\n\ndef f(x: int) -> int:\n    """Double x."""\n'
CODE = "def f(x):\n    return 2 * x"

GUARDED = "def f(x):\n    if x < 0:\n        return 0\n    y = 2 * x\n    return y"
WITH_HELPER = "def g(x):\n    return 2 * x\ndef f(x):\n    return g(x)"


def fenced(*blocks, between="Then:"):
    return f"\n{between}\n".join(f"```python\n{block}\n```" for block in blocks)


REPLIES = {
    "bare": CODE,
    "prose around bare code": f"Sure, here's the code:\n\n{CODE}\n\nIt's simple, isn't it?",
    "fence": f"Here:\n```python\n{CODE}\n```\nDone.",
    "language on its own line": f"```\npython\n{CODE}\n```",
    "tildes and crlf": f"~~~py\n{CODE}\n~~~".replace("\n", "\r\n"),
    "unclosed fence": f"```python\n{CODE}\n\nassert f(",
    "only a closing fence": f"{CODE}\n```\nThis doubles x.",
    "fence after prose": f"Here it is: ```python\n{CODE}```",
    "indented fence": "1. Code:\n   ```python\n   def f(x):\n       return 2 * x\n   ```",
    "usage examples": f"```python\n{CODE}\nr = f(1); print(r)\nassert f(1) == 3\nif __name__ == '__main__':\n    input()\n```",
    "usage block": f"```bash\npip install x\n```\n```python\n{CODE}\n```\n```python\nimport pytest\nprint(f(2))\n```",
    "corrected later": f"```python\ndef f(x):\n    return x\n```\nOops:\n```python\n{CODE}\n```",
    "signature repeated later": f"```python\n{CODE}\n```\nFor:\n```python\ndef f(x):\n    ...\n```",
    "thinking": f"<think>\n```python\ndef f(x):\n    return 0\n```\n</think>\n{CODE}",
    "helper in another block": "```python\ndef g(x):\n    return x + x\n```\n```python\ndef f(x):\n    return g(x)\n```",
    "the prompt's helper and import": "def f(x: List[int]):\n    return two() * x",
    "decorator": "import functools\n@functools.cache\ndef f(x):\n    return 2 * x",
    "table": "T = {}\nfor i in range(30):\n    T[i] = 2 * i\nL = []\nL.append(0)\ndef f(x):\n    return T[x] + L[0]",
    "helper without return": "def put(l, x):\n    l.append(x)\ndef f(x):\n    l = [x]\n    put(l, x)\n    return sum(l)",
    "nested function, then a print": "def f(x):\n    def factorial(n):\n        return n\n    return 2 * x\nprint(f(1))",
    "future import": "from __future__ import annotations\ndef f(x: Missing):\n    return two() * x",
    "lambda": "```\nf = lambda x: 2 * x\n```",
    "body only": "```python\n    return 2 * x\n```",
    "body without indent": "```python\ny = 2 * x\nreturn y\n```",
    "explained step by step": "```python\ndef f(x):\n    y = 2 * x\n    return y\n```\n1. Double:\n```python\ny = 2 * x\n```",
    "signature and first line again": "```python\ndef f(x):\n    y = 2 * x\n    return y\n```\n```python\ndef f(x):\n    y = 2 * x\n```",
    "example that rebinds the name": f"```python\n{CODE}\n```\n```python\nfrom my_module import *\nf = f(1)\n```",
    "example that hides a builtin": "def f(x):\n    return sum([x, x])\nsum = 3\nprint(f(sum))",
    "statement on a dropped one": "def f(x):\n    return 2 * x\nr = f(None)\nn = r + 1",
    "function attribute": "def f(x):\n    return f.factor * x\nf.factor = 2",
    "global": "calls = 0\ndef f(x):\n    global calls\n    calls += 1\n    return 2 * x",
    "body, then a closing fence": "    return 2 * x\n```\nThis doubles x.",
    "code on the fence's line": f"```{CODE}```",
    "html": f"<code>{CODE}</code>",
    "special token": f"{CODE}<|im_end|>",
    "colour codes": f"\x1b[32m{CODE}\x1b[0m",
    "fence inside a docstring": '```python\ndef f(x):\n    """Use:\n    ```\n    f(1)\n    ```\n    """\n    return 2 * x\n```',
    "wrong, then right in one block": f"```python\ndef f(x):\n    return x\n\n# Corrected:\n{CODE}\n```",
    "table filled by a call": "T = {}\ndef fill():\n    T['k'] = 2\nfill()\ndef f(x):\n    return T['k'] * x",
    "table filled by a call in an assert": "T = []\ndef fill():\n    T.append(2)\n    return True\nassert fill()\ndef f(x):\n    return T[0] * x",
    "table filled in another block": "```python\nT = {}\ndef fill():\n    T['k'] = 2\nfill()\n```\n```python\ndef f(x):\n    return T['k'] * x\n```",
    "cache warmed by the function": "from functools import cache\n@cache\ndef f(x):\n    return x and f(x - 1) + 2 + 0 * WARM[x - 1]\nWARM = [0] * 30\nfor i in range(30):\n    f(i)",
    "value made by the function": "K = 1\ndef f(x):\n    return K * x\nK = f(2)",
    "wrapped afterwards": "def f(x):\n    return x\ng = f\nf = lambda x: 2 * g(x)",
    "decimal precision": "from decimal import Decimal, localcontext, setcontext, Context\nsetcontext(Context(prec=70))\ndef f(x):\n    return int(Decimal(x) * 2 + 10**60) - 10**60",
    "example in a function": f"{CODE}\ndef test():\n    assert f(1) == 3\ntest()",
    "example with its own import": f"import no_such_module\n{CODE}\nno_such_module.show(f(1))",
    "example that reads": f"{CODE}\nn = int(input())\nprint(f(n))",
    "example that does not parse": f"```python\n{CODE}\nprint f(1)\n```",
    "examples as a session": f"```python\n{CODE}\n\n>>> f(2)\n4\n```",
    "prose in the fence": f"```python\n{CODE}\n\nThis doubles the number.\n```",
    "closing fence, prose and an example": f"{CODE}\n```\nFor example:\n```\nprint(f(1))\n```",
    "body that lost its first indent": "if x:\n        return 2 * x\n    return 0",
    "body by five spaces": "     if x:\n         return 2 * x\n     return 0\n",
    "body by tabs": "\tif x:\n\t\treturn 2 * x\n\treturn 0\n",
    "first line by three spaces": "   if x:\n        return 2 * x\n    return 0\n",
    "body with a nested helper first": "```python\ndef go(y):\n    return 2 * y\nreturn go(x)\n```",
    "body with a string of two lines": "```python\ns = '''a\nb'''\nreturn (len(s) - 1) * x\n```",
    "body, then a helper": "    return g(x)\n\ndef g(x):\n    return 2 * x\n",
    "marker, then another document": f"{CODE}<|endoftext|>def f(x):\n    return 0\n",
    "marker in a string": "def f(x):\n    return len('a</s>b<|im_end|>'.split('</s>')) * x",
    "header before the answer": f"<|im_start|>assistant\n{CODE}<|im_end|>",
    "byte order mark": f"\ufeff{CODE}",
    "first lines quoted": fenced(GUARDED, "def f(x):\n    if x < 0:  # the guard\n        return 0"),
    "quoted with lines left out": fenced(GUARDED, "def f(x):\n    # ... as above\n    return y"),
    "shorter correction with dots in a comment": fenced(GUARDED.replace("2 *", "3 *"), f"{CODE}\n# ... and so on"),
    "helper corrected": fenced(WITH_HELPER.replace("2 *", "3 *"), "def g(x):\n    return 2 * x", between="Fixed:"),
    "helper simplified": fenced(WITH_HELPER, "def g(x):\n    return twice(x)", between="In short:"),
    "pseudocode afterwards": f"{fenced(CODE)}\n```\ndef f(x):\n    return twice the x\n```",
    "draft with an open docstring": fenced('def f(x):\n    """Oops', 'def f(x):\n    """Double."""\n    return 2 * x'),
    "example data from a file": f"{CODE}\ntext = open('missing.txt').read()\nn = len(text)\nprint(f(n))",
    "example data of an unknown class": f"{CODE}\nroot = Node(1)\nroot.left = Node(2)\nprint(f(root))",
    "example data whose making is set-up": "T = [2, 3]\ndef f(x):\n    return T[-1] * x\nn = T.pop()\nprint(f(n))",
    "example loop that hides a builtin": "def f(x):\n    return sum([x, x])\nfor sum in [1]:\n    assert f(1) == sum",
    "table passed to what fills it": "T = [1]\ndef f(x):\n    return T[-1] * x\ndef fill(t):\n    t.append(f(2))\nfill(T)",
    "cache in a default": "def f(x, m={0: 0}):\n    m[x] = x and m[x - 1] + 2\n    return m[x]\nfor i in range(30):\n    f(i)",
    "example with a placeholder": fenced(f"{CODE}\nresult = f(<your number>)"),
    "cut off in a later docstring": f'```python\n{CODE}\ndef test():\n    """Tests that\nall is',
    "cut off after a decorator": f"```python\n{CODE}\n@mark\ndef test(",
    "cut off in a list": f"```python\n{CODE}\ntests = [\n(1, 2),\n(2,",
    "bare code, then nested bullets": f"{CODE}\n\n## Notes\n\n  - doubles x\n",
    "bare code, then a formula": f"{CODE}\n\n$$y = 2x$$",
    "prose that starts with a keyword": f"with this approach we're done:\n\n{CODE}",
    "Chinese prose": f"代码如下\n{CODE}\n\n这个函数返回x的两倍。时间复杂度为O(1)",
    "fence inside a Markdown fence": f"````markdown\n{fenced(CODE)}\n````",
    "draft before a solution tag": f"{fenced('def f(x): return x')}<|begin_of_solution|>\n{fenced(CODE)}",
    **{f"fence named {name}": f"```{name}\n{CODE}\n```" for name in ("text", "code", "python3.11")},
    **{
        f"marker {marker}": CODE + marker
        for marker in ("<｜end▁of▁sentence｜>", "<eos>", "</s>", "<|eot_id|>", "<end_of_turn>", "<|EOT|>", "<file_sep>")
    },
}
WRONG = "def f(x):\n    return 3 * x"
FAILING = {
    "right, then wrong in one block": f"```python\n{CODE}\n\n# Shorter:\n{WRONG}\n```",
    "right, then wrong in the next block": f"```python\n{CODE}\n```\nOr:\n```python\n{WRONG}\n```",
    "right, then broken in the next block": f"```python\n{CODE}\n```\nOr:\n```python\ndef f(x)\n    return 2 * x\n```",
    "a helper defined again": "def g(x):\n    return 2 * x\ndef f(x):\n    return g(x)\ndef g(x):\n    return x",
    "a constant set again": "K = 2\ndef f(x):\n    return K * x\nK = 3",
    "broken, then wrong in one open block": f"```python\n{CODE}\nx = = 1\n{WRONG}",
    "set-up that does not parse": fenced(f"{CODE}\nLIMIT = 1 +"),
    "an import that fails": f"import no_such_module\n{CODE}",
    "set-up that raises": f"{CODE}\nLIMIT = 1 // 0",
    "a syntax error in a helper": f"```python\n{CODE}\ndef g(x)\n    return x\n```",
    "cut off inside the function": "```python\ndef f(x):\n    if x:\n        return 2 * x\n    return g(",
    "only in unclosed reasoning": f"<think>\n```python\n{CODE}\n```\nBut wait",
    "only in reasoning": f"<think>\n```python\n{CODE}\n```\n</think>I give up.",
    "after the end marker": f"{WRONG}<|endoftext|>\n{CODE}",
}
ADD = "a, b = map(int, input().split())\nprint(a + b)"
SCRIPTS = {
    "bare": ADD,
    "only a closing fence": f"{ADD}\n```",
    "closing fence, then prose": f"{ADD}\n```\nThat solves it in a few steps.",
    "a stray third fence": f"```python\n{ADD}\n```\n```",
    "never closed": f"Sure.\n```python\n{ADD}\n",
    "prose, code, prose": f"This is my answer.\n\n{ADD}\n\nIt runs quickly on all inputs.",
    "headings and lists": f"**Idea**\n- add them\n1. Read\n\nCode:\n{ADD}\n\nDone",
    "fence in a docstring": f'```python\ndef note():\n    """Input:\n```\n3 4\n```\n    """\n{ADD}\n```',
    "then its output": f"```python\n{ADD}\n```\nIt prints:\n```\n7\n```",
    "then a line explained": f"```python\n{ADD}\n```\nFirst:\n```python\na, b = map(int, input().split())\n```",
    "then another language": f"```python\n{ADD}\n```\n```cpp\nint main() {{ print(input()); }}\n```",
    "after a draft": f"```python\nprint(input())\n```\nNo:\n```python\n{ADD}\n```",
    "helper in a draft": "```python\ndef add(a, b):\n    return a + b\nprint(add(1, int(input())))\n```\n```python\nprint(add(*map(int, input().split())))\n```",
    "started by a later block": "```python\ndef main():\n    print(sum(map(int, input().split())))\n```\n```python\nif __name__ == '__main__':\n    main()\n```",
    "in steps": "```python\na, b = map(int, input().split())\n```\nThen:\n```python\nprint(a + b)\n```",
    "part of a loop quoted": fenced(
        "for _ in [1]:\n    a, b = map(int, input().split())\n    if a < 0:\n        print(0)\n        break\n    print(a + b)",
        "a, b = map(int, input().split())\nif a < 0:\n    print(0)",
    ),
    "loop removed by a correction": fenced("for _ in [1, 2]:\n    " + ADD.replace("\n", "\n    "), ADD),
    "one function corrected": fenced(
        "def main():\n    print(input())\nmain()",
        "def main():\n    print(sum(map(int, input().split())))",
        between="Replace it with:",
    ),
    "then a test with its own input": fenced(ADD, "import io, sys\nsys.stdin = io.StringIO('1 2')\nprint('ok')"),
    "reads inside an f-string": fenced("print(input())", "print(f'{sum(map(int, input().split()))}')"),
    "capitals inside brackets": "A, B = map(int, input().split())\nprint(sum([\nA,\nB\n]))\n```\nDone.",
    "prose that quotes code": f"{fenced('print(7)')}\nprint(input()) would be wrong",
    "end marker": f"{ADD}<｜end▁of▁sentence｜>",
}


def extract(reply, **options):
    return extract_program(reply, Target(frozenset({"f"}), PROMPT), **options)


def doubles(code, capsys):
    namespace = {}
    with decimal.localcontext():
        exec(code, namespace)
        return namespace["f"](21) == 42 and capsys.readouterr().out == ""


@pytest.mark.parametrize("name", REPLIES)
def test_the_program_is_found(name, capsys):
    assert doubles(extract(REPLIES[name]), capsys)


@pytest.mark.parametrize("name", FAILING)
def test_what_fails_in_python_still_fails(name, capsys):
    code, is_right = extract(FAILING[name]), False
    with contextlib.suppress(SyntaxError, ImportError, ZeroDivisionError, KeyError):
        is_right = doubles(code, capsys)
    assert not is_right


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_is_found(name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("3 4\n"))
    exec(extract_program(SCRIPTS[name], Target()), {"__name__": "__main__"})
    assert capsys.readouterr().out == "7\n"


def test_a_method_keeps_its_class_and_loses_its_examples():
    program = "class Solution:\n    def f(self, x):\n        return K * x\nK = 2"
    reply = f"```python\n{program}\nsolver = Solution()\nprint(solver.f(None))\n```"
    assert extract_program(reply, Target(frozenset({"f"}))) == program


SOLUTION = "class Solution:\n    def f(self, x):\n        if x < 0:\n            return 0\n        return 2 * x"


@pytest.mark.parametrize(
    "reply",
    [
        fenced(SOLUTION, "def f(self, x):\n    return 2 * x"),
        fenced(SOLUTION, SOLUTION.rpartition("\n")[0]),
        fenced(SOLUTION.replace("2 *", "3 *"), "    def f(self, x):\n        return 2 * x", between="The fix:"),
    ],
)
def test_a_method_that_is_shown_again_stays_in_its_class(reply):
    namespace = {}
    exec(extract_program(reply, Target(frozenset({"f"}))), namespace)
    assert namespace["Solution"]().f(21) == 42


IN_PLACE = "def f(a):\n    b = a[::-1]\n    a[:] = b"


@pytest.mark.parametrize(
    "reply",
    [
        fenced("def f(a):\n    return a[::-1]", IN_PLACE),
        fenced(IN_PLACE, "def f(a):\n    b = a[::-1]"),
        f"def f(a):\n    return a\nThat is wrong, so:\n{fenced(IN_PLACE)}",
    ],
)
def test_a_function_that_works_in_place_needs_no_return(reply):
    assert extract_program(reply, Target(frozenset({"f"}))) == IN_PLACE


def test_functions_that_the_tests_call_may_stand_in_separate_blocks():
    reply = "```python\ndef f():\n    return 1\n```\n```python\ndef g():\n    return 2\n```"
    namespace = {}
    exec(extract_program(reply, Target(frozenset({"assert", "f", "g"}))), namespace)
    assert (namespace["f"](), namespace["g"]()) == (1, 2)


@pytest.mark.parametrize(
    "completion",
    [
        "    return 2 * x\n\nprint(f(1))\ndef g(",
        "    return 2 * x\n```\nText.",
        '    return 2 * x\n\ndef f(x):\n    """Double x."""\n',
        '    return 2 * x\n\n"""\nWrite a function\nthat',
        "    return 2 * x\n\n// in JavaScript\nfunction f(x) {\n  return x;\n}\n",
        "    return 2 * x\n\nAnother way:\n```python\ndef f(x):\n    return x\n```",
        "if x:\n        return 2 * x\n    return 0",
        f"```python\n{CODE}\n```",
        CODE,
    ],
)
def test_a_completion_continues_the_prompt(completion, capsys):
    assert doubles(extract(completion, continues_prompt=True), capsys)


def test_without_an_implementation_nothing_is_invented():
    assert extract("I cannot help with that.") == ""
    assert extract("```python\ndef f(x)\n    return x\n```") == "def f(x)\n    return x"
    assert extract("def g(x):\n    return x") == "def g(x):\n    return x"


STATEMENTS = [
    "def f(x):\n    return K * x + sum(L) + g(x)",
    "def f(x):\n    return x - K",
    "def g(x):\n    return len(L)",
    "def g(x):\n    return K",
    "def grow():\n    L.append(K)",
    "def double():\n    global K\n    K *= 2",
    "grow()",
    "double()",
    "K = 3",
    "K += 1",
    "K = f(1)",
    "L = [5]",
    "L.append(f(0))",
    "L[:] = [g(1)]; print(f(2))",
    "M = L\nM.append(7)",
    "M = L\nM.append(f(1))",
    "M = f(1)\nK = M",
    "for i in range(2):\n    L.append(i)",
    "print(f(3))",
    "f = (lambda inner: lambda x: inner(x) + 1)(f)",
    "# a comment with ``` in it",
    'S = """\n```\nThis is text.\n</s>\n"""',
]
START = "K, L = 1, []\ndef grow(): pass\ndef double(): pass\ndef g(x): return 0\ndef f(x): return 0\n"


def behaviour(code):
    namespace = {}
    with contextlib.redirect_stdout(io.StringIO()):
        exec(code, namespace)
    return [namespace["f"](x) for x in range(3)]


@given(st.lists(st.sampled_from(STATEMENTS), max_size=10), st.sampled_from(["{}", "Here:\n```python\n{}\n```\nDone."]))
def test_extraction_never_changes_what_a_program_does(statements, reply):
    program = START + "\n".join(statements)
    assert behaviour(extract(reply.format(program))) == behaviour(program)


PIECES = ["```", "```python", "~~~", "\n", "\r", "    ", "\f", "def f(x):", "return x", "(", '"""', "é;", "\0", "\ud800", "@", "</s>", "print(f(1))", "'", "#"]  # fmt: skip


@given(st.lists(st.sampled_from(PIECES)).map("".join), st.booleans())
def test_any_text_gives_some_text(reply, continues):
    assert isinstance(extract(reply, continues_prompt=continues), str)
    assert isinstance(extract_program(reply, Target()), str)


@pytest.mark.parametrize(
    "noise", ["not code at all\n" * 60_000, "(" * 100_000, "x = " + "-" * 100_000 + "1"], ids=range(3)
)
def test_long_noise_after_the_code_does_not_lose_it(noise, capsys):
    assert doubles(extract(f"{CODE}\n{noise}"), capsys)


@pytest.mark.parametrize("target", [Target(frozenset("f"), PROMPT), Target()])
def test_the_work_grows_in_step_with_a_reply_of_chained_blocks(target):
    def count_calls(blocks):
        reply = "".join(f"```python\ndef g{n}(x):\n    return g{n + 1}(x)\n```\n" for n in range(blocks))
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            extract_program(f"{reply}```python\ndef f(x):\n    return g0(x)\nprint(f(input()))\n```", target)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert count_calls(2000) < 11 * count_calls(200)


def test_no_cut_of_a_broken_reply_is_parsed_twice(monkeypatch):
    parsed, parse = [], ast.parse
    monkeypatch.setattr(ast, "parse", lambda source: parsed.append(source) or parse(source))
    reply = "```\n" + "again\n" * 500 + "def g(x):\n    y = (float('inf')\n    return y\n```"
    extract_program(reply, Target(frozenset("f"), PROMPT), continues_prompt=True)
    long_ones = [source for source in parsed if "again" in source]
    assert long_ones and len(long_ones) == len(set(long_ones))
