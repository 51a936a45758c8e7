import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalplane.adapters.evalplus.mbpp_inputs import restore_types
from evalplane.adapters.evalplus.oracles import is_close

numbers = st.sampled_from([0, 1, 1.0, 1 + 5e-7, 1 + 5e-6, 1e9, 1e9 + 50, 1e9 + 500, float("inf"), float("nan")])


@given(st.lists(st.tuples(numbers, numbers), max_size=3), st.sampled_from([1e-6, 1e-4]))
def test_closeness_is_numpys(pairs, atol):
    left, right = [a for a, _ in pairs], [b for _, b in pairs]
    assert is_close(left, right, atol) == np.allclose(left, right, rtol=1e-7, atol=atol)
    assert is_close([left, left], [right, tuple(right)], atol) == np.allclose(left, right, rtol=1e-7, atol=atol)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (1, 1.0000001),
        ((1.0,), [1.0]),
        ([1.0], [1.0, 1.0]),
        (["1"], [1.0]),
        ([[1.0]], [1.0]),
        ([10**400], [1.0]),
        ("a", "b"),
    ],
)
def test_other_types_and_shapes_are_not_close(result, expected):
    assert not is_close(result, expected, 1e-6)


@pytest.mark.parametrize(
    ("task", "stored", "restored"),
    [
        (2, [[1], [2]], [(1,), (2,)]),
        (63, [[[1, 2]]], [[(1, 2)]]),
        (75, [[[1]], 3], [[(1,)], 3]),
        (106, [[1], [2]], [[1], (2,)]),
        (115, [[[], [1], {}]], [[{}, {1}, {}]]),
        (124, ["2", "1j"], [2.0, 1j]),
        (252, ["(1+2j)"], [1 + 2j]),
        (259, [[[1]], [[2]]], [((1,),), ((2,),)]),
        (278, [[1, [2, [3]]]], [(1, (2, [3]))]),
        (307, [[1], 2, [3]], [(1,), 2, [3]]),
        (580, [[1, [2, [3]]]], [(1, (2, (3,)))]),
        (722, [{"a": [1]}, 2, 3], [{"a": (1,)}, 2, 3]),
        (3, [[1]], [[1]]),
    ],
)
def test_mbpp_inputs_get_their_types_back(task, stored, restored):
    assert repr(restore_types(f"Mbpp/{task}", [stored])) == repr([restored])
