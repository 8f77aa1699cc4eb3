"""The ways to write a contraction of two tensors."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from einloom._ir.extents import Extent
from einloom._ir.value import Value
from einloom._ops import contraction, shapes
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.alignment import require_alike, require_same_extent
from einloom._tensor.values.axes import axes_of, axis_of
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.matmul import Labelled, drop_stretched, matrix_product
from einloom._tensor.values.naming import names_of
from einloom._tensor.values.operands import dtype_error, shape_error, show, value_of, values_of
from einloom._tensor.values.precision import current_precision
from einloom._tensor.values.shaping import common_shape


def matmul(x1: Operand, x2: Operand) -> Tensor:
    """The matrix product, with NumPy's broadcasting on every batch axis."""
    return Tensor(matrix_product(x1, x2))


def contract(x: Operand, w: Operand, axis: Axis | Sequence[Axis]) -> Tensor:
    """Multiply and sum over the named axes. The result has the other shared names, then x's, then w's."""
    return contract_by_name(x, w, axis, precision=None)


def contract_by_name(x: Operand, w: Operand, axis: Axis | Sequence[Axis], precision: contraction.Precision) -> Tensor:
    a, b = value_of(x), value_of(w)
    left, right = names_of("contract", a), names_of("contract", b)
    summed = [left[number] for number in axes_of("contract", a, axis)]
    operation = "contract over " + ", ".join(f'"{name}"' for name in summed)
    for name in summed:
        if name not in right:
            raise shape_error(f'{operation}: {show(b, "w")} has no axis "{name}" to pair with {show(a, "x")}')
    shared = [name for name in left if name in right]
    for name in shared:
        require_same_extent(operation, name, a, b)
    result = [name for name in dict.fromkeys([*shared, *left, *right]) if name not in summed]
    return Tensor(contraction.contract_as_typed(a, left, b, right, result, precision or current_precision()))


def dot_general(a: Operand, b: Operand, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes] = ((), ())) -> Tensor:
    """XLA's general product. The result has the batch axes, then a's others, then b's."""
    left, right = values_of(a, b)
    return _general_product("dot_general", left, right, contract, batch)


@explains_keywords
def tensordot(x1: Operand, x2: Operand, axes: int | tuple[Axes, Axes] = 2) -> Tensor:
    """Sum over the last `axes` axes of x1 and the first of x2, or over a pair of lists of axes."""
    a, b = values_of(x1, x2)
    if isinstance(axes, tuple | list) and len(axes) == 2:
        return _general_product("tensordot", a, b, (axes[0], axes[1]), ((), ()))
    if not isinstance(axes, int | np.integer):
        raise dtype_error(f"tensordot: axes must be a number, or a pair of the axes of x1 and of x2, not {axes!r}")
    if not 0 <= axes <= min(a.rank, b.rank):
        raise shape_error(f"tensordot: {show(a, 'x1')} and {show(b, 'x2')} do not have {axes} axes to sum over")
    return _general_product("tensordot", a, b, (list(range(-axes, 0)), list(range(axes))), ((), ()))


@explains_keywords
def vecdot(x1: Operand, x2: Operand, *, axis: Axis = -1) -> Tensor:
    """The sum of products along `axis`. The other axes broadcast, or go by name as in `contract`."""
    a, b = values_of(x1, x2)
    require_alike("vecdot", [a, b])
    summed = axis_of("vecdot", a, axis), axis_of("vecdot", b, axis)
    if a.names and b.names:
        if a.names[summed[0]] != b.names[summed[1]]:
            raise shape_error(f"vecdot: axis {axis} of {show(a, 'x1')} and of {show(b, 'x2')} differ; give a name")
        return contract(Tensor(a), Tensor(b), a.names[summed[0]])
    a, b = [shapes.move_axis(x, along, x.rank - 1) for x, along in zip((a, b), summed)]
    if a.shape[-1] != b.shape[-1]:
        raise shape_error(f"vecdot: the vectors along axis {axis} differ in length ({a.shape[-1]} vs {b.shape[-1]})")
    shape = common_shape("vecdot", [a.shape, b.shape])
    labels, extents = tuple(range(len(shape))), dict[Hashable, Extent](enumerate(shape))
    left, right = [drop_stretched(Labelled(x, labels[-x.rank :]), extents) for x in (a, b)]
    return Tensor(contraction.contract_as_typed(*left, *right, labels[:-1], current_precision()))


def _general_product(
    operation: str, x: Value, y: Value, contract: tuple[Axes, Axes], batch: tuple[Axes, Axes]
) -> Tensor:
    left: list[Hashable] = [("a", axis) for axis in range(x.rank)]
    right: list[Hashable] = [("b", axis) for axis in range(y.rank)]
    free, paired = {*left, *right}, {}
    for role, (of_a, of_b) in (("batch", batch), ("contract", contract)):
        own, other = axes_of(operation, x, of_a), axes_of(operation, y, of_b)
        if [x.shape[axis] for axis in own] != [y.shape[axis] for axis in other]:
            raise shape_error(f"{operation}: {show(x, 'a')} and {show(y, 'b')} disagree on {role}={(of_a, of_b)}")
        paired[role] = [left[axis] for axis in own]
        for i, j in zip(own, other):
            if not {left[i], right[j]} <= free:
                raise shape_error(f"{operation}: contract={contract} and batch={batch} share an axis")
            free -= {left[i], right[j]}
            right[j] = left[i]
    result = [*paired["batch"], *[label for label in left + right if label in free]]
    return Tensor(contraction.contract_as_typed(x, left, y, right, result, current_precision()))
