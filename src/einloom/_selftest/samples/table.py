"""A sample call of every primitive. The self-test runs each on a device, and the tests through every transform."""

from __future__ import annotations

from typing import Any

import numpy as np

import einloom as el
from einloom import Tensor, nn
from einloom._ops.windows import SlidingWindow
from einloom._selftest.samples.arrays import ARRAY_SAMPLES
from einloom._selftest.samples.attention import ATTENTION_SAMPLES
from einloom._selftest.samples.control import CONTROL_SAMPLES
from einloom._selftest.samples.elementwise import ELEMENTWISE_SAMPLES
from einloom._selftest.samples.grouped import GROUPED_SAMPLES
from einloom._selftest.samples.indexing import INDEXING_SAMPLES
from einloom._selftest.samples.pages import apply
from einloom._selftest.samples.recurrences import RECURRENCE_SAMPLES
from einloom._selftest.samples.sample import on


def _rank(x: Tensor) -> Tensor:
    """Integers that depend on the data, and so on the row under vmap."""
    return el.top_k(x, x.shape[-1])[1]


_double = el.custom_op("einloom.selftest.double", version=1, impl=lambda x: 2 * x, result=lambda x: x)
_double.def_jvp(lambda primals, tangents: (_double(*primals), _double(*tangents)))
_double.def_transpose(lambda cotangent, x: (_double(cotangent),))

_softplus = el.custom_jvp(lambda x: el.log1p(el.exp(x)))
_softplus.defjvp(lambda primals, tangents: (_softplus(*primals), tangents[0] * nn.sigmoid(primals[0])))


def _recurrence(w: Tensor, h: Tensor, xs: Tensor) -> Any:
    last, states = el.scan(lambda h, x: (el.tanh(h @ w + x),) * 2, h, xs)
    return last * states


def _nested_loops(c: Tensor, xs: Tensor) -> Any:
    def outer(c: Tensor, row: Tensor) -> Any:
        return el.scan(lambda c, x: (el.sin(c) * x, c * c), c, row, reverse=True)

    last, ys = el.scan(outer, c, xs)
    return last + ys


_M, _ROW, _CUBE = (3, 5), (5,), (2, 3, 4)
_POSITIVE = {"low": 0.5, "high": 3}
_IDS = np.array([[2, 0], [-1, 2]])

