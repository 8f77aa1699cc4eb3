"""From a traced graph to the program for where it runs: the host or a device, whole or in shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from einloom._backends.residency import Device
from einloom._ir.extents import Symbol
from einloom._ir.graph import Graph
from einloom._ir.sharding import Sharding

if TYPE_CHECKING:
    from einloom._backends.device import Runnable


def compile_graph(
    graph: Graph,
    symbols: Sequence[Symbol],
    donated: Sequence[int] = (),
    device: Device | None = None,
    sharding: Sharding | None = None,
) -> Runnable:
    # Loading LLVM is slow, and neither eager code nor a device needs it.
    if sharding is not None:
        from einloom._distributed.sharded import Sharded

        return Sharded(graph, sharding, donated, lambda part, spent: compile_graph(part, symbols, spent, device))
    if device is not None:
        from einloom._backends.accelerator_program import DeviceProgram

        return DeviceProgram(device, graph, symbols, donated)
    from einloom._backends.cpu.runtime.program import Compiled

    return Compiled(graph, symbols, donated)
