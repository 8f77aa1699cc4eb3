"""How the elements of a tensor may be arranged: in panels for products, or cut into parts for shards."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from einloom._integers import ceil_div
from einloom._storage.block_panels import BlockPanels
from einloom._storage.dtypes import Array


class Panels(NamedTuple):
    """A matrix laid out for contraction: `[ceil(outputs / width), depth, width]`, the last panel padded.

    Logically the elements form `[outputs, depth]` if `outputs_first`, else `[depth, outputs]`.
    If `paired`, as bfloat16 always is, a panel is `[ceil(depth / 2), width, 2]`: neighbours in depth share a word.
    """

    outputs: int
    depth: int
    width: int
    outputs_first: bool
    paired: bool = False

    @property
    def padded_depth(self) -> int:
        return self.depth + self.depth % 2 if self.paired else self.depth

    @property
    def shape(self) -> tuple[int, int, int]:
        return ceil_div(self.outputs, self.width), self.padded_depth, self.width

    def unpack(self, packed: Array) -> Array:
        words = packed.reshape(len(packed), -1, self.width, 1 + self.paired).transpose(0, 2, 1, 3)
        matrix = words.reshape(-1, self.padded_depth)[: self.outputs, : self.depth]
        return np.ascontiguousarray(matrix if self.outputs_first else matrix.T)


Layout: TypeAlias = Panels | BlockPanels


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
