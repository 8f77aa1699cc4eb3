import numpy as np
from numpy.testing import assert_allclose

import einloom as el


def test_a_long_sum_is_as_good_as_one_in_float64(device):
    x = np.random.default_rng(0).standard_normal((6, 20_000), np.float32)
    x[0] -= x[0].mean()
    x[1] = 0.1
    x[2, 7], x[3, 7], x[4, 7], x[5] = np.inf, np.nan, 3e38, 0
    got = el.jit(lambda x: x.sum(1), device=device)(x)
    assert_allclose(got, x.sum(1, dtype=np.float64), rtol=2e-7, atol=1e-6)
