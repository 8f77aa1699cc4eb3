"""Each way to find the largest elements, against the reference."""

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import Checked, check
from tests.support.numbers import with_ties_and_extremes

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["bool", "int64", "bfloat16", "float32", "float64"])
def test_every_method_as_the_length_varies(dtype):
    """Three of a row are found in passes or by merging, and then in a heap; all of it, in passes and by merging."""
    f = Checked(lambda x: (el.top_k(x, 3)[1], el.argsort(x)), dynamic={"n": 5000})
    for length in (3, 6, 7, 8, 17, 32, 33, 300, 4096, 4097):
        f(el.tensor(with_ties_and_extremes(RNG, (3, length), dtype), ("row", "n")))


@pytest.mark.parametrize(("length", "k"), [(1, 1), (32, 8), (131, 32), (131, 65), (131, 66)])
def test_static_sizes_along_a_strided_axis(length, k):
    x = with_ties_and_extremes(RNG, (length, 5), "float32")
    x[:, 0], x[:, 1], x[:, 2] = -np.inf, np.nan, RNG.standard_normal(length)
    check(lambda x: el.top_k(x, k, axis=0), x)
