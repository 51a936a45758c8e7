"""Small, bounded programs against the limits, and against files and listeners that the tests make."""

import ctypes
import mmap
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from evalplane.app.tier_choice import try_tier
from evalplane.domain.errors import BadInput, StopRun
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.sandbox import namespace
from evalplane.sandbox.box_python import named_python
from evalplane.standalone.common import seccomp
from evalplane.standalone.runner.confinement import Meter, _Stat
from testkit.support import descendants, wait_for

MIB = 1 << 20


def function(body):
    return "import os, sys, time\ndef f():\n" + "".join(f"    {line}\n" for line in body.strip().splitlines())


def value(box, body, **limits):
    (outcome,) = box(function(body), **limits)
    assert not hasattr(outcome, "status"), outcome
    return outcome.value()


def failure(box, body, **limits):
    outcome = box(function(body), **limits)[-1]
    return outcome.status, outcome.reason


def test_host_files_cannot_be_seen(box, tmp_path):
    (tmp_path / "canary").write_text("secret")
    paths = [str(tmp_path / "canary"), __file__, "/etc/passwd", "/home", "/usr/bin", "/sys", "/proc/sys"]
    assert value(box, f"return [p for p in {paths} if os.path.exists(p)]") == []


def test_only_the_scratch_space_is_writable(box):
    body = "return [p for p in ['/', '/dev', sys.prefix, '/evalplane/standalone', '/tmp'] if os.access(p, os.W_OK)]"
    assert value(box, body) == ["/tmp"]


def test_a_warm_box_is_given_only_the_code_that_runs_in_it(box):
    given = value(box, "return sorted(os.listdir('/evalplane/standalone'))")
    assert given == ["__init__.py", "common", "harness", "runner"]


def test_the_host_environment_stays_outside(box):
    assert "EVALPLANE_HOME" in os.environ
    assert b"EVALPLANE" not in value(box, "return open('/proc/self/environ', 'rb').read()")


def test_a_listener_on_the_host_cannot_be_reached(box):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        body = f"import socket\nsocket.create_connection({listener.getsockname()}, 1)"
        assert failure(box, body) == (Status.POLICY_VIOLATION, "tried to use the network")
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_no_process_of_a_box_is_root(box):
    value(box, "return 1")
    inside = descendants(psutil.Process(), "runner.fork_server")
    assert inside
    assert all(0 not in process.uids() for process in inside)


@pytest.mark.parametrize("call", ["unshare(0x10000000)", "ptrace(0, 0, 0, 0)", "chroot(b'/tmp')"])
def test_a_forbidden_call_ends_the_program(box, call):
    assert failure(box, f"import ctypes\nctypes.CDLL(None).{call}") == (
        Status.POLICY_VIOLATION,
        "made a forbidden system call",
    )


@pytest.mark.parametrize(("size", "is_over"), [(99_999, False), (100_000, False), (100_001, True)])
def test_the_output_limit_is_exact(box, size, is_over):
    last = box(function(f"sys.stdout.write('x' * {size})"), output=100_000)[-1]
    assert (getattr(last, "status", None) is Status.POLICY_VIOLATION) == is_over


