"""Attention."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from einloom._ir.builder import emit_one
from einloom._ir.extents import Extent, Shape, exact_quotient, upper_bound
from einloom._ir.types import TensorType, select_axes
from einloom._ir.value import Value
from einloom._ops import elementwise as ew
from einloom._ops import shapes
from einloom._ops.attention import AttentionOperands, Segments, attend
from einloom._ops.indexing import Gather
from einloom._ops.scoring import ScoreFunction
from einloom._passes.score_grid import OnGrid
from einloom._passes.score_splitting import Visibility, split_score
from einloom._storage import dtypes
from einloom._storage.dtypes import BFLOAT16, BOOL, INT64, INTEGERS
from einloom._tensor.indexing import per_row
from einloom._tensor.spellings import explains_keywords
from einloom._tensor.tensor import Tensor
from einloom._tensor.values.alignment import align, fit, require_alike
from einloom._tensor.values.arguments import argument_error
from einloom._tensor.values.axes import as_names, axes_of
from einloom._tensor.values.bare import Operand
from einloom._tensor.values.operands import (
    dtype_error,
    float_value,
    index_value,
    label_value,
    shape_error,
    show,
    value_of,
)
from einloom._tensor.values.precision import rounds_operands
from einloom.nn._score_function import OuterAxes, ScorePosition, axes_by_name, trace_score

_SOFTCAPS = 1e-30, 1e30  # kernels need a cap and its reciprocal in float32


class _Problem(NamedTuple):
    """Operands in the primitive's layout, and how to bring the others to it."""

    q: Value
    k: Value
    v: Value
    fit_mask: Callable[[Value], Value]
    fit_segments: Callable[[Value], Value]  # to the keys
    fit_sinks: Callable[[Value], Value]  # to the rows
    restore: Callable[[Value], Value]
    outer_axes: OuterAxes


@explains_keywords
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand = None,
    causal: bool = False,
    scale: float | None = None,
    kv_length: Operand = None,
    segments: Operand = None,
    query: str = "seq",
    key: str = "key",
    dim: str = "dim",
    window: int | None = None,
    softcap: float | None = None,
    sinks: Operand = None,
    score: Callable[[Tensor, ScorePosition], Operand] | None = None,
) -> Tensor:
    """Scaled dot-product attention. Unnamed operands are `[..., heads, seq, dim]`; K and V may have fewer heads.

    With a `window`, a query sees only keys that are fewer than that many positions from its own. `softcap` turns each
    scaled score into `softcap * tanh(score / softcap)`, before a float mask is added. `sinks` has a logit for each
    query head, which joins the softmax and has no value.

    `score(s, at)` gives a new score for each one, after `softcap` and before any mask; `-inf` hides the key. It must be
    elementwise, and may index tensors by `at.query`, `at.key`, `at.head` and `at.batch`. It runs inside the kernel.
    """
    window, softcap = _checked_window(window), _checked_softcap(softcap)
    values = [float_value(x) for x in (q, k, v)]
    require_alike("attention", values)
    dtype = dtypes.promote(dtypes.promote(values[0].dtype, values[1].dtype), values[2].dtype)
    if rounded := rounds_operands(dtype):
        values = [ew.cast(x, BFLOAT16) for x in values]
    lengths = None if kv_length is None else index_value("attention's kv_length", kv_length)
    ids = None if segments is None else label_value("attention's segments", segments)
    if values[0].names is None:
        problem = _by_position(*values)
    else:
        if lengths is not None and lengths.rank == 1 and lengths.names is None:
            lengths = shapes.rename(lengths, values[0].names[:1])
        own_rows = {name for x in (lengths, ids) if x is not None for name in x.names or ()}
        problem = _by_name(values[0], values[1], values[2], (query, key, dim), own_rows)
    queries, factor = _scaled(ew.cast(problem.q, dtypes.arithmetic(dtype)), scale)
    filled = _filled(problem, lengths)
    if window is not None and window >= max(upper_bound(problem.k.shape[-2]), upper_bound(problem.q.shape[-2])):
        window = None
    start, limit = _visible_keys(problem, filled, causal, window)
    operands = AttentionOperands(queries, problem.k, problem.v, limit, start)
    if sinks is not None:
        operands = operands._replace(sinks=problem.fit_sinks(_sinks(sinks, queries.dtype)))
    if mask is not None:
        operands = operands._replace(bias=problem.fit_mask(_bias(mask, queries.dtype)))
    if ids is not None:
        of_keys = problem.fit_segments(ids)
        operands = operands._replace(segments=Segments(_segments_of_queries(of_keys, limit.type, lengths), of_keys))
    scoring, rounds_weights = ScoreFunction(factor, softcap), rounded or dtype == BFLOAT16
    if score is None:
        result = attend(operands, scoring, rounds_weights)
    else:
        traced, captures = trace_score(score, queries.dtype, problem.outer_axes)
        visibility = Visibility(_along_own_axes(filled, limit.type), bool(causal), window)
        graph, sides, reads = split_score(traced, captures, operands, visibility)
        result = attend(operands._replace(reads=reads), scoring, rounds_weights, graph, sides)
    return Tensor(ew.cast(problem.restore(result), dtype))


