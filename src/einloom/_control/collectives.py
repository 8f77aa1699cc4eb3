"""The collectives that a program asks for itself, over a group of ranks. Each rank gives tensors of its own.

A `Collective` goes through the transforms. It is an effect, so every rank runs all of them, in the order in which they
were written, whatever it does with their results. Compiling packs its small tensors together and leaves a `Transfer`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import field, replace
from itertools import compress

from einloom._ir.builder import emit
from einloom._ir.extents import Extent, product, static_shape
from einloom._ir.graph import Graph, Operation, with_bodies
from einloom._ir.primitive import Composite, Labels, Operands, Tangents
from einloom._ir.types import TensorType, with_encoding
from einloom._ir.value import Value
from einloom._ops.shapes import Split, concat, move_axis, reshape
from einloom._ops.transfers import Transfer, TransferKind
from einloom._passes.backward import Separable
from einloom._passes.batch import MapsSomeResults
from einloom._records import record
from einloom._storage.dtypes import DType

_LARGEST_PACKED = 1 << 16  # elements; beyond this, copying a tensor costs more than a message of its own
_TRANSPOSES: dict[TransferKind, TransferKind] = {"sum": "sum", "gather": "scatter", "scatter": "gather"}


@record
class Collective(Separable, MapsSomeResults, Composite):
    """Each result has the type of its operand. `TransferKind` says what it holds."""

    name = "collective"
    foldable = False
    kind: TransferKind
    group: int
    ranks: int  # in that group
    # Ranks compare these two before they send anything. The second has a line for each operand.
    purpose: str = field(repr=False)
    leaves: tuple[str, ...] = field(repr=False)
    place: int = field(repr=False)  # among the collectives of the function that was traced
    is_effect: bool = field(default=True, repr=False)

    def infer(self, *operands: TensorType) -> list[TensorType]:
        return [with_encoding(operand, None) for operand in operands]

    def labels(self, *operands: TensorType) -> Labels:
        own = [[(i, axis) for axis in range(len(operand.shape))] for i, operand in enumerate(operands)]
        return Labels(own, own)

    def without_effect(self) -> Collective:
        """A second copy of a graph may well need the results, and then it has to ask the other ranks again."""
        return replace(self, purpose=f"{self.purpose} again", is_effect=False)

    def on_some(self, operands: Tangents) -> Tangents:
        """Emit it for those that are not None."""
        given = [operand is not None for operand in operands]
        if not any(given):
            return operands
        results = iter(emit(replace(self, leaves=tuple(compress(self.leaves, given))), *filter(None, operands)))
        return [operand and next(results) for operand in operands]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        derivative = replace(self, purpose=f"the derivative of {self.purpose} (collective {self.place + 1})")
        return emit(self, *operands), derivative.on_some(tangents)

    def separate(self, operands: Sequence[Value], active: Sequence[bool]) -> tuple[Sequence[Value], Sequence[bool]]:
        fixed = self.on_some([None if flag else x for x, flag in zip(operands, active)])
        linear = self.on_some([x if flag else None for x, flag in zip(operands, active)])
        return list(filter(None, (a or b for a, b in zip(fixed, linear)))), active

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        purpose = f"the transpose of {self.purpose.removesuffix(' again')}"
        return replace(self, kind=_TRANSPOSES[self.kind], purpose=purpose, is_effect=True).on_some(cotangents)

    def batch_some(
        self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent
    ) -> tuple[Sequence[Value], list[bool]]:
        def ranks_and_batch_swapped(values: Sequence[Value]) -> list[Value]:
            return [move_axis(x, 0, 1) if flag and self.kind != "sum" else x for x, flag in zip(values, mapped)]

        return ranks_and_batch_swapped(emit(self, *ranks_and_batch_swapped(operands))), list(mapped)

    def decompose(self, *operands: Value) -> Sequence[Value]:
        rows = () if self.kind == "sum" else (self.ranks,)
        packs = _packs(operands)
        lines = [self.purpose, *self.leaves]
        buffers = []
        for pack in packs:
            if len(pack) == 1:  # whose shape the transfer sees for itself, with any dynamic extents filled in
                buffers.append(operands[pack[0]])
                continue
            lines += [f"{self.leaves[i]} of shape {list(operands[i].shape)}" for i in pack]
            flat = [reshape(operands[i], (*rows, product(operands[i].shape[len(rows) :]))) for i in pack]
            buffers.append(concat(flat, len(rows)))

        results: dict[int, Value] = {}
        for pack, buffer in zip(packs, emit(Transfer(self.kind, self.group, "\n".join(lines)), *buffers)):
            sizes = tuple(product(operands[i].shape[len(rows) :]) for i in pack)
            results.update(zip(pack, [buffer] if len(pack) == 1 else emit(Split(len(rows), sizes), buffer)))
        return [reshape(results[i], operand.shape, operand.names) for i, operand in enumerate(operands)]


def _packs(operands: Sequence[Value]) -> list[list[int]]:
    """The positions of those that travel together: the small ones of a dtype, and each other one alone."""
    packs: dict[DType | int, list[int]] = defaultdict(list)
    for position, operand in enumerate(operands):
        shape = static_shape(operand.shape)
        is_small = shape is not None and math.prod(shape) <= _LARGEST_PACKED
        packs[operand.dtype if is_small else position].append(position)
    return list(packs.values())


def has_own_collectives(graph: Graph) -> bool:
    return any(isinstance(primitive, Collective | Transfer) for primitive in graph.primitives())


def with_collectives_fixed(graph: Graph) -> Graph:
    """Every collective that is still needed as an effect, before passes that follow each rank's own shapes."""
    if all(p.is_effect for p in graph.primitives() if isinstance(p, Collective)):
        return graph
    operations = []
    for operation in graph.pruned().operations:
        primitive = with_bodies(operation.primitive, with_collectives_fixed)
        if isinstance(primitive, Collective):
            primitive = replace(primitive, is_effect=True)
        operations.append(Operation(primitive, operation.operands, operation.results, operation.location))
    return Graph(graph.inputs, operations, graph.outputs)
