"""How much of gVisor's CPU time is excused as a wait for the host. tests/sandbox/test_containers.py tries it under gVisor."""

import itertools
import signal

import pytest

from evalplane.standalone.runner import contention


@pytest.fixture
def signals(monkeypatch):
    """The real ones go to every process of a box."""
    sent = []
    monkeypatch.setattr(contention, "_signal_the_job", sent.append)
    return sent


def test_a_probe_counts_gaps_in_the_clock_as_waits(monkeypatch):
    clock = itertools.accumulate(itertools.cycle([0.0001] * 10 + [0.003]))
    monkeypatch.setattr(contention, "monotonic", clock.__next__)
    assert contention.share_of_a_core() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("share", "pace", "has_run", "excused"),
    [(1.0, 1.0, False, 0.0), (0.25, 1.0, False, 0.75), (0.25, 0.5, False, 0.5), (0.01, 1.0, False, 0.9), (0.25, 1.0, True, 0.0), (1.0, 8.0, False, 0.75)],
    ids=["idle", "busy", "a clock that loses ticks", "starved", "a job that wakes itself", "more processes than cores"],
)  # fmt: skip
def test_what_is_excused_of_one_second(monkeypatch, signals, share, pace, has_run, excused):
    now = 0.0
    monkeypatch.setattr(contention, "monotonic", lambda: now)
    monkeypatch.setattr(contention, "share_of_a_core", lambda: share)
    monkeypatch.setattr(contention.os, "cpu_count", lambda: 2)
    judge, total = contention.Contention(), 0.0
    for _ in range(16):
        now += 1 / 16 / pace
        total += judge.excuse(1 / 16, itertools.count(0, has_run).__next__)
    assert total == pytest.approx(excused)
    assert signals == [signal.SIGSTOP, signal.SIGCONT] * 2
