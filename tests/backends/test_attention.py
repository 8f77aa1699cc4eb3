"""The fused attention kernels against their decomposition."""

import numpy as np
import pytest

import einloom as el
from einloom import nn
from tests.support.compiled import Checked, check

RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


def with_gradients(**options):
    def f(q, k, v, seed, *mask):
        output, back = el.vjp(lambda *qkv: nn.attention(*qkv, *mask, **options), q, k, v)
        return output, back(seed)

    return f


def operands(queries, keys, dim=24, value_dim=19, dtype="float32"):
    shapes = (2, 4, queries, dim), (2, 2, keys, dim), (2, 2, keys, value_dim), (2, 4, queries, value_dim)
    return [normal(*shape, dtype=dtype) for shape in shapes]


def test_any_lengths_with_grouped_heads_and_a_cache_full_of_rubbish():
    def f(q, k, v, lengths):
        return with_gradients(causal=True, kv_length=lengths)(q, k, v, q)

    checked = Checked(f, 2e-4, dynamic={"seq": 200, "key": 300})
    for queries, keys in [(1, 1), (1, 300), (2, 97), (6, 6), (45, 200), (200, 200), (50, 20)]:
        lengths = np.array([keys, keys // 2])
        k, v = normal(2, 2, 2, keys, 64)
        k[1, :, keys // 2 :] = v[1, :, keys // 2 :] = np.nan
        q = el.tensor(normal(2, queries, 2, 3, 64), ("batch", "seq", "heads", "group", "dim"))
        k, v = (el.tensor(x, ("batch", "heads", "key", "dim")) for x in (k, v))
        results = checked(q, k, v, el.tensor(lengths, ("batch",)))
        assert all(np.isfinite(x).all() for x in el.tree.flatten(results)[0])


@pytest.mark.parametrize("queries", [1, 41])
def test_masks_with_an_empty_row(queries):
    seen = RNG.random((4, queries, 130)) < 0.5
    seen[0, 0], seen[1, 0, :100] = False, False
    for mask in (seen, np.where(seen, normal(*seen.shape), -np.inf).astype(np.float32)):
        output, _ = check(with_gradients(), *operands(queries, 130), mask, tolerance=2e-5)
        assert not output.numpy()[:, 0, 0].any()


@pytest.mark.parametrize(("dtype", "causal"), [("int64", True), ("int32", False)])
def test_segments(dtype, causal):
    def f(segments, filled, *operands):
        return with_gradients(segments=segments, kv_length=filled, causal=causal)(*operands)

    segments = np.stack([np.repeat([7, -1, 2, 3], [100, 1, 70, 40]), np.arange(211) % 2]).astype(dtype)
    for queries in (211, 2):
        check(f, segments, np.array(211, dtype), *operands(queries, 211), tolerance=5e-5)


def test_float64():
    check(with_gradients(), *operands(37, 99, 5, 70, "float64"), tolerance=1e-12)


def test_a_narrow_cache_and_strided_operands_with_large_scores():
    def f(q, k, v):
        return [nn.attention(rows, k.mT[:, ::-1], v[..., ::2], scale=9.0) for rows in (q, q[:, :1])]

    check(
        f, normal(2, 40, 17), normal(2, 17, 101, dtype="bfloat16"), normal(2, 101, 40, dtype="float16"), tolerance=2e-4
    )
