"""The loop primitive."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from einloom._control.carries import settled
from einloom._ir.builder import Builder, closed, emit, emit_one, replay
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.primitive import Linear, Operands, Primitive, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value, constant, types_of
from einloom._ops import elementwise as ew
from einloom._ops.attention import AttentionFamily
from einloom._ops.contraction import Contract
from einloom._ops.grouped import GroupedContract, GroupedOuter
from einloom._ops.indexing import Gather, Scatter
from einloom._ops.rules import known, require
from einloom._ops.shapes import broadcast, full, move_axis, or_zeros
from einloom._passes.backward import Separable, Transposer, opened
from einloom._passes.batch import MapsSomeResults, map_some, one_row, stacked, vectorize
from einloom._passes.forward import push_forward
from einloom._records import record
from einloom._storage.dtypes import INT64, Array, arithmetic

T = TypeVar("T")


def _scatter(chosen: Iterable[T], flags: Sequence[bool]) -> list[T | None]:
    """The inverse of `compress`, with None in the gaps."""
    items = iter(chosen)
    return [next(items) if flag else None for flag in flags]


def _negated(flags: Sequence[bool]) -> list[bool]:
    return [not flag for flag in flags]


def _wide(type_: TensorType) -> TensorType:
    return replace(type_, dtype=arithmetic(type_.dtype))


@record
class Scan(Separable, MapsSomeResults):
    """Operands: the carries, the values that every iteration sees whole, then those that it sees one row of.

    The body takes the same, and returns the new carries, then one row of each further result.
    """

    name = "scan"
    foldable = False
    takes_wide_cotangents = True
    body_fields = ("body",)
    body: Graph
    length: Extent
    carries: int
    wholes: int
    reverse: bool = False

    def _parts(self, items: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        rows = self.carries + self.wholes
        return list(items[: self.carries]), list(items[self.carries : rows]), list(items[rows:])

    def infer(self, *operands: TensorType) -> list[TensorType]:
        carries, wholes, sliced = self._parts(operands)
        seen = [*carries, *wholes, *map(one_row, sliced), *carries]
        expected = types_of([*self.body.inputs, *self.body.outputs[: self.carries]])
        fits = [(t.dtype, t.shape) for t in seen] == [(t.dtype, t.shape) for t in expected]
        require(fits and all(t.shape[0] == self.length for t in sliced), self, *operands)
        return [*carries, *[stacked(output.type, self.length) for output in self.body.outputs[self.carries :]]]

    def reference(self, *arrays: Array) -> list[Array]:
        length: Any = self.length
        carries, wholes, sliced = self._parts(arrays)
        shapes: list[Any] = [(length, *output.shape) for output in self.body.outputs[self.carries :]]
        results = [np.empty(shape, output.dtype) for shape, output in zip(shapes, self.body.outputs[self.carries :])]
        for i in reversed(range(length)) if self.reverse else range(length):
            arguments = [constant(array) for array in (*carries, *wholes, *[x[i, ...] for x in sliced])]
            outputs = [value.stored().read() for value in replay(self.body, arguments)]
            carries = outputs[: self.carries]
            for result, row in zip(results, outputs[self.carries :]):
                result[i] = row
        return [*carries, *results]

    def as_state_update(self) -> Graph:
        """One iteration: `(counter, *carries, *stacks, *other operands) -> (counter, *carries, *stacks)`."""
        carries, wholes, rows = self._parts(types_of(self.body.inputs))
        results = [stacked(output.type, self.length) for output in self.body.outputs[self.carries :]]
        with Builder() as builder:
            groups = [TensorType(INT64, ())], carries, results, wholes, [stacked(row, self.length) for row in rows]
            (counter,), state, stacks, invariant, sliced = map(builder.add_inputs, groups)
            i = ew.subtract(self.length - 1, counter) if self.reverse else counter
            current = [emit_one(Gather(0), x, broadcast(i, x.shape[1:], ())) for x in sliced]
            outputs = replay(self.body, [*state, *invariant, *current])
            pairs = zip(stacks, outputs[self.carries :])
            stacks = [emit_one(Scatter(0, add=False), stack, broadcast(i, row.shape, ()), row) for stack, row in pairs]
            return closed(builder, [ew.add(counter, 1), *outputs[: self.carries], *stacks])

    def _reaches(self, flags: Sequence[bool]) -> list[bool]:
        reached = self.body.dependents(compress(self.body.inputs, flags))
        return [output in reached for output in self.body.outputs]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        def trace(flags: list[bool]) -> tuple[Graph, list[bool]]:
            with Builder() as builder:
                primals: list[Value] = []
                changes: list[Value | None] = []
                for types, part in zip(self._parts(types_of(self.body.inputs)), self._parts(flags)):
                    primals += builder.add_inputs(types)
                    changes += _scatter(builder.add_inputs(compress(types, part)), part)
                outputs, slopes = push_forward(self.body, primals, changes)
                moving = [slope is not None or (i < self.carries and flags[i]) for i, slope in enumerate(slopes)]
                dense = [or_zeros(slope, x.type) if flag else x for slope, x, flag in zip(slopes, outputs, moving)]
                count = self.carries
                joined = [
                    *outputs[:count],
                    *compress(dense[:count], moving),
                    *outputs[count:],
                    *compress(dense[count:], moving[count:]),
                ]
                return closed(builder, joined), moving

        traced = []

        def propagate(flags: list[bool]) -> list[bool]:
            traced.append(trace(flags))
            return traced[-1][1]

        flags = settled([tangent is not None for tangent in tangents], self.carries, propagate)
        body, moving = traced[-1]
        dense = [or_zeros(t, x.type) if flag else x for t, x, flag in zip(tangents, operands, flags)]
        parts = [
            [*xs, *compress(ts, part)] for xs, ts, part in zip(*map(self._parts, (operands, dense)), self._parts(flags))
        ]
        joint = replace(self, body=body, carries=len(parts[0]), wholes=len(parts[1]))
        results = emit(joint, *parts[0], *parts[1], *parts[2])
        rows = joint.carries + len(self.body.outputs) - self.carries
        primal = [*results[: self.carries], *results[joint.carries : rows]]
        return primal, _scatter([*results[self.carries : joint.carries], *results[rows:]], moving)

    def separate(self, operands: Sequence[Value], active: Sequence[bool]) -> tuple[Sequence[Value], Sequence[bool]]:
        """The first loop records its carries and its costly results; the linear one recomputes the rest from them."""
        flags = list(active)
        while True:  # inner loops must be separated before it shows which carries they keep apart
            loop = replace(self, body=opened(self.body, flags))
            reached = loop._reaches(flags)
            if all(flags[i] or not reached[i] for i in range(self.carries)):
                break
            flags[: self.carries] = [a or b for a, b in zip(flags[: self.carries], reached)]
        body, count = loop.body, self.carries
        linear = flags[:count] + reached[count:]
        (carries, wholes, rows), (of_carries, of_wholes, _) = self._parts(body.inputs), self._parts(flags)
        fixed_carries = list(compress(carries, _negated(of_carries)))
        tainted, varying = body.dependents(compress(body.inputs, flags)), body.dependents([*carries, *rows])
        costly = [op for op in body.operations if _is_costly(op.primitive) and op.results[0] in varying]
        recorded = {op for op in costly if op.results[0] not in tainted}
        rest = Graph((), [op for op in body.operations if op not in recorded], compress(body.outputs, linear)).pruned()
        used = rest.uses()
        saved = [v for v in (*fixed_carries, *[r for op in costly if op in recorded for r in op.results]) if v in used]

        fixed_outputs = list(compress(body.outputs, _negated(linear)))
        first = Graph(compress(body.inputs, _negated(flags)), body.operations, [*fixed_outputs, *saved]).pruned()
        forward = replace(self, body=first, carries=len(fixed_carries), wholes=of_wholes.count(False))
        fixed = emit(forward, *compress(operands, _negated(flags))) if first.outputs else []

        second = Graph([*compress(carries, of_carries), *wholes, *rows, *saved], rest.operations, rest.outputs)
        arguments = [*compress(operands[:count], of_carries), *operands[count:], *fixed[len(fixed_outputs) :]]
        moving = emit(replace(self, body=second, carries=sum(of_carries)), *arguments) if second.outputs else []
        from_first, from_second = iter(fixed), iter(moving)
        return [next(from_second if flag else from_first) for flag in linear], linear

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        """What goes from one iteration to the next is at least float32, since it may be a sum over all of them."""
        count = self.carries
        linear = [i < count or isinstance(operand, Linear) for i, operand in enumerate(operands)]
        seeded = [cotangent is not None for cotangent in cotangents[count:]]
        carries, wholes, rows = self._parts(types_of(self.body.inputs))
        _, of_wholes, of_rows = self._parts(linear)
        stacks = [ew.cast(c, output.dtype) for c, output in zip(cotangents[count:], self.body.outputs[count:]) if c]
        with Builder() as builder:
            of_carries = builder.add_inputs(map(_wide, carries))
            sums = builder.add_inputs(map(_wide, compress(wholes, of_wholes)))
            fixed = iter(builder.add_inputs(compress([*wholes, *rows], _negated(linear[count:]))))
            seeds = _scatter(builder.add_inputs(compress(types_of(self.body.outputs[count:]), seeded)), seeded)
            arguments = [Linear(value.type) if flag else next(fixed) for value, flag in zip(self.body.inputs, linear)]
            pulled = Transposer(self.body, arguments).pull_back_wide([*of_carries, *seeds])
            types = [*types_of([*of_carries, *sums]), *compress(rows, of_rows)]
            pulled = [term and ew.cast(term, type_.dtype) for term, type_ in zip(pulled, types)]
            for i, running in enumerate(sums, count):
                pulled[i] = ew.total([running, pulled[i]])
            body = closed(builder, map(or_zeros, pulled, types))
        start = [ew.widen(or_zeros(cotangent, carry)) for cotangent, carry in zip(cotangents, carries)]
        start += [full(0, running.type) for running in sums]
        given = [known(operand) for operand in compress(operands, _negated(linear))]
        backward = Scan(body, self.length, len(start), of_wholes.count(False), not self.reverse)
        return _scatter(emit(backward, *start, *given, *stacks), linear)

    def batch_some(
        self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent
    ) -> tuple[Sequence[Value], list[bool]]:
        """A carry that is the same for all rows stays single, as the primal ones do under `jacfwd`."""
        traced: list[tuple[Graph, list[bool]]] = []

        def trace(flags: list[bool]) -> list[bool]:
            with Builder() as builder:
                types = [stacked(x.type, size) if flag else x.type for x, flag in zip(self.body.inputs, flags)]
                outputs, varying = vectorize(self.body, builder.add_inputs(types), flags, size)
                wanted = [flag or (i < self.carries and flags[i]) for i, flag in enumerate(varying)]
                traced.append((closed(builder, map_some(outputs, varying, wanted, size)), wanted))
            return wanted

        flags = settled(mapped, self.carries, trace)
        (body, varying), count = traced[-1], self.carries
        carries, wholes, sliced = self._parts(map_some(operands, mapped, flags, size))
        sliced = [move_axis(x, 0, 1) if flag else x for x, flag in zip(sliced, self._parts(flags)[2])]
        results = emit(replace(self, body=body), *carries, *wholes, *sliced)
        stacks = [move_axis(x, 1, 0) if flag else x for x, flag in zip(results[count:], varying[count:])]
        return [*results[:count], *stacks], varying


def _is_costly(primitive: Primitive) -> bool:
    """Worth storing for each iteration, rather than computing again on the way back."""
    return isinstance(primitive, Contract | GroupedContract | GroupedOuter | AttentionFamily) or not primitive.foldable
