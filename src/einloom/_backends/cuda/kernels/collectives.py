"""A collective between shards, once its size is known."""

from __future__ import annotations

from einloom._backends.cuda.kernels.launches import CollectiveCall, Frame, Work
from einloom._compiler.lowering.kernels import CollectiveKernel


def collective_launches(kernel: CollectiveKernel, frame: Frame) -> list[Work]:
    """Every rank has the same number of elements, so all or none skip an empty one."""
    *_, communicator = frame.sizes(kernel.handles)
    count = frame.size(kernel.elements)
    return [CollectiveCall(kernel.function, communicator, count, kernel.source, kernel.target)] if count else []
