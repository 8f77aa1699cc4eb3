"""Cross-entropy over a contraction never holds all the logits, and is still the same loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom import nn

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
