"""The CUDA driver's functions, under their own names. Work waits in its stream until a synchronise."""

import ctypes
import threading
from collections import Counter
from itertools import count
from types import SimpleNamespace

from cuda.bindings import driver

from tests.support.cuda_emulator.kernels import require
from tests.support.cuda_emulator.memory import Heap

ARCHITECTURES = 80, 90  # of the emulated GPUs


class Refusal(Exception):
    """A call fails with this status."""


class Stream:
    def __init__(self, gpu):
        self.gpu, self.pending, self.captured = gpu, [], None

    def enqueue(self, work):
        (self.pending if self.captured is None else self.captured).append(work)


class _Contexts(threading.local):
    def __init__(self):
        self.stack = []


class Driver:
    host = 0  # processes with the same number have the same GPUs

    def __init__(self, kernel_of_image):
        self.heaps = [Heap() for _ in ARCHITECTURES]
        self.calls = Counter()
        self.graphs = {}
        self._kernel_of_image, self._started = kernel_of_image, False
        self._contexts, self._numbers, self._streams, self._kernels = _Contexts(), count(100), {}, {}

    @property
    def gpu(self):
        require(self._contexts.stack, "this thread has no current context")
        return self._contexts.stack[-1]

    def stream(self, handle):
        require(int(handle) in self._streams, "the default stream, or none")
        require(self._streams[int(handle)].gpu == self.gpu, "a stream of another context")
        return self._streams[int(handle)]

    def forbid_during_capture(self, what):
        require(
            all(s.captured is None for s in self._streams.values() if s.gpu == self.gpu), f"{what} during a capture"
        )

    def _keep(self, table, item):
        table[number := next(self._numbers)] = item
        return number

    def cuInit(self, flags):
        self._started = flags == 0

    def cuDriverGetVersion(self):
        return 13_000

    def cuDeviceTotalMem(self, gpu):
        return 16 << 30

    def cuDeviceGetUuid(self, gpu):
        return SimpleNamespace(bytes=bytes([self.host, int(gpu)]).ljust(16, b"\0"))

    def cuDeviceGetCount(self):
        require(self._started, "cuInit comes first")
        return len(ARCHITECTURES)

    def cuDeviceGet(self, ordinal):
        require(ordinal < self.cuDeviceGetCount(), "no such GPU")
        return driver.CUdevice(ordinal)

    def cuDeviceGetName(self, length, gpu):
        return b"Emulated GPU".ljust(length, b"\0")

    def cuDeviceGetAttribute(self, attribute, gpu):
        major, minor = divmod(ARCHITECTURES[int(gpu)], 10)
        return {"MAJOR": major, "MINOR": minor}[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_")]

    def cuDevicePrimaryCtxRetain(self, gpu):
        return driver.CUcontext(int(gpu) + 1)

    def cuCtxPushCurrent(self, context):
        self._contexts.stack.append(int(context) - 1)

    def cuCtxPopCurrent(self):
        return driver.CUcontext(self._contexts.stack.pop() + 1)

    def cuCtxSynchronize(self):
        for handle in [handle for handle, stream in self._streams.items() if stream.gpu == self.gpu]:
            self.cuStreamSynchronize(handle)

    def cuDeviceGetDefaultMemPool(self, gpu):
        return driver.CUmemoryPool(int(gpu) + 1)

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        require(int(pool) == self.gpu + 1, "another GPU's pool")

    def cuStreamCreate(self, flags):
        return driver.CUstream(self._keep(self._streams, Stream(self.gpu)))

    def cuStreamSynchronize(self, handle):
        self.forbid_during_capture("a synchronise")
        pending = self.stream(handle).pending
        with _one_at_a_time:
            while pending:
                pending.pop(0)()

    def cuMemAllocAsync(self, size, handle):
        self.forbid_during_capture("an allocation")
        heap = self.heaps[self.gpu]
        require(size > 0, "an empty allocation")
        if sum(heap.live.values()) + size > heap.capacity:
            raise Refusal(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
        address = heap.reserve(size)
        self.stream(handle).enqueue(lambda: heap.open(address, size))
        return driver.CUdeviceptr(address)

    def cuMemFreeAsync(self, address, handle):
        self.forbid_during_capture("freeing")
        heap = self.heaps[self.gpu]
        require(address in heap.live, "freeing what is not allocated")
        size = heap.live.pop(address)
        self.stream(handle).enqueue(lambda: heap.close(address, size))

    def cuMemcpyHtoDAsync(self, target, source, size, handle):
        self.forbid_during_capture("a copy from pageable memory")
        heap = self.heaps[self.gpu]
        self.stream(handle).enqueue(lambda: ctypes.memmove(heap.view(target, size).ctypes.data, source, size))

    def cuMemcpyDtoHAsync(self, target, source, size, handle):
        self.forbid_during_capture("a copy to pageable memory")
        heap = self.heaps[self.gpu]
        self.stream(handle).enqueue(lambda: ctypes.memmove(target, heap.view(source, size).ctypes.data, size))

    def cuMemcpyDtoDAsync(self, target, source, size, handle):
        view = self.heaps[self.gpu].view
        self.stream(handle).enqueue(lambda: view(target, size).__setitem__(..., view(source, size)))

    def cuMemsetD8Async(self, target, byte, size, handle):
        view = self.heaps[self.gpu].view
        self.stream(handle).enqueue(lambda: view(target, size).fill(byte))

    def cuModuleLoadData(self, image):
        self.forbid_during_capture("loading a module")
        architecture, kernel = self._kernel_of_image(bytes(image))
        require(architecture == ARCHITECTURES[self.gpu], "code for another architecture")
        return driver.CUmodule(self._keep(self._kernels, (self.gpu, kernel)))

    def cuModuleGetFunction(self, module, name):
        require(name == b"kernel", "no such function")
        return driver.CUfunction(int(module))

    def cuLaunchKernel(self, function, blocks, y, z, threads, thread_y, thread_z, shared, handle, parameters, extra):
        (gpu, kernel), heap = self._kernels[int(function)], self.heaps[self.gpu]
        require(gpu == self.gpu, "a function of another context")
        require((y, z, thread_y, thread_z, shared, extra) == (1, 1, 1, 1, 0, 0), "the emulator has one dimension")
        require(0 < blocks < 2**31 and 0 < threads <= kernel.most_threads, f"{blocks} blocks of {threads} threads")
        require(kernel.word_bytes <= 4096, "too many parameters")
        words = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, kernel.word_bytes)
        self.stream(handle).enqueue(lambda: kernel.run(heap, blocks, threads, words))

    def cuStreamBeginCapture(self, handle, mode):
        self.forbid_during_capture("a second capture")
        self.stream(handle).captured = []

    def cuStreamEndCapture(self, handle):
        stream = self.stream(handle)
        require(stream.captured is not None, "no capture to end")
        captured, stream.captured = stream.captured, None
        return driver.CUgraph(self._keep(self.graphs, captured))

    def cuGraphInstantiate(self, graph, flags):
        return driver.CUgraphExec(self._keep(self.graphs, list(self.graphs[int(graph)])))

    def cuGraphLaunch(self, graph, handle):
        self.forbid_during_capture("launching a graph")
        self.stream(handle).pending.extend(self.graphs[int(graph)])

    def cuGraphDestroy(self, graph):
        self.forbid_during_capture("destroying a graph")
        del self.graphs[int(graph)]

    cuGraphExecDestroy = cuGraphDestroy


_one_at_a_time = threading.RLock()  # all GPUs share the runtime's fibers
