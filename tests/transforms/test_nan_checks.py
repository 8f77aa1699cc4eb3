import inspect
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einloom as el

eager_and_compiled = pytest.mark.parametrize("run", [lambda f: f, el.jit], ids=["eager", "compiled"])


def spoil(x):
    return el.sqrt(x)


LINE = inspect.getsourcelines(spoil)[1] + 1
BLAME = rf"(?s)^sqrt made a NaN from -1\.0.*test_nan_checks\.py:{LINE}$"


def _after_a_masked_one(x):
    return el.where(x > 0, el.log(x), 0) + spoil(x)


PLACES = {
    "before other operations": lambda x: el.log(spoil(x) - 9).sum(),
    "a carry of scan": lambda x: el.scan(lambda c, v: (el.exp(c) + spoil(v), None), 0.0, x)[0],
    "a row of scan": lambda x: el.scan(lambda _, v: (None, spoil(v)), None, x, reverse=True)[1] * 2,
    "before scan": lambda x: el.scan(lambda c, v: (c + v, None), 0.0, spoil(x))[0],
    "cond": lambda x: el.cond(x[0] > 0, spoil, el.log, x),
    "while_loop": lambda x: el.while_loop(lambda c: c > -5, lambda c: c - 1 + 0 * spoil(c), x[0]),
    "vmap": el.vmap(lambda x: el.cond(x > 0, lambda x: el.log(x), spoil, x)),
    "grad and checkpoint": el.grad(lambda x: el.checkpoint(spoil)(x).sum()),
    "one of a tree": lambda x: {"fine": x, "not": [spoil(x)]},
}


@eager_and_compiled
@pytest.mark.parametrize("f", PLACES.values(), ids=PLACES)
def test_the_first_operation_and_its_line_are_named(run, f):
    f, x = run(f), el.tensor([4.0, -1.0])
    assert any(np.isnan(leaf.numpy()).any() for leaf in el.tree.flatten(f(x))[0])
    with el.debug.check_nans(), pytest.raises(el.Error, match=BLAME) as raised:
        f(x)
    assert isinstance(raised.value, FloatingPointError) and sys.getprofile() is None
    f(x)


def test_donated_dynamic_and_sharded_calls_with_a_masked_nan_and_a_print(capsys):
    def f(x):
        el.debug.print("{}", x)
        return _after_a_masked_one(x)

    for options in ({}, {"dynamic": {"n": 9}}, {"shard": {"n": 2}}):
        compiled = el.jit(f, donate_argnums=0, **options)
        with el.debug.check_nans():
            assert compiled(el.tensor([1.0, 0.0], ("n",))).numpy().tolist() == [1, 0]
            with pytest.raises(FloatingPointError, match=BLAME):
                compiled(el.tensor([1.0, -1.0], ("n",)))
        assert capsys.readouterr().out == "[1. 0.]\n[ 1. -1.]\n"


@eager_and_compiled
def test_a_python_number(run):
    with el.debug.check_nans(), pytest.raises(FloatingPointError, match=BLAME):
        run(spoil)(-1.0)


def test_programs_and_executables():
    program, x = el.trace(spoil, el.spec("float32", (2,))), np.array([1, -1], np.float32)
    executable = el.compile(program)
    for call in (lambda: program(x), lambda: executable(x), executable.bind(x).run):
        with el.debug.check_nans(), pytest.raises(FloatingPointError, match=BLAME):
            call()


@eager_and_compiled
def test_a_nan_that_was_passed_in_is_called_that(run):
    fine, spoiled = el.ones(2), el.tensor([1.0, np.nan], dtype="bfloat16")
    with el.debug.check_nans():
        assert run(lambda a, b: el.where(b == b, a + 1, 0))(fine, spoiled).numpy().tolist() == [2, 0]
        with pytest.raises(FloatingPointError, match=r"(?s)already one in its argument bfloat16\[2\].*test_nan_checks"):
            run(lambda a, b: a * b)(fine, spoiled)


@eager_and_compiled
def test_a_composite_is_named_as_a_whole(run):
    with el.debug.check_nans(), pytest.raises(FloatingPointError, match=r"^softmax made a NaN from float32\[2\]"):
        run(el.nn.softmax)(el.full((2,), -np.inf))


@eager_and_compiled
def test_what_is_masked_inside_a_call_is_no_alarm(run):
    def f(x):
        q = el.ones((1, 2, 4))
        return (
            el.grad(lambda x: el.where(x > 0, el.log(x), 0).sum())(x),
            el.vmap(lambda x: el.cond(x > 0, el.sqrt, el.abs, x))(x),
            el.grad(lambda y: (el.zeros(3) ** y).sum())(el.ones(3)),
            el.nn.attention(q, q, q, mask=el.zeros((2, 2), "bool")),
            el.nn.softplus(x),
        )

    x = el.tensor([-np.inf, -1.0, 4.0])
    wanted = f(x)
    with el.debug.check_nans():
        el.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), run(f)(x), wanted)
    assert sys.getprofile() is None


def test_it_holds_for_its_own_thread_and_under_a_profiler():
    results = []
    with el.debug.check_nans():
        thread = threading.Thread(target=lambda: results.append(spoil(-1.0)))
        thread.start()
        thread.join()
        sys.setprofile(profiler := lambda *_: None)
        try:
            with pytest.raises(FloatingPointError, match=BLAME):
                spoil(el.tensor(-1.0))
            assert sys.getprofile() is profiler
        finally:
            sys.setprofile(None)
    assert_array_equal(results, [np.nan])
