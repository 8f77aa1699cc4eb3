"""A GPU as a device: what it runs, and exchange with other libraries."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from einloom._backends import dlpack
from einloom._backends.accelerator import Accelerator
from einloom._backends.cuda.kernels.block_arrays import fits_arrays
from einloom._backends.cuda.kernels.gemms import copy_launches
from einloom._backends.cuda.kernels.launches import Frame, Launch
from einloom._backends.cuda.kernels.planners import has_cuda_kernel, legalize_for_cuda
from einloom._backends.cuda.runtime import facts, nccl
from einloom._backends.cuda.runtime.blocks import move_blocks
from einloom._backends.cuda.runtime.driver import gpu_names
from einloom._backends.cuda.runtime.link import NcclEnd
from einloom._backends.cuda.runtime.memory import CudaMemory
from einloom._backends.cuda.runtime.section import CudaSection
from einloom._backends.cuda.runtime.stream import Stream
from einloom._backends.residency import Allocation, Resident
from einloom._compiler import pipeline
from einloom._compiler.lowering.terms import Argument, Ref
from einloom._control.cond import Cond
from einloom._control.custom import CustomOp
from einloom._control.scan import Scan
from einloom._control.while_loop import While
from einloom._ir.extents import Symbol, contiguous_strides
from einloom._ir.graph import Graph, Operation
from einloom._storage.allocation import address_of, allocate
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import BYTE, INT64, Array, as_dtype
from einloom._storage.encoding import Encodings
from einloom._storage.storage import Storage


class CudaDevice(CudaMemory, Accelerator):
    replays = True

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.name, self._number = f"cuda:{number}", number

    def describe(self) -> dict[str, str]:
        return {"cuda": ", ".join(f"cuda:{number} is {name}" for number, name in enumerate(gpu_names()))}

    def particulars(self) -> dict[str, str]:
        return facts.particulars(self._number)

    def versions(self) -> dict[str, str]:
        return facts.versions()

    def holds(self, format_: BlockFormat) -> bool:
        return fits_arrays(format_)

    def upload_blocks(
        self, rows: Array, format_: BlockFormat, *, into: Allocation | None = None, counted: bool = True
    ) -> Allocation:
        arrays = into or self.allocate(rows.nbytes, counted)
        move_blocks(self, np.ascontiguousarray(rows), arrays, format_, to_arrays=True)
        return arrays

    def download_blocks(self, allocation: Allocation, format_: BlockFormat, outputs: int, depth: int) -> Array:
        rows = allocate((outputs, depth // format_.block, format_.bytes), BYTE)
        move_blocks(self, rows, allocation, format_, to_arrays=False)
        return rows

    @cached_property
    def link_end(self) -> NcclEnd | None:
        version = nccl.version()
        return None if version is None else NcclEnd(self, self.stream, self._number, version)

    def optimise(self, graph: Graph) -> Graph:
        return pipeline.optimise(graph, has_cuda_kernel, legalize_for_cuda)

    def runs(self, operation: Operation) -> bool:
        if isinstance(primitive := operation.primitive, Scan):
            return all(map(self.runs, primitive.body.operations))
        return not (primitive.is_effect or isinstance(primitive, CustomOp | While | Cond))

    def compile_section(
        self, graph: Graph, symbols: Sequence[Symbol], donated: Sequence[int], once: bool, encodings: Encodings
    ) -> CudaSection:
        return CudaSection(self, graph, symbols, donated, once, encodings)

    def dlpack_device(self, storage: Storage | None) -> tuple[int, int]:
        return (dlpack.CUDA, self._number) if isinstance(storage, Resident) else super().dlpack_device(storage)

    def lend(self, storage: Resident, **options: Any) -> Any:
        wanted, version = options.get("dl_device"), options.get("max_version")
        location = self.dlpack_device(storage)
        if wanted is not None and tuple(wanted) != location:
            return None
        if storage.encoding:  # no other library could read the blocks
            if options.get("copy") is False:
                raise BufferError("a quantised tensor is handed over only as a copy of its values")
            storage = Resident(self, storage.dtype, storage.shape, Storage(storage.peek()))
        shares = bool(version) and not options.get("copy")
        storage.mark_shared()
        lent = _Lent(storage.allocation() if shares else self.copy(storage.allocation()), self.stream)
        with self.stream.in_use():
            self.stream.wait()  # so that the values are ready on any stream
        if lent.allocation.handle is None:
            return dlpack.export(np.empty(storage.shape, storage.dtype), location, max_version=version)
        array = dlpack.stand_in(lent, lent.allocation.handle, storage.dtype, storage.shape, read_only=shares)
        return dlpack.export(array, location, max_version=version)

    def take_in(self, producer: Any) -> Resident:
        # The producer makes our stream wait for its own, and PyTorch refuses unless that GPU is the current one.
        with self.stream.in_use():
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


def gpu_for_rank(rank: int) -> int:
    """A launcher that hands out GPUs itself shows each rank only its own."""
    return 0 if "CUDA_VISIBLE_DEVICES" in os.environ and len(gpu_names()) == 1 else rank
