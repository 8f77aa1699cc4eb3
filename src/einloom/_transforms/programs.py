"""Programs as values: tracing one, interpreting it, compiling it and binding it to arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from einloom._backends.device import Device, Prepared
from einloom._backends.registry import find_device
from einloom._ir.builder import context, foreign_value, replay, tracing
from einloom._ir.extents import Binding, Extent, Symbol, as_symbol, evaluate, lower_bound, upper_bound
from einloom._ir.graph import Graph
from einloom._ir.printer import format_graph
from einloom._ir.types import TensorType, bind_type
from einloom._ir.value import Value, types_of
from einloom._ir.verifier import verify
from einloom._ops.shapes import rename
from einloom._storage.dtypes import as_dtype
from einloom._storage.storage import Source
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import as_names, as_shape
from einloom._tensor.values.operands import dtype_error, shape_error, show
from einloom._transforms.tracing import conform, dynamic_bounds, leaf_tensor, make_dynamic, require_callable, trace_tree
from einloom._trees import flatten


def spec(dtype: Any, shape: Any = None, names: Any = None, **sizes: int) -> TensorType:
    """The type of a tensor: `spec("float32", (4, 3))`, or with named axes `spec("float32", m=4, k=3)`."""
    if sizes and (shape is not None or names is not None):
        raise argument_error("spec takes either a shape (and names) or sizes by name, not both")
    extents = as_shape("spec", sizes.values() if shape is None else shape)
    return TensorType(as_dtype(dtype), extents, as_names("spec", tuple(sizes) or names, extents))


def trace(f: Callable[..., Any], *specs: Any, dynamic: Mapping[str, int] | None = None) -> Program:
    """The program that `f` computes on arguments like `specs`, which are trees of specs or of example tensors."""
    require_callable("trace", f)
    leaves, structure = flatten(specs)
    types = [leaf if isinstance(leaf, TensorType) else leaf_tensor(leaf, "a spec")._value.type for leaf in leaves]
    bounds = dynamic_bounds(dynamic)
    traced = trace_tree(f, structure, [make_dynamic(type_, bounds) for type_ in types])
    if traced.captures:
        raise foreign_value(traced.captures[0])
    return Program(traced.graph)


class Program:
    """A traced function from tensors to tensors. Calling it runs the reference interpreter."""

    def __init__(self, graph: Graph) -> None:
        verify(graph)
        self._graph = graph
        found = [as_symbol(extent) for value in graph.inputs for extent in value.shape]
        self._symbols = [symbol for symbol in dict.fromkeys(found) if symbol is not None]

    @property
    def inputs(self) -> tuple[TensorType, ...]:
        return tuple(types_of(self._graph.inputs))

    @property
    def outputs(self) -> tuple[TensorType, ...]:
        return tuple(types_of(self._graph.outputs))

    def __repr__(self) -> str:
        return format_graph(self._graph)

    def __call__(self, *arrays: Any) -> tuple[Tensor, ...]:
        binding = self._binding(arrays)
        values = [
            conform(f"argument {i}", x, bind_type(t, binding)) for i, (x, t) in enumerate(zip(arrays, self.inputs))
        ]
        results = replay(self._graph, values, binding)
        return tuple(Tensor(rename(value, output.names)) for value, output in zip(results, self._graph.outputs))

    def _binding(self, arrays: Sequence[Any]) -> dict[Symbol, Extent]:
        """The dynamic extents, each from the first argument that has it."""
        if len(arrays) != len(self._graph.inputs):
            raise dtype_error(
                f"the program takes {len(self.inputs)} tensors, {list(self.inputs)}, but got {len(arrays)}"
            )
        binding: dict[Symbol, Extent] = {}
        for i, (given, value) in enumerate(zip(arrays, self._graph.inputs) if self._symbols else ()):
            found = given if isinstance(given, np.ndarray) else leaf_tensor(given, f"argument {i}")._value
            shape = found.shape
            if isinstance(found, Value) and found.names and set(found.names) == set(value.names or ()):
                shape = tuple(shape[found.names.index(name)] for name in value.names or ())
            for symbol, extent in zip(map(as_symbol, value.shape), shape):
                if symbol is None or symbol in binding:
                    continue
                binding[symbol] = extent
                if lower_bound(extent) < 1 or upper_bound(extent) > symbol.bound:
                    raise shape_error(
                        f'argument {i} has the shape {list(shape)}, but "{symbol}" in {show(value)} '
                        f"must be from 1 to {symbol.bound}"
                    )
        return binding


def require_program(operation: str, program: object) -> None:
    if not isinstance(program, Program):
        raise dtype_error(f"{operation} needs a program from el.trace, but got a {type(program).__name__}")


def compile(program: Program, device: str = "cpu") -> Executable:
    """Machine code for a program."""
    require_program("compile", program)
    return Executable(program, find_device(device))


class Executable:
    def __init__(self, program: Program, device: Device) -> None:
        self._program = program
        self._compiled = device.compile(program._graph, program._symbols)
        self._arena_bytes = self._compiled.arena_bytes(tuple(symbol.bound for symbol in program._symbols))

    @property
    def arena_bytes(self) -> int:
        """The memory for intermediate tensors, with dynamic axes at their bounds. A call takes only what it needs."""
        return self._arena_bytes

    def __call__(self, *arrays: Any) -> tuple[Tensor, ...]:
        if tracing():
            return self._program(*arrays)
        call = self._prepare(arrays)
        call.run(returns_results=True)
        return tuple(map(Tensor, call.prepared.results))

    def bind(self, *arrays: Any) -> Bound:
        """Fix the arguments. NumPy arrays are kept, not copied, and each run reads them afresh."""
        for i, (array, type_) in enumerate(zip(arrays, self._program.inputs)):
            if isinstance(array, np.ndarray) and not (array.flags.c_contiguous and array.dtype.isnative):
                raise argument_error(
                    f"bind: argument {i} ({type_}) is not contiguous in native byte order, so later changes to it "
                    "would go unseen; bind np.ascontiguousarray(...) of it and write to that"
                )
        for tensor in arrays:
            if isinstance(tensor, Tensor) and tensor._value.storage is not None:
                tensor._value.storage.mark_shared()  # donating it later must not overwrite what runs read
        return Bound(self._prepare(arrays))

    def _prepare(self, arrays: Sequence[Any]) -> _ExecutableCall:
        binding = self._program._binding(arrays)
        sources: list[Source] = []
        for i, (given, value) in enumerate(zip(arrays, self._program._graph.inputs)):
            expected = bind_type(value.type, binding) if binding else value.type
            if isinstance(given, np.ndarray) and (given.dtype, given.shape) == (expected.dtype, expected.shape):
                sources.append(np.asarray(given))
                continue
            conformed = conform(f"argument {i}", given, expected)
            if conformed.scope is not None:
                raise foreign_value(conformed)
            # Renaming would take a snapshot of another bound executable's output, where it should be followed.
            same = isinstance(given, Tensor) and given._exact is None and given.names in (None, expected.names)
            sources.append(given._value.stored() if same else conformed.stored())
        extents = {symbol: evaluate(binding[symbol], {}) for symbol in self._program._symbols}
        prepared = self._compiled.prepare(sources, tuple(extents.values()))
        return _ExecutableCall(prepared, self._program._graph, extents, sources)


class _ExecutableCall(NamedTuple):
    prepared: Prepared
    graph: Graph
    binding: Binding
    arguments: Sequence[Source]

    def run(self, returns_results: bool) -> None:
        self.prepared.run()
        if (watch := context.watch) is not None:
            watch.after_compiled(self.graph, self.binding, self.arguments, self.prepared.results, not returns_results)


class Bound:
    """An executable with its arguments, results and arena all in place. Run it from one thread at a time."""

    def __init__(self, call: _ExecutableCall) -> None:
        self._call = call
        for value in call.prepared.results:
            value.stored().mark_volatile()
        self._outputs = tuple(map(Tensor, call.prepared.results))

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The only tensors that change: each run overwrites them."""
        return self._outputs

    def run(self) -> None:
        self._call.run(returns_results=False)
