from collections import namedtuple

import numpy as np
import pytest

import einloom as el
from tests.support.control_programs import PRINTED, noisy

eager_and_compiled = pytest.mark.parametrize("run", [lambda f: f, el.jit], ids=["eager", "compiled"])
say = el.debug.print


@pytest.fixture
def lines(capsys):
    return lambda: capsys.readouterr().out.splitlines()


@eager_and_compiled
def test_formats(run, lines):
    def f(x, n):
        say("{0} {1} {2} {0:>5}", x[0], n, n > 1)
        say("{loss:.{digits}f} {0:03d} {0:x} {{}}", n, loss=x[0], digits=3, ordered=True)
        say("{} {:+.1f} {!s:>5}|", x, x.astype("bfloat16"), n)
        say("{} and {!r} {:.2f} {:.1f}", "{0} {x.y}", "{}", 2.5, np.array([1.0, 2.0]))
        say("{:.1f}", {"w": namedtuple("Pair", "a b")(x[1], "{}"), "n": [None, x]})
        say("{}", x[:0])
        say("100%")

    run(f)(el.tensor([0.1, -2.0]), 12)
    assert lines() == [
        "0.1 12 True   0.1",
        "0.100 012 c {}",
        "[ 0.1 -2. ] [+0.1 -2.0]    12|",
        "{0} {x.y} and '{}' 2.50 [1.0 2.0]",
        "{'w': Pair(a=-2.0, b='{}'), 'n': [None, [0.1 -2.0]]}",
        "[]",
        "100%",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{} {}", "needs the argument 1"),
        ("{} {loss}", "needs the argument loss"),
        ("loss", "no field for the argument 0"),
        ("{", "malformed"),
        ("{0} {}", "mixes"),
        ("{:d}", "does not suit"),
        ("{!z}", "does not suit"),
        ("{0:{0}}", "tensor inside the spec"),
        ("{0._value.scope}", "looks inside"),
        ("{0[0]}", "looks inside"),
        ("{0:{0.shape}}", "looks inside"),
        (3, "needs a format string"),
    ],
)
def test_a_bad_format_fails_while_tracing(text, message):
    with pytest.raises(el.Error, match=f"(?s){message}.*test_printing.py"):
        el.trace(lambda x: say(text, x), el.spec("float32", ()))


@pytest.mark.parametrize("run", [lambda f: f, el.jit, lambda f: el.jit(f, shard={"e": 2})])
def test_every_print_happens_once_and_in_order(run, lines):
    f, x = run(noisy), el.tensor([1.0, 2.0], ("e",))
    for _ in range(2):
        assert f(x).numpy().tolist() == [8, 16]
        assert lines() == PRINTED


@eager_and_compiled
def test_derivatives_print_only_the_forward_pass(run, lines):
    @el.custom_jvp
    def square(x):
        say("square {}", x)
        return x * x

    square.defjvp(lambda xs, ts: (square(*xs), 2 * xs[0] * ts[0]))

    def step(c, _):
        say("step {}", c)
        return el.cond(c > 1, el.checkpoint(square), lambda c: c + 1, c), None

    def f(x):
        say("start")
        el.cond(x > 0, lambda: say("positive {}", x), lambda: None)
        y = el.checkpoint(lambda x: el.scan(lambda c, _: el.scan(step, c, length=2), x, length=1)[0])(x)
        say("end {}", y)
        return y

    def pulled_twice(x):
        pull = el.vjp(f, x)[1]
        return pull(1.0)[0] + pull(2.0)[0]

    slopes = [
        (el.grad(f), 4),
        (lambda x: el.value_and_grad(f)(x)[1], 4),
        (lambda x: el.jvp(f, (x,), (1.0,))[1], 4),
        (el.grad(el.grad(f)), 2),
        (pulled_twice, 12),
    ]
    for slope, wanted in slopes:
        assert run(slope)(el.tensor(1.0)).item() == wanted
        assert lines() == ["start", "positive 1.0", "step 1.0", "step 2.0", "square 2.0", "end 4.0"]


@eager_and_compiled
def test_a_backward_rule_can_print_its_cotangent(run, lines):
    spy = el.custom_vjp(lambda x: x)
    spy.defvjp(lambda x: (x, None), lambda _, cotangent: (say("back {}", cotangent) or cotangent,))

    def f(x):
        return el.scan(el.checkpoint(lambda c, _: (3 * el.cond(c > 0, spy, spy, c), None)), x, length=2)[0]

    assert run(el.grad(f))(1.0).item() == 9
    assert lines() == ["back 3.0", "back 9.0"]


@eager_and_compiled
def test_each_row_prints_what_it_would_alone(run, lines):
    def f(n, shared):
        say("row {} {}", n, shared)
        el.cond(n == 2, lambda: say("two"), lambda: None)
        el.while_loop(lambda i: i < n, lambda i: say("{} < {}", i, n) or i + 1, 0)

    run(el.vmap(f, (0, None)))(el.tensor([2, 0, 1]), 7)
    assert lines() == ["row 2 7", "row 0 7", "row 1 7", "two", "0 < 2", "1 < 2", "0 < 1"]
    run(el.vmap(el.vmap(lambda x: say("{}", x)), 1))(el.arange(4).reshape(2, 2))
    assert lines() == ["0", "2", "1", "3"]


def test_dynamic_extents_and_what_was_printed_before_an_error(lines):
    def f(x, i):
        say("{} of {}: {}", i, x.sizes["n"], x)
        y = x[i]
        say("found {}", y)

    compiled = el.jit(f, dynamic={"n": 9})
    compiled(el.arange(2, names="n"), 1)
    with pytest.raises(IndexError):
        compiled(el.arange(3, names="n"), 5)
    assert lines() == ["1 of 2: [0 1]", "found 1", "5 of 3: [0 1 2]"]


def test_a_scan_prints_once_under_a_jacobian(capfd):
    def f(x):
        def step(h, _):
            el.debug.print("{}", h.sum())
            return 2 * h, None

        return el.scan(step, x, length=2)[0]

    assert el.jit(el.jacfwd(f))(el.ones(3)).numpy().tolist() == [[4, 0, 0], [0, 4, 0], [0, 0, 4]]
    assert capfd.readouterr().out.split() == ["3.0", "6.0"]
