"""`cond` and `while_loop`, against Python's own `if` and `while`."""

import os
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._backends.cpu.device import CPU
from tests.support.compiled import Checked
from tests.support.control_programs import PROGRAMS, assert_trees_close, draw, in_python, random_nest

RNG = np.random.default_rng(0)


def counting(calls):
    return el.custom_op("test.count", version=1, impl=lambda x: calls.append(x.item()) or x, result=lambda x: x)


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_eager_compiled_and_mapped_runs_equal_python(program):
    rows = [draw(seed) for seed in range(5)]
    wanted = [in_python(program)(*row) for row in rows]
    compiled = el.jit(lambda *row: program(el, *row), donate_argnums=1)
    for row, own in zip(rows, wanted):
        assert_trees_close(program(el, *row), own)
        assert_trees_close(compiled(row[0], el.tensor(row[1]), row[2]), own)
    columns = [el.stack(column) for column in zip(*rows)]
    mapped = el.vmap(lambda *row: program(el, *row))
    assert_trees_close(el.jit(mapped)(*columns), el.tree.map(lambda *own: el.stack(own), *wanted))
    for position in range(3):
        calls = [[*rows[0][:position], row[position], *rows[0][position + 1 :]] for row in rows]
        arguments = [*rows[0][:position], columns[position], *rows[0][position + 1 :]]
        got = el.vmap(lambda *row: program(el, *row), [0 if i == position else None for i in range(3)])(*arguments)
        assert_trees_close(got, el.tree.map(lambda *own: el.stack(own), *[in_python(program)(*own) for own in calls]))


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_forward_mode_equals_finite_differences(program):
    for seed in range(3):
        (n, *xs), directions = draw(seed), draw(seed + 10)[1:]
        ahead, behind = (in_python(program)(n, *[x + h * d for x, d in zip(xs, directions)]) for h in (1e-6, -1e-6))
        slopes = el.jvp(lambda *xs, n=n: program(el, n, *xs), xs, directions)[1]
        assert_trees_close(slopes, el.tree.map(lambda a, b: (a - b) / 2e-6, ahead, behind), 1e-5)


def test_gradients_through_branches_in_loops_to_third_order():
    def loss(choose):
        def inner(c, w, i):
            return choose(i % 2 == 0, lambda: el.nn.softmax(c @ w), lambda: el.sin(c) * w[i])

        def step(c, i, w):
            return choose(i > 0, el.checkpoint(lambda c: inner(c, w, i)), lambda c: c, c), c.sum()

        def f(x, w):
            last, sums = el.scan(lambda c, i: step(c, i, w), x, el.arange(4))
            return (last**2).sum() + (sums**2).sum()

        return f

    def selecting(predicate, a, b, *operands):
        return el.where(predicate, a(*operands), b(*operands))

    def orders(f):
        second = el.grad(lambda x, w: (el.grad(f, 1)(x, w) ** 2).sum())
        return lambda x, w: (el.grad(f, (0, 1))(x, w), el.jvp(second, (x, w), (x, w)))

    _, x, w = draw(0)
    assert_trees_close(orders(loss(el.cond))(x, w), orders(loss(selecting))(x, w))
    both = el.value_and_grad(loss(el.cond), (0, 1))
    assert_trees_close(el.jit(both)(x, w), both(x, w))


def test_the_branch_not_taken_puts_no_nan_into_a_gradient():
    def f(w, x):
        return el.cond(x[0] > 0, lambda: (el.log(x) @ w).sum(), lambda: (x * w[0]).sum())

    w, xs = el.ones((2, 2), "float64"), el.tensor([[2.0, 3.0], [-1.0, -4.0], [0.0, 0.0]], dtype="float64")
    each = [el.grad(f, (0, 1))(w, x) for x in xs]
    together = el.jit(el.grad(lambda w, xs: el.vmap(f, (None, 0))(w, xs).sum(), (0, 1)))(w, xs)
    assert_allclose(together[0], np.log([[2], [3]]) + np.array([[-1, -4], [0, 0]]))
    assert_allclose(together[1], [[1, 2 / 3], [1, 1], [1, 1]])
    assert_allclose(el.stack([own[1] for own in each]), together[1])
    roots = el.vmap(el.grad(el.grad(lambda x: el.cond(x > 0, el.sqrt, lambda x: x * x, x))))
    assert_allclose(roots(el.tensor([4.0, -1.0, 0.0])), [-1 / 32, 2, 2])


