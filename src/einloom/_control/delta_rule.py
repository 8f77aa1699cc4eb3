"""The gated delta rule over whole sequences.

    q, k              [token, *heads, dim]
    v                 [token, *heads, value_dim]
    log_decay, beta   [token, *heads]

Each head has a state `S[dim, value_dim]`, which starts at zero. A token decays it, writes a correction, and reads:

    S = exp(log_decay) * S      u = beta * (v - Sᵀk)      S = S + outer(k, u)      output = Sᵀq
"""

from __future__ import annotations

from collections.abc import Sequence

from einloom._control.delta_chunks import delta_rule_in_chunks
from einloom._ir.builder import decomposition, emit
from einloom._ir.extents import Extent
from einloom._ir.primitive import Composite, Labels, Linear, Operands, Tangents
from einloom._ir.types import TensorType
from einloom._ir.value import Value, types_of
from einloom._ops.recurrence import DeltaOperands, Recurrence
from einloom._ops.rules import known, present, require
from einloom._ops.shapes import map_all, move_axis, or_zeros, rename
from einloom._passes.backward import Transposer
from einloom._passes.forward import push_forward
from einloom._records import record
from einloom._storage.dtypes import FLOAT32, FLOAT64

_OPERANDS = len(DeltaOperands._fields)


def operands_fit(types: DeltaOperands[TensorType]) -> bool:
    q, k, v, log_decay, beta = types
    shapes_fit = q.shape == k.shape and q.shape[:-1] == v.shape[:-1] == log_decay.shape == beta.shape != ()
    return shapes_fit and v.dtype in (FLOAT32, FLOAT64) and all(x.dtype == v.dtype for x in types)


def labels_by_heads(v: TensorType) -> DeltaOperands[list[int | None]]:
    per_token = [None, *range(len(v.shape) - 2)]
    return DeltaOperands([*per_token, None], [*per_token, None], [*per_token, None], per_token, per_token)


@record
class _OverHeads(Composite):
    """The rule or a derivative. Each takes `DeltaOperands` first, and all its values are `[token, *heads, ...]`."""

    def infer(self, *operands: TensorType) -> list[TensorType]:
        types = DeltaOperands(*operands[:_OPERANDS])
        require(operands_fit(types), self, *operands)
        return self._results(types)

    def _results(self, types: DeltaOperands[TensorType]) -> list[TensorType]:
        return [types.v]

    def labels(self, *operands: TensorType) -> Labels:
        by_heads = labels_by_heads(DeltaOperands(*operands[:_OPERANDS]).v).v
        of_operands, of_results = ([by_heads[: len(x.shape)] for x in xs] for xs in (operands, self.infer(*operands)))
        return Labels(of_operands, of_results)

    def batch(self, operands: Sequence[Value], mapped: Sequence[bool], size: Extent) -> Sequence[Value]:
        as_heads = [move_axis(operand, 0, 1) for operand in map_all(operands, mapped, size)]
        return [move_axis(result, 1, 0) for result in emit(self, *as_heads)]


class DeltaRule(_OverHeads, Recurrence):
    name = "delta_rule"

    def decompose(self, *operands: Value) -> Sequence[Value]:
        return [delta_rule_in_chunks(DeltaOperands(*operands))]

    def jvp(self, operands: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        return emit(self, *operands), emit(DeltaRuleTangent(), *operands, *map(or_zeros, tangents, types_of(operands)))


class DeltaRuleTangent(_OverHeads):
    """Also takes a tangent for each operand, and is linear in those."""

    name = "delta_rule_tangent"

    def decompose(self, *operands: Value) -> Sequence[Value]:
        primals, tangents = operands[:_OPERANDS], operands[_OPERANDS:]
        _, (tangent,) = push_forward(decomposition(DeltaRule(), types_of(primals)), primals, tangents)
        return [present(tangent)]

    def transpose(self, cotangents: Tangents, operands: Operands) -> Tangents:
        gradients = emit(DeltaRuleGradient(), *map(known, operands[:_OPERANDS]), present(cotangents[0]))
        return [*[None] * _OPERANDS, *gradients]


class DeltaRuleGradient(_OverHeads, Recurrence):
    """Also takes the output's cotangent, and gives those of the operands. It needs nothing from the forward pass."""

    name = "delta_rule_gradient"

    def _results(self, types: DeltaOperands[TensorType]) -> list[TensorType]:
        return list(types)

    def decompose(self, *operands: Value) -> Sequence[Value]:
        *primals, cotangent = operands
        types = types_of(primals)
        tangent = decomposition(DeltaRuleTangent(), [*types, *types])
        gradients = Transposer(tangent, [*primals, *map(Linear, types)]).pull_back([cotangent])
        return [rename(present(gradient), type_.names) for gradient, type_ in zip(gradients, types)]
