"""Timing a call's steps one at a time, beside the arithmetic and the memory traffic that each stands for."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from einloom._backends.cpu.runtime.program import CpuCall
from einloom._compiler.lowering.attention_kernels import AttentionKernel, MergeKernel, PagedAttentionKernel
from einloom._compiler.lowering.kernels import (
    DequantiseKernel,
    GroupedProductKernel,
    LoopKernel,
    ProductKernel,
    RoundingKernel,
    SerialKernel,
    SortKernel,
)
from einloom._compiler.lowering.recurrence_kernels import DeltaRuleKernel, ShortConvKernel
from einloom._compiler.lowering.step_plan import in_order
from einloom._compiler.lowering.steps import Step
from einloom._compiler.lowering.terms import (
    Applied,
    Body,
    CheckedIndex,
    Lookup,
    Reduction,
    Ref,
    Size,
)
from einloom._ir.extents import Binding, evaluate
from einloom._ops.paged import PAGE
from einloom._storage.dtypes import FLOAT32

_ROUNDS = 5


class Measured(NamedTuple):
    label: str  # equal for steps that do the same work
    seconds: float
    flops: int
    nbytes: float  # of each element that it touches, once


class Profile(NamedTuple):
    steps: list[Measured]
    seconds: float  # of the whole call, in which independent steps overlap
    arena_bytes: int


def profile(call: CpuCall) -> Profile:
    """Medians of several runs. The call must give the same results when it runs again."""
    steps, sizing = call.variant.table.plan.steps, call.workspace.sizing
    assert sizing is not None
    lengths = [len(list(in_order([step]))) for step in steps]
    wholes, rounds = [], []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        call.run()
        wholes.append(time.perf_counter() - start)
        rounds.append(call.workspace.time_parts(lengths))
    medians = map(statistics.median, zip(*rounds))
    measured = [_Counter(step, sizing.binding).measured(seconds) for step, seconds in zip(steps, medians)]
    return Profile(measured, statistics.median(wholes), sizing.arena_bytes)


class _Counter:
    def __init__(self, step: Step, binding: Binding) -> None:
        self._work, self._binding = step.work, binding
        self._arguments: Any = step.arguments

    def measured(self, seconds: float) -> Measured:
        work = self._work
        if isinstance(work, ProductKernel):
            return self._product(work, seconds)
        if isinstance(work, AttentionKernel):
            return self._attention(work, seconds)
        if isinstance(work, LoopKernel):
            shape = work.kept + work.reduced
            label = f"loop {self._show(shape)} {_operations(work.body) or 'copy'}"
            return Measured(label, seconds, 0, self._body_bytes(work.body, shape))
        if isinstance(work, RoundingKernel | DequantiseKernel):
            shape = (*work.rows, work.depth)
            label = "rounding" if isinstance(work, RoundingKernel) else "dequantising"
            return Measured(f"{label} {self._show(shape)}", seconds, 0, FLOAT32.itemsize * self._count(shape))
        if isinstance(work, MergeKernel) or (isinstance(work, PagedAttentionKernel) and work.only_folds):
            return Measured("merging attention's parts", seconds, 0, 0)
        if isinstance(work, PagedAttentionKernel):
            return self._paged_attention(work, seconds)
        if isinstance(work, DeltaRuleKernel):
            return self._delta_rule(work, seconds)
        if isinstance(work, ShortConvKernel):
            return self._short_convolution(work, seconds)
        if isinstance(work, SerialKernel):
            return Measured("Loop", seconds, 0, 0)
        if isinstance(work, SortKernel):
            return Measured(f"sorting {self._count([work.rows])} rows by group", seconds, 0, 0)
        if isinstance(work, GroupedProductKernel):
            label = f"grouped product {self._show((work.m, work.k))} @ {self._show((work.k, work.n))}"
            return Measured(label, seconds, 2 * self._count((work.m, work.k, work.n)), 0)
        return Measured(getattr(work, "operation", type(work).__name__), seconds, 0, 0)

    def _product(self, kernel: ProductKernel, seconds: float) -> Measured:
        shape = (*kernel.batch, kernel.m, kernel.n)
        if kernel.grouping is not None:
            return self._grouped_product(kernel, seconds)
        nbytes, texts = self._body_bytes(kernel.body, shape), []
        for left, right, k, _, nesting in kernel.products:
            of_left = (*shape[:-1], k) if nesting is None else (*kernel.batch, *nesting.rows, *nesting.depth)
            nbytes += self._bytes(left, of_left) + self._bytes(right, (*kernel.batch, k, kernel.n))
            held_as = right.blocks.format if right.blocks else right.dtype
            texts.append(f"{self._show((*shape[:-1], k))} @ {self._show((k, kernel.n))} {held_as}")
        flops = 2 * self._count(shape) * sum(self._count([factors.k]) for factors in kernel.products)
        return Measured(_product_label(kernel, texts), seconds, flops, nbytes)

    def _grouped_product(self, kernel: ProductKernel, seconds: float) -> Measured:
        """Counted as if the rows were spread over as many groups as they can be."""
        groups, shape = self._count(kernel.batch), (kernel.m, kernel.n)
        nbytes, texts = self._body_bytes(kernel.body, (*kernel.batch, *shape)), []
        for _, right, k, *_ in kernel.products:
            nbytes += self._bytes(right, (min(groups, self._count([kernel.m])), k, kernel.n))
            held_as = right.blocks.format if right.blocks else right.dtype
            texts.append(f"{self._show((kernel.m, k))} @ {self._show((k, kernel.n))} {held_as}")
        flops = 2 * self._count(shape) * sum(self._count([factors.k]) for factors in kernel.products)
        return Measured(f"{_product_label(kernel, texts)} in {groups} groups", seconds, flops, nbytes)

    def _attention(self, kernel: AttentionKernel, seconds: float) -> Measured:
        """Counted as if every query saw every key."""
        rows, keys = kernel.shared + kernel.rows, (*kernel.shared, kernel.keys)
        nbytes = self._bytes(kernel.q, (*rows, kernel.dim)) + self._bytes(kernel.output, (*rows, kernel.value_dim))
        nbytes += self._bytes(kernel.k, (*keys, kernel.dim)) + self._bytes(kernel.v, (*keys, kernel.value_dim))
        flops = (5 if kernel.gradients else 2) * self._count((*rows, kernel.keys))
        flops *= self._count([kernel.dim]) + self._count([kernel.value_dim])
        name = "attention's gradient" if kernel.gradients else "attention"
        label = f"{name} {self._show((*rows, kernel.dim))} over {self._count([kernel.keys])} keys"
        return Measured(label, seconds, flops, nbytes)

    def _paged_attention(self, kernel: PagedAttentionKernel, seconds: float) -> Measured:
        """Counted as if every token saw all the pages of its table, or a full window."""
        queries, keys = (kernel.tokens, kernel.heads, kernel.group, kernel.dim), self._count([kernel.columns, PAGE])
        keys = min(keys, kernel.window or keys)
        stored = self._count([kernel.sequences, kernel.heads, keys, kernel.dim]) * kernel.keys.dtype.itemsize
        label = f"attention {self._show(queries)} over {keys} keys"
        nbytes = 2 * (stored + self._bytes(kernel.q, queries))
        return Measured(label, seconds, 4 * self._count(queries) * keys, nbytes)

    def _delta_rule(self, kernel: DeltaRuleKernel, seconds: float) -> Measured:
        """Counted as if the tokens were one run, which reads a state and writes it."""
        state = (*kernel.heads, kernel.dim, kernel.value_dim)
        name, per_element = ("delta rule's gradient", 23) if kernel.gradients else ("delta rule", 7)
        flops = per_element * self._count((kernel.tokens, *state))
        nbytes = 2 * kernel.output.dtype.itemsize * self._count(state)
        return Measured(f"{name} {self._show((kernel.tokens, *state))}", seconds, flops, nbytes)

    def _short_convolution(self, kernel: ShortConvKernel, seconds: float) -> Measured:
        shape = kernel.tokens, kernel.channels
        nbytes = self._bytes(kernel.x, shape) + self._bytes(kernel.output, shape)
        return Measured(f"short convolution {self._show(shape)}", seconds, 2 * kernel.taps * self._count(shape), nbytes)

    def _body_bytes(self, body: Body, shape: Sequence[Size]) -> float:
        refs = body.loads() + [term.table for term in body.terms if isinstance(term, Lookup)]
        return sum(self._bytes(ref, shape) for ref in (*refs, *(store.target for store in body.stores)))

    def _bytes(self, ref: Ref, shape: Sequence[Size]) -> float:
        each = ref.blocks.format.bits_per_weight / 8 if ref.blocks else ref.dtype.itemsize
        return each * self._count([size for size, stride in zip(shape, ref.strides) if stride != 0])

    def _count(self, sizes: Sequence[Size]) -> int:
        return math.prod(s if isinstance(s, int) else evaluate(self._arguments[s.number], self._binding) for s in sizes)

    def _show(self, shape: Sequence[Size]) -> str:
        return "[" + ", ".join(str(self._count([size])) for size in shape) + "]"


def _product_label(kernel: ProductKernel, texts: Sequence[str]) -> str:
    repeated = f"{len(texts)} × " if len(texts) > 1 == len(set(texts)) else ""
    return f"product {repeated}{', '.join(dict.fromkeys(texts))} {_operations(kernel.body)}".rstrip()


def _operations(body: Body) -> str:
    """The names of the terms that compute, rather than move, a value."""
    computing = [term for term in body.terms if isinstance(term, Applied | CheckedIndex | Lookup | Reduction)]
    return " ".join(dict.fromkeys(term.kind if isinstance(term, Reduction) else term.operation for term in computing))
