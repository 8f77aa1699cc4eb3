"""`scan`, `while_loop`, `cond` and `checkpoint`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einloom._control.cond import emit_cond
from einloom._control.recompute import Recompute
from einloom._control.scan import Scan
from einloom._control.while_loop import emit_while
from einloom._ir.builder import Builder, emit, origin, replay
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.types import TensorType, distinct_names, with_encoding
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops.shapes import rename
from einloom._passes.batch import one_row
from einloom._passes.effects import with_a_result
from einloom._storage import dtypes
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor, wrap
from einloom._tensor.values.axes import as_shape
from einloom._tensor.values.operands import as_type, common_dtype, dtype_error, is_operand, shape_error, show, weak
from einloom._transforms.tracing import (
    as_tree,
    conform,
    conform_tree,
    flatten_values,
    leaf_tensor,
    require_callable,
    trace_values,
    with_arguments,
)
from einloom._trees import Structure, flatten, unflatten


@explains_keywords
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each `x` along the first axis of `xs`. Gives the last carry and the `y`s.

    The stacked results keep that axis's name, if it and they have names.
    """
    require_callable("scan", step)
    leaves, of_carry = flatten(init)
    starts = [leaf_tensor(leaf, "the carry of scan") for leaf in leaves]
    sliced, of_xs = flatten_values(xs, "the xs of scan")
    count = _length(sliced, length)
    carries = [start._value for start in _settled_numbers(step, starts, of_carry, sliced, of_xs)]

    def body(values: list[Value]) -> Any:
        tensors = list(map(Tensor, values))
        returned = step(unflatten(of_carry, tensors[: len(carries)]), unflatten(of_xs, tensors[len(carries) :]))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise dtype_error("scan needs a step that returns (carry, y); return None for a y that you do not need")
        new = conform_tree("the carry that scan's step returns", returned[0], of_carry, types_of(carries))
        return list(map(Tensor, new)), returned[1]

    plain = [with_encoding(carry.type, None) for carry in carries]  # only the first could be in blocks
    traced = trace_values(body, [*plain, *[one_row(x.type) for x in sliced]])
    inputs, rows = traced.graph.inputs, len(carries) + len(sliced)
    ordered = [*inputs[: len(carries)], *inputs[rows:], *inputs[len(carries) : rows]]
    graph = with_a_result(Graph(ordered, traced.graph.operations, traced.graph.outputs).pruned())
    results = emit(
        Scan(graph, count, len(carries), len(traced.captures), bool(reverse)), *carries, *traced.captures, *sliced
    )
    name = next((x.names[0] for x in sliced if x.names), None)
    types = traced.output_types
    for i, row in enumerate(types[len(carries) :], len(carries)):
        names = distinct_names((name, *(row.names or [None] * len(row.shape))))
        types[i] = TensorType(row.dtype, (count, *row.shape), names)
    final, stacked = as_tree(traced.structure, results, types)
    return unflatten(of_carry, final), stacked


def _settled_numbers(
    step: Callable[[Any, Any], Any], starts: list[Tensor], of_carry: Structure, sliced: list[Value], of_xs: Structure
) -> list[Tensor]:
    """The carries, with each Python number in the dtype that the steps turn it into. It stays one if it meets no other.

    One step may not tell: in `a, b = b, b + x`, the dtype of `x` reaches `a` in the second.
    """
    numbers, carries = sum(map(_is_number, starts)), starts
    while numbers:
        results = _after_one_step(step, carries, of_carry, sliced, of_xs)
        before, carries = carries, list(map(_settled, starts, carries, results))
        widened = any(old.dtype != new.dtype for old, new in zip(before, carries))
        some_settled = 0 < sum(map(_is_number, carries)) < sum(map(_is_number, before))
        if numbers == 1 or not (widened or some_settled):
            break
    return carries


def _after_one_step(
    step: Callable[[Any, Any], Any], carries: list[Tensor], of_carry: Structure, sliced: list[Value], of_xs: Structure
) -> list[Tensor]:
    """Only their dtypes may be looked at. A step that returns the wrong structure is reported by the real trace."""
    with Builder() as builder, origin(None):
        inputs = builder.add_inputs([(carry._exact or carry._value).type for carry in carries])
        rows = builder.add_inputs([one_row(x.type) for x in sliced])
        tensors = list(map(_like, carries, inputs))
        returned = step(unflatten(of_carry, tensors), unflatten(of_xs, map(Tensor, rows)))
        leaves, structure = flatten(returned[0] if isinstance(returned, tuple | list) and returned else None)
        return [leaf_tensor(leaf, "the carry of a loop") for leaf in leaves] if structure == of_carry else carries


def _settled(start: Tensor, carry: Tensor, result: Tensor) -> Tensor:
    if not _is_number(start):
        return start
    value = as_type(start, common_dtype([carry, result]))
    return wrap(weak(value)) if _is_number(carry) and _is_number(result) else Tensor(value)


def _is_number(x: Tensor) -> bool:
    """Whether it is a Python number, or comes from such alone."""
    return x._exact is not None


def _like(x: Tensor, value: Value) -> Tensor:
    """`value` as a tensor, which adapts to what it meets if `x` does."""
    return wrap(weak(value)) if _is_number(x) else Tensor(value)


def _length(sliced: list[Value], length: int | None) -> Extent:
    if any(x.rank == 0 for x in sliced):
        raise shape_error(f"scan: each of xs needs a first axis to loop over, but they are {types_of(sliced)}")
    lengths = {x.shape[0] for x in sliced} | set(() if length is None else as_shape("scan", [length]))
    if len(lengths) != 1:
        found = ", ".join([*map(show, sliced), *([] if length is None else [f"length={length}"])])
        raise shape_error(
            f"scan: the first axes must agree, but got {found}" if lengths else "scan needs xs or length="
        )
    return lengths.pop()


