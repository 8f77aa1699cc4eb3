"""A quantised tensor inside a program, which stays packed through views, lookups and products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import mlx.core as mx

from einloom._backends.mlx.arrays import Lazy
from einloom._backends.mlx.packing import GROUP, options
from einloom._ops.shapes import inverse
from einloom._records import record
from einloom._storage.encoding import Encoding

# Metal's kernels for sorted rows, and for sums over the outputs, have been wrong at the edges of partial tiles.
_TILE = 64


@record
class Blocks:
    """`arrays` are the codes and their scales and biases, each with a row for each output.

    A view is None where it would cut through blocks.
    """

    arrays: Sequence[Lazy]
    shape: tuple[int, ...]
    encoding: Encoding

    @property
    def output_axes(self) -> tuple[int, ...]:
        return self.encoding.output_axes(len(self.shape))

    @property
    def depth(self) -> int:
        return self.encoding.depth(self.shape)

    def floats(self) -> Lazy:
        codes, settings, order = self.arrays[0], options(self.encoding.format), self.output_axes + self.encoding.axes
        matrix = self._joined([mx.dequantize(codes, *own, dtype=mx.float32, **settings) for own in self._scalings()])
        return matrix.reshape([self.shape[axis] for axis in order]).transpose(inverse(order))

    def permuted(self, order: Sequence[int]) -> Blocks | None:
        encoding, outputs = self.encoding.selected(order), self.output_axes
        moved = [outputs.index(axis) for axis in order if axis in outputs]
        arrays = self._on_grid(lambda grid: grid.transpose([*moved, len(outputs)]))
        return encoding and Blocks(arrays, tuple(self.shape[axis] for axis in order), encoding)

    def reshaped(self, shape: tuple[int, ...]) -> Blocks | None:
        encoding = self.encoding.reshaped(self.shape, shape)
        return encoding and Blocks(self.arrays, shape, encoding)

    def sliced(self, axis: int, window: slice) -> Blocks | None:
        span = range(self.shape[axis])[window]
        shape = (*self.shape[:axis], len(span), *self.shape[axis + 1 :])
        if (encoding := self.encoding.narrowed(self.shape, axis, span)) is None:
            return None
        if axis in self.output_axes:
            before = [slice(None)] * self.output_axes.index(axis)
            return Blocks(self._on_grid(lambda grid: grid[(*before, window)]), shape, encoding)
        if span.step != 1:
            return None
        whole = self.shape[axis]
        arrays = [x[:, span.start * x.shape[1] // whole : span.stop * x.shape[1] // whole] for x in self.arrays]
        return Blocks(arrays, shape, encoding)

    def taken(self, axis: int, indices: Lazy) -> Blocks | None:
        """The axes of `indices` take the place of `axis`."""
        if axis in self.encoding.axes:
            return None
        arrays = self._on_grid(lambda grid: mx.take(grid, indices, self.output_axes.index(axis)))
        axes = tuple(own if own < axis else own + indices.ndim - 1 for own in self.encoding.axes)
        shape = (*self.shape[:axis], *indices.shape, *self.shape[axis + 1 :])
        return Blocks(arrays, shape, self.encoding._replace(axes=axes))

    def can_sum_outputs(self, matrices: int = 1) -> bool:
        return len(self.arrays[0]) // matrices % _TILE == 0 and self.depth % _TILE == 0

    def product(self, rows: Lazy, sums_depth: bool) -> Lazy:
        """`[row, output]` from `[row, depth]`, or the other way round."""

        def multiply(x: Lazy, *arrays: Lazy) -> Lazy:
            return mx.quantized_matmul(x, *arrays, transpose=sums_depth, **options(self.encoding.format))

        return self._product(rows, sums_depth, multiply)

    def grouped_product(self, rows: Lazy, sums_depth: bool, groups: Lazy, are_sorted: bool) -> Lazy:
        """Likewise for `[row, 1, ...]`, each with its own matrix along the first axis."""
        settings = options(self.encoding.format) | {"sorted_indices": are_sorted and self.depth % _TILE == 0}

        def multiply(x: Lazy, *arrays: Lazy) -> Lazy:
            stacks = [mx.contiguous(array.reshape(self.shape[0], -1, array.shape[1])) for array in arrays]
            return mx.gather_qmm(x, *stacks, rhs_indices=groups, transpose=sums_depth, **settings)

        return self._product(rows, sums_depth, multiply)

    def _product(self, rows: Lazy, sums_depth: bool, multiply: Callable[..., Lazy]) -> Lazy:
        """Groups of 16 take two passes, each of which has the right scales for half of the depth."""
        codes, scalings = self.arrays[0], self._scalings()
        if sums_depth and len(scalings) == 2:
            first, second = scalings
            in_first = self._in_first_half()
            of_first = multiply(mx.where(in_first, rows, 0), codes, *first)
            return of_first + multiply(mx.where(in_first, 0, rows), codes, *second)
        return self._joined([multiply(rows, codes, *own) for own in scalings])

    def _scalings(self) -> list[Sequence[Lazy]]:
        return [self.arrays[start : start + 2] for start in range(1, len(self.arrays), 2)]

    def _in_first_half(self) -> Lazy:
        return mx.arange(self.depth) % GROUP < GROUP // 2

    def _joined(self, results: Sequence[Lazy]) -> Lazy:
        """From one for each scaling, with the depth as their last axis."""
        return results[0] if len(results) == 1 else mx.where(self._in_first_half(), *results)

    def _on_grid(self, change: Callable[[Lazy], Lazy]) -> list[Lazy]:
        """Changes each array as one with an axis for each of the output axes."""
        grid = [self.shape[axis] for axis in self.output_axes]
        changed = [change(array.reshape(*grid, array.shape[1])) for array in self.arrays]
        return [array.reshape(math.prod(array.shape[:-1]), array.shape[-1]) for array in changed]


def as_floats(x: Lazy | Blocks) -> Lazy:
    return x.floats() if isinstance(x, Blocks) else x
