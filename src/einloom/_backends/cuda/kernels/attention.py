"""Launches of attention.cuh, and the `Problem` that tells it where a kernel's operands lie."""

from __future__ import annotations

from functools import lru_cache
from typing import Literal

import numpy as np

from einloom._backends.cuda.kernels.attention_rescoring import rescoring_methods
from einloom._backends.cuda.kernels.launches import THREADS, Frame, Work, for_threads, launch
from einloom._backends.cuda.kernels.source import IN_MEMORY, IN_REGISTER, CudaModule, CudaSource
from einloom._backends.cuda.kernels.terms import literal
from einloom._compiler.lowering.attention_kernels import AttentionKernel
from einloom._compiler.lowering.terms import Ref
from einloom._integers import ceil_div
from einloom._ops.scoring import ScoreFunction
from einloom._storage.dtypes import BOOL, DType

_THREADS, _OWN, _SLAB = 128, 16, 128  # as in attention.cuh


def attention_launches(kernel: AttentionKernel, frame: Frame) -> list[Work]:
    entries, rows = frame.count(kernel.shared), frame.count(kernel.rows)
    keys, dim, value_dim = frame.sizes([kernel.keys, kernel.dim, kernel.value_dim])
    drifts = None if kernel.gradients is None else frame.scratch(kernel.dtype, (entries, rows))

    def tiled(function: str, lines: int, features: int) -> list[Work]:
        blocks = entries * ceil_div(lines, _OWN) * max(ceil_div(features, _SLAB), 1)
        return launch(_tiled(kernel, drifts, function, frame.general), blocks, _THREADS)

    if drifts is None:
        return tiled("attend", rows, value_dim)
    first = for_threads(_drifts(kernel, drifts, frame.general), entries * rows)
    return first + tiled("pull_to_queries", rows, dim) + tiled("pull_to_keys", keys, max(dim, value_dim))


@lru_cache(maxsize=256)
def _tiled(kernel: AttentionKernel, drifts: Ref | None, function: str, general: bool) -> CudaModule:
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
def _drifts(kernel: AttentionKernel, drifts: Ref, general: bool) -> CudaModule:
    source = _with_problem(kernel, drifts, general)
    rows = source.product(kernel.rows)
    with source.loop("thread_number()", f"{source.product(kernel.shared)} * {rows}", "thread_count()") as row:
        source.line(f"const Problem p = {{w, {row} / {rows}}};")
        source.line(f"find_drift(p, {row} % {rows});")
    return source.finish(THREADS)


def _with_problem(kernel: AttentionKernel, drifts: Ref | None, general: bool) -> CudaSource:
    source = CudaSource(general, "attention")
    methods = [f"INLINE {method}" for method in _Problem(source, kernel).methods(drifts)]
    source.declarations += ["struct Problem {", "const Words& w;", "i64 entry;", *methods, "};"]
    return source


def scoring_methods(scoring: ScoreFunction, dtype: DType) -> list[str]:
    def number(value: float) -> str:
        return literal(np.array(value, dtype).tobytes(), dtype)

    real, shaped, slope = IN_REGISTER[dtype], "scaled", "1"
    if scoring.softcap is not None:
        cap = number(scoring.softcap)
        shaped, slope = f"{cap} * op_tanh(scaled / {cap})", f"1 - (score / {cap}) * (score / {cap})"
    return [
        f"{real} scale() const {{ return {number(scoring.scale)}; }}",
        f"{real} shaped({real} scaled) const {{ return {shaped}; }}",
        f"{real} slope({real} score) const {{ return {slope}; }}",
    ]


class _Problem:
    """Writes the methods of the C struct. In them, `entry`, `row` and `key` are C variables."""

    def __init__(self, source: CudaSource, kernel: AttentionKernel) -> None:
        self._source, self._kernel, self._real = source, kernel, IN_REGISTER[kernel.dtype]
        entry = source.unravel("entry", kernel.shared)
        self._row = [*entry, *source.unravel("row", kernel.rows)]
        self._key = [*entry, "key"]

    def methods(self, drifts: Ref | None) -> list[str]:
        source, kernel, real = self._source, self._kernel, self._real
        score = self._biased_score()
        logsumexp = None if kernel.logsumexp is None else source.pointer(kernel.logsumexp, self._row)
        start = "0" if kernel.start is None else f"clamped(*{source.pointer(kernel.start, self._row)}, keys() + 1)"
        sink = "-INFINITE" if kernel.sinks is None else f"load({source.pointer(kernel.sinks, self._row)})"
        methods = [
            f"i64 keys() const {{ return {source.size(kernel.keys)}; }}",
            f"i64 dim() const {{ return {source.size(kernel.dim)}; }}",
            f"i64 value_dim() const {{ return {source.size(kernel.value_dim)}; }}",
            f"i64 rows() const {{ return {source.product(kernel.rows)}; }}",
            *scoring_methods(kernel.scoring, kernel.dtype),
            *rescoring_methods(source, kernel, self._row),
            f"{real} sink(i64 row) const {{ return {sink}; }}",
            f"i64 start(i64 row) const {{ return {start}; }}",
            f"i64 limit(i64 row) const {{ return clamped(*{source.pointer(kernel.limit, self._row)}, keys() + 1); }}",
            f"{real} biased(i64 row, i64 key, {real} score) const {{ return {score}; }}",
            self._line("q", kernel.q, "row"),
            self._line("k", kernel.k, "key"),
            self._line("v", kernel.v, "key"),
            self._line("output", kernel.output, "row"),
        ]
        if kernel.gradients is None or drifts is None:
            keep = f"*{logsumexp} = x;" if logsumexp else ""
            return [*methods, f"void keep_logsumexp(i64 row, {real} x) const {{ {keep} }}"]
        return [
            *methods,
            self._line("seed", kernel.gradients.cotangent, "row"),
            self._line("dq", kernel.gradients.dq, "row"),
            self._line("dk", kernel.gradients.dk, "key"),
            self._line("dv", kernel.gradients.dv, "key"),
            f"{real} logsumexp(i64 row) const {{ return *{logsumexp}; }}",
            f"{real}* drift(i64 row) const {{ return {source.pointer(drifts, ['entry', 'row'])}; }}",
        ]

    def _biased_score(self) -> str:
        source, bias, segments = self._source, self._kernel.bias, self._kernel.segments
        score = "score"
        if bias is not None:
            element = f"load({source.pointer(bias, [*self._row, 'key'])})"
            score = f"({element} ? score : -INFINITE)" if bias.dtype == BOOL else f"score + ({self._real}){element}"
        if segments is not None:
            of_query = source.pointer(segments.of_queries, self._row)
            of_key = source.pointer(segments.of_keys, self._key)
            score = f"*{of_query} == *{of_key} ? {score} : -INFINITE"
        return score

    def _line(self, name: str, ref: Ref, index: Literal["row", "key"]) -> str:
        """The method that gives the features of one row or one key."""
        start = self._source.pointer(ref, self._row if index == "row" else self._key)
        stride = self._source.size(ref.strides[-1])
        return f"Line<{IN_MEMORY[ref.dtype]}> {name}(i64 {index}) const {{ return {{{start}, {stride}}}; }}"
