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
from einloom._compiler.lowering.kernels import InterleaveKernel, PackKernel
from einloom._compiler.lowering.step_plan import Homes, StepPlan
from einloom._compiler.lowering.steps import Step
from einloom._compiler.lowering.terms import Argument
from einloom._storage.allocation import ALIGNMENT
from einloom._storage.block_panels import BlockPanels
from einloom._storage.dtypes import DType
from einloom._storage.layouts import Layout, Panels
from einloom._storage.storage import HostBytes, Storage


def _packer(dtype: DType, layout: Layout, target: Target, pool: Pool) -> StepTable:
    packed = Buffer(dtype, math.prod(layout.shape))
    if isinstance(layout, BlockPanels):
        source = Buffer(dtype, math.prod(layout._replace(width=1).shape))
        kernel = InterleaveKernel(layout.encoding.format, outputs=Argument(2), blocks=Argument(3))
        step = Step(kernel, [source, packed, layout.outputs, layout.shape[1]], {source}, [packed])
    else:
        source = Buffer(dtype, layout.outputs * layout.depth)
        step = Step(PackKernel(dtype, layout), [source, packed], {source}, [packed])
    return StepTable(StepPlan([step], [source], [packed], Homes(), {}, []), target, pool)


def repack(weights: Sequence[tuple[Storage, Layout]], target: Target, pool: Pool) -> None:
    """Each original is released as soon as it is copied. The largest go first, while there is room for both."""
    weights = sorted(weights, key=lambda weight: -weight[0].backing().nbytes)
    sizes = [math.prod(layout.shape) * storage.backing().itemsize for storage, layout in weights]
    memory = memory_for_packing(sum(sizes) + ALIGNMENT * len(sizes))
    packers: dict[tuple[DType, Layout], StepTable] = {}
    for (storage, layout), size in zip(weights, sizes):
        source = storage.host_bytes()
        if source.layout == layout or isinstance(source.layout, Panels):  # passed twice, or another thread was quicker
            continue
        if source.layout is not None:
            source = HostBytes(source.layout.rows(source.array))
        dtype = source.array.dtype
        packed = HostBytes(memory.take(size, pool.threads).view(dtype).reshape(layout.shape), layout)
        if (dtype, layout) not in packers:
            packers[dtype, layout] = _packer(dtype, layout, target, pool)
        _run(packers[dtype, layout], source, packed)
        storage.repack(packed)


def _run(packer: StepTable, source: HostBytes, packed: HostBytes) -> None:
    workspace = Workspace(packer)
    workspace.prepare(packer.sizing(()), [source.address, packed.address])
    workspace.run((packer, source, packed))
