"""A digest of all that the compiler can see in a graph. Graphs with the same one compile to the same plan."""

from __future__ import annotations

import hashlib
import io
import pickle
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from einloom._backends.cpu.runtime.cache_key import COMPILER_SOURCE
from einloom._errors import Location
from einloom._ir.extents import Polynomial, largest_size
from einloom._ir.graph import Graph
from einloom._ir.primitive import LARGEST_FOLDED, Primitive
from einloom._ir.types import TensorType
from einloom._ir.value import Value
from einloom._ops.elementwise import CheckIndex, Elementwise
from einloom._ops.mpi import MpiCall
from einloom._storage.block_table import BlockFormat
from einloom._storage.storage import Storage


class Fingerprint(NamedTuple):
    """The digest has only the numbers of these constants and lines, so other weights and other callers can share it."""

    digest: str
    constants: list[Storage]
    locations: list[Location | None]


class _NotDataError(Exception):
    """The graph holds something that means nothing in another process, such as a user's function."""


def fingerprint(graph: Graph) -> Fingerprint | None:
    written = io.BytesIO()
    writer = _Writer(written)
    try:
        writer.dump(graph)
    except (_NotDataError, pickle.PicklingError, TypeError):
        return None
    return Fingerprint(hashlib.sha256(written.getbuffer()).hexdigest(), list(writer.constants), list(writer.locations))


def _standing_for(*description: object) -> tuple[Callable[..., object], tuple[object, ...]]:
    return tuple, (description,)


class _Writer(pickle.Pickler):
    """Nothing reads this pickle. It is a quick way to write down every field, and it tells 0.0 from -0.0 and False."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.fast = True  # or it would note which equal objects are the same one, and that varies between runs
        self.constants: dict[Storage, int] = {}
        self.locations: dict[Location | None, int] = {}
        self._types: dict[TensorType, int] = {}

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, type):
            if item is not tuple and not COMPILER_SOURCE.has_module(item.__module__):
                raise _NotDataError
            return NotImplemented
        if isinstance(item, Primitive):
            return self._primitive(item)
        if isinstance(item, Graph):
            return self._graph(item)
        if isinstance(item, Polynomial):
            return _standing_for(Polynomial, item.terms)
        if isinstance(item, BlockFormat):
            return _standing_for(BlockFormat, item.name)
        if isinstance(item, np.dtype | np.generic | range):
            return _standing_for(type(item).__name__, item.tobytes() if isinstance(item, np.generic) else str(item))
        if isinstance(item, FunctionType | BuiltinFunctionType | MethodType | Value | Storage):
            raise _NotDataError
        return NotImplemented

    def _primitive(self, primitive: Primitive) -> Any:
        if isinstance(primitive, MpiCall):  # its handles are addresses
            raise _NotDataError
        if isinstance(primitive, Elementwise):
            return _standing_for(type(primitive), primitive.name)
        fields = vars(primitive)
        if isinstance(primitive, CheckIndex):
            fields = fields | {"location": self._line(primitive.location)}
        return _standing_for(type(primitive), fields)

    def _graph(self, graph: Graph) -> Any:
        """Values are numbered as they come up, and each is described then."""
        numbers: dict[Value, int] = {}
        described: list[object] = []

        def number(value: Value) -> int:
            if value not in numbers:
                numbers[value] = len(numbers)
                described.append(self._type(value.type) if value.scope is not None else self._constant(value))
            return numbers[value]

        inputs = list(map(number, graph.inputs))
        operations = [
            (each.primitive, [*map(number, each.operands)], [*map(number, each.results)], self._line(each.location))
            for each in graph.operations
        ]
        outputs = list(map(number, graph.outputs))
        return _standing_for(type(graph), inputs, operations, outputs, described)

    def _type(self, type_: TensorType) -> object:
        """Whole the first time, and then by its number."""
        if (known := self._types.get(type_)) is not None:
            return known
        self._types[type_] = len(self._types)
        return type_

    def _constant(self, value: Value) -> object:
        """The compiler reads only small ones. The others are as good as arguments."""
        storage = value.stored()
        content = storage.read().tobytes() if largest_size(value.shape) <= LARGEST_FOLDED else None
        return self._type(value.type), self.constants.setdefault(storage, len(self.constants)), content

    def _line(self, location: Location | None) -> int:
        return self.locations.setdefault(location, len(self.locations))
