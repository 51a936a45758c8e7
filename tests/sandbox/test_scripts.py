"""Programs that read their standard input, and inputs that are fed one by one, in a real box."""

import asyncio
import time
from contextlib import aclosing

import pytest

from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Program, Script
from evalplane.sandbox.pool import BoxPool
from evalplane.sandbox.runner import Usage
from tests.sandbox.test_sandbox import SEARCH_OWN_MEMORY

MIB = 1 << 20


@pytest.fixture(scope="module")
def judge(tier):
    """Gives what each test printed, and last the status and reason of a failure."""
    with asyncio.Runner() as loop:
        pool = BoxPool(tier, 1)

        async def execute(program, cases):
            async with pool.runner() as runner, aclosing(runner.execute(program, cases, Usage())) as batches:
                return [outcome async for batch in batches for outcome in batch]

        def run(program, inputs=(b"",), seconds=10.0, total=60.0, feed=None, **limits):
            fetch = dict.fromkeys(range(len(inputs)), 8 * MIB)
            cases = Cases(feed or inputs.__getitem__, [seconds] * len(inputs), 1, total, Limits(**limits), fetch=fetch)
            program = Script(program) if isinstance(program, str) else program
            outcomes = loop.run(execute(program, cases))
            return [
                (outcome.status, outcome.reason) if isinstance(outcome, Failure) else outcome.value()
                for outcome in outcomes
            ]

        yield run
        loop.run(pool.close())


ECHOES = {
    "input": "print(input())",
    "iteration": "for line in sys.stdin: print(line, end='')",
    "buffers": "sys.stdout.buffer.write(sys.stdin.buffer.read())",
    "buffer lines": "sys.stdout.buffer.write(sys.stdin.buffer.readline() + sys.stdin.buffer.readline())",
    "open(0)": "print(open(0).read(), end='')",
    "by size": "os.write(1, os.read(0, os.fstat(0).st_size))",
    "mapped": "import mmap\nos.write(1, mmap.mmap(0, 0, prot=mmap.PROT_READ)[:])",
    "devices": "open('/dev/stdout', 'w').write(open('/dev/stdin').read())",
    "never closed": "out = open(1, 'w')\nout.write(sys.stdin.read())",
    "closed": "with sys.stdout: print(input())",
    "replaced": "import io\nsys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint(input())",
    "main guard": "def f():\n    global x\n    x = input()\nif __name__ == '__main__':\n    f()\n    print(x)",
    "thread": "import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.01), print(input()))).start()",
    "atexit": "import atexit\natexit.register(print, input())",
    "destructor": "class Out:\n    def __del__(self): print(text)\ntext = input()\nout = Out()",
    "sys.exit": "print(input())\nsys.exit()\nprint('more')",
    "exit": "print(input())\nexit(0)",
    "os._exit": "print(input(), flush=True)\nos._exit(0)",
    "stderr": "print('noise', file=sys.stderr)\nprint(input())",
    "pool": "import multiprocessing\ndef f(x): return x\nwith multiprocessing.Pool(1) as p: print(*p.map(f, [input()]))",
    "deep": "import functools\nsys.setrecursionlimit(10**6)\n@functools.cache\ndef f(n): return f(n - 1) if n else input()\nprint(f(100_000))",
    "deep thread": "import threading\nsys.setrecursionlimit(10**6)\nthreading.stack_size(1 << 28)\nf = lambda n: f(n - 1) if n else print(input())\nthreading.Thread(target=f, args=[100_000]).start()",
}


@pytest.mark.parametrize("name", ECHOES)
def test_a_program_reads_prints_and_ends_as_on_a_judge(judge, name):
    inputs = [b"a longer line\n", "é\n".encode()]
    assert judge("import os, sys\n" + ECHOES[name], inputs) == inputs


def test_large_and_many_inputs_and_outputs_arrive_whole_and_in_order(judge):
    inputs = [b"", bytes(range(256)) * 12_000, *(b"%d" % n for n in range(100)), b"x" * MIB]
    assert judge("import os, sys\n" + ECHOES["buffers"], inputs) == inputs


