"""What the array functions do beyond the standard: names, derivatives at awkward points, and refusals."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from tests.support.array_calls import draw
from tests.support.compiled import Checked, check

RNG = np.random.default_rng(0)
A = draw()
X = el.tensor(A, ("a", "b", "c"))
V = X[{"a": 0, "b": 0}]
norm = el.linalg.vector_norm


def test_names_choose_axes_and_are_carried():
    cases = [
        (el.flip(X, "b"), "abc", A[:, ::-1]),
        (el.roll(X, 2, "c"), "abc", np.roll(A, 2, 2)),
        (el.roll(X, el.tensor(-7), "c"), "abc", np.roll(A, -7, 2)),
        (el.roll(X, 3), "abc", np.roll(A, 3)),
        (el.repeat(X, 2, "b"), "abc", A.repeat(2, 1)),
        (el.repeat(X, [1, 0, 2], "a"), "abc", A.repeat([1, 0, 2], 0)),
        (el.tile(X, {"b": 2}), "abc", np.tile(A, (2, 1))),
        (el.moveaxis(X, "a", "c"), "bca", np.moveaxis(A, 0, 2)),
        (el.permute_dims(X, ("c", "a", "b")), "cab", A.transpose(2, 0, 1)),
        (el.matrix_transpose(X), "acb", A.mT),
        (el.expand_dims(X, "n"), "nabc", A[None]),
        (el.squeeze(X[{"b": slice(1)}], "b"), "ac", A[:, 0]),
        (el.unstack(X, "b")[2], "ac", A[:, 2]),
        (el.tril(X), "abc", np.tril(A)),
        (el.full_like(X, 2), "abc", np.full(A.shape, 2)),
        (el.broadcast_arrays(V, X)[0], "abc", np.broadcast_to(A[0, 0], A.shape)),
        (el.meshgrid(V, el.linspace(0, 1, 2, names="n"))[0], "nc", [A[0, 0]] * 2),
        (el.asarray(X, names=("x", "y", "z")), "xyz", A),
        (el.prod(X, ("c", "a")), "b", A.prod((0, 2))),
        (el.prod(X, "b", keepdims=True), "abc", A.prod(1, keepdims=True)),
        (el.std(X, "a", ddof=1), "bc", A.std(0, ddof=1)),
        (el.argmin(X, "b"), "ac", A.argmin(1)),
        (el.count_nonzero(X, "c"), "ab", np.count_nonzero(A, 2)),
        (el.cumulative_prod(X, "b"), "abc", A.cumprod(1)),
        (el.diff(X, axis="b", prepend=X.transpose(), append=1), "abc", np.diff(A, axis=1, prepend=A, append=1)),
        (el.searchsorted(el.sort(V), X), "abc", np.sort(A[0, 0]).searchsorted(A)),
        (el.searchsorted(el.arange(99, names="n"), X), "abc", np.arange(99).searchsorted(A)),
        (el.isin(X, V, invert=True), "abc", ~np.isin(A, A[0, 0])),
        (el.isin(X, el.arange(99)), "abc", np.isin(A, range(99))),
        (el.vecdot(X, X.transpose(), axis="b"), "ac", (A * A).sum(1)),
        (el.tensordot(X, V, ("c", "c")), "ab", A @ A[0, 0]),
        (norm(X, "b"), "ac", np.linalg.norm(A, axis=1)),
    ]
    for number, (got, names, wanted) in enumerate(cases):
        assert (got.names, got.shape) == (tuple(names), np.shape(wanted)), number
        assert_allclose(got, wanted, rtol=1e-6, err_msg=str(number))


@pytest.mark.parametrize("x", [[2, 3, 5, 7], [2, 0, 5, 7], [0, 3, 0, 7], [0, 0, 0, 7], [1e-30, 1e-30, 1e20, 1]])
def test_products_have_exact_derivatives_at_zero(x):
    x = np.float32(x)

    def without(stop, *left_out):
        """The derivative of the product of `x[:stop]` with respect to these elements."""
        wide = x.astype("float64")
        return np.delete(wide[:stop], left_out).prod() if len(set(left_out) & set(range(stop))) == len(left_out) else 0

    for f, stops in ((el.prod, [4]), (lambda x: el.cumulative_prod(x).sum(), [1, 2, 3, 4])):
        first = [sum(without(stop, i) for stop in stops) for i in range(4)]
        assert_allclose(el.grad(f)(x), first, rtol=1e-6, atol=1e-38)
        if x.max() < 10:
            second = [[sum(without(stop, i, j) for stop in stops) for j in range(4)] for i in range(4)]
            columns = el.vmap(lambda step, f=f: el.jvp(el.grad(f), (el.tensor(x),), (step,))[1])(el.eye(4))
            assert_array_equal(columns, second)


def test_a_product_does_not_overflow_on_its_way():
    x = np.float32([1e30, 1e30, 1e-30, 1e-30] * 50)
    assert_allclose(el.prod(x), 1, rtol=1e-5)
    assert el.prod(el.full(300, 1.01, "bfloat16")).item() == pytest.approx(1.0078125**300, rel=2**-8)


@pytest.mark.parametrize("length", [1, 64, 65, 127, 128, 129, 1000])
def test_searching_puts_nan_last(length):
    special = np.float32([np.nan, -np.inf, np.inf, 0.0, -0.0])
    table = np.sort(RNG.choice(np.concatenate([special, np.arange(-20, 20, dtype="float32")]), length))
    wanted = np.concatenate([special, np.arange(-21, 21, 0.5, dtype="float32")])
    for side in ("left", "right"):
        assert_array_equal(el.searchsorted(table, wanted, side), table.searchsorted(wanted, side))
    assert_array_equal(el.isin(wanted, RNG.permutation(table)), np.isin(wanted, table))


def test_searching_does_not_round_integers_to_the_floats_dtype():
    assert el.searchsorted([2**24, 2**24 + 1], 2**24 + 0.5).item() == 1
    assert not el.isin([257], el.tensor([256], dtype="bfloat16")).item()


def test_the_correction_may_be_traced():
    assert el.jit(lambda x, lost: el.var(x, correction=lost))(el.arange(3.0), 1).item() == 1


def test_a_dynamic_slice_may_be_empty():
    def f(x, wanted):
        rest = x[1:]
        products = el.prod(rest), el.cumulative_prod(rest), el.roll(rest, 2)
        return el.searchsorted(rest, wanted, "right"), el.isin(wanted, rest), *products

    compiled, wanted = Checked(f, dynamic={"n": 70}), np.array([-1, 0, 1, 30, 69, 2**63 - 1])
    for length in (1, 2, 33, 70):
        compiled(el.arange(length, names="n"), wanted)


def test_linspace_meets_its_ends_exactly():
    for num in (1, 2, 7, 50):
        assert_array_equal(el.linspace(0.1, 0.7, num, dtype="float64"), np.linspace(0.1, 0.7, num))
    assert el.linspace(0, 1, 3).dtype == "float32" and el.linspace(np.float64(0), 1, 3).dtype == "float64"


ORDERS = 2, 1, 0, 3, 0.5, -1, -2.5, math.inf, -math.inf


def test_vector_norms():
    x = RNG.standard_normal((3, 4, 5)).astype("float32")
    got = check(lambda x: [norm(x, (0, 2), order, keepdims=True) for order in ORDERS], x, tolerance=1e-4)
    for order, own in zip(ORDERS, got):
        for size in (1, 1e-30, 1e30):
            wanted = np.linalg.vector_norm(x.astype("float64") * size, axis=(0, 2), ord=order)
            assert_allclose(norm(x * np.float32(size), (0, 2), order), wanted, rtol=2e-6)
        assert (own.shape, own.dtype) == ((1, 4, 1), "float32")
    assert [norm([3, 4]).item(), norm(np.float16([300, 400])).item(), norm(np.float32([3e-45, 0])).item() > 0] == [
        5,
        500,
        True,
    ]
    assert [norm([math.inf, 1]).item(), norm(np.zeros(0)).item(), norm(np.zeros(0), ord=math.inf).item()] == [
        math.inf,
        0,
        0,
    ]
    assert math.isnan(norm([math.nan, math.inf]).item())


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e30), ("float64", 1e300)])
def test_a_compiled_norm_and_its_gradient_do_not_overflow(dtype, size):
    x = (np.array([[size], [1 / size], [0]]) * [3, -4]).astype(dtype)
    lengths, directions = el.jit(el.vmap(el.value_and_grad(norm)))(x)
    assert_allclose(lengths, [5 * size, 5 / size, 0], rtol=1e-6)
    assert_allclose(directions, [[0.6, -0.8], [0.6, -0.8], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("order", ORDERS)
def test_the_gradient_of_a_norm(order):
    gradient, x = el.grad(lambda x: norm(x, ord=order)), np.float32([3, -4, 0.5])
    assert_array_equal(gradient(el.zeros(3)), 0)
    assert el.jvp(lambda x: norm(x, ord=order), (el.zeros(3),), (el.ones(3),))[1].item() == 0
    wide = x.astype("float64")
    ahead, behind = ([np.linalg.norm(wide + step, order) for step in sign * np.eye(3)] for sign in (1e-6, -1e-6))
    for size in (1, 1e-30, 1e30):
        assert_allclose(gradient(x * np.float32(size)), np.subtract(ahead, behind) / 2e-6, rtol=1e-5, atol=1e-8)


def test_a_constant_has_a_standard_deviation_with_a_gradient_of_zero():
    assert_array_equal(el.grad(el.std)(el.ones(4)), 0)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: el.expand_dims(X, 0), ValueError, "needs a name"),
        (lambda: el.expand_dims(A, "n"), ValueError, "needs a number"),
        (lambda: el.expand_dims(A, 4), IndexError, "axis=4 is out of range"),
        (lambda: el.expand_dims(A, (0, 0)), ValueError, "repeats an axis"),
        (lambda: el.squeeze(X, "a"), ValueError, "must have one element"),
        (lambda: el.moveaxis(X, (0, 1), 2), ValueError, "equally many"),
        (lambda: el.roll(X, (1, 2), (0, 1, 2)), ValueError, "one for each"),
        (lambda: el.roll(X, 1.5), TypeError, "roll needs integers"),
        (lambda: el.repeat(V, -1), ValueError, "negative"),
        (lambda: el.repeat(V, [1, -1, 1, 1, 1]), ValueError, "negative"),
        (lambda: el.repeat(V, [1, 2]), ValueError, "one for each of 5"),
        (lambda: el.repeat(V, 1.5), TypeError, "needs integers"),
        (lambda: el.tile(V, (2, 2)), ValueError, "unnamed axes"),
        (lambda: el.tril(V), ValueError, "at least two axes"),
        (lambda: el.linspace(0, 1, -1), ValueError, "negative"),
        (lambda: el.linspace(V, 1, 5), ValueError, "must be scalars"),
        (lambda: el.meshgrid(V, V), ValueError, "twice"),
        (lambda: el.meshgrid(V, indexing="ji"), ValueError, "indexing must be"),
        (lambda: el.broadcast_shapes((2,), (3,)), ValueError, "do not broadcast"),
        (lambda: el.cumulative_sum(X), ValueError, "say which"),
        (lambda: el.var(X, ddof=1, correction=1), ValueError, "give one of them"),
        (lambda: el.diff(X, -1), ValueError, "negative"),
        (lambda: el.diff(A, prepend=A[:1]), ValueError, "diff along 2"),
        (lambda: el.argmin(A[:0]), ValueError, "argmin: .* is empty"),
        (lambda: el.searchsorted(X, 1), ValueError, "one axis"),
        (lambda: el.searchsorted(V, 1, "middle"), ValueError, "side must be"),
        (lambda: el.searchsorted(V, 1, sorter=[0, 1, 2, 3, 5]), IndexError, "5 is out of range"),
        (lambda: el.nonzero(1), ValueError, "scalar"),
        (lambda: el.tensordot(A, A, 4), ValueError, "do not have 4 axes"),
        (lambda: el.tensordot(A, A), ValueError, "tensordot: .* disagree"),
        (lambda: el.vecdot(A, A[..., :1]), ValueError, "differ in length"),
        (lambda: el.vecdot(X, X.transpose()), ValueError, "give a name"),
        (lambda: el.finfo(el.int8), TypeError, "el.iinfo"),
        (lambda: el.isdtype(el.int8, "integer"), ValueError, "neither a dtype nor"),
        (lambda: el.from_dlpack([1]), AttributeError, "el.asarray"),
        (lambda: norm(X, ord="fro"), ValueError, "ord must be"),
    ],
)
def test_refusals(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, el.Error)
    assert kind is IndexError or "at test_array_functions.py" in str(caught.value)


def test_a_huge_repetition_is_refused():
    for call in (lambda: el.repeat([1, 2], [2**62] * 2), lambda: el.tile(V, 2**50), lambda: el.repeat(V, 2**50)):
        with pytest.raises(el.Error, match="cannot allocate"):
            call()
