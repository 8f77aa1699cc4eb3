"""Moving weights into the panels that products stream from."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einloom._backends.cpu.pages import memory_for_packing
from einloom._backends.cpu.runtime.pool import Pool
from einloom._backends.cpu.runtime.step_table import StepTable
from einloom._backends.cpu.runtime.workspace import Workspace
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.kernels import PackKernel
from einloom._compiler.lowering.memory import Homes
from einloom._compiler.lowering.plan import StepPlan
from einloom._compiler.lowering.steps import Step
from einloom._storage.allocation import ALIGNMENT
from einloom._storage.block_formats import interleave
from einloom._storage.dtypes import DType
from einloom._storage.layouts import Panels
from einloom._storage.storage import HostBytes, Storage


def _packer(dtype: DType, layout: Panels, target: Target, pool: Pool) -> StepTable:
    source, packed = Buffer(dtype, layout.outputs * layout.depth), Buffer(dtype, math.prod(layout.shape))
    step = Step(PackKernel(dtype, layout), [source, packed], {source}, [packed])
    return StepTable(StepPlan([step], [source], [packed], Homes(), {}, []), target, pool)


def repack(weights: Sequence[tuple[Storage, Panels]], target: Target, pool: Pool) -> None:
    """Each original is released as soon as it is copied."""
    sizes = [math.prod(layout.shape) * storage.backing().itemsize for storage, layout in weights]
    memory = memory_for_packing(sum(sizes) + ALIGNMENT * len(sizes))
    packers: dict[tuple[DType, Panels], StepTable] = {}
    for (storage, layout), size in zip(weights, sizes):
        source = storage.host_bytes()
        if source.layout is not None and source.layout.width > 1:  # passed twice, or another thread was quicker
            continue
        dtype = source.array.dtype
        packed = HostBytes(memory.take(size, pool.threads).view(dtype).reshape(layout.shape), layout)
        if layout.format:
            interleave(source.array, packed.array, layout.width)
        else:
            if (dtype, layout) not in packers:
                packers[dtype, layout] = _packer(dtype, layout, target, pool)
            _run(packers[dtype, layout], source, packed)
        storage.repack(packed)


def _run(packer: StepTable, source: HostBytes, packed: HostBytes) -> None:
    workspace = Workspace(packer)
    workspace.prepare(packer.sizing(()), [source.address, packed.address])
    workspace.run((packer, source, packed))
