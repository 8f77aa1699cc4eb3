import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from tests.support.compiled import check


def rand(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def unrolled(step, carry, xs, reverse=False):
    ys = []
    for x in xs[::-1] if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, el.stack(ys[::-1] if reverse else ys)


STEPS = {
    "swapping carries": lambda w: lambda c, x: ((c[1], c[0] + x), c[0]),
    "one value for both": lambda w: lambda c, x: ((c[0] * x,) * 2, c[1]),
    "a carry that stays": lambda w: lambda c, x: ((c[0], el.tanh(c[1] @ w) + c[0]), x),
    "a carry read reversed": lambda w: lambda c, x: ((c[0][::-1] + x, c[1] * c[0]), c[1] @ w),
    "a carry that is replaced": lambda w: lambda c, x: ((w[0], el.ones_like(x)), c[0] * c[1] * x),
    "a carry that moves late": lambda w: lambda c, x: ((c[1], el.sin(x @ w)), c[0].sum()),
}


@pytest.mark.parametrize("make_step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_equals_the_unrolled_loop(make_step, reverse):
    def loss(loop):
        def f(w, carry, xs):
            (a, b), ys = loop(make_step(w), carry, xs, reverse=reverse)
            return (a * b).sum() + (ys * ys).sum()

        return el.value_and_grad(f, (0, 1, 2))

    arguments = rand(3, 3), (rand(3, seed=1), rand(3, seed=2)), rand(5, 3, seed=3)
    got, wanted = check(loss(el.scan), *arguments, tolerance=1e-9), loss(unrolled)(*arguments)
    el.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), got, wanted)


def test_scan_is_one_loop_however_long():
    def size(length):
        f = el.grad(lambda xs: el.scan(lambda c, x: (el.sin(c + x), None), 0.0, xs)[0])
        return len(str(el.trace(f, el.spec("float32", (length,)))).splitlines())

    assert size(3) == size(100_000)
    total = el.jit(lambda xs: el.scan(lambda c, x: (c + x, None), 0, xs)[0])
    assert total(np.arange(100_000)).item() == 99_999 * 50_000


def test_scan_over_nothing_and_over_a_dynamic_axis():
    def sums(xs):
        return el.scan(lambda c, x: (c + x, c), el.ones((2,), "float64", names=("e",)), xs)

    compiled = el.jit(sums, dynamic={"time": 20})
    gradient = el.jit(el.grad(lambda xs: sums(xs)[1].sum()), dynamic={"time": 20})
    for length in (5, 0, 1, 20):
        xs = el.tensor(rand(length, 2), ("time", "e"))
        last, ys = compiled(xs)
        assert ys.names == ("time", "e")
        assert_allclose(last, 1 + xs.numpy().sum(0))
        assert_allclose(ys, 1 + np.cumsum(xs.numpy(), 0) - xs.numpy())
        assert_array_equal(gradient(xs).numpy()[:, 0], np.arange(length)[::-1])


def test_an_index_error_inside_a_loop_is_raised():
    f = el.jit(lambda table, ids: el.scan(lambda c, i: (c + table[i], None), 0.0, ids)[0])
    with pytest.raises(IndexError, match="7 is out of range"):
        f(np.ones(3, np.float32), np.array([0, 7, 1]))


@pytest.mark.parametrize(
    ("step", "xs", "message"),
    [
        (lambda c, x: (c[:1], x), np.ones(3), "carry"),
        (lambda c, x: (c.astype("int32"), x), np.ones(3), "carry"),
        (lambda c, x: c, np.ones(3), r"\(carry, y\)"),
        (lambda c, x: (c, None), (np.ones(3), np.ones(4)), "must agree"),
        (lambda c, x: (c, None), None, "length="),
    ],
)
def test_misusing_scan_is_explained(step, xs, message):
    with pytest.raises(el.Error, match=message):
        el.scan(step, np.ones(2), xs)


def test_checkpoint_trades_memory_for_recomputation():
    def block(x, w):
        for _ in range(6):
            x = el.tanh(x @ w)
        return x

    def gradient(block):
        def loss(w, x):
            for _ in range(6):
                x = block(x, w)
            return x.sum()

        return el.compile(el.trace(el.grad(loss), w, x))

    w, x = rand(32, 32) / 6, rand(512, 32)
    plain, frugal = gradient(block), gradient(el.checkpoint(block))
    assert frugal.arena_bytes < plain.arena_bytes / 2
    assert_allclose(frugal(w, x)[0], plain(w, x)[0], atol=1e-9)


@pytest.mark.parametrize("update", [lambda x, i: x[i - 1] + 1, lambda x, i: x[0]], ids=["gathered", "sliced"])
def test_a_table_is_updated_in_place_from_its_own_rows(update):
    def f(table):
        return el.scan(lambda x, i: (x.at[i].set(update(x, i)), None), table, el.arange(1, 200))[0]

    table = rand(200, 100)
    compiled = el.compile(el.trace(f, table))
    assert compiled.arena_bytes < table.nbytes / 10
    assert_array_equal(compiled(table)[0], f(table))
