"""A researcher's programs, each written once for a `Library`, which is einloom or JAX."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    """What the two spell differently. `xp` has the array functions, and `nn` the activations."""

    xp: Any
    nn: Any
    grad: Callable
    jvp: Callable
    jacrev: Callable
    vmap: Callable
    scan: Callable
    map_trees: Callable
    top_k: Callable
    conv2d: Callable  # (NHWC, OIHW, stride, padding)
    max_pool2d: Callable  # (NHWC, size, stride)
    update: Callable  # (x, new, start, axis)
    attention: Callable  # causal, of [batch, heads, seq, dim]


class Case(NamedTuple):
    work: str
    function: Callable  # of a Library and the arguments
    arguments: Callable[[], tuple]


CASES: list[Case] = []
_rng = np.random.default_rng(0)


def case(work: str, arguments: Callable[[], tuple]) -> Callable:
    def enter(function: Callable) -> Callable:
        CASES.append(Case(work, function, arguments))
        return function

    return enter


def normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


def weight(*shape: int) -> np.ndarray:
    """For `x @ weight`."""
    return normal(*shape) * shape[-2] ** -0.5


def kernel(outputs: int, inputs: int, width: int = 3) -> np.ndarray:
    return normal(outputs, inputs, width, width) * (inputs * width * width) ** -0.5


def integers(limit: int, *shape: int) -> np.ndarray:
    return _rng.integers(0, limit, shape, np.int32)


def _cross_entropy(lib, logits, targets):
    return -lib.xp.take_along_axis(lib.nn.log_softmax(logits), targets[..., None], -1).mean()


@case("transposing 4096 × 4096", lambda: (normal(4096, 4096),))
def transposing(lib, x):
    return x.T


@case("row sums of 4096 × 4096", lambda: (normal(4096, 4096),))
def row_sums(lib, x):
    return x.sum(1)


@case("column means and variances of 4096 × 4096", lambda: (normal(4096, 4096),))
def column_moments(lib, x):
    return x.mean(0), x.var(0)


@case("a sum over 16 million products", lambda: (normal(1 << 24), normal(1 << 24)))
def long_sum(lib, x, y):
    return (lib.xp.tanh(x) * y).var()


@case("`sin`, `cos` and a power, elementwise", lambda: (normal(2048, 2048),))
def transcendentals(lib, x):
    return lib.xp.sin(x) * lib.xp.cos(2 * x) + abs(x) ** 1.7


@case("distances between 2,048 points", lambda: (normal(2048, 32),))
def distances(lib, x):
    return abs(x[:, None] - x[None]).sum(-1)


@case("a 3 × 3 convolution's gradient, 16 × 32 × 32 × 64", lambda: (normal(16, 32, 32, 64), kernel(64, 64)))
def convolution(lib, x, w):
    return lib.grad(lambda x, w: (lib.conv2d(x, w, 1, 1) ** 2).mean(), (0, 1))(x, w)


def _resnet_arguments():
    channels = (32, 32), (32, 64), (64, 128)
    stages = [(kernel(out, into), kernel(out, out), kernel(out, into, 1)) for into, out in channels]
    return (kernel(32, 3), stages, weight(128, 10)), normal(32, 32, 32, 3), integers(10, 32)


@case("a small ResNet's gradient", _resnet_arguments)
def resnet(lib, params, images, labels):
    def normalised(x):
        return (x - x.mean((0, 1, 2))) / lib.xp.sqrt(x.var((0, 1, 2)) + 1e-5)

    def loss(params):
        stem, stages, head = params
        x = lib.nn.silu(lib.conv2d(images, stem, 1, 1))
        for number, (first, second, shortcut) in enumerate(stages):
            stride = 2 if number else 1
            hidden = lib.nn.silu(normalised(lib.conv2d(x, first, stride, 1)))
            x = lib.nn.silu(normalised(lib.conv2d(hidden, second, 1, 1)) + lib.conv2d(x, shortcut, stride, 0))
        return _cross_entropy(lib, x.mean((1, 2)) @ head, labels)

    return lib.grad(loss)(params)


@case("max pooling's gradient, 3 × 3 by 2", lambda: (normal(32, 56, 56, 64),))
def pooling(lib, x):
    return lib.grad(lambda x: (lib.max_pool2d(x, 3, 2) ** 2).mean())(x)


@case(
    "an LSTM's gradient, as a scan of 64 steps",
    lambda: ((weight(128, 1024), weight(256, 1024), normal(1024)), normal(64, 32, 128)),
)
def lstm(lib, params, xs):
    def loss(params):
        from_input, from_state, bias = params

        def step(state, x):
            hidden, cell = state
            enter, forget, new, leave = lib.xp.split(x @ from_input + hidden @ from_state + bias, 4, -1)
            cell = lib.nn.sigmoid(forget) * cell + lib.nn.sigmoid(enter) * lib.xp.tanh(new)
            hidden = lib.nn.sigmoid(leave) * lib.xp.tanh(cell)
            return (hidden, cell), hidden

        start = lib.xp.zeros((xs.shape[1], from_state.shape[0]))
        return (lib.scan(step, (start, start), xs)[1] ** 2).mean()

    return lib.grad(loss)(params)


@case(
    "a selective scan's gradient",
    lambda: (normal(256, 8, 256), normal(256, 8, 256), normal(256, 16), normal(256, 8, 16), normal(256, 8, 16)),
)
def selective_scan(lib, *arguments):
    def loss(inputs, steps, log_rates, writes, reads):
        def step(state, token):
            x, delta, write, read = token
            decay = lib.xp.exp(-delta[..., None] * lib.xp.exp(log_rates))
            state = decay * state + (delta * x)[..., None] * write[:, None]
            return state, (state * read[:, None]).sum(-1)

        start = lib.xp.zeros((inputs.shape[1], *log_rates.shape))
        return (lib.scan(step, start, (inputs, lib.nn.softplus(steps), writes, reads))[1] ** 2).mean()

    return lib.grad(loss, (0, 1, 2, 3, 4))(*arguments)


def _mlp(lib, layers, x):
    for w in layers[:-1]:
        x = lib.xp.tanh(x @ w)
    return x @ layers[-1]


def _layers(*widths):
    return [weight(into, out) for into, out in zip(widths, widths[1:])]  # noqa: RUF007


@case(
    "an MLP's Hessian-vector product",
    lambda: (_layers(784, 512, 512, 10), _layers(784, 512, 512, 10), normal(256, 784), integers(10, 256)),
)
def hessian_vector(lib, layers, direction, x, labels):
    gradient = lib.grad(lambda layers: _cross_entropy(lib, _mlp(lib, layers, x), labels))
    return lib.jvp(gradient, (layers,), (direction,))[1]


@case("Jacobians under `vmap`", lambda: (_layers(64, 256, 256, 32), normal(256, 64)))
def jacobians(lib, layers, xs):
    return lib.vmap(lib.jacrev(lambda x: _mlp(lib, layers, x)))(xs)


@case(
    "routed experts' gradient",
    lambda: (weight(256, 8), weight(8, 256, 512), weight(8, 512, 256), normal(512, 256)),
)
def experts(lib, router, up, down, x):
    def loss(router, up, down):
        scores, chosen = lib.top_k(x @ router, 2)
        gates = (lib.nn.one_hot(chosen, 8) * lib.nn.softmax(scores)[..., None]).sum(1)
        hidden = lib.nn.silu(lib.xp.einsum("td,edh->eth", x, up))
        return (lib.xp.einsum("eth,ehd->td", hidden * gates.T[..., None], down) ** 2).mean()

    return lib.grad(loss, (0, 1, 2))(router, up, down)


@case("windowed ALiBi attention's gradient, as a formula", lambda: tuple(normal(3, 4, 8, 512, 64)))
def alibi(lib, *operands):
    def loss(q, k, v):
        positions = lib.xp.arange(q.shape[2])
        back = positions[:, None] - positions
        slopes = 0.5 ** (1.0 + lib.xp.arange(q.shape[1]))
        scores = q @ k.mT / 8 - slopes[:, None, None] * back
        return ((lib.nn.softmax(lib.xp.where((back >= 0) & (back < 128), scores, -np.inf)) @ v) ** 2).mean()

    return lib.grad(loss, (0, 1, 2))(*operands)


_WIDTH, _HEADS, _VOCABULARY, _CONTEXT = 256, 4, 2048, 128


def _gpt_params():
    shapes = (_WIDTH, 3 * _WIDTH), (_WIDTH, _WIDTH), (_WIDTH, 4 * _WIDTH), (4 * _WIDTH, _WIDTH)
    blocks = [[weight(*shape) for shape in shapes] for _ in range(4)]
    return normal(_VOCABULARY, _WIDTH), normal(_CONTEXT, _WIDTH), blocks, weight(_WIDTH, _VOCABULARY)


def _gpt(lib, params, ids, positions, attend):
    """`attend` takes the block's number, and its queries, keys and values."""

    def norm(x):
        return (x - x.mean(-1, keepdims=True)) / lib.xp.sqrt(x.var(-1, keepdims=True) + 1e-5)

    tokens, places, blocks, head = params
    x = tokens[ids] + places[positions]
    for number, (to_heads, from_heads, up, down) in enumerate(blocks):
        parts = lib.xp.split(norm(x) @ to_heads, 3, -1)
        q, k, v = (part.reshape(*ids.shape, _HEADS, -1).transpose(0, 2, 1, 3) for part in parts)
        x = x + attend(number, q, k, v).transpose(0, 2, 1, 3).reshape(x.shape) @ from_heads
        x = x + lib.nn.gelu(norm(x) @ up, approximate=True) @ down
    return norm(x) @ head


