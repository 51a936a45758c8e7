"""Programs that work in plain Python work in a box: as scripts and as functions, on each tier."""

import asyncio
import random
import subprocess
import textwrap
from contextlib import aclosing

import pytest

from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Program, Script, pack_inputs
from evalplane.sandbox.pool import BoxPool
from evalplane.sandbox.runner import Usage, modules_to_preload
from tests.sandbox.test_every_tier import working_tier

# Each defines `f`, which gives 7.
PROGRAMS = {
    "raised limits": """
        import functools, resource, sys
        resource.setrlimit(resource.RLIMIT_STACK, (1 << 29, -1))
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        sys.setrecursionlimit(10 ** 6)
        depth = functools.cache(lambda n: n and 1 + depth(n - 1))
        def f(): return depth(150_000) - 149_993
    """,
    "a thread's stack": """
        import functools, sys, threading
        sys.setrecursionlimit(10 ** 6)
        depth = functools.cache(lambda n: n and 1 + depth(n - 1))
        def f():
            threading.stack_size(1 << 29)
            thread = threading.Thread(target=depth, args=[150_000])
            thread.start(), thread.join()
            return depth(150_000) - 149_993
    """,
    "pools": """
        import concurrent.futures, multiprocessing
        class Number(int): pass
        def double(x):
            with concurrent.futures.ThreadPoolExecutor() as threads:
                return Number(threads.submit(lambda: 2 * x).result())
        def f():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                total = pool.apply(double, [Number(1)])
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
                total += pool.submit(double, 1).result()
            with concurrent.futures.ProcessPoolExecutor() as pool:
                return total + sum(pool.map(abs, [-1, -2]))
    """,
    "shared state": """
        import multiprocessing
        from multiprocessing import shared_memory
        def work(value, items, name):
            with value.get_lock():
                value.value += 1
            items.append(2)
            memory = shared_memory.SharedMemory(name)
            memory.buf[0] = 4
        def f():
            spawn, memory = multiprocessing.get_context("spawn"), shared_memory.SharedMemory(create=True, size=1)
            with multiprocessing.Manager() as manager:
                value, items = spawn.Value("i", 0), manager.list()
                child = spawn.Process(target=work, args=(value, items, memory.name))
                child.start(), child.join()
                memory.unlink()
                return value.value + items[0] + memory.buf[0]
    """,
    "long integers": f"""
        import json
        def f(): return int(str(10 ** 5000)) - json.loads("{"9" * 5000}") + {"1" * 5000} % 10 + 5
    """,
    "its own file": """
        import os
        def f():
            with open(__file__) as file:
                return 7 * (os.path.isabs(__file__) and "def f():" in file.read())
    """,
    "its own source": """
        import dataclasses, doctest, inspect, pickle, sys, traceback
        @dataclasses.dataclass
        class Point:
            '''
            >>> Point(1)
            Point(x=1)
            '''
            x: "int"
        def f():
            assert inspect.getsource(f).startswith("def f") and "class Point" in inspect.getsource(Point)
            assert "format_stack" in traceback.format_stack()[-1]
            assert tuple(doctest.testmod(sys.modules[__name__])) == (0, 1)
            return pickle.loads(pickle.dumps(Point(7))).x
    """,
    "a path in /tmp": """
        import glob, os, pathlib, shutil
        def f():
            folder = pathlib.Path("/tmp/evalplane-plain-python-test/inner")
            folder.mkdir(parents=True)
            with open(file=f"{folder}/a", mode="w") as file:
                file.write("70")
            os.truncate(folder / "a", 1)
            assert open.__name__ == "open"
            os.rename(folder / "a", folder / "b")
            value = pathlib.Path(shutil.copy2(*glob.glob(f"{folder}/*"), folder / "c")).read_text()
            shutil.rmtree(folder.parent)
            return int(value) + folder.exists()
    """,
    "the standard library": """
        import datetime, getpass, locale, logging, mmap, os, platform, shutil, signal, sqlite3, ssl, tempfile, uuid, zoneinfo
        def f():
            with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as file:
                shutil.copy2(file.name, folder)
                sqlite3.connect(f"{folder}/db").execute("create table t (x)")
            signal.signal(signal.SIGALRM, lambda *_: None), signal.alarm(0), locale.setlocale(locale.LC_ALL, "")
            getpass.getuser(), uuid.uuid1(), uuid.uuid4(), platform.platform(), logging.warning("unseen")
            return datetime.datetime(2024, 1, 1, tzinfo=zoneinfo.ZoneInfo("Asia/Bangkok")).utcoffset().seconds // 3600
    """,
}
AS_MAIN = "if __name__ == '__main__':\n    print(f())\n"


def source(name):
    return textwrap.dedent(PROGRAMS[name])


