"""Subscripts and `.at` against NumPy."""

from random import Random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einloom as el
from tests.support.compiled import assert_close, check
from tests.support.sharding import collectives, partitioned
from tests.support.subscripts import METHODS, as_arguments, random_case, updated

RNG = np.random.default_rng(0)


def everything(x, index, values):
    return x[index], *[getattr(x.at[index], method)(values) for method in METHODS]


def wanted(x, index, values):
    return x[index], *[updated(x, index, method, values) for method in METHODS]


def test_generated_subscripts():
    for seed in range(1500):
        x, index, values = random_case(Random(seed))
        for got, reference in zip(everything(el.tensor(x), index, values), wanted(x, index, values), strict=True):
            assert_close(got, reference, context=f"{x.shape}[{index}] with {values.shape}")


@pytest.mark.parametrize("seed", range(2))
def test_generated_subscripts_compiled(seed):
    cases = [random_case(Random(f"{seed} {number}")) for number in range(12)]
    traced, builders = zip(*[as_arguments(index) for _, index, _ in cases])

    def f(xs, traced, values):
        return [everything(x, build(own), new) for x, own, build, new in zip(xs, traced, builders, values)]

    results = el.jit(f, donate_argnums=0)([el.tensor(c[0]) for c in cases], traced, [c[2] for c in cases])
    for case, result in zip(cases, results):
        for got, reference in zip(result, wanted(*case), strict=True):
            assert_close(got, reference, context=f"{case[0].shape}[{case[1]}]")


def test_generated_gradients_follow_each_element():
    """Updating a tensor of distinct numbers shows where each element of the result came from."""
    for seed in range(150):
        x, index, _ = random_case(Random(seed), "float64")
        x = np.arange(x.size, dtype=float).reshape(x.shape)
        values = x.size + np.arange(x[index].size, dtype=float).reshape(x[index].shape)
        weights = RNG.integers(1, 9, x.shape).astype(float)
        sources = updated(x, index, "set", values).astype(int).ravel()
        both = el.vjp(lambda x, values, index=index: x.at[index].set(values), x, values)[1](weights)
        got = np.concatenate([np.ravel(own.numpy()) for own in both])
        assert_array_equal(got, np.bincount(sources, weights.ravel(), x.size + values.size), f"{x.shape}[{index}]")


@pytest.mark.parametrize("columns", [(), (3,), (100,)])
def test_the_last_of_many_updates_stays(columns):
    """Enough work for every thread, were the updates shared out."""
    count = 600_000 // int(np.prod(columns))
    ids, values = RNG.integers(0, 50, count), RNG.standard_normal((count, *columns)).astype("float32")
    last = [np.flatnonzero(ids == row)[-1] for row in range(50)]
    assert_array_equal(el.jit(lambda i, v: el.zeros((50, *columns)).at[i].set(v))(ids, values), values[last])


def test_last_means_in_the_order_of_the_indices_not_of_their_memory():
    ids, values = el.tensor([[1, 0], [0, 1]]).T[::-1], el.tensor([[1.0, 2.0], [3.0, 4.0]]).T
    assert check(lambda i, v: el.zeros(2).at[i].set(v), ids, values).numpy().tolist() == [4, 2]


A = np.arange(120.0).reshape(2, 3, 4, 5)
X = el.tensor(A, ("batch", "row", "head", "col"))
R, C = np.array([[2, 0, -1], [1, 1, 0]]), np.array([4, -5, 4])
B, H = np.arange(2)[:, None], np.arange(4)
MASK = A[:, 0, :, 0] % 3 == 0


@pytest.mark.parametrize(
    ("index", "names", "positions"),
    [
        ({"row": R[0], "col": C}, "batch row head", (B[..., None], R[0][:, None], H, C[:, None])),
        ({"col": el.tensor(C, "n"), "row": el.tensor(R[1], "n"), "head": 1}, "batch n", (B, R[1], 1, C)),
        ({"row": el.tensor(R.T, ("n", "batch")), "head": 0, "col": el.tensor(C, "n")}, "batch n", (B, R, 0, C)),
        ({"batch": 1, "row": el.tensor(R[:, 0], "m"), "head": 2, "col": el.tensor(C, "n")}, "m n", (1, R[:, :1], 2, C)),
        ((0, el.tensor([0, 2, 1, 1], "head"), ..., el.tensor(C, "n")), "n head", (0, [0, 2, 1, 1], H, C[:, None])),
        (
            {"row": el.tensor([True, False, True], "row"), "col": slice(1, 3)},
            "batch row head col",
            np.s_[:, ::2, :, 1:3],
        ),
        (el.tensor(MASK.T, ("head", "batch")), "batch row col", (MASK.nonzero()[0], slice(None), MASK.nonzero()[1])),
    ],
)
def test_named_tensors(index, names, positions):
    values = 1000.0 + np.arange(A[positions].size).reshape(A[positions].shape)
    named = el.tensor(values, names.split()).T
    results = check(lambda x: everything(x, index, named), X)
    assert [got.names for got in results] == [tuple(names.split()), *[X.names] * len(METHODS)]
    for got, reference in zip(results, wanted(A, positions, values), strict=True):
        assert_array_equal(got, reference)