SAMPLES = {
    **{f.__name__: on(f, _M) for f in (el.exp, el.tanh, el.erf, el.sin, el.cos, el.abs, el.sign, el.floor)},
    **{f.__name__: on(f, _M) for f in (nn.relu, nn.silu, nn.sigmoid, nn.gelu, nn.softplus, nn.log_sigmoid)},
    **{f.__name__: on(f, _M, **_POSITIVE) for f in (el.log, el.log1p, el.sqrt, el.rsqrt)},
    "gelu, tanh form": on(lambda x: nn.gelu(x, approximate=True), _M),
    "negative": on(lambda x: -x, _M),
    "add, stretched": on(lambda a, b: a + b, (3, 1), (1, 5)),
    "subtract": on(lambda a, b: a - b, _M, _ROW),
    "multiply": on(lambda a, b: a * b, _M, ()),
    "divide": on(lambda a, b: a / b, _M, _M, **_POSITIVE),
    "floor_divide": on(lambda a, b: a // (b + 0.013), _M, _M, **_POSITIVE),
    "remainder": on(lambda a, b: a % (b + 0.013), _M, _M, **_POSITIVE),
    "power": on(lambda a, b: a**b, _M, _M, **_POSITIVE),
    "whole powers": on(lambda x: x**3 + x**7 / 64 + x**0, _M),
    "maximum": on(el.maximum, _M, _ROW),
    "minimum": on(el.minimum, _M, _M),
    "where": on(lambda a, b: el.where((a < b) | ~(a <= 0) & (a != b) ^ (a == b), a * b, el.exp(b)), _M, _M),
    "stop_gradient": on(lambda x: x * el.stop_gradient(el.sign(x)), _M),
    "astype": on(lambda x: x * x.astype("int32").astype(x.dtype), _M),
    "random": on(lambda x: nn.dropout(x, 0.5, el.random.key(1)), _M),
    "broadcast": on(lambda x: el.broadcast_to(x, (2, 3, 4, 5)), (3, 1, 5)),
    "reshape": on(lambda x: x.reshape(4, 6), _CUBE),
    "transpose": on(lambda x: x.transpose(1, 2, 0), _CUBE),
    "slice": on(lambda x: x[1, ::-2, 1:], _CUBE),
    "flip": on(lambda x: x[::-1, None], _M),
    "pad": on(lambda x: el.pad(x, ((1, 0), (2, 1)), constant_values=3), _M),
    "concat": on(lambda a, b: el.concat([a, b, a], 1), _M, (3, 2)),
    "split": on(lambda x: el.split(x, [1, 3], 1)[1] * el.split(x, [1, 3], 1)[2], _M),
    "iota": on(lambda x: x * el.arange(5), _M),
    "sum": on(lambda x: x.sum((0, 2)), _CUBE),
    "max": on(lambda x: x.max(1, keepdims=True), _CUBE),
    "min": on(lambda x: x.min(), _CUBE),
    "variance": on(lambda x: x.var(-1), _CUBE),
    "cumsum": on(lambda x: x.cumsum(1), _CUBE),
    "top_k": on(lambda x: el.top_k(x, 2, 1)[0], _CUBE),
    "sort": on(lambda x: el.sort(x, 1), _CUBE),
    "argsort, descending": on(lambda x: x * el.argsort(x, descending=True), _M),
    "one_hot": on(lambda x: x * nn.one_hot(x.argmax(1), 5), _M),
    "take": on(lambda x: el.take(x, _IDS, 1), _CUBE),
    "take at computed places": on(lambda x, y: el.take(x, _rank(y), 1), _CUBE, (3,)),
    "take_along_axis": on(lambda x, y: el.take_along_axis(x, _rank(y), 1), _M, (3, 4)),
    "scatter_add": on(lambda x, y: el.scatter_add(x, _IDS, y, 1), _CUBE, (2, 2, 2, 4)),
    "scatter_add at computed places": on(lambda x, y: el.scatter_add(x, _rank(y) // 2, y), _ROW, (6,)),
    "dynamic_slice": on(lambda x, y: el.dynamic_slice(x, y.argmax(1), 2, 1), _M, (3, 4)),
    "dynamic_update": on(lambda x, y: el.dynamic_update(x, y, y.argmax(1), 1), _M, (3, 2)),
    "matmul": on(el.matmul, (1, 2, 2, 3), (3, 1, 3, 4)),
    "matrix times vector": on(el.matmul, _M, _ROW),
    "dot_general": on(lambda a, b: el.dot_general(a, b, ((3, 0), (0, 2)), ((2,), (3,))), (2, 3, 4, 5), (5, 6, 2, 4)),
    "einsum": on(lambda a, b, c: el.einsum("ij,kjj,kl->li", a, b, c), _M, (2, 5, 5), (2, 4)),
    "conv2d": on(lambda x, w, b: nn.conv2d(x, w, b, (2, 1), (1, 2)), (2, 5, 4, 3), (2, 3, 3, 2), (2,)),
    "conv2d over patches": on(lambda x, w: nn.conv2d(x, w, stride=2), (1, 4, 6, 3), (5, 3, 2, 2)),
    "conv2d in groups": on(lambda x, w: nn.conv2d(x, w, groups=2, dilation=(2, 1)), (1, 5, 3, 4), (6, 2, 2, 2)),
    "conv2d, depthwise": on(lambda x, w: nn.conv2d(x, w, None, (1, 2), 1, groups=2), (1, 3, 4, 2), (4, 1, 2, 3)),
    "conv1d": on(lambda x, w, b: nn.conv1d(x, w, b, 2, (2, 1), dilation=2), (2, 6, 3), (2, 3, 3), (2,)),
    "conv1d, depthwise": on(lambda x, w: nn.conv1d(x, w, padding=(4, 0), groups=3, dilation=2), (2, 5, 3), (3, 1, 3)),
    "max_pool2d": on(lambda x: nn.max_pool2d(x, (3, 2), (2, 1), 1), (1, 5, 3, 2)),
    "avg_pool2d": on(lambda x: nn.avg_pool2d(x, (2, 3), (3, 2), (0, 1)), (2, 6, 4, 1)),
    "window": on(lambda x: apply(SlidingWindow(1, places=2, width=3, stride=2, dilation=2, start=1), x), (2, 8, 2)),
    "softmax": on(lambda x: nn.softmax(x, 1), _CUBE),
    "log_softmax": on(nn.log_softmax, _CUBE),
    "logsumexp": on(lambda x: nn.logsumexp(x, (0, 2)), _CUBE),
    "layer_norm": on(nn.layer_norm, _M, _ROW, _ROW),
    "rms_norm": on(lambda x, w: nn.rms_norm(x, w, axis=(0, 2)), _CUBE, (2, 4)),
    "cross_entropy": on(lambda x: nn.cross_entropy(x, np.array([4, -100, 0])), _M),
    "rope": on(nn.rope, (2, 3, 6), (3, 3), (3, 3)),
    "rope, interleaved and partial": on(lambda x, c, s: nn.rope(x, c, s, interleaved=True), (3, 7), (3, 2), (3, 2)),
    **ATTENTION_SAMPLES,
    **GROUPED_SAMPLES,
    **RECURRENCE_SAMPLES,
    **ELEMENTWISE_SAMPLES,
    **ARRAY_SAMPLES,
    **INDEXING_SAMPLES,
    **CONTROL_SAMPLES,
    "scan": on(_recurrence, (3, 3), (3,), (4, 3)),
    "scan within scan": on(_nested_loops, (), (2, 3)),
    "checkpoint": on(el.checkpoint(lambda a, b: el.tanh(a @ b.T) @ a), _M, _M),
    "custom_jvp": on(_softplus, _M),
    "custom_op": on(lambda x: _double(x * x), _M),
}
