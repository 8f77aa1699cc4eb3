"""Which primitives exist, and which a graph uses."""

import pkgutil
from importlib import import_module

from einloom._ir.builder import decomposition
from einloom._ir.graph import Graph
from einloom._ir.primitive import Composite, Primitive
from einloom._ir.value import types_of
from einloom._ops import elementwise
from einloom._ops.reductions import Reduce

_AFTER_TRANSFORMS = (
    "einloom._backends",
    "einloom._compiler.lowering",
    "einloom._compiler.partition",
    "einloom._ops.mpi",
    "einloom._ops.transfers",
    "einloom._control.collectives",  # which needs several ranks; see tests/distributed
)


def primitives_in(graph):
    for operation in graph.operations:
        primitive = operation.primitive
        yield primitive if isinstance(primitive, elementwise.Elementwise) else type(primitive)
        if isinstance(body := getattr(primitive, "body", None), Graph):
            yield from primitives_in(body)
        elif isinstance(primitive, Composite):
            yield from primitives_in(decomposition(primitive, types_of(operation.operands)))


def _kinds(base):
    for kind in base.__subclasses__():
        yield from _kinds(kind)
        yield kind


def traced_primitives():
    """All that a trace in one process can hold: the classes, but each elementwise function by itself."""
    for package in ("_ops", "_control", "_compiler"):  # some of whose modules load only when they are used
        for module in pkgutil.iter_modules(import_module(f"einloom.{package}").__path__):
            import_module(f"einloom.{package}.{module.name}")
    own = {kind for kind in _kinds(Primitive) if kind.__module__.startswith("einloom.") and "name" in vars(kind)}
    kinds = {kind for kind in own if not kind.__module__.startswith(_AFTER_TRANSFORMS)}
    instances = {value for value in vars(elementwise).values() if isinstance(value, elementwise.Elementwise)}
    return kinds - {Reduce} | set(Reduce.__subclasses__()) | instances