@case("a small GPT's training step", lambda: (_gpt_params(), integers(_VOCABULARY, 8, _CONTEXT + 1)))
def gpt_training(lib, params, ids):
    """The first step of SGD with momentum, whose state is then the gradient."""

    def loss(params):
        logits = _gpt(lib, params, ids[:, :-1], lib.xp.arange(_CONTEXT), lambda _, *qkv: lib.attention(*qkv))
        return _cross_entropy(lib, logits, ids[:, 1:])

    velocity = lib.grad(loss)(params)
    return lib.map_trees(lambda old, change: old - 0.1 * change, params, velocity), velocity


@case(
    "a small GPT's sampling loop", lambda: (_gpt_params(), integers(_VOCABULARY, 1, 1), normal(_CONTEXT, _VOCABULARY))
)
def gpt_sampling(lib, params, first, noise):
    """The noise is an argument, since the two libraries draw different numbers."""

    def step(state, given):
        (token, caches), (position, jitter) = state, given
        caches = list(caches)

        def attend(number, q, *new):
            keys, values = caches[number] = tuple(lib.update(*pair, position, 2) for pair in zip(caches[number], new))
            scores = lib.xp.where(lib.xp.arange(_CONTEXT) <= position, q @ keys.mT / 8, -np.inf)
            return lib.nn.softmax(scores) @ values

        token = (_gpt(lib, params, token, position, attend) + jitter).argmax(-1).astype("int32")
        return (token, caches), token

    empty = lib.xp.zeros((1, _HEADS, _CONTEXT, _WIDTH // _HEADS))
    return lib.scan(step, (first, [(empty, empty)] * len(params[2])), (lib.xp.arange(_CONTEXT), noise))[1]
