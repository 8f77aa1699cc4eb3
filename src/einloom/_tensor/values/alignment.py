"""Bringing values to one shape: by their names, or else as NumPy broadcasts."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._errors import ShapeError
from einloom._ir.extents import Shape
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops.shapes import broadcast_in_any_order, stretch, stretched_shape
from einloom._tensor.values.operands import shape_error, show


def require_same_extent(operation: str, name: str, a: Value | TensorType, b: Value | TensorType) -> None:
    left, right = [x.shape[(x.names or ()).index(name)] for x in (a, b)]
    if left != right:
        hint = "; a named axis of extent 1 does not stretch, so drop it or use expand" if 1 in (left, right) else ""
        raise shape_error(f'{operation}: {show(a)} and {show(b)} disagree on "{name}" ({left} vs {right}){hint}')


def _mixed(operation: str, a: Value | TensorType, b: Value | TensorType) -> ShapeError:
    return shape_error(
        f"{operation}: {show(a)} and {show(b)} mix named and unnamed axes; use .named(...) or .unnamed() on one"
    )


def require_alike(operation: str, values: Sequence[Value]) -> None:
    """All named or all unnamed, scalars aside."""
    shaped = [x for x in values if x.rank]
    for x in shaped:
        if (x.names is None) != (shaped[0].names is None):
            raise _mixed(operation, shaped[0], x)


def _numpy_shape(operation: str, values: Sequence[Value]) -> Shape:
    if (shape := stretched_shape([x.shape for x in values])) is None:
        listed = " and ".join(map(show, values))
        raise shape_error(f"{operation}: the shapes {listed} do not broadcast; extents must be equal or 1")
    return shape


def fit(operation: str, x: Value, target: TensorType) -> Value:
    """Broadcast `x` to the axes of `target`: by name if they are named, else as NumPy does."""
    if x.shape == target.shape and x.names == target.names:
        return x
    if x.rank and target.shape and (x.names is None) != (target.names is None):
        raise _mixed(operation, target, x)
    if x.names is None or target.names is None:
        trailing = target.shape[len(target.shape) - x.rank :]
        if x.rank > len(target.shape) or any(own not in (1, wanted) for own, wanted in zip(x.shape, trailing)):
            raise shape_error(f"{operation}: {show(x)} does not broadcast to {show(target)}")
        return stretch(x, target.shape, target.names)
    for name, extent in zip(x.names, x.shape):
        if name not in target.names:
            raise shape_error(
                f'{operation}: {show(target)} lacks the axis "{name}" of {show(x)}; '
                f"if an outer product is meant, add it with .expand({name}={extent})"
            )
        require_same_extent(operation, name, target, x)
    return broadcast_in_any_order(x, target.shape, [target.names.index(name) for name in x.names], target.names)


def align(operation: str, values: Sequence[Value]) -> list[Value]:
    """Give all values one shape. Among named ones, the first that has the most axes sets the order."""
    require_alike(operation, values)
    target = max(values, key=lambda x: x.rank).type
    if target.names is None:
        target = TensorType(target.dtype, _numpy_shape(operation, values))
    return [fit(operation, x, target) for x in values]
