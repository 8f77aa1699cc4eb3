"""The partition pass's two collectives, on tensors that the caller has."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from einloom._compiler.partition.collectives import TOKEN
from einloom._compiler.partition.spread import Converter, Parts, Unreduced
from einloom._distributed.job import job
from einloom._distributed.process_group import OneProcess, ProcessGroup
from einloom._errors import ShardingError
from einloom._ir.builder import tracing
from einloom._ir.extents import upper_bound
from einloom._ir.value import Value, scalar
from einloom._ops import elementwise as ew
from einloom._ops.rules import addition
from einloom._ops.shapes import rename, with_extent
from einloom._storage import dtypes
from einloom._storage.layouts import Cut
from einloom._tensor.shaping import in_one_order
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.bare import Axis, Operand
from einloom._tensor.values.operands import axis_of, shape_error
from einloom._transforms.jit import Jitted


def all_reduce(parts: Sequence[Operand]) -> Tensor:
    """The sum of each shard's part. Under `mpiexec` a rank gives its own part alone, or a list of all of them."""
    processes, values = _local("all_reduce", parts)
    types = [type_ for own in processes.exchange("calls all_reduce", [x.type for x in values]) for type_ in own]
    if len(set(types)) > 1:
        raise shape_error(f"all_reduce: the parts must be alike, but they are {types}")
    return _combined(processes, values, None)


def all_gather(parts: Sequence[Operand], axis: Axis = -1) -> Tensor:
    """Each shard's part, side by side. They may differ in length along `axis`. Under `mpiexec`, as `all_reduce`."""
    processes, values = _local("all_gather", parts)
    along = axis_of("all_gather", values[0], axis)
    activity = f"calls all_gather along axis {along}"
    types = [type_ for own in processes.exchange(activity, [x.type for x in values]) for type_ in own]
    if len({with_extent(type_, along, 0) for type_ in types}) > 1:
        raise shape_error(f"all_gather: the parts may differ only along axis {axis!r}, but they are {types}")
    if not all(isinstance(type_.shape[along], int) for type_ in types):
        raise ShardingError(f"all_gather: axis {axis!r} of {types} is dynamic, and so cannot be split")
    return _combined(processes, values, Cut(along, tuple(upper_bound(type_.shape[along]) for type_ in types)))


def _local(operation: str, parts: Sequence[Operand]) -> tuple[ProcessGroup, list[Value]]:
    listed = [parts] if isinstance(parts, Tensor | np.ndarray) else list(parts)
    if not listed:
        raise ShardingError(f"{operation} needs a part for each shard, but got none")
    values, ranks = in_one_order(operation, listed), job()
    if ranks.count == 1 or (tracing() and len(values) == ranks.count):
        return OneProcess(len(values)), values
    if len(values) not in (1, ranks.count) or tracing():
        raise ShardingError(
            f"{operation} got {len(values)} parts in a job of {ranks.count} ranks; "
            "give one for each rank or, outside a transform, this rank's alone"
        )
    return ranks, values if len(values) == 1 else [values[rank] for rank in ranks.local]


def _combined(processes: ProcessGroup, values: Sequence[Value], cut: Cut | None) -> Tensor:
    parts = list(map(Tensor, values))
    if not processes.is_distributed:
        return _combine(processes, cut, parts)[0]
    result: Tensor = processes.together("combines parts", lambda: _compiled()(processes, cut, parts)[0])
    return result


def _combine(processes: ProcessGroup, cut: Cut | None, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    values, convert = [part._value for part in parts], Converter(processes, scalar(0, TOKEN.dtype))
    if cut is None:
        terms = [ew.cast(value, dtypes.arithmetic(value.dtype)) for value in values]
        whole = convert.whole(Unreduced(addition(values[0].dtype), values[0].type, terms))
    else:
        whole = convert.whole(Parts(cut, values))
    return Tensor(rename(whole, values[0].names)), Tensor(convert.token)


@cache
def _compiled() -> Jitted:
    return Jitted(_combine, static=(0, 1))
