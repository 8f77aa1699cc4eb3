"""The fused attention kernels against their decomposition."""

import numpy as np
import pytest

import einloom as el
from einloom import nn
from tests.support.compiled import Checked, assert_close, assert_same_bits, check, fenced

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


@pytest.mark.parametrize("heads", [1, 3])
def test_a_gradient_whose_few_heads_are_shared_out_by_rows(heads):
    def f(q, k, v, texts):
        return with_gradients(causal=True, segments=texts)(q, k.rename(seq="key"), v.rename(seq="key"), q)

    checked = Checked(f, 2e-4, dynamic={"seq": 400})
    for tokens in (1, 333):
        q = el.tensor(normal(tokens, heads, 3, 16), ("seq", "heads", "group", "dim"))
        k, v = (el.tensor(x, ("seq", "heads", "dim")) for x in normal(2, tokens, heads, 16))
        checked(q, k, v, el.tensor(np.arange(tokens) // 200, ("seq",)))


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


@pytest.mark.parametrize(("causal", "window"), [(True, 145), (False, 33)])
def test_a_window_over_a_cache_that_holds_rubbish_outside_it(causal, window):
    def f(q, k, v, filled):
        options = {"causal": causal, "kv_length": filled, "window": window}
        return with_gradients(**options)(q, k, v, q), nn.attention(q * 2, k, v, **options)

    checked = Checked(f, 2e-4, dynamic={"seq": 200, "key": 400})
    for queries, keys, filled in [
        (1, 400, 399),
        (2, 97, 40),
        (33, 33, 33),
        (65, 400, 353),
        (200, 200, 200),
        (50, 20, 9),
    ]:
        k, v = normal(2, 2, keys, 16)
        for unseen in (slice(max(filled - queries - window + 1, 0)), slice(filled, None)):
            k[:, unseen] = v[:, unseen] = np.nan
        q = el.tensor(normal(queries, 2, 2, 16), ("seq", "heads", "group", "dim"))
        results = checked(q, *(el.tensor(x, ("heads", "key", "dim")) for x in (k, v)), filled)
        assert all(np.isfinite(x).all() for x in el.tree.flatten(results)[0])


@pytest.mark.parametrize("masked_by", ["padding", "a bias"])
def test_a_window_on_both_sides_within_segments(masked_by):
    segments = np.stack([np.repeat([7, -1, 2, 3], [100, 1, 170, 40]), np.arange(311) // 3 % 2])
    masks = {"padding": [np.arange(311) < 290], "a bias": [normal(4, 311, 311)]}[masked_by]
    window = None if masked_by == "a bias" else 65
    check(with_gradients(segments=segments, window=window), *operands(311, 311, 8, 8), *masks, tolerance=5e-5)


@pytest.mark.parametrize(
    ("queries", "dtype", "tolerance"), [(1, "float32", 2e-5), (41, "float32", 5e-5), (9, "float64", 1e-12)]
)
def test_a_cap_under_a_bias_and_sinks_of_every_size(queries, dtype, tolerance):
    def f(q, k, v, seed, bias, sinks):
        def attend(q, k, v, sinks):
            return nn.attention(q, k, v, bias, scale=1.0, softcap=2.5, sinks=sinks)

        output, back = el.vjp(attend, q, k, v, sinks)
        return output, back(seed), attend(-q, k, v, sinks)

    bias = np.where(RNG.random((queries, 300)) < 0.5, normal(queries, 300, dtype=dtype), -np.inf)
    bias[1:2] = -np.inf
    sinks = np.array([[0.5, 6, -np.inf, 200], [-200, 3, 0, -2]], dtype)
    results = check(f, *operands(queries, 300, dtype=dtype), bias, sinks, tolerance=tolerance)
    assert all(np.isfinite(x).all() for x in el.tree.flatten(results)[0])


def test_float64():
    check(with_gradients(), *operands(37, 99, 5, 70, "float64"), tolerance=1e-12)


@pytest.mark.parametrize("queries", [1, 20])
def test_sinks_that_are_narrower_than_the_queries(queries):
    q, k, v, _ = operands(queries, 9, 4, 4, "float64")
    check(
        lambda *given: nn.attention(*given[:3], sinks=given[3]), q, k, v, normal(4, dtype="bfloat16"), tolerance=1e-12
    )


def test_a_narrow_cache_and_strided_operands_with_large_scores():
    def f(q, k, v):
        return [nn.attention(rows, k.mT[:, ::-1], v[..., ::2], scale=9.0) for rows in (q, q[:, :1])]

    check(
        f, normal(2, 40, 17), normal(2, 17, 101, dtype="bfloat16"), normal(2, 101, 40, dtype="float16"), tolerance=2e-4
    )


@pytest.mark.parametrize(("group", "dim", "cache"), [(1, 64, "float32"), (7, 40, "float16"), (2, 5, "float64")])
def test_decoding_over_a_long_cache_in_parts(group, dim, cache):
    def f(q, k, v, lengths, mask):
        return nn.attention(q, k, v, mask, causal=True, kv_length=lengths)

    checked, lengths = Checked(f, 1e-5, dynamic={"batch": 4, "seq": 9}), np.array([1500, 0, 17, 290])
    k, v = normal(2, 4, 2, 1500, dim, dtype=cache)
    for row, length in enumerate(lengths):
        k[row, :, length:] = v[row, :, length:] = np.nan
    k, v = (el.tensor(x, ("batch", "heads", "key", "dim")) for x in (k, v))
    mask = el.tensor(np.arange(1500) % 700 < 300, ("key",))  # hides whole parts
    for queries in (1, 2, 9):
        q = el.tensor(normal(4, queries, 2, group, dim), ("batch", "seq", "heads", "group", "dim"))
        arguments = q, k, v, el.tensor(lengths, ("batch",))
        together = checked(*arguments, mask).numpy()
        assert np.isfinite(together).all() and not together[1].any()
        assert_same_bits(checked(*[x[{"batch": slice(3, 4)}] for x in arguments], mask), together[3:])


def test_a_mask_that_all_rows_share():
    seen = RNG.random((2, 1, 1, 200)) < 0.8
    seen[1, ..., 150:] = False
    for mask in (seen, np.where(seen, normal(*seen.shape), -np.inf).astype(np.float32)):
        check(with_gradients(), *operands(128, 200), mask, tolerance=2e-5)


@pytest.mark.parametrize(
    ("dim", "value_dim", "options"),
    [
        (64, 64, {}),
        (17, 19, {"scale": 3.0}),
        (8, 8, {"scale": -1.0}),
        (16, 16, {"window": 51, "sinks": np.array([0, 1, 2, 3], np.float32)}),
        (16, 16, {"softcap": 1.5}),
    ],
)
def test_bfloat16(dim, value_dim, options):
    q, k, v, seed = operands(70, 301, dim, value_dim, "bfloat16")
    mask = (RNG.random((70, 301)) < 0.7) & (np.arange(70) > 0)[:, None]
    f = with_gradients(causal=True, **options)
    exact = f(*(el.tensor(x, dtype="float64") for x in (q, k, v, seed)), mask)
    got = el.jit(f)(*map(fenced, (q, k, v, seed, mask)))
    # Each weight and then the result is off by up to 1/256 of itself, and no value is over 5.
    assert_close(got[0].astype("float64"), exact[0], 5 / 128)
    for own, wanted in zip(el.tree.flatten(got)[0], el.tree.flatten(exact)[0], strict=True):
        assert np.linalg.norm(own.astype("float64") - wanted) < 0.02 * np.linalg.norm(wanted)
    assert not got[0].numpy()[:, :, 0].any()


def test_widened_bfloat16_operands_keep_the_accuracy_of_float32():
    def f(*qkv):
        return nn.attention(*[x.astype("float32") for x in qkv])

    check(f, *operands(70, 99, 32, 32, "bfloat16")[:3], tolerance=2e-6)
