"""What the CUDA back end asks of the driver and of cuBLAS, and that the emulator would notice a fault."""

import gc
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._backends import registry
from einloom._backends.cuda.kernels.source import CudaSource
from einloom._backends.cuda.runtime.driver import call
from einloom._compiler.lowering.terms import Argument
from tests.support.compiled import whole_numbers
from tests.support.cuda_emulator import has_driver
from tests.support.cuda_emulator.kernels import Fault

GPU = "cuda:0"
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def nothing_is_left_on_the_gpu(emulator):
    yield
    gc.collect()
    assert el.memory_stats(GPU).buffers == 0


@contextmanager
def counting(emulator):
    """The calls that do work or move data."""
    before, made = emulator.calls.copy(), Counter()
    yield made
    bookkeeping = "cuCtx", "cuMemAlloc", "cuMemFree", "cuModule", "create", "set_"
    made.update({name: n for name, n in (emulator.calls - before).items() if not name.startswith(bookkeeping)})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("left", "right", "function"),
    [
        ((2, 3, 5, 7), (7, 4), "gemm_ex"),
        ((2, 3, 5, 7), (2, 3, 7, 4), "gemm_strided_batched_ex"),
        ((5, 7), (3, 7, 6), "gemm_strided_batched_ex"),
        ((1, 2, 2, 3), (3, 1, 3, 4), "gemm_strided_batched_ex"),
        ((3, 1, 40, 7), (2, 7, 6), "gemm_batched_ex"),
        ((3, 1, 5, 7), (2, 7, 6), "gemm_batched_ex"),
    ],
)
def test_a_batched_product_is_one_launch_with_no_trip_through_the_host(emulator, left, right, function, dtype):
    a, b = whole_numbers(RNG, *left, dtype=dtype), whole_numbers(RNG, *right, dtype=dtype)
    x, y = el.tensor(a, device=GPU), el.tensor(b, device=GPU)
    with counting(emulator) as calls:
        product = x @ y
    pointer_arrays = {"cuMemcpyHtoDAsync": 3} if function == "gemm_batched_ex" else {}
    assert calls == {function: 1} | pointer_arrays
    assert_array_equal(product, a @ b)


def test_empty_problems_never_reach_the_driver(emulator):
    x, before = el.ones((3, 4), device=GPU), emulator.calls.total()
    empty = el.tensor(np.ones((0, 3), np.float32), device=GPU)
    assert (el.exp(empty @ x) + 1).numpy().shape == (0, 4) and emulator.calls.total() == before
    with counting(emulator) as calls:
        zeros = empty.T @ empty
    assert calls == {"cuLaunchKernel": 1} and not zeros.numpy().any()


def test_a_bound_executable_replays_as_one_graph_even_after_the_arena_has_moved(emulator):
    def f(a, b, ids):
        return el.scan(lambda x, _: (el.nn.softmax(x @ b), None), el.take(a, ids, 1), length=3)[0]

    arrays = whole_numbers(RNG, 1, 2, 5, 4), whole_numbers(RNG, 3, 1, 4, 4), np.array([1, 0])
    arrays = np.broadcast_to(arrays[0], (3, 2, 5, 4)).copy(), *arrays[1:]
    bound = el.compile(el.trace(f, *arrays), GPU).bind(*[el.tensor(x, device=GPU) for x in arrays])
    for _ in range(2):
        bound.run(), bound.run()
        with counting(emulator) as calls:
            bound.run()
        assert calls == {"cuGraphLaunch": 1, "cuMemcpyDtoHAsync": 1, "cuStreamSynchronize": 1}  # reads the error record
        assert_allclose(bound.outputs[0], f(*map(el.tensor, arrays)), atol=1e-5)
        with registry.opened[GPU].stream.in_use():
            registry.opened[GPU].arena(registry.opened[GPU]._arena.nbytes + 1)
    del bound
    assert not emulator.graphs


def test_all_that_stays_allocated_is_the_device_s_own(emulator):
    device = registry.opened[GPU]
    device._eager_program.cache_clear()
    gc.collect()
    el.jit(lambda x, i: (x @ np.ones((3, 3), np.float32) + x)[i], device=GPU)(np.ones((8, 3), np.float32), np.array(1))
    assert set(emulator.heaps[0].live) == {
        own.handle for own in (device._arena, device._workspace, device.error_record)
    }


def test_running_out_of_memory_frees_the_uploads(emulator, monkeypatch):
    x, heap = el.ones((1, 1000), device=GPU), emulator.heaps[0]
    monkeypatch.setattr(heap, "capacity", sum(heap.live.values()) + 100_000)
    with pytest.raises(el.DeviceError, match="out of memory") as caught:
        np.ones((1000, 1), np.float32) @ x
    assert isinstance(caught.value, MemoryError) and el.memory_stats(GPU).buffers == 1
    del caught


