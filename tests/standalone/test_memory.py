"""The sum of a process tree's memory, while its processes end between one reading and the next."""

import os
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from evalplane.standalone.common import memory
from testkit.support import wait_for

MIB = 1 << 20
FOUR_SHARING = """
import os, sys
block = b'x' * (60 << 20)
for _ in range(3):
    if not os.fork():
        break
os.write(1, b'%d\\n' % os.getpid())
sys.stdin.read()
"""

pytestmark = pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="the kernel reports no shares")


@pytest.fixture
def families():
    with ExitStack() as stack:

        def start():
            command = [sys.executable, "-IS", "-c", FOUR_SHARING]
            first = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            pids = [int(first.stdout.readline()) for _ in range(4)]
            return sorted(pids, key=lambda pid: pid == first.pid)

        yield start


def resident(pids):
    return {pid: psutil.Process(pid).memory_info().rss for pid in pids}


def end(pid):
    psutil.Process(pid).kill()
    wait_for(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def test_shared_pages_count_once_and_the_rest_add_up(families):
    first, second = families(), families()
    assert memory.shares_if_over(100 * MIB, resident(first), lambda: resident(first)) == {}
    shares = memory.shares_if_over(100 * MIB, resident(first + second), lambda: resident(first + second))
    assert set(shares) == {*first, *second}
    assert 120 * MIB < sum(shares.values()) < 150 * MIB


def test_processes_that_ended_since_the_sample_hold_nothing(families):
    pids = families()
    sampled = resident(pids)
    for pid in pids[:3]:
        end(pid)
    assert memory.shares_if_over(100 * MIB, sampled, lambda: resident(pids)) == {}


def test_pages_do_not_count_again_for_each_process_that_inherits_them(families, monkeypatch):
    pids, read = families(), memory._share

    def read_and_end(pid, whole):
        share = read(pid, whole)
        if pid != pids[-1]:
            end(pid)
        return share

    monkeypatch.setattr(memory, "_share", read_and_end)
    assert memory.shares_if_over(100 * MIB, resident(pids), lambda: resident(pids)) == {}


def test_processes_that_are_always_gone_before_they_are_read_count_in_full():
    unused = iter(range(1 << 23, 1 << 24))  # above the kernel's highest id

    def look():
        return {next(unused): 60 * MIB for _ in range(2)}

    assert sum(memory.shares_if_over(100 * MIB, look(), look).values()) == 120 * MIB
