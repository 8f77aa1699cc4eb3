"""Elementwise loops and reductions. A row gets one thread, or a whole block where that reads memory better."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from einloom._backends.cuda.kernels.launches import THREADS, WARP, Frame, Work, for_threads, launch, team_size
from einloom._backends.cuda.kernels.source import IN_REGISTER, CudaModule, CudaSource
from einloom._backends.cuda.kernels.terms import CudaEvaluation, convert, literal
from einloom._compiler.lowering.kernels import LoopKernel
from einloom._compiler.lowering.terms import Reduction
from einloom._ops.reducing import identity
from einloom._storage import dtypes

_ENOUGH_ROWS = 2048  # to fill a GPU with a thread each


def loop_launches(kernel: LoopKernel, frame: Frame) -> list[Work]:
    rows, length = frame.count(kernel.kept), frame.count(kernel.reduced)
    # A scatter that adds has no reduction, so one thread makes its additions, in order.
    reduces = any(isinstance(term, Reduction) for term in kernel.body.terms)
    if reduces and length >= WARP and (kernel.along_rows or rows < _ENOUGH_ROWS):
        return launch(_module(kernel, True, frame.general), rows, team_size(length))
    return for_threads(_module(kernel, False, frame.general), rows)


@lru_cache(maxsize=1024)
def _module(kernel: LoopKernel, in_teams: bool, general: bool) -> CudaModule:
    source = CudaSource(general)
    first, step = ("blockIdx.x", "gridDim.x") if in_teams else ("thread_number()", "thread_count()")
    with source.loop(first, source.product(kernel.kept), step) as row:
        _Row(source, kernel, source.position(row, kernel.kept), in_teams).write()
    return source.finish(THREADS)


class _Row:
    def __init__(self, source: CudaSource, kernel: LoopKernel, kept: list[str], in_teams: bool) -> None:
        self._source, self._kernel, self._kept, self._in_teams = source, kernel, kept, in_teams
        self._row = CudaEvaluation(source, kernel.body, kept, {})

    def write(self) -> None:
        self._kernel.body.compute_rows(self._reduce, self._row.value)
        stores = self._kernel.body.stores
        if full := [store for store in stores if not store.per_row]:
            with self._elements() as evaluation:
                evaluation.store(full)
        with self._source.block("if (threadIdx.x == 0)" if self._in_teams else ""):
            self._row.store([store for store in stores if store.per_row])

    @contextmanager
    def _elements(self) -> Iterator[CudaEvaluation]:
        source, sizes = self._source, self._kernel.reduced
        first, step = ("threadIdx.x", "blockDim.x") if self._in_teams else ("0", "1")
        with source.loop(first, source.product(sizes), step) as element:
            yield CudaEvaluation(
                source, self._kernel.body, self._kept + source.position(element, sizes), self._row.names
            )

    def _reduce(self, reductions: dict[int, Reduction]) -> None:
        source, totals = self._source, []
        for term in reductions.values():
            running = term.running_dtype
            start = literal(np.array(identity(term.kind, term.dtype), running).tobytes(), running)
            totals.append((term, running, f"{term.kind.title()}()", source.define(IN_REGISTER[running], start)))
        with self._elements() as evaluation:
            for term, running, combine, total in totals:
                element = convert(evaluation.value(term.operand), term.dtype, running)
                source.line(f"{total} = {combine}({total}, {element});")
        for number, (term, running, combine, total) in zip(reductions, totals):
            whole = f"across_block({total}, {combine})" if self._in_teams else total
            wide = dtypes.arithmetic(term.dtype)
            result = convert(convert(whole, dtypes.arithmetic(running), wide), wide, term.dtype)
            self._row.names[number] = source.define(IN_REGISTER[term.dtype], result)
