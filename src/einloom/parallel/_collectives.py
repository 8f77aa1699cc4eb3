"""Sums and concatenations of parts: those in a list, or those that the ranks of a job each have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from einloom._compiler.partition.collectives import TOKEN
from einloom._compiler.partition.spread import Converter, Parts, Spread, Unreduced
from einloom._distributed.collectives import stacked, summed
from einloom._distributed.job import job
from einloom._distributed.process_group import OneProcess
from einloom._errors import ShardingError
from einloom._ir.builder import emit_one, tracing
from einloom._ir.extents import upper_bound
from einloom._ir.types import TensorType, with_encoding
from einloom._ir.value import Value, scalar, types_of
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.rules import addition
from einloom._ops.transfers import WHOLE_JOB
from einloom._storage.layouts import Cut
from einloom._tensor.shaping import in_one_order
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.axes import axis_of
from einloom._tensor.values.bare import Axis
from einloom._tensor.values.operands import shape_error
from einloom._transforms.tracing import flatten_values
from einloom._trees import Structure, unflatten


def all_reduce(parts: Any) -> Any:
    """The sum of each rank's tensor, or dict of tensors. All ranks must call it, and they get the same bits.

    It works inside transforms, and its gradient is the sum of the ranks' cotangents. Without `mpiexec` there is one
    rank. A list or a tuple is not one rank's, but has a part for each shard.
    """
    listed, own = _sorted_out("all_reduce", parts)
    if listed:
        if len(set(types := types_of(listed))) > 1:
            raise shape_error(f"all_reduce: the parts must be alike, but they are {types}")
        terms = [ew.widen(value) for value in listed]
        return _joined(listed, Unreduced(addition(listed[0].dtype), listed[0].type, terms))
    values, tree = flatten_values(own, "the argument of all_reduce")
    totals = values if job().count == 1 else summed(values, tree, WHOLE_JOB, job().count)
    return unflatten(tree, map(Tensor, totals))


def all_gather(parts: Any, axis: Axis = -1) -> Any:
    """Each rank's or shard's part, side by side. They are given as for `all_reduce`.

    They may differ in length along `axis`, except for ranks' own parts inside a transform. A rank's gradient is its
    slice of the sum of all ranks' cotangents.
    """
    listed, own = _sorted_out("all_gather", parts)
    if listed:
        along = axis_of("all_gather", listed[0], axis)
        return _joined(listed, Parts(Cut(along, _lengths(types_of(listed), along, axis)), listed))
    values, tree = flatten_values(own, "the argument of all_gather")
    axes = [axis_of("all_gather", value, axis) for value in values]
    if job().count > 1:
        values = _gathered_alike(values, tree, axes) if tracing() else _gathered_at_once(values, tree, axes, axis)
    return unflatten(tree, map(Tensor, values))


def _sorted_out(operation: str, parts: Any) -> tuple[list[Value] | None, Any]:
    """Either all parts, if this process can combine them by itself, or else this rank's own tree."""
    if not isinstance(parts, Iterable) or isinstance(parts, Tensor | np.ndarray | Mapping):
        return None, parts
    if not (listed := list(parts)):
        raise ShardingError(f"{operation} needs a part for each shard, but got none")
    values, ranks = in_one_order(operation, listed), job()
    if ranks.count == 1 or (tracing() and len(values) == ranks.count):
        return values, None
    if len(values) not in (1, ranks.count):
        raise ShardingError(
            f"{operation} got {len(values)} parts in a job of {ranks.count} ranks; "
            "give one for each rank, or this rank's own tensor, or its tensors in a dict"
        )
    return None, Tensor(values[0] if len(values) == 1 else values[ranks.local.start])


def _joined(listed: Sequence[Value], spread: Spread) -> Tensor:
    whole = Converter(OneProcess(len(listed)), scalar(0, TOKEN.dtype)).whole(spread)
    return Tensor(shapes.rename(whole, listed[0].names))


def _lengths(types: Sequence[TensorType], along: int, axis: Axis) -> tuple[int, ...]:
    if len({shapes.with_extent(type_, along, 0) for type_ in types}) > 1:
        raise shape_error(f"all_gather: the parts may differ only along axis {axis!r}, but they are {list(types)}")
    if not all(isinstance(type_.shape[along], int) for type_ in types):
        raise ShardingError(f"all_gather: axis {axis!r} of {list(types)} is dynamic, and so cannot be split")
    return tuple(upper_bound(type_.shape[along]) for type_ in types)


def _gathered_alike(values: Sequence[Value], tree: Structure, axes: Sequence[int]) -> list[Value]:
    """Ranks trace at different times, so none can ask for the others' lengths. Running checks that they are equal."""
    count, results = job().count, []
    for value, along, rows in zip(values, axes, stacked(values, tree, WHOLE_JOB, count, _gathering(axes))):
        whole = shapes.with_extent(value.type, along, count * value.shape[along])
        results.append(shapes.reshape(shapes.move_axis(rows, 0, along), whole.shape, whole.names))
    return results


def _gathered_at_once(values: Sequence[Value], tree: Structure, axes: Sequence[int], axis: Axis) -> list[Value]:
    """Each part travels padded to the length of the longest."""
    activity = f"calls {_gathering(axes)} on {len(values)} tensors"
    of_all_ranks = zip(*job().exchange(activity, [with_encoding(value.type, None) for value in values]))
    lengths = [_lengths(types, along, axis) for types, along in zip(of_all_ranks, axes)]
    padded = [emit_one(shapes.Pad(along, 0, max(own)), x) for x, along, own in zip(values, axes, lengths)]
    results = []
    for x, along, own, rows in zip(padded, axes, lengths, stacked(padded, tree, WHOLE_JOB, job().count, "all_gather")):
        parts = [shapes.reshape(shapes.narrow(rows, 0, rank, 1), x.shape, x.names) for rank in range(len(own))]
        results.append(shapes.concat([shapes.narrow(part, along, 0, n) for part, n in zip(parts, own)], along))
    return results


def _gathering(axes: Sequence[int]) -> str:
    return f"all_gather along axis {' and '.join(map(str, axes))}"
