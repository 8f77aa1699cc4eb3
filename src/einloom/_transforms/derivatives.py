"""Derivatives of functions. Reverse mode is forward mode, transposed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from einloom._compiler.chunked_loss import chunk_losses
from einloom._errors import DifferentiationError, caller_location, located
from einloom._ir.builder import Builder, replay
from einloom._ir.graph import Graph
from einloom._ir.primitive import Linear
from einloom._ir.value import Value, types_of
from einloom._ops.shapes import full, or_zeros, rename
from einloom._passes.backward import Transposer
from einloom._passes.forward import push_forward
from einloom._storage.dtypes import FLOATS
from einloom._tensor.values.operands import dtype_error
from einloom._transforms.tracing import (
    Traced,
    as_tree,
    conform_tree,
    flatten_values,
    positions,
    require_callable,
    trace_tree,
    with_arguments,
)
from einloom._trees import Structure, count_leaves, flatten, unflatten


def refuse(message: str) -> DifferentiationError:
    return DifferentiationError(located(message, caller_location()))


def linearized(graph: Graph, wrt: Sequence[int], builder: Builder, count: int | None = None) -> Graph:
    """`(*primals, *tangents of wrt, *what custom rules captured) -> (*outputs, *tangents of the first count)`."""
    with builder:
        graph = chunk_losses(graph, builder.sharding)
        primals = builder.add_inputs(types_of(graph.inputs))
        tangents = dict(zip(wrt, builder.add_inputs(graph.inputs[i].type for i in wrt)))
        outputs, slopes = push_forward(graph, primals, [tangents.get(i) for i in range(len(primals))], count)
        types = types_of(graph.outputs)
        results = [*outputs, *map(or_zeros, slopes[:count], types)]
        return builder.finish(rename(value, type_.names) for value, type_ in zip(results, types * 2)).pruned()


def _floats(values: Sequence[Value]) -> list[int]:
    return [i for i, value in enumerate(values) if value.dtype in FLOATS]


def value_structure(transform: str, traced: Traced, has_aux: bool) -> Structure:
    """Of what is differentiated, whose leaves come first among the results."""
    if not has_aux:
        return traced.structure
    node = traced.structure._node
    if node is None or node[0] not in (tuple, list) or len(node[2]) != 2:
        raise refuse(
            f"{transform} with has_aux=True needs a function that returns (value, aux), not {traced.structure}"
        )
    return Structure(node[2][0])


def jvp(
    f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`f(*primals)`, and its derivative in the direction `tangents`. Tangents of integers are ignored.

    With `has_aux`, `f` returns `(value, aux)`, and this gives the value, its derivative and the aux.
    """
    require_callable("jvp", f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise dtype_error("jvp takes its primals and tangents as tuples, one entry per argument: jvp(f, (x,), (dx,))")
    values, structure = flatten_values(tuple(primals), "the primals of jvp")
    directions = conform_tree("the tangents of jvp", tuple(tangents), structure, types_of(values))
    traced, builder, wrt = trace_tree(f, structure, types_of(values)), Builder(), _floats(values)
    of_value = value_structure("jvp", traced, has_aux)
    types = traced.output_types[: count_leaves(of_value._node)]
    graph = linearized(traced.graph, wrt, builder, len(types))
    results = replay(graph, [*values, *traced.captures, *[directions[i] for i in wrt], *builder.captures])
    count = len(traced.graph.outputs)
    returned, slopes = traced.tree(results[:count]), as_tree(of_value, results[count:], types)
    return (returned[0], slopes, returned[1]) if has_aux else (returned, slopes)


class Pullback:
    """A function's results at some arguments, and the way back from cotangents of the first of them."""

    def __init__(self, transform: str, f: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool) -> None:
        values, self._arguments = flatten_values(primals, f"a differentiated argument of {transform}")
        self.argument_types, self._wrt = types_of(values), _floats(values)
        self._traced = traced = trace_tree(f, self._arguments, self.argument_types)
        self.structure = value_structure(transform, traced, has_aux)
        self.types = traced.output_types[: count_leaves(self.structure._node)]
        builder = Builder()
        graph = linearized(traced.graph, self._wrt, builder, len(self.types))
        linear = [Linear(values[i].type) for i in self._wrt]
        self._transposer = Transposer(graph, [*values, *traced.captures, *linear, *builder.captures])

    def results(self) -> Any:
        return self._traced.tree(self._transposer.primal_outputs(len(self._traced.graph.outputs)))

    def pull_back_values(self, cotangents: Sequence[Value]) -> list[Value]:
        pulled = dict(zip(self._wrt, self._transposer.pull_back(cotangents)))
        return [or_zeros(pulled.get(i), type_) for i, type_ in enumerate(self.argument_types)]

    def pull_back(self, cotangents: Sequence[Value]) -> tuple[Any, ...]:
        result: tuple[Any, ...] = as_tree(self._arguments, self.pull_back_values(cotangents), self.argument_types)
        return result


def vjp(f: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`f(*primals)`, and a function from its cotangent to a tuple with one cotangent per primal (then aux)."""
    require_callable("vjp", f)
    way_back = Pullback("vjp", f, primals, has_aux)

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        return way_back.pull_back(conform_tree("the cotangent", cotangent, way_back.structure, way_back.types))

    results = way_back.results()
    return (results[0], pullback, results[1]) if has_aux else (results, pullback)


def of_arguments(
    transform: str, f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], chosen: Sequence[int]
) -> Callable[..., Any]:
    """`f` as a function of the chosen arguments alone, which must be floats."""

    def of_chosen(*values: Any) -> Any:
        for leaf in flatten(values)[0]:
            if leaf.dtype not in FLOATS:
                raise refuse(f"{transform} cannot differentiate with respect to {leaf._value.type}; make it a float")
        return f(*with_arguments(args, chosen, values), **kwargs)

    return of_chosen


def _gradient(
    transform: str, f: Callable[..., Any], argnums: int | Iterable[int], has_aux: bool, with_value: bool
) -> Callable[..., Any]:
    require_callable(transform, f)
    numbers = tuple(argnums) if isinstance(argnums, Iterable) else argnums

    @functools.wraps(f, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        chosen = positions("argnums", numbers, len(args))
        of_chosen = of_arguments(transform, f, args, kwargs, chosen)
        way_back = Pullback(transform, of_chosen, tuple(args[i] for i in chosen), has_aux)
        if way_back.structure._node is not None or way_back.types[0].shape or way_back.types[0].dtype not in FLOATS:
            returned = unflatten(way_back.structure, way_back.types)
            raise refuse(
                f"{transform} needs a function that returns a float scalar, but it returns {returned}; "
                "reduce it with sum or mean, return other values with has_aux=True, or use el.vjp"
            )
        results: Any = way_back.results() if with_value or has_aux else None
        gradients = way_back.pull_back([full(1, way_back.types[0])])
        gradient = gradients if isinstance(numbers, tuple) else gradients[0]
        if with_value:
            return results, gradient
        return (gradient, results[1]) if has_aux else gradient

    return differentiated


def grad(f: Callable[..., Any], argnums: int | Iterable[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The gradient of a scalar function. With `has_aux`, `f` returns `(value, aux)` and this `(gradient, aux)`."""
    return _gradient("grad", f, argnums, has_aux, with_value=False)


def value_and_grad(
    f: Callable[..., Any], argnums: int | Iterable[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `grad`, but gives `(value, gradient)`, or with `has_aux` `((value, aux), gradient)`."""
    return _gradient("value_and_grad", f, argnums, has_aux, with_value=True)
