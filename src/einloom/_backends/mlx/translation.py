"""A simplified graph as MLX operations, for one value of each dynamic extent.

A broadcast only adds axes of extent 1, and an array is stretched to its full shape where an operation needs that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from einloom._backends.mlx import fused
from einloom._backends.mlx.elementwise import DTYPES, FUNCTIONS, Lazy, cast, number
from einloom._ir.builder import bind_parameters
from einloom._ir.extents import Binding, contiguous_strides, evaluate
from einloom._ir.graph import Graph
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.attention import Attention
from einloom._ops.contraction import Contract
from einloom._ops.indexing import Gather, Overwrite, Scatter, index_axes
from einloom._ops.layers import Normalize
from einloom._ops.reducing import Reduce, identity
from einloom._ops.reductions import CumulativeSum, TopIndices
from einloom._ops.rules import other_axes
from einloom._ops.windows import SlidingWindow
from einloom._storage.dtypes import FLOATS, HALVES, INT64, DType

StaticShape = tuple[int, ...]


class Translation:
    """After it has run, `findings` has for each of `checks` whether an index was out of range, and which."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self.checks: list[ew.CheckIndex] = []
        self.findings: list[Lazy] = []

    def run(self, graph: Graph, sources: Sequence[Value], given: Sequence[Lazy]) -> list[Lazy]:
        """`given` has an array for each of the graph's inputs and constants, `sources`, that is not empty."""
        arrays = {
            value: mx.zeros(self._shape(value), DTYPES[value.dtype]) for value in sources if 0 in self._shape(value)
        }
        filled = [value for value in sources if value not in arrays]
        arrays.update((value, x.reshape(self._shape(value))) for value, x in zip(filled, given))
        for operation in graph.operations:
            primitive = bind_parameters(operation.primitive, self._binding)
            operands = [arrays[operand] for operand in operation.operands]
            full = [mx.broadcast_to(x, self._shape(value)) for x, value in zip(operands, operation.operands)]
            if isinstance(primitive, shapes.Split):
                arrays.update(zip(operation.results, [full[0][_window(p, p.size)] for p in primitive.slices()]))
                continue
            (result,) = operation.results
            if 0 in (shape := self._shape(result)):
                arrays[result] = mx.zeros(shape, DTYPES[result.dtype])
            elif isinstance(primitive, ew.Pointwise):
                arrays[result] = self._pointwise(primitive, operands, operation.operands[-1].dtype, result.dtype)
            else:
                arrays[result] = _structured(primitive, operands, full, shape, result.dtype)
        return [mx.broadcast_to(arrays[output], self._shape(output)) for output in graph.outputs]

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
        case shapes.Slice():
            return full[0][_window(primitive, shape[primitive.axis])]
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
            return getattr(mx, kind)(_widened(full[0], dtype), axes).astype(DTYPES[dtype])
        case CumulativeSum(axis):
            return mx.cumsum(_widened(full[0], dtype), axis).astype(DTYPES[dtype])
        case TopIndices():
            keys = full[0].astype(mx.int32) if full[0].dtype == mx.bool_ else full[0]
            ascending = mx.argsort(keys[..., ::-1], -1)  # stable, with NaN last
            return number(full[0].shape[-1] - 1, INT64) - ascending[..., ::-1][..., : shape[-1]].astype(mx.int64)
        case Contract():
            return _contract(primitive, *full)
        case Normalize():
            return fused.normalize(primitive, full[0])
        case fused.RopeAt():
            return fused.rope(primitive, full[0], compact[1], full[2])
    assert isinstance(primitive, Attention), primitive
    return fused.attention(primitive, [*full[:3], *compact[3:]])


def _widened(x: Lazy, dtype: DType) -> Lazy:
    return x.astype(mx.float32) if dtype in FLOATS else x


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


def _contract(primitive: Contract, a: Lazy, b: Lazy) -> Lazy:
    batch, rows, columns, summed = primitive.groups()
    extents, natural = dict(zip(primitive.left + primitive.right, a.shape + b.shape)), batch + rows + columns

    def matrices(x: Lazy, letters: str, *groups: str) -> Lazy:
        ordered = x.astype(DTYPES[primitive.dtype]).transpose([letters.index(c) for c in "".join(groups)])
        return ordered.reshape([math.prod(extents[c] for c in group) for group in groups])

    product = matrices(a, primitive.left, batch, rows, summed) @ matrices(b, primitive.right, batch, summed, columns)
    return product.reshape([extents[c] for c in natural]).transpose([natural.index(c) for c in primitive.result])
