"""Views between elementwise operations, and the long reductions that depend on seeing through them."""

import numpy as np
import pytest

import einloom as el
from tests.compiler.lowering.test_plans import arena_bytes, kinds
from tests.support.compiled import check, whole_numbers


def _view(rng, shape):
    """A random view, as a function."""
    choice, axis = rng.integers(3), int(rng.integers(len(shape)))
    if choice == 0:
        order = tuple(map(int, rng.permutation(len(shape))))
        return lambda x: x.transpose(order)
    if choice == 1:
        part = slice(int(rng.integers(shape[axis])), None, int(rng.choice([1, 2, -1, -2])))
        return lambda x: x[(*[slice(None)] * axis, part)]
    size = int(np.prod(shape))
    factor = int(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
    return lambda x: x.reshape(factor, -1)


@pytest.mark.parametrize("seed", range(8))
def test_chains_through_views(seed):
    rng, chains = np.random.default_rng(seed), []
    for _ in range(6):
        probe, views = np.empty((4, 6, 6)), []
        for _ in range(3):
            views.append(_view(rng, probe.shape))
            probe = views[-1](probe)
        chains.append(views)

    def f(x, y, row):
        results = []
        for number, views in enumerate(chains):
            z = (x + number) * (y.mT if number % 2 else y) + (row if number % 3 else el.arange(6.0)[:, None])
            for view in views:
                z = view(z) + 1
            results.append(z)
        return results

    check(f, whole_numbers(rng, 4, 6, 6), whole_numbers(rng, 4, 6, 6), whole_numbers(rng, 6))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: el.exp(x).T + y,
        lambda x, y: (x * y).reshape(4, -1).sum(1),
        lambda x, y: el.tanh(x * y)[:, :16] * el.tanh(x * y)[:, 16:],
    ],
)
def test_a_view_does_not_cut_a_loop_in_two(f):
    assert kinds(f, (32, 32), (32, 32)) == ["Loop"]


def test_an_epilogue_stays_with_its_products():
    def gated(x, gate, up):
        return (el.nn.silu(x @ gate) * (x @ up)).reshape(8, 4, 16).sum(2)

    assert kinds(gated, (8, 32), (32, 64), (32, 64)) == ["Product", "Loop"]


LONG = [((1 << 18,), None), ((300_007,), None), ((2, 150_001), None), ((100_003, 2), None), ((70, 50, 60), None)]
LONG += [((5001, 40), 0), ((3, 7, 1000, 8), (0, 1, 2)), ((2, 9001, 8), 1)]


@pytest.mark.parametrize(("shape", "axes"), LONG)
def test_a_long_reduction_is_shared_out_and_stores_no_producer(shape, axes):
    def f(x, y):
        return (x * y + 1).sum(axes)

    rng = np.random.default_rng(0)
    x, y = whole_numbers(rng, *shape), whole_numbers(rng, *shape)
    check(lambda x, y: (f(x, y), (x + el.arange(x.size).reshape(shape)).max(axes), (x - y).argmax()), x, y)
    assert len(kinds(f, shape, shape)) > 1
    assert arena_bytes(f, shape, shape) < x.nbytes / 50
