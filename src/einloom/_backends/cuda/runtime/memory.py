"""One GPU's memory: that of tensors, and the arena, error record and cuBLAS workspace that its programs share."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from einloom._backends.cuda.kernels.source import ERROR_WORDS
from einloom._backends.cuda.runtime.blas import WORKSPACE_BYTES, Blas
from einloom._backends.cuda.runtime.driver import call
from einloom._backends.cuda.runtime.stream import Stream
from einloom._backends.residency import AcceleratorMemory, Allocation
from einloom._storage.allocation import allocate
from einloom._storage.dtypes import INT64, Array, DType


class CudaMemory(AcceleratorMemory):
    is_unified = False

    def __init__(self, number: int) -> None:
        super().__init__()
        self.stream = Stream(number)
        self._arena = Allocation(self, None, 0)

    def allocate(self, nbytes: int, counted: bool = True) -> Allocation:
        if not nbytes:
            return Allocation(self, None, 0)
        with self.stream.in_use():
            return Allocation(self, self.stream.allocate(nbytes), nbytes, counted)

    def release(self, handle: Any) -> None:
        self.stream.release("cuMemFreeAsync", handle, self.stream.handle)

    def arena(self, nbytes: int) -> int:
        """All programs share it, since they run one after another."""
        if nbytes > self._arena.nbytes:
            self._arena = Allocation(self, None, 0)  # so that the old and the new are never held together
            self._arena = self.allocate(nbytes, counted=False)
        return self._arena.handle or 0

    @cached_property
    def error_record(self) -> Allocation:
        return self.allocate(ERROR_WORDS * INT64.itemsize, counted=False)

    @cached_property
    def blas(self) -> Blas:
        self._workspace = self.allocate(WORKSPACE_BYTES, counted=False)
        return Blas(int(self.stream.handle), self._workspace.handle)

    def upload(self, array: Array, *, into: Allocation | None = None, counted: bool = True) -> Allocation:
        target = into or self.allocate(array.nbytes, counted)
        if array.size:
            with self.stream.in_use():
                self.stream.write(target.handle, array)
        return target

    def download(self, allocation: Allocation, dtype: DType, shape: tuple[int, ...]) -> Array:
        with self.stream.in_use():
            return self.stream.read(allocation.handle, allocate(shape, dtype))

    def copy(self, allocation: Allocation, into: Allocation | None = None) -> Allocation:
        target = into or self.allocate(allocation.nbytes)
        if allocation.nbytes:
            with self.stream.in_use():
                call("cuMemcpyDtoDAsync", target.handle, allocation.handle, allocation.nbytes, self.stream.handle)
        return target
