"""Steps that call MPI. Handles go as 64-bit words, which suits both MPICH's ints and Open MPI's pointers."""

from __future__ import annotations

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve
from einloom._backends.cpu.kernels.code import PTR, smaller
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import CollectiveKernel
from einloom._ops.mpi import LARGEST_COUNT


def demand(_: CollectiveKernel, __: Target, ___: Resolve) -> Demand:
    return Demand(1, 0)


def generate(code: KernelCode, kernel: CollectiveKernel) -> None:
    address, datatype, addition, communicator = map(code.index, code.sizes(kernel.handles))
    function, count = address.convert("inttoptr", PTR), code.size(kernel.elements)
    source, target = code.pointer(kernel.source), code.pointer(kernel.target)
    if kernel.function == "all_gather":
        # The program has checked the size, but collectives run even after a failed check.
        size = code.index(smaller(count * source.dtype.itemsize, LARGEST_COUNT))
        code.run(function, [source.address, size, datatype, target.address, size, datatype, communicator])
        return
    for start, length in code.blocks(0, count, LARGEST_COUNT):
        buffers = source.at(start).address, target.at(start).address
        code.run(function, [*buffers, code.index(length), datatype, addition, communicator])
