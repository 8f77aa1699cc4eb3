"""How a tensor is held in a block format, and which of its views still are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from einloom._storage.block_table import BlockFormat


class Encoding(NamedTuple):
    """The tensor is a matrix in blocks. Its depth is `axes`, merged in this order, and its outputs are the others."""

    format: BlockFormat
    axes: tuple[int, ...]  # none has an extent of 1

    def output_axes(self, rank: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(rank) if axis not in self.axes)

    def stored_order(self, rank: int) -> tuple[int, ...]:
        return self.output_axes(rank) + self.axes

    def depth(self, shape: Sequence[int]) -> int:
        return math.prod(shape[axis] for axis in self.axes)

    def granule(self, shape: Sequence[int]) -> int:
        """How many neighbours along the first of `axes` make whole blocks."""
        block, inner = self.format.block, self.depth(shape) // shape[self.axes[0]]
        return block // math.gcd(block, inner)

    def selected(self, axes: Sequence[int]) -> Encoding | None:
        """For a tensor with only these axes, in this order."""
        if not set(self.axes) <= set(axes):
            return None
        return self._replace(axes=tuple(map(axes.index, self.axes)))

    def reshaped(self, shape: Sequence[int], new_shape: Sequence[int]) -> Encoding | None:
        """None if that mixes the depth with the outputs."""
        axes: list[int] = []
        for run in self._runs(shape):
            outside, size = math.prod(shape[: run[0]]), math.prod(shape[axis] for axis in run)
            found = _axes_between(new_shape, outside, size)
            if math.prod(new_shape[axis] for axis in found) != size:
                return None
            axes += found
        return self._replace(axes=tuple(axes))

    def narrowed(self, shape: Sequence[int], axis: int, span: range) -> Encoding | None:
        """None if that cuts through blocks, or leaves nothing."""
        if not span:
            return None
        if axis not in self.axes:
            return self
        granule = self.granule(shape)
        if axis != self.axes[0] or span.start % granule or span.stop % granule:
            return None
        return self._replace(axes=self.axes[1:]) if len(span) == 1 else self

    def _runs(self, shape: Sequence[int]) -> list[list[int]]:
        """The axes, in runs that a reshape could merge."""
        runs = [[self.axes[0]]]
        for before, axis in pairwise(self.axes):
            if before < axis and math.prod(shape[before + 1 : axis]) == 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        return runs


Encodings = tuple[Encoding | None, ...]  # of each of a program's inputs


def _axes_between(shape: Sequence[int], outside: int, size: int) -> tuple[int, ...]:
    """The axes that lie within the `size` elements under the first `outside`."""
    found = []
    for axis, extent in enumerate(shape):
        before = math.prod(shape[:axis])
        if extent != 1 and before % outside == 0 and outside * size % (before * extent) == 0:
            found.append(axis)
    return tuple(found)
