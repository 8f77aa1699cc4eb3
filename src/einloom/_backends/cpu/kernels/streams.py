"""Prefetching for memory that is read once, from end to end, and is too large to be in a cache."""

from __future__ import annotations

from einloom._backends.cpu.kernels.code import I64
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.tiles import CACHE_LINE
from einloom._compiler.lowering.kernels import LoopKernel
from einloom._compiler.lowering.terms import Ref
from einloom._integers import ceil_div
from einloom._storage.dtypes import BYTE

_FEWEST_BYTES = 16 << 20


def is_stream(ref: Ref, kernel: LoopKernel) -> bool:
    """Whether the loop reads a large operand in the order of its addresses, with no gaps."""
    elements = 1
    for size, stride in zip(reversed(kernel.kept + kernel.reduced), reversed(ref.strides)):
        if not isinstance(size, int) or (size != 1 and stride != elements):
            break
        elements *= size
    return elements * ref.dtype.itemsize >= _FEWEST_BYTES


def fetch_ahead(reached: Pointer, size: int, block_bytes: int = 0) -> None:
    """For a stream that is about to read `size` bytes: fetch as many from further on.

    Where the CPU wants several stretches on the move, the stream's progress through one window of that many is the
    progress through each stretch of the next.
    """
    reached = reached._replace(dtype=BYTE)
    target = reached.address.code.target
    stretches, length = target.stretches_fetched_at_once
    if stretches == 1:
        ahead = reached.at(block_bytes + length)  # a block's first run may need its last bytes
    else:
        window, address = stretches * length, reached.address.convert("ptrtoint", I64)
        ahead = reached.at(window - address % window + address % window // stretches)
    for line in range(ceil_div(size, stretches * CACHE_LINE)):
        for stretch in range(stretches):
            ahead.at(stretch * length + line * CACHE_LINE).prefetch(target.cache_level_for_streams)
