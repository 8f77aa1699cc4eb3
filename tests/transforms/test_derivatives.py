import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom import nn

both_ways = pytest.mark.parametrize("run", [lambda f: f, el.jit], ids=["eager", "compiled"])


def rand(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@both_ways
@pytest.mark.parametrize(
    ("branch", "slope_at_4"),
    [
        (el.sqrt, 0.25),
        (el.log, 0.25),
        (el.rsqrt, -1 / 16),
        (lambda x: 1 / x, -1 / 16),
        (lambda x: x**1.5, 3),
        (lambda x: x * el.log(x), 1 + np.log(4)),
        (lambda x: el.exp(4 / x), -np.e / 4),
    ],
)
def test_an_unselected_branch_gives_zero_whatever_its_slope(run, branch, slope_at_4):
    def f(x):
        return el.where(x > 0, branch(x), 0).sum()

    x = np.array([0, -1, 4], np.float32)
    assert_allclose(run(el.grad(f))(x), [0, 0, slope_at_4], rtol=1e-6)
    assert_array_equal(run(el.grad(lambda x: el.grad(f)(x).sum()))(x)[:2], 0)


@both_ways
def test_ties_share_the_gradient(run):
    x = np.array([1, 3, 3, 0, 3], np.float32)
    assert_allclose(run(el.grad(el.max))(x), [0, 1 / 3, 1 / 3, 0, 1 / 3])
    assert_array_equal(run(el.grad(lambda x: el.maximum(x, 1).sum()))(x), [0.5, 1, 1, 0, 1])
    assert run(el.grad(lambda x: el.sqrt(x) ** 2))(0.0).item() == 0


@both_ways
def test_masked_logits_have_finite_gradients(run):
    logits = np.array([[0, -np.inf, 0], [1, 1, -np.inf]], np.float32)
    assert_allclose(run(el.grad(nn.cross_entropy))(logits, np.array([0, 1])), [[-0.25, 0, 0.25], [0.25, -0.25, 0]])
    assert_allclose(run(el.grad(lambda x: nn.softmax(x)[0, 0]))(logits), [[0.25, 0, -0.25], [0, 0, 0]])
    assert_allclose(run(el.grad(lambda x: nn.logsumexp(x).sum()))(logits), [[0.5, 0, 0.5], [0.5, 0.5, 0]])


class Pair(NamedTuple):
    weight: object
    bias: object


@dataclasses.dataclass
class Layer:
    pair: Pair
    unused: dict
    absent: None = None


@both_ways
def test_gradients_have_the_structure_and_names_of_the_arguments(run):
    weight, bias = el.tensor(rand(3, 2), ("out", "in")), el.tensor(rand(3), ("out",))
    x = el.tensor(rand(2, 5), ("in", "batch"))

    def loss(layer, x):
        y = el.contract(x, layer.pair.weight, "in") + layer.pair.bias
        return y.sum(), {"y": y}

    layer = Layer(Pair(weight, bias), {"spare": el.ones((4,), "bfloat16", names=("spare",))})
    (value, aux), (of_layer, of_x) = run(el.value_and_grad(loss, (0, 1), has_aux=True))(layer, x)
    assert aux["y"].names == ("batch", "out") and value.item() == pytest.approx(aux["y"].numpy().sum())
    assert [g.names for g in (*of_layer.pair, of_x)] == [("out", "in"), ("out",), ("in", "batch")]
    assert_allclose(of_layer.pair.weight, np.tile(x.numpy().sum(1), (3, 1)))
    spare = of_layer.unused["spare"]
    assert (spare.dtype.name, spare.names, spare.numpy().any(), of_layer.absent) == (
        "bfloat16",
        ("spare",),
        False,
        None,
    )


def test_any_degree():
    f = el.sin
    for order in range(1, 6):
        f = el.grad(el.jit(f)) if order % 2 else lambda x, f=f: el.jvp(f, (x,), (1.0,))[1]
        assert f(np.float64(0.3)).item() == pytest.approx(np.sin(0.3 + order * np.pi / 2))


def test_nested_derivatives_keep_their_perturbations_apart():
    assert el.grad(lambda x: x * el.grad(lambda y: x + y)(1.0))(1.0).item() == 1
    assert el.grad(lambda x: x * el.grad(lambda y: x * y)(1.0))(3.0).item() == 6


def _looped(f):
    return lambda x: el.scan(lambda carry, _: (carry + f(x) / 2, None), el.zeros_like(x), length=2)[0]


_WRAPPERS = {
    "jit": el.jit,
    "checkpoint": el.checkpoint,
    "scan": _looped,
    "vmap": lambda f: lambda x: el.vmap(f)(el.stack([x, x])).mean(0),
    "grad": lambda f: el.grad(lambda x: f(x).sum()),
    "jvp": lambda f: lambda x: el.jvp(f, (x,), (el.ones_like(x),))[1],
}


@pytest.mark.parametrize("innermost", _WRAPPERS)
def test_transforms_nest_in_any_order(innermost):
    x = rand(3)
    for names in itertools.product([innermost], _WRAPPERS, _WRAPPERS):
        f = el.sin
        for name in names:
            f = _WRAPPERS[name](f)
        order = sum(name in ("grad", "jvp") for name in names)
        assert_allclose(f(el.tensor(x)), np.sin(x + order * np.pi / 2), atol=1e-12, err_msg=str(names))


def test_a_pullback_can_be_used_twice():
    _, back = el.vjp(lambda a, b: {"p": a * b, "s": a + b}, 2.0, 5.0)
    assert [g.item() for g in back({"p": 1.0, "s": 0.0})] == [5, 2]
    assert [g.item() for g in back({"p": 0.0, "s": 3.0})] == [3, 3]


def test_one_trace_differentiates_every_extent():
    def loss(x):
        return (x[{"seq": slice(1, None)}] * x[{"seq": slice(None, -1)}]).sum() + x.mean() / x.sizes["seq"]

    compiled = el.jit(el.grad(loss), dynamic={"seq": 40})
    for length in (7, 1, 2, 40):
        x = el.tensor(rand(length, 3), ("seq", "embed"))
        assert_allclose(compiled(x), el.grad(loss)(x), atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: el.grad(lambda x: x)(np.ones(3)), "float scalar"),
        (lambda: el.grad(lambda x: x * 1.0)(np.int32(3)), "int32"),
        (lambda: el.grad(lambda x: x, has_aux=True)(1.0), r"\(value, aux\)"),
        (lambda: el.grad(lambda x: x, argnums=1)(1.0), "out of range"),
        (lambda: el.jvp(el.sin, (np.ones(3),), (np.ones(2),)), "axes"),
        (lambda: el.jvp(el.sin, np.ones(3), np.ones(3)), "tuples"),
        (lambda: el.grad(lambda x: x if x > 0 else -x)(1.0), "el.where"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(el.Error, match=message):
        call()


def test_jvp_passes_an_aux_through():
    value, slope, aux = el.jvp(lambda x: (x * x, {"twice": 2 * x}), (3.0,), (1.0,), has_aux=True)
    assert (value.item(), slope.item(), aux["twice"].item()) == (9, 6, 6)
