"""What the compiler moves out of a scan, and that the results stay those of the interpreter."""

import numpy as np
import pytest

import einloom as el
from einloom._compiler import pipeline
from einloom._compiler.loops import products
from einloom._compiler.lowering.kernels import PackKernel, SerialKernel
from einloom._compiler.lowering.step_plan import in_order
from einloom._control.scan import Scan
from tests.compiler.lowering.test_plans import arena_bytes, steps
from tests.support.compiled import Checked, check, whole_numbers


def inside(f, *arrays):
    """The names of the operations in each scan."""
    graph = pipeline.optimise(el.trace(f, *arrays)._graph)
    scans = [primitive for primitive in graph.primitives() if isinstance(primitive, Scan)]
    return [[operation.primitive.name for operation in scan.body.operations] for scan in scans]


def numbers(*shapes):
    rng = np.random.default_rng(0)
    return [whole_numbers(rng, *shape) for shape in shapes]


def recurrent(u, w, xs, reverse=False):
    def step(h, x):
        h = el.clip(x @ u + h @ w, -2.5, 2.5)
        return h, h

    return el.scan(step, xs[0] @ u, xs, reverse=reverse)[1].sum()


@pytest.mark.parametrize("row", [(3, 5), (5,)])
@pytest.mark.parametrize("reverse", [False, True])
def test_only_the_recurrent_products_stay_in_a_loop_and_its_gradient(row, reverse):
    def f(u, w, xs):
        return el.value_and_grad(recurrent, (0, 1))(u, w, xs, reverse)

    arrays = numbers((5, 4), (4, 4), (6, *row))
    check(f, *arrays)
    assert [names.count("contract") for names in inside(f, *arrays)] == [1, 1]


def test_products_stay_where_keeping_their_operands_would_take_too_much(monkeypatch):
    monkeypatch.setattr(products, "_MOST_BYTES", 100)
    f, arrays = el.grad(recurrent, (0, 1)), numbers((5, 4), (4, 4), (6, 3, 5))
    check(f, *arrays)
    assert [names.count("contract") for names in inside(f, *arrays)] == [2, 3]


@pytest.mark.parametrize(
    ("step", "left"),
    [
        (lambda total, x: (x.T @ x + (total + 1) + ((x + 1).T @ x).T, None), 0),
        (lambda total, x: (total + x.T @ x, total), 1),
        (lambda total, x: (total + x.T @ x,) * 2, 1),
        (lambda total, x: (total + total + x.T @ x, None), 1),
        (lambda total, x: (total * 2 + x.T @ x, None), 1),
        (lambda total, x: (x.T @ x + 1, None), 1),
        (lambda total, x: (total + (x @ el.sign(total)).T @ x, None), 2),
        (lambda total, x: (total + (product := x.T @ x), product), 1),
    ],
)
def test_a_sum_of_products_leaves_only_if_nothing_sees_it_grow(step, left):
    def f(start, xs):
        return el.scan(step, start, xs)

    arrays = numbers((4, 4), (5, 3, 4))
    check(f, *arrays)
    assert inside(f, *arrays)[0].count("contract") == left


def test_loops_of_dynamic_length_and_within_loops():
    def f(u, w, xs):
        def outer(total, scale):
            return total + scale * recurrent(el.sign(u), w, xs.unnamed()), None

        return el.scan(outer, 0.0, el.arange(3.0))[0]

    compiled = Checked(el.value_and_grad(f, (0, 1)), dynamic={"seq": 7})
    for length in (1, 2, 7):
        u, w, xs = numbers((5, 4), (4, 4), (length, 2, 5))
        compiled(u, w, el.tensor(xs, ("seq", "batch", "in")))


def test_invariants_are_computed_once_unless_they_outgrow_their_operands():
    def f(a, xs):
        return el.scan(lambda total, x: (total + (abs(a[:, None] - a) * x).max() + (el.sign(a) * x).sum(), x), 0.0, xs)

    arrays = numbers((600,), (3,))
    check(f, *arrays)
    (names,) = inside(f, *arrays)
    assert "sign" not in names and "abs" in names


def test_a_gather_that_outgrows_its_table_is_never_stored():
    def f(table, xs):
        rows = el.arange(600) % 2
        return el.scan(lambda total, x: (total + (table[rows] * x).sum(), None), 0.0, xs)[0]

    check(f, *numbers((2, 1000), (3,)))
    assert arena_bytes(f, (2, 1000), (3,)) < 600 * 1000


def test_an_index_is_not_checked_for_a_loop_that_never_runs():
    def f(table, index, xs):
        return el.scan(lambda total, x: (total + x * table[index], None), 0.0, xs[{"seq": slice(1, None)}])[0]

    compiled = el.jit(f, dynamic={"seq": 4})
    assert compiled(el.ones(2), el.tensor(5), el.ones(1, names="seq")).item() == 0
    with pytest.raises(el.Error, match="5 is out of range"):
        compiled(el.ones(2), el.tensor(5), el.ones(3, names="seq"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_weight_is_packed_once_for_each_way_that_a_loop_reads_it(dtype):
    def f(w, start):
        def step(h, _):
            return el.sign(el.sign(h @ w.astype(dtype)) @ w.astype(dtype).T), None

        return el.scan(step, start, length=5)[0]

    check(f, *numbers((131, 70), (30, 131)))
    check(f, *numbers((131, 70), (1, 131)))
    planned = steps(f, (131, 70), (30, 131))
    assert sum(isinstance(step.work, PackKernel) for step in planned) == 2
    assert sum(isinstance(step.work, PackKernel) for step in in_order(planned)) == 2


def test_a_loop_of_tiny_steps_is_one_kernel():
    def f(w, xs):
        def step(h, x):
            h = el.cond(x > 0, lambda: el.sign(h @ w), lambda: h + x)
            h = el.while_loop(lambda h: h.sum() > 0, lambda h: h - 1, h)
            return h, h.max()

        return el.scan(step, w[0], xs)

    check(f, *numbers((5, 5), (50,)))
    assert [type(step.work) for step in steps(f, (5, 5), (50,))].count(SerialKernel) == 1


def test_an_index_error_ends_a_loop_of_tiny_steps():
    def endless(table):
        return el.while_loop(lambda i: table[i] > 0, lambda i: i + 1, 0)

    with pytest.raises(el.Error, match="4 is out of range"):
        el.jit(endless)(el.ones(4))
