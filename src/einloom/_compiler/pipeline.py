"""Every stage of the compiler, in order. Before them the front end traces, and applies `grad` and `vmap`.

    graph --split--> graph --optimise--> graph --fuse--> groups --plan--> steps --a back end--> code

Only a sharded program is split. A back end calls the rest: MLX stops after `optimise`, since it fuses for itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einloom._compiler.chunked_loss import chunk_losses
from einloom._compiler.loops.invariants import hoist_invariants
from einloom._compiler.loops.products import batch_products
from einloom._compiler.lowering.dataflow import dataflow
from einloom._compiler.lowering.fusion import group_nodes
from einloom._compiler.lowering.layouts import LayoutChooser, PanelWidth
from einloom._compiler.lowering.legalize import has_kernel, legalize
from einloom._compiler.lowering.memory import assign_slots, form_waves, share_memory
from einloom._compiler.lowering.plan import Fused, describe_steps
from einloom._compiler.lowering.small_loops import inline_small_loops
from einloom._compiler.lowering.step_plan import Homes, StepPlan
from einloom._compiler.partition.collectives import Transport
from einloom._compiler.partition.partition import Partitioned, partition
from einloom._control.collectives import with_collectives_fixed
from einloom._ir.builder import Rewrite
from einloom._ir.graph import Graph
from einloom._ir.primitive import Composite
from einloom._ir.sharding import Sharding
from einloom._ir.verifier import verify
from einloom._passes.simplify import simplify
from einloom._storage.encoding import Encoding
from einloom._storage.layouts import Panels


def split(graph: Graph, sharding: Sharding, transport: Transport) -> Partitioned:
    """The part that this process's shards run, with the collectives that join them to the others."""
    graph = chunk_losses(with_collectives_fixed(graph), sharding)
    return partition(graph.pruned(), sharding, transport)


def optimise(graph: Graph, keep: Callable[[Composite], bool] = has_kernel, rewrite: Rewrite = legalize) -> Graph:
    """Only operations that the back end runs well: the composites to `keep`, and what `rewrite` leaves."""
    graph = chunk_losses(with_collectives_fixed(graph))
    graph = batch_products(graph)
    graph = simplify(graph, keep, rewrite)
    return hoist_invariants(graph)


def fuse(graph: Graph, panel_width: PanelWidth | None, encodings: Sequence[Encoding | None] = ()) -> Fused:
    """A group for each kernel. Without a `panel_width`, products are left to a BLAS library.

    `encodings` are those of the arguments that will be passed in blocks.
    """
    verify(graph)
    region = dataflow(graph, encodings, for_blas=panel_width is None)
    groups = group_nodes(region)
    layouts = LayoutChooser(groups, panel_width)
    return Fused(graph, groups, region.inputs, layouts.constants(), region.outputs, layouts)


def plan(fused: Fused, layouts: Sequence[Panels | None], donated: Sequence[int]) -> StepPlan:
    """The steps and their memory, for one layout of each input. `fused.layouts` chooses those when a call comes."""
    inputs, outputs, homes = fused.inputs, fused.outputs, Homes()
    packed = {buffer: layout for buffer, layout in zip(inputs, layouts) if layout is not None}
    packing = fused.layouts.packing(packed)
    steps = describe_steps(fused.groups, packing, homes)
    steps = share_memory(steps, outputs, dict.fromkeys(inputs[i] for i in donated), homes)
    form_waves(steps, homes)
    slots, slot_sizes = assign_slots(steps, homes, outside={*inputs, *map(homes.of, outputs)})
    if packing.for_cpu:
        steps = inline_small_loops(steps, homes)
    return StepPlan(steps, inputs, outputs, homes, slots, slot_sizes)
