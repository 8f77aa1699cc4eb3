"""A score function across several tiles and slabs of the CUDA kernels, and decomposed on MLX."""

import numpy as np
import pytest

import einloom as el
from tests.backends.accelerators.test_operations import check
from tests.support.score_functions import normal, operands, with_gradients


def test_every_kind_of_read_and_its_gradient(device):
    def score(xp, s, at, gains, table, of_keys):
        return el.tanh(s) * gains[at.head] + table[at.query - at.key] + of_keys[at.key]

    f = with_gradients(score, causal=True, window=35)
    q, k, v, seed = (x[:1, : x.shape[1] // 2] for x in operands(19, 45, dim=130))
    check(device, f, q, k, v, seed, normal(4), normal(35), normal(45))


def test_an_index_out_of_range_raises(device):
    def f(q, k, v, table):
        return el.nn.attention(q, k, v, causal=True, score=lambda s, at: s + table[at.query + at.key])

    compiled, given = el.jit(f, device=device), operands(3, 3)[:3]
    with pytest.raises(IndexError, match="4 is out of range"):
        np.asarray(compiled(*given, normal(4)))
