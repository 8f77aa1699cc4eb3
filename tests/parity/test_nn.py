import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

import einloom as el
from einloom import nn

TARGETS = np.array([[1, -100, 4], [0, 0, 3]])
MASK = np.tril(np.ones((3, 6), bool), 1)


def _rope(x, cos, sin):
    first, second, rest = x[..., :2], x[..., 2:4], x[..., 4:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _interleaved_rope(x, cos, sin):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.complex(cos, sin)).flatten(-2)


def _cross_entropy(reduction):
    return (
        lambda x: nn.cross_entropy(x, TARGETS, axis=1, reduction=reduction),
        lambda x: functional.cross_entropy(x, torch.tensor(TARGETS), reduction=reduction),
        [(2, 5, 3)],
    )


def _convolution(of_x, of_weight, **options):
    ours, theirs = (nn.conv1d, functional.conv1d) if len(of_x) == 3 else (nn.conv2d, functional.conv2d)
    return (
        lambda x, w, b: ours(x, w, b, **options),
        lambda x, w, b: theirs(x.movedim(-1, 1), w, b, **options).movedim(1, -1),
        [of_x, of_weight, of_weight[:1]],
    )


def _pooling(ours, theirs):
    """After a ReLU, which makes ties."""
    settings = (3, 2), (2, 1), (1, 0)
    return (
        lambda x: ours(el.maximum(x, 0) + (x - el.stop_gradient(x)), *settings),
        lambda x: theirs((x.relu() + (x - x.detach())).movedim(-1, 1), *settings).movedim(1, -1),
        [(2, 7, 8, 3)],
    )


def _attend(q, k, v, mask=None, **options):
    return functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


QKV = [(2, 6, 3, 4), (2, 2, 6, 4), (2, 2, 6, 5)]
CASES = {
    "relu": (nn.relu, functional.relu, [(9,)]),
    "silu": (nn.silu, functional.silu, [(9,)]),
    "sigmoid": (nn.sigmoid, torch.sigmoid, [(9,)]),
    "softplus": (nn.softplus, functional.softplus, [(9,)]),
    "log_sigmoid": (nn.log_sigmoid, functional.logsigmoid, [(9,)]),
    "one_hot": (lambda x: x * nn.one_hot([2, 0], 3), lambda x: x * functional.one_hot(torch.tensor([2, 0]), 3), [(3,)]),
    "sort": (lambda x: el.sort(x, 0, descending=True), lambda x: x.sort(0, descending=True).values, [(9, 2)]),
    "gelu": (nn.gelu, functional.gelu, [(9,)]),
    "tanh gelu": (lambda x: nn.gelu(x, True), lambda x: functional.gelu(x, approximate="tanh"), [(9,)]),
    "softmax": (lambda x: nn.softmax(x * 500, 0), lambda x: torch.softmax(x * 500, 0), [(3, 4)]),
    "log_softmax": (nn.log_softmax, lambda x: torch.log_softmax(x, -1), [(3, 4)]),
    "logsumexp": (nn.logsumexp, lambda x: torch.logsumexp(x, -1), [(3, 4)]),
    "layer_norm": (
        lambda x, w, b: nn.layer_norm(x, w, b, (1, 2)),
        lambda x, w, b: functional.layer_norm(x, (3, 4), w, b),
        [(2, 3, 4), (3, 4), (3, 4)],
    ),
    "rms_norm": (nn.rms_norm, lambda x, w, b: functional.rms_norm(x, (4,), w, 1e-6) + b, [(3, 4), (4,), (4,)]),
    **{f"cross_entropy, {reduction}": _cross_entropy(reduction) for reduction in ("mean", "sum", "none")},
    "rope": (nn.rope, _rope, [(2, 3, 7), (3, 2), (3, 2)]),
    "interleaved rope": (lambda *a: nn.rope(*a, interleaved=True), _interleaved_rope, [(2, 3, 4), (3, 2), (3, 2)]),
    "conv2d": (
        lambda x, w, b: nn.conv2d(x, w, b, (2, 3), (1, 0)),
        lambda x, w, b: functional.conv2d(x.permute(0, 3, 1, 2), w, b, (2, 3), (1, 0)).permute(0, 2, 3, 1),
        [(2, 7, 8, 3), (4, 3, 3, 2), (4,)],
    ),
    "conv2d in groups": _convolution((2, 7, 8, 6), (4, 3, 3, 2), groups=2, dilation=(2, 3), padding=(1, 2)),
    "depthwise conv2d": _convolution((2, 9, 8, 3), (6, 1, 3, 2), groups=3, stride=(3, 2), dilation=(1, 2), padding=1),
    "conv1d": _convolution((2, 9, 3), (4, 3, 3), stride=2, padding=2, dilation=3),
    "conv1d in groups": _convolution((2, 9, 6), (9, 2, 3), groups=3),
    "depthwise conv1d": _convolution((2, 10, 5), (5, 1, 4), groups=5, stride=4),
    "max_pool2d": _pooling(nn.max_pool2d, functional.max_pool2d),
    "avg_pool2d": _pooling(nn.avg_pool2d, functional.avg_pool2d),
    "attention": (nn.attention, _attend, QKV),
    "masked attention": (lambda *a: nn.attention(*a, MASK), lambda *a: _attend(*a, torch.tensor(MASK)), QKV),
    "biased attention": (lambda *a: nn.attention(*a, scale=2), lambda *a: _attend(*a, scale=2), [*QKV, (6, 1, 6)]),
    "attention over a cache": (
        lambda *a: nn.attention(*a, causal=True, kv_length=4),
        lambda *a: _attend(*a, torch.tensor(MASK)),
        QKV,
    ),
}


@pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES.values(), ids=CASES)
def test_values_and_gradients(ours, theirs, shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in shapes]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    wanted, (got, back) = theirs(*tensors), el.vjp(ours, *arrays)
    assert_allclose(got, wanted.detach(), atol=1e-12)
    seed = rng.standard_normal(got.shape)
    for gradient, reference in zip(back(seed), torch.autograd.grad(wanted, tensors, torch.tensor(seed)), strict=True):
        assert_allclose(gradient, reference, atol=1e-10)


def test_named_attention_groups_heads_and_keeps_the_order_of_q():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(shape) for shape in [(2, 6, 3, 4), (2, 2, 6, 4), (2, 2, 6, 4)])
    named_q = el.tensor(q, ("batch", "heads", "t", "d")).split_axis("heads", kv=2, group=3).T
    named_k, named_v = (el.tensor(x, ("batch", "kv", "s", "d")) for x in (k, v))
    got = nn.attention(named_q, named_k.T, named_v, causal=True, query="t", key="s", dim="d")
    assert got.names == named_q.names
    assert_allclose(got.T.reshape(q.shape), nn.attention(q, k, v, causal=True), atol=1e-12)


def test_an_integer_mask_is_refused():
    with pytest.raises(el.Error, match="ambiguous"):
        nn.attention(*[np.ones((1, 2, 2))] * 3, mask=np.ones((2, 2), int))


def test_dropout_keeps_the_expectation():
    x, key = el.ones((100_000,)), el.random.key(0)
    dropped = nn.dropout(x, 0.2, key).numpy()
    assert set(dropped) == {0, 1.25} and dropped.mean() == pytest.approx(1, abs=0.01)
    assert_array_equal([nn.dropout(x, 0, key), nn.dropout(x, 1, key)], [x, 0 * x])