def test_sizes_past_32_bits_are_refused_before_a_launch():
    program = el.trace(el.matmul, el.spec("float32", (2**31, 8)), el.spec("float32", (8, 8)))
    with pytest.raises(el.DeviceError, match="cuBLAS takes sizes up to 2,147,483,647"):
        el.compile(program, GPU)


def test_tf32_is_off_unless_asked_for(monkeypatch):
    x = el.tensor(np.eye(8, dtype=np.float32) * (1 + 2**-15), device=GPU)
    assert (x @ x).numpy().max() == pytest.approx(1 + 2**-14, rel=1e-7)
    monkeypatch.setenv("EINLOOM_TF32", "1")
    assert (x @ x).numpy().max() == 1


class Foreign:
    """Another library's array on the GPU. Like PyTorch's, it is exported only while that GPU is the current one."""

    def __init__(self, tensor, versioned, driver):
        self._tensor, self._versioned, self._driver = tensor, versioned, driver

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()

    def __dlpack__(self, **options):
        if "max_version" in options and not self._versioned:
            raise TypeError("unexpected keyword")
        if self._driver.gpu != self.__dlpack_device__()[1]:
            raise BufferError("this is not the current GPU")
        return self._tensor.__dlpack__(**options)


@pytest.mark.parametrize("versioned", [True, False])
@pytest.mark.parametrize("dtype", ["bfloat16", "int64"])
def test_dlpack_goes_both_ways_without_the_host(emulator, dtype, versioned):
    values = whole_numbers(RNG, 3, 5, dtype=dtype)
    x = el.tensor(values, device="cuda:1") * 2
    with counting(emulator) as calls, registry.opened["cuda:0"].stream.in_use():
        taken = el.tensor(Foreign(x, versioned, emulator))
        assert emulator.gpu == 0
    assert (x.__dlpack_device__(), taken.device) == ((2, 1), "cuda:1") and not {
        "cuMemcpyDtoHAsync",
        "cuMemcpyHtoDAsync",
    } & set(calls)
    assert_array_equal(taken, values * 2)
    assert el.tensor(Foreign(x[:0], versioned, emulator)).shape == (0, 5)
    capsule = x.__dlpack__(max_version=(1, 0))
    del x, taken
    assert el.memory_stats("cuda:1").buffers == 1
    del capsule
    assert el.memory_stats("cuda:1").buffers == 0


def test_numpy_gets_a_copy_if_it_asks_for_the_host():
    assert np.from_dlpack(el.arange(3, device=GPU), device="cpu").tolist() == [0, 1, 2]


def test_each_rank_takes_its_own_gpu(monkeypatch):
    assert el.ones(1, device="cuda").device == "cuda:0"
    monkeypatch.setenv("PMI_SIZE", "4")
    monkeypatch.setenv("MPI_LOCALRANKID", "1")
    assert el.ones(1, device="cuda").device == "cuda:1"
    monkeypatch.setenv("MPI_LOCALRANKID", "2")
    with pytest.raises(el.DeviceError, match="no cuda:2: this process sees 2 GPUs"):
        el.ones(1, device="cuda")


@pytest.mark.skipif(has_driver(), reason="needs a machine without a GPU")
def test_without_a_driver_there_is_no_fallback():
    script = "import einloom as el; el.ones(1).to('cuda:0')"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "DeviceError: CUDA needs an NVIDIA GPU, and a driver" in done.stderr


@pytest.mark.parametrize(
    ("statement", "freed", "fault"),
    [
        ("x[threadIdx.x] = 1;", False, "out of bounds"),
        ("x[0] = 1;", True, "after free"),
        ("*(float*)((char*)x + 1) = 1;", False, "misaligned"),
        ("*(float*)4096 = 1;", False, "outside this GPU"),
        ("if (threadIdx.x) __syncthreads();", False, "different barriers"),
    ],
)
def test_the_emulator_catches_a_faulty_kernel_when_the_stream_is_synchronised(statement, freed, fault):
    device, source = registry.opened[GPU], CudaSource(general=False)
    source.line(f"float* x = (float*){source.size(Argument(0))}; {statement}")
    memory = device.allocate(31 * 4)
    assert np.isnan(device.download(memory, np.dtype("float32"), (31,))).all()
    words = np.array([memory.handle])
    if freed:
        memory.free()
    with device.stream.in_use():
        device.stream.launch(device.stream.function(source.finish(32).text), 1, 32, words)
        with pytest.raises(Fault, match=fault):
            device.stream.wait()
    memory.free()


def test_the_emulator_refuses_what_capture_forbids_and_what_the_bindings_would():
    stream = registry.opened[GPU].stream
    with stream.in_use():
        for forbidden in (stream.wait, lambda: stream.allocate(4)):
            with pytest.raises(Fault, match="during a capture"):
                stream.capture(forbidden)
        for arguments in [(4,), ("four", stream.handle)]:
            with pytest.raises(TypeError):
                call("cuMemAllocAsync", *arguments)
