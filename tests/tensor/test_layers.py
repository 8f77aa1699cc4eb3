"""Activations, one-hot rows and convolutions against NumPy. tests/parity compares them with PyTorch."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import einloom as el
from einloom import nn
from tests.support.compiled import Checked, assert_close, check, eps, whole_numbers
from tests.support.numbers import eagerly

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("transform", [eagerly, el.jit])
@pytest.mark.parametrize(("function", "sign"), [(nn.softplus, 1), (nn.log_sigmoid, -1)])
def test_softplus_and_its_derivatives_at_every_magnitude(function, sign, transform, dtype):
    magnitudes = np.geomspace(1e-30, 85, 400)
    x = np.concatenate([-magnitudes, [-0.0, 0.0], magnitudes]).astype(dtype)
    slope = el.grad(lambda x: function(x).sum())
    got = transform(lambda x: (function(x), slope(x), el.grad(lambda x: slope(x).sum())(x)))(x)
    u = sign * x.astype("float64")
    wanted = sign * np.logaddexp(0, u), 1 / (1 + np.exp(-u)), sign / (2 * np.cosh(u / 2)) ** 2
    for ours, exact in zip(got, wanted, strict=True):
        assert ours.dtype == dtype
        assert_allclose(np.asarray(ours, "float64"), exact, rtol=eps(dtype) * (1 if dtype == "bfloat16" else 6))


@pytest.mark.parametrize("ids", [2, [], [[0, 3], [3, 1]], np.int32([1])], ids=str)
def test_one_hot(ids):
    assert_close(check(lambda: nn.one_hot(ids, 4)), np.eye(4, dtype="int64")[ids])


@pytest.mark.parametrize("options", [{"dynamic": {"seq": 9}}, {"shard": {"seq": 2}}], ids=str)
def test_one_hot_of_named_ids(options):
    f = Checked(lambda ids: nn.one_hot(ids, ids.sizes["seq"], axis="expert"), **options)
    got = f(el.tensor([2, 0, 2], "seq"))
    assert (got.names, got.numpy().tolist()) == (("seq", "expert"), [[0, 0, 1], [1, 0, 0], [0, 0, 1]])


@pytest.mark.parametrize("transform", [eagerly, el.jit])
@pytest.mark.parametrize("wrong", [-1, 4])
def test_an_id_out_of_range(transform, wrong):
    with pytest.raises(IndexError, match=f"{wrong} is out of range for an id of one_hot, which takes 0 to 3"):
        transform(lambda ids: nn.one_hot(ids, 4))(np.array([0, wrong]))


def _convolved(x, w, stride=1, padding=0, groups=1, dilation=1):
    """NLC and OIK."""
    padded = np.pad(x, ((0, 0), np.broadcast_to(padding, 2), (0, 0)))
    windows = sliding_window_view(padded, (w.shape[2] - 1) * dilation + 1, 1)[:, ::stride, :, ::dilation]
    pairs = zip(np.split(windows, groups, 2), np.split(w, groups))
    return np.concatenate([np.einsum("nlik,oik->nlo", *pair) for pair in pairs], -1)


CONVOLUTIONS = {
    "dense": ((4, 6, 3), {}),
    "over patches": ((4, 6, 3), {"stride": 3}),
    "dilated by its stride": ((4, 6, 2), {"stride": 2, "dilation": 2, "padding": (0, 1)}),
    "in groups": ((4, 3, 3), {"groups": 2, "stride": 2, "padding": (0, 3), "dilation": 2}),
    "depthwise": ((6, 1, 3), {"groups": 6}),
    "depthwise and causal": ((6, 1, 4), {"groups": 6, "padding": (3, 0)}),
    "depthwise, two outputs each": ((12, 1, 2), {"groups": 6, "stride": 3, "padding": 1, "dilation": 5}),
}


@pytest.mark.parametrize(("shape", "options"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
@pytest.mark.parametrize("compiling", [{}, {"dynamic": {"seq": 20}}, {"shard": {"in": 2, "out": 2}}], ids=str)
def test_conv1d_and_its_gradients(shape, options, compiling):
    def both(x, w):
        y, back = el.vjp(lambda x, w: nn.conv1d(x, w, **options), x, w)
        return y, *back(y)

    f = Checked(both, **compiling)
    for length in (6, 11) if "dynamic" in compiling else (9,):
        x, w = whole_numbers(RNG, 2, length, 6), whole_numbers(RNG, *shape)
        y, of_x, of_w = f(el.tensor(x, ("batch", "seq", "in")), el.tensor(w, ("out", "own", "tap")))
        assert y.names == ("batch", "seq", "out")
        assert_close(y, _convolved(x, w, **options))
        assert (of_x.numpy() * x).sum() == (of_w.numpy() * w).sum() == (y.numpy() ** 2).sum()


def test_a_depthwise_kernel_too_wide_for_one_loop():
    x, w = whole_numbers(RNG, 1, 45, 19), whole_numbers(RNG, 19, 1, 40)
    assert_close(check(lambda x, w: nn.conv1d(x, w, groups=19), x, w), _convolved(x, w, groups=19))


@pytest.mark.parametrize("groups", [1, 6])
@pytest.mark.parametrize(
    ("dtypes", "result"), [(("int32", "int32"), "int32"), (("float32", "bfloat16"), "float32")], ids=str
)
def test_convolutions_promote(groups, dtypes, result):
    x, w = whole_numbers(RNG, 2, 9, 6), whole_numbers(RNG, 6, 6 // groups, 3)
    got = check(lambda x, w: nn.conv1d(x, w, groups=groups), x.astype(dtypes[0]), w.astype(dtypes[1]))
    assert_close(got, _convolved(x, w, groups=groups).astype(result))


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("stride", [1, 4])
def test_a_dynamic_axis_that_turns_out_shorter_than_the_kernel(groups, stride):
    f = el.jit(lambda x: nn.conv1d(x, el.ones((2, 2 // groups, 4)), stride=stride, groups=groups), dynamic={"seq": 9})
    assert f(el.ones((1, 4, 2), names=("batch", "seq", "in"))).shape == (1, 1, 2)
    with pytest.raises(el.Error, match="2 is out of range for the padded length of conv1d's input, which takes 4 to"):
        f(el.ones((1, 2, 2), names=("batch", "seq", "in")))


X, W = np.ones((1, 5, 4), "float32"), np.ones((6, 4, 3), "float32")
MISTAKES = {
    "one_hot needs integers": lambda: nn.one_hot([0.0], 3),
    "classes cannot be negative": lambda: nn.one_hot([0], -1),
    "the new axis needs a name": lambda: nn.one_hot(el.tensor([0], "seq"), 3),
    "is unnamed, so leave out axis": lambda: nn.one_hot([0], 3, axis="class"),
    '"seq" would appear twice': lambda: nn.one_hot(el.tensor([0], "seq"), 3, axis="seq"),
    r"must be \[batch, length, in\] and \[out, in, length\]": lambda: nn.conv1d(X[0], W),
    r"and \[out, in / 2, length\]": lambda: nn.conv1d(X, W, groups=2),
    "do not divide into 4 groups": lambda: nn.conv1d(X, W[:, :1], groups=4),
    "groups must be .* at least 1": lambda: nn.conv1d(X, W, groups=0),
    "dilation must be .* at least 1": lambda: nn.conv1d(X, W, dilation=0),
    "padding must be .* at least 0": lambda: nn.conv1d(X, W, padding=(1, -1)),
    "padding must be .* not 'full'": lambda: nn.conv1d(X, W, padding="full"),
    r"padding must be .* not \(1, 1, 1\)": lambda: nn.conv1d(X, W, padding=(1, 1, 1)),
    "the kernel does not fit": lambda: nn.conv1d(X, W, dilation=3),
    "needs one entry per output": lambda: nn.conv1d(X, W, np.ones(4)),
    r"stride must be an int or \(height, width\)": lambda: nn.conv2d(X[None], W[..., None], stride=(1, 1, 1)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_bad_arguments(message):
    with pytest.raises(el.Error, match=message):
        MISTAKES[message]()
