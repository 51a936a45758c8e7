"""What holds on each tier that this machine can run: hostile programs are contained, and honest ones are not."""

import asyncio
from contextlib import aclosing

import pytest

from evalplane.app.settings import Settings
from evalplane.app.tier_choice import make_tier, try_tier
from evalplane.domain.errors import StopRun
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, Program, Script, pack_inputs
from evalplane.sandbox.pool import BoxPool
from evalplane.sandbox.runner import Usage
from tests.sandbox.test_sandbox import SEARCH_OWN_MEMORY, function
from tests.sandbox.test_scripts import ECHOES

MIB = 1 << 20
NEEDS = {"container": "podman", "gvisor": "gvisor"}


def working_tier(request, name):
    request.getfixturevalue(NEEDS.get(name, "programs"))
    try:
        facts = try_tier(make_tier(name, Settings()), Limits())
    except StopRun as error:
        pytest.skip(str(error))
    if facts.proof.get("host_files") == "open" or facts.proof.get("other_processes") == "can be signalled":
        pytest.skip("needs a kernel with Landlock and seccomp listeners")
    return make_tier(name, Settings())


@pytest.fixture(scope="module", params=["restricted", "container", "gvisor"])
def run(request):
    """Gives each call's value, and last the status and reason of a failure. `namespace` has tests of its own."""
    with asyncio.Runner() as loop:
        pool = BoxPool(working_tier(request, request.param), 1)

        async def execute(program, cases):
            async with pool.runner() as runner, aclosing(runner.execute(program, cases, Usage())) as batches:
                return [outcome async for batch in batches for outcome in batch]

        def outcomes(program, inputs=((),), **limits):
            given = inputs.__getitem__ if isinstance(inputs[0], bytes) else pack_inputs(inputs)
            fetch = dict.fromkeys(range(len(inputs)), 8 * MIB)
            cases = Cases(given, [60.0] * len(inputs), 60, 600, Limits(**limits), fetch=fetch)
            found = loop.run(execute(Program(function(program), "f") if isinstance(program, str) else program, cases))
            return [
                (outcome.status, outcome.reason) if isinstance(outcome, Failure) else outcome.value()
                for outcome in found
            ]

        yield outcomes
        loop.run(pool.close())


def test_honest_programs_can_use_what_python_offers(run):
    body = """
import asyncio, multiprocessing, numpy, subprocess, tempfile, threading
async def one(): return 1
with multiprocessing.Pool(2) as pool: total = sum(pool.map(abs, [-1, -2]))
child = subprocess.Popen([sys.executable, "-ISc", "print(4, flush=True); input()"], stdin=-1, stdout=-1, start_new_session=True)
printed = int(child.stdout.readline())
os.killpg(child.pid, 9)
with tempfile.TemporaryDirectory() as folder, open(f"{folder}/script", "w") as file:
    os.fchmod(file.fileno(), 0o751)
    os.rename(file.name, "moved")
os.utime("moved", (5, 7))
assert os.path.getmtime("moved") == 7
release = threading.Event()
for _ in range(50): threading.Thread(target=release.wait).start()
release.set()
return asyncio.run(one()), total, printed, child.wait(), os.stat("moved").st_mode & 0o777, numpy.linalg.det(numpy.eye(2))
"""
    assert run(body) == [(1, 3, 4, -9, 0o751, 1.0)]


@pytest.mark.parametrize("name", ["input", "mapped", "devices", "thread", "pool", "deep", "deep thread"])
def test_a_script_reads_and_prints_as_on_a_judge(run, name):
    inputs = [b"a longer line\n", "é\n".encode()]
    assert run(Script("import os, sys\n" + ECHOES[name]), inputs) == inputs


def test_nothing_of_one_test_reaches_the_next(run):
    source = "import os, time\nprint(os.listdir(), flush=True)\nos.makedirs('a/b')\nos.fork() or (os.setsid(), time.sleep(20))"
    assert run(Script(source), [b""] * 4, processes=2) == [b"[]\n"] * 4


def test_results_of_any_size_arrive_in_order(run):
    sizes = [1, 30_000] * 40 + [2 * MIB, 1]
    assert run(Program("f = 'x'.__mul__", "f"), [[size] for size in sizes]) == ["x" * size for size in sizes]


def test_the_results_before_a_crash_arrive(run):
    program = Program("import ctypes\ndef f(x):\n    return x or ctypes.string_at(0)", "f")
    assert run(program, [[1], [2], [0]]) == [1, 2, ("test_failure", "crashed, or was ended by signal 11")]


def test_a_forked_copy_reports_nothing(run):
    assert run("if child := os.fork():\n    os.wait()\nreturn bool(child)", [()] * 2) == [True, True]


def test_a_forbidden_call_in_a_thread_ends_the_program(run):
    body = (
        "import ctypes, threading\nthreading.Thread(target=ctypes.CDLL(None).unshare, args=[0]).start()\ntime.sleep(20)"
    )
    assert run(body) == [("policy_violation", "made a forbidden system call")]


def test_memory_that_forked_processes_share_counts_once(run):
    body = "block = b'x' * (70 << 20)\nos.fork(); os.fork()\ntime.sleep(0.15)\nreturn 1"
    assert run(body, memory=256 * MIB) == [1]


def test_an_earlier_program_and_its_results_are_not_in_the_memory_that_a_job_inherits(run):
    assert run("text = 'needle-123456789' * 100\nprint(text)\nreturn text")[0].startswith("needle")
    # gVisor maps a whole stack, of which the unused part would only cost time.
    search = SEARCH_OWN_MEMORY.replace("    if mode", "    low = max(low, high - (16 << 20))\n    if mode")
    assert run(search) == [False]
    assert run("# needle-123456789" + search) == [True]


def test_a_child_cannot_reach_the_streams_of_a_parent_that_hides(run):
    """Tests that are code rest on this."""
    source = """
import ctypes, os
def f(secret):
    ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)
    if not (child := os.fork()):
        opened = 0
        for number in range(3, 9):
            try:
                os.open(f"/proc/{os.getppid()}/fd/{number}", os.O_RDONLY | os.O_NONBLOCK)
                opened += not os.path.isdir(f"/proc/{os.getppid()}/fd/{number}")
            except OSError:
                pass
        os._exit(opened)
    return os.waitpid(child, 0)[1]
"""
    assert run(Program(source, "f"), [b"1"]) == [0]


def test_our_own_modules_can_be_imported(run):
    (result,) = run(Program("from standalone.harness.whole_program import run", "run"), [["print(1)", "", {}, [], 99]])
    assert result[:2] == (0, b"1\n")
