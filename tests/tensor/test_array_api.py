"""The array API standard's namespace, against array-api-strict."""

import inspect
from functools import partial

import array_api_strict as strict
import einops.array_api as einops
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from tests.support.array_calls import ARRAY_CALLS, draw
from tests.support.compiled import fenced

xp = el.ones(1).__array_namespace__()
every_group = pytest.mark.parametrize("calls", ARRAY_CALLS)
_EXTENSIONS_AND_COMPLEX = {"fft", "linalg", "complex64", "complex128"}
_STRICT_S_OWN = {name for name in strict.__all__ if "strict" in name.lower()} | {"Device", "__version__"}
STANDARD = set(strict.__all__) - _EXTENSIONS_AND_COMPLEX - _STRICT_S_OWN
DTYPES = [name for name in strict.__array_namespace_info__().dtypes() if "complex" not in name]


def assert_all_equal(got, wanted):
    for number, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        ours, theirs = np.from_dlpack(ours), np.from_dlpack(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), number
        if ours.dtype.kind == "f":
            assert_allclose(ours, theirs, rtol=1e-6, err_msg=f"result {number}")
        else:
            assert_array_equal(ours, theirs, f"result {number}")


def test_the_namespace_has_every_name_and_so_has_el():
    assert set(xp.__all__) == STANDARD
    assert xp.__array_api_version__ == strict.__array_api_version__
    assert [name for name in STANDARD if not hasattr(el, name)] == ["__array_api_version__"]


def test_every_call_that_the_standard_allows_binds_to_the_same_parameters():
    for name in sorted(name for name in STANDARD if inspect.isfunction(getattr(strict, name))):
        ours = inspect.signature(getattr(xp, name)).parameters
        for place, wanted in enumerate(inspect.signature(getattr(strict, name)).parameters.values()):
            at_place = [] if wanted.kind == wanted.KEYWORD_ONLY else [list(ours.values())[place]]
            by_name = [ours[wanted.name]] if wanted.kind in (wanted.KEYWORD_ONLY, wanted.POSITIONAL_OR_KEYWORD) else []
            assert all(own.kind != own.KEYWORD_ONLY for own in at_place), (name, wanted)
            assert all(own.kind != own.POSITIONAL_ONLY for own in by_name), (name, wanted)
            assert len({*at_place, *by_name}) <= 1, (name, wanted)
            if isinstance(wanted.default, int | str) or wanted.default is None:
                assert {own.default for own in at_place + by_name} == {wanted.default}, (name, wanted)
        required = [own for own in ours.values() if own.default is own.empty]
        theirs = inspect.signature(getattr(strict, name)).parameters.values()
        assert len(required) <= sum(wanted.default is wanted.empty for wanted in theirs), name


def test_the_array_object():
    operators = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor"
    in_place = {f"__i{name}__" for name in operators.split()}  # for which Python falls back on the plain ones
    members = {name for name in vars(type(strict.ones(1))) if name.endswith("__") or not name.startswith("_")}
    assert members - set(dir(el.Tensor)) - {"__annotations__", "__buffer__"} == in_place
    x = before = el.tensor([1, -8])
    x <<= 2
    assert [own.numpy().tolist() for own in (before, x, x >> 1, 1 << before[:1])] == [[1, -8], [4, -32], [2, -16], [2]]
    assert x.to_device("cpu") is x and complex(x[0]) == 4
    assert x.__array_namespace__(api_version="2023.12") is xp
    with pytest.raises(ValueError, match=r"'2020\.12' is not one of"):
        x.__array_namespace__(api_version="2020.12")


@every_group
def test_eagerly(calls):
    for rows in (1, 2, 5):
        assert_all_equal(calls(xp, el.tensor(draw(rows))), calls(strict, strict.asarray(draw(rows))))


@every_group
def test_compiled(calls):
    assert_all_equal(el.jit(partial(calls, xp))(fenced(draw())), calls(strict, strict.asarray(draw())))


@every_group
def test_with_a_dynamic_axis(calls):
    compiled = el.jit(lambda x: calls(xp, x.unnamed()), dynamic={"rows": 6})
    for rows in (1, 2, 5, 6):
        got = compiled(el.tensor(draw(rows), ("rows", "a", "b")))
        assert_all_equal(got, calls(strict, strict.asarray(draw(rows))))


