"""Primitives that move elements without computing, and those that make tensors from nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import field, replace
from itertools import accumulate, islice, zip_longest
from typing import Any

import numpy as np

from einloom._ir.builder import emit, emit_one
from einloom._ir.extents import Extent, Shape, product, static_shape
from einloom._ir.primitive import KeepsBlocks, Labels, Operands, Piece, Primitive, Tangents
from einloom._ir.types import Names, TensorType, select_axes
from einloom._ir.value import Value, scalar
from einloom._ops.reducing import Reduce
from einloom._ops.rules import LinearMap, all_but, other_axes, present, require, shifted
from einloom._records import record
from einloom._storage.dtypes import INT64, Array, DType
from einloom._storage.encoding import Encoding
from einloom._storage.quantised_storage import InBlocks
from einloom._storage.storage import Storage


@record
class Broadcast(LinearMap):
    """Adds axes. The operand's own become `axes` of the result, in order, with their extents unchanged."""

    name = "broadcast"
    takes_wide_cotangents = True
    shape: Shape = field(repr=False)
    axes: tuple[int, ...]
    names: Names = field(repr=False)

    def infer(self, x: TensorType) -> TensorType:
        require(tuple(self.shape[axis] for axis in sorted(set(self.axes))) == x.shape, self, x)
        return TensorType(x.dtype, self.shape, self.names)

    def reference(self, x: Array) -> Array:
        shape: Any = self.shape
        return np.broadcast_to(np.expand_dims(x, other_axes(len(shape), self.axes)), shape)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        added = other_axes(len(self.shape), self.axes)
        return emit(Sum("sum", added), present(cotangents[0])) if added else cotangents

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return [broadcast(operands[0], (size, *self.shape), (0, *shifted(self.axes)))]

    def labels(self, x: TensorType) -> Labels:
        return Labels([self.axes], [range(len(self.shape))])

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value]:
        return emit(replace(self, shape=piece.results[0].shape), *operands)


class Sum(Reduce, LinearMap):
    """It stands beside `Broadcast` because each is the other's transpose."""

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        return [expand(present(cotangents[0]), operands[0].type, self.axes)]


