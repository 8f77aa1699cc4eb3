"""Counter-based random numbers: an element's draw depends on the key and its position alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom._ir.extents import Shape, product
from einloom._ir.types import Names
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._storage.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType, as_dtype
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.operands import (
    as_names,
    as_shape,
    axis_of,
    dtype_error,
    float_value,
    index_value,
    shape_error,
    show,
    value_of,
)

# Keys are split with counters from the top of the range, so that no key equals a draw from its parent.
_SPLIT_COUNTERS = -(2**63)
_FRACTION_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}


def _bits(key: Operand, shape: Shape, names: Names, first: int = 0) -> Value:
    value = value_of(key)
    if value.dtype != INT64 or value.rank or isinstance(key, int):
        raise dtype_error(f"expected one key from el.random.key(seed) or el.random.split, but got {value.type}")
    counters = shapes.reshape(shapes.iota((product(shape),), 0), shape, names)
    return ew.random_bits(shapes.broadcast(value, shape, (), names), ew.add(counters, first) if first else counters)


def _fraction(bits: Value, count: int, dtype: DType, shift: int = 0, centre: float = 0) -> Value:
    """`count` of the bits as a number in [0, 1), exactly."""
    field = ew.cast(ew.bitwise_and(bits, (2**count - 1) << shift), dtype)
    return ew.multiply(ew.add(field, centre * 2.0**shift) if centre else field, 2.0 ** -(count + shift))


def _layout(operation: str, shape: Any, names: Any, dtype: Any) -> tuple[Shape, Names, DType]:
    extents, resolved = as_shape(operation, shape), as_dtype(dtype)
    if resolved not in FLOATS:
        raise dtype_error(f"{operation} draws floats, not {resolved}")
    return extents, as_names(operation, names, extents), resolved


def key(seed: int | Tensor) -> Tensor:
    """A key, which is an int64 scalar. Seeds count modulo 2**64."""
    value = index_value("random.key", (seed + 2**63) % 2**64 - 2**63 if isinstance(seed, int) else seed)
    if value.rank:
        raise shape_error(f"random.key needs a scalar seed, not {show(value)}")
    return Tensor(value)


def split(key: Tensor, num: int = 2) -> Tensor:
    """`num` independent keys, along the only axis of the result."""
    return Tensor(_bits(key, as_shape("random.split", [num]), None, _SPLIT_COUNTERS))


def uniform(
    key: Tensor, shape: Any = (), names: str | Sequence[str] | None = None, *, dtype: Any = "float32"
) -> Tensor:
    """Uniform on [0, 1)."""
    extents, labels, resolved = _layout("random.uniform", shape, names, dtype)
    wide = FLOAT64 if resolved == FLOAT64 else FLOAT32
    return Tensor(ew.cast(_fraction(_bits(key, extents, labels), _FRACTION_BITS[resolved.name], wide), resolved))


def normal(key: Tensor, shape: Any = (), names: str | Sequence[str] | None = None, *, dtype: Any = "float32") -> Tensor:
    """Standard normal, by the Box-Muller transform."""
    extents, labels, resolved = _layout("random.normal", shape, names, dtype)
    bits, wide = _bits(key, extents, labels), FLOAT64 if resolved == FLOAT64 else FLOAT32
    radius = ew.sqrt(ew.multiply(ew.log(_fraction(bits, 38, wide, shift=24, centre=0.5)), -2))
    angle = ew.multiply(_fraction(bits, 24, wide), 2 * math.pi)
    return Tensor(ew.cast(ew.multiply(radius, ew.cos(angle)), resolved))


def categorical(key: Tensor, logits: Operand, axis: Axis = -1) -> Tensor:
    """One index along `axis` for each row, with probability `softmax(logits)`."""
    value = ew.widen(float_value(logits))
    along = axis_of("random.categorical", value, axis)
    if value.shape[along] == 0:
        raise shape_error(f"random.categorical: {show(value, 'logits')} has nothing to choose from")
    # The Gumbel-max trick. The winners come from fractions near 0, where floats are finest, and never from 1.
    fraction = _fraction(_bits(key, value.shape, value.names), 48, value.dtype, centre=0.5)
    waiting = ew.negative(ew.log1p(ew.negative(ew.minimum(fraction, 1 - float(np.finfo(value.dtype).epsneg)))))
    return Tensor(reductions.argmax(ew.subtract(value, ew.log(waiting)), along))
