"""A link between GPUs, through NCCL."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from einloom._backends.accelerator import Accelerator
from einloom._backends.cuda.runtime import nccl
from einloom._backends.cuda.runtime.driver import call
from einloom._backends.cuda.runtime.stream import Stream
from einloom._backends.device import Runnable
from einloom._backends.driven import run_once
from einloom._backends.residency import Allocation, Resident
from einloom._integers import ceil_div
from einloom._ir.builder import build
from einloom._ir.extents import Symbol, symbol
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops.mpi import ShardFunction
from einloom._ops.shapes import narrow
from einloom._ops.transfers import TransferKind
from einloom._storage.dtypes import BOOL, DType

_LENGTH = Symbol("length", 1 << 40)  # of a part, so that one program adds up parts of any size


class _Bytes(NamedTuple):
    address: int
    nbytes: int


class NcclEnd:
    def __init__(self, gpu: Accelerator, stream: Stream, number: int, version: str) -> None:
        self._gpu, self._stream, self.number, self.version = gpu, stream, number, version
        self.identity = bytes(call("cuDeviceGetUuid", call("cuDeviceGet", number)).bytes)

    def invitation(self) -> bytes:
        return nccl.unique_id()

    def join(self, invitation: bytes, rank: int, count: int) -> NcclLink:
        return NcclLink(self._gpu, self._stream, invitation, rank, count)


class NcclLink:
    def __init__(self, gpu: Accelerator, stream: Stream, invitation: bytes, rank: int, count: int) -> None:
        self._gpu, self._stream, self._rank, self._count = gpu, stream, rank, count
        self._adding = lru_cache(None)(self._compile_adding)
        with stream.in_use():
            self._communicator = nccl.Communicator(invitation, rank, count, int(stream.handle))

    def enqueue(self, function: ShardFunction, source: int, target: int, count: int, dtype: DType) -> None:
        if function == "all_reduce":
            self._communicator.all_reduce(source, target, count, dtype)
        else:
            self._communicator.all_gather(source, target, count * dtype.itemsize)

    def transfer(self, kind: TransferKind, buffer: Resident) -> None:
        """NCCL only moves the bytes, since the order of its own sums depends on sizes and on the machine."""
        if not math.prod(buffer.shape):
            return
        with self._stream.in_use():
            whole = buffer.allocation()
            parts = self._parts(whole, buffer.dtype)
            own = parts[self._rank]
            if kind != "gather":
                total = self._sum_of_own_parts(parts, buffer.dtype)
                if kind == "scatter":
                    call("cuMemsetD8Async", whole.handle, 0, whole.nbytes, self._stream.handle)
                if total is not None:
                    call("cuMemcpyDtoDAsync", own.address, total.handle, own.nbytes, self._stream.handle)
            if kind != "scatter":
                self._swap([own] * self._count, parts)
            self._stream.wait()  # or this rank could end with its part unsent

    def _parts(self, whole: Allocation, dtype: DType) -> list[_Bytes]:
        """One for each rank. The last ones may be shorter, or empty."""
        step = ceil_div(whole.nbytes // dtype.itemsize, self._count) * dtype.itemsize
        starts = range(0, self._count * step, step)
        return [_Bytes(whole.handle + start, max(min(step, whole.nbytes - start), 0)) for start in starts]

    def _sum_of_own_parts(self, parts: Sequence[_Bytes], dtype: DType) -> Allocation | None:
        """Sends each rank its part, and adds up those that are meant for this one, in the order of the ranks."""
        own = parts[self._rank]
        shape = self._count, own.nbytes // dtype.itemsize
        if not own.nbytes:
            self._swap(parts, [own] * self._count)
            return None
        terms = Allocation(self._gpu, self._stream.allocate(self._count * own.nbytes), self._count * own.nbytes)
        rows = [_Bytes(terms.handle + rank * own.nbytes, own.nbytes) for rank in range(self._count)]
        call("cuMemcpyDtoDAsync", rows[self._rank].address, own.address, own.nbytes, self._stream.handle)
        self._swap(parts, rows)
        (total,) = run_once(self._adding(dtype), [Resident(self._gpu, dtype, shape, terms)], shape[1:])
        assert isinstance(total, Resident)
        return total.allocation()

    def _swap(self, outgoing: Sequence[_Bytes], incoming: Sequence[_Bytes]) -> None:
        """Both have a piece for each rank. Those for this one are left alone."""
        with nccl.at_once():
            for peer, (sent, received) in enumerate(zip(outgoing, incoming)):
                if peer != self._rank and sent.nbytes:
                    self._communicator.send(*sent, peer)
                if peer != self._rank and received.nbytes:
                    self._communicator.receive(*received, peer)

    def _compile_adding(self, dtype: DType) -> Runnable:
        def add_rows(terms: Value) -> list[Value]:
            rows = [narrow(terms, 0, rank, 1) for rank in range(self._count)]
            return [reduce(ew.bitwise_or if dtype == BOOL else ew.add, rows)]

        terms = TensorType(dtype, (self._count, symbol(*_LENGTH)))
        return self._gpu.compile(build(add_rows, [terms]), [_LENGTH])