@record
class Reshape(LinearMap, KeepsBlocks):
    name = "reshape"
    takes_wide_cotangents = True
    shape: Shape = field(repr=False)
    names: Names = field(repr=False)

    def infer(self, x: TensorType) -> TensorType:
        require(product(self.shape) == product(x.shape), self, x)
        return TensorType(x.dtype, self.shape, self.names)

    def reference(self, x: Any) -> Any:
        return x.reshape(self.shape)

    def encodings(self, shape: Shape, encoding: Encoding) -> Sequence[Encoding | None]:
        if shape == self.shape:
            return [encoding]
        old, new = static_shape(shape), static_shape(self.shape)
        return [encoding.reshaped(old, new) if old and new else None]

    def view_blocks(self, storage: InBlocks, results: Sequence[Any]) -> Sequence[Storage]:
        return [storage.reshaped(results[0].shape, results[0]._encoding)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        return [reshape(present(cotangents[0]), operands[0].shape, operands[0].type.names)]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return [reshape(operands[0], (size, *self.shape))]

    def labels(self, x: TensorType) -> Labels:
        pairs = {} if 0 in x.shape else _corresponding_axes(x, self.infer(x))
        inputs = [pairs.get(axis) for axis in range(len(x.shape))]
        return Labels([inputs], [[axis if axis in inputs else None for axis in range(len(self.shape))]])

    def shard(self, operands: Sequence[Value], piece: Piece) -> Sequence[Value]:
        return emit(replace(self, shape=piece.results[0].shape), *operands)


def _corresponding_axes(before: TensorType, after: TensorType) -> dict[int, int]:
    """Pairs of axes with the same number of elements outside them, of which one extent divides the other."""

    def by_outer_size(type_: TensorType) -> dict[Extent, list[int]]:
        groups: dict[Extent, list[int]] = {}
        for axis in range(len(type_.shape)):
            groups.setdefault(product(type_.shape[:axis]), []).append(axis)
        return groups

    pairs: dict[int, int] = {}
    candidates = by_outer_size(after)
    for outer, own in by_outer_size(before).items():
        # A group has several axes only where all but the last have one element.
        other = candidates.get(outer, [])
        if len(own) == len(other):
            pairs.update(zip(own, other))
        elif before.names and after.names:
            kept = {a: b for a in own for b in other if before.names[a] == after.names[b]}
            first = zip([a for a in own if a not in kept], [b for b in other if b not in kept.values()])
            pairs.update(kept | dict(islice(first, 1)))
        else:
            pairs.update(zip(own[-1:], other[-1:]))

    def nested(a: Extent, b: Extent) -> bool:
        return a == b or (isinstance(a, int) and isinstance(b, int) and max(a, b) % min(a, b) == 0)

    return {a: b for a, b in pairs.items() if nested(before.shape[a], after.shape[b])}


@record
class Permute(LinearMap, KeepsBlocks):
    name = "transpose"
    takes_wide_cotangents = True
    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.order) == list(range(len(x.shape))), self, x)
        return select_axes(x, self.order)

    def reference(self, x: Array) -> Array:
        return x.transpose(self.order)

    def encodings(self, shape: Shape, encoding: Encoding) -> Sequence[Encoding | None]:
        return [encoding.selected(self.order)]

    def view_blocks(self, storage: InBlocks, results: Sequence[Any]) -> Sequence[Storage]:
        return [storage.permuted(self.order, results[0]._encoding)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        return [permute(present(cotangents[0]), inverse(self.order))]

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return [permute(operands[0], (0, *shifted(self.order)))]

    def labels(self, x: TensorType) -> Labels:
        return Labels([range(len(x.shape))], [self.order])


def _window(axis: int, start: Any, step: int, size: Any) -> tuple[slice, ...]:
    stop = start + step * size
    return (*[slice(None)] * axis, slice(start, stop if stop >= 0 else None, step) if size else slice(0))


def with_extent(type_: TensorType, axis: int, extent: Extent) -> TensorType:
    return TensorType(type_.dtype, (*type_.shape[:axis], extent, *type_.shape[axis + 1 :]), type_.names)


def _fits(start: Extent, step: int, size: Extent, extent: Extent) -> bool:
    """False if a window is sure to leave its axis. Dynamic ones are clamped when they are made."""
    if isinstance(start, int) and isinstance(size, int) and isinstance(extent, int):
        return size == 0 or (size > 0 and 0 <= start < extent and 0 <= start + step * (size - 1) < extent)
    return True


@record
class Slice(LinearMap, KeepsBlocks):
    """Takes `size` elements along `axis`, from `start`, `step` apart."""

    name = "slice"
    axis: int
    start: Extent
    size: Extent
    step: int = 1

    def infer(self, x: TensorType) -> TensorType:
        require(_fits(self.start, self.step, self.size, x.shape[self.axis]), self, x)
        return with_extent(x, self.axis, self.size)

    def reference(self, x: Array) -> Array:
        return x[_window(self.axis, self.start, self.step, self.size)]

    def encodings(self, shape: Shape, encoding: Encoding) -> Sequence[Encoding | None]:
        if self.step != 1 or self.size == 0:
            return [None]
        if self.axis not in encoding.axes:
            return [encoding]
        extents, window = static_shape(shape), static_shape((self.start, self.start + self.size))
        return [encoding.narrowed(extents, self.axis, range(*window)) if extents and window else None]

    def view_blocks(self, storage: InBlocks, results: Sequence[Any]) -> Sequence[Storage]:
        window: Any = self.start, self.start + self.size
        return [storage.part(self.axis, range(*window))]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        extent = operands[0].shape[self.axis]
        if self.size == extent and self.step == -1:
            return emit(self, present(cotangents[0]))
        return emit(Pad(self.axis, self.start, extent, self.step), present(cotangents[0]))

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(replace(self, axis=self.axis + 1), *operands)

    def labels(self, x: TensorType) -> Labels:
        return all_but(self.axis, x)


@record
class Pad(LinearMap):
    """The transpose of a slice: places the operand among zeros, along an axis of extent `size`."""

    name = "pad"
    axis: int
    start: Extent
    size: Extent
    step: int = 1

    def infer(self, x: TensorType) -> TensorType:
        require(_fits(self.start, self.step, x.shape[self.axis], self.size), self, x)
        return with_extent(x, self.axis, self.size)

    def reference(self, x: Any) -> Array:
        padded: Array = np.zeros((*x.shape[: self.axis], self.size, *x.shape[self.axis + 1 :]), x.dtype)
        padded[_window(self.axis, self.start, self.step, x.shape[self.axis])] = x
        return padded

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        return emit(Slice(self.axis, self.start, operands[0].shape[self.axis], self.step), present(cotangents[0]))

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(replace(self, axis=self.axis + 1), *operands)

    def labels(self, x: TensorType) -> Labels:
        return all_but(self.axis, x)


@record
class Concat(Primitive):
    name = "concat"
    axis: int

    def infer(self, *parts: TensorType) -> TensorType:
        rest = [with_extent(part, self.axis, 0) for part in parts]
        require(len({(part.dtype, part.shape) for part in rest}) == 1, self, *parts)
        named = next((part for part in parts if part.names), parts[0])
        return with_extent(named, self.axis, sum(part.shape[self.axis] for part in parts))

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return emit(self, *operands), emit(self, *[or_zeros(t, x.type) for t, x in zip(tangents, operands)])

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        return emit(Split(self.axis, tuple(x.shape[self.axis] for x in operands)), present(cotangents[0]))

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(Concat(self.axis + 1), *map_all(operands, mapped, size))

    def labels(self, *parts: TensorType) -> Labels:
        return all_but(self.axis, *parts)


@record
class Split(LinearMap, KeepsBlocks):
    """Cuts an axis into consecutive parts. Unlike separate slices, it transposes without adding zeros."""

    name = "split"
    axis: int
    sizes: Shape

    def slices(self) -> list[Slice]:
        starts: list[Extent] = [0, *accumulate(self.sizes)]
        return [Slice(self.axis, start, size) for start, size in zip(starts, self.sizes)]

    def infer(self, x: TensorType) -> list[TensorType]:
        require(sum(self.sizes) == x.shape[self.axis], self, x)
        return [part.infer(x) for part in self.slices()]

    def reference(self, x: Array) -> list[Array]:
        return [part.reference(x) for part in self.slices()]

    def encodings(self, shape: Shape, encoding: Encoding) -> Sequence[Encoding | None]:
        return [part.encodings(shape, encoding)[0] for part in self.slices()]

    def view_blocks(self, storage: InBlocks, results: Sequence[Any]) -> Sequence[Storage]:
        return [part.view_blocks(storage, [result])[0] for part, result in zip(self.slices(), results)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        return emit(Concat(self.axis), *map(or_zeros, cotangents, self.infer(operands[0].type)))

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(replace(self, axis=self.axis + 1), *operands)

    def labels(self, x: TensorType) -> Labels:
        return all_but(self.axis, x, results=len(self.sizes))


@record
class Iota(Primitive):
    name = "iota"
    size: Extent = field(repr=False)

    def infer(self) -> TensorType:
        return TensorType(INT64, (self.size,))

    def reference(self) -> Array:
        size: Any = self.size
        return np.arange(size, dtype=INT64)


@record
class ExtentValue(Primitive):
    """A dynamic extent as a scalar."""

    name = "extent"
    of: Extent

    def infer(self) -> TensorType:
        return TensorType(INT64, ())

    def reference(self) -> Array:
        return np.asarray(self.of, INT64)


def broadcast(x: Value, shape: Shape, axes: Sequence[int], names: Names = None) -> Value:
    if len(shape) == x.rank:
        return x if names is None else rename(x, names)
    return emit_one(Broadcast(shape, tuple(axes), names), x)


def broadcast_in_any_order(x: Value, shape: Shape, axes: Sequence[int], names: Names = None) -> Value:
    return broadcast(permute(x, sorting(axes)), shape, sorted(axes), names)


def expand(x: Value, like: TensorType, axes: Sequence[int]) -> Value:
    """Undo the change of shape that reducing `like` over `axes` made."""
    return broadcast(x, like.shape, other_axes(len(like.shape), axes), like.names)


def stretched_shape(shapes: Iterable[Shape]) -> Shape | None:
    """What NumPy broadcasts them to, if they fit."""
    backwards: list[Extent] = []
    for extents in zip_longest(*map(reversed, shapes), fillvalue=1):
        distinct = set(extents) - {1}
        if len(distinct) > 1:
            return None
        backwards.append(distinct.pop() if distinct else 1)
    return tuple(reversed(backwards))


def stretch(x: Value, shape: Shape, names: Names = None) -> Value:
    """NumPy's broadcasting: align on the right, and stretch extents of 1."""
    added = len(shape) - x.rank
    kept = [axis for axis, extent in enumerate(x.shape) if extent == shape[added + axis]]
    if len(kept) < x.rank:
        x = reshape(x, tuple(x.shape[axis] for axis in kept))
    return broadcast(x, shape, [added + axis for axis in kept], names)


def reshape(x: Value, shape: Shape, names: Names = None) -> Value:
    return rename(x, names) if shape == x.shape else emit_one(Reshape(shape, names or None), x)


def rename(x: Value, names: Names) -> Value:
    names = names or None
    if names == x.names:
        return x
    if x.scope is None:
        # Sharing the storage keeps a packed weight packed.
        return Value(TensorType(x.dtype, x.shape, names), None, x.stored().share())
    return emit_one(Reshape(x.shape, names), x)


def sorting(numbers: Sequence[int]) -> tuple[int, ...]:
    """Their positions, from that of the smallest on."""
    return tuple(sorted(range(len(numbers)), key=numbers.__getitem__))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return sorting(order)


def permute(x: Value, order: Sequence[int]) -> Value:
    return x if list(order) == list(range(x.rank)) else emit_one(Permute(tuple(order)), x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(other_axes(x.rank, [source]))
    order.insert(destination, source)
    return permute(x, order)


def narrow(x: Value, axis: int, start: Extent, size: Extent, step: int = 1) -> Value:
    if size == x.shape[axis] and step == 1 and start == 0:
        return x
    return emit_one(Slice(axis, start, size, step), x)


def at_position(x: Value, axis: int, position: Extent) -> Value:
    """Without that axis, and unnamed."""
    return reshape(narrow(x, axis, position, 1), (*x.shape[:axis], *x.shape[axis + 1 :]))


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def concat(parts: Sequence[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else emit_one(Concat(axis), *parts)


def stack(parts: Iterable[Value]) -> Value:
    """Along a new first axis, and unnamed."""
    return concat([reshape(part, (1, *part.shape)) for part in parts], 0)


def iota(shape: Shape, axis: int, names: Names = None) -> Value:
    """Each element's position along `axis`."""
    return broadcast(emit_one(Iota(shape[axis])), shape, (axis,), names)


def full(number: bool | int | float, like: TensorType, dtype: DType | None = None) -> Value:
    return broadcast(scalar(number, like.dtype if dtype is None else dtype), like.shape, (), like.names)


def or_zeros(tangent: Value | None, type_: TensorType) -> Value:
    return full(0, type_) if tangent is None else tangent


def map_all(operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> list[Value]:
    """Give every operand the batch axis. Broadcasts copy nothing."""
    return [x if has else broadcast(x, (size, *x.shape), shifted(range(x.rank))) for x, has in zip(operands, mapped)]