def test_dynamic_axes():
    def f(x, ids):
        x, ids, size = x.unnamed(), ids.unnamed(), x.shape[0]
        indices = np.s_[-1], np.s_[1:, ::2], np.s_[::-2, 1], np.s_[ids, ids], np.s_[:, ids], np.s_[size // 2, ids]
        pulled = el.grad(lambda v: (x.at[:, ids].set(v) * x).sum())(x[:, ids])
        return pulled, [everything(x, index, x[index] * 2 + 1) for index in indices]

    compiled, traces = el.jit(f, dynamic={"s": 9, "n": 6}), []
    for size, count in [(9, 6), (1, 1), (4, 3)]:
        x = el.tensor(RNG.integers(-9, 9, (size, 9)).astype("float32"), ("s", "d"))
        ids = el.tensor(RNG.integers(-size, size, count), "n")
        got = compiled(x, ids)
        traces.append(el.stats().traces)
        el.tree.map(assert_close, got, f(x, ids))
        traces.append(el.stats().traces)
    assert traces[1] == traces[2] and traces[3] == traces[4]


def test_a_traced_mask_takes_values_that_do_not_depend_on_its_count():
    def f(x, m):
        rows, columns = x[:, 0] > 3, x[1] % 2 == 0
        cases = (x > 4, -1.0), (rows, x[0]), ((slice(1, None), columns), 7.0), ((rows, 2), x[1, 1]), (x[0, 0] == 0, 5.0)
        return [m(x, index, method, values) for index, values in cases for method in METHODS]

    x = np.arange(12, dtype="float32").reshape(3, 4)
    got = el.jit(lambda x: f(x, lambda x, index, method, values: getattr(x.at[index], method)(values)))(x)
    el.tree.map(assert_close, got, f(x, updated))
    named = el.jit(lambda x, mask: x.at[mask].set(x[{"batch": 0, "head": 0}]))(X, el.tensor(MASK.T, ("head", "batch")))
    assert_array_equal(named, np.where(MASK[:, None, :, None], A[:1, :, :1], A))
    assert_array_equal(el.grad(lambda x: x.at[x > 4].set(0.0).sum())(x), x <= 4)


@pytest.mark.parametrize(
    "f", [lambda x: x[x > 0], lambda x: x.at[x > 0].set(x[0]), lambda x: x.at[x[:, 0] > 0, [0, 1]].add(1)]
)
def test_any_other_use_of_a_traced_mask_says_what_to_do(f):
    with pytest.raises(el.TraceError, match=r"(?s)mask .* is traced.*el\.where.*test_indexing\.py"):
        el.jit(f)(el.ones((2, 2)))


@pytest.mark.parametrize("run", [lambda f: f, el.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("row", "column", "message"), [(0, 4, "4 .* axis 1"), (1, -5, "-5 .* axis 1"), (3, -4, "3 .* axis 0")]
)
def test_each_index_is_checked_against_its_own_axis(run, row, column, message):
    for f in (lambda x, r, c: x[r, c], lambda x, r, c: x.at[r, c].set(1)):
        with pytest.raises(IndexError, match=message):
            run(f)(el.zeros((3, 4)), el.tensor([0, row]), el.tensor([0, column])).numpy()


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "do not broadcast"),
        (lambda x: x[[True, False]], IndexError, "does not fit"),
        (lambda x: x[..., 0, ...], IndexError, "one ellipsis"),
        (lambda x: x[np.ones((3, 4), bool), 0], IndexError, "too many"),
        (lambda x: x[[[0], [1, 2]]], IndexError, "no array"),
        (lambda x: x.at[2**70], IndexError, "out of range"),
        (lambda x: x[[0.5]], TypeError, "needs integers"),
        (lambda x: x.at[0].set(el.ones(3)), el.ShapeError, "does not broadcast"),
        (lambda x: x.astype("int32").at[0].add(0.5), TypeError, "cannot hold"),
        (lambda x: x.named("a", "b")[np.zeros((2, 2), int), 0], el.ShapeError, "mix named"),
        (lambda x: x.named("a", "b")[el.tensor([0], "n"), el.tensor([0, 1], "n")], el.ShapeError, "disagree"),
        (lambda x: x.named("a", "b")[{"a": el.tensor([True] * 3, "c")}], el.ShapeError, "does not fit"),
        (lambda x: x.named("a", "b")[True], el.ShapeError, "unnamed axis"),
    ],
)
def test_refusals(f, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*test_indexing\.py") as caught:
        f(el.zeros((3, 4)))
    assert isinstance(caught.value, el.Error)


def test_dtypes():
    ids = np.zeros(1000, int)
    counts, flags = check(lambda i: (el.zeros(1, "bfloat16").at[i].add(1), el.zeros(2, "bool").at[i].add(True)), ids)
    assert counts.item() == 1000 and flags.numpy().tolist() == [True, False]
    assert el.zeros(2, "float64").at[:].set([0.1, 0.2]).at[0].add(0.2).numpy().tolist() == [0.1 + 0.2, 0.2]
    assert el.zeros(1, "int32").at[0].set(2.9).dtype == "int32"
    narrow, wide = el.full((2,), 9, "uint8"), el.tensor([-1, 256])
    assert_array_equal([narrow.at[:].min(wide), narrow.at[:].max(wide)], [[0, 9], [9, 255]])


def test_take_follows_the_standard():
    xp = pytest.importorskip("array_api_strict")
    ids, along = np.array([-1, 0, 1]), RNG.integers(-2, 2, (2, 1, 4, 5))
    cases = [("take", A[0, 0, 0], ids, {}), ("take", A, ids, {"axis": -2}), ("take", A, ids[:0], {"axis": 0})]
    cases += [("take_along_axis", A, along, {}), ("take_along_axis", A, along, {"axis": 1})]
    for name, x, indices, options in cases:
        reference = getattr(xp, name)(xp.asarray(x), xp.asarray(indices), **options)
        assert_close(getattr(el, name)(x, indices, **options), np.from_dlpack(reference))


def test_a_cache_that_is_split_by_heads_is_updated_where_it_lies():
    def f(cache, ids, row):
        return cache.at[{"row": ids[0]}].set(row).at[{"row": ids}].set(row).at[{"row": slice(1)}].add(row)

    arguments = X, el.tensor([1, 2, 1]), X[{"row": 0}]
    assert not collectives(partitioned(f, arguments, ["head"], 2).graph)
    assert_array_equal(el.jit(f, shard={"head": 2})(*arguments), f(*arguments))


def test_extremes_keep_nan_and_ties_share_the_derivative():
    x, ids, values = np.float32([1, 1, np.nan, 5]), np.array([0, 0, 1, 1, 2]), np.float32([1, 1, np.nan, 9, 9])
    for method in ("min", "max"):
        got = check(lambda x, i, v, method=method: getattr(x.at[i], method)(v), x, ids, values)
        assert_array_equal(got, [1, np.nan, np.nan, 5])
    of_x, of_values = el.grad(lambda x, v: 3 * x.at[ids].max(v).sum(), (0, 1))(x, values)
    assert (of_x.numpy().tolist(), of_values.numpy().tolist()) == ([1, 0, 3, 3], [1, 1, 3, 0, 0])


def test_a_product_has_a_derivative_in_its_values_only_at_distinct_indices():
    def f(values, ids):
        return el.tensor([2.0, 3.0]).at[ids].multiply(values).sum()

    assert el.grad(f)(el.zeros(2), [1, 0]).numpy().tolist() == [3, 2]
    with pytest.raises(el.DifferentiationError, match=r"(?s)may repeat.*test_indexing\.py"):
        el.grad(f)(el.zeros(2), [1, 1])


def test_a_list_of_traced_indices_says_how_to_join_them():
    with pytest.raises(el.TraceError, match=r"el\.stack"):
        el.jit(lambda x, i: x[[i, 0]])(el.ones(3), 1)
