"""Branches and loops under `vmap`, where some rows take part and others do not.

All rows compute, and a select keeps what counts. But on a row that should not be there, a body might index out of
range, never end, or put NaN into a gradient that rows share. So such a row borrows the operands of one that takes
part, and does nothing that this one does not do anyway. Only what calls back into Python has to go row by row.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

from einloom._control.collectives import Collective
from einloom._control.custom import CustomOp
from einloom._control.scan import Scan
from einloom._ir.builder import build, emit, emit_one
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.primitive import Primitive
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops.indexing import Gather
from einloom._ops.reductions import reduce
from einloom._ops.shapes import broadcast, iota, map_all
from einloom._passes.batch import one_row


def calls_python(body: Graph) -> bool:
    return body.has_effects or any(isinstance(primitive, CustomOp | Collective) for primitive in body.primitives())


def row_by_row(
    primitive: Primitive, operands: Sequence[Value], mapped: Sequence[bool], size: Extent
) -> Sequence[Value]:
    wholes, rows = [x for x, flag in zip(operands, mapped) if not flag], list(compress(operands, mapped))

    def one(*values: Value) -> Sequence[Value]:
        whole, row = iter(values[: len(wholes)]), iter(values[len(wholes) :])
        return emit(primitive, *[next(row if flag else whole) for flag in mapped])

    body = build(one, [*types_of(wholes), *map(one_row, types_of(rows))])
    return emit(Scan(body, size, 0, len(wholes)), *wholes, *rows)


def any_row(taking_part: Value) -> Value:
    return reduce("max", taking_part, [0])


def select_rows(taking_part: Value, a: Value, b: Value) -> Value:
    return a if a is b else ew.select(broadcast(taking_part, a.shape, [0]), a, b)


def with_stand_ins(taking_part: Value, operands: Sequence[Value], mapped: Sequence[bool]) -> list[Value]:
    """The operands, with the first row that takes part in place of each that does not. There must be one."""
    (size,) = taking_part.shape
    first = reduce("min", ew.select(taking_part, iota((size,), 0), size - 1), [0])

    def filled(x: Value) -> Value:
        stand_in = emit_one(Gather(0), x, broadcast(first, x.shape[1:], ()))
        return select_rows(taking_part, x, map_all([stand_in], [False], size)[0])

    return [filled(x) if flag else x for x, flag in zip(operands, mapped)]
