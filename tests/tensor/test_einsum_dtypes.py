"""Every partial result of `einsum` is summed in the dtype of the whole."""

import itertools

import numpy as np
import pytest

import einloom as el

# Each sum and each sum of squares is exact in float32, but not in the operand's own dtype.
NARROW = {"bool": 1, "int8": 100, "uint8": 200, "bfloat16": 37, "float16": 99}
COUNT = 101


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("subscripts", ["i,j", "i,i,j", "ii,j"])
def test_narrow_operands_are_promoted_before_they_are_summed(subscripts, dtype):
    terms = subscripts.split(",")
    narrow = [el.full((COUNT,) * len(term), NARROW[dtype], dtype) for term in terms[:-1]]
    operands = [*narrow, el.tensor([1.0, 2.0])]
    expected = np.einsum(f"{subscripts}->j", *[x.numpy().astype("float64") for x in operands])
    for order in itertools.permutations(range(len(terms))):
        found = el.einsum(",".join(terms[i] for i in order) + "->j", *[operands[i] for i in order])
        assert found.dtype == el.float32
        np.testing.assert_array_equal(found.numpy(), expected)


def test_an_axis_that_meets_one_of_one_element_is_summed_in_the_wider_dtype():
    assert el.einsum("i,i->", np.full(3, 100, "int8"), np.array([2], "int32")).item() == 600


def test_booleans_alone_stay_booleans():
    found = el.einsum("i,j->j", np.array([True, True]), np.array([True, False]))
    assert found.numpy().tolist() == [True, False]
    assert found.dtype == el.bool


def test_the_gradient_counts_a_mask():
    mask = np.array([True, False, True, True])
    slope = el.jit(el.grad(lambda x: el.einsum("i,j->", mask, x)))(el.ones(2))
    assert slope.numpy().tolist() == [3, 3]