@pytest.mark.parametrize("transform", [lambda f: f, el.jit], ids=["eager", "compiled"])
def test_only_what_is_taken_runs(transform):
    calls = []
    table, count = el.tensor([10, 20, 30]), counting(calls)

    def look_up(i):
        return el.cond(i < 3, lambda: table[i], lambda: -1)

    def total(i):
        return el.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + table[s[0]]), (i, 0))[1]

    def countdown(i):  # it would never end for a negative number
        return el.cond(i >= 0, lambda: el.while_loop(lambda n: n != 0, lambda n: n - 1, i), lambda: i)

    def counted(i):
        return el.cond(i == 1, count, lambda i: i, i), el.while_loop(lambda n: n < 2, lambda n: count(n) + 1, i)

    single = transform(look_up)
    assert [single(el.tensor(i)).item() for i in (1, 7)] == [20, -1]
    mapped = transform(el.vmap(lambda i: (look_up(i), total(i), countdown(i - 2))))
    assert_array_equal(mapped(el.tensor([7, 0, 2])), [[-1, 10, 30], [0, 60, 30], [0, -2, 0]])
    assert_array_equal(mapped(el.tensor([7, 8, 9])), [[-1] * 3, [0] * 3, [0] * 3])
    assert [x.shape for x in mapped(el.zeros(0, "int64"))] == [(0,)] * 3
    with pytest.raises(IndexError, match="-9 is out of range"):
        mapped(el.tensor([0, -9, 5]))
    transform(el.vmap(counted))(el.tensor([5, 1, 0]))
    assert sorted(calls) == [0, 1, 1, 1]


def test_an_index_error_ends_an_endless_loop():
    f = el.jit(lambda x: el.while_loop(lambda s: True, lambda s: (s[0] + 1, s[1] + x[s[0]]), (0, 0.0)))
    with pytest.raises(IndexError, match="4 is out of range"):
        f(el.ones(4))


def test_trees_numbers_names_and_dynamic_axes():
    def f(x, limit):
        def step(s):
            flipped = el.cond(s["i"] % 2, lambda x: x.transpose("e", "seq") * 2, lambda x: x + 1, s["x"])
            return {"x": flipped, "i": s["i"] + 1, "sum": s["sum"] + flipped.sum(), "none": None}

        final = el.while_loop(lambda s: s["i"] < limit, step, {"x": x, "i": 0, "sum": 0, "none": None})
        return final, el.cond(x.sizes["seq"] > 2, lambda: 0, x.sum), el.cond(False, lambda: 1, lambda: 2.5)

    checked = Checked(f, 1e-9, dynamic={"seq": 6})
    for length, limit in [(1, 3), (6, 0), (3, 2), (0, 2)]:
        x = el.tensor(RNG.standard_normal((length, 2)), ("seq", "e"))
        final, total, number = checked(x, limit)
        assert final["x"].names == ("seq", "e") and final["sum"].dtype == total.dtype == "float64"
        assert_allclose(final["x"], [x, x + 1, 2 * x + 2, 2 * x + 3][limit])
        assert (total.item(), number.item()) == (pytest.approx(0 if length > 2 else x.sum().item()), 2.5)


def test_python_numbers_adapt_inside_a_loop():
    def f(total, x):
        step = lambda s: (s[0] + 1, s[1] + 0.5, s[2] + s[0], s[3] * s[1])  # noqa: E731
        return el.while_loop(lambda s: s[0] < 3, step, (0, 1.0, total, x))

    results = Checked(f)(el.zeros((), "int32"), el.ones((), "bfloat16"))
    assert [x.dtype for x in results] == ["int64", "float32", "int32", "bfloat16"]
    assert [x.item() for x in results] == [3, 2.5, 3, 3]


