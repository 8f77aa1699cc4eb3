"""Moving weights into the panels that products stream from."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einloom._backends.cpu.pages import region_for_packing
from einloom._backends.cpu.runtime.pool import Pool
from einloom._backends.cpu.runtime.step_table import StepTable
from einloom._backends.cpu.runtime.workspace import Workspace
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.access import Buffer
from einloom._compiler.lowering.kernels import PackKernel
from einloom._compiler.lowering.memory import Homes
from einloom._compiler.lowering.plan import StepPlan
from einloom._compiler.lowering.steps import Step
from einloom._ir.extents import Symbol, symbol
from einloom._storage.allocation import ALIGNMENT, HUGE_PAGE, aligned
from einloom._storage.block_formats import interleave
from einloom._storage.dtypes import DType
from einloom._storage.layouts import Panels
from einloom._storage.storage import HostBytes, Storage

_PAGES_PER_THREAD = 8
_PAGES = Symbol("pages", 1 << 20)  # huge ones, after the copy, to be touched


def _packer(dtype: DType, layout: Panels, target: Target, pool: Pool) -> StepTable:
    source, packed = Buffer(dtype, layout.outputs * layout.depth), Buffer(dtype, math.prod(layout.shape))
    step = Step(PackKernel(dtype, layout), [source, packed, symbol(*_PAGES)], {source}, [packed])
    return StepTable(StepPlan([step], [source], [packed], Homes(), {}, []), target, pool, [_PAGES])


def repack(weights: Sequence[tuple[Storage, Panels]], target: Target, pool: Pool) -> None:
    """Each original is released as soon as it is copied. The copies share one region, so it can have huge pages."""
    sizes = [math.prod(layout.shape) * storage.backing().itemsize for storage, layout in weights]
    region = region_for_packing(sum(sizes) + ALIGNMENT * len(sizes))
    packers: dict[tuple[DType, Panels], StepTable] = {}
    start = touched = 0
    for (storage, layout), size in zip(weights, sizes):
        source = storage.host_bytes()
        if source.layout is not None and source.layout.width > 1:  # passed twice, or another thread was quicker
            continue
        dtype = source.array.dtype
        packed = HostBytes(region[start : start + size].view(dtype).reshape(layout.shape), layout)
        if layout.format:
            interleave(source.array, packed.array, layout.width)
        else:
            if (dtype, layout) not in packers:
                packers[dtype, layout] = _packer(dtype, layout, target, pool)
            workspace = Workspace(packers[dtype, layout])
            end = start + size
            pages = min((len(region) - end) // HUGE_PAGE, _PAGES_PER_THREAD * pool.threads) if end > touched else 0
            touched = max(touched, end + pages * HUGE_PAGE)
            workspace.prepare(packers[dtype, layout].sizing((pages,)), [source.address, packed.address])
            workspace.run((packers[dtype, layout], source, packed))
        storage.repack(packed)
        start += aligned(size)
