"""A matrix of floats as a GGUF file's rows of blocks."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import DTypeLike

from einloom._backends.cpu.device import CPU
from einloom._errors import ArgumentError
from einloom._ir.builder import eagerly, origin
from einloom._quantisers.search import SEARCHED, search
from einloom._storage.allocation import allocate, allocate_pages
from einloom._storage.block_rows import pack, row_chunks
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import BYTE, FLOAT32, Array
from einloom._tensor.borrowing import borrowed
from einloom._tensor.tensor import Tensor
from einloom._transforms.jit import Jitted

_ROUNDED = ("q8_0", "q4_0", "q5_0", "q5_1")  # which have no search, and are rounded as GGML does
WRITABLE = (*_ROUNDED, *SEARCHED)

# The search always gets this many blocks, so it is compiled once.
_TILES, _LANES = 16, 32
_BLOCKS_AT_ONCE = _TILES * _LANES


def quantise(matrix: Array, format_: BlockFormat) -> Array:
    """From `[outputs, depth]` to `[outputs, blocks, bytes]`.

    A block that the format cannot hold reads back as NaN or infinity: see `block_panels.first_unrepresented`.
    """
    outputs, depth = matrix.shape
    if format_.name not in WRITABLE:
        raise ArgumentError(f"einloom can read {format_.name}, but only write {', '.join(WRITABLE)}")
    if depth % format_.block:
        raise ArgumentError(f"{format_.name} needs rows of a multiple of {format_.block} weights, not {depth}")
    rows = allocate_pages((outputs, depth // format_.block, format_.bytes), BYTE)
    if rows.size:
        with np.errstate(all="ignore"):
            fill = _search_rows if format_.name in SEARCHED else _round_rows
            fill(matrix, format_, rows)
    return rows


def _round_rows(matrix: Array, format_: BlockFormat, rows: Array) -> None:
    import gguf  # slow to import, and most programs never need it

    kind = gguf.GGMLQuantizationType(format_.ggml_type)
    for chunk in row_chunks(*matrix.shape):
        floats = matrix[chunk].astype(FLOAT32, order="C")
        rows[chunk] = gguf.quants.quantize(floats, kind).reshape(rows[chunk].shape)


def _search_rows(matrix: Array, format_: BlockFormat, rows: Array) -> None:
    blocks, per_output = rows.reshape(-1, format_.bytes), rows.shape[1]
    staged = np.zeros((_BLOCKS_AT_ONCE, format_.block), FLOAT32)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        count = min(_BLOCKS_AT_ONCE, len(blocks) - start)
        first, skipped = divmod(start, per_output)
        last = (start + count - 1) // per_output
        staged[:count] = matrix[first : last + 1].reshape(-1, format_.block)[skipped : skipped + count]
        blocks[start : start + count] = _search_blocks(staged, format_)[:count]


def _search_blocks(blocks: Array, format_: BlockFormat) -> Array:
    across_lanes = allocate((_TILES, format_.groups, 1, format_.group, _LANES), FLOAT32)
    across_lanes.reshape(_TILES, -1, _LANES)[...] = blocks.reshape(_TILES, _LANES, -1).swapaxes(1, 2)
    with eagerly(), origin(None):  # a weight may first be needed while its user is being traced
        found = _compiled_search(format_)(across_lanes)
    return pack(
        format_,
        codes=_by_block(found.codes, np.int8),
        scale=_by_block(found.scale, FLOAT32)[:, 0],
        minimum=None if found.minimum is None else _by_block(found.minimum, FLOAT32)[:, 0],
        group_scales=_by_block(found.group_scales, np.int8),
        group_minimums=None if found.group_minimums is None else _by_block(found.group_minimums, np.int8),
    )


def _by_block(numbers: Tensor, dtype: DTypeLike) -> Array:
    """As `[blocks, numbers of a block]`. Narrowing first leaves less to transpose."""
    narrowed = borrowed(numbers).astype(dtype).reshape(_TILES, -1, _LANES)
    return narrowed.swapaxes(1, 2).reshape(_BLOCKS_AT_ONCE, -1)


@functools.cache
def _compiled_search(format_: BlockFormat) -> Jitted:
    return Jitted(functools.partial(search, format_=format_), device=CPU.name)
