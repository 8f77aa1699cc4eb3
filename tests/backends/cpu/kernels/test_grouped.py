"""The kernels of the grouped contraction."""

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import Checked, assert_close, assert_same_bits, whole_numbers
from tests.support.grouped_samples import in_one_chain

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("k", "n", "dtype"), [(70, 8, "float32"), (8, 600, "bfloat16"), (3, 87, "float16")])
def test_a_grouped_product(k, n, dtype):
    f, matrices = Checked(in_one_chain, dynamic={"m": 100}), whole_numbers(RNG, 3, k, n, dtype=dtype)
    for groups in ([2], [-1], [0] * 7 + [-1] * 3 + [2] * 31 + [1], RNG.integers(-1, 3, 60)):
        rows = whole_numbers(RNG, len(groups), k)
        got = f(el.tensor(rows, ("m", "k")), matrices, el.tensor(np.array(groups), "m"))
        with_zeros = np.concatenate([matrices.astype(np.float32), np.zeros((1, k, n), np.float32)])
        assert_close(got, np.einsum("mk,mkn->mn", rows, with_zeros[groups]))


def test_neither_other_rows_nor_padding_change_a_bit_of_a_grouped_product():
    rows, matrices = RNG.standard_normal((30, 200), np.float32), RNG.standard_normal((2, 200, 8), np.float32)
    f = el.jit(in_one_chain)
    wanted = f(rows, matrices, np.ones(30, int)).numpy()
    padded = np.pad(rows[7:8], ((0, 0), (0, 56))), np.pad(matrices[1:], ((0, 0), (0, 56), (0, 72)))
    assert_same_bits(f(*padded, np.zeros(1, int)).numpy()[:, :8], wanted[7:8])
