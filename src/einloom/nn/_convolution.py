"""Convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom._ir.builder import emit_one
from einloom._ir.extents import Extent, exact_quotient, upper_bound
from einloom._ir.types import distinct_names
from einloom._ir.value import Value
from einloom._ops import shapes
from einloom._ops.convolution import Convolution, Sliding
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.dynamic import static_extent
from einloom._tensor.values.operands import shape_error, show, value_of
from einloom._tensor.values.precision import current_precision
from einloom.nn._sliding import checked_at_run_time, per_axis, places_of, whole, whole_per_axis


@explains_keywords
def conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: int = 1,
    padding: str | int | tuple[int, ...] = 0,
    groups: int = 1,
    dilation: int = 1,
) -> Tensor:
    """`x` is NLC and `weight` OIK, by position. `padding` may be `(before, after)`. Names go as in `conv2d`."""
    is_two_sides = isinstance(padding, tuple | list) and len(padding) != 1
    return _convolve("conv1d", x, weight, bias, stride, [padding] if is_two_sides else padding, groups, dilation)


@explains_keywords
def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: int | tuple[int, int] = 1,
    padding: str | int | tuple[int | tuple[int, int], int | tuple[int, int]] = 0,
    groups: int = 1,
    dilation: int | tuple[int, int] = 1,
) -> Tensor:
    """`x` is NHWC and `weight` OIHW, by position. If both are named, the result's channels take the weight's name."""
    return _convolve("conv2d", x, weight, bias, stride, padding, groups, dilation)


def _convolve(
    operation: str, x: Operand, weight: Operand, bias: Operand, stride: Any, padding: Any, groups: Any, dilation: Any
) -> Tensor:
    inputs, kernel = value_of(x), value_of(weight)
    strides = whole_per_axis(operation, "stride", stride, 1)
    dilations = whole_per_axis(operation, "dilation", dilation, 1)
    slidings = tuple(map(Sliding, strides, dilations))
    if isinstance(padding, str):
        padding = _named_padding(operation, padding, kernel, slidings)
    sides = tuple(_sides(operation, added) for added in per_axis(operation, "padding", padding))
    primitive = Convolution(slidings, sides, whole(operation, "groups", groups, 1), current_precision())
    _check_shapes(operation, inputs, kernel, primitive)
    convolved = emit_one(primitive, inputs, kernel)
    for length, span in _lengths_and_spans(inputs, kernel, primitive):
        convolved = checked_at_run_time(operation, convolved, length, span)
    result = Tensor(convolved)
    if bias is not None:
        offsets = value_of(bias)
        if offsets.shape != kernel.shape[:1]:
            raise shape_error(
                f"{operation}: {show(offsets, 'bias')} needs one entry per output of {show(kernel, 'weight')}"
            )
        result = result + Tensor(offsets).unnamed()
    if inputs.names is None:
        return result
    names = distinct_names((*inputs.names[:-1], kernel.names[0] if kernel.names else inputs.names[-1]))
    return Tensor(shapes.rename(result._value, names))


def _named_padding(operation: str, name: str, weight: Value, slidings: Sequence[Sliding]) -> Any:
    """As in PyTorch, "same" is for a stride of 1, and an odd zero goes after."""
    if name not in ("same", "valid"):
        raise argument_error(f'{operation}: padding must be "same", "valid" or numbers, not {name!r}')
    if name == "valid" or weight.rank != len(slidings) + 2 or 0 in weight.shape:  # a wrong weight is refused later
        return 0
    if any(sliding.stride != 1 for sliding in slidings):
        raise argument_error(f'{operation}: padding="same" needs a stride of 1; give (before, after) for each axis')
    totals = [static_extent(sliding.span(width)) - 1 for sliding, width in zip(slidings, weight.shape[2:])]
    return [(total // 2, total - total // 2) for total in totals]


def _sides(operation: str, given: Any) -> tuple[int, int]:
    if isinstance(given, str) or (isinstance(given, tuple | list) and len(given) != 2):
        raise argument_error(f"{operation}: an axis's padding must be an int or (before, after), not {given!r}")
    before, after = given if isinstance(given, tuple | list) else (given, given)
    return whole(operation, "padding", before, 0), whole(operation, "padding", after, 0)


def _check_shapes(operation: str, x: Value, weight: Value, primitive: Convolution) -> None:
    both, groups = f"{show(x, 'x')} and {show(weight, 'weight')}", primitive.groups
    rank, places = len(primitive.slidings) + 2, ", ".join(places_of(operation))
    if x.rank != rank or weight.rank != rank or x.shape[-1] != weight.shape[1] * groups:
        per_group = "in" if groups == 1 else f"in / {groups}"
        raise shape_error(f"{operation}: {both} must be [batch, {places}, in] and [out, {per_group}, {places}]")
    if exact_quotient(weight.shape[0], groups) is None:
        raise shape_error(f"{operation}: the outputs of {show(weight, 'weight')} do not divide into {groups} groups")
    too_short = any(upper_bound(length - span) < 0 for length, span in _lengths_and_spans(x, weight, primitive))
    if too_short or 0 in weight.shape[2:]:
        raise shape_error(f"{operation}: with {both}, the kernel does not fit in the padded input")


def _lengths_and_spans(x: Value, weight: Value, primitive: Convolution) -> list[tuple[Extent, Extent]]:
    """Along each axis: of the padded input, and of the dilated kernel."""
    axes = zip(x.shape[1:], weight.shape[2:], primitive.padding, primitive.slidings)
    return [(length + sum(sides), sliding.span(width)) for length, width, sides, sliding in axes]
