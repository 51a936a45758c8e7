import array
import collections
import contextlib
import enum
import hashlib
import marshal
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.domain.programs import Returned
from evalplane.domain.values import decode
from evalplane.standalone.runner import wire
from evalplane.standalone.runner.job import describe, encode, preview

scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(10**400), 10**400),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text(st.characters()),
    st.binary(),
)
keys = scalars | st.tuples(scalars, scalars) | st.frozensets(scalars, max_size=3)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.sets(keys) | st.dictionaries(keys, inner),
    max_leaves=12,
)


def returned(value):
    return Returned(*describe(value), 0.0)


@pytest.fixture(params=["with numpy", "without numpy"])
def either_path(request, monkeypatch):
    if request.param == "without numpy":
        monkeypatch.delitem(sys.modules, "numpy")
        monkeypatch.delitem(sys.modules, "array")


@given(values)
def test_plain_data_comes_back_with_its_types(value):
    decoded = returned(value).value()
    assert decoded == value
    assert encode(decoded) == encode(value)


@given(values, st.data())
def test_damaged_bytes_give_a_value_or_a_value_error(value, data):
    damaged = bytearray(encode(value))
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ValueError):
        assert isinstance(preview(decode(bytes(damaged))), str)
    with pytest.raises(ValueError, match="malformed"):
        decode(encode(value)[:-1])


@pytest.mark.parametrize(
    "data",
    [
        marshal.dumps(compile("1", "", "eval"), 2),
        b"[\xff\xff\xff\x7f",
        b"l\xff\xff\xff\x7f",
        b"(\x01\x00\x00\x00" * 5000 + b"N",
        b"<\x01\x00\x00\x00[\x00\x00\x00\x00",
    ],
    ids=["code", "huge list", "huge integer", "deep", "unhashable"],
)
def test_hostile_bytes_are_refused(data):
    with pytest.raises(ValueError, match=r"malformed|nested"):
        decode(data)


def test_sets_that_would_be_slow_to_build_are_refused():
    colliding = b"<" + encode([n * (2**61 - 1) for n in range(200_000)])[1:]
    with pytest.raises(ValueError, match="one hash"):
        decode(colliding)
    with pytest.raises(ValueError, match="more members"):
        decode(encode([{1: 2}, {3}]), like=[{1: 2}, [3]])
    assert decode(encode([{1: {2}}]), like=[{1.0: {2}}]) == [{1: {2}}]


class Agreeable(int):
    __hash__ = int.__hash__

    def __eq__(self, other):
        return True


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (collections.Counter("aab"), {"a": 2, "b": 1}),
        (collections.namedtuple("Pair", "a b")(1, [2]), (1, [2])),
        ([Agreeable(-7)], [-7]),
        (collections.UserList([1]), [1]),
        (Colour.RED, "red"),
        ({1: 2}.keys(), {1}),
        (Fraction(1, 2), 0.5),
        (Decimal(3), 3),
    ],
)
def test_subclasses_and_exact_numbers_become_what_they_hold(either_path, value, plain):
    assert encode(returned(value).value()) == encode(plain)


def test_numpy_numbers_become_numbers():
    assert encode(returned([np.int64(3), np.float64(0.5), np.bool_(True)]).value()) == encode([3, 0.5, True])
    assert returned(np.float64(0.5)).was_converted
    assert returned(np.arange(3)).is_opaque
    assert returned([array.array("b", [1])]).is_opaque


def test_other_objects_are_opaque_and_equal_nothing(either_path):
    loop = []
    loop.append(loop)
    for value in (object(), [iter([])], range(3), Fraction(1, 3), Decimal("nan"), loop):
        assert returned(value).is_opaque
        assert not returned(value).is_identical(returned(value))


LONG = list(range(10_000))


@pytest.mark.parametrize(
    ("first", "second", "identical"),
    [
        (LONG, [float(n) for n in LONG], True),
        ("x" * 50_000, "x" * 50_000, True),
        ([str(n) for n in LONG], [str(n) for n in LONG], True),
        ([*LONG, 10**400], [*LONG, 10**400], True),
        (LONG, tuple(LONG), False),
        (LONG, [*LONG[:-1], 0], False),
        ([*LONG, 2**53], [*LONG, 2**53 + 1], False),
        ("x" * 50_000, "x" * 49_999 + "y", False),
    ],
    ids=range(8),
)
def test_equal_digests_mean_equal_values(either_path, first, second, identical):
    assert returned(first).is_digest
    assert returned(first).is_identical(returned(second)) == identical


def test_previews_are_short_whatever_the_value():
    assert preview(10**10_000) == "<an integer of 33220 bits>"
    assert len(returned([["x" * 999] * 99] * 99).preview()) <= 1000


@pytest.mark.parametrize("text", ["x" * 32_769, "0123456789" * 20_000, "\xe9" * 40_000], ids=len)
def test_long_text_has_the_digest_that_stored_reference_results_hold(text):
    encoded = marshal.dumps(text, 2)
    kind, payload = describe(text)
    assert (kind, *wire.SUMMARY.unpack_from(payload)[:2]) == (
        wire.DIGEST,
        hashlib.sha256(encoded).digest(),
        len(encoded),
    )
