"""Cross-entropy over a contraction never holds all the logits, and is still the same loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom import nn
from einloom._tensor.contraction import contract_by_name

TOKENS, EMBED, VOCAB = 48, 8, 45_001


def _arguments(tokens=TOKENS):
    rng = np.random.default_rng(0)
    targets = np.r_[VOCAB - 1, -100, 0, 4095, 4096, rng.integers(0, VOCAB, tokens)][:tokens]
    bias = np.where(np.arange(VOCAB) // 4096 == 3, -np.inf, rng.standard_normal(VOCAB))  # a whole chunk is masked
    targets[targets // 4096 == 3] = 1
    x, w = rng.standard_normal((tokens, EMBED)), rng.standard_normal((VOCAB, EMBED))
    arrays, names = (x, w, bias, targets), [("token", "embed"), ("vocab", "embed"), ("vocab",), ("token",)]
    return list(map(el.tensor, arrays, names))


def _loss(x, w, bias, targets):
    return nn.cross_entropy(el.contract(x, w, "embed") * 0.5 + bias, targets, axis="vocab")


def _by_hand(x, w, bias, targets):
    counted = targets != -100
    x, targets = x[counted], targets[counted]
    weights = np.exp(x @ w.T * 0.5 + bias)
    weights /= weights.sum(1, keepdims=True)
    loss = -np.log(weights[np.arange(len(x)), targets]).mean()
    weights[np.arange(len(x)), targets] -= 1
    of_x = np.zeros((len(counted), EMBED))
    of_x[counted] = weights @ w * 0.5 / len(x)
    return loss, of_x, weights.T @ x * 0.5 / len(x), weights.mean(0)


@pytest.mark.parametrize("dynamic", [None, {"token": 64}])
def test_the_loss_and_its_gradients(dynamic):
    f = el.jit(el.value_and_grad(_loss, (0, 1, 2)), dynamic=dynamic)
    for tokens in (TOKENS, 1) if dynamic else (TOKENS,):
        arguments = _arguments(tokens)
        for got, wanted in zip(el.tree.flatten(f(*arguments))[0], _by_hand(*map(np.asarray, arguments)), strict=True):
            assert_allclose(got, wanted, atol=1e-12)


@pytest.mark.parametrize("f", [_loss, el.grad(_loss, (0, 1))], ids=["loss", "gradient"])
def test_the_arena_is_a_fraction_of_the_logits(f):
    arguments = _arguments(512)
    assert el.compile(el.trace(f, *arguments)).arena_bytes < 512 * VOCAB * 8 / 3


def test_second_derivatives():
    x, *rest = _arguments()
    direction, gradient = el.ones_like(x), el.jit(lambda x: el.grad(_loss)(x, *rest))
    wanted = (gradient(x + 1e-5 * direction) - gradient(x - 1e-5 * direction)) / 2e-5
    assert_allclose(el.jvp(gradient, (x,), (direction,))[1], wanted, atol=1e-8)


def test_a_target_past_the_vocabulary_is_refused():
    *floats, targets = _arguments()
    with pytest.raises(IndexError, match=str(VOCAB)):
        el.jit(_loss)(*floats, el.where(targets == 0, VOCAB, targets))


def _plain_loss(x, w, targets):
    return nn.cross_entropy(el.contract(x, w, "embed"), targets, axis="vocab")


@pytest.mark.parametrize("order", [("vocab", "embed"), ("embed", "vocab")])
def test_a_frozen_head_gives_the_same_gradient_from_fewer_products(order):
    x, w, _, targets = _arguments()
    arguments = x * 20, w.transpose(*order), targets
    frozen, trained = (el.value_and_grad(_plain_loss, wrt) for wrt in (0, (0, 1)))
    wanted = _by_hand(40 * x.numpy(), w.numpy(), 0, targets.numpy())
    loss, of_x = el.jit(frozen, dynamic={"token": 64})(*arguments)
    assert_allclose(loss, wanted[0], rtol=1e-12)
    assert_allclose(of_x, 2 * wanted[1], atol=1e-12)
    assert_allclose(el.jit(trained)(*arguments)[1][1].transpose("vocab", "embed"), wanted[2], atol=1e-12)
    assert str(el.trace(frozen, *arguments)).count("contract(") == 2 * -(-VOCAB // 4096)
    x, w, _, targets = _arguments(512)
    assert el.compile(el.trace(frozen, x, w.transpose(*order), targets)).arena_bytes < 512 * VOCAB * 8 / 3


@pytest.mark.parametrize(
    "finish",
    [lambda z, _: z.rename(token="row").rename(row="token"), lambda z, t: z / t, lambda z, t: 3 * el.tanh(z / t)],
    ids=["renamed", "temperature", "soft cap"],
)
def test_a_frozen_head_whose_logits_are_changed_one_by_one(finish):
    def loss(x, number):
        return nn.cross_entropy(finish(el.contract(x, w, "embed"), number), targets, axis="vocab")

    def unchunked(x, number):
        logprobs = nn.log_softmax(finish(el.contract(x, w, "embed"), number), axis="vocab")
        is_target = el.arange(VOCAB, names=("vocab",)).expand(token=TOKENS) == targets
        return -el.where(is_target, logprobs, 0).sum() / (TOKENS - 1)

    x, w, _, targets = _arguments()
    arguments = x, el.tensor(0.7, dtype="float64")
    wanted_loss, wanted = el.value_and_grad(unchunked, (0, 1))(*arguments)
    got_loss, of_x = el.jit(el.value_and_grad(loss))(*arguments)
    assert_allclose(got_loss, wanted_loss, rtol=1e-12)
    assert_allclose(of_x, wanted[0], atol=1e-12)
    assert_allclose(el.grad(loss, (0, 1))(*arguments)[1], wanted[1], atol=1e-12)
    assert str(el.trace(el.value_and_grad(loss), *arguments)).count("contract(") == 2 * -(-VOCAB // 4096)


def test_a_frozen_head_under_further_transforms():
    x, w, _, targets = _arguments()
    gradient = el.jit(lambda x, w: el.grad(_plain_loss)(x, w, targets))
    along_x, along_w = el.ones_like(x), el.sin(w)
    ahead, behind = (gradient(x + step * along_x, w + step * along_w) for step in (1e-5, -1e-5))
    assert_allclose(el.jvp(gradient, (x, w), (along_x, along_w))[1], (ahead - behind) / 2e-5, atol=1e-8)
    mapped = el.jit(el.vmap(gradient, ("copy", None)))(x.expand(copy=2), w)
    assert_allclose(mapped[{"copy": 1}], gradient(x, w), atol=1e-14)


def test_a_frozen_head_in_bfloat16_keeps_the_small_gradient_of_a_confident_row():
    def loss(x, w, rounded):
        return nn.cross_entropy(contract_by_name(x, w, "embed", rounded), targets, axis="vocab")

    w = el.random.normal(el.random.key(0), (VOCAB, 64), names=("vocab", "embed"))
    targets = el.tensor(np.arange(TOKENS) * 900, ("token",))
    x = el.take(w, targets, "vocab") / 2
    exact = el.grad(lambda x: loss(x, w.astype("float64"), False))(x.astype("float64")).numpy()
    got = el.jit(lambda x, w: el.grad(lambda x: loss(x, w, True))(x))(x, w).numpy()
    assert np.median(np.abs(exact).max(1)) < 1e-6
    assert (np.linalg.norm(got - exact, axis=1) < 0.2 * np.linalg.norm(exact, axis=1)).all()
