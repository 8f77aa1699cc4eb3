"""Convolution and pooling against sums of slices, whose derivatives come from other rules."""

import itertools
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einloom as el
from einloom import nn
from tests.support.compiled import Checked, whole_numbers


def taps(x, size, stride, dilation=(1, 1)):
    places = [(n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(x.shape[1:], size, stride, dilation)]
    for tap in itertools.product(*map(range, size)):
        rows, columns = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip(tap, dilation, places, stride))
        yield tap, x[:, rows, columns]


def assert_same_with_gradients(ours, plain, rng, *arrays):
    (got, back), (wanted, plain_back) = el.vjp(ours, *arrays), el.vjp(plain, *arrays)
    seed = whole_numbers(rng, *wanted.shape, dtype="float64")
    for a, b in zip((got, *back(seed)), (wanted, *plain_back(seed)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-14, atol=1e-12, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_convolution(seed):
    rng = np.random.default_rng(seed)
    size, stride, dilation = (tuple(map(int, rng.integers(1, most, 2))) for most in (6, 5, 3))
    padding = tuple(tuple(map(int, rng.integers(0, 6, 2))) for _ in range(2))

    def plain(x, w):
        x = el.pad(x, ((0, 0), *padding, (0, 0)))
        return sum(seen @ w[:, :, i, j].T for (i, j), seen in taps(x, size, stride, dilation))

    x = whole_numbers(rng, 2, *rng.integers(9, 14, 2), 3, dtype="float64")
    w = whole_numbers(rng, 2, 3, *size, dtype="float64")
    assert_same_with_gradients(lambda x, w: nn.conv2d(x, w, None, stride, padding, 1, dilation), plain, rng, x, w)


@pytest.mark.parametrize("seed", range(30))
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    size, stride = (tuple(map(int, rng.integers(1, 5, 2))) for _ in range(2))
    padding = tuple(int(rng.integers(width // 2 + 1)) for width in size)
    margins = ((0, 0), *[(margin, margin) for margin in padding], (0, 0))

    def first_largest(x):
        seen = [seen for _, seen in taps(el.pad(x + 10, margins) - 10, size, stride)]
        return reduce(lambda best, tap: el.where(tap > best, tap, best), seen)

    def mean(x):
        return sum(seen for _, seen in taps(el.pad(x, margins), size, stride)) / (size[0] * size[1])

    x = whole_numbers(rng, 2, *rng.integers(4, 10, 2), 3, dtype="float64")
    assert_same_with_gradients(lambda x: nn.max_pool2d(x, size, stride, padding), first_largest, rng, x)
    assert_same_with_gradients(lambda x: nn.avg_pool2d(x, size, stride, padding), mean, rng, x)


def test_pooling_keeps_names_and_nan_and_takes_integers():
    x = el.tensor([[[[1], [np.nan], [5], [2]], [[3], [0], [4], [8]]]], ("batch", "y", "x", "channel"))
    pooled, back = el.vjp(lambda x: nn.max_pool2d(x, 2), x)
    assert pooled.names == x.names
    assert_array_equal(pooled.numpy().ravel(), [np.nan, 8])
    assert_array_equal(back(el.ones_like(pooled))[0].numpy().ravel(), [0, 1, 0, 0, 0, 0, 0, 1])
    whole = -el.arange(1, 5).reshape(1, 2, 2, 1)
    assert nn.max_pool2d(whole, 2, padding=1).numpy().ravel().tolist() == [-1, -2, -3, -4]
    assert nn.avg_pool2d(whole, 2).item() == -2.5


@pytest.mark.parametrize("pool", [nn.max_pool2d, nn.avg_pool2d])
def test_pooling_along_dynamic_axes(pool):
    def f(x):
        pooled, back = el.vjp(lambda x: pool(x, (4, 2), (3, 1), (1, 0)), x)
        return pooled, back(pooled)

    rng, compiled = np.random.default_rng(0), Checked(f, dynamic={"y": 12, "x": 5})
    for height, width in [(2, 2), (3, 5), (7, 3), (12, 4)]:
        compiled(el.tensor(whole_numbers(rng, 2, height, width, 5), ("batch", "y", "x", "channel")))
    with pytest.raises(el.Error, match="padded length"):
        el.jit(f, dynamic={"y": 12})(el.ones((2, 1, 3, 5), names=("batch", "y", "x", "channel")))


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((4, 4, 1), (2,), "batch, height, width, channels"),
        ((1, 3, 8, 8), (4,), "does not fit.*NHWC"),
        ((1, 4, 4, 1), (0,), "size must be"),
        ((1, 4, 4, 1), (2, (1, 1, 1)), "stride must be"),
        ((1, 4, 4, 1), (2, 1, 2), "at most half"),
    ],
)
def test_bad_pooling(shape, arguments, message):
    with pytest.raises(el.Error, match=f"(?s){message}.*test_windows.py"):
        nn.max_pool2d(el.ones(shape), *arguments)
