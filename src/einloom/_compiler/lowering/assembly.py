"""Results that are put together from parts: by concatenating, by padding, and by adding to a slice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from einloom._compiler.lowering.access import Access, filled, fresh
from einloom._compiler.lowering.nodes import Copy, RegionWriter
from einloom._ir.extents import Extent, Shape, lower_bound
from einloom._ops.elementwise import add
from einloom._ops.shapes import Pad


class _Part(NamedTuple):
    source: Access
    corner: Shape
    is_margin: bool = False

    def moved(self, axis: int, distance: Extent) -> _Part:
        return self._replace(corner=(*self.corner[:axis], self.corner[axis] + distance, *self.corner[axis + 1 :]))

    def place_in(self, whole: Access) -> Access:
        for axis, (start, size) in enumerate(zip(self.corner, self.source.shape)):
            whole = whole.window(axis, start, size)
        return whole


class Assembler:
    """A result that only serves to make the next hands its parts on, so that each element is copied once."""

    def __init__(self, writer: RegionWriter) -> None:
        self._writer = writer
        self._parts: dict[Access, list[_Part]] = {}

    def keep_whole(self, access: Access) -> None:
        """It has several readers."""
        self._parts.pop(access, None)

    def concat(self, operands: Sequence[Access], axis: int, result: Access) -> Access:
        parts: list[_Part] = []
        start: Extent = 0
        for operand in operands:
            parts += [part.moved(axis, start) for part in self._parts_of(operand)]
            start = start + operand.shape[axis]
        return self._assemble(parts, result)

    def pad(self, pad: Pad, x: Access, result: Access) -> Access:
        axis, stop = pad.axis, pad.start + x.shape[pad.axis]
        zeros = _Part(filled(0, x.dtype, result.shape), (0,) * len(x.shape), is_margin=True)
        if pad.step != 1 or lower_bound(pad.start) < 0 or lower_bound(pad.size - stop) < 0:
            self._writer.add(Copy(), [zeros.source], result)
            self._writer.add(Copy(), [x, result], result.window(axis, pad.start, x.shape[axis], pad.step))
            return result
        before = zeros._replace(source=zeros.source.window(axis, 0, pad.start))
        after = zeros._replace(source=zeros.source.window(axis, 0, pad.size - stop)).moved(axis, stop)
        return self._assemble([before, *[part.moved(axis, pad.start) for part in self._parts_of(x)], after], result)

    def sum_with_padded(self, operands: Sequence[Access]) -> Access | None:
        """If a term is padded, as in the gradient of several slices, the other is changed in place."""
        for other, padded in (operands, operands[::-1]):
            parts = self._parts_of(padded)
            inner = [part for part in parts if not part.is_margin]
            if len(inner) == 1 < len(parts):
                result = self._writer.copy(other)
                term, place = inner[0].source, inner[0].place_in(result)
                total = self._writer.add(add, [place, term], fresh(term.dtype, term.shape))
                self._writer.add(Copy(), [total, result], place)
                return result
        return None

    def _parts_of(self, access: Access) -> list[_Part]:
        return self._parts.get(access) or [_Part(access, (0,) * len(access.shape))]

    def _assemble(self, parts: list[_Part], result: Access) -> Access:
        self._parts[result] = [part for part in parts if 0 not in part.source.shape]
        for part in self._parts[result]:
            self._writer.add(Copy(), [part.source], part.place_in(result))
        return result
