"""Where results live, and when memory goes, on each device."""

import gc
import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._backends import registry
from tests.support import commands
from tests.support.compiled import DTYPES, assert_same_bits

A, B = np.arange(12, dtype=np.float32).reshape(1, 2, 2, 3), np.arange(36, dtype=np.float32).reshape(3, 1, 3, 4)


@pytest.fixture(autouse=True)
def no_cycle_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def held(device):
    stats = el.memory_stats(device)
    return stats.buffers, stats.bytes


@pytest.mark.parametrize("multiply", [lambda a, b: a @ b, el.jit(lambda a, b: a @ b)], ids=["eager", "jit"])
def test_a_resident_operand_pins_the_result_and_uploads_are_freed(device, multiply):
    a, b = el.tensor(A).to(device), el.tensor(B, device=device)
    for left, right in [(a, b), (a, B), (A, b), (el.tensor(A), b)]:
        product = multiply(left, right)
        assert product.device == device and held(device) == (3, A.nbytes + B.nbytes + (A @ B).nbytes)
        assert_array_equal(product, A @ B)
    del a, b, left, right, product
    assert held(device) == (0, 0) and multiply(el.tensor(A), B).device == "cpu"


def test_an_index_error_is_the_host_s_and_frees_the_upload(device):
    indices = el.tensor([0, 7], device=device)
    for take in (el.take, el.jit(el.take, static_argnums=2)):
        with pytest.raises(IndexError, match="7 is out of range") as caught:
            take(B, indices, 0)
        assert held(device) == (1, 16) and isinstance(caught.value, el.Error)
        assert_array_equal(take(B, indices - 1 - 4 * (indices > 0), 0), B[[-1, 2]])
    del caught, indices


def test_an_eager_loop_lets_go_of_what_it_closed_over(device):
    step = el.ones(3, device=device)
    last, _ = el.scan(lambda total, x, step=step: (total + x * step, x), el.zeros(3, device=device), el.ones((4, 3)))
    assert last.numpy().tolist() == [4, 4, 4]
    del step, last, _
    gc.collect()
    assert held(device) == (0, 0)


@pytest.mark.parametrize("other", ["cuda:1", "mlx"])
def test_two_devices_meet_on_the_left_one(emulator, other):
    a, b = el.tensor(A, device="cuda:0"), el.tensor(B, device=other)
    assert ((a @ b).device, (b.mT @ a.mT).device, el.jit(el.matmul)(a, b).device) == ("cuda:0", other, "cuda:0")
    assert_array_equal((b.mT @ a.mT).mT, a @ b)
    assert (held("cuda:0"), held(other), a.to(other).device) == ((1, A.nbytes), (1, B.nbytes), other)


def test_a_lacking_dtype_is_computed_on_the_host_with_one_warning(monkeypatch):
    x = el.tensor([1 + 2**-40, 3], dtype="float64").to("mlx")
    monkeypatch.setattr(registry.opened["mlx"], "warned", set())
    with warnings.catch_warnings(record=True, action="always") as caught:
        el.jit(lambda x, rate: x * rate + el.arange(0.0, 1.0, 0.5), device="mlx")(np.ones(2, np.float32), 0.1)
        assert not caught
        results = x * x - 1, el.jit(lambda x: (x.astype("float32") * 0 + x) * x - 1)(x)
    assert ["no float64" in str(warning.message) for warning in caught] == [True] and caught[0].filename == __file__
    for result in results:
        assert result.device == "mlx" and result.numpy().tolist() == pytest.approx([2**-39, 8], rel=1e-9)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_names_survive_the_trip(device, dtype):
    for values in (np.array([[1 / 3, -0.0, 7], [0, 1, 2**11]]).T[::-1], np.array(1.0), np.zeros((0, 2))):
        x = el.tensor(values, ("m", "n")[: values.ndim], dtype)
        there = x.to(device)
        assert there.to(device) is there and el.tensor(there).device == device
        for back in (there.to("cpu"), pickle.loads(pickle.dumps(there))):
            assert back.names == x.names
            assert_same_bits(back, x)


