from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom import nn
from tests.support.compiled import assert_close, assert_same_bits
from tests.support.numbers import eagerly

RNG = np.random.default_rng(0)
X, W = RNG.standard_normal((2, 32, 32)).astype("float32")
# Far below what rounding an operand changes, and above the error of float32 sums.
TOLERANCE = 1e-4


def rounding(f):
    return el.with_precision(f, "bfloat16")


def exact(f):
    return el.with_precision(f, "float32")


def rounded(x):
    return x.astype("bfloat16").astype("float32")


PRODUCTS = {
    "matmul": el.matmul,
    "contract": lambda x, w: el.contract(x.named("m", "k"), w.named("k", "n"), "k"),
    "einsum": lambda x, w: el.einsum("ab,cb->ca", x, w),
    "dot_general": lambda x, w: el.dot_general(x, w, (0, 0)),
    "conv1d": lambda x, w: nn.conv1d(x[None], w.reshape(16, 16, 4), groups=2),
    "grouped_contract": lambda x, w: el.grouped_contract(
        x.named("m", "k"), w.reshape(2, 16, 32).named("expert", "n", "k"), el.arange(32, names="m") % 2, "k"
    ),
}
TRANSFORMS = {
    "eager": eagerly,
    "jit": el.jit,
    "checkpoint": el.checkpoint,
    "custom_jvp": el.custom_jvp,
    "vmap": lambda f: lambda x, w: el.vmap(f, (0, None))(x[None], w)[0],
    "scan": lambda f: lambda x, w: el.scan(lambda w, x: (w, f(x, w)), w, x[None])[1][0],
}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("transform", [eagerly, el.jit])
def test_every_product_rounds_its_operands(product, transform):
    x, w = el.tensor(X), el.tensor(W)
    assert_close(transform(rounding(product))(x, w), product(rounded(x), rounded(w)), TOLERANCE)


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_either_order_of_nesting_and_the_innermost_decides(transform):
    f = transform(lambda x, w: el.matmul(x, w))
    for call in (rounding(f), el.jit(rounding(f)), exact(rounding(f)), transform(rounding(el.matmul))):
        assert_close(call(X, W), rounded(X) @ rounded(W), TOLERANCE)
    for call in (f, rounding(exact(f)), rounding(transform(exact(el.matmul)))):
        assert_close(call(X, W), X @ W, TOLERANCE)


def test_jit_compiles_once_for_each_precision():
    traces = []
    f = el.jit(lambda x, w: traces.append(1) or x @ w)
    for _ in range(2):
        assert_close(f(X, W), X @ W, TOLERANCE)
        assert_close(rounding(f)(X, W), rounded(X) @ rounded(W), TOLERANCE)
        assert_close(exact(f)(X, W), X @ W, TOLERANCE)
    assert len(traces) == 2


@pytest.mark.parametrize("options", [{"dynamic": {"m": 64}}, {"shard": {"k": 2}}], ids=str)
def test_dynamic_axes_and_shards(options):
    f = rounding(el.jit(lambda x, w: el.contract(x, w, "k"), **options))
    assert_close(f(el.tensor(X, ("m", "k")), el.tensor(W, ("k", "n"))), rounded(X) @ rounded(W), TOLERANCE)


def _with_custom_jvp():
    f = el.custom_jvp(lambda x, w: x @ w)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] @ primals[1] + primals[0] @ tangents[1]))
    return f


def _with_custom_vjp():
    f = el.custom_vjp(lambda x, w: x @ w)
    f.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, seed: (seed @ saved[1].T, saved[0].T @ seed))
    return f


def _as_custom_op():
    f = el.custom_op("test.matmul", 1, np.matmul, lambda x, w: x)
    f.def_jvp(lambda primals, tangents: (f(*primals), f(tangents[0], primals[1])))
    f.def_transpose(lambda seed, _, w: (seed @ w.T, None))
    return f


DIFFERENTIABLE = {
    "matmul": el.matmul,
    "checkpoint": el.checkpoint(el.matmul),
    "scan": TRANSFORMS["scan"](el.matmul),
    "custom_jvp": _with_custom_jvp(),
    "custom_vjp": _with_custom_vjp(),
    "custom_op": _as_custom_op(),
}


@pytest.mark.parametrize("f", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
@pytest.mark.parametrize("transform", [eagerly, el.jit])
def test_a_derivative_has_the_precision_of_its_function(f, transform):
    def gradient(f):
        return el.grad(lambda x: (f(x, W) * X).sum())

    for call in (gradient(rounding(f)), rounding(gradient(f))):
        assert_close(transform(call)(X), rounded(X) @ rounded(W).T, TOLERANCE)
    assert_close(transform(rounding(gradient(exact(f))))(X), X @ W.T, TOLERANCE)


@pytest.mark.parametrize("transform", [eagerly, el.jit])
def test_attention_rounds_its_operands_but_not_its_result(transform):
    q, k, v = 4 * RNG.standard_normal((3, 2, 40, 16)).astype("float32")
    got = transform(rounding(nn.attention))(q, k, v).numpy()
    assert got.dtype == "float32" and (got != rounded(got)).any()
    assert_same_bits(rounded(got), transform(nn.attention)(*[x.astype("bfloat16") for x in (q, k, v)]).astype(q.dtype))


def test_what_is_left_alone():
    x, w = el.tensor(X, ("m", "k")), el.tensor(W, ("k", "n"))
    wide, quantised = X.astype("float64"), el.quantize(w, "q8_0", axis="k")

    def others():
        depthwise = nn.conv1d(X[None], W[:, None, :4], groups=32)
        return el.matmul(wide, W), nn.attention(wide, wide, wide), el.contract(x, quantised, "k"), x * x, depthwise

    for got, wanted in zip(rounding(others)(), others(), strict=True):
        assert_same_bits(got, wanted)


def test_it_reaches_neither_other_threads_nor_what_follows_an_error():
    @rounding
    def failing():
        with ThreadPoolExecutor(1) as pool:
            assert_allclose(pool.submit(el.matmul, X, W).result(), X @ W, atol=TOLERANCE)
        raise KeyError

    with pytest.raises(KeyError):
        failing()
    assert_close(el.matmul(X, W), X @ W, TOLERANCE)


def test_bad_arguments():
    for precision in ("float16", None, ["bfloat16"]):
        with pytest.raises(el.Error, match='must be "float32" or "bfloat16"'):
            el.with_precision(el.matmul, precision)
    with pytest.raises(el.Error, match="needs a function"):
        el.with_precision("bfloat16", el.matmul)
