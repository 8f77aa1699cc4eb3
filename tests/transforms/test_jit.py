import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el

X = np.arange(6, dtype=np.float32)


def address(tensor):
    return tensor._value.stored().backing().ctypes.data


def test_it_traces_once_for_each_kind_of_call():
    traced = []
    f = el.jit(lambda x, n, scale=1: traced.append(n) or x * n * scale, static_argnums=1)
    for arguments in ((X, 2), (X + 1, 2), (el.tensor(X), 2), (X, 2.0), (X[:3], 2), (X, 3), (X, 2)):
        assert_array_equal(f(*arguments), np.asarray(arguments[0]) * arguments[1])
    assert traced == [2, 2.0, 2, 3]
    assert [f(X, 2, scale=scale)[1].item() for scale in (5, 6)] == [10, 12] and len(traced) == 5


def test_constants_that_python_calls_equal_give_different_programs():
    f = el.jit(lambda x, zero: 1 / (x * zero), static_argnums=1)
    assert [f(np.float32(1), zero).item() for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_a_dynamic_axis_needs_one_trace_and_one_compilation():
    f = el.jit(lambda x: x[{"seq": slice(-2, None)}].sum() + x.sizes["seq"], dynamic={"seq": 50})
    f(el.ones((3,), names=("seq",)))
    before = el.stats()
    assert [f(el.ones((n,), names=("seq",))).item() for n in (1, 2, 50)] == [2, 4, 52]
    after = el.stats()
    assert (after.traces, after.kernels_compiled) == (before.traces, before.kernels_compiled)
    assert after.native_calls == before.native_calls + 3
    with pytest.raises(el.ShapeError, match="bound of 50"):
        f(el.ones((51,), names=("seq",)))


def test_python_cannot_branch_on_what_is_traced():
    x = el.tensor(X, ("seq",))
    for f in (lambda x: x if x.sum() > 0 else -x, lambda x: x.sum().item(), lambda x: x if x.shape[0] > 3 else -x):
        with pytest.raises(el.TraceError, match=r"test_jit\.py"):
            el.jit(f, dynamic={"seq": 9})(x)


def test_a_traced_tensor_cannot_escape():
    kept = []
    el.jit(lambda x: kept.append(x) or x)(X)
    for use in (lambda: kept[0] + 1, lambda: el.jit(lambda y: y + kept[0])(X), lambda: el.jit(el.exp)(kept[0])):
        with pytest.raises(el.TraceError, match="escaped"):
            use()


def test_donated_zeros_are_laid_out_only_once():
    f, zeros = el.jit(lambda cache: el.dynamic_update(cache, X, 1, 0), donate_argnums=0), el.zeros(1 << 20)
    f(el.zeros(1 << 20))
    tracemalloc.start()
    updated = f(zeros)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 4 << 20 < peak < 5 << 20 and updated.numpy().sum() == X.sum()


def test_donation_updates_in_place_and_retires_the_argument():
    f = el.jit(lambda cache, row: el.dynamic_update(cache, row, 1, 0), donate_argnums=0)
    cache = el.tensor(np.zeros((500, 6), np.float32))
    place, updated = address(cache), f(cache, X[None])
    assert address(updated) == place and updated.numpy().sum() == X.sum()
    for use in (cache.numpy, lambda: cache + 1, lambda: f(cache, X[None])):
        with pytest.raises(el.Error, match="donated"):
            use()


@pytest.mark.parametrize("function", [lambda x: x + 1, lambda x: el.exp(x).cumsum()[:2]], ids=["result", "scratch"])
def test_donation_spares_whatever_else_can_see_the_memory(function):
    f = el.jit(function, donate_argnums=0)
    for alias in (el.Tensor.numpy, lambda x: x.named("a"), lambda x: x[::-1][::-1], lambda x: x.reshape(6)):
        x = el.tensor(X)
        seen = alias(x)
        f(x)
        assert_array_equal(seen, X)
    array = X.copy()
    f(array)
    assert_array_equal(array, X)
    x = el.tensor(X)
    assert_array_equal(el.jit(lambda a, b: (a + 1).cumsum() + b, donate_argnums=0)(x, x), (X + 1).cumsum() + X)


def test_results_do_not_follow_later_calls_or_changed_arrays():
    array, f = X.copy(), el.jit(lambda x: (x, x * 2))
    first = f(array)
    array[:] = -1
    assert_array_equal(f(array), [array, 2 * array])
    assert_array_equal(first, [X, 2 * X])


def test_a_borrowed_weight_is_read_afresh():
    weight, x, f = np.ones((128, 128), np.float32), np.ones((1, 128), np.float32), el.jit(el.matmul)
    assert f(x, weight)[0, 0].item() == 128
    weight *= 2
    assert f(x, weight)[0, 0].item() == 256


def test_a_program_prints_and_interprets():
    specs = el.spec("float32", m=2, k=3), el.spec("float32", k=3)
    program = el.trace(lambda x, w: el.exp(el.contract(x, w, "k")), *specs)
    assert str(program).splitlines() == [
        "program(%0: float32[m=2, k=3], %1: float32[k=3]):",
        "  %2: float32[m=2] = contract(%0, %1, left=ab, right=b, result=a)",
        "  %3: float32[m=2] = exp(%2)",
        "  return %3",
    ]
    for run in (program, el.compile(program)):
        (y,) = run(X.reshape(2, 3), np.ones(3, np.float32))
        assert y.names == ("m",)
        assert_allclose(y, np.exp([3, 12]), rtol=1e-6)
        for bad in ((X.reshape(3, 2), X[:3]), (X.reshape(2, 3), X[:3].astype(float)), (X.reshape(2, 3),)):
            with pytest.raises(el.Error):
                run(*bad)


def test_a_bound_executable_reads_its_arrays_afresh_in_one_native_call():
    array = X.copy()
    executable = el.compile(el.trace(lambda x: (x - x.mean()).cumsum(), array))
    bound = executable.bind(array)
    (output,) = bound.outputs
    for factor in (1, 3):
        array[:] = factor * X
        calls = el.stats().native_calls
        bound.run()
        assert el.stats().native_calls == calls + 1
        assert_array_equal(output, factor * (X - 2.5).cumsum())
    snapshot = output + 0
    array[:] = 0
    bound.run()
    assert snapshot.numpy().any() and not output.numpy().any()
    with pytest.raises(el.Error, match="contiguous"):
        executable.bind(np.zeros(12, np.float32)[::2])


@pytest.mark.parametrize(
    "call",
    [
        lambda: el.zeros((1 << 30, 1 << 20)) + 1,
        lambda: el.tensor(np.broadcast_to(np.float32(0), (1 << 30, 1 << 20))),
        lambda: el.jit(lambda x: el.broadcast_to(x, (1 << 30, 1 << 20)))(1.0),
        lambda: el.jit(lambda x: el.broadcast_to(x, (1 << 40, 1 << 40)))(1.0),
        lambda: el.jit(lambda x: (el.arange(1 << 50) * x).cumsum()[-1])(1.0),
    ],
)
def test_a_tensor_too_large_is_a_named_error(call):
    with pytest.raises(el.Error, match="cannot allocate"):
        call()


def test_an_absent_device_is_never_a_silent_fallback():
    with pytest.raises(el.DeviceError):
        el.jit(el.exp, device="cuda:99")(X)
