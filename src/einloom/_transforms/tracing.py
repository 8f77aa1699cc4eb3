"""Tracing a Python function of trees, and putting what a transform made of it back into the caller's context."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from einloom._counters import counters
from einloom._errors import ArgumentError
from einloom._ir.builder import Builder, origin
from einloom._ir.extents import Extent, symbol
from einloom._ir.graph import Graph
from einloom._ir.sharding import Sharding
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops.shapes import rename
from einloom._storage.dtypes import converts_within_kind
from einloom._tensor.tensor import Tensor, as_tensor
from einloom._tensor.values.alignment import fit
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.operands import as_type, dtype_error, is_operand, shape_error, show
from einloom._trees import Structure, flatten, leaves_like, unflatten


class Traced(NamedTuple):
    graph: Graph  # its inputs are the arguments, then the captures
    captures: list[Value]  # values of enclosing traces that the function used
    structure: Structure  # of its result

    @property
    def output_types(self) -> list[TensorType]:
        return types_of(self.graph.outputs)

    def tree(self, results: Sequence[Value]) -> Any:
        return as_tree(self.structure, results, self.output_types)


def trace_values(
    function: Callable[[list[Value]], Any], types: Iterable[TensorType], sharding: Sharding | None = None
) -> Traced:
    counters.traces += 1
    with Builder(sharding=sharding) as builder, origin(None):
        results, structure = flatten_values(function(builder.add_inputs(types)), "the function's result")
        return Traced(builder.finish(results), list(builder.captures), structure)


def trace_tree(function: Callable[..., Any], structure: Structure, types: Iterable[TensorType]) -> Traced:
    """Trace `function(*arguments)`, where the tuple of arguments has this structure."""
    return trace_values(lambda values: function(*unflatten(structure, map(Tensor, values))), types)


def leaf_tensor(leaf: Any, what: str) -> Tensor:
    if not is_operand(leaf):
        raise dtype_error(
            f"{what} holds a {type(leaf).__name__}, where only tensors, arrays and numbers can be; "
            "close over it, or mark the argument static"
        )
    return as_tensor(leaf)


def flatten_values(tree: Any, what: str) -> tuple[list[Value], Structure]:
    leaves, structure = flatten(tree)
    return [leaf_tensor(leaf, what)._value for leaf in leaves], structure


def as_tree(structure: Structure, values: Sequence[Value], types: Sequence[TensorType]) -> Any:
    """Tensors with the names of `types`, which passes are free to lose along the way."""
    return unflatten(structure, [Tensor(rename(value, type_.names)) for value, type_ in zip(values, types)])


def conform(what: str, given: Any, expected: TensorType) -> Value:
    """`given` as a value of exactly the expected type. Named axes may be in any order; Python numbers adapt."""
    tensor = leaf_tensor(given, what)
    value = tensor._value
    if tensor._exact is not None and converts_within_kind(value.dtype, expected.dtype):
        value = as_type(tensor, expected.dtype)
    if value.dtype != expected.dtype:
        raise dtype_error(f"{what} must be {expected}, but is {value.type}; convert it with astype")
    if value.names and expected.names and value.rank == len(expected.shape):
        return fit(what, value, expected)
    if value.shape != expected.shape:
        raise shape_error(f"{what} must have the axes {show(expected)}, but has {show(value)}")
    return rename(value, expected.names)


def conform_tree(what: str, tree: Any, structure: Structure, types: Sequence[TensorType]) -> list[Value]:
    try:
        leaves = leaves_like(structure, tree, what)
    except ArgumentError as error:
        raise argument_error(str(error)) from None
    return [conform(what, leaf, type_) for leaf, type_ in zip(leaves, types)]


def positions(what: str, numbers: int | Iterable[int], count: int) -> tuple[int, ...]:
    """Argument numbers, with negative ones counted from the end."""
    listed = as_numbers(what, numbers)
    if not all(-count <= number < count for number in listed):
        raise argument_error(f"{what}={numbers} is out of range for {count} positional arguments")
    resolved = tuple(number % count for number in listed)
    if len(set(resolved)) < len(resolved):
        raise argument_error(f"{what}={numbers} lists an argument twice")
    return resolved


def as_numbers(what: str, numbers: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, numbers if isinstance(numbers, Iterable) else [numbers]))
    except TypeError:
        raise argument_error(f"{what} must be an int or a tuple of ints, not {numbers!r}") from None


def with_arguments(args: Sequence[Any], chosen: Sequence[int], replacements: Iterable[Any]) -> list[Any]:
    replaced = dict(zip(chosen, replacements))
    return [replaced.get(i, argument) for i, argument in enumerate(args)]


def require_callable(transform: str, function: object) -> None:
    if not callable(function):
        raise dtype_error(f"{transform} needs a function, but got a {type(function).__name__}")


def dynamic_bounds(dynamic: Mapping[str, int] | None) -> dict[str, int]:
    bounds = {} if dynamic is None else dynamic
    valid = isinstance(bounds, Mapping) and all(
        isinstance(name, str) and isinstance(bound, int | np.integer) and bound > 0 for name, bound in bounds.items()
    )
    if not valid:
        raise argument_error(f'dynamic must map axis names to positive bounds, as in {{"seq": 512}}, not {dynamic!r}')
    return {name: int(bound) for name, bound in bounds.items()}


def make_dynamic(type_: TensorType, bounds: Mapping[str, int]) -> TensorType:
    """Symbols in place of the dynamic axes. They start at 1, so an empty axis stays static."""
    shape: list[Extent] = list(type_.shape)
    for axis, (name, extent) in enumerate(zip(type_.names or (), type_.shape)):
        if name in bounds and extent != 0:
            if isinstance(extent, int) and extent > bounds[name]:
                raise shape_error(
                    f'"{name}" of {type_} is past its bound of {bounds[name]}; raise the bound in dynamic='
                )
            shape[axis] = symbol(name, bounds[name])
    return TensorType(type_.dtype, tuple(shape), type_.names, type_._encoding)
