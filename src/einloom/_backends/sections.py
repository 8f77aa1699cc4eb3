"""Cutting a graph into sections where it needs what an accelerator cannot do: Python, MPI, control or a dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from einloom._backends.section_compiler import SectionCompiler
from einloom._control.cond import Cond
from einloom._control.scan import Scan
from einloom._control.while_loop import While
from einloom._errors import warn
from einloom._ir.graph import Graph, Operation
from einloom._ir.primitive import KeepsBlocks
from einloom._ir.value import Value
from einloom._ops.transfers import Transfer


class Site(IntEnum):
    """In the order in which sections take turns."""

    HOST = 0
    LOOP = 1  # one loop or branch, whose bodies Python starts, or one transfer that may stay on the device
    DEVICE = 2


class Section(NamedTuple):
    site: Site
    graph: Graph  # its inputs and outputs are values of the whole graph
    dying: list[int]  # positions of the inputs that no later section reads


def cut_into_sections(graph: Graph, device: SectionCompiler) -> list[Section]:
    """As few as the dependences allow. The last one runs on the device, and gives all of the graph's outputs."""
    groups = _groups(graph, device)
    views = _views_of_arguments(graph, [own for site, group in groups if site is Site.DEVICE for own in group])
    sections: list[Section] = []  # from the last backwards
    needed: set[Value] = set()  # by the sections that follow
    for site, group in reversed(groups):
        is_last = not sections
        if site is Site.DEVICE and len(groups) > 1:
            group = _with_own_views(group, views, set(graph.outputs) if is_last else needed)
            if not (group or is_last):
                continue
        made = dict.fromkeys(result for operation in group for result in operation.results)
        outputs = list(graph.outputs) if is_last else [value for value in made if value in needed]
        used = dict.fromkeys([*(operand for operation in group for operand in operation.operands), *outputs])
        inputs = [value for value in used if value.scope is not None and value not in made]
        dying = [position for position, value in enumerate(inputs) if value not in needed]
        sections.append(Section(site, Graph(inputs, group, outputs), dying))
        needed.difference_update(made)  # an earlier section need not make the same view for a later one
        needed.update(inputs)
    return sections[::-1]


def _groups(graph: Graph, device: SectionCompiler) -> list[tuple[Site, Sequence[Operation]]]:
    """The sites take turns, and an operation goes into the first turn of its own site that finds it ready."""
    turns: dict[int, list[Operation]] = defaultdict(list)
    ready = dict.fromkeys(graph.inputs, 0)
    from_arguments = graph.dependents(graph.inputs)
    # An effect waits for all that was written before it, and all that follows waits for the effect.
    latest = last_effect = 0
    for operation in graph.operations:
        earliest = max((ready.get(operand, 0) for operand in operation.operands), default=0)
        earliest = latest if operation.has_effects else max(earliest, last_effect)
        turn = _next_turn(_site(operation, device, from_arguments), earliest)
        turns[turn].append(operation)
        latest = max(latest, turn)
        if operation.has_effects:
            last_effect = turn
        ready.update(dict.fromkeys(operation.results, turn))
    turns.setdefault(_next_turn(Site.DEVICE, latest), [])

    groups: list[tuple[Site, Sequence[Operation]]] = []
    for turn, operations in sorted(turns.items()):
        site = Site(turn % len(Site))
        groups += [(site, [loop]) for loop in operations] if site is Site.LOOP else [(site, operations)]
    return groups


def _next_turn(site: Site, earliest: int) -> int:
    return earliest + (site - earliest) % len(Site)


def _views_of_arguments(graph: Graph, on_device: Sequence[Operation]) -> list[Operation]:
    """Those that only reshape, transpose or slice an argument, or another such view."""
    given, views = set(graph.inputs), []
    for operation in on_device:
        if isinstance(operation.primitive, KeepsBlocks) and given.issuperset(operation.operands):
            given.update(operation.results)
            views.append(operation)
    return views


def _with_own_views(group: Sequence[Operation], views: list[Operation], wanted: set[Value]) -> list[Operation]:
    """A section makes the views that it reads or must hand on. As another's result, a weight's would be a copy."""
    every_view = set(views)
    others = [operation for operation in group if operation not in every_view]
    read, own = wanted | {operand for operation in others for operand in operation.operands}, []
    for view in reversed(views):
        if not read.isdisjoint(view.results):
            read.update(view.operands)
            own.append(view)
    return [*reversed(own), *others]


def _site(operation: Operation, device: SectionCompiler, from_arguments: set[Value]) -> Site:
    if isinstance(operation.primitive, Transfer) and device.link_end:
        return Site.LOOP
    if operation.primitive.is_effect:
        return Site.HOST
    lacking = [value for value in (*operation.operands, *operation.results) if value.dtype in device.lacking]
    # Python's numbers arrive as float64 scalars, and are not worth a warning.
    for dtype in {value.dtype for value in lacking if value.shape and value in from_arguments} - device.warned:
        device.warned.add(dtype)
        warn(f"{device.name} has no {dtype} arithmetic, so it is done on the host; use float32 to stay on the device")
    if lacking:
        return Site.HOST
    if isinstance(operation.primitive, While | Cond):
        return Site.LOOP
    if device.runs(operation):
        return Site.DEVICE
    return Site.LOOP if isinstance(operation.primitive, Scan) else Site.HOST
