"""A simplified graph as MLX operations, for one value of each dynamic extent.

A broadcast only adds axes of extent 1, and an array is stretched to its full shape where an operation needs that.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx

from einloom._backends.mlx import products
from einloom._backends.mlx.arrays import DTYPES, Lazy, number
from einloom._backends.mlx.attention import attention, paged_attention
from einloom._backends.mlx.blocks import Blocks, as_floats
from einloom._backends.mlx.elementwise import FUNCTIONS, cast
from einloom._backends.mlx.rope import RopeAt, rope
from einloom._ir.builder import bind_parameters
from einloom._ir.extents import Binding, contiguous_strides, evaluate
from einloom._ir.graph import Graph, Operation
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.attention import Attention
from einloom._ops.contraction import Contract
from einloom._ops.grouped import GroupedContract, GroupedOuter
from einloom._ops.indexing import Gather, Overwrite, Scatter, index_axes
from einloom._ops.layers import Normalize
from einloom._ops.paged import PagedAttention
from einloom._ops.reducing import Reduce, identity
from einloom._ops.reductions import CumulativeSum, TopIndices
from einloom._ops.rules import other_axes
from einloom._ops.windows import SlidingWindow
from einloom._storage.dtypes import FLOAT32, FLOATS, HALVES, INT64, DType
from einloom._storage.encoding import Encoding

StaticShape = tuple[int, ...]

_LONG_SUM = 4096  # terms, beyond which rounding each partial sum to float32 shows


class Translation:
    """After it has run, `findings` has for each of `checks` whether an index was out of range, and which."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self.checks: list[ew.CheckIndex] = []
        self.findings: list[Lazy] = []

    def run(self, graph: Graph, sources: Mapping[Value, Encoding | None], given: Sequence[Any]) -> list[Lazy]:
        """`given` has an array, or those of its blocks, for each input and constant in `sources` that is not empty."""
        arrays: dict[Value, Lazy | Blocks] = {
            value: mx.zeros(self._shape(value), DTYPES[value.dtype]) for value in sources if 0 in self._shape(value)
        }
        for value, x in zip([value for value in sources if value not in arrays], given):
            shape, encoding = self._shape(value), sources[value]
            arrays[value] = Blocks(x, shape, encoding) if encoding else x.reshape(shape)
        for operation in graph.operations:
            primitive = bind_parameters(operation.primitive, self._binding)
            operands = [arrays[operand] for operand in operation.operands]
            arrays.update(zip(operation.results, self._results(primitive, operands, operation)))
        return [mx.broadcast_to(as_floats(arrays[output]), self._shape(output)) for output in graph.outputs]

    def _results(self, primitive: Any, operands: Sequence[Lazy | Blocks], operation: Operation) -> list[Lazy | Blocks]:
        full = [
            x if isinstance(x, Blocks) else mx.broadcast_to(x, self._shape(value))
            for x, value in zip(operands, operation.operands)
        ]
        if isinstance(primitive, shapes.Split):
            return [_sliced(full[0], part, part.size) for part in primitive.slices()]
        (result,) = operation.results
        if 0 in (shape := self._shape(result)):
            return [mx.zeros(shape, DTYPES[result.dtype])]
        if (found := _keeping_blocks(primitive, operands, full, shape)) is not None:
            return [found]
        compact = list(map(as_floats, operands))
        if isinstance(primitive, ew.Pointwise):
            return [self._pointwise(primitive, compact, operation.operands[-1].dtype, result.dtype)]
        return [_structured(primitive, compact, list(map(as_floats, full)), shape, result.dtype)]

    def _shape(self, value: Value) -> StaticShape:
        return tuple(evaluate(extent, self._binding) for extent in value.shape)

    def _pointwise(self, primitive: Any, operands: Sequence[Lazy], source: DType, dtype: DType) -> Lazy:
        if isinstance(primitive, ew.Cast):
            return cast(operands[0], source, dtype)
        if isinstance(primitive, ew.CheckIndex):
            return self._checked(primitive, operands[0], dtype)
        if source in HALVES and not isinstance(primitive, ew.Select):
            operands = [x.astype(mx.float32) for x in operands]
        return FUNCTIONS[primitive.name](*operands).astype(DTYPES[dtype])

    def _checked(self, check: Any, indices: Lazy, dtype: DType) -> Lazy:
        low, high, wrap = (number(limit, dtype) for limit in (check.low, check.high, check.wrap))
        outside = ((indices < low) | (indices > high)).reshape(-1)
        culprit = indices.reshape(-1)[mx.argmax(outside.astype(mx.int32))]
        self.checks.append(check)
        self.findings.append(mx.stack([outside.any().astype(mx.int64), culprit.astype(mx.int64)]))
        return mx.where(indices < 0, indices + wrap, indices)