@explains_keywords
def while_loop(go_on: Callable[[Any], Any], step: Callable[[Any], Any], init: Any) -> Any:
    """Run `carry = step(carry)` for as long as `go_on(carry)`, and give the last carry. It has no reverse mode."""
    require_callable("while_loop", go_on)
    require_callable("while_loop", step)
    leaves, structure = flatten(init)
    starts = [leaf_tensor(leaf, "the carry of while_loop") for leaf in leaves]
    # Those that stay Python numbers keep their 64 bits and go on adapting, as they would in Python's own loop.
    starts = _settled_numbers(lambda carry, _: (step(carry), None), starts, structure, [], flatten(None)[1])
    carries = [start._exact or start._value for start in starts]
    types = [with_encoding(carry.type, None) for carry in carries]

    def as_carry(values: Sequence[Value]) -> Any:
        return unflatten(structure, list(map(_like, starts, values)))

    def checked_test(values: list[Value]) -> Tensor:
        verdict = _scalar("what while_loop's go_on returns", go_on(as_carry(values)))
        if verdict.dtype != dtypes.BOOL:
            raise dtype_error(f"while_loop's go_on must return a boolean, not {verdict.type}; compare it with a number")
        return Tensor(verdict)

    def checked_step(values: list[Value]) -> list[Tensor]:
        new = conform_tree("the carry that while_loop's step returns", step(as_carry(values)), structure, types)
        return list(map(Tensor, new))

    test, body = trace_values(checked_test, types), trace_values(checked_step, types)

    def with_verdict(values: list[Value]) -> list[Value]:
        return [*replay(test.graph.pruned(), [*values, *test.captures]), *values]

    final = emit_while(
        with_verdict(carries), lambda state: with_verdict(replay(body.graph.pruned(), state[1:] + body.captures))
    )
    return as_carry([rename(value, type_.names) for value, type_ in zip(final[1:], types)])


@explains_keywords
def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if the scalar `predicate` is true, else `if_false(*operands)`. Only that one runs.

    Both are traced, and must give the same structure, dtypes and axes.
    """
    require_callable("cond", if_true)
    require_callable("cond", if_false)
    chosen = _scalar("the predicate of cond", predicate)
    chosen = chosen if chosen.dtype == dtypes.BOOL else ew.not_equal(chosen, 0)
    given, of_operands = flatten(operands)
    tensors = [leaf_tensor(leaf, "an operand of cond") for leaf in given]
    builders, results, structures = (Builder(), Builder()), [], []
    for builder, branch in zip(builders, (if_true, if_false)):
        with builder, origin(None):
            leaves, structure = flatten(branch(*unflatten(of_operands, tensors)))
            results.append([leaf_tensor(leaf, "the result of a branch of cond") for leaf in leaves])
        structures.append(structure)
    if structures[0] != structures[1]:
        raise dtype_error(
            f"the branches of cond must return the same structure, but if_true gives {structures[0]} "
            f"and if_false gives {structures[1]}"
        )
    types, outputs = list(map(_common_type, *results)), []
    for builder, name, own in zip(builders, ("if_true", "if_false"), results):
        what = f"to match the other branch of cond, a result of {name}"
        with builder:
            outputs.append([conform(what, tensor, type_) for tensor, type_ in zip(own, types)])
    values = filter(None, emit_cond(chosen, builders, outputs))
    named = [rename(value, type_.names) for value, type_ in zip(values, types)]
    both_numbers = [_is_number(a) and _is_number(b) for a, b in zip(*results)]
    return unflatten(structures[0], [wrap(weak(x)) if both else Tensor(x) for x, both in zip(named, both_numbers)])


def _scalar(what: str, given: Any) -> Value:
    if not is_operand(given):
        raise dtype_error(f"{what} must be a scalar, but is a {type(given).__name__}")
    tensor = leaf_tensor(given, what)
    if tensor.ndim:
        raise shape_error(
            f"{what} must be a scalar, but is {tensor._value.type}; reduce it with any or all, "
            "or decide for each element with el.where or el.vmap"
        )
    return tensor._exact or tensor._value


def _common_type(a: Tensor, b: Tensor) -> TensorType:
    """A Python number takes the dtype of the other branch's result, and unnamed axes take its names."""
    typed = [x.dtype for x in (a, b) if not _is_number(x)]
    exact = [x._exact.dtype for x in (a, b) if x._exact is not None]
    like = (a if a.names or not b.names else b)._value
    return TensorType(typed[0] if typed else dtypes.promote(*exact), like.shape, like.names)


@explains_keywords
def checkpoint(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, whose intermediate values the backward pass computes again instead of keeping them."""
    require_callable("checkpoint", f)

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten((args, kwargs))
        chosen = [
            i
            for i, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor | np.ndarray) and not getattr(leaf, "_exact", None)
        ]
        values = [leaf_tensor(leaves[i], "an argument")._value for i in chosen]

        def body(inputs: list[Value]) -> Any:
            positional, keywords = unflatten(structure, with_arguments(leaves, chosen, map(Tensor, inputs)))
            return f(*positional, **keywords)

        traced = trace_values(body, types_of(values))
        return traced.tree(emit(Recompute(with_a_result(traced.graph.pruned())), *values, *traced.captures))

    return checkpointed
