import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einloom as el
from einloom._backends.cpu.kernels import largest
from tests.support.compiled import DTYPES, Checked, assert_same_bits, check
from tests.support.numbers import with_ties_and_extremes

RNG = np.random.default_rng(0)


def _python_s_order(row, descending):
    """Python's sort is stable in both directions, and its integers do not overflow."""
    numbers = [(i, x) for i, x in enumerate(row.tolist()) if not math.isnan(x)]
    ordered = sorted(numbers, key=lambda pair: pair[1], reverse=descending)
    return [i for i, _ in ordered] + [i for i, x in enumerate(row.tolist()) if math.isnan(x)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("descending", [False, True])
def test_ties_keep_their_order_and_nan_comes_last(dtype, descending):
    x = with_ties_and_extremes(RNG, (3, 150), dtype)
    values, indices = check(lambda x: (el.sort(x, descending=descending), el.argsort(x, descending=descending)), x)
    wanted = np.array([_python_s_order(row, descending) for row in x])
    assert_same_bits(indices, wanted)
    assert_same_bits(values, np.take_along_axis(x, wanted, -1))


@pytest.mark.parametrize("shape", [(4, 5, 6), (1, 0, 3), (0,), (1,)])
def test_every_axis_against_numpy(shape):
    x = with_ties_and_extremes(RNG, shape, "float32")
    for axis in range(-1, len(shape)):
        values, indices = check(lambda x, axis=axis: (el.sort(x, axis), el.argsort(x, axis, stable=False)), x)
        assert_same_bits(values, np.sort(x, axis, kind="stable"))
        assert_same_bits(indices, np.argsort(x, axis, kind="stable"))


@pytest.mark.parametrize("options", [{"dynamic": {"a": 99, "b": 9}}, {"shard": {"a": 2}}, {"shard": {"b": 3}}], ids=str)
def test_along_a_name(options):
    f = Checked(lambda x: (el.sort(x, axis="a"), el.argsort(x, "a")), **options)
    for length in (2, 70):
        x = RNG.standard_normal((length, 4))
        values, indices = f(el.tensor(x, ("a", "b")))
        assert values.names == indices.names == ("a", "b")
        assert_array_equal(values, np.sort(x, 0))


def test_a_row_too_long_to_merge():
    x = (np.arange(largest._LONGEST_MERGED + 1, dtype="float32") // 3)[::-1]
    assert_array_equal(el.jit(el.argsort)(x), np.argsort(x, kind="stable"))


def test_the_gradient_goes_back_to_where_each_element_was():
    gradient = el.grad(lambda x: (el.sort(x) * np.float32([1, 2, 3, 4])).sum())
    assert check(gradient, np.float32([5, 0, 5, -1])).numpy().tolist() == [3, 2, 4, 1]


@pytest.mark.parametrize("function", [el.sort, el.argsort])
def test_bad_arguments(function):
    with pytest.raises(el.ShapeError, match=f"{function.__name__}: .* has no axis -1"):
        function(1.0)
    with pytest.raises(el.ShapeError, match='has no axis "b"'):
        function(el.ones(3, names="a"), "b")
    with pytest.raises(el.Error, match="descending must be True or False"):
        function(el.ones(3), descending="no")
