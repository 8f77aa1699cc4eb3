"""Layers that mix a sequence through a state of fixed size."""

from __future__ import annotations

from functools import reduce

from einloom._control.delta_rule import DeltaRule
from einloom._ir.builder import emit_one
from einloom._ir.types import TensorType, select_axes
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.recurrence import DeltaOperands
from einloom._ops.rules import other_axes
from einloom._ops.short_conv import ShortConv
from einloom._storage import dtypes
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.alignment import fit, require_same_extent
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import float_value, shape_error, show


def _place(operation: str, label: str, x: Value, **role: str) -> int:
    """Of the axis that one argument names."""
    ((argument, name),) = role.items()
    if name not in (x.names or ()):
        way_out = f"rename one, or pass {argument}=" if x.names else "name its axes with .named(...)"
        raise shape_error(f'{operation}: {show(x, label)} has no axis "{name}"; {way_out}')
    return (x.names or ()).index(name)


def delta_operands(given: DeltaOperands[Value], v: TensorType, dim: str) -> DeltaOperands[Value]:
    """In the dtype and the order of axes of `v`, whose first are the tokens and whose last the features."""
    per_token = select_axes(v, range(len(v.shape) - 1))
    if dim in (per_token.names or ()):
        raise shape_error(f'gated_delta_rule: {show(given.v, "v")} may have "{dim}" only as its value_dim')
    width = given.q.shape[_place("gated_delta_rule", "q", given.q, dim=dim)]
    _place("gated_delta_rule", "k", given.k, dim=dim)
    keys = TensorType(v.dtype, (*per_token.shape, width), (*(per_token.names or ()), dim))
    types = DeltaOperands(q=keys, k=keys, v=v, log_decay=per_token, beta=per_token)
    labelled = zip(DeltaOperands._fields, given, types)
    return DeltaOperands(*(fit(f"gated_delta_rule's {label}", ew.cast(x, v.dtype), t) for label, x, t in labelled))


def gated_delta_rule(
    q: Operand,
    k: Operand,
    v: Operand,
    log_decay: Operand,
    beta: Operand,
    axis: str = "seq",
    dim: str = "dim",
    value_dim: str = "value_dim",
) -> Tensor:
    """From `S = 0`, for each token: `S = exp(log_decay) * S`, `S += outer(k, beta * (v - Sᵀk))`, and it gives `Sᵀq`.

    The result has the axes of `v`. The other operands are shared along those of them that they lack.
    """
    given = DeltaOperands(*map(float_value, (q, k, v, log_decay, beta)))
    dtype = reduce(dtypes.promote, (x.dtype for x in (given.q, given.k, given.v)))
    tokens = _place("gated_delta_rule", "v", given.v, axis=axis)
    features = _place("gated_delta_rule", "v", given.v, value_dim=value_dim)
    if tokens == features:
        raise shape_error(f'gated_delta_rule: axis and value_dim are both "{axis}"; they must differ')
    order = [tokens, *other_axes(given.v.rank, [tokens, features]), features]
    arranged = select_axes(given.v.type, order)
    operands = delta_operands(given, TensorType(dtypes.arithmetic(dtype), arranged.shape, arranged.names), dim)
    if 0 in (*operands.q.shape, *arranged.shape):
        return Tensor(shapes.full(0, given.v.type, dtype))
    return Tensor(ew.cast(shapes.permute(emit_one(DeltaRule(), *operands), shapes.inverse(order)), dtype))


def short_conv(x: Operand, weight: Operand, axis: str = "seq", tap: str = "tap") -> Tensor:
    """Convolve each channel by itself along `axis`, with zeros before the start. The last tap meets the token itself.

    `weight` has `tap` and any of the other axes of `x`.
    """
    values, taps = float_value(x), float_value(weight)
    along, of_taps = _place("short_conv", "x", values, axis=axis), _place("short_conv", "weight", taps, tap=tap)
    names, channels = values.names or (), [name for name in taps.names or () if name != tap]
    if not isinstance(count := taps.shape[of_taps], int) or count == 0:
        raise shape_error(f"short_conv: {show(taps, 'weight')} needs a fixed number of taps, at least one")
    for name in channels:
        if name == axis or name not in names:
            raise shape_error(f'short_conv: "{name}" of {show(taps, "weight")} is no channel of {show(values, "x")}')
        require_same_extent("short_conv", name, values, taps)
    features = tuple(sorted(map(names.index, channels)))
    taps = shapes.permute(taps, [of_taps, *((taps.names or ()).index(names[feature]) for feature in features)])
    dtype = dtypes.promote(values.dtype, taps.dtype)
    wide = [ew.cast(operand, dtypes.arithmetic(dtype)) for operand in (values, taps)]
    return Tensor(ew.cast(emit_one(ShortConv(along, features), *wide), dtype))