def _keeping_blocks(primitive: Any, compact: Sequence[Any], full: Sequence[Any], shape: StaticShape) -> Any:
    """The operations that can take blocks as they are. None leaves it to those of floats."""
    match primitive, *full:
        case shapes.Slice(), x:
            return _sliced(x, primitive, shape[primitive.axis])
        case Contract(), a, b:
            return products.contract(primitive, a, b)
        case GroupedContract(), rows, matrices, groups:
            return products.grouped_contract(primitive, as_floats(rows), matrices, groups)
        case shapes.Permute(order), Blocks() as blocks:
            return blocks.permuted(order)
        case shapes.Reshape(), Blocks() as blocks:
            return blocks.reshaped(shape)
        case Gather(axis), Blocks() as blocks, _:
            own, indices = index_axes(axis, len(blocks.shape), len(shape)), compact[1]
            chosen = indices.shape[own.start : own.stop]
            if indices.size == math.prod(chosen):
                indices = mx.broadcast_to(indices.reshape(chosen), shape[own.start : own.stop])
                return blocks.taken(axis, _clamped(indices, blocks.shape[axis]))
    return None


def _sliced(x: Lazy | Blocks, primitive: Any, count: Any) -> Lazy | Blocks:
    window = _window(primitive, count)
    if isinstance(x, Blocks) and (blocks := x.sliced(primitive.axis, window[-1])):
        return blocks
    return as_floats(x)[window]


def _structured(
    primitive: Any, compact: Sequence[Lazy], full: Sequence[Lazy], shape: StaticShape, dtype: DType
) -> Lazy:
    match primitive:
        case shapes.Broadcast(_, axes):
            return mx.expand_dims(compact[0], tuple(other_axes(len(shape), axes)))
        case shapes.Permute(order):
            return compact[0].transpose(order)
        case shapes.Reshape():
            return full[0].reshape(shape)
        case shapes.Pad():
            padded = mx.zeros(shape, DTYPES[dtype])
            if full[0].size:
                padded[_window(primitive, full[0].shape[primitive.axis])] = full[0]
            return padded
        case SlidingWindow(axis):
            strides: Any = contiguous_strides(full[0].shape)
            offset = primitive.start * strides[axis]
            return mx.as_strided(mx.contiguous(full[0]), shape, primitive.strides(strides), offset)
        case shapes.Concat(axis):
            return mx.concatenate(full, axis)
        case shapes.Iota():
            return mx.arange(shape[0], dtype=mx.int32).astype(mx.int64)
        case shapes.ExtentValue():
            return number(primitive.of, INT64)  # type: ignore[arg-type]
        case Gather(axis):
            return _gather(axis, full[0], compact[1], shape)
        case Scatter():
            return _scatter(primitive, full[0], compact[1], full[2])
        case Reduce(kind, axes):
            if not full[0].size:
                return mx.broadcast_to(number(identity(kind, dtype), dtype), shape)
            if kind == "sum" and dtype in FLOATS and full[0].size > _LONG_SUM * math.prod(shape):
                return _compensated_sum(_widened(full[0], dtype), axes).astype(DTYPES[dtype])
            return getattr(mx, kind)(_widened(full[0], dtype), axes).astype(DTYPES[dtype])
        case CumulativeSum(axis):
            return mx.cumsum(_widened(full[0], dtype), axis).astype(DTYPES[dtype])
        case TopIndices():
            keys = full[0].astype(mx.int32) if full[0].dtype == mx.bool_ else full[0]
            ascending = mx.argsort(keys[..., ::-1], -1)  # stable, with NaN last
            return number(full[0].shape[-1] - 1, INT64) - ascending[..., ::-1][..., : shape[-1]].astype(mx.int64)
        case GroupedOuter():
            return products.grouped_outer(full[0], full[1], full[2], shape[0])
        case PagedAttention():
            return paged_attention(primitive, full)
        case Normalize() if primitive.centred:
            return mx.fast.layer_norm(full[0], None, None, primitive.eps)
        case Normalize():
            return mx.fast.rms_norm(full[0], None, primitive.eps)
        case RopeAt():
            return rope(primitive, full[0], compact[1], full[2])
    assert isinstance(primitive, Attention), primitive
    return attention(primitive, [*full[:3], *compact[3:]])


