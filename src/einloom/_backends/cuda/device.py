"""A GPU as a device: its memory, its arena, and exchange with other libraries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from einloom._backends import dlpack
from einloom._backends.cuda.kernels.launches import Frame, Launch
from einloom._backends.cuda.kernels.products import copy_launches
from einloom._backends.cuda.kernels.source import ERROR_WORDS
from einloom._backends.cuda.runtime.blas import WORKSPACE_BYTES, Blas
from einloom._backends.cuda.runtime.driver import call
from einloom._backends.cuda.runtime.section import CudaExecutable
from einloom._backends.cuda.runtime.stream import Stream
from einloom._backends.residency import Allocation, Device, Resident
from einloom._compiler.lowering.kernels import Argument, Ref
from einloom._compiler.pipeline import for_kernels
from einloom._control.custom import CustomOp
from einloom._control.scan import Scan
from einloom._ir.extents import Symbol, contiguous_strides
from einloom._ir.graph import Graph, Operation
from einloom._ops.mpi import MpiCall
from einloom._storage.allocation import address_of, allocate
from einloom._storage.dtypes import INT64, Array, DType, as_dtype


class CudaDevice(Device):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.name, self._number, self.stream = f"cuda:{number}", number, Stream(number)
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

    def simplify(self, graph: Graph) -> Graph:
        return for_kernels(graph)

    def runs(self, operation: Operation) -> bool:
        if isinstance(primitive := operation.primitive, Scan):
            return all(map(self.runs, primitive.body.operations))
        return not isinstance(primitive, CustomOp | MpiCall)

    def compile(self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], once: bool) -> CudaExecutable:
        return CudaExecutable(self, graph, symbols, donated, general=once)

    @property
    def dlpack_device(self) -> tuple[int, int]:
        return dlpack.CUDA, self._number

    def export(self, storage: Resident, **options: Any) -> Any:
        wanted, version = options.get("dl_device"), options.get("max_version")
        if wanted is not None and tuple(wanted) != self.dlpack_device:
            return None
        shares = bool(version) and not options.get("copy")
        storage.exclusive = False
        lent = _Lent(storage.allocation() if shares else self.copy(storage.allocation()), self.stream)
        with self.stream.in_use():
            self.stream.wait()  # so that the values are ready on any stream
        if lent.allocation.handle is None:
            return dlpack.export(np.empty(storage.shape, storage.dtype), self.dlpack_device, max_version=version)
        array = dlpack.stand_in(lent, lent.allocation.handle, storage.dtype, storage.shape, read_only=shares)
        return dlpack.export(array, self.dlpack_device, max_version=version)

    def take_in(self, producer: Any) -> Resident:
        array = dlpack.described(producer, stream=int(self.stream.handle))
        dtype, shape = as_dtype(array.dtype), array.shape
        copy = self.allocate(math.prod(shape) * dtype.itemsize)
        source = Ref(Argument(0), 0, dtype, tuple(stride // dtype.itemsize for stride in array.strides))
        dense: Any = contiguous_strides(shape)
        addresses = address_of(array), copy.handle
        with self.stream.in_use():
            for work in copy_launches(Frame((), {}, general=True), source, Ref(Argument(1), 0, dtype, dense), shape):
                assert isinstance(work, Launch)
                words = np.array([w if isinstance(w, int) else addresses[w.number] for w in work.module.words], INT64)
                self.stream.launch(self.stream.function(work.module.text), work.blocks, work.threads, words)
            self.stream.wait()  # before the producer may use its memory again
        return Resident(self, dtype, shape, copy)


class _Lent:
    """Memory that another library reads, perhaps on streams of its own."""

    def __init__(self, allocation: Allocation, stream: Stream) -> None:
        self.allocation, self._stream = allocation, stream

    def __del__(self) -> None:
        self._stream.release("cuCtxSynchronize")
