"""Softmax, norms and the cross-entropy loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einloom._ir.builder import emit_one
from einloom._ir.primitive import Primitive
from einloom._ir.types import select_axes
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.layers import Normalize
from einloom._ops.reductions import reduce_sum
from einloom._ops.softmax import CrossEntropy, LogSoftmax, LogSumExp, Softmax
from einloom._storage import dtypes
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.alignment import fit
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import axes_of, axis_of
from einloom._tensor.values.bare import Axes, Axis, Operand
from einloom._tensor.values.operands import float_value, index_value, shape_error, show, value_of
from einloom._tensor.values.positions import describe_axis


class _DefaultAxis(int):
    """The -1 of a signature, which can be told from a -1 that the caller wrote."""


LAST = _DefaultAxis(-1)


def given_axis(operation: str, x: Value, axis: Any) -> Any:
    if axis is LAST and x.names is not None:
        raise shape_error(f'{operation}: say which axis of {show(x, "x")} is meant, as in axis="{x.names[-1]}"')
    return axis


def _over_axes(composite: Callable[[tuple[int, ...]], Primitive], operation: str, x: Operand, axis: Axes) -> Tensor:
    value = float_value(x)
    axes = tuple(sorted(axes_of(operation, value, given_axis(operation, value, axis))))
    return Tensor(ew.cast(emit_one(composite(axes), ew.widen(value)), value.dtype))


@explains_keywords
def softmax(x: Operand, axis: Axes = LAST) -> Tensor:
    return _over_axes(Softmax, "softmax", x, axis)


@explains_keywords
def log_softmax(x: Operand, axis: Axes = LAST) -> Tensor:
    return _over_axes(LogSoftmax, "log_softmax", x, axis)


@explains_keywords
def logsumexp(x: Operand, axis: Axes = LAST) -> Tensor:
    return _over_axes(LogSumExp, "logsumexp", x, axis)


def _norm(operation: str, x: Operand, weight: Operand, bias: Operand, axis: Axes, eps: float) -> Tensor:
    value = float_value(x)
    axes = tuple(sorted(axes_of(operation, value, given_axis(operation, value, axis))))
    affine = [(combine, value_of(p)) for combine, p in ((ew.multiply, weight), (ew.add, bias)) if p is not None]
    dtype = value.dtype
    for _, parameter in affine:
        dtype = dtypes.promote(dtype, parameter.dtype) if parameter.rank else dtype
    wide = ew.cast(value, dtypes.arithmetic(dtype))
    result = emit_one(Normalize(axes, float(eps), centred=operation == "layer_norm"), wide)
    for combine, parameter in affine:
        parameter = ew.cast(parameter, wide.dtype)
        if value.names is None and parameter.names is None and parameter.rank == len(axes):
            # Unnamed parameters lie along the normalised axes, wherever those are.
            parameter = fit(operation, parameter, select_axes(value.type, axes))
            result = combine(result, shapes.broadcast(parameter, value.shape, axes))
        else:
            result = combine(result, fit(operation, parameter, value.type))
    return Tensor(ew.cast(result, dtype))


@explains_keywords
def layer_norm(x: Operand, weight: Operand, bias: Operand, axis: Axes = LAST, eps: float = 1e-5) -> Tensor:
    """`weight` and `bias` may be None."""
    return _norm("layer_norm", x, weight, bias, axis, eps)


@explains_keywords
def rms_norm(x: Operand, weight: Operand, bias: Operand = None, axis: Axes = LAST, eps: float = 1e-6) -> Tensor:
    return _norm("rms_norm", x, weight, bias, axis, eps)


@explains_keywords
def cross_entropy(
    logits: Operand, targets: Operand, axis: Axis = LAST, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The loss for integer targets. "mean" divides by the targets that count, and gives 0 if there are none."""
    if reduction not in ("mean", "sum", "none"):
        raise argument_error(f'cross_entropy: reduction must be "mean", "sum" or "none", not {reduction!r}')
    value, labels = float_value(logits), index_value("cross_entropy", targets)
    classes = axis_of("cross_entropy", value, given_axis("cross_entropy", value, axis))
    rows = shapes.move_axis(ew.widen(value), classes, value.rank - 1)
    per_row = select_axes(rows.type, range(rows.rank - 1))
    if labels.rank != len(per_row.shape) or (labels.names is None and labels.shape != per_row.shape):
        raise shape_error(f"cross_entropy: {show(value, 'logits')} needs targets {show(per_row)}, not {show(labels)}")
    labels = fit("cross_entropy", labels, per_row)
    counted = ew.not_equal(labels, ignore_index)
    subject = f"a cross_entropy target along {describe_axis(value, classes)}"
    labels = emit_one(ew.CheckIndex(0, value.shape[classes] - 1, 0, subject), ew.select(counted, labels, 0))
    loss = ew.select(counted, emit_one(CrossEntropy(), rows, labels), 0)
    if reduction != "none":
        loss = reduce_sum(loss, range(loss.rank))
    if reduction == "mean":
        loss = ew.divide(loss, ew.maximum(reduce_sum(ew.cast(counted, loss.dtype), range(counted.rank)), 1))
    return Tensor(ew.cast(loss, value.dtype))
