"""How the elements of a tensor may be arranged: in panels for products, or cut into parts for shards."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from einloom._integers import ceil_div
from einloom._storage import block_formats
from einloom._storage.dtypes import Array


class Panels(NamedTuple):
    """A matrix laid out for contraction: `[ceil(outputs / width), depth, width]`, the last panel padded.

    Logically the elements form `[outputs, depth]` if `outputs_first`, else `[depth, outputs]`.
    With a `format` they are float32, held as `[panels, blocks, bytes]`; see `block_formats`.
    If `paired`, as bfloat16 always is, a panel is `[ceil(depth / 2), width, 2]`: neighbours in depth share a word.
    """

    outputs: int
    depth: int
    width: int
    outputs_first: bool
    format: str | None = None
    paired: bool = False

    @property
    def padded_depth(self) -> int:
        return self.depth + self.depth % 2 if self.paired else self.depth

    @property
    def shape(self) -> tuple[int, int, int]:
        panels = ceil_div(self.outputs, self.width)
        if self.format is None:
            return panels, self.padded_depth, self.width
        return panels, self.depth // block_formats.BLOCK, self.width * block_formats.block_bytes(self.format)

    def unpack(self, packed: Array) -> Array:
        if self.format is None:
            words = packed.reshape(len(packed), -1, self.width, 1 + self.paired).transpose(0, 2, 1, 3)
            matrix = words.reshape(-1, self.padded_depth)[: self.outputs, : self.depth]
        else:
            matrix = block_formats.dequantise(
                block_formats.rows_of(packed, self.width, self.outputs), self.format, self.depth
            )
        return np.ascontiguousarray(matrix if self.outputs_first else matrix.T)


class Cut(NamedTuple):
    """An axis in consecutive parts, one for each shard. Parts may be empty."""

    axis: int
    sizes: tuple[int, ...]

    @property
    def spans(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise([0, *accumulate(self.sizes)])]


def slice_along(array: Array, axis: int, span: range) -> Array:
    """A view of one part."""
    before = (slice(None),) * axis
    return array[(*before, slice(span.start, span.stop))]
