"""Attention on MLX, as this machine computes it and with the arithmetic of Metal's kernel."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom import nn
from einloom._ops.paged import PAGE
from tests.support.pages import paged_attention, random_pages

mx = pytest.importorskip("mlx.core")
LOWEST = float(np.finfo(np.float32).min)


def like_metal(q, k, v, *, scale, mask, sinks=None):
    """As in steel_attention.h: scores in base 2, with the lowest float for a hidden key and as the first maximum."""
    log2_e, lowest, group = mx.array([math.log2(math.e)]), mx.array([LOWEST]), q.shape[1] // k.shape[1]
    scores = q @ mx.repeat(k, group, 1).swapaxes(-1, -2) * (scale * log2_e)
    scores = mx.where(mask, scores, lowest) if mask.dtype == mx.bool_ else scores + log2_e * mask
    first = lowest if sinks is None else log2_e * sinks[:, None, None]
    peak = mx.maximum(scores.max(-1, keepdims=True), first)
    weights = 2 ** (scores - peak)
    mass = weights.sum(-1, keepdims=True) + (0 if sinks is None else 2 ** (first - peak))
    return weights @ mx.repeat(v, group, 1) / mass


@pytest.fixture(params=["native", "like Metal"])
def scored(request, monkeypatch):
    """The number of pairs of a query and a key in each call of the kernel, for one head."""
    kernel, pairs = mx.fast.scaled_dot_product_attention if request.param == "native" else like_metal, []

    def counting(q, k, v, **options):
        pairs.append(q.shape[0] * q.shape[2] * k.shape[2])
        return kernel(q, k, v, **options)

    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", counting)
    return pairs


@pytest.mark.parametrize("causal", [False, True])
def test_rows_that_are_masked_with_any_extreme_number(scored, causal):
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, 2, 12, 64), np.float32)
    mask = rng.standard_normal((12, 12), np.float32)
    mask[0], mask[1], mask[2], mask[3], mask[4] = LOWEST, -np.inf, -2.5e38, -1e30, -LOWEST
    mask[5, ::2] = LOWEST
    mask[6], mask[6, ::2] = LOWEST, -np.inf
    mask[7], mask[7, ::3] = LOWEST, -3e38
    mask[8, 2] = 3e38
    mask[9, :10] = LOWEST  # all that causality leaves
    mask[10, 3] = np.nan

    def attend(*operands):
        return nn.attention(*operands, causal=causal)

    wanted = attend(*map(el.tensor, (q, k, v, mask))).numpy()
    assert np.isfinite(np.delete(wanted, 10, 2)).all()
    assert_allclose(el.jit(attend, device="mlx")(q, k, v, mask), wanted, atol=1e-5)
    assert scored


STEPS = {  # the length of each sequence, and how many of its last tokens are in the step
    "prefill": ([37], [20]),
    "decoding": ([70, 1, 33, 16], [1, 1, 1, 1]),
    "mixed": ([70, 5, 33, 48, 9], [1, 5, 23, 0, 2]),
}


@pytest.mark.parametrize("options", [{}, {"window": 18, "sinks": True}, {"softcap": 2.0, "sinks": True}], ids=str)
@pytest.mark.parametrize("step", STEPS)
def test_a_token_attends_over_its_own_sequence_s_pages(scored, step, options):
    rng, (lengths, counts), options = np.random.default_rng(0), STEPS[step], dict(options)
    keys, values, tables = random_pages(rng, lengths, 2, 8, "float16")
    order = rng.permutation(sum(counts))
    owners = np.repeat(np.arange(len(counts)), counts)[order]
    limits = np.concatenate([np.arange(length - count, length) + 1 for length, count in zip(lengths, counts)])[order]
    limits[0] = 0
    operands = [rng.standard_normal((len(owners), 2, 3, 8), np.float32), keys, values, tables, owners, limits]
    if options.pop("sinks", False):
        operands.append(np.float32([[0.5, -np.inf, LOWEST], [3e38, -1, 2]]))

    got = el.jit(lambda *xs: paged_attention(*xs, **options), device="mlx")(*operands)
    assert np.isfinite(got.numpy()).all()
    assert_allclose(got, paged_attention(*operands, **options), atol=1e-5)
    if "softcap" not in options:
        (pairs,) = scored
        keys_of_each = 3 * PAGE if (step, options) == ("decoding", {"window": 18}) else tables.shape[1] * PAGE
        assert pairs <= (2 if step == "mixed" else 1) * len(owners) * keys_of_each