def _checked_window(window: object) -> int | None:
    if window is None:
        return None
    if isinstance(window, bool) or not isinstance(window, numbers.Integral):
        raise dtype_error(f"attention: window must be a Python int that is not traced, not {_kind_of(window)}")
    if int(window) < 1:
        raise argument_error(f"attention: window counts the query's own key, so it must be at least 1, not {window}")
    return int(window)


def _checked_softcap(softcap: object) -> float | None:
    if softcap is None:
        return None
    if isinstance(softcap, bool) or not isinstance(softcap, numbers.Real):
        raise dtype_error(f"attention: softcap must be a Python number that is not traced, not {_kind_of(softcap)}")
    least, most = _SOFTCAPS
    if softcap < least or not softcap <= most:  # NaN fails the second
        raise argument_error(f"attention: softcap must be from {least} to {most}, or None for no cap, not {softcap}")
    return float(softcap)


def _kind_of(option: object) -> str:
    return "a tensor" if isinstance(option, Tensor) else repr(option)


def _sinks(sinks: Operand, dtype: dtypes.DType) -> Value:
    logits = value_of(sinks)
    if logits.dtype == BOOL:
        raise dtype_error(f"attention: {show(logits, 'sinks')} must be logits, one for each query head")
    return ew.cast(logits, dtype)


def _scaled(queries: Value, scale: Operand) -> tuple[Value, float]:
    """The queries and a constant scale. One that is traced, or follows from a dynamic extent, goes into the queries."""
    if isinstance(scale, int | float):
        return queries, float(scale)
    width = queries.shape[-1]
    if scale is None and isinstance(width, int):
        return queries, max(width, 1) ** -0.5
    factor = ew.rsqrt(ew.lift(width, queries.type)) if scale is None else value_of(scale)
    return ew.multiply(queries, fit("attention", ew.cast(factor, queries.dtype), queries.type)), 1.0


def _bias(mask: Operand, dtype: dtypes.DType) -> Value:
    bias = value_of(mask)
    if bias.dtype in INTEGERS:
        raise dtype_error(
            f"attention: the integer mask {bias.type} is ambiguous; "
            "use mask.astype('bool') to attend where it is nonzero, or a float mask to add it"
        )
    return bias if bias.dtype == BOOL else ew.cast(bias, dtype)


def _rows(x: Value) -> TensorType:
    return replace(select_axes(x.type, range(x.rank - 1)), dtype=INT64)


