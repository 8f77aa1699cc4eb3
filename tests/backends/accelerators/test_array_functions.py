"""The array API standard's functions on a device."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from tests.support.array_calls import draw

xp = el.ones(1).__array_namespace__()


def test_searching_and_norms(device):
    def f(x, table):
        searches = el.searchsorted(table, x), el.searchsorted(table[:9], x, "right"), el.isin(x, table[:9])
        return *searches, el.argmin(x, 1), el.linalg.vector_norm(x * 1e30, 1)

    x, table = el.tensor(draw()), el.linspace(-2, 2, 65)
    for number, (got, wanted) in enumerate(zip(el.jit(f)(x.to_device(device), table), f(x, table))):
        assert (got.device, got.dtype) == (device, wanted.dtype)
        assert_allclose(got, wanted, rtol=1e-6, err_msg=str(number))


def test_long_rows_are_sorted_stably(device):
    compiled = el.jit(lambda x: el.argsort(x, "n"), dynamic={"n": 300})
    for length in (65, 128, 257):
        x = np.random.default_rng(length).choice(np.float32([np.nan, -0.0, *range(-9, 9)]), (length, 2))
        assert_array_equal(compiled(el.tensor(x, ("n", "row"), device=device)), x.argsort(0, kind="stable"))


def test_results_stay_on_the_device(device):
    x = el.asarray([2, 0, 2], device=device)
    results = *el.unique_all(x), *el.nonzero(x), el.repeat(x, x), el.full_like(x, 1), el.asarray(x, copy=True)
    assert {result.device for result in results} == {device}
    assert el.repeat(x, x).numpy().tolist() == [2] * 4
    assert el.asarray(x, device=device, copy=False) is x and el.astype(x, el.int8, device="cpu").device == "cpu"
    assert ("float64" in xp.__array_namespace_info__().dtypes(device=device)) == (device != "mlx")
