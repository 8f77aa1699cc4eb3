"""Functions of `(control, n, x, w)`, where `control` supplies `cond` and `while_loop`: einloom, or plain Python."""

from functools import reduce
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


_MOVES = [
    lambda n, a, b, c: (a, b, c),
    lambda n, a, b, c: (b, c, a),
    lambda n, a, b, c: (a, a, c),
    lambda n, a, b, c: (a.T, b[::-1], c),
    lambda n, a, b, c: (el.tanh(a @ b), b, a),
    lambda n, a, b, c: (el.sin(a + c), b, c / 2),
    lambda n, a, b, c: (a.at[n % 4].set(a[(n + 1) % 4] + b[0]), b, c),
    lambda n, a, b, c: (a, b.at[n % 4].add(c[1]), b),
    lambda n, a, b, c: (a, el.ones_like(b), c.reshape(16).at[n % 16].set(2.0).reshape(4, 4)),
]


def random_nest(random, with_while):
    """Branches and loops inside each other, over three matrices that they swap, share, update and close over."""

    def block(depth):
        parts = [part(depth) for _ in range(random.randint(1, 2))]
        return lambda control, n, state: reduce(lambda state, own: own(control, n, state), parts, state)

    def part(depth):
        kind = random.choice(
            ["move", "cond", "cond", "scan", "while" if with_while else "checkpoint"] if depth else ["move"]
        )
        if kind == "move":
            move = random.choice(_MOVES)
            return lambda control, n, state: move(n, *state)
        first, second, salt = block(depth - 1), block(depth - 1), random.randrange(6)

        def run(control, n, state):
            def step(i, carry):
                return first(control, n + i, carry if salt % 3 else (*carry[:2], state[0]))

            if kind == "cond":
                predicate = (n + salt) % 3 == 0 if salt % 2 else state[0].sum() > 0.123
                return control.cond(
                    predicate, lambda own: first(control, n, own), lambda _: second(control, n, state), state
                )
            if kind == "while":
                return control.while_loop(lambda s: s[0] < (n + salt) % 3, lambda s: (s[0] + 1, step(*s)), (0, state))[
                    1
                ]
            if control is not el:
                return step(1, step(0, state)) if kind == "scan" else step(0, state)
            if kind == "scan":
                return el.scan(lambda carry, i: (step(i, carry), None), state, el.arange(2))[0]
            return el.checkpoint(step)(0, state)

        return run

    whole = block(3)
    return lambda control, n, x, w: whole(control, n, (w, w * x, w.T + x))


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
