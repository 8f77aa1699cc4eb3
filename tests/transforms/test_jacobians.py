import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el

RNG = np.random.default_rng(0)
both_modes = pytest.mark.parametrize("jacobian", [el.jacfwd, el.jacrev])


def differences(f, x, step=1e-6):
    """The Jacobian of a function of one array, by central differences."""
    moves = step * np.eye(x.size).reshape(-1, *x.shape)
    columns = [(np.asarray(f(x + move)) - np.asarray(f(x - move))) / (2 * step) for move in moves]
    return np.stack(columns, -1).reshape(columns[0].shape + x.shape)


def network(params, x, scale=1):
    last, states = el.scan(lambda h, row: (el.tanh(h @ params["w"] + row),) * 2, params["h"], x)
    return {"last": last.at[[0, 0]].set(states[0, 1:]), "loss": el.checkpoint(el.sin)(states).sum() * scale}


@both_modes
def test_trees_in_and_out(jacobian):
    params, x = {"w": RNG.normal(size=(3, 3)), "h": RNG.normal(size=3)}, RNG.normal(size=(2, 3))
    for run in (lambda f: f, el.jit):
        got = run(jacobian(network, (0, -1)))(params, x, scale=2)
        for name in ("last", "loss"):
            of_params, of_x = got[name]
            assert_allclose(of_x, differences(lambda x, n=name: network(params, x, 2)[n], x), atol=1e-7)
            for key, own in params.items():
                wanted = differences(lambda v, n=name, k=key: network(params | {k: v}, x, 2)[n], own)
                assert of_params[key].shape == wanted.shape
                assert_allclose(of_params[key], wanted, atol=1e-7)


@pytest.mark.parametrize("transform", [el.jacfwd, el.jacrev, el.hessian])
def test_aux_comes_back_as_it_is(transform):
    def f(x):
        total = el.scan(lambda total, row: (total * row, None), el.ones((), x.dtype), x)[0]
        return total, {"total": total, "largest": x.argmax()}

    x = el.tensor([2.0, 5.0, 3.0])
    got, aux = transform(f, has_aux=True)(x)
    assert_array_equal(got, [[0, 3, 5], [3, 0, 2], [5, 2, 0]] if transform is el.hessian else [15, 6, 10])
    assert {name: value.item() for name, value in aux.items()} == {"total": 30, "largest": 1}


def test_a_hessian_of_several_arguments_under_vmap_and_grad():
    def f(a, b):
        return (a**3).sum() * b

    a, b = RNG.normal(size=(4, 2)), RNG.normal(size=4)
    (aa, ab), (ba, bb) = el.jit(el.vmap(el.hessian(f, (0, 1))))(a, b)
    assert_allclose(aa, 6 * a[..., None] * b[:, None, None] * np.eye(2))
    assert_allclose([ab, ba], [3 * a**2] * 2)
    assert_array_equal(bb, np.zeros(4))
    assert_allclose(el.grad(lambda a: el.hessian(f)(a, 2.0).sum())(a[0]), [12, 12])


@both_modes
def test_names_and_dynamic_axes(jacobian):
    w = el.tensor(RNG.normal(size=(3, 2)), ("out", "in"))
    compiled = el.jit(jacobian(lambda x: el.contract(x, w, "in")), dynamic={"seq": 6})
    for size in (6, 1):
        got = compiled(el.ones((size, 2), "float64", names=("seq", "in")))
        assert got.names == ("seq", "out", "seq'", "in")
        assert_array_equal(got, np.einsum("st,oi->soti", np.eye(size), w))
    assert jacobian(el.hessian(lambda x: el.exp(x).sum()))(w[0]).names == ("in", "in'", "in''")
    assert jacobian(lambda x: x.unnamed())(w).names is None


@both_modes
def test_results_that_are_empty_constant_or_infinite(jacobian):
    got = jacobian(lambda x, y: (x[:0], el.ones(2), el.sqrt(x), None), (0, 1))(el.tensor([0.0, 4.0]), el.ones(0))
    assert [[block.shape for block in row] for row in got[:3]] == [[(n, 2), (n, 0)] for n in (0, 2, 2)]
    assert_array_equal([got[1][0], got[2][0]], [np.zeros((2, 2)), [[np.inf, 0], [0, 0.25]]])
    assert jacobian(lambda x: {})(1.0) == jacobian(lambda x: 1.0)({}) == {}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: el.jacfwd(el.exp)(1), "jacfwd cannot differentiate with respect to int64"),
        (lambda: el.jacrev(el.argmax)(el.ones(2)), "jacrev needs a function that returns floats"),
        (lambda: el.hessian(el.exp, has_aux=True)(1.0), r"hessian with has_aux=True"),
        (lambda: el.jacfwd(el.exp, 1)(1.0), "out of range"),
        (lambda: el.hessian(3), "hessian needs a function"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(el.Error, match=message):
        call()


@pytest.mark.parametrize("transform", [el.jacfwd, el.jacrev, el.hessian])
@pytest.mark.parametrize("has_aux", [False, True])
def test_the_function_prints_once(transform, has_aux, capfd):
    def f(x):
        el.debug.print("seen {}", x.sum())
        y = el.cond(x[0] > 0, el.sin, el.cos, x)
        return (y, x) if has_aux else y

    for run in (lambda f: f, el.jit):
        run(transform(f, has_aux=has_aux))(el.ones(3))
        assert capfd.readouterr().out == "seen 3.0\n"
