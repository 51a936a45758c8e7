"""The encoding between the tests' process and the program's, and how asserts are cut into tests."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalplane.domain.rewards import Tests
from evalplane.grading.asserts.steps import split_tests
from evalplane.standalone.harness import serialization
from evalplane.standalone.harness.link import Link, LinkBroken

SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
    | st.fractions() | st.dates() | st.timedeltas() | st.complex_numbers(allow_nan=False)
)  # fmt: skip
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.frozensets(SCALARS) | st.dictionaries(SCALARS, inner),
    max_leaves=12,
)


@settings(max_examples=50)
@given(VALUES)
def test_data_comes_back_as_it_was(value):
    line = serialization.to_line(serialization.pack(value, None))
    back = serialization.unpack(serialization.from_line(line), None)
    assert (back, type(back), line.count(b"\n")) == (value, type(value), 1)


class Node:
    def __init__(self, value):
        self.value, self.links = value, []


def rotate(nodes):
    """Changes records in place, and makes a new one."""
    for node in nodes:
        node.links = node.links[1:] + node.links[:1]
    extra = Node(len(nodes))
    extra.links = list(nodes)
    return extra


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(0, 5), max_size=3), min_size=6, max_size=6))
def test_a_graph_of_records_keeps_its_shape_and_its_identities(edges):
    nodes = [Node(value) for value in range(6)]
    for node, targets in zip(nodes, edges, strict=True):
        node.links = [nodes[target] for target in targets]
    (a, b), (c, d) = os.pipe(), os.pipe()
    tests, program = Link(a, d, is_guarded=True), Link(c, b, is_guarded=False)
    for link in (tests, program):
        link.share_records({"Node": Node})
    with ThreadPoolExecutor(1) as threads, program._reader, program._writer, tests._reader, tests._writer:
        function = tests.unpack(program.pack(rotate))
        threads.submit(serve, program)
        extra = function(nodes)
    assert (extra.value, list(map(id, extra.links))) == (6, list(map(id, nodes)))
    assert [[link.value for link in node.links] for node in nodes] == [row[1:] + row[:1] for row in edges]


def serve(link):
    with contextlib.suppress(LinkBroken):
        link.serve()


@pytest.mark.parametrize(
    ("asserts", "tests"),
    [
        ("x = 'é'; assert f(x)\r\nassert f(\r\n 2)  # c", ["assert f(x)", "assert f(\n 2)"]),
        ("\ufeffdef check(c): assert c()\ncheck(f)", ["check(f)"]),
        ("s = Stack()\ns.push(1)\nfor x in (1, 2):\n    assert s.pop()", ["for x in (1, 2):\n    assert s.pop()"]),
        ("def test_a(): assert f()\ndef test_b(): assert f()\ntest_a()", ["test_b", "test_a()"]),
        (["import math", "x = 1\nassert f(x)\nassert f(2)"], ["x = 1\nassert f(x)\nassert f(2)"]),
    ],
)
def test_asserts_are_cut_into_tests(asserts, tests):
    assert sorted(step.name for step in split_tests(Tests(asserts=asserts)) if step.name) == sorted(tests)
