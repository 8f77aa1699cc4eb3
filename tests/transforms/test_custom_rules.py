from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el

both_ways = pytest.mark.parametrize("run", [lambda f: f, el.jit], ids=["eager", "compiled"])
X, Y = np.float32([1, 2, 3]), np.float32([4, 5, 7])


def product_op(calls):
    product = el.custom_op("acme.product", version=2, impl=np.multiply, result=lambda a, b: a)

    @product.def_jvp
    def _(primals, tangents):
        (a, b), (da, db) = primals, tangents
        terms = [product(*pair) for pair in ((da, b), (a, db)) if all(x is not None for x in pair)]
        return product(a, b), sum(terms[1:], terms[0])

    @product.def_transpose
    def _(cotangent, a, b):
        calls.append((a is el.LINEAR, b is el.LINEAR))
        return (product(cotangent, b), None) if a is el.LINEAR else (None, product(a, cotangent))

    return product


@both_ways
def test_a_transpose_rule_learns_which_operands_are_active(run):
    calls = []
    product = product_op(calls)
    assert_array_equal(run(el.grad(lambda a, b: product(a + 1, b).sum(), 1))(X, Y), X + 1)
    assert calls == [(False, True)]
    assert_array_equal(run(el.grad(lambda a, b: product(a, b).sum(), (0, 1)))(X, Y), [Y, X])
    assert sorted(calls[1:]) == [(False, True), (True, False)]


def test_a_custom_operation_runs_inside_loops_and_with_dynamic_axes():
    order = el.custom_op(
        "acme.sort", 1, lambda x: (np.sort(x), np.argsort(x)), lambda x: (x, el.spec("int64", x.shape, x.names))
    )
    compiled = el.jit(lambda x: el.scan(lambda c, row: (c, order(-row)), None, x)[1], dynamic={"n": 9})
    for n in (4, 9, 1):
        x = np.random.default_rng(n).standard_normal((3, n))
        values, places = compiled(el.tensor(x, ("row", "n")))
        assert_array_equal(values, np.sort(-x))
        assert_array_equal(places, np.argsort(-x))


@both_ways
def test_a_failing_implementation_raises_and_leaves_the_function_usable(run):
    def root(x):
        if (x < 0).any():
            raise ZeroDivisionError("negative")
        return np.sqrt(x)

    f = run(lambda x: el.custom_op("acme.root", 1, root, lambda x: x)(x * x * x) + 1)
    with pytest.raises(ZeroDivisionError, match="negative"):
        f(-X)
    assert_allclose(f(X), X**1.5 + 1)


@both_ways
@pytest.mark.parametrize("impl", [lambda x: x[:1], lambda x: (x, x), lambda x: None, lambda x: x.astype(complex)])
def test_an_implementation_must_keep_its_promise(run, impl):
    with pytest.raises(el.Error, match=r"acme\.liar"):
        run(el.custom_op("acme.liar", 1, impl, lambda x: x))(X)


def test_a_missing_contract_is_named():
    op = el.custom_op("acme.opaque", 1, np.negative, lambda x: x)
    with pytest.raises(el.DifferentiationError, match=r"acme\.opaque has no jvp"):
        el.grad(lambda x: op(x).sum())(X)
    assert_array_equal(el.grad(lambda x: (x * op(el.stop_gradient(x))).sum())(X), -X)
    op.def_jvp(lambda primals, tangents: (op(*primals), op(*tangents)))
    assert_array_equal(el.jvp(op, (X,), (Y,))[1], -Y)
    with pytest.raises(el.DifferentiationError, match=r"acme\.opaque has no transpose"):
        el.grad(lambda x: op(x).sum())(X)


def test_operations_of_one_name_do_not_share_compiled_code():
    ops = [el.custom_op("acme.same", 1, impl, lambda x: x) for impl in (np.negative, np.square)]
    assert_array_equal(el.jit(lambda x: [op(x) for op in ops])(X), [-X, X * X])


@partial(el.custom_vjp, nondiff_argnums=(0,))
def clipped(limit, tree):
    return tree["a"] * tree["b"]


clipped.defvjp(
    lambda limit, tree: (clipped(limit, tree), tree),
    lambda limit, tree, g: ({"a": el.clip(g * tree["b"], -limit, limit), "b": None},),
)


@both_ways
@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        el.checkpoint,
        el.vmap,
        el.jit,
        lambda f: lambda tree: el.scan(lambda _, row: (None, f(row)), None, tree)[1],
    ],
    ids=["plain", "checkpoint", "vmap", "jit", "scan"],
)
def test_custom_rules_hold_under_other_transforms(run, wrap):
    gradient = run(el.grad(lambda tree: wrap(partial(clipped, 6))(tree).sum()))({"a": X, "b": Y})
    assert_array_equal([gradient["a"], gradient["b"]], [[4, 5, 6], [0, 0, 0]])

    through = el.custom_jvp(el.floor)
    through.defjvp(lambda primals, tangents: (through(*primals), 3 * tangents[0]))
    assert_array_equal(run(el.grad(lambda x: wrap(through)(x).sum()))(X), [3, 3, 3])


def test_custom_vjp_differentiates_twice():
    sine = el.custom_vjp(el.sin)
    sine.defvjp(lambda x: (sine(x), el.cos(x)), lambda cosine, g: (cosine * g,))
    assert el.grad(el.grad(sine))(0.5).item() == pytest.approx(-np.sin(0.5))
    assert el.jvp(el.grad(sine), (0.5,), (1.0,))[1].item() == pytest.approx(-np.sin(0.5))
    with pytest.raises(el.DifferentiationError, match="no forward mode"):
        el.jvp(sine, (0.5,), (1.0,))


def test_a_rule_cannot_hide_a_value_that_it_closes_over():
    def f(x):
        scaled = el.custom_jvp(lambda y: x * y)
        scaled.defjvp(lambda primals, tangents: (scaled(*primals), x * tangents[0]))
        return scaled(x)

    with pytest.raises(el.DifferentiationError, match="closes over"):
        el.grad(f)(2.0)
