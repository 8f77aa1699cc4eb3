"""Jacobians: a derivative, batched over one direction for each element."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from einloom._ir.builder import Builder, replay
from einloom._ir.extents import Extent, lower_bound, product
from einloom._ir.types import Names, TensorType
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._passes.batch import map_rows, vectorize
from einloom._storage.dtypes import FLOATS
from einloom._tensor.tensor import Tensor
from einloom._transforms.derivatives import Pullback, linearized, of_arguments, refuse, value_structure
from einloom._transforms.tracing import flatten_values, positions, require_callable, trace_tree
from einloom._trees import Structure, count_leaves, flatten, unflatten

# The aux, the structure of the value, and for each of its leaves a block for each leaf of the arguments.
_Jacobian: TypeAlias = tuple[Any, Structure, list[list[Value]]]


def jacfwd(f: Callable[..., Any], argnums: int | Iterable[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian, a column at a time, which suits few inputs. A block has the result's axes, then the argument's."""
    return _jacobian("jacfwd", _by_columns, f, argnums, has_aux)


def jacrev(f: Callable[..., Any], argnums: int | Iterable[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The Jacobian, a row at a time, which suits few results. A block has the result's axes, then the argument's."""
    return _jacobian("jacrev", _by_rows, f, argnums, has_aux)


def hessian(f: Callable[..., Any], argnums: int | Iterable[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The second derivatives, as `jacfwd(jacrev(f))`."""
    argnums = tuple(argnums) if isinstance(argnums, Iterable) else argnums
    return _jacobian("hessian", _by_columns, _jacobian("hessian", _by_rows, f, argnums, has_aux), argnums, has_aux)


def _jacobian(
    transform: str,
    compute: Callable[[str, Callable[..., Any], tuple[Any, ...], bool], _Jacobian],
    f: Callable[..., Any],
    argnums: int | Iterable[int],
    has_aux: bool,
) -> Callable[..., Any]:
    require_callable(transform, f)
    numbers = tuple(argnums) if isinstance(argnums, Iterable) else argnums

    @functools.wraps(f, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        chosen = positions("argnums", numbers, len(args))
        primals = tuple(args[i] for i in chosen)
        aux, outer, blocks = compute(transform, of_arguments(transform, f, args, kwargs, chosen), primals, has_aux)
        inner = flatten(primals if isinstance(numbers, tuple) else primals[0])[1]
        tree = unflatten(outer, [unflatten(inner, map(Tensor, row)) for row in blocks])
        return (tree, aux) if has_aux else tree

    return jacobian


def _by_columns(transform: str, f: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool) -> _Jacobian:
    values, arguments = flatten_values(primals, f"a differentiated argument of {transform}")
    inputs = types_of(values)
    traced, builder = trace_tree(f, arguments, inputs), Builder()
    structure = value_structure(transform, traced, has_aux)
    outputs = traced.output_types[: count_leaves(structure._node)]
    graph = linearized(traced.graph, range(len(values)), builder, len(outputs))

    fixed, (count, directions) = [*values, *traced.captures], _basis(inputs)
    flags = [False] * len(fixed) + [True] * len(directions) + [False] * len(builder.captures)
    results, batched = vectorize(graph, [*fixed, *directions, *builder.captures], flags, count)
    primal = len(traced.graph.outputs)
    stacks = shapes.map_all(results[primal:], batched[primal:], count)
    blocks = []
    for columns, output in zip(stacks, outputs):
        parts = [shapes.move_axis(part, 0, part.rank - 1) for part in _parts(columns, inputs)]
        blocks.append([_block(part, output, own) for part, own in zip(parts, inputs)])
    if not has_aux:
        return None, structure, blocks
    if lower_bound(count) == 0:  # there may be no row to take them from
        return traced.tree(replay(traced.graph, fixed))[1], structure, blocks
    # A loop gives even its primal results a row for each direction, all alike.
    own = [shapes.at_position(x, 0, 0) if has_rows else x for x, has_rows in zip(results[:primal], batched)]
    return traced.tree(own)[1], structure, blocks


def _by_rows(transform: str, f: Callable[..., Any], primals: tuple[Any, ...], has_aux: bool) -> _Jacobian:
    way_back = Pullback(transform, f, primals, has_aux)
    for output in way_back.types:
        if output.dtype not in FLOATS:
            raise refuse(f"{transform} needs a function that returns floats, not {output}; use has_aux=True for others")
    aux = way_back.results()[1] if has_aux else None
    count, seeds = _basis(way_back.types)
    rows = map_rows(way_back.pull_back_values, seeds, count)
    parts = [_parts(own, way_back.types) for own in rows]
    blocks = [
        [_block(own[i], output, argument) for own, argument in zip(parts, way_back.argument_types)]
        for i, output in enumerate(way_back.types)
    ]
    return aux, way_back.structure, blocks


def _basis(types: Sequence[TensorType]) -> tuple[Extent, list[Value]]:
    """How many elements these have together, and for each type that many rows. Each row has one 1 among them."""
    sizes = [product(type_.shape) for type_ in types]
    count: Extent = sum(sizes)
    basis = []
    start: Extent = 0
    for type_, size in zip(types, sizes):
        shape = (count, *type_.shape)
        numbers = shapes.reshape(ew.add(shapes.iota((size,), 0), start), type_.shape)
        ones = ew.equal(shapes.iota(shape, 0), shapes.broadcast(numbers, shape, range(1, len(shape))))
        basis.append(ew.cast(ones, type_.dtype))
        start = start + size
    return count, basis


def _parts(rows: Value, types: Sequence[TensorType]) -> list[Value]:
    """The rows that `_basis` made for each type."""
    cut = shapes.Split(0, tuple(product(type_.shape) for type_ in types))
    return [shapes.narrow(rows, 0, part.start, part.size) for part in cut.slices()]


def _block(x: Value, output: TensorType, argument: TensorType) -> Value:
    return shapes.reshape(x, output.shape + argument.shape, _joined_names(output, argument))


def _joined_names(output: TensorType, argument: TensorType) -> Names:
    """An argument's axis whose name is taken gains primes. If either has unnamed axes, so has the block."""
    if any(type_.shape and type_.names is None for type_ in (output, argument)):
        return None
    names = list(output.names or ())
    for name in argument.names or ():
        primed = name
        while primed in names or (primed != name and primed in (argument.names or ())):
            primed += "'"
        names.append(primed)
    return tuple(names) or None
