"""Expand composites, fold constants, share common subexpressions and drop dead code.

Names have done their job by now, so a result may come back with other names than it had.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from einloom._errors import OutOfRangeError
from einloom._ir.builder import Builder, Rewrite, eagerly, emit, emit_one, replay, result_types
from einloom._ir.extents import Polynomial, Shape, largest_size
from einloom._ir.graph import Graph, has_effects, with_bodies
from einloom._ir.primitive import LARGEST_FOLDED, Composite, Primitive
from einloom._ir.value import Value, types_of
from einloom._ops import elementwise as ew
from einloom._ops.contraction import Contract
from einloom._ops.indexing import Scatter
from einloom._ops.shapes import Broadcast, Iota, Reshape, broadcast, reshape
from einloom._storage import dtypes


def simplify(graph: Graph, keep: Callable[[Composite], bool], legalize: Rewrite | None = None) -> Graph:
    """`keep` says which composites the back end runs whole; `legalize` rewrites what it cannot run."""
    with _Simplifier(keep, legalize) as builder:
        outputs = replay(graph.pruned(), builder.add_inputs(types_of(graph.inputs)))
        return builder.finish(outputs).pruned()


def uniform_value(value: Value, producers: Mapping[Value, Any]) -> Any:
    """The number that fills `value`, if it is a constant scalar or a broadcast of one."""
    while value in producers and isinstance(producers[value].primitive, Broadcast | Reshape):
        value = producers[value].operands[0]
    return value.stored().read().item() if value.scope is None and set(value.shape) <= {1} else None


def _is_dynamic(parameter: object) -> bool:
    return isinstance(parameter, Polynomial)


def _is_small(shape: Shape) -> bool:
    return not any(map(_is_dynamic, shape)) and largest_size(shape) <= LARGEST_FOLDED


class _Simplifier(Builder):
    def __init__(self, keep: Callable[[Composite], bool], legalize: Rewrite | None) -> None:
        super().__init__(self._rewrite)
        self._keep, self._legalize = keep, legalize
        self._seen: dict[Hashable, Sequence[Value]] = {}

    def _rewrite(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        if has_effects(primitive):
            return [self.own(result) for result in self._simplified(primitive, operands)]
        key = primitive, *operands
        if (results := self._seen.get(key)) is None:
            results = self._seen[key] = [self.own(result) for result in self._simplified(primitive, operands)]
        return results

    def _simplified(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value]:
        if isinstance(primitive, Composite) and not self._keep(primitive):
            shared = self._seen
            self._seen = {} if primitive.recomputed else shared
            results = primitive.decompose(*operands)
            self._seen = shared
            return results
        simpler = self._algebra(primitive, operands)
        if simpler is not None:
            return [simpler]
        replaced = self._folded(primitive, operands) or (self._legalize and self._legalize(primitive, operands))
        return replaced or self.append(with_bodies(primitive, self._simple_body), operands)

    def _simple_body(self, body: Graph) -> Graph:
        return simplify(body, self._keep, self._legalize)

    def _folded(self, primitive: Primitive, operands: Sequence[Value]) -> Sequence[Value] | None:
        # Broadcasts and iotas cost nothing as they are, and something as stored constants.
        if not primitive.foldable or isinstance(primitive, Broadcast | Iota):
            return None
        if any(self._source(x).scope is not None for x in operands):
            return None
        types = [*types_of(operands), *result_types(primitive, types_of(operands))]
        if not all(_is_small(t.shape) for t in types) or any(map(_is_dynamic, vars(primitive).values())):
            return None
        try:
            with eagerly():
                return emit(primitive, *map(self._concrete, operands))
        except OutOfRangeError:
            return None  # raised at run time, if the operation is ever reached

    def _source(self, value: Value) -> Value:
        made = self._made_by(value, Broadcast)
        return value if made is None else made[1][0]

    def _concrete(self, value: Value) -> Value:
        made = self._made_by(value, Broadcast)
        return value if made is None else emit_one(made[0], *made[1])

    def _made_by(self, value: Value, kind: type) -> tuple[Any, Sequence[Value]] | None:
        operation = self.producers.get(value)
        if operation is None or not isinstance(operation.primitive, kind):
            return None
        return operation.primitive, operation.operands

    def _algebra(self, primitive: Primitive, operands: Sequence[Value]) -> Value | None:
        if primitive is ew.stop_gradient:
            return operands[0]
        if isinstance(primitive, Contract) and primitive.precision == "bfloat16":
            narrow = [ew.cast(operand, dtypes.BFLOAT16) for operand in operands]
            return emit_one(dataclasses.replace(primitive, precision=None), *narrow)
        if isinstance(primitive, Reshape):
            if primitive.shape == operands[0].shape:
                return operands[0]
            if made := self._made_by(operands[0], Reshape):
                return reshape(made[1][0], primitive.shape)
        if isinstance(primitive, Broadcast) and (made := self._made_by(operands[0], Broadcast)):
            return broadcast(made[1][0], primitive.shape, [primitive.axes[axis] for axis in made[0].axes])
        if isinstance(primitive, ew.Cast) and (made := self._made_by(operands[0], ew.Cast)):
            source = made[1][0]
            if dtypes.widens(source.dtype, operands[0].dtype):
                return ew.cast(source, primitive.dtype)
        rounds = isinstance(primitive, ew.Cast) and primitive.dtype in dtypes.HALVES
        if rounds and (made := self._made_by(operands[0], Reshape)) and self._made_by(made[1][0], Contract):
            # A 16-bit weight's gradient is then rounded in the product's epilogue, not in a pass of its own.
            return emit_one(made[0], emit_one(primitive, *made[1]))
        if primitive in (ew.add, ew.multiply, ew.scale):
            for a, b in (operands, operands[::-1]):
                if (simpler := self._commutative(primitive, a, b)) is not None:
                    return simpler
        return self._before_broadcast(primitive, operands) if isinstance(primitive, ew.Pointwise) else None

    def _commutative(self, primitive: Primitive, a: Value, b: Value) -> Value | None:
        if primitive is ew.add:
            # An embedding's gradient goes straight into the sum, not into a table of zeros first.
            made = self._made_by(b, Scatter)
            if made and made[0].add and a.dtype not in dtypes.HALVES and uniform_value(made[1][0], self.producers) == 0:
                return emit_one(made[0], a, *made[1][1:])
            return None
        factor = uniform_value(b, self.producers)
        if factor == 1:
            return a
        return ew.multiply(a, b) if primitive is ew.scale and factor and math.isfinite(factor) else None

    def _before_broadcast(self, primitive: Primitive, operands: Sequence[Value]) -> Value | None:
        """Compute along the axes where some operand varies, and broadcast the result along the rest."""
        broadcasts = [made for x in operands if (made := self._made_by(x, Broadcast))]
        shape = operands[0].shape
        varying = sorted({axis for made, _ in broadcasts for axis in made.axes})
        if len(broadcasts) < len(operands) or len(varying) == len(shape) or 0 in shape:
            return None
        narrow = tuple(shape[axis] for axis in varying)
        sources = [broadcast(x, narrow, [varying.index(a) for a in made.axes]) for made, (x,) in broadcasts]
        return broadcast(emit_one(primitive, *sources), shape, varying)
