import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom import nn
from einloom._ops.contraction import Contract
from einloom._transforms.early_rows import take_early

RNG = np.random.default_rng(0)
X = el.tensor(RNG.standard_normal((12, 8), np.float32), names=("seq", "dim"))
W = el.tensor(RNG.standard_normal((8, 8), np.float32), names=("dim", "out"))
ROWS = el.tensor([9, 0, 4], names=("text",))
SEGMENTS = el.tensor([0] * 4 + [1] * 5 + [2] * 3, names=("seq",))


def layer(x):
    return el.contract(x, W, "dim").rename(out="dim")


def attended(x, **options):
    return nn.attention(layer(x), layer(x * 2).rename(seq="key"), x.rename(seq="key"), **options)


@pytest.mark.parametrize(
    ("function", "narrowed", "whole"),
    [
        (lambda x: nn.rms_norm(x + layer(nn.gelu(layer(x))), None, axis="dim"), 2, 0),
        (lambda x: layer(attended(layer(x), segments=SEGMENTS)), 2, 2),
        (lambda x: layer(attended(x, causal=True, window=3)), 2, 1),
        (lambda x: layer(el.cumsum(layer(x), axis="seq")), 1, 1),
        (lambda x: nn.rms_norm(layer(x), None, axis="seq"), 0, 1),
        (lambda x: (y := layer(x)) - y.mean("seq"), 0, 1),
        (lambda x: layer(x)[{"seq": slice(None, None, -1)}], 0, 1),
        (lambda x: layer(x).unnamed().reshape(24, 4).named("seq", "dim"), 0, 1),
        (lambda x: layer(x) * el.arange(12, names=("seq",)), 1, 0),
    ],
)
def test_only_work_that_no_other_row_needs_is_narrowed(function, narrowed, whole):
    def early(x):
        return take_early(function(x), ROWS, "seq")

    got = el.jit(early)(X)
    assert got.names == ("text", "dim")
    assert_allclose(got, el.take(function(X), ROWS, axis="seq"), rtol=1e-4, atol=1e-4)
    operations = el.trace(early, X)._graph.pruned().operations
    rows = [op.results[0].shape[0] for op in operations if isinstance(op.primitive, Contract)]
    assert (rows.count(3), rows.count(12)) == (narrowed, whole)
