"""Convolution."""

from __future__ import annotations

from typing import Any

from einloom._errors import ArgumentError
from einloom._ir.builder import emit_one
from einloom._ir.extents import lower_bound
from einloom._ir.types import distinct_names
from einloom._ops import shapes
from einloom._ops.layers import Conv2d
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.dynamic import as_extent
from einloom._tensor.values.operands import shape_error, show, value_of


def _pair(what: str, given: Any, least: int) -> tuple[int, int]:
    pair = [as_extent(n) for n in (given if isinstance(given, tuple | list) else (given, given))]
    match pair:
        case [int(height), int(width)] if min(height, width) >= least:
            return height, width
    raise ArgumentError(f"conv2d: {what} must be an int or (height, width), at least {least}, not {given!r}")


def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
) -> Tensor:
    """`x` is NHWC and `weight` OIHW, by position. If both are named, the result's channels take the weight's name."""
    images, kernel = value_of(x), value_of(weight)
    both = f"{show(images, 'x')} and {show(kernel, 'weight')}"
    primitive = Conv2d(_pair("stride", stride, 1), _pair("padding", padding, 0))
    if images.rank != 4 or kernel.rank != 4 or images.shape[3] != kernel.shape[1]:
        raise shape_error(f"conv2d: {both} must be [batch, height, width, in] and [out, in, height, width]")
    for extent, width, added in zip(images.shape[1:3], kernel.shape[2:], primitive.padding):
        if lower_bound(extent + 2 * added - width) < 0 or width == 0:
            raise shape_error(f"conv2d: with {both}, the kernel does not fit in the padded image")
    result = Tensor(emit_one(primitive, images, kernel))
    if bias is not None:
        offsets = value_of(bias)
        if offsets.shape != kernel.shape[:1]:
            raise shape_error(f"conv2d: {show(offsets, 'bias')} needs one entry per output of {show(kernel, 'weight')}")
        result = result + Tensor(offsets).unnamed()
    if images.names is None:
        return result
    names = distinct_names((*images.names[:3], kernel.names[0] if kernel.names else images.names[3]))
    return Tensor(shapes.rename(result._value, names))