def test_constructors_and_closures(device):
    made = el.zeros((2, 2), device=device), el.full((2, 2), 3.0, device=device), el.eye(2, device=device)
    made += el.ones_like(made[0]), el.arange(2.0, device=device)
    assert {x.device for x in made} == {device} and f"on {device}" in repr(made[0])
    total = el.jit(lambda x: x + sum(made))(np.float32(10))
    assert total.device == device and total.numpy().tolist() == [[15, 15], [14, 16]]
    assert el.jit(el.exp, device="cpu")(made[0]).device == "cpu"


def test_donating_spares_whatever_else_holds_the_memory(device):
    double = el.jit(lambda x: x * 2, donate_argnums=0)
    x = double(el.tensor(A, device=device))
    twin, array = el.tensor(x), A.copy()
    assert_array_equal(double(x), 4 * A)
    assert_array_equal(twin, 2 * A)
    assert_array_equal(el.jit(lambda x: x * 2, donate_argnums=0, device=device)(array), 2 * array)
    with pytest.raises(el.Error, match="donated"):
        x + 1


def test_a_bound_executable_reads_its_arrays_afresh(device):
    program = el.trace(lambda a, b: (el.tanh(a @ b / 99), a), A, B)
    a, executable = A.copy(), el.compile(program, device=device)
    bound = executable.bind(a, el.tensor(B, device=device))
    assert not bound.outputs[0].numpy().any() and executable.arena_bytes >= 0
    snapshots = []
    for _ in range(4):
        a += 1
        bound.run()
        snapshots.append(el.tensor(bound.outputs[1]))
        assert bound.outputs[0].device == device
        assert_allclose(bound.outputs[0], np.tanh(a @ B / 99), atol=1e-6)
    assert [x.numpy().min() for x in snapshots] == [1, 2, 3, 4]


def test_a_custom_operation_in_a_loop_runs_on_the_host(device):
    seen = []
    halve = el.custom_op("test.halve", version=1, impl=lambda x: seen.append(1) or x / 2, result=lambda x: x)

    def f(start, rows):
        return el.scan(lambda carry, row: (halve(carry + row) + 1, carry), halve(start * 3), rows)

    start, rows = el.tensor(B[0, 0, 0], device=device), el.tensor(B[0, 0], device=device)
    got = el.jit(f)(start, rows)
    assert len(seen) == 4 and got[1].device == device
    el.tree.map(assert_array_equal, got, f(B[0, 0, 0], B[0, 0]))
    assert_array_equal(start, B[0, 0, 0])


def test_threads_share_a_device(device):
    f, b = el.jit(lambda a, b: el.nn.softmax(a @ b / 99)), el.tensor(B, device=device)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: f(A + n, b).numpy(), range(24)))
    assert_allclose(results, [el.nn.softmax((A + n) @ B / 99) for n in range(24)], atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_dlpack_with_pytorch_and_mlx(dtype):
    torch, mx = pytest.importorskip("torch"), pytest.importorskip("mlx.core")
    for x in (el.tensor(B, dtype=dtype), el.tensor(B, dtype=dtype, device="mlx")):
        assert_same_bits(el.tensor(torch.from_dlpack(x).mT), x.mT)
        assert_same_bits(el.tensor(mx.from_dlpack(x)), x)
    taken = registry.opened["mlx"].take_in(mx.from_dlpack(x))
    assert_same_bits(taken.peek(), x)


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:01", "MLX", 0])
def test_an_unknown_device_is_refused(name):
    with pytest.raises(el.DeviceError, match="there is no device"):
        el.ones(1).to(name)


@pytest.mark.parametrize(
    ("name", "package"), [("mlx", "einloom._backends.mlx.device"), ("cuda:5", "einloom._backends.cuda.device")]
)
def test_a_missing_package_says_what_to_install(monkeypatch, name, package):
    monkeypatch.delitem(registry.opened, name, raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(el.DeviceError, match=rf'pip install "einloom\[{name.partition(":")[0]}\]"'):
        el.jit(el.exp, device=name)


def test_info_says_what_has_not_run_on_hardware():
    lines = dict(line.split(maxsplit=1) for line in commands.succeed("info").stdout.splitlines())
    assert "not yet run on hardware" in lines["cuda"] and "not yet run on hardware" in lines["mlx"]