@every_group
def test_under_vmap(calls):
    batch = [draw(seed=seed) for seed in range(2)]
    wanted = map(strict.stack, zip(*[calls(strict, strict.asarray(x)) for x in batch]))
    assert_all_equal(el.vmap(partial(calls, xp))(np.stack(batch)), wanted)


@every_group
def test_gradients_equal_finite_differences(calls):
    def loss(x):
        floats = [y for y in calls(xp, x) if y.dtype == "float64" and y.size]
        return sum(((y * el.cos(el.arange(y.size)).reshape(y.shape)).sum() for y in floats), x.sum())

    x, direction = draw().astype("float64"), np.random.default_rng(1).standard_normal((3, 4, 5))
    ahead, behind = (loss(el.tensor(x + step * direction)).item() for step in (1e-6, -1e-6))
    assert_allclose((el.grad(loss)(x).numpy() * direction).sum(), (ahead - behind) / 2e-6, rtol=1e-6)


def test_empty_tensors():
    def calls(xp, x):
        return [
            *[f(x, axis=axis) for f in (xp.prod, xp.count_nonzero, xp.flip, xp.diff) for axis in (0, 1)],
            *[f(x, axis=0, include_initial=True) for f in (xp.cumulative_sum, xp.cumulative_prod)],
            *[xp.roll(x, 1), xp.tile(x, (2, 2)), xp.repeat(x, 2, axis=1), xp.tril(x), *xp.unstack(x)],
            xp.searchsorted(x[:, 0], xp.ones(2, dtype=xp.float32)),
            xp.isin(xp.arange(2), xp.astype(x, xp.int64)),
            xp.linspace(0, 1, 0, dtype=xp.float32),
        ]

    x = np.zeros((0, 3), "float32")
    for ours in (partial(calls, xp), el.jit(partial(calls, xp))):
        assert_all_equal(ours(el.tensor(x)), calls(strict, strict.asarray(x)))


@pytest.mark.parametrize("x", [draw(), np.uint64([[2**64 - 1, 3], [3, 0]]), np.array([True]), np.zeros((0, 2))])
def test_shapes_that_depend_on_the_data(x):
    def calls(xp, x):
        x = xp.asarray(x)
        found = xp.unique_all(x)
        return [*xp.nonzero(x), *found, *xp.unique_counts(x), *xp.unique_inverse(x)]

    assert_all_equal(calls(xp, x), calls(strict, x))
    assert_array_equal(xp.unique_values(x), np.unique_all(x).values)


def test_each_nan_is_unique_and_the_zeros_are_one():
    x = el.tensor([np.nan, 0.0, 2.0, np.nan, -0.0], "a", "bfloat16")
    found = el.unique_all(x)
    for values in (found.values, el.unique_values(x), el.unique_counts(x).values, found.values[found.inverse_indices]):
        assert values.dtype == "bfloat16" and np.isnan(values.numpy().astype("float32")).sum() == 2
    assert found.counts.numpy().tolist() == [2, 1, 1, 1] and found.inverse_indices.names == ("a",)


@pytest.mark.parametrize(
    "function", [el.nonzero, el.unique_all, el.unique_counts, el.unique_inverse, el.unique_values, el.repeat]
)
def test_a_trace_says_why_it_cannot_have_such_shapes(function):
    arguments = [np.arange(3)] * (2 if function is el.repeat else 1)
    pattern = rf"(?s){function.__name__}: the shape of the result depends on the values.*, or .*test_array_api\.py"
    with pytest.raises(el.TraceError, match=pattern):
        el.jit(function)(*arguments)


