"""The kernels of the grouped contraction."""

import numpy as np
import pytest

import einloom as el
from einloom._selftest.samples.grouped import in_one_chain
from tests.support.compiled import Checked, assert_close, assert_same_bits, check, whole_numbers
from tests.support.experts import (
    assert_rows_stand_alone,
    block_stack,
    by_expert,
    float_stack,
    uneven_groups,
    with_both_gradients,
)
from tests.support.quantised import lossless

RNG = np.random.default_rng(0)


def layout(stack):
    return stack._value.stored().host_bytes().layout


@pytest.mark.parametrize("format_", ["q6_k", "mxfp4"])
def test_a_stack_in_blocks(format_, monkeypatch):
    """The tests with guard pages take every format."""
    stack = block_stack(RNG, format_, 5, 40, 1280, outputs_first=format_ != "mxfp4")
    assert_rows_stand_alone(RNG, stack, monkeypatch)
    assert layout(stack).width > 1


@pytest.mark.parametrize(
    ("dtype", "n", "outputs_first", "packed"),
    [("float32", 128, True, True), ("bfloat16", 75, False, True), ("float16", 75, True, False)],
)
def test_a_stack_of_floats(dtype, n, outputs_first, packed, monkeypatch):
    stack = float_stack(RNG, 5, n, 802, dtype, outputs_first)
    assert_rows_stand_alone(RNG, stack, monkeypatch)
    assert (layout(stack) is not None) == packed


def test_gradients_to_rows_and_matrices():
    f, stack = Checked(with_both_gradients, dynamic={"m": 500}), float_stack(RNG, 5, 37, 70)
    for m in (1, 500):
        x = el.tensor(whole_numbers(RNG, m, 70), ("m", "k"))
        f(x, stack, uneven_groups(RNG, m, 2, 5), el.tensor(whole_numbers(RNG, m, 2, 37), ("m", "choice", "n")))


def test_the_gradient_to_rows_reads_blocks_that_start_anywhere_in_a_panel():
    def of_rows(x, w, groups, cotangent):
        return with_both_gradients(x, w, groups, cotangent)[1][0]

    cotangent = el.tensor(whole_numbers(RNG, 30, 2, 21), ("m", "choice", "n"))
    check(
        of_rows, lossless(RNG, 30, 256), block_stack(RNG, "q4_k", 4, 21, 256), uneven_groups(RNG, 30, 2, 4), cotangent
    )


@pytest.mark.parametrize("sizes", [{"half": 2, "n": 64}, {"n": 64, "half": 2}], ids=["halves", "interleaved"])
@pytest.mark.parametrize("format_", ["q4_0", None])
def test_views_of_one_stack_with_an_epilogue(format_, sizes):
    def gated(x, w, groups, weights):
        gate, up = [by_expert(x, w.split_axis("n", **sizes)[{"half": half}], groups) for half in range(2)]
        return el.maximum(gate + 1, up) * weights

    stack = block_stack(RNG, format_, 3, 128, 64) if format_ else float_stack(RNG, 3, 128, 64)
    weights = el.tensor(whole_numbers(RNG, 40, 2), ("m", "choice"))
    check(gated, lossless(RNG, 40, 64), stack, uneven_groups(RNG, 40, 2, 3), weights)


@pytest.mark.parametrize(("k", "n", "dtype"), [(70, 8, "float32"), (8, 600, "bfloat16"), (3, 87, "float16")])
def test_a_product_in_one_chain(k, n, dtype):
    f, matrices = Checked(in_one_chain, dynamic={"m": 100}), whole_numbers(RNG, 3, k, n, dtype=dtype)
    for groups in ([2], [-1], [0] * 7 + [-1] * 3 + [2] * 31 + [1], RNG.integers(-1, 3, 60)):
        rows = whole_numbers(RNG, len(groups), k)
        got = f(el.tensor(rows, ("m", "k")), matrices, el.tensor(np.array(groups), "m"))
        with_zeros = np.concatenate([matrices.astype(np.float32), np.zeros((1, k, n), np.float32)])
        assert_close(got, np.einsum("mk,mkn->mn", rows, with_zeros[groups]))


def test_neither_other_rows_nor_padding_change_a_bit_of_one_chain():
    rows, matrices = RNG.standard_normal((30, 200), np.float32), RNG.standard_normal((2, 200, 8), np.float32)
    f = el.jit(in_one_chain)
    wanted = f(rows, matrices, np.ones(30, int)).numpy()
    padded = np.pad(rows[7:8], ((0, 0), (0, 56))), np.pad(matrices[1:], ((0, 0), (0, 56), (0, 72)))
    assert_same_bits(f(*padded, np.zeros(1, int)).numpy()[:, :8], wanted[7:8])