@pytest.fixture(
    scope="module",
    params=[
        "namespace",
        "restricted",
        *(pytest.param(name, marks=pytest.mark.long) for name in ("container", "gvisor")),
    ],
)
def run(request):
    """Gives each call's value, and last the reason of a failure."""
    with asyncio.Runner() as loop:
        pool = BoxPool(working_tier(request, request.param), 1)

        async def execute(program, inputs, seconds=30.0, total=60.0):
            given = inputs.__getitem__ if isinstance(inputs[0], bytes) else pack_inputs(inputs)
            cases = Cases(given, [seconds] * len(inputs), seconds, total, Limits())
            async with pool.runner() as runner, aclosing(runner.execute(program, cases, Usage())) as batches:
                outcomes = [outcome async for batch in batches for outcome in batch]
            return [outcome.reason if isinstance(outcome, Failure) else outcome.value() for outcome in outcomes]

        yield lambda *arguments, **named: loop.run(execute(*arguments, **named))
        loop.run(pool.close())


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_programs_work_in_plain_python(programs, tmp_path, name):
    (tmp_path / "main.py").write_text(source(name) + AS_MAIN)
    command = [programs.box_python().on_host, "-I", "-X", "int_max_str_digits=0", tmp_path / "main.py"]
    assert subprocess.run(command, capture_output=True, check=False).stdout == b"7\n"


@pytest.mark.parametrize("name", PROGRAMS)
def test_as_a_function_and_as_a_script(run, name):
    assert run(Program(source(name), "f"), [[]]) == [7]
    assert run(Script(source(name) + AS_MAIN), [b""]) == [b"7\n"]


def test_each_test_of_a_script_has_its_file_and_its_input(run):
    script = """
import atexit, sys
atexit.register(print, len(open(sys.argv[0]).read()) > 50, sys.stdin.buffer.raw.read(2), open(0).read())
open(sys.argv[0], "w").close()
"""
    assert run(Script(script), [b"abc", b"def"]) == [b"True b'ab' c\n", b"True b'de' f\n"]


def test_a_spawned_process_gets_the_preamble(run):
    script = """
import multiprocessing
def root(x): return isqrt(x)
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool: print(pool.apply(root, [49]))
"""
    assert run(Script(script, preamble="from math import *"), [b""]) == [b"7\n"]


def test_a_long_integer_goes_in_and_comes_out(run):
    assert run(Program("f = abs", "f"), [b"-1" + b"0" * 5000]) == [10**5000]


def test_random_numbers_are_the_same_in_each_run(run):
    first = random.Random(0).random()
    for imports in ("random", "random, networkx"):
        assert run(Program(f"import {imports}\nf = random.random", "f"), [[]]) == [first]
    assert run(Script("import random\nprint(random.random())"), [b"", b""]) == [b"%r\n" % first] * 2


def test_a_limit_cannot_be_raised(run):
    body = "import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))\nf = lambda: len(bytearray(5 << 30))"
    assert run(Program(body, "f"), [[]]) == ["over the memory limit of 4 GiB"]


def test_importing_the_default_packages_is_not_charged_to_a_test(run):
    body = """
def f():
    import networkx, more_itertools, pandas as pd, pytest, scipy
    from sortedcontainers import SortedList
    from sympy import factorint
    days = pd.Timestamp("2024-01-01", tz="Asia/Bangkok").utcoffset().seconds // 3600
    return list(SortedList([days, max(factorint(14)), round(scipy.stats.norm(7).mean())]))
"""
    assert run(Program(body, "f"), [[]], seconds=0.4, total=0.4) == [[7, 7, 7]]


def test_nor_is_it_charged_to_a_script(run):
    script = Script("import sympy\nprint(sympy.nextprime(int(input())))")
    assert run(script, [b"5", b"7"], seconds=0.2, total=0.2) == [b"7\n", b"11\n"]


def test_an_import_buys_a_program_no_time(run):
    """Its calls sleep, which costs no CPU time. So only the limit on the whole job can end it."""
    body = "import sortedcontainers, time\ndef f(): time.sleep(0.1)"
    assert run(Program(body, "f"), [[]] * 60, seconds=1.0, total=0.2)[-1] == "the tests together took more than 0.2 s"


def test_a_plain_program_loads_none_of_them(run):
    body = "import sys\ndef f(): return [name for name in ('numpy', 'sympy', 'multiprocessing') if name in sys.modules]"
    assert run(Program(body, "f"), [[]]) == [[]]


@pytest.mark.parametrize(
    ("text", "modules"),
    [
        ("import os, numpy as np, sympy.abc", ["numpy", "sympy.abc"]),
        ("def f():\n\tfrom scipy import (stats, signal as s)", ["scipy", "scipy.stats", "scipy.signal"]),
        (repr("x = 1\nif x:\n\tfrom sympy import *"), ["sympy"]),
        ("import numpy.f2py.__main__, numpyx  # do not import sympy", []),
    ],
)
def test_which_modules_are_imported_first(text, modules):
    assert modules_to_preload(Script(text)) == modules