def _widened(x: Lazy, dtype: DType) -> Lazy:
    return x.astype(mx.float32) if dtype in FLOATS else x


def _compensated_sum(x: Lazy, axes: Sequence[int]) -> Lazy:
    """Each term is rounded to a grid so coarse that they add up exactly, and what that leaves is summed apart."""
    peak = mx.abs(x).max(axes, keepdims=True)
    rounder = peak * number(2 * x.size // peak.size, FLOAT32)
    is_finite = mx.isfinite(2 * rounder)
    coarse = mx.where(is_finite, (x + rounder) - rounder, x)
    return coarse.sum(axes) + mx.where(is_finite, x - coarse, 0).sum(axes)


def _window(primitive: Any, count: Any) -> tuple[slice, ...]:
    stop = primitive.start + count * primitive.step
    own = slice(primitive.start, stop if stop >= 0 else None, primitive.step) if count else slice(0, 0)
    return (*[slice(None)] * primitive.axis, own)


def _clamped(indices: Lazy, extent: int) -> Lazy:
    """A failed check is reported only after the whole program has run."""
    return mx.clip(indices, number(0, INT64), number(extent - 1, INT64)).astype(mx.int32)


def _gather(axis: int, table: Lazy, indices: Lazy, shape: StaticShape) -> Lazy:
    if not table.size:
        return mx.zeros(shape, table.dtype)
    own, indices = index_axes(axis, table.ndim, len(shape)), _clamped(indices, table.shape[axis])
    before, chosen, after = indices.shape[:axis], indices.shape[own.start : own.stop], indices.shape[own.stop :]
    if math.prod(before + after) == 1:
        return mx.take(table, indices.reshape(chosen), axis)
    taken = mx.take_along_axis(table, indices.reshape(*before, -1, *after), axis)
    return taken.reshape(*table.shape[:axis], *chosen, *table.shape[axis + 1 :])


def _scatter(primitive: Scatter, table: Lazy, indices: Lazy, updates: Lazy) -> Lazy:
    if not updates.size:
        return table
    axis, own = primitive.axis, index_axes(primitive.axis, table.ndim, updates.ndim)
    stretched = (*indices.shape[:axis], *updates.shape[own.start : own.stop], *indices.shape[own.stop :])
    indices = mx.broadcast_to(_clamped(indices, table.shape[axis]), stretched)
    indices, updates = (x.reshape(*x.shape[:axis], -1, *x.shape[own.stop :]) for x in (indices, updates))
    grid = [mx.expand_dims(mx.arange(size), tuple(other_axes(table.ndim, [i]))) for i, size in enumerate(table.shape)]
    places = (*grid[:axis], indices, *grid[axis + 1 :])
    if primitive.add:
        return table.at[places].add(updates)
    if isinstance(primitive, Overwrite):
        # Writes race on a GPU, so all that meet in one element are given the value of the last.
        numbers = mx.expand_dims(mx.arange(indices.shape[axis]), tuple(other_axes(table.ndim, [axis])))
        latest = mx.zeros(table.shape, mx.int32).at[places].maximum(numbers)
        updates = mx.take_along_axis(updates, mx.take_along_axis(latest, indices, axis), axis)
    return mx.put_along_axis(table, indices, updates, axis)
