"""Sums and products along rows, whether those lie side by side or one after another."""

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import Checked, check

RNG = np.random.default_rng(0)


def _along(x, axis):
    return el.cumsum(x, axis, x.dtype), el.cumulative_prod(x, axis, x.dtype), el.prod(x, axis, x.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int8", "uint64"])
def test_every_axis_has_the_bits_of_the_reference(dtype):
    x = RNG.uniform(0.5, 1.6, (2, 7, 535)) if "float" in dtype else RNG.integers(0, 60, (2, 7, 535)) * 2 + 1
    check(lambda x: [_along(x, 1), _along(x, 2)], x.astype(dtype))


def test_dynamic_extents_views_and_gradients():
    def f(x):
        gradients = [el.grad(lambda x, a=axis: el.cumulative_prod(x, a).sum())(x) for axis in "ab"]
        return _along(x[::-1, 1:], "a"), _along(x[1:, ::2], "b"), gradients

    compiled = Checked(f, dynamic={"a": 9, "b": 600})
    for shape in [(1, 1), (9, 3), (5, 22), (2, 600)]:
        compiled(el.tensor(RNG.choice([-1.0, 1.0, 0.0], shape, p=[0.45, 0.45, 0.1]), ("a", "b")))


def test_a_product_overflows_only_where_one_in_order_would():
    rows = np.float32([[2, 0.5] * 40_000, [1e30, 1e-30] * 40_000, [0] + [1e30] * 79_999, [-1e30] + [1e30] * 79_999])
    np.testing.assert_allclose(el.jit(lambda x: el.prod(x, 1))(rows), el.prod(rows, 1), rtol=1e-6)
