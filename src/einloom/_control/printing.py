"""The primitive that prints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

import numpy as np

from einloom._ir.builder import emit
from einloom._ir.extents import Extent
from einloom._ir.primitive import Interpreted
from einloom._ir.types import TensorType
from einloom._ir.value import Value, constant
from einloom._ops.shapes import map_all
from einloom._passes.batch import MapsSomeResults
from einloom._records import record
from einloom._storage.dtypes import BOOL, Array, arithmetic


class Blank(NamedTuple):
    """Where an operand goes in the text."""

    operand: int
    spec: str  # for each element, or with `as_text` for the whole
    as_text: bool = False

    def filled(self, array: Array) -> str:
        array = array.astype(arithmetic(array.dtype), copy=False)
        if self.as_text or not self.spec:
            return format(str(array), self.spec)
        return np.array2string(array, formatter={"all": self._element})

    def _element(self, element: Any) -> str:
        """Without a precision, a float32 has the fewest digits that tell it apart, not those of a Python float."""
        is_shortened = isinstance(element, np.floating) and "." not in self.spec
        return format(float(str(element)) if is_shortened else element.item(), self.spec)


@record
class Print(MapsSomeResults, Interpreted):
    """Prints once for each position along the first `mapped_axes` axes, which all of its operands share."""

    name = "print"
    is_effect = True
    pieces: tuple[str | Blank, ...] = field(repr=False)
    mapped_axes: int = 0

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(BOOL, ())

    def reference(self, *arrays: Array) -> Array:
        for row in np.ndindex(arrays[0].shape[: self.mapped_axes] if arrays else ()):
            texts = [p if isinstance(p, str) else p.filled(arrays[p.operand][(*row, ...)]) for p in self.pieces]
            print("".join(texts) + "\n", end="", flush=True)  # in one write, so that threads keep their lines whole
        return np.zeros((), BOOL)

    def interpret(self, *operands: Value) -> Sequence[Value]:
        return [constant(self.reference(*[operand.stored().peek() for operand in operands]))]

    def batch_some(
        self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent
    ) -> tuple[Sequence[Value], list[bool]]:
        return emit(replace(self, mapped_axes=self.mapped_axes + 1), *map_all(operands, mapped, size)), [False]
