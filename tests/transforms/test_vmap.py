import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def test_axes_by_number():
    f = el.vmap(lambda p, s: {"sum": p["x"].sum(0) * s, "s": s}, ({"x": 1}, None), {"sum": -1, "s": 0})
    out = f({"x": X}, 2.0)
    assert_array_equal(out["sum"], 2 * X.sum(0).T)
    assert_array_equal(out["s"], [2, 2, 2])


def test_an_axis_by_name_is_kept():
    x, w = el.tensor(X, ("seq", "batch", "embed")), el.ones((4,), names=("embed",))
    y = el.vmap(lambda x, w: el.contract(x, w, "embed"), in_axes="batch")(x, w)
    assert y.names == ("batch", "seq")
    assert_array_equal(y, X.sum(2).T)


def test_gradients_for_each_example_with_a_dynamic_batch():
    per_example = el.vmap(el.grad(lambda w, x: el.contract(x, w, "embed") ** 2), in_axes="batch")
    compiled, w = el.jit(per_example, dynamic={"batch": 8}), el.ones((4,), names=("embed",))
    for rows in (X[0], X[1, :1]):
        assert_allclose(compiled(w, el.tensor(rows, ("batch", "embed"))), 2 * rows.sum(1, keepdims=True) * rows)


def test_each_key_draws_what_it_would_alone():
    keys = el.random.split(el.random.key(0), 3)
    assert_array_equal(el.vmap(lambda k: el.random.uniform(k, (5,)))(keys), [el.random.uniform(k, (5,)) for k in keys])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_axes": (0, 1)}, "differ"),
        ({"in_axes": None}, "nothing is mapped"),
        ({"in_axes": "time"}, "time"),
        ({"in_axes": (0,)}, "does not match"),
        ({"in_axes": 5}, "no axis 5"),
        ({"out_axes": None}, "varies"),
    ],
)
def test_misuse_is_explained(options, message):
    with pytest.raises(el.Error, match=message):
        el.vmap(lambda a, b: a + b, **options)(X, X)