@pytest.mark.parametrize(
    ("source", "status", "reason"),
    [
        ("print(", "compile_error", "SyntaxError: '(' was never closed (line 1)"),
        ("print(1)\n1 / 0", "test_failure", "ZeroDivisionError: division by zero (line 2)"),
        ("input()", "test_failure", "EOFError: EOF when reading a line (line 1)"),
        ("exit(3)", "test_failure", "exited with code 3"),
        ("exit('no')", "test_failure", "exited with code 1"),
        ("import ctypes\nctypes.string_at(0)", "test_failure", "crashed, or was ended by signal 11"),
        ("import os\nos.kill(os.getpid(), 9)", "test_failure", "crashed, or was ended by signal 9"),
        ("import os\nos.write(0, b'x')", "test_failure", "PermissionError: [Errno 1] Operation not permitted (line 2)"),
        ("bytearray(300 << 20)", "oom", "over the memory limit of 256 MiB"),
        ("import ctypes\nctypes.CDLL(None).unshare(0)", "policy_violation", "made a forbidden system call"),
        ("for _ in range(999): print('x' * 9999)", "policy_violation", "over the output limit of 1 MiB"),
        ("open('big', 'wb').write(bytes(2 << 20))", "policy_violation", "over the disk limit"),
        ("import time\nwhile time.process_time() < 5: pass", "timeout", "over the time limit of 0.3 s"),
        ("import time\ntime.sleep(5)", "timeout", "over the time limit of 0.3 s"),
    ],
    ids=range(14),
)
def test_why_a_script_stopped(judge, source, status, reason):
    assert judge(source, [b""] * 2, seconds=0.3, memory=256 * MIB, output=MIB, disk=MIB) == [(status, reason)]


def test_the_output_limit_is_exact_and_for_each_test(judge):
    *printed, last = judge("print(end='x' * int(input()))", [b"999", b"1000", b"1001"], output=1000)
    assert (list(map(len, printed)), last[0]) == ([999, 1000], Status.POLICY_VIOLATION)


def test_nothing_of_one_test_reaches_the_next(judge):
    source = """
import math, os, random, time
print(math.pi, os.listdir("/tmp"), sum(name.isdigit() for name in os.listdir("/proc")), random.random(), flush=True)
math.pi = 3
os.makedirs("a/b")
os.chmod("a", 0)
if not os.fork():
    os.setsid()
    time.sleep(20)
"""
    assert judge(source, [b""] * 3, processes=2) == [b"3.141592653589793 [] 2 0.8444218515250481\n"] * 3


def test_an_earlier_trials_inputs_and_outputs_are_not_in_the_memory_that_a_job_inherits(judge):
    search = "def f():\n" + "".join(f"    {line}\n" for line in SEARCH_OWN_MEMORY.splitlines()) + "print(f())"
    assert judge("print(input())", [b"needle-123456789" * 100] * 3)[0].startswith(b"needle")
    assert judge(search) == [b"False\n"]
    assert judge("kept = input()\n" + search, [b"needle-123456789"]) == [b"True\n"]


def test_a_box_serves_on_after_a_program_that_left_its_inputs_unread(judge):
    assert judge("exit(1)", [b"", bytes(6 * MIB), b""]) == [(Status.TEST_FAILURE, "exited with code 1")]
    assert judge("print(1)") == [b"1\n"]


@pytest.mark.parametrize("program", [Script("print(input())"), Program("f = str", "f")], ids=["script", "function"])
def test_waiting_for_a_stalled_worker_is_not_charged(judge, program):
    def feed(case):
        time.sleep(1.3 * (case == 2))
        return b" " * MIB + b"1"

    assert [int(output) for output in judge(program, [b""] * 3, seconds=0.1, total=0.1, feed=feed)] == [1] * 3


def test_one_instance_takes_all_calls_after_the_preamble(judge):
    source = "from __future__ import annotations\nclass S:\n    n = 0\n    def f(self, a, b):\n        self.n += a + b\n        return self.n, floor(1.5)"
    program = Program(source, "f", "list", "from math import floor", "S")
    assert judge(program, [b"1\n2", b"3\r\n4\n\n"]) == [[3, 1], [10, 1]]
    assert judge(Program(source, "g", owner="S")) == [(Status.TEST_FAILURE, "the program does not define S.g")]
