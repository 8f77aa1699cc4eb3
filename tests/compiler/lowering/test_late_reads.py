"""Cheap values are computed again for the backward pass, and not kept."""

import numpy as np
import pytest

import einloom as el
from einloom import nn
from einloom._compiler.lowering import fusion
from tests.compiler.lowering.test_plans import kinds, steps
from tests.support.compiled import assert_same_bits, check

ROWS, WIDTH, INNER, LAYERS = 260, 64, 128, 8
SHAPES = (ROWS, WIDTH), (LAYERS, 3, WIDTH, INNER)


def gradient_with(activation):
    def loss(x, weights):
        for gate, up, down in weights:
            normed = nn.rms_norm(x, el.ones(WIDTH), axis=-1)
            x = x + (activation(normed @ gate) * (normed @ up)) @ down.T
        return el.sin(x).sum()

    return el.grad(loss, argnums=(0, 1))


def bytes_kept(f, layers):
    """Those that the forward pass leaves for the backward one."""
    listed = steps(f, SHAPES[0], (layers, *SHAPES[1][1:]))
    turn = next(time for time, step in enumerate(listed) if "cos" in repr(step.work))
    written = {buffer for step in listed[:turn] for buffer in step.writes}
    return sum(buffer.nbytes for buffer in written & {x for step in listed[turn:] for x in step.reads})


def keep_everything(monkeypatch):
    monkeypatch.setattr(fusion, "repeat_for_late_reads", lambda nodes, _: nodes)


@pytest.mark.parametrize("activation", [nn.silu, nn.gelu])
def test_a_gated_layer_keeps_its_input_and_two_products(activation, monkeypatch):
    def for_one_more_layer():
        return bytes_kept(gradient_with(activation), LAYERS + 1) - bytes_kept(gradient_with(activation), LAYERS)

    enough = ROWS * (WIDTH + 2 * INNER + 4) * 4
    assert for_one_more_layer() <= enough
    keep_everything(monkeypatch)
    assert for_one_more_layer() > 1.5 * enough


def test_the_gradients_are_those_of_keeping_everything(monkeypatch):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal(SHAPES[0], np.float32), rng.standard_normal(SHAPES[1], np.float32) / 16
    got = check(gradient_with(nn.silu), x, weights, tolerance=1e-3)
    keep_everything(monkeypatch)
    for pair in zip(got, el.jit(gradient_with(nn.silu))(x, weights)):
        assert_same_bits(*pair)


def test_rows_that_are_taken_from_a_kept_value_are_taken_again():
    order = el.tensor(np.arange(ROWS)[::-1])

    def loss(x, weights):
        for first, second, _ in weights:
            x = el.take(el.tanh(x @ first), order, axis=0) @ second.T
        return el.sin(x).sum()

    more, fewer = (bytes_kept(el.grad(loss, argnums=(0, 1)), layers) for layers in (LAYERS + 1, LAYERS))
    assert more - fewer == ROWS * (WIDTH + INNER) * 4
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal(SHAPES[0], np.float32), rng.standard_normal(SHAPES[1], np.float32) / 10
    check(el.grad(loss, argnums=(0, 1)), x, weights, tolerance=1e-3)


def test_an_epilogue_makes_the_products_other_readers_wait():
    def siblings(x, w):
        y = x @ w
        return y @ w, el.tanh(y) @ w

    def descendant(x, w):
        y = x @ w
        return el.tanh(y + (y @ w).T)

    assert kinds(siblings, (40, 40), (40, 40)) == ["Product"] * 3
    x = np.random.default_rng(0).standard_normal((40, 40), np.float32) / 6
    for f in (siblings, descendant):
        check(f, x, x, tolerance=1e-5)
