"""What keeps a worker's boxes from standing idle."""

import asyncio
import socket
from contextlib import ExitStack

from evalplane.executor.staggered_loop import staggered_loop
from evalplane.sandbox.pool import Boxes
from testkit.support import DOUBLE, task_row


def test_a_reference_gets_a_box_before_any_trial(cli, here, monkeypatch):
    execute, ranks = Boxes.execute, {True: [], False: []}

    def recorded(boxes, program, cases, usage, rank, on_slot):
        ranks["# sample" in program.source].append(rank)
        return execute(boxes, program, cases, usage, rank, on_slot)

    monkeypatch.setattr(Boxes, "execute", recorded)
    names = [f"Own/{here.path.name}-{number}" for number in range(3)]  # The store has no reference results for these.
    dataset = here.jsonl("tasks.jsonl", map(task_row, names))
    samples = here.jsonl("samples.jsonl", [{"task_id": name, "solution": f"{DOUBLE}# sample"} for name in names])
    assert cli("run", "starter", "--dataset", dataset, "--samples", samples, "--json").json["counts"] == {"passed": 3}
    assert max(ranks[False]) < min(ranks[True])


def with_ready_sockets(count, on_ready):
    """Calls `on_ready` with the loop, a socket's number and all the sockets. Runs until the loop is stopped."""
    with ExitStack() as stack:
        loop = stack.enter_context(asyncio.Runner(loop_factory=staggered_loop)).get_loop()
        pairs = [[stack.enter_context(end) for end in socket.socketpair()] for _ in range(count)]
        ours = [end for end, _ in pairs]
        for number, (end, other) in enumerate(pairs):
            other.send(b".")
            loop.add_reader(end, on_ready, loop, number, ours)
        loop.run_forever()


def test_each_sockets_next_step_runs_before_the_next_socket_and_none_starves():
    steps = []

    def on_ready(loop, number, sockets):  # It reads nothing, so every socket stays ready.
        steps.append(("read", number))
        loop.call_soon(steps.append, ("answered", number))
        if len(steps) > 12:
            loop.stop()

    with_ready_sockets(3, on_ready)
    order = [number for _, number in steps[:12:2]]
    assert steps[:12] == [(step, number) for number in order for step in ("read", "answered")]
    assert sorted(order) == [0, 0, 1, 1, 2, 2]


def test_a_socket_that_is_replaced_while_it_waits_its_turn_keeps_its_new_reader():
    seen = []

    def replace_the_other(loop, number, sockets):
        for end in sockets:
            loop.remove_reader(end)
        loop.add_reader(sockets[1 - number], lambda: (seen.append("new reader"), loop.stop()))
        loop.call_later(30, loop.stop)

    with_ready_sockets(2, replace_the_other)
    assert seen == ["new reader"]