def test_python_numbers_keep_their_precision_through_branches_and_loops():
    def f(x):
        time, total = el.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 0.1, s[1] + s[0]), (0.0, x))
        rate = el.cond(x > 0, lambda: 0.1, lambda: 1)
        return time * x, total, rate * x, rate * x.astype("bfloat16")

    time, total = 0.0, 1.0
    while time < 1:
        time, total = time + 0.1, total + time
    *exact, narrow = Checked(f)(el.ones((), "float64"))
    assert [x.item() for x in exact] == [time, total, 0.1] and narrow.dtype == "bfloat16"


@pytest.mark.parametrize(("start", "dtype"), [(0, "float32"), (0.0, "float64"), (0.0, "float32"), (0, "uint8")])
def test_a_dtype_reaches_python_numbers_through_other_carries(start, dtype):
    x, starts = el.tensor(2, dtype=dtype), (start,) * 3
    shifted = lambda s: (s[1], s[2], s[2] + x)  # noqa: E731
    looped = el.while_loop(lambda s: s[2] < 8, shifted, starts)
    scanned, _ = el.scan(lambda s, _: (shifted(s), None), starts, length=4)
    for results in (looped, scanned):
        assert [(x.item(), x.dtype) for x in results] == [(4, dtype), (6, dtype), (8, dtype)]


def test_quantised_and_packed_weights_in_a_branch_in_a_loop():
    def f(x, w, q):
        def step(i, x):
            return i + 1, el.tanh(el.cond(i % 2 == 0, lambda: x @ w.T, lambda: x @ q.T))

        return el.while_loop(lambda s: s[0] < 2, lambda s: step(*s), (0, x))[1], el.cond(
            x[0, 0] < 9, lambda: q, lambda: w
        )

    x, w = (el.tensor(RNG.standard_normal((rows, 64)) / 8, dtype="float32") for rows in (2, 64))
    q = el.quantize(w, "q8_0", axis=1)
    last, chosen = Checked(f, 1e-3)(x, w, q)
    assert_allclose(last, el.tanh(el.tanh(x @ w.T) @ q.T), atol=1e-3)
    assert_array_equal(chosen, q)


@pytest.mark.parametrize("seed", range(int(os.environ.get("EINLOOM_TEST_PROGRAMS", "6"))))
def test_generated_nests(seed):
    """Those without a while_loop are differentiated too."""
    program, rows = random_nest(Random(seed), with_while=seed % 2 == 0), [draw(seed + i) for i in range(3)]

    def ours(n, x, w):
        results, pull = el.vjp(lambda *xs: program(el, n, *xs), x, w)
        return results, pull(results) if seed % 2 else None

    compiled = el.jit(ours, donate_argnums=2)
    got = [compiled(n, x, el.tensor(w)) for n, x, w in rows]
    for (n, x, w), (results, cotangents) in zip(rows, got):
        assert_trees_close(results, in_python(program)(n, x, w))
        if cotangents:
            ends = [in_python(program)(n, x + h * x, w - h * w) for h in (1e-7, -1e-7)]
            ahead, behind = (sum((own**2).sum().item() for own in end) / 2 for end in ends)
            slope = (cotangents[0] * x).sum() - (cotangents[1] * w).sum()
            assert slope.item() == pytest.approx((ahead - behind) / 2e-7, rel=1e-4, abs=1e-4)
    assert_trees_close(el.vmap(ours)(*map(el.stack, zip(*rows))), el.tree.map(lambda *own: el.stack(own), *got))


def test_state_is_updated_in_place():
    def f(table):
        def step(s):
            i, table = s
            write = lambda table: el.dynamic_update(table, el.ones((1, 1000)), i, 0)  # noqa: E731
            return i + 1, el.cond(i % 3 == 0, write, lambda table: table, table)

        return el.while_loop(lambda s: s[0] < 1000, step, (0, table))[1]

    compiled = el.compile(el.trace(f, el.spec("float32", (1000, 1000))))
    assert compiled.arena_bytes < 100_000
    assert_array_equal(compiled(el.zeros((1000, 1000)))[0].numpy()[:, 7], np.arange(1000) % 3 == 0)


