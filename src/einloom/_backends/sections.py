"""Cutting a graph where it needs what a device cannot do: Python, MPI, a loop or a dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from einloom._backends.residency import Device
from einloom._control.scan import Scan
from einloom._errors import warn
from einloom._ir.graph import Graph, Operation, Value


class Place(IntEnum):
    """In the order in which stages take turns."""

    HOST = 0
    LOOP = 1  # one scan, whose iterations Python starts
    DEVICE = 2


class Stage(NamedTuple):
    place: Place
    graph: Graph  # its inputs and outputs are values of the whole graph
    dying: list[int]  # positions of the inputs that no later stage reads


def cut_into_stages(graph: Graph, device: Device) -> list[Stage]:
    """As few as the dependences allow. The last one runs on the device, and gives all of the graph's outputs."""
    turns: dict[int, list[Operation]] = defaultdict(list)
    ready = dict.fromkeys(graph.inputs, 0)
    from_arguments = graph.dependents(graph.inputs)
    for operation in graph.operations:
        earliest = max((ready.get(operand, 0) for operand in operation.operands), default=0)
        turn = earliest + (_place(operation, device, from_arguments) - earliest) % len(Place)
        turns[turn].append(operation)
        ready.update(dict.fromkeys(operation.results, turn))
    last = max(turns, default=0)
    turns.setdefault(last + (Place.DEVICE - last) % len(Place), [])

    groups: list[tuple[Place, Sequence[Operation]]] = []
    for turn, operations in sorted(turns.items()):
        place = Place(turn % len(Place))
        groups += [(place, [loop]) for loop in operations] if place is Place.LOOP else [(place, operations)]
    stages: list[Stage] = []
    needed: set[Value] = set()
    for place, group in reversed(groups):
        made = dict.fromkeys(result for operation in group for result in operation.results)
        outputs = [value for value in made if value in needed] if stages else list(graph.outputs)
        used = dict.fromkeys([*(operand for operation in group for operand in operation.operands), *outputs])
        inputs = [value for value in used if value.scope is not None and value not in made]
        dying = [position for position, value in enumerate(inputs) if value not in needed]
        stages.append(Stage(place, Graph(inputs, group, outputs), dying))
        needed.update(inputs)
    return stages[::-1]


def _place(operation: Operation, device: Device, from_arguments: set[Value]) -> Place:
    lacking = [value for value in (*operation.operands, *operation.results) if value.dtype in device.lacking]
    # Python's numbers arrive as float64 scalars, and are not worth a warning.
    for dtype in {value.dtype for value in lacking if value.shape and value in from_arguments} - device.warned:
        device.warned.add(dtype)
        warn(f"{device.name} has no {dtype} arithmetic, so it is done on the host; use float32 to stay on the device")
    if lacking:
        return Place.HOST
    if device.runs(operation):
        return Place.DEVICE
    return Place.LOOP if isinstance(operation.primitive, Scan) else Place.HOST
