"""A contraction in which each row names its own matrix."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._ir.builder import emit_one
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.contraction import Precision, blocked_axes
from einloom._ops.grouped import grouped_product
from einloom._storage.dtypes import FLOATS
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.alignment import fit, require_same_extent
from einloom._tensor.values.axes import axes_of, axis_of
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.naming import names_of
from einloom._tensor.values.operands import dtype_error, index_value, shape_error, show, value_of
from einloom._tensor.values.precision import current_precision

_NAME = "grouped_contract"


def grouped_contract(
    x: Operand, w: Operand, groups: Operand, axis: Axis | Sequence[Axis], group_axis: Axis = "expert"
) -> Tensor:
    """Like `contract`, but each row of `x` takes the matrix of `w` that `groups` names along `group_axis`.

    `x` has `axis` and any of the axes of `groups`. The result has the axes of `groups`, then w's others. Only the
    matrices that are named are read. A negative group gives zeros.
    """
    return grouped_contract_by_name(x, w, groups, axis, group_axis, precision=None)


def grouped_contract_by_name(
    x: Operand, w: Operand, groups: Operand, axis: Axis | Sequence[Axis], group_axis: Axis, precision: Precision
) -> Tensor:
    rows, stack, chosen = value_of(x), value_of(w), index_value(_NAME, groups)
    if chosen.rank and chosen.names is None:
        raise shape_error(f"{_NAME} works on axis names, but {show(chosen, 'groups')} has none; add them with .named")
    if stack.dtype not in FLOATS:
        raise dtype_error(f"{_NAME}: {show(stack, 'w')} is not of floats; convert it with astype")
    of_rows = names_of(_NAME, rows)
    depth = [of_rows[number] for number in axes_of(_NAME, rows, axis)]
    stack = shapes.move_axis(stack, axis_of(_NAME, stack, group_axis), 0)
    _check_axes(rows, stack, chosen, depth)

    of_stack = names_of(_NAME, stack)
    summed, precision = sorted(map(of_stack.index, depth)), precision or current_precision()
    if (blocked := blocked_axes(stack, summed)) is not None:
        summed, precision = [*blocked, *(number for number in summed if number not in blocked)], "int8"
    shape = (*chosen.shape, *[stack.shape[number] for number in summed])
    names = (*(chosen.names or ()), *[of_stack[number] for number in summed])
    for_each_group = fit(_NAME, rows, TensorType(rows.dtype, shape, names or None))

    # The message names no tensor, so that products with the same groups share one check.
    check = ew.CheckIndex(-1, stack.shape[0] - 1, 0, f'a group along the axis "{of_stack[0]}"')
    return Tensor(grouped_product(for_each_group, stack, emit_one(check, ew.maximum(chosen, -1)), summed, precision))


def _check_axes(rows: Value, stack: Value, groups: Value, depth: Sequence[str]) -> None:
    """`stack` has its group axis first."""
    of_stack, of_groups = names_of(_NAME, stack), groups.names or ()
    for name in depth:
        if name not in of_stack[1:]:
            raise shape_error(f'{_NAME}: {show(stack, "w")} has no axis "{name}" to pair with {show(rows, "x")}')
        require_same_extent(_NAME, name, rows, stack)
    for name in of_groups:
        if name in of_stack:
            raise shape_error(f'{_NAME}: {show(groups, "groups")} and {show(stack, "w")} both have the axis "{name}"')
    for name in rows.names or ():
        if name in of_groups:
            require_same_extent(_NAME, name, rows, groups)
        elif name not in depth:
            raise shape_error(
                f'{_NAME}: the axis "{name}" of {show(rows, "x")} is neither summed nor in {show(groups, "groups")}; '
                "give it to the groups with .expand"
            )
