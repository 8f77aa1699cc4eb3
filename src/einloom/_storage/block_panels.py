"""Blocks in panels, which is how kernels read every format. A panel takes exactly the bytes of its outputs' blocks.

A block is cut into cells: its scale, its minimum, and the words of its planes. A panel holds its outputs' blocks side
by side, cell by cell, so the cell at byte `b` of output `lane` is at `b * width + lane * size`. One vector load then
gives four neighbouring codes of each output, and nothing is summed across a vector.

Only the fifth bits of q5_0 and q5_1 do not lie so that four neighbours are in four bytes. Panels have them transposed.
"""

from __future__ import annotations

import math
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from einloom._integers import ceil_div
from einloom._storage.allocation import allocate_pages
from einloom._storage.block_rows import dequantise
from einloom._storage.block_table import WORD_BYTES, BlockFormat, Plane
from einloom._storage.dtypes import BYTE, Array
from einloom._storage.encoding import Encoding

_EXPONENT = 0x7C00  # of a float16


class Cells(NamedTuple):
    """The bytes of a block from `start` to `stop`, in cells of `size`."""

    start: int
    stop: int
    size: int
    transposed: bool  # a word of 32 bits, in which bit `i` has moved to bit `i // 4` of byte `i % 4`


@cache
def cells_of(format_: BlockFormat) -> dict[int, Cells]:
    """By their start."""
    fields = filter(None, (format_.codes, format_.group_scales, format_.group_minimums))
    starts = {plane.start for field in fields for plane in (*field.planes, *(field.second_half or ()))}
    starts |= {start for start in (format_.scale, format_.minimum) if start is not None}
    transposed = {plane.start for plane in format_.codes.planes if plane.run < WORD_BYTES}
    return {
        start: Cells(start, stop, min(stop - start, WORD_BYTES), start in transposed)
        for start, stop in pairwise(sorted({*starts, format_.bytes}))
    }


def code_planes(format_: BlockFormat) -> list[Plane]:
    """As a panel has them."""
    return [plane._replace(run=max(plane.run, WORD_BYTES)) for plane in format_.codes.planes]


def first_unrepresented(panels: Array, format_: BlockFormat, width: int = 1) -> tuple[int, int] | None:
    """The panel, which in a file's rows is the output, and the first block there with a float16 that is not finite."""
    starts = [] if format_.scale_is_exponent else [s for s in (format_.scale, format_.minimum) if s is not None]
    exponents = [panels[..., start * width : (start + 2) * width].view(np.uint16) & _EXPONENT for start in starts]
    if all(own.max(initial=0) != _EXPONENT for own in exponents):
        return None
    panel, block, _ = np.argwhere(np.maximum.reduce(exponents) == _EXPONENT)[0]
    return int(panel), int(block)


class BlockPanels(NamedTuple):
    """The layout of a quantised tensor: `[panels, blocks, bytes]`. With a width of 1 it is a file's own rows."""

    encoding: Encoding
    tensor_shape: tuple[int, ...]
    width: int = 1

    @property
    def depth(self) -> int:
        return self.encoding.depth(self.tensor_shape)

    @property
    def outputs(self) -> int:
        return math.prod(self.tensor_shape) // self.depth

    @property
    def shape(self) -> tuple[int, int, int]:
        format_ = self.encoding.format
        return ceil_div(self.outputs, self.width), self.depth // format_.block, self.width * format_.bytes

    def rows(self, panels: Array) -> Array:
        """As a file has them."""
        if self.width == 1:
            return panels
        (count, blocks, _), format_, width = self.shape, self.encoding.format, self.width
        rows = allocate_pages((count, width, blocks, format_.bytes), BYTE)
        for start, stop, size, transposed in cells_of(format_).values():
            cells = panels[..., start * width : stop * width].view(f"u{size}").reshape(count, blocks, -1, width)
            cells = _bits_in_order(cells) if transposed else cells
            rows[..., start:stop].view(f"u{size}")[...] = cells.transpose(0, 3, 1, 2)
        return rows.reshape(-1, blocks, format_.bytes)[: self.outputs]

    def unpack(self, panels: Array) -> Array:
        order = self.encoding.stored_order(len(self.tensor_shape))
        stored = dequantise(self.rows(panels), self.encoding.format).reshape([self.tensor_shape[a] for a in order])
        return np.ascontiguousarray(stored.transpose(np.argsort(order)))


def _bits_in_order(words: Array) -> Array:
    bits = np.unpackbits(words[..., None].view(BYTE), axis=-1, bitorder="little").reshape(*words.shape, WORD_BYTES, 8)
    return np.packbits(bits.swapaxes(-1, -2).reshape(*words.shape, 32), -1, "little").view(words.dtype)[..., 0]
