"""Rotary position embeddings."""

from __future__ import annotations

from einloom._ir.builder import emit_one
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.layers import Rope
from einloom._storage import dtypes
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.alignment import fit, require_alike
from einloom._tensor.values.axes import axis_of
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.operands import (
    float_value,
    shape_error,
    show,
)
from einloom.nn._normalising import LAST, given_axis


def rope(x: Operand, cos: Operand, sin: Operand, interleaved: bool = False, axis: Axis = LAST) -> Tensor:
    """Rotate the first features along `axis` in pairs: neighbours if `interleaved`, else half the span apart."""
    value, tables = float_value(x), [float_value(cos), float_value(sin)]
    require_alike("rope", [value, *tables])
    along, last = axis_of("rope", value, given_axis("rope", value, axis)), value.rank - 1
    place = value.names[along] if value.names else along - value.rank
    half = tables[0].shape[axis_of("rope's cos", tables[0], place)]
    rest = value.shape[along] - 2 * half
    if tables[1].shape[axis_of("rope's sin", tables[1], place)] != half or not isinstance(rest, int) or rest < 0:
        raise shape_error(
            f"rope: {show(tables[0], 'cos')} and {show(tables[1], 'sin')} need the same number of entries "
            f"along axis {axis!r}, at most half as many as {show(value, 'x')}"
        )
    dtype = dtypes.promote(value.dtype, dtypes.promote(tables[0].dtype, tables[1].dtype))
    wide = dtypes.arithmetic(dtype)
    halved = shapes.with_extent(value.type, along, half)
    tables = [shapes.move_axis(fit("rope", ew.cast(table, wide), halved), along, last) for table in tables]
    features = shapes.move_axis(ew.cast(value, wide), along, last)
    result = emit_one(Rope(bool(interleaved)), shapes.narrow(features, last, 0, 2 * half), *tables)
    if rest:
        result = shapes.concat([result, shapes.narrow(features, last, 2 * half, rest)], last)
    return Tensor(ew.cast(shapes.move_axis(result, last, along), dtype))
