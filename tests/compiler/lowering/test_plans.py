"""What the compiler makes of a program: how many kernels, which, and how much memory between them."""

import numpy as np
import pytest

import einloom as el
from einloom import nn
from einloom._backends.cpu.target import host_target
from einloom._compiler import pipeline
from tests.support.compiled import check


def lowered(f, *shapes):
    graph = el.trace(f, *[el.spec("float32", shape) for shape in shapes])._graph
    return pipeline.fuse(pipeline.optimise(graph), host_target().panel_width)


def operations(f, *shapes):
    return [operation.primitive.name for operation in lowered(f, *shapes).graph.operations]


def steps(f, *shapes, donated=()):
    program = lowered(f, *shapes)
    return pipeline.plan(program, [None] * len(program.inputs), donated).steps


def kinds(f, *shapes, **options):
    return [type(step.work).__name__.removesuffix("Kernel") for step in steps(f, *shapes, **options)]


def arena_bytes(f, *shapes):
    return el.compile(el.trace(f, *[el.spec("float32", shape) for shape in shapes])).arena_bytes


def test_constants_fold():
    assert operations(lambda x: x * el.exp(el.tensor([1.0, 2.0]) + 1).cumsum(), (2,)) == ["multiply"]


def test_equal_work_is_shared_and_dead_work_dropped():
    assert operations(lambda x: (el.sin(x), el.exp(x) + el.exp(x))[1], (2,)) == ["exp", "add"]


def test_algebra_keeps_nan_and_signed_zero():
    results = el.jit(lambda x: (x * 0, x - x, x + 0.0))(np.float32([np.inf, -0.0]))
    assert str([result.numpy().tolist() for result in results]) == "[[nan, -0.0], [nan, 0.0], [inf, 0.0]]"


@pytest.mark.parametrize(
    "f",
    [
        lambda x, w: el.tanh(x.T[::2] * w[:8] + 1) - 3,
        lambda x, w: (el.exp(x - w) * x).sum(1) / 2,
        lambda x, w: nn.softmax(x * w),
        lambda x, w: nn.layer_norm(x + w, w, w),
    ],
)
def test_chains_and_their_reductions_are_one_loop(f):
    assert kinds(f, (8, 32), (32,)) == ["Loop"]


def test_a_gated_layer_is_one_kernel_with_its_bias_and_residual():
    def f(x, gate, up, bias):
        return x + nn.silu(x @ gate + bias) * (x @ up)

    assert kinds(f, (8, 32), (32, 32), (32, 32), (32,)) == ["Product"]


def test_independent_products_share_a_wave():
    planned = steps(lambda x, a, b: (x @ a, x @ b), (8, 32), (32, 32), (32, 64))
    assert [step.waits for step in planned] == [True, False]


def test_equal_layers_share_a_kernel():
    planned = steps(lambda x, a, b: el.tanh(el.tanh(x @ a) @ b), (8, 32), (32, 32), (32, 32))
    assert len(planned) == 2 and planned[0].work == planned[1].work


def test_a_donated_cache_is_written_without_a_copy():
    def write(cache, row):
        return el.dynamic_update(cache, row, 3, 0)

    assert len(steps(write, (99, 8), (1, 8), donated=[0])) == len(steps(write, (99, 8), (1, 8))) - 1


def test_a_broadcast_operand_is_never_copied():
    assert arena_bytes(el.matmul, (8, 1, 64, 64), (1, 12, 64, 64)) == 0


def test_a_convolution_and_its_gradients_store_no_windows():
    f, shape = el.grad(lambda x, w: (nn.conv2d(x, w, padding=1) ** 2).sum(), (0, 1)), (4, 32, 32, 16)
    assert arena_bytes(f, shape, (16, 16, 3, 3)) < 5 * 4 * np.prod(shape)


def test_empty_products_launch_nothing():
    assert kinds(el.matmul, (0, 3, 4), (4, 5)) == kinds(el.matmul, (3, 4), (4, 0)) == []
    assert "Product" not in kinds(el.matmul, (3, 0), (0, 5))


def test_the_arena_holds_only_what_is_alive():
    def chain(x, w):
        for _ in range(20):
            x = el.tanh(x @ w)
        return x

    assert arena_bytes(chain, (256, 64), (64, 64)) == 2 * 256 * 64 * 4


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: el.grad(f, (0, 1, 2))], ids=["forward", "backward"])
def test_attention_never_stores_its_scores(wrap):
    f = wrap(lambda q, k, v: el.tanh(nn.attention(q, k, v, causal=True)).sum())
    assert arena_bytes(f, *[(2, 2048, 16)] * 3) < 2048 * 2048 * 4 / 8


def test_a_frozen_weight_gets_no_gradient_work():
    def loss(a, b, x):
        return el.tanh(el.tanh(x @ a) @ b).sum()

    shapes = (32, 32), (32, 32), (8, 32)
    assert [operations(el.grad(loss, wrt), *shapes).count("contract") for wrt in (1, 0, (0, 1))] == [3, 4, 5]


def test_an_optimiser_step_is_one_pass_over_a_weight():
    optimizer = el.optim.adamw(1e-3)

    def step(weight, gradient, mean, variance):
        state = optimizer.init(weight) | {"mean": mean, "variance": variance}
        weight, state = optimizer.step(weight, gradient, state)
        return weight, state["mean"], state["variance"]

    assert kinds(step, *[(100, 100)] * 4, donated=[0, 2, 3]) == ["Loop"]


def test_a_long_argmax_stores_no_indices():
    assert el.compile(el.trace(el.argmax, el.spec("float32", (1024, 1024)))).arena_bytes < 4096


def test_a_product_is_rounded_in_its_epilogue_even_after_a_reshape():
    def rounded(a, b):
        return (a @ b).reshape(4, 2, 16).astype("bfloat16")

    assert len(steps(rounded, (8, 16), (16, 16))) == 1
    operands = np.arange(128, dtype=np.float32).reshape(8, 16), np.ones((16, 16), np.float32)
    assert np.array_equal(el.jit(rounded)(*operands), rounded(*map(el.tensor, operands)))


def test_a_rows_statistic_that_is_needed_again_still_shares_its_loop():
    def f(x):
        peak = x.max(axis=1)
        weights = el.exp(x - peak[:, None])
        return peak, weights, weights.sum(axis=1)

    assert kinds(f, (5, 70)) == ["Loop"]
    check(f, np.random.default_rng(0).standard_normal((5, 70), np.float32), tolerance=1e-5)


def test_a_long_sum_of_products_does_not_wait_for_its_last_term():
    def f(x, weights):
        return sum(el.tanh(x @ w) @ w.T for w in weights)

    assert arena_bytes(f, (512, 128), (24, 128, 128)) <= 8 * 512 * 128 * 4


def test_an_adapters_products_join_those_of_its_layers():
    def f(x, low, w, up):
        return nn.silu(x @ w[0] + low[0] @ up[0]) * (x @ w[1] + low[1] @ up[1])

    assert kinds(f, (40, 96), (2, 40, 8), (2, 96, 128), (2, 8, 128)) == ["Product"]
