"""Moving weights into the panels that products stream from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from einloom._backends.cpu.pages import memory_for_packing
from einloom._backends.cpu.runtime.pool import Pool
from einloom._backends.cpu.runtime.step_table import StepTable
from einloom._backends.cpu.runtime.workspace import Workspace
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.kernels import InterleaveKernel, PackKernel
from einloom._compiler.lowering.step_plan import Homes, StepPlan
from einloom._compiler.lowering.steps import Step
from einloom._compiler.lowering.terms import Argument
from einloom._storage.allocation import ALIGNMENT
from einloom._storage.layouts import Layout, Panels
from einloom._storage.storage import HostBytes, Storage

_BYTES_AT_ONCE = 16 << 20  # for so long, the originals and their copies are both in memory


class _Repacking(NamedTuple):
    storage: Storage
    source: HostBytes
    packed: HostBytes


def repack(weights: Sequence[tuple[Storage, Layout]], target: Target, pool: Pool) -> None:
    """Originals are released as they are copied. The largest go first, while there is room for both."""
    weights = sorted(weights, key=lambda weight: -weight[0].backing().nbytes)
    sizes = [math.prod(layout.shape) * storage.backing().itemsize for storage, layout in weights]
    memory = memory_for_packing(sum(sizes) + ALIGNMENT * len(sizes))
    waiting: dict[Storage, _Repacking] = {}
    waiting_bytes = 0
    for (storage, layout), size in zip(weights, sizes):
        source = storage.host_bytes()
        # It is passed twice, or another thread was quicker.
        if storage in waiting or source.layout == layout or isinstance(source.layout, Panels):
            continue
        if waiting_bytes + size > _BYTES_AT_ONCE:
            _finish(waiting, target, pool)
            waiting_bytes = 0
        if source.layout is not None:
            source = HostBytes(source.layout.rows(source.array))
        array = memory.take(size, pool.threads).view(source.array.dtype).reshape(layout.shape)
        waiting[storage] = _Repacking(storage, source, HostBytes(array, layout))
        waiting_bytes += size
    _finish(waiting, target, pool)


def _finish(waiting: dict[Storage, _Repacking], target: Target, pool: Pool) -> None:
    """In one native call, since a small model's weights are too small to share out one by one."""
    if not waiting:
        return
    copies = list(waiting.values())
    waiting.clear()
    steps = [_step(copy.packed) for copy in copies]
    sources, results = [next(iter(step.reads)) for step in steps], [step.writes[0] for step in steps]
    table = StepTable(StepPlan(steps, sources, results, Homes(), {}, []), target, pool)
    held = [copy.source for copy in copies] + [copy.packed for copy in copies]
    workspace = Workspace(table)
    workspace.prepare(table.sizing(()), [data.address for data in held])
    workspace.run((table, *held))
    for copy in copies:
        copy.storage.repack(copy.packed)


def _step(data: HostBytes) -> Step:
    dtype, layout = data.array.dtype, data.layout
    assert layout is not None
    packed = Buffer(dtype, math.prod(layout.shape))
    if isinstance(layout, Panels):
        source = Buffer(dtype, layout.outputs * layout.depth)
        return Step(PackKernel(dtype, layout), [source, packed], {source}, [packed], waits=False)
    source = Buffer(dtype, math.prod(layout._replace(width=1).shape))
    kernel = InterleaveKernel(layout.encoding.format, outputs=Argument(2), blocks=Argument(3))
    return Step(kernel, [source, packed, layout.outputs, layout.shape[1]], {source}, [packed], waits=False)