@pytest.mark.parametrize("threads", [2, 7])
def test_workers_that_come_late_follow_the_same_path(threads):
    def f(x, n):
        def step(s):
            i, x = s
            twice = lambda x: el.scan(lambda y, _: (y[::-1] + 1, None), x, length=2)[0]  # noqa: E731
            return i + 1, el.cond((x[0] + i) % 3 == 0, twice, lambda x: (x[::-1] * 3 + i) % 1001, x)

        return el.while_loop(lambda s: s[0] < n, step, (0, x + 1))[1][::-1] * 2

    x = el.arange(200_000)
    with CPU.using_threads(1):
        alone = el.jit(f)
        wanted = [alone(x, n) for n in (0, 1, 40)]
    assert_array_equal(wanted[2], f(x, 40))
    with CPU.using_threads(threads):
        shared = el.jit(f)
        for _ in range(5):
            for n, own in zip((0, 1, 40), wanted):
                assert_array_equal(shared(x, n), own)


def test_reverse_mode_of_a_loop_is_refused_only_where_it_is_needed():
    def doubled(x):
        return el.while_loop(lambda s: s[0] < 10, lambda s: (s[0] * 2, s[1] + 1), (x, 0.0))

    for f in (lambda x: doubled(x)[0], lambda x: el.scan(lambda c, _: (doubled(c)[0], None), x, length=2)[0]):
        with pytest.raises(el.DifferentiationError, match=r"(?s)while_loop has no reverse.*el\.scan.*test_branches"):
            el.grad(f)(1.0)
    assert el.jit(el.grad(lambda x: x * doubled(x)[1]))(1.0).item() == 4
    assert el.grad(lambda x: x * el.stop_gradient(doubled(x)[0]))(1.0).item() == 16


MISUSES = {
    "the same structure": lambda x: el.cond(True, lambda: x, lambda: (x, x)),
    r"if_false must be float32\[2\], but is int32": lambda x: el.cond(True, lambda: x, lambda: x.astype("int32")),
    r"if_false must have the axes \[2\], but has \[1\]": lambda x: el.cond(True, lambda: x, lambda: x[:1]),
    r"if_true must be int64\[\]": lambda x: el.cond(True, lambda: 0.5, x.argmax),
    'lacks the axis "b"': lambda x: el.cond(True, lambda: x.named("a"), lambda: x.named("b")),
    "predicate of cond must be a scalar.*el.where": lambda x: el.cond(x > 0, x.sum, x.sum),
    "must be a scalar, but is a NoneType": lambda x: el.cond(None, x.sum, x.sum),
    "cond needs a function": lambda x: el.cond(True, x, x),
    "an operand of cond holds a str": lambda x: el.cond(True, len, len, "text"),
    "must return a boolean": lambda x: el.while_loop(lambda x: x.sum(), lambda x: x, x),
    "go_on returns must be a scalar": lambda x: el.while_loop(lambda x: x > 0, lambda x: x, x),
    r"step returns must have the axes \[2\]": lambda x: el.while_loop(lambda x: True, lambda x: x[:1], x),
    "step returns must have the structure": lambda x: el.while_loop(lambda s: True, lambda s: s[0], (x, 0)),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(message):
    with pytest.raises(el.Error, match=f"(?s){message}.*test_branches_and_loops.py"):
        MISUSES[message](el.ones(2))


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_in_shards(program):
    def f(n, x, w):
        return program(el, n, x.unnamed(), w.unnamed())

    sharded = el.jit(f, shard={"b": 3})
    for seed in range(3):
        n, x, w = draw(seed)
        assert_trees_close(sharded(n, x.named("b"), w.named("a", "b")), in_python(program)(n, x, w))
