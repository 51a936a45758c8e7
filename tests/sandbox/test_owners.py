"""Which boxes a reaper may remove."""

import asyncio
import os
import subprocess

import pytest

from evalplane.executor.worker_resources import Leases
from evalplane.sandbox import host
from evalplane.sandbox.owners import ATTEMPT, PROCESS, STORE, OwnedBox, Owner
from testkit.engines import Live

SPACE, _, STARTED = host.process_identity().rsplit(" ", 2)
ELSEWHERE = "another-boot pid:[1] 7 7"


def is_dead(process=ELSEWHERE, store="ours", attempt="", ended=None):
    box = OwnedBox("box", {STORE: store, PROCESS: process, ATTEMPT: attempt}, ended)
    return asyncio.run(Owner().dead([box], Live({1}))) == ["box"]


@pytest.mark.parametrize(
    ("box", "dead"),
    [
        ({"attempt": "1"}, False),
        ({"attempt": "2"}, True),
        ({"attempt": "2", "process": host.process_identity()}, True),
        ({"attempt": "2", "store": "theirs"}, False),
        ({"attempt": "2", "store": ""}, False),
        ({}, False),
        ({"process": host.process_identity()}, False),
        ({"process": f"{SPACE} {os.getpid()} {int(STARTED) - 1}", "store": "theirs"}, True),
        ({"ended": 5.0}, False),
        ({"ended": 500.0, "store": "theirs"}, True),
        ({"process": "", "attempt": "one"}, False),
        ({"process": f"{SPACE} {'9' * 40} 1"}, False),
    ],
)
def test_only_what_is_known_to_be_dead(box, dead):
    assert is_dead(**box) == dead


def test_a_dead_process_outranks_its_lease():
    with subprocess.Popen(["true"]) as process:
        pass
    assert is_dead(f"{SPACE} {process.pid} {STARTED}", attempt="1")


def test_a_process_that_proc_hides_is_not_dead(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "kill", refuse)
    assert not is_dead(f"{SPACE} {os.getpid()} 0")


def test_labels_name_the_database(storage):
    owner = Owner()
    box = OwnedBox("box", {STORE: storage.signature.rpartition("/")[2], PROCESS: ELSEWHERE, ATTEMPT: "9" * 30})
    assert asyncio.run(owner.dead([box], Leases(storage.database))) == ["box"]
    assert owner.labels(7) == {STORE: box.labels[STORE], PROCESS: host.process_identity(), ATTEMPT: "7"}
