"""How llama.cpp's converter changes a checkpoint's tensors, in steps that can be undone.

A step works on floats or on blocks. Blocks are an array of bytes that has the tensor's shape but for its last axis.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np

from einloom._records import record
from einloom._storage.dtypes import FLOAT32, Array


class AxisSwap(NamedTuple):
    """After `skipped` elements, an axis is runs of [first, second, unit] in a checkpoint, and of [second, first, unit]
    in a file.
    """

    first: int
    second: int
    unit: int = 1
    skipped: int = 0

    @property
    def inverse(self) -> Self:
        return self._replace(first=self.second, second=self.first)

    @property
    def is_idle(self) -> bool:
        return min(self.first, self.second) <= 1

    def fits(self, extent: int) -> bool:
        return self.is_idle or (extent > self.skipped and (extent - self.skipped) % self._run == 0)

    def applied(self, array: Array, axis: int) -> Array:
        if self.is_idle:
            return array
        order = np.arange(array.shape[axis])
        runs = order[self.skipped :].reshape(-1, self.first, self.second, self.unit)
        return array.take(np.concatenate([order[: self.skipped], runs.swapaxes(1, 2).reshape(-1)]), axis)

    def of_blocks(self, weights: int, size: int) -> Self | None:
        """The same along a row of blocks, each with so many `weights` in `size` bytes. None if it would cut them."""
        if self.is_idle:
            return self
        return None if self.unit % weights else self._replace(unit=self.unit // weights * size)

    @property
    def _run(self) -> int:
        return self.first * self.second * self.unit


NO_SWAP = AxisSwap(1, 1)


class ValueMap(NamedTuple):
    to_file: Callable[[Array], Array]
    from_file: Callable[[Array], Array]


PLUS_ONE = ValueMap(lambda weight: weight + 1, lambda weight: weight - 1)
MINUS_EXP = ValueMap(lambda logarithm: -np.exp(logarithm), lambda rate: np.log(-rate))


@record
class TensorLink:
    """From a tensor in a file to the same in a checkpoint."""

    usual: str  # the checkpoint's name for it, or for the module whose weight or bias it is
    rows: AxisSwap = NO_SWAP  # of its outputs
    columns: AxisSwap = NO_SWAP
    values: ValueMap | None = None
    unit_axis: int | None = None  # one of extent 1, which the file may lack
    drops_unit_axis: bool = True
    is_transposed: bool = False  # the checkpoint has its inputs before its outputs

    def usual_shape(self, stored: tuple[int, ...]) -> tuple[int, ...]:
        if self.unit_axis is not None and len(stored) == self.unit_axis + 1:
            return (*stored[:-1], 1, stored[-1])
        return _last_two_swapped(stored) if self.is_transposed else stored

    def stored_shape(self, usual: tuple[int, ...]) -> tuple[int, ...]:
        if self.unit_axis is not None and self.drops_unit_axis:
            return usual[: self.unit_axis] + usual[self.unit_axis + 1 :]
        return _last_two_swapped(usual) if self.is_transposed else usual

    def from_file(self, floats: Array, row_axis: int) -> Array:
        shape = self.usual_shape(floats.shape)
        floats = self.columns.inverse.applied(self.rows.inverse.applied(floats, row_axis), -1)
        if self.values is not None:
            with np.errstate(all="ignore"):
                floats = self.values.from_file(floats.astype(FLOAT32))
        return floats.swapaxes(-1, -2) if self.is_transposed else floats.reshape(shape)

    def rows_for_file(self, floats: Array) -> Array:
        """All but the order of the rows, which is changed alike for floats and blocks."""
        floats = floats.swapaxes(-1, -2) if self.is_transposed else floats.reshape(self.stored_shape(floats.shape))
        if self.values is not None:
            floats = self.values.to_file(floats.astype(FLOAT32))
        return self.columns.applied(floats, -1)


class FusedTensor(NamedTuple):
    """Modules that a file may have as one, with their outputs end to end, or apart."""

    whole: str
    parts: Mapping[str, int]  # with the outputs of each
    is_whole_in_checkpoint: bool
    is_written_whole: bool


def row_axis_of(name: str, rank: int) -> int:
    """Where a file's tensor has its outputs."""
    return -1 if rank == 1 or name.endswith(".bias") else -2


def _last_two_swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *shape[-2:][::-1])
