"""From ids to rows of zeros with a single one."""

from __future__ import annotations

from einloom._ir.builder import emit_one
from einloom._ir.extents import lower_bound
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._storage.dtypes import INT64
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import as_names
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.dynamic import as_extent
from einloom._tensor.values.operands import index_value, shape_error, show


@explains_keywords
def one_hot(ids: Operand, classes: int, *, axis: str | None = None) -> Tensor:
    """An int64 tensor with a new last axis of `classes`. For named ids, `axis` is its name."""
    value, count = index_value("one_hot", ids), as_extent(classes)
    if lower_bound(count) < 0:
        raise argument_error(f"one_hot: classes cannot be negative, but is {classes}; shapes never depend on the ids")
    if value.names is not None and axis is None:
        raise shape_error(f'one_hot: {show(value, "ids")} is named, so the new axis needs a name, as in axis="class"')
    if value.names is None and value.rank and axis is not None:
        raise shape_error(
            f"one_hot: {show(value, 'ids')} is unnamed, so leave out axis={axis!r}; the new axis goes last"
        )
    shape = (*value.shape, count)
    names = None if axis is None else as_names("one_hot", (*(value.names or ()), axis), shape)
    checked = emit_one(ew.CheckIndex(0, count - 1, 0, "an id of one_hot"), value)
    repeated = shapes.broadcast(checked, shape, range(value.rank), names)
    return Tensor(ew.cast(ew.equal(repeated, shapes.iota(shape, value.rank, names)), INT64))