def _filled(problem: _Problem, lengths: Value | None) -> Value:
    """How many keys there are, in the shape of `lengths`."""
    rows, keys = _rows(problem.q), problem.k.shape[-2]
    if lengths is None:
        return ew.lift(keys, TensorType(INT64, ()))
    if lengths.rank and (len(rows.shape) == 1 or (rows.names and rows.names[-1] in (lengths.names or ()))):
        raise shape_error(f"attention: {show(lengths, 'kv_length')} must be a scalar or one per batch row")
    return emit_one(ew.CheckIndex(0, keys, 0, "attention's kv_length"), lengths)


def _along_own_axes(filled: Value, rows: TensorType) -> OnGrid:
    axes = sorted(map(rows.names.index, filled.names)) if rows.names and filled.names else range(filled.rank)
    return OnGrid(shapes.rename(per_row("attention's kv_length", filled, select_axes(rows, axes)), None), tuple(axes))


def _visible_keys(problem: _Problem, filled: Value, causal: bool, window: int | None) -> tuple[Value | None, Value]:
    """For each row, the first key that it sees, unless that is the first of all, and the key after its last."""
    rows = _rows(problem.q)
    last = len(rows.shape) - 1
    limit = per_row("attention's kv_length", filled, rows)
    if not causal and window is None:
        return None, limit
    after_own = ew.add(limit, ew.add(shapes.iota(rows.shape, last, rows.names), 1 - rows.shape[last]))
    if window is None:
        return None, after_own
    return ew.subtract(after_own, window), after_own if causal else ew.minimum(limit, ew.add(after_own, window - 1))


def _segments_of_queries(of_keys: Value, rows: TensorType, lengths: Value | None) -> Value:
    """The queries are the last of the filled positions."""
    count, keys, axis = rows.shape[-1], of_keys.shape[-1], of_keys.rank - 1
    if upper_bound(keys - count) < 0:
        raise shape_error(f"attention: segments need at least as many keys ({keys}) as queries ({count})")
    if lengths is not None or count != keys:
        grid = shapes.with_extent(of_keys.type, axis, count)
        filled = ew.lift(keys, grid) if lengths is None else per_row("attention's kv_length", lengths, grid)
        positions = ew.add(ew.subtract(filled, count), shapes.iota(grid.shape, axis, grid.names))
        of_keys = emit_one(Gather(axis), of_keys, ew.maximum(positions, 0))
    return shapes.broadcast(of_keys, rows.shape, (*range(axis), len(rows.shape) - 1))


def _by_position(*operands: Value) -> _Problem:
    listed = ", ".join(map(show, operands, "qkv"))
    if min(x.rank for x in operands) < 2:
        raise shape_error(f"attention: {listed} must each be [..., heads, seq, dim]")
    headless = max(x.rank for x in operands) == 2
    q, k, v = [shapes.reshape(x, (1, *x.shape)) if x.rank == 2 else x for x in operands]
    heads, shared = q.shape[-3], k.shape[-3]
    group = 1 if heads == shared else exact_quotient(heads, shared)
    if q.shape[-1] != k.shape[-1] or k.shape[-3:-1] != v.shape[-3:-1] or group is None:
        raise shape_error(
            f"attention: {listed} do not fit [..., heads, seq, dim]: q and k need one dim, "
            "k and v the same heads and length, and their heads must divide q's"
        )
    batch = align("attention", [shapes.full(0, TensorType(BOOL, x.shape[:-3])) for x in (q, k, v)])[0].shape
    q, k, v = [shapes.stretch(x, batch + x.shape[-3:]) for x in (q, k, v)]
    rows = (*batch, heads, q.shape[-2])

    def grouped(x: Value) -> Value:
        return shapes.reshape(x, (*batch, shared, group, *x.shape[-2:]))

    def fit_mask(mask: Value) -> Value:
        mask = fit("attention's mask", mask, TensorType(mask.dtype, (*rows, k.shape[-2])))
        return grouped(mask)

    def fit_segments(ids: Value) -> Value:
        shape: Shape = (*batch, k.shape[-2])
        ids = fit("attention's segments", ids, TensorType(INT64, shape))
        return shapes.broadcast(ids, k.shape[:-1], (*range(len(batch)), len(batch) + 1))

    def fit_sinks(sinks: Value) -> Value:
        sinks = fit("attention's sinks", sinks, TensorType(sinks.dtype, rows[:-1]))
        by_group = shapes.reshape(sinks, (*batch, shared, group))
        return shapes.broadcast(by_group, (*by_group.shape, rows[-1]), range(by_group.rank))

    def restore(result: Value) -> Value:
        outer = rows[1:] if headless else rows
        return shapes.reshape(result, (*outer, v.shape[-1]))

    outer = TensorType(INT64, (*batch, shared, group))
    outer_axes = OuterAxes(outer, batch=range(len(batch)), head=(len(batch), len(batch) + 1))
    return _Problem(grouped(q), k, v, fit_mask, fit_segments, fit_sinks, restore, outer_axes)


