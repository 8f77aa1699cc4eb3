"""A product's left operand whose rows and depth are each several axes, such as a convolution's windows.

It is never copied. A tile has a pointer for each of its rows anyway, and finds each depth in a table of offsets.
"""

from __future__ import annotations

from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import Index, dot, product, unravel
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.tiles import Tile
from einloom._compiler.lowering.kernels import Nesting
from einloom._compiler.lowering.terms import Ref
from einloom._storage.dtypes import INT64


class NestedMatrix:
    def __init__(self, code: KernelCode, start: Pointer, ref: Ref, nesting: Nesting, scratch: Pointer) -> None:
        """`scratch` has room for the offsets of one block of the depth."""
        self._code, self._start, self._offsets = code, start, scratch._replace(dtype=INT64)
        self._rows, self._depth = code.sizes(nesting.rows), code.sizes(nesting.depth)
        strides = code.sizes(ref.strides[-len(self._rows) - len(self._depth) :])
        self._row_strides, self._depth_strides = strides[: len(self._rows)], strides[len(self._rows) :]

    def find_offsets(self, first: Index, count: Index) -> None:
        """For the block of the depth that the next tiles take."""
        code, step = self._code, self._depth_strides[-1]
        for outer, start, stop in code.runs(first, first + count, self._depth):
            of_run, entries = dot(outer, self._depth_strides), dot(outer, _flat_strides(self._depth)) - first
            for k in code.range(start, stop):
                self._offsets.at(entries + k).store(code.index(of_run + k * step))

    def multiply(self, tile: Tile, top: Index) -> None:
        def start_of(row: Index) -> Pointer:
            return self._start.at(dot(unravel(top + row, self._rows), self._row_strides))

        tile._replace(offsets=self._offsets).multiply(self._code, start_of)


def _flat_strides(sizes: list[Index]) -> list[Index]:
    return [product(sizes[axis + 1 :]) for axis in range(len(sizes))]
