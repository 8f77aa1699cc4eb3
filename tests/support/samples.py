"""A sample call of every primitive. tests/ops runs each through the compiler and through every transform."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import einloom as el
from einloom import nn
from tests.support.pages import grouped_contract, paged_attention, write_pages


class Sample(NamedTuple):
    function: Callable
    shapes: tuple
    low: float = -2
    high: float = 2

    def draw(self, seed=0, dtype="float64"):
        """Evenly spaced values in a random order, so that no two tie and none lies on a kink."""
        rng, sizes = np.random.default_rng(seed), [int(np.prod(shape)) for shape in self.shapes]
        steps = (rng.permutation(sum(sizes)) + rng.uniform(0.27, 0.33)) / sum(sizes)
        parts = np.split(self.low + (self.high - self.low) * steps, np.cumsum(sizes)[:-1])
        return tuple(el.tensor(part.reshape(shape).astype(dtype)) for part, shape in zip(parts, self.shapes))


def _on(function, *shapes, **domain):
    return Sample(function, shapes, **domain)


def _rank(x):
    """Integers that depend on the data, and so on the row under vmap."""
    return el.top_k(x, x.shape[-1])[1]


_double = el.custom_op("test.double", version=1, impl=lambda x: 2 * x, result=lambda x: x)
_double.def_jvp(lambda primals, tangents: (_double(*primals), _double(*tangents)))
_double.def_transpose(lambda cotangent, x: (_double(cotangent),))

_softplus = el.custom_jvp(lambda x: el.log1p(el.exp(x)))
_softplus.defjvp(lambda primals, tangents: (_softplus(*primals), tangents[0] * nn.sigmoid(primals[0])))


def _recurrence(w, h, xs):
    last, states = el.scan(lambda h, x: (el.tanh(h @ w + x),) * 2, h, xs)
    return last * states


def _nested_loops(c, xs):
    def outer(c, row):
        return el.scan(lambda c, x: (el.sin(c) * x, c * c), c, row, reverse=True)

    last, ys = el.scan(outer, c, xs)
    return last + ys


def _over_pages(q, keys, values):
    """Two sequences. The pages are made from few numbers, since finite differences visit each."""
    pages, slots = np.array([1, 1, 0]), np.array([0, 1, 0])
    empty = el.zeros((2, 2, 16, 3), q.dtype)
    keys = write_pages(empty.transpose(0, 1, 3, 2), pages, slots, keys, transposed=True)
    values = write_pages(empty, pages, slots, values, transposed=False)
    return paged_attention(_wide(q), keys, values, np.array([[1], [0]]), np.array([0, 0, 1]), slots + 1).astype(q.dtype)


def _wide(x):
    return x if x.dtype == "float64" else x.astype("float32")


_M, _ROW, _CUBE = (3, 5), (5,), (2, 3, 4)
_POSITIVE = {"low": 0.5, "high": 3}
_QKV = (2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 4)
_IDS = np.array([[2, 0], [-1, 2]])
_HOLES = np.arange(18).reshape(3, 6) % 4 > np.array([[0], [5], [1]])

SAMPLES = {
    **{f.__name__: _on(f, _M) for f in (el.exp, el.tanh, el.erf, el.sin, el.cos, el.abs, el.sign, el.floor)},
    **{f.__name__: _on(f, _M) for f in (nn.relu, nn.silu, nn.sigmoid, nn.gelu)},
    **{f.__name__: _on(f, _M, **_POSITIVE) for f in (el.log, el.log1p, el.sqrt, el.rsqrt)},
    "gelu, tanh form": _on(lambda x: nn.gelu(x, approximate=True), _M),
    "negative": _on(lambda x: -x, _M),
    "add, stretched": _on(lambda a, b: a + b, (3, 1), (1, 5)),
    "subtract": _on(lambda a, b: a - b, _M, _ROW),
    "multiply": _on(lambda a, b: a * b, _M, ()),
    "divide": _on(lambda a, b: a / b, _M, _M, **_POSITIVE),
    "floor_divide": _on(lambda a, b: a // (b + 0.013), _M, _M, **_POSITIVE),
    "remainder": _on(lambda a, b: a % (b + 0.013), _M, _M, **_POSITIVE),
    "power": _on(lambda a, b: a**b, _M, _M, **_POSITIVE),
    "whole powers": _on(lambda x: x**3 + x**7 / 64 + x**0, _M),
    "maximum": _on(el.maximum, _M, _ROW),
    "minimum": _on(el.minimum, _M, _M),
    "where": _on(lambda a, b: el.where((a < b) | ~(a <= 0) & (a != b) ^ (a == b), a * b, el.exp(b)), _M, _M),
    "stop_gradient": _on(lambda x: x * el.stop_gradient(el.sign(x)), _M),
    "astype": _on(lambda x: x * x.astype("int32").astype(x.dtype), _M),
    "random": _on(lambda x: nn.dropout(x, 0.5, el.random.key(1)), _M),
    "broadcast": _on(lambda x: el.broadcast_to(x, (2, 3, 4, 5)), (3, 1, 5)),
    "reshape": _on(lambda x: x.reshape(4, 6), _CUBE),
    "transpose": _on(lambda x: x.transpose(1, 2, 0), _CUBE),
    "slice": _on(lambda x: x[1, ::-2, 1:], _CUBE),
    "flip": _on(lambda x: x[::-1, None], _M),
    "pad": _on(lambda x: el.pad(x, ((1, 0), (2, 1)), constant_values=3), _M),
    "concat": _on(lambda a, b: el.concat([a, b, a], 1), _M, (3, 2)),
    "split": _on(lambda x: el.split(x, [1, 3], 1)[1] * el.split(x, [1, 3], 1)[2], _M),
    "iota": _on(lambda x: x * el.arange(5), _M),
    "sum": _on(lambda x: x.sum((0, 2)), _CUBE),
    "max": _on(lambda x: x.max(1, keepdims=True), _CUBE),
    "min": _on(lambda x: x.min(), _CUBE),
    "variance": _on(lambda x: x.var(-1), _CUBE),
    "cumsum": _on(lambda x: x.cumsum(1), _CUBE),
    "top_k": _on(lambda x: el.top_k(x, 2, 1)[0], _CUBE),
    "take": _on(lambda x: el.take(x, _IDS, 1), _CUBE),
    "take at computed places": _on(lambda x, y: el.take(x, _rank(y), 1), _CUBE, (3,)),
    "take_along_axis": _on(lambda x, y: el.take_along_axis(x, _rank(y), 1), _M, (3, 4)),
    "scatter_add": _on(lambda x, y: el.scatter_add(x, _IDS, y, 1), _CUBE, (2, 2, 2, 4)),
    "scatter_add at computed places": _on(lambda x, y: el.scatter_add(x, _rank(y) // 2, y), _ROW, (6,)),
    "dynamic_slice": _on(lambda x, y: el.dynamic_slice(x, y.argmax(1), 2, 1), _M, (3, 4)),
    "dynamic_update": _on(lambda x, y: el.dynamic_update(x, y, y.argmax(1), 1), _M, (3, 2)),
    "matmul": _on(el.matmul, (1, 2, 2, 3), (3, 1, 3, 4)),
    "matrix times vector": _on(el.matmul, _M, _ROW),
    "dot_general": _on(lambda a, b: el.dot_general(a, b, ((3, 0), (0, 2)), ((2,), (3,))), (2, 3, 4, 5), (5, 6, 2, 4)),
    "einsum": _on(lambda a, b, c: el.einsum("ij,kjj,kl->li", a, b, c), _M, (2, 5, 5), (2, 4)),
    "conv2d": _on(lambda x, w, b: nn.conv2d(x, w, b, (2, 1), (1, 2)), (2, 5, 4, 3), (2, 3, 3, 2), (2,)),
    "conv2d over patches": _on(lambda x, w: nn.conv2d(x, w, stride=2), (1, 4, 6, 3), (5, 3, 2, 2)),
    "softmax": _on(lambda x: nn.softmax(x, 1), _CUBE),
    "log_softmax": _on(nn.log_softmax, _CUBE),
    "logsumexp": _on(lambda x: nn.logsumexp(x, (0, 2)), _CUBE),
    "layer_norm": _on(nn.layer_norm, _M, _ROW, _ROW),
    "rms_norm": _on(lambda x, w: nn.rms_norm(x, w, axis=(0, 2)), _CUBE, (2, 4)),
    "cross_entropy": _on(lambda x: nn.cross_entropy(x, np.array([4, -100, 0])), _M),
    "rope": _on(nn.rope, (2, 3, 6), (3, 3), (3, 3)),
    "rope, interleaved and partial": _on(lambda x, c, s: nn.rope(x, c, s, interleaved=True), (3, 7), (3, 2), (3, 2)),
    "attention": _on(nn.attention, *_QKV),
    "causal attention over a cache": _on(lambda *a: nn.attention(*a, causal=True, kv_length=np.array([2, 5])), *_QKV),
    "attention with an empty row": _on(lambda *a: nn.attention(*a, _HOLES), *_QKV),
    "attention with a bias": _on(lambda *a: nn.attention(*a, scale=0.3), *_QKV, (4, 1, 6)),
    "attention in segments": _on(lambda *a: nn.attention(*a, segments=np.array([0, 0, 1, 1, 2, 2])), *_QKV),
    "attention over pages": _on(_over_pages, (3, 2, 2, 3), (3, 2, 3), (3, 2, 3)),
    "grouped product": _on(
        lambda x, w: grouped_contract(_wide(x), w, np.array([1, -1, 0])).astype(x.dtype), _M, (2, 5, 4)
    ),
    "scan": _on(_recurrence, (3, 3), (3,), (4, 3)),
    "scan within scan": _on(_nested_loops, (), (2, 3)),
    "checkpoint": _on(el.checkpoint(lambda a, b: el.tanh(a @ b.T) @ a), _M, _M),
    "custom_jvp": _on(_softplus, _M),
    "custom_op": _on(lambda x: _double(x * x), _M),
}
