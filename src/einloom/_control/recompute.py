"""A graph whose intermediate values the backward pass computes again instead of keeping."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._ir.builder import Builder, build, emit, replay
from einloom._ir.extents import Extent
from einloom._ir.graph import Graph
from einloom._ir.primitive import Composite, Linear, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops.shapes import map_all
from einloom._passes.backward import Transposer
from einloom._passes.batch import vectorize
from einloom._passes.effects import silenced
from einloom._passes.forward import push_forward
from einloom._records import record


@record
class Call(Composite):
    body_fields = ("body",)
    body: Graph

    def infer(self, *operands: TensorType) -> list[TensorType]:
        return types_of(self.body.outputs)

    def decompose(self, *operands: Value) -> Sequence[Value]:
        return replay(self.body, operands)

    def _vectorized_body(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Graph:
        return build(lambda *values: map_all(*vectorize(self.body, values, mapped, size), size), types_of(operands))


class Recompute(Call):
    """What `el.checkpoint` emits. Its derivatives take the primal operands, so they depend on nothing inside it."""

    name = "checkpoint"
    recomputed = True
    takes_wide_cotangents = True

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        results = emit(self, *operands)
        with Builder() as builder:
            slopes = push_forward(self.body, operands, tangents)[1]
        return results, as_recompute(builder, slopes, with_effects=False)

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        with Builder() as builder:
            pulled = iter(Transposer(self.body, operands).pull_back_wide(cotangents))
        return as_recompute(builder, [next(pulled) if isinstance(operand, Linear) else None for operand in operands])

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        return emit(Recompute(self._vectorized_body(operands, mapped, size)), *operands)


def as_recompute(builder: Builder, outputs: Tangents, with_effects: bool = True) -> Tangents:
    """Emit what `builder` recorded as one `Recompute`, whose operands are the outside values that it needs."""
    graph = builder.finish(output for output in outputs if output is not None).pruned()
    graph = graph if with_effects else silenced(graph)
    captures = builder.captures_in(graph)
    body = Graph(captures.values(), graph.operations, graph.outputs)
    results = iter(emit(Recompute(body), *captures) if graph.outputs or graph.has_effects else ())
    return [None if output is None else next(results) for output in outputs]
