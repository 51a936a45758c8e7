"""The job and the limit checker, joined by a file instead of a box."""

import gc
import tempfile
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.domain.errors import InfraFault
from evalplane.domain.failures import Status
from evalplane.domain.limits import Limits
from evalplane.domain.programs import Cases, Failure, pack_inputs
from evalplane.sandbox.runner import LimitChecker
from evalplane.standalone.runner import job, wire
from evalplane.standalone.runner.job import encode

CASES = Cases(pack_inputs([[1], [2]]), [1.0, 1.0], 3.0, 10.0, Limits())


def record(kind, payload=b"", seconds=0.0):
    return wire.RECORD.pack(kind, len(payload), seconds) + payload


def run_job(source, view="value"):
    with tempfile.TemporaryFile() as file:
        job.run(encode((source, "f", view, CASES.inputs, 2, {})), job.Reporter(file.fileno()))
        gc.unfreeze()
        file.seek(0)
        return record(wire.READY) + file.read()


@pytest.mark.parametrize(
    ("source", "status", "reason"),
    [
        ("def f(x)", "compile_error", "SyntaxError: expected ':' (line 1)"),
        ("x = '\ud800'", "compile_error", "UnicodeEncodeError"),
        ("g = 1", "test_failure", "the program does not define f"),
        ("def f(x):\n    return 1 / (x - 2)", "test_failure", "ZeroDivisionError: division by zero (line 2)"),
        ("def f(x):\n    raise ValueError('\\x1b[2J\\0')", "test_failure", r"ValueError: \x1b[2J\x00"),
        ("class E(Exception):\n    __str__ = None\nraise E", "test_failure", "E (line 3)"),
        ("def f(x):\n    raise MemoryError", "oom", "over the memory limit of 4 GiB"),
        ("def f(x):\n    raise OSError(28, '')", "policy_violation", "over the disk limit"),
    ],
    ids=range(8),
)
def test_why_a_program_stopped(source, status, reason):
    last = LimitChecker(CASES).on_results(run_job(source))[-1]
    assert last.status == status
    assert last.reason.startswith(reason)


@pytest.mark.parametrize(("view", "expected"), [("value", [1, 1]), ("set", {1}), ("presence", True)])
def test_views(view, expected):
    assert LimitChecker(CASES).on_results(run_job("f = lambda x: [x, x]", view))[0].value() == expected


@given(st.integers(1, 40))
def test_records_may_arrive_in_any_pieces(size):
    data, checker = run_job("f = lambda x: 'y' * (x - 1) * 40_000"), LimitChecker(CASES)
    small, large = [outcome for at in range(0, len(data), size) for outcome in checker.on_results(data[at : at + size])]
    assert (small.value(), large.is_digest) == ("", True)
    assert checker.on_exit(0, wire.NO_BREACH) is None


forged = st.builds(record, st.integers(0, 14), st.binary(max_size=50), st.floats(width=32)) | st.binary(max_size=12)


@given(st.lists(forged, max_size=6).map(b"".join))
def test_nothing_that_a_program_writes_is_a_fault_of_ours(noise):
    checker = LimitChecker(CASES)
    outcomes = checker.on_results(record(wire.READY) + record(wire.LOADED) + noise)
    ending = outcomes.pop() if outcomes and isinstance(outcomes[-1], Failure) else checker.on_exit(0, wire.NO_BREACH)
    assert ending.status.is_capability if ending else len(outcomes) == 2
    assert all(isinstance(outcome.preview(), str) for outcome in outcomes)


def test_trouble_before_the_program_is_read_is_a_fault_of_ours():
    with pytest.raises(InfraFault, match="could not confine a job: mount"):
        LimitChecker(CASES).on_results(record(wire.SETUP_FAILED, b"mount"))
    with pytest.raises(InfraFault, match="before it read the program"):
        LimitChecker(CASES).on_exit(9, wire.NO_BREACH)


def test_the_time_for_handling_a_commands_result_starts_when_it_has_ended():
    def loaded():
        checker = LimitChecker(replace(CASES, seconds=[1.0], digest_seconds={0: 1.0}), grace=0.05)
        checker.on_results(record(wire.READY) + record(wire.LOADED))
        assert not any(checker.on_tick(charged) for charged in (0.0, 0.0, 1.05))
        return checker

    assert loaded().on_tick(1.1).status is Status.TIMEOUT
    ended = loaded()
    assert ended.on_results(record(wire.ENDED)) == []
    assert not any(ended.on_tick(charged) for charged in (1.1, 1.1, 2.0))
    assert ended.on_tick(3.2).status is Status.TIMEOUT
    assert ended.on_results(record(wire.ENDED))[-1].status is Status.POLICY_VIOLATION


def test_time_spent_on_earlier_calls_is_not_held_against_the_next():
    checker = LimitChecker(CASES)
    checker.on_results(record(wire.READY) + record(wire.LOADED))
    assert not any(checker.on_tick(charged) for charged in (0.0, 0.1, 0.9))
    checker.on_results(record(wire.VALUE, b"N", 0.9))
    assert not any(checker.on_tick(charged) for charged in (0.9, 1.0, 1.9))
    assert checker.on_tick(2.1)[:3] == (Status.TIMEOUT, "over the time limit of 1 s", 1)


def test_time_that_the_meter_excuses_is_taken_off_that_call_alone():
    checker = LimitChecker(CASES)
    checker.on_results(record(wire.READY) + record(wire.LOADED))
    checker.on_tick(0.5, 0, 2.5)
    assert checker.on_results(record(wire.VALUE, b"N", 2.75))[0].seconds == 0.25
    checker.on_tick(0.6, 0, 2.75)
    assert checker.on_results(record(wire.VALUE, b"N", 1.5))[0].status == Status.TIMEOUT


def test_a_wait_that_fell_on_a_digest_is_not_taken_off_the_call():
    checker = LimitChecker(CASES)
    checker.on_results(record(wire.READY) + record(wire.LOADED))
    checker.on_tick(0.5, 0, 2.0)
    assert checker.on_results(record(wire.DIGEST, wire.SUMMARY.pack(bytes(32), 1, 3.0), 1.0))[0].seconds == 0.5


def test_a_job_without_tests_may_outlast_a_tick():
    checker = LimitChecker(Cases(pack_inputs([]), [], 5.0, 5.0, Limits()))
    assert checker.on_results(b"".join(wire.RECORD.pack(kind, 0, 0.0) for kind in (wire.READY, wire.LOADED))) == []
    assert [checker.on_tick(charged) for charged in (0.1, 0.2, 0.3)] == [None] * 3
