"""One GPU's context and its one stream, in whose order all memory is allocated, used and freed."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
from cuda.bindings import driver

from einloom._backends.cpu.device import CPU
from einloom._backends.cuda.kernels.source import KERNEL_NAME
from einloom._backends.cuda.runtime.driver import call, compute_capability, cubin, gpu_names, supported_architectures
from einloom._errors import DeviceError
from einloom._storage.allocation import address_of
from einloom._storage.dtypes import Array

_MOST_QUEUED, _MOST_QUEUED_BYTES = 64, 64 << 10  # uploads that are not waited for, and the size of each


class Stream:
    def __init__(self, number: int) -> None:
        if number >= len(names := gpu_names()):
            raise DeviceError(f"there is no cuda:{number}: this process sees {len(names)} GPUs; see nvidia-smi")
        gpu = call("cuDeviceGet", number)
        major, minor = compute_capability(number)
        self._architecture = 10 * major + minor
        if self._architecture not in supported_architectures():
            raise DeviceError(f"NVRTC has no code for the {names[number]}, of compute capability {major}.{minor}")
        self._context, self._process = call("cuDevicePrimaryCtxRetain", gpu), os.getpid()
        self._lock, self._depth = threading.RLock(), 0
        self._releases: deque[tuple[Any, ...]] = deque()
        self._unsent: list[Array] = []
        self._functions: dict[str, Any] = {}
        with self.in_use():
            self.handle = call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            # By default the pool returns its free memory to the system at every synchronise.
            threshold = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            call(
                "cuMemPoolSetAttribute", call("cuDeviceGetDefaultMemPool", gpu), threshold, driver.cuuint64_t(2**64 - 1)
            )

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Gives this thread the GPU, and afterwards leaves its current context as another library had it."""
        if os.getpid() != self._process:
            raise DeviceError("CUDA does not survive a fork; start worker processes with the spawn method")
        with self._lock:
            self._depth += 1
            try:
                call("cuCtxPushCurrent", self._context)
                try:
                    yield
                finally:
                    while self._depth == 1 and self._releases:
                        with suppress(DeviceError):
                            call(*self._releases.popleft())
                    call("cuCtxPopCurrent")
            finally:
                self._depth -= 1

    def release(self, *driver_call: Any) -> None:
        """A finaliser may run in the middle of a capture, or while another thread has the GPU. The call then waits."""
        self._releases.append(driver_call)
        if os.getpid() == self._process and self._lock.acquire(blocking=False):
            try:
                if not self._depth:
                    with suppress(DeviceError), self.in_use():
                        pass
            finally:
                self._lock.release()

    def allocate(self, nbytes: int) -> int:
        while self._releases:
            call(*self._releases.popleft())
        return int(call("cuMemAllocAsync", nbytes, self.handle))

    def write(self, address: int, array: Array) -> None:
        """The array may change as soon as this returns, so it waits, or else sends a small one from a copy."""
        is_queued = array.nbytes <= _MOST_QUEUED_BYTES and len(self._unsent) < _MOST_QUEUED
        source = np.array(array, order="C") if is_queued else np.require(array, requirements="C")
        self._unsent.append(source)
        call("cuMemcpyHtoDAsync", address, address_of(source), source.nbytes, self.handle)
        if not is_queued:
            self.wait()

    def read(self, address: int, array: Array) -> Array:
        call("cuMemcpyDtoHAsync", address_of(array), address, array.nbytes, self.handle)
        self.wait()
        return array

    def wait(self) -> None:
        call("cuStreamSynchronize", self.handle)
        self._unsent.clear()

    def load(self, texts: Iterable[str]) -> None:
        """Compiles those that are new side by side. NVRTC takes a tenth of a second for each, outside the GIL."""
        new = [text for text in dict.fromkeys(texts) if text not in self._functions]
        compile_ = partial(cubin, architecture=self._architecture)
        if (threads := min(len(new), CPU.threads)) > 1:
            # Not an executor, which refuses work from a thread that has outlived the main one.
            with ThreadPool(threads) as pool:
                images = pool.map(compile_, new, chunksize=1)
        else:
            images = list(map(compile_, new))
        for text, image in zip(new, images):
            self._functions[text] = call("cuModuleGetFunction", call("cuModuleLoadData", image), KERNEL_NAME.encode())

    def function(self, text: str) -> Any:
        if text not in self._functions:
            self.load([text])
        return self._functions[text]

    def launch(self, function: Any, blocks: int, threads: int, words: Array) -> None:
        parameters = np.array([address_of(words)], np.uintp)
        call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, self.handle, address_of(parameters), 0)

    def capture(self, enqueue: Callable[[], None]) -> Recording:
        call("cuStreamBeginCapture", self.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        except BaseException:
            with suppress(DeviceError):
                call("cuGraphDestroy", call("cuStreamEndCapture", self.handle))
            raise
        graph = call("cuStreamEndCapture", self.handle)
        try:
            return Recording(self, call("cuGraphInstantiate", graph, 0))
        finally:
            call("cuGraphDestroy", graph)


class Recording:
    """A CUDA graph, ready to launch."""

    def __init__(self, stream: Stream, handle: Any) -> None:
        self._stream, self._handle = stream, handle

    def replay(self) -> None:
        call("cuGraphLaunch", self._handle, self._stream.handle)

    def __del__(self) -> None:
        self._stream.release("cuGraphExecDestroy", self._handle)
