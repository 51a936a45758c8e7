"""The encoding between the tests' process and the program's, and how asserts are cut into tests."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalplane.adapters.inline.steps import split_tests
from evalplane.domain.rewards import Tests
from evalplane.standalone import carrying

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
    line = carrying.to_line(carrying.pack(value, None))
    back = carrying.unpack(carrying.from_line(line), None)
    assert (back, type(back), line.count(b"\n")) == (value, type(value), 1)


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
