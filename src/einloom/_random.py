"""Counter-based random numbers: an element's draw depends on the key and its position alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom._ir.builder import emit_one
from einloom._ir.extents import Extent, Shape, product
from einloom._ir.types import Names
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import reductions, shapes
from einloom._ops.indexing import Gather
from einloom._storage.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, INTEGERS, UINT64, DType, as_dtype
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.axes import as_names, as_shape, axis_of
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.dynamic import is_extent
from einloom._tensor.values.integer_draws import between, integer_value
from einloom._tensor.values.operands import dtype_error, float_value, label_value, shape_error, show, value_of

# Keys are split with counters from the top of the range, so that no key equals a draw from its parent.
_SPLIT_COUNTERS = -(2**63)
# No split is long enough to reach these. Each gives a key that users never see, from which a function draws.
_FOLD_COUNTER, _SECOND_WORD_COUNTER = -1, -2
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
    value = label_value("random.key", _wrapped(seed) if isinstance(seed, int) else seed)
    if value.rank:
        raise shape_error(f"random.key needs a scalar seed, not {show(value)}")
    return Tensor(value)


def _wrapped(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def fold_in(key: Tensor, n: int | Tensor) -> Tensor:
    """A key for the integer `n`, such as a step's number, counted modulo 2**64. Each `n` gives another."""
    number = integer_value("random.fold_in", _wrapped(n) if isinstance(n, int) else n)
    if number.rank:
        raise shape_error(f"random.fold_in needs a scalar, not {show(number)}; use el.vmap for several")
    return Tensor(ew.random_bits(_bits(key, (), None, _FOLD_COUNTER), ew.cast(number, INT64)))


def split(key: Tensor, num: int = 2) -> Tensor:
    """`num` independent keys, along the only axis of the result."""
    return Tensor(_bits(key, as_shape("random.split", [num]), None, _SPLIT_COUNTERS))


@explains_keywords
def uniform(
    key: Tensor, shape: Any = (), names: str | Sequence[str] | None = None, *, dtype: Any = "float32"
) -> Tensor:
    """Uniform on [0, 1)."""
    extents, labels, resolved = _layout("random.uniform", shape, names, dtype)
    wide = FLOAT64 if resolved == FLOAT64 else FLOAT32
    return Tensor(ew.cast(_fraction(_bits(key, extents, labels), _FRACTION_BITS[resolved.name], wide), resolved))


@explains_keywords
def normal(key: Tensor, shape: Any = (), names: str | Sequence[str] | None = None, *, dtype: Any = "float32") -> Tensor:
    """Standard normal, by the Box-Muller transform."""
    extents, labels, resolved = _layout("random.normal", shape, names, dtype)
    bits, wide = _bits(key, extents, labels), FLOAT64 if resolved == FLOAT64 else FLOAT32
    radius = ew.sqrt(ew.multiply(ew.log(_fraction(bits, 38, wide, shift=24, centre=0.5)), -2))
    angle = ew.multiply(_fraction(bits, 24, wide), 2 * math.pi)
    return Tensor(ew.cast(ew.multiply(radius, ew.cos(angle)), resolved))


@explains_keywords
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


@explains_keywords
def randint(
    key: Tensor,
    shape: Any,
    low: Operand,
    high: Operand,
    names: str | Sequence[str] | None = None,
    *,
    dtype: Any = "int64",
) -> Tensor:
    """Uniform on the integers from `low` to `high - 1`. The bounds broadcast to `shape`; an empty range raises."""
    extents, resolved = as_shape("random.randint", shape), as_dtype(dtype)
    if resolved not in INTEGERS:
        raise dtype_error(f"random.randint draws integers, not {resolved}")
    labels, second_key = as_names("random.randint", names, extents), Tensor(_bits(key, (), None, _SECOND_WORD_COUNTER))
    upper, lower = (ew.cast(_bits(own, extents, labels), UINT64) for own in (key, second_key))
    return Tensor(between(low, high, resolved, upper, lower))


@explains_keywords
def permutation(key: Tensor, n: Operand, axis: Axis = 0, *, names: str | Sequence[str] | None = None) -> Tensor:
    """The integers below `n` in a random order, or a tensor with its slices along `axis` in one."""
    if is_extent(n) or not value_of(n).rank:
        shape = as_shape("random.permutation", [n])
        order = _shuffled(key, shape[0], as_names("random.permutation", names, shape))
        axis_of("random.permutation", order, axis)
        return Tensor(order)
    if names is not None:
        raise shape_error("random.permutation: names= is for an integer n; a tensor keeps its own")
    value = value_of(n)
    along = axis_of("random.permutation", value, axis)
    order = shapes.broadcast(_shuffled(key, value.shape[along], None), value.shape, [along], value.names)
    return Tensor(emit_one(Gather(along), value, order))


def _shuffled(key: Tensor, count: Extent, names: Names) -> Value:
    """The cipher is a bijection, so no two of the sorted numbers tie."""
    return emit_one(reductions.TopIndices(count), _bits(key, (count,), names))