def test_questions_about_dtypes():
    kinds = "bool", "signed integer", "unsigned integer", "integral", "real floating", "complex floating", "numeric"
    for name in DTYPES:
        ours, theirs = getattr(xp, name), getattr(strict, name)
        for kind in (*kinds, kinds[:2]):
            assert xp.isdtype(ours, kind) == strict.isdtype(theirs, kind)
        if name != "bool":
            limits = "finfo" if "float" in name else "iinfo"
            got, wanted = getattr(xp, limits)(xp.ones(1, dtype=ours)), getattr(strict, limits)(theirs)
            assert repr(vars(got)) == repr(vars(wanted) | {"dtype": ours})
            assert xp.result_type(1, ours) == ours
        for other in DTYPES:
            assert xp.can_cast(ours, getattr(xp, other)) == strict.can_cast(theirs, getattr(strict, other))
            assert xp.isdtype(ours, getattr(xp, other)) == (name == other)
            if {ours.kind, np.dtype(other).kind} == {"i", "u"} and "uint64" not in (name, other):
                assert getattr(strict, xp.result_type(ours, other).name) == strict.result_type(
                    theirs, getattr(strict, other)
                )
    assert el.finfo(el.bfloat16).eps == 2**-7
    assert [el.result_type(*given) for given in ([1.0], [1, True], [el.int8, 1.0])] == ["float32", "int64", "float32"]
    assert xp.broadcast_shapes((3, 1), (), (2, 1, 0)) == (2, 3, 0) and xp.broadcast_shapes() == ()


def test_clipping_keeps_the_dtype():
    def calls(xp):
        return [xp.clip(xp.asarray([1, 5], dtype=xp.int8), xp.asarray([2, -900]), max=4)]

    assert_all_equal(calls(xp), calls(strict))


def test_inspection():
    ours, theirs = xp.__array_namespace_info__(), strict.__array_namespace_info__()
    assert ours.capabilities() == theirs.capabilities()
    assert not el.jit(lambda: el.tensor(ours.capabilities()["data-dependent shapes"]))()
    assert set(ours.dtypes()) == set(DTYPES)
    assert set(ours.dtypes(kind=("bool", "integral"))) == set(theirs.dtypes(kind=("bool", "integral")))
    made = {"real floating": xp.asarray(1.0), "integral": xp.asarray(1), "indexing": xp.argmax(xp.ones(2))}
    assert ours.default_dtypes() == {kind: x.dtype for kind, x in made.items()}
    assert ours.default_device() == xp.ones(1).device


def test_copying():
    array = np.arange(3.0)
    x = xp.asarray(array)
    assert xp.asarray(x) is x and xp.asarray(x, dtype=x.dtype, device="cpu", copy=False) is x
    assert xp.astype(x, x.dtype, copy=False) is x and xp.from_dlpack(x, copy=False) is x
    copies = xp.asarray(x, copy=True), xp.astype(x, x.dtype), xp.reshape(x, (3,), copy=True), xp.from_dlpack(array)
    array[:] = 7
    el.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert [copy.numpy().tolist() for copy in copies] == [[0, 1, 2]] * 4
    assert xp.asarray(b"ab").numpy().tolist() == [97, 98]
    for call in (lambda: xp.asarray(array, copy=False), lambda: xp.asarray(copies[0], dtype=xp.int8, copy=False)):
        with pytest.raises(ValueError, match="copy=False"):
            call()
    with pytest.raises(BufferError, match="copy=False"):
        xp.from_dlpack(array, copy=False)


@pytest.mark.parametrize("named", [False, True])
def test_einops(named):
    def calls(x):
        packed, shapes = einops.pack([x, x[..., 0]], "a b *")
        return [
            einops.rearrange(x, "a (b c) d -> d (c a) b", c=2),
            einops.rearrange([x, x + 1], "n a b c -> a (n b) c"),
            *[einops.reduce(x, "a (b c) d -> b a ()", kind, c=2) for kind in ("min", "max", "sum", "mean", "prod")],
            *[einops.reduce(x > 0, "a b c -> c a", kind) for kind in ("any", "all")],
            einops.repeat(x, "a b c -> (r a) c 2 b", r=3),
            packed,
            *einops.unpack(packed, shapes, "a b *"),
        ]

    x = el.tensor(draw(), ("a", "b", "c") if named else None)
    assert_all_equal(calls(x), calls(draw()))
    assert_all_equal(el.jit(calls, **({"dynamic": {"a": 4}} if named else {}))(x), calls(draw()))
