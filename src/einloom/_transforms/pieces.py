"""Eager work on tensors that stay split."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einloom._distributed.split_storage import SplitStorage, joined
from einloom._ir.value import Value
from einloom._ops.shapes import with_extent
from einloom._tensor.tensor import Tensor


def piecewise(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
    """`function(*tensors)` without gathering them. It must keep the split axis as it is, and in its place."""
    split = [storage for tensor in tensors if isinstance(storage := tensor._value.stored(), SplitStorage)]
    if len(split) < len(tensors) or len({storage.cut for storage in split}) != 1:
        return function(*tensors)
    cut, processes = split[0].cut, split[0].processes
    results = []
    for i, shard in enumerate(processes.local):
        types = [with_extent(tensor._value.type, cut.axis, cut.sizes[shard]) for tensor in tensors]
        parts = [Tensor(Value(type_, None, storage.own_parts[i].share())) for type_, storage in zip(types, split)]
        results.append(function(*parts)._value)
    return Tensor(joined(results, cut, results[0].names, processes))


def addresses_of(tensor: Tensor) -> list[object]:
    """Where the tensor or each of its local parts lies in memory."""
    storage = tensor._value.stored()
    return [part.identity() for part in (storage.own_parts if isinstance(storage, SplitStorage) else [storage])]
