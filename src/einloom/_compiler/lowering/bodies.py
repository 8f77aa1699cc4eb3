"""From the nodes of a group to the body of its kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from einloom._compiler.lowering.access import Access, Uniform, at_index_0, merged
from einloom._compiler.lowering.fusion import Group
from einloom._compiler.lowering.layouts import Packing
from einloom._compiler.lowering.nodes import Copy, Node, Product
from einloom._compiler.lowering.sinking import elementwise_reads
from einloom._compiler.lowering.steps import StepArguments
from einloom._compiler.lowering.terms import (
    Applied,
    Body,
    CheckedIndex,
    Constant,
    Converted,
    Indexed,
    Load,
    Lookup,
    Position,
    ProductResult,
    Reduction,
    Ref,
    Store,
    Term,
)
from einloom._ops.elementwise import Cast, CheckIndex
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.reducing import Reduce
from einloom._ops.rules import other_axes


class Walked(NamedTuple):
    """An access of the body, with an axis for each of the group's."""

    access: Access
    per_row: bool


class BodyWriter:
    """`runs` lists the group's axes in each loop of the kernel."""

    def __init__(
        self, group: Group, packing: Packing, arguments: StepArguments, runs: Sequence[Sequence[int]] = ()
    ) -> None:
        self._group, self._packing, self._arguments, self._runs = group, packing, arguments, runs
        self._terms: list[Term] = []
        self._numbers: dict[Term, int] = {}
        self._products = 0
        self._computed: dict[object, int] = {}  # the term that holds each buffer made inside the kernel
        self.walked: list[Walked] = []

    def write(self) -> Body:
        stores = []
        for node in self._group.nodes:
            primitive, written, per_row = node.primitive, node.writes[0], node in self._group.per_row
            reads_per_row = per_row and not isinstance(primitive, Reduce)
            operands = tuple(self._operand(access, reads_per_row) for access in elementwise_reads(node))
            if isinstance(primitive, Scatter):
                target, indexed = self._indexed(written, node.reads[1], primitive.axis, per_row=False)
                stores.append(Store(operands[0], target, indexed=indexed, combine=primitive.combine))
                continue
            term = self._result(node, operands, per_row)
            if written.is_whole():
                self._computed[written.source] = term
            if written.buffer in self._group.stored:
                stores.append(Store(term, self._ref(written, per_row), per_row))
        return Body(tuple(self._terms), tuple(stores))

    def _add(self, term: Term) -> int:
        """Equal terms are one."""
        number = self._numbers.setdefault(term, len(self._terms))
        if number == len(self._terms):
            self._terms.append(term)
        return number

    def _result(self, node: Node, operands: tuple[int, ...], per_row: bool) -> int:
        primitive, dtype = node.primitive, node.writes[0].dtype
        match primitive:
            case Copy():
                return operands[0]
            case Gather():
                return self._add(Converted(dtype, self._lookup(node, primitive.axis, per_row), per_row))
            case Product():
                self._products += 1
                return self._add(ProductResult(dtype, self._products - 1, per_row))
            case Reduce():
                return self._add(Reduction(dtype, operands[0], primitive.kind, per_row))
            case Cast():
                return self._add(Converted(dtype, operands[0], per_row))
            case CheckIndex():
                low, high, wrap = self._arguments.sizes((primitive.low, primitive.high, primitive.wrap))
                check = self._arguments.add(primitive)
                return self._add(CheckedIndex(dtype, operands[0], low, high, wrap, check, per_row))
        return self._add(Applied(dtype, operands, per_row, primitive.name))

    def _operand(self, access: Access, per_row: bool) -> int:
        source = access.source
        if source is None:
            offset = self._arguments.offset(access.offset)
            strides = self._arguments.sizes(self._in_loops(access, per_row).strides)
            return self._add(Position(access.dtype, offset, strides, per_row))
        if source in self._computed:
            term = self._computed[source]
            per_row = self._terms[term].per_row
        elif isinstance(source, Uniform):
            term = self._add(Constant(source.dtype, source.bits, per_row))
        else:
            term = self._add(Load(source.dtype, self._ref(access, per_row), per_row))
        return term if source.dtype == access.dtype else self._add(Converted(access.dtype, term, per_row))

    def _lookup(self, node: Node, axis: int, per_row: bool) -> int:
        table, indices = node.reads
        paneled = self._packing.read(node, 0)
        if paneled is None:
            start, indexed = self._indexed(table, indices, axis, per_row)
        else:
            start, indexed = self._indexed(paneled.access, indices, axis, per_row)
            indexed = indexed._replace(panel_width=paneled.width)
        return self._add(Lookup(table.buffer.dtype, start, indexed, per_row))

    def _indexed(self, table: Access, indices: Access, axis: int, per_row: bool) -> tuple[Ref, Indexed]:
        """Where index 0 is for each position of the loops, and how an index moves that."""
        start = at_index_0(table, indices, axis)
        extent, stride = self._arguments.sizes((table.shape[axis], table.strides[axis]))
        return self._ref(start, per_row), Indexed(self._ref(indices, per_row), extent, stride)

    def _ref(self, access: Access, per_row: bool) -> Ref:
        return self._arguments.ref(self._in_loops(access, per_row))

    def _in_loops(self, access: Access, per_row: bool) -> Access:
        """`access` with one stride for each loop of the kernel."""
        shape = self._group.shape
        assert shape is not None
        if per_row:
            access = access.broadcast(shape, other_axes(len(shape), self._group.reduced))
        self.walked.append(Walked(access, per_row))
        return merged(access, self._runs)
