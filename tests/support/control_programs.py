"""Functions of `(control, n, x, w)`, where `control` supplies `cond` and `while_loop`: einloom, or plain Python."""

from types import SimpleNamespace

import numpy as np
from numpy.testing import assert_allclose

import einloom as el


def draw(seed, dtype="float64"):
    rng = np.random.default_rng(seed)
    return (
        el.tensor(seed % 5),
        el.tensor(rng.standard_normal(4), dtype=dtype),
        el.tensor(rng.standard_normal((4, 4)), dtype=dtype),
    )


def _while(go_on, step, carry):
    while go_on(carry):
        carry = step(carry)
    return carry


def in_python(program):
    control = SimpleNamespace(cond=lambda p, a, b, *operands: (a if p else b)(*operands), while_loop=_while)
    return lambda *arguments: program(control, *arguments)


def assert_trees_close(got, wanted, tolerance=1e-9):
    el.tree.map(lambda a, b: assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True), got, wanted)


def _swapping(control, n, x, w):
    def step(state):
        i, a, b = state
        a, b = control.cond(a[0] > b[0], lambda: (b, a), lambda: (a[::-1], el.tanh(b @ w)))
        return i + 1, b, a + w[i]

    return control.while_loop(lambda state: state[0] < n, step, (0, x, w[1]))[1:]


def _updating(control, n, x, w):
    def written(w):
        return el.dynamic_update(w, x[None], n, 0), w[n], w

    first, row, old = control.cond(n < 4, written, lambda w: (w, x, w.T), w)
    second, third = control.cond(x[0] > 0, lambda: (first, first), lambda: (first * row, first))
    return second, third, old, x


def _nested(control, n, x, w):
    def grow(x):
        return control.while_loop(lambda x: (x * x).sum() < 30, lambda x: 1.5 * x + el.sin(x @ w) / 9, x)

    def step(state):
        return state[0] + 1, control.cond(state[1].sum() > 0, grow, lambda x: -x, state[1]) / 2

    return control.while_loop(lambda state: state[0] < n, step, (0, x))[1]


PROGRAMS = {"swapping": _swapping, "updating": _updating, "nested": _nested}


def noisy(x):
    """Prints `PRINTED` for [1, 2]. No result depends on a print, and some prints depend on nothing."""
    el.debug.print("twice {}", x)
    el.debug.print("twice {}", x)
    late = el.scan(lambda c, _: (el.debug.print("scan {}", c.sum()) or c * 2, None), x, length=2)[0]
    el.debug.print("constant")
    el.scan(lambda _, i: (None, el.debug.print("row {}", i)), None, el.arange(2))

    def step(c):
        el.cond(c.sum() > 10, lambda: el.debug.print("large"), lambda: el.debug.print("small"))
        return c * 2

    late = el.while_loop(lambda c: el.debug.print("test {}", c.max()) or c.max() < 10, step, late)
    el.checkpoint(lambda: el.debug.print("end"))()
    return late


PRINTED = [
    *["twice [1. 2.]"] * 2,
    *["scan 3.0", "scan 6.0", "constant", "row 0", "row 1", "test 8.0", "large", "test 16.0", "end"],
]