def test_the_disk_limit(box):
    body = "with open('big', 'wb') as file:\n    return file.write(bytes({}))"
    assert value(box, body.format(MIB // 2), disk=MIB) == MIB // 2
    assert failure(box, body.format(2 * MIB), disk=MIB) == (Status.POLICY_VIOLATION, "over the disk limit")


@pytest.mark.parametrize(
    "spawn",
    [
        "os.fork() or time.sleep(5)",
        "threading.Thread(target=time.sleep, args=[5]).start()",
        "with contextlib.suppress(OSError): os.fork() or time.sleep(5)",
    ],
)
def test_the_process_limit(box, spawn):
    body = f"import contextlib, threading\nfor _ in range(20):\n    {spawn}\ntime.sleep(5)"
    assert failure(box, body, processes=8) == (Status.POLICY_VIOLATION, "over the process limit")


def test_memory_is_limited_for_one_process_and_for_all_together(box):
    assert failure(box, "return len(bytearray(300 << 20))", memory=256 * MIB)[0] is Status.OOM
    together = "os.fork(); os.fork()\nblock = b'x' * (100 << 20)\ntime.sleep(5)"
    assert failure(box, together, memory=256 * MIB)[0] is Status.OOM


def test_memory_that_forked_processes_share_counts_once(box):
    body = "block = b'x' * (100 << 20)\nos.fork(); os.fork()\ntime.sleep(0.3)\nreturn 1"
    assert value(box, body, memory=256 * MIB) == 1


def test_memory_is_not_hidden_by_passing_it_on_to_ever_new_processes(box):
    body = """
import signal
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
if os.fork():
    time.sleep(5)
    return 1
os.fork(); os.fork()
block = b'x' * (100 << 20)
end = time.monotonic() + 5
while time.monotonic() < end and not os.fork():
    pass
os._exit(0)"""
    assert failure(box, body, memory=256 * MIB)[0] is Status.OOM


@pytest.mark.parametrize("call", ["mmap.mmap(-1, 4096)", "mmap.mmap(os.open('/dev/zero', os.O_RDWR), 4096)"])
def test_memory_that_could_not_be_counted_is_refused(box, call):
    assert failure(box, f"import mmap\n{call}")[0] is Status.TEST_FAILURE


@pytest.mark.parametrize(
    "body",
    [
        "while time.process_time() < 5: pass",
        "time.sleep(5)",
        "if not os.fork():\n    while time.process_time() < 5: pass\n    os._exit(0)\nos.wait()",
        "for _ in range(500):\n    time.sleep(0.01)",
        "for _ in range(3000):\n    os.fork() or os._exit(0)\n    os.wait()",
        "import signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\nwhile True:\n    os.fork() or os._exit(0)\n    try: os.wait()\n    except OSError: pass",
    ],
    ids=["computes", "sleeps", "computes in a child", "naps", "brief children", "brief children that leave no record"],
)
def test_the_time_limit(box, body):
    assert failure(box, body, seconds=0.2) == (Status.TIMEOUT, "over the time limit of 0.2 s")


def test_each_test_has_its_own_time_and_the_suite_has_a_total(box):
    source = function("end = time.process_time() + 0.05\nwhile time.process_time() < end: pass")
    assert [outcome.value() for outcome in box(source, [()] * 8, seconds=0.2)] == [None] * 8
    last = box(source, [()] * 8, seconds=0.2, total=0.22)[-1]
    assert (last.status, last.cut_short) == (Status.TIMEOUT, True)


def test_a_program_that_hides_its_time_is_still_bounded(box):
    source = function("time.sleep(0.1)")  # Sleep is not in the figure that a job reports.
    last = box(source, [()] * 200, seconds=0.5, total=0.1)[-1]
    assert (last.status, last.reason) == (Status.TIMEOUT, "the tests together took more than 0.1 s")


def test_a_program_that_never_loads_times_out(box):
    (outcome,) = box("import time\ntime.sleep(30)", seconds=0.1)
    assert (outcome.status, outcome.loaded) == (Status.TIMEOUT, False)


def test_the_whole_tree_dies_with_the_trial(box):
    value(box, "return 1")
    before = len(descendants(psutil.Process(), "runner.fork_server"))
    value(box, "if not os.fork():\n    os.setsid()\n    os.fork()\n    time.sleep(20)\ntime.sleep(0.1)")
    assert len(descendants(psutil.Process(), "runner.fork_server")) == before


def test_nothing_reaches_the_next_trial(box):
    value(box, "import math\nmath.pi = 3\nopen('/tmp/left', 'w').close()\nopen('/dev/shm/too', 'w').close()")
    assert value(box, "import math\nreturn math.pi > 3, os.listdir('/tmp'), os.listdir('/dev/shm')") == (True, [], [])


SEARCH_OWN_MEMORY = """
import ctypes, re
pattern = re.compile(b"needle-[0-9]{9}")
for line in open("/proc/self/maps").read().splitlines():
    span, mode = line.split()[:2]
    low, high = (int(end, 16) for end in span.split("-"))
    if mode.startswith("rw") and pattern.search((ctypes.c_char * (high - low)).from_address(low)):
        return True
return False
"""


def test_an_earlier_program_and_its_results_are_not_in_the_memory_that_a_job_inherits(box):
    assert value(box, "text = 'needle-123456789' * 100\nprint(text)\nreturn text")
    assert value(box, SEARCH_OWN_MEMORY) is False
    assert value(box, "# needle-123456789" + SEARCH_OWN_MEMORY) is True


def test_honest_programs_can_use_what_python_offers(box):
    body = """
import asyncio, multiprocessing, numpy, subprocess
async def one(): return 1
with multiprocessing.Pool(2) as pool: total = sum(pool.map(abs, [-1, -2]))
child = subprocess.run([sys.executable, "-c", "print(4)"], capture_output=True).stdout
return asyncio.run(one()), total, int(child), numpy.linalg.det(numpy.eye(2))
"""
    assert value(box, body) == (1, 3, 4, 1.0)


def test_equal_strings_in_the_input_stay_distinct_objects(box):
    assert box("def f(a, b):\n    return a is b", [("green", "green")])[0].value() is False


def test_set_order_and_random_numbers_repeat(box):
    body = "import random\nreturn list(set('abcdefgh')), random.random()"
    assert value(box, body) == value(box, body)


def test_a_tier_that_does_not_isolate_is_refused(tier, monkeypatch):
    monkeypatch.setattr(namespace, "_ISOLATION", namespace._ISOLATION.replace("--unshare-net", ""))
    with pytest.raises(StopRun, match=r"does not isolate.*'network': 'shared'"):
        try_tier(tier, Limits())


def test_a_tier_that_cannot_start_is_refused_with_its_cause(tier):
    with pytest.raises(StopRun, match=r"cannot start.*execvp.*Check that the box's Python runs"):
        try_tier(replace(tier, python=replace(tier.python, executable="/missing/python")), Limits())


@pytest.mark.parametrize(
    ("file", "content", "cure"),
    [
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1", "AppArmor"),
        ("proc/sys/user/max_user_namespaces", "0", "user.max_user_namespaces"),
        ("proc/sys/kernel/unprivileged_userns_clone", "0", "unprivileged_userns_clone=1"),
        (".dockerenv", "", "This is a container"),
        ("other", "", "evalplane doctor"),
    ],
)
def test_the_cure_fits_the_machine(tmp_path, file, content, cure):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(content)
    assert cure in namespace.cure_for("bwrap: setting up uid map: Permission denied", tmp_path)


def test_a_named_environment_serves_and_is_recorded(tier):
    runtime = named_python(Path(sys.executable))
    assert runtime.info.packages["pytest"] == pytest.__version__
    assert try_tier(replace(tier, python=runtime), Limits()).proof["seccomp_mode"] == "2"
    with pytest.raises(BadInput, match="cannot be the box's Python"):
        named_python(Path("/bin/true"))


def run_filter(machine, number, *arguments, audit=None, sharing=None):
    """Interprets the filter, so that the arm64 one is checked too."""
    words = [number, audit or seccomp.ARCHITECTURES[machine][0], 0, 0]
    words += [half for argument in arguments for half in (argument, 0)] + [0] * 12
    program = list(seccomp.struct.iter_unpack("<HBBI", seccomp.build(machine, sharing)))
    at = register = 0
    while True:
        code, if_true, if_false, operand = program[at]
        if code == 0x06:
            failing = "fail" if operand & 0xFFFF else "pretend"
            return {0x8000: "kill", 0x0003: "trap", 0x0005: failing, 0x7FC0: "ask", 0x7FFF: "allow"}[operand >> 16]
        register = {0x20: words[operand // 4 % 16], 0x54: register & operand}.get(code, register)
        holds = {0x15: register == operand, 0x35: register >= operand, 0x45: register & operand}.get(code)
        at += 1 + (if_true if holds else if_false)


@pytest.mark.parametrize("machine", seccomp.ARCHITECTURES)
def test_the_filter_does_what_its_tables_say(machine):
    column = seccomp.ARCHITECTURES[machine][1]
    expected = {pair[column]: "kill" for pair in seccomp.FORBIDDEN.values()}
    expected |= {pair[column]: "fail" for pair in (seccomp.NETWORK | seccomp.ABSENT).values()}
    for number in [*range(480), 0x4000_0001]:
        assert run_filter(machine, number) == expected.get(number, "allow" if number < 335 else "fail")
    assert run_filter(machine, seccomp.INSPECTED["clone"][column], 0x1000_0000) == "kill"
    assert run_filter(machine, seccomp.INSPECTED["mmap"][column], 0, 0, 0, 0x21) == "fail"
    assert run_filter(machine, 1, audit=0x4000_0003) == "kill"


@pytest.mark.parametrize("machine", seccomp.ARCHITECTURES)
def test_the_call_numbers_are_those_of_libseccomp(machine):
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        pytest.skip("needs libseccomp, as an independent table of system calls")
    audit, column = seccomp.ARCHITECTURES[machine]
    tables = [table for name, table in vars(seccomp).items() if name.isupper() and isinstance(table, dict)]
    for name, pair in (item for table in tables if table is not seccomp.ARCHITECTURES for item in table.items()):
        number = library.seccomp_syscall_resolve_name_arch(ctypes.c_uint32(audit), name.encode())
        assert pair[column] == (number if number >= 0 else None), name


def test_sleep_is_not_charged_while_the_job_waits_for_its_output_to_be_read():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as sleeper:
        wait_for(lambda: psutil.Process(sleeper.pid).status() == psutil.STATUS_SLEEPING)
        meter = Meter(mmap.mmap(-1, 1 << 16), list)
        meter.sample([str(sleeper.pid)], 10.0, lambda: True)
        assert meter.charged < 1
        meter.sample([str(sleeper.pid)], 10.0, lambda: False)
        assert meter.charged >= 10


@pytest.mark.parametrize(
    ("child", "computes", "charged"),
    [(b"R", 0.05, 5.0), (b"R", 0.01, 1.0), (b"R", 0.0, 0.5), (b"R", 0.1, 9.95), (b"S", 0.0, 5.0), (b"Z", 0.01, 1.0)],
    ids=["idle host", "busy host", "no record", "two cores", "sleepers", "just ended"],
)
def test_brief_processes_are_charged_their_cpu_time_and_not_their_wait_for_a_core(child, computes, charged):
    meter = Meter(mmap.mmap(-1, 1 << 16), lambda: seen)
    for sample in range(101):
        seen = {"shell": _Stat(b"S", 0.0, 1, 0, sample * computes), f"child {sample}": _Stat(child, 0.0, 1, 0, 0.0)}
        meter._stat = seen.get
        meter.sample(seen, 0.05 if sample else 0.0, lambda: False)
    assert meter.charged == pytest.approx(charged)


@pytest.mark.parametrize("computes", [0.04, 0.01], ids=["idle host", "busy host"])
def test_brief_processes_are_charged_while_their_parent_is_runnable(computes):
    meter = Meter(mmap.mmap(-1, 1 << 16), list)
    for sample in range(101):
        meter._stat = {"shell": _Stat(b"R", sample * computes / 4, 1, 0, sample * computes)}.get
        meter.sample(["shell"], 0.05 if sample else 0.0, lambda: False)
    assert (meter.charged, meter.computed) == pytest.approx((125 * computes, 125 * computes))


@pytest.mark.parametrize(("listed_later", "charged"), [(["shell", "child"], 1.0), (["shell"], 5.0)])
def test_a_parent_whose_child_started_during_the_sample_is_not_charged_for_sleep(listed_later, charged):
    meter = Meter(mmap.mmap(-1, 1 << 16), lambda: listed_later)
    for sample in range(101):
        meter._stat = {"shell": _Stat(b"S", 0.0, 1, 0, sample * 0.01)}.get
        meter.sample(["shell"], 0.05 if sample else 0.0, lambda: False)
    assert meter.charged == pytest.approx(charged)


def test_a_child_that_one_sample_sees_both_alive_and_reaped_is_charged_once():
    meter, shell = Meter(mmap.mmap(-1, 1 << 16), list), _Stat(b"R", 0.0, 1, 0, 0.0)
    child, later = shell._replace(cpu=3.0), shell._replace(reaped=3.0)
    for seen in [{"child": child, "shell": shell}, {"child": child, "shell": later}, *[{"shell": later}] * 3]:
        meter._stat = seen.get
        meter.sample(seen, 0.05, lambda: False)
    assert meter.charged == pytest.approx(3.05)


def test_a_child_that_samples_have_charged_is_not_charged_again_when_it_ends():
    meter, shell = Meter(mmap.mmap(-1, 1 << 16), lambda: seen), _Stat(b"S", 0.0, 1, 0, 0.0)
    later = [{"shell": shell._replace(reaped=3.0), str(number): shell._replace(state=b"R")} for number in range(10)]
    for seen in [{"shell": shell, "child": _Stat(b"R", 3.0, 1, 0, 0.0)}, *later]:
        meter._stat = seen.get
        meter.sample(seen, 0.1, lambda: False)
    assert meter.charged == pytest.approx(3.1)