def _by_name(q: Value, k: Value, v: Value, roles: tuple[str, str, str], own_rows: set[str]) -> _Problem:
    query, key, dim = roles
    listed = f"{show(q, 'q')}, {show(k, 'k')}, {show(v, 'v')}"
    of_q, of_k, of_v = [dict(zip(x.names or (), x.shape)) for x in (q, k, v)]

    def require_axes(label: str, axes: dict[str, Extent], **wanted: str) -> None:
        for role, name in wanted.items():
            if name not in axes:
                raise shape_error(f'attention: {label} has no axis "{name}" in {listed}; rename one, or pass {role}=')

    require_axes("q", of_q, query=query, dim=dim)
    require_axes("k", of_k, key=key, dim=dim)
    require_axes("v", of_v, key=key)
    if query == key or key in of_q or query in of_k | of_v:
        raise shape_error(f"attention: queries and keys need an axis each in {listed}; use k.rename({query}='key')")
    features = [name for name in of_v if name != key and (name == dim or name not in of_q)]
    if len(features) != 1 or any(name not in of_q for name in of_k if name != key):
        raise shape_error(f'attention: in {listed}, k may add only "{key}" to the axes of q, and v one feature axis')
    outer = [name for name in of_q if name not in (query, dim)]
    shared = [name for name in outer if name in of_k or name in of_v or name in own_rows]
    rows = [*shared, *[name for name in outer if name not in shared], query]
    extents = of_q | {key: of_k[key]}

    def arranged(what: str, x: Value, names: list[str], sizes: dict[str, Extent] = extents) -> Value:
        return fit(what, x, TensorType(x.dtype, tuple(sizes[name] for name in names), tuple(names)))

    def fit_segments(ids: Value) -> Value:
        renamed = as_names("attention", ids.names and [key if n == query else n for n in ids.names], ids.shape)
        return arranged("attention's segments", shapes.rename(ids, renamed), [*shared, key])

    def fit_sinks(sinks: Value) -> Value:
        if query in (sinks.names or ()):
            raise shape_error(f'attention: {show(sinks, "sinks")} has one logit for each head, so no axis "{query}"')
        return arranged("attention's sinks", sinks, rows)

    def restore(result: Value) -> Value:
        result = shapes.rename(result, (*rows, features[0]))
        return shapes.permute(result, axes_of("attention", result, [features[0] if n == dim else n for n in of_q]))

    return _Problem(
        arranged("attention", q, [*rows, dim]),
        arranged("attention", k, [*shared, key, dim]),
        arranged("attention", v, [*shared, key, features[0]], extents | {features[0]: of_v[features[0]]}),
        lambda mask: arranged("attention's mask", mask, [*rows, key]),
        fit_segments,
        fit_sinks,
        restore,
        axes_by_name({name: extents[name] for name in rows[:-1]}),
    )
