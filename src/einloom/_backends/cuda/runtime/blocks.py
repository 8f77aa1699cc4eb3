"""Bringing a quantised tensor to a GPU and back. The GPU itself rearranges the bits, a piece at a time."""

from __future__ import annotations

import numpy as np

from einloom._backends.cuda.kernels.block_arrays import moves
from einloom._backends.cuda.kernels.blocks import moving_module
from einloom._backends.cuda.kernels.launches import THREADS
from einloom._backends.cuda.runtime.memory import CudaMemory
from einloom._backends.residency import Allocation
from einloom._integers import ceil_div
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import INT64, Array

_BLOCKS_AT_ONCE = 1 << 18


def move_blocks(gpu: CudaMemory, rows: Array, arrays: Allocation, format_: BlockFormat, to_arrays: bool) -> None:
    """Between a file's contiguous `rows` on the host and the `arrays` on the GPU."""
    blocks, stream = rows.reshape(-1, format_.bytes), gpu.stream
    with stream.in_use():
        function = stream.function(moving_module().text)
        table = gpu.upload(moves(format_, to_arrays), counted=False)
        staging = gpu.allocate(blocks[:_BLOCKS_AT_ONCE].nbytes, counted=False)
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            piece = blocks[first : first + _BLOCKS_AT_ONCE]
            staged, held = [staging.handle, len(piece), 0], [arrays.handle, len(blocks), first]
            words = [*(staged + held if to_arrays else held + staged), table.handle, format_.bytes, piece.nbytes]
            if to_arrays:
                stream.write(staging.handle, piece)
            stream.launch(function, ceil_div(piece.nbytes, THREADS), THREADS, np.array(words, INT64))
            if not to_arrays:
                stream.read(staging.handle, piece)
