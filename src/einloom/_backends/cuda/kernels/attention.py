"""Launches of attention.cuh, and the `Problem` that tells it where a kernel's operands lie."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from einloom._backends.cuda.kernels.launches import THREADS, Frame, Work, for_threads, launch
from einloom._backends.cuda.kernels.source import IN_MEMORY, IN_REGISTER, Module, Source
from einloom._backends.cuda.kernels.terms import literal
from einloom._compiler.lowering.kernels import AttentionKernel, Ref
from einloom._integers import ceil_div
from einloom._storage.dtypes import BOOL

_THREADS, _OWN, _SLAB = 128, 16, 128  # as in attention.cuh


def attention_launches(kernel: AttentionKernel, frame: Frame) -> list[Work]:
    entries, rows = frame.count(kernel.shared), frame.count(kernel.rows)
    keys, dim, value_dim = frame.sizes([kernel.keys, kernel.dim, kernel.value_dim])
    drifts = kernel.gradients and frame.scratch(kernel.dtype, (entries, rows))

    def tiled(function: str, lines: int, features: int) -> list[Work]:
        blocks = entries * ceil_div(lines, _OWN) * max(ceil_div(features, _SLAB), 1)
        return launch(_tiled(kernel, drifts, function, frame.general), blocks, _THREADS)

    if drifts is None:
        return tiled("attend", rows, value_dim)
    first = for_threads(_drifts(kernel, drifts, frame.general), entries * rows)
    return first + tiled("pull_to_queries", rows, dim) + tiled("pull_to_keys", keys, max(dim, value_dim))


@lru_cache(maxsize=256)
def _tiled(kernel: AttentionKernel, drifts: Ref | None, function: str, general: bool) -> Module:
    source = _with_problem(kernel, drifts, general)
    lines, features = {
        "attend": ("p.rows()", "p.value_dim()"),
        "pull_to_queries": ("p.rows()", "p.dim()"),
        "pull_to_keys": ("p.keys()", "op_maximum(p.dim(), p.value_dim())"),
    }[function]
    source.line(f"__shared__ Shared<{IN_REGISTER[kernel.dtype]}> shared;")
    source.line("Problem p = {w, 0};")
    source.line(
        f"const i64 tiles = ({lines} + OWN - 1) / OWN, slabs = op_maximum(({features} + SLAB - 1) / SLAB, 1ll);"
    )
    with source.loop("blockIdx.x", f"{source.product(kernel.shared)} * tiles * slabs", "gridDim.x") as unit:
        source.line(f"p.entry = {unit} / slabs / tiles;")
        source.line(f"{function}(p, shared, {unit} / slabs % tiles * OWN, {unit} % slabs * SLAB);")
    return source.finish(_THREADS)


@lru_cache(maxsize=256)
def _drifts(kernel: AttentionKernel, drifts: Ref, general: bool) -> Module:
    source = _with_problem(kernel, drifts, general)
    rows = source.product(kernel.rows)
    with source.loop("thread_number()", f"{source.product(kernel.shared)} * {rows}", "thread_count()") as row:
        source.line(f"const Problem p = {{w, {row} / {rows}}};")
        source.line(f"find_drift(p, {row} % {rows});")
    return source.finish(THREADS)


def _with_problem(kernel: AttentionKernel, drifts: Ref | None, general: bool) -> Source:
    source, real = Source(general, "attention"), IN_REGISTER[kernel.dtype]
    entry = source.unravel("entry", kernel.shared)
    row, key = [*entry, *source.unravel("row", kernel.rows)], [*entry, "key"]

    def lines(name: str, ref: Ref, index: str) -> str:
        start, kind = source.pointer(ref, row if index == "row" else key), f"Line<{IN_MEMORY[ref.dtype]}>"
        return f"{kind} {name}(i64 {index}) const {{ return {{{start}, {source.size(ref.strides[-1])}}}; }}"

    score = "score"
    if kernel.bias is not None:
        bias = f"load({source.pointer(kernel.bias, [*row, 'key'])})"
        score = f"({bias} ? score : -INFINITE)" if kernel.bias.dtype == BOOL else f"score + ({real}){bias}"
    if kernel.segments is not None:
        own, other = source.pointer(kernel.segments[0], row), source.pointer(kernel.segments[1], key)
        score = f"*{own} == *{other} ? {score} : -INFINITE"
    logsumexp = kernel.logsumexp and source.pointer(kernel.logsumexp, row)
    methods = [
        *(
            f"i64 {name}() const {{ return {source.size(getattr(kernel, name))}; }}"
            for name in ("keys", "dim", "value_dim")
        ),
        f"i64 rows() const {{ return {source.product(kernel.rows)}; }}",
        f"{real} scale() const {{ return {literal(np.array(kernel.scale, kernel.dtype).tobytes(), kernel.dtype)}; }}",
        f"i64 limit(i64 row) const {{ return clamped(*{source.pointer(kernel.limit, row)}, keys() + 1); }}",
        f"{real} biased(i64 row, i64 key, {real} score) const {{ return {score}; }}",
        *map(
            lines,
            ("q", "k", "v", "output"),
            (kernel.q, kernel.k, kernel.v, kernel.output),
            ("row", "key", "key", "row"),
        ),
    ]
    if kernel.gradients is None or drifts is None:
        methods.append(
            f"void keep_logsumexp(i64 row, {real} x) const {{ {f'*{logsumexp} = x;' if logsumexp else ''} }}"
        )
    else:
        methods += map(lines, ("seed", "dq", "dk", "dv"), kernel.gradients, ("row", "row", "key", "key"))
        methods.append(f"{real} logsumexp(i64 row) const {{ return *{logsumexp}; }}")
        methods.append(f"{real}* drift(i64 row) const {{ return {source.pointer(drifts, ['entry', 'row'])}; }}")
    source.declarations += [
        "struct Problem {",
        "const Words& w;",
        "i64 entry;",
        *(f"INLINE {m}" for m in methods),
        "};",
    ]
    return source
