"""Tensors in parts: results that stay split, and the parts of whole tensors."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einloom._distributed.process_group import ProcessGroup
from einloom._ir.types import Names, TensorType
from einloom._ir.value import Value
from einloom._ops.shapes import with_extent
from einloom._storage.dtypes import Array
from einloom._storage.layouts import Cut, slice_along
from einloom._storage.storage import HostBytes, Storage


class SplitStorage(Storage):
    """Holds the local shards' parts, and gathers the whole when that is first read."""

    __slots__ = ("_gathered", "cut", "processes")

    def __init__(self, shape: tuple[int, ...], cut: Cut, parts: Sequence[Storage], processes: ProcessGroup) -> None:
        super().__init__(_NOTHING, exclusive=True)
        self.shape, self.cut, self.processes, self._gathered = shape, cut, processes, False
        self.parts, self.memory = (cut, parts), parts[0].memory

    @property
    def own_parts(self) -> Sequence[Storage]:
        assert self.parts is not None
        return self.parts[1]

    def peek(self) -> Array:
        return super().peek() if self._gathered else self.processes.gather([p.peek() for p in self.own_parts], self.cut)

    def view(self) -> Array:
        self._gather()
        return super().peek()  # a copy, so the parts can still be overwritten

    def host_bytes(self) -> HostBytes:
        self._gather()
        self.mark_shared()
        return super().host_bytes()

    def _gather(self) -> None:
        if not self._gathered:
            self._held, self._gathered = self.peek(), True


_NOTHING = np.empty(0)


def joined(parts: Sequence[Value], cut: Cut, names: Names, processes: ProcessGroup) -> Value:
    type_ = with_extent(TensorType(parts[0].dtype, parts[0].shape, names), cut.axis, sum(cut.sizes))
    shape: tuple[int, ...] = type_.shape  # type: ignore[assignment]
    return Value(type_, None, SplitStorage(shape, cut, [part.stored() for part in parts], processes))


def local_parts(source: Storage | Array, cut: Cut, processes: ProcessGroup) -> Sequence[Storage | Array]:
    """A tensor's parts stay with it, so that a weight is cut, and its parts packed, only once."""
    if not isinstance(source, Storage):
        return _views(source, cut, processes)
    if (known := source.parts) is not None and known[0] == cut:
        return known[1]
    if source.volatile or isinstance(source, SplitStorage):
        return _views(source.view(), cut, processes)
    parts = [source.part(cut.axis, cut.spans[shard]) for shard in processes.local]
    source.drop_pages()
    source.parts = cut, parts
    return parts


def _views(array: Array, cut: Cut, processes: ProcessGroup) -> list[Array]:
    spans = cut.spans
    return [slice_along(array, cut.axis, spans[shard]) for shard in processes.local]
