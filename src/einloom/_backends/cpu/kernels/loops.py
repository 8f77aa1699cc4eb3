"""Elementwise loops and reductions, with any number of passes over each row."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import Index, Val, Variable, dot, fitting, product, smaller
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer, convert, rounded
from einloom._backends.cpu.kernels.functions import maximum, minimum
from einloom._backends.cpu.kernels.row_terms import stores_with, worth_keeping
from einloom._backends.cpu.kernels.scatters import generate_rows, scatters_rows
from einloom._backends.cpu.kernels.streams import fetch_ahead, is_stream
from einloom._backends.cpu.kernels.terms import Evaluation, cycles_per_element
from einloom._backends.cpu.kernels.tiles import CACHE_LINE
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import LoopKernel
from einloom._compiler.lowering.terms import Reduction, Ref
from einloom._integers import ceil_div
from einloom._ops.reducing import Kind, identity
from einloom._storage import dtypes
from einloom._storage.dtypes import DType

_WIDE_CHUNK = 128
_FEW_TERMS = 12
_FAR_BYTES = 2048
_ROWS_AHEAD = 8
_COMBINE: dict[Kind, Callable[[Val, Val], Val]] = {"sum": lambda a, b: a + b, "max": maximum, "min": minimum}


def _chunk(kernel: LoopKernel) -> int:
    """Elements of the last kept axis in a unit of work. Fixed, so that vectors start where they would on one thread."""
    if kernel.along_rows:
        return 1
    if _walks_down_long_rows(kernel):
        return _WIDE_CHUNK
    return 32 if kernel.reduced else 1024


def demand(kernel: LoopKernel, _: Target, size: Resolve) -> Demand:
    *outer, last = kept = [size(extent) for extent in kernel.kept]
    elements = math.prod(kept) * max(math.prod(map(size, kernel.reduced)), 1)
    numbers, length = worth_keeping(kernel)
    scratch = sum(scratch_bytes(_kept_as(kernel, number), length) for number in numbers)
    units = math.prod(outer) * ceil_div(last, _chunk(kernel))
    return Demand(units, int(elements * cycles_per_element(kernel.body)), scratch)


def _kept_as(kernel: LoopKernel, number: int) -> DType:
    return dtypes.arithmetic(kernel.body.terms[number].dtype)


def generate(code: KernelCode, kernel: LoopKernel) -> None:
    *outer, last = code.sizes(kernel.kept)
    chunk, widths = _chunk(kernel), _widths(kernel, code.target)
    if scatters_rows(kernel):
        generate_rows(code, kernel, chunk, widths)
        return
    grid = [*outer, ceil_div(last, chunk)]
    numbers, length = worth_keeping(kernel)
    places = {number: code.scratch(_kept_as(kernel, number), length) for number in numbers}
    if kernel.along_rows or (isinstance(last, int) and last <= chunk):
        # A unit is a whole row, so runs can follow the axis before it.
        rows = code.sizes(kernel.kept) if kernel.along_rows else outer or [1]
        for indices, start, stop in code.runs(*code.share(product(rows)), rows):
            for row in code.range(start, stop):
                if kernel.along_rows:
                    _Row(code, kernel, [*indices, row], 1, widths, places).run()
                    continue
                for column, lanes in code.spans(last, widths):
                    _Row(code, kernel, [*[*indices, row][: len(outer)], column], lanes, widths, places).run()
        return
    for indices, start, stop in code.runs(*code.share(product(grid)), grid):
        for column, lanes in code.spans(smaller(stop * chunk, last) - start * chunk, fitting(widths, last)):
            _Row(code, kernel, [*indices, start * chunk + column], lanes, widths, places).run()


def _widths(kernel: LoopKernel, target: Target) -> list[int]:
    """Of the vectors: the first covers what it can, then the next. A reduction has a total for each, so they differ."""
    lanes = target.lanes(dtypes.FLOAT32)
    widest = min(2 * lanes, 32) if _is_light(kernel) else lanes
    if _walks_down_long_rows(kernel):
        return [min(8 * lanes, _WIDE_CHUNK), lanes, 1]
    length = kernel.reduced[-1] if kernel.along_rows else kernel.kept[-1]
    if not isinstance(length, int) or length == 0:
        return list(dict.fromkeys([widest, 4, 1]))
    dividing = min(length & -length, widest)
    widths = [widest, dividing] if dividing >= 4 else [widest, 4, 1]
    return [width for width in dict.fromkeys(widths) if width <= length]


def _is_light(kernel: LoopKernel) -> bool:
    return cycles_per_element(kernel.body) < 8


def _walks_down_long_rows(kernel: LoopKernel) -> bool:
    """Then each step down is to another page, and memory is quick only if it takes several cache lines there."""
    length, reduces_down = kernel.kept[-1], bool(kernel.reduced) and not kernel.along_rows
    is_long = isinstance(length, int) and length >= 8 * _WIDE_CHUNK
    return reduces_down and is_long and len(kernel.body.terms) <= _FEW_TERMS and _is_light(kernel)


class _Row:
    """The work for one position on the kept axes, or for `lanes` neighbouring ones."""

    def __init__(
        self,
        code: KernelCode,
        kernel: LoopKernel,
        kept: list[Index],
        lanes: int,
        widths: list[int],
        places: Mapping[int, Pointer],
    ) -> None:
        """`places` are for the terms that are worth keeping from one walk to the next."""
        self._places, self._stored = places, set[int]()
        self._code, self._kernel, self._kept, self._lanes, self._widths = code, kernel, kept, lanes, widths
        self._unstored = [store for store in kernel.body.stores if not store.per_row]
        self._streams = [ref for ref in kernel.body.loads() if is_stream(ref, kernel)]
        position = [*kept, *[0] * len(kernel.reduced)]
        self._row = Evaluation(code, kernel.body, position, len(kept) - 1, lanes, lambda _: None)

    def run(self) -> None:
        body = self._kernel.body
        body.compute_rows(self._reduce, self._row.value)
        if self._unstored:
            for evaluation, _ in self._elements():
                evaluation.store(self._unstored)
        self._row.store([store for store in body.stores if store.per_row])

    def _elements(self) -> Iterator[tuple[Evaluation, int]]:
        code, body, sizes = self._code, self._kernel.body, self._code.sizes(self._kernel.reduced)
        known = self._row.values.get
        if not self._kernel.along_rows:
            for indices in code.grid(sizes):
                self._prefetch_below(self._kept + indices)
                yield Evaluation(code, body, self._kept + indices, len(self._kept) - 1, self._lanes, known), self._lanes
            return
        earlier = frozenset(self._stored)
        streams, self._streams = self._streams, []  # later walks find the row in the cache

        def supplied(last: Index, lanes: int, number: int) -> Val | None:
            return self._places[number].at(last).load(lanes) if number in earlier else known(number)

        for indices in code.grid(sizes[:-1]):
            for last, lanes in code.spans(sizes[-1], self._widths):
                position = [*self._kept, *indices, last]
                self._prefetch_along(streams, position, lanes)
                evaluation = Evaluation(code, body, position, len(position) - 1, lanes, partial(supplied, last, lanes))
                yield evaluation, lanes
                for number, place in self._places.items():
                    if number in evaluation.values and number not in earlier:
                        place.at(last).store(evaluation.values[number])
                        self._stored.add(number)

    def _prefetch_along(self, streams: list[Ref], position: list[Index], lanes: int) -> None:
        code = self._code
        for ref in streams:
            size = lanes * ref.dtype.itemsize
            if size >= CACHE_LINE:
                fetch_ahead(code.pointer(ref).at(dot(position, code.sizes(ref.strides))), size)

    def _prefetch_below(self, position: list[Index]) -> None:
        """A CPU's own prefetcher does not follow a walk from page to page."""
        code, vector_axis = self._code, len(self._kept) - 1
        for ref in self._kernel.body.loads() if self._kernel.reduced else ():
            step, per_line = ref.strides[-1], CACHE_LINE // ref.dtype.itemsize
            is_far = isinstance(step, int) and step * ref.dtype.itemsize >= _FAR_BYTES
            if is_far and ref.strides[vector_axis] == 1 and self._lanes >= per_line:
                below = code.pointer(ref).at(dot(position, code.sizes(ref.strides)) + _ROWS_AHEAD * code.size(step))
                for column in range(0, self._lanes, per_line):
                    below.at(column).prefetch(level=2)

    def _reduce(self, terms: dict[int, Reduction]) -> None:
        widths = [self._lanes]
        if self._kernel.along_rows:
            widths = list(fitting(self._widths, self._code.size(self._kernel.reduced[-1])))
        totals = {(n, lanes): Variable(self._identity(term, lanes)) for n, term in terms.items() for lanes in widths}
        stores_too = stores_with(self._kernel.body, terms)
        for evaluation, lanes in self._elements():
            for number, term in terms.items():
                element = convert(evaluation.value(term.operand), term.dtype, term.running_dtype)
                totals[number, lanes].set(_COMBINE[term.kind](totals[number, lanes].get(), element))
            evaluation.store(self._unstored if stores_too else ())
        if stores_too:
            self._unstored = []
        for number, term in terms.items():
            combine = _COMBINE[term.kind]
            result = totals[number, widths[0]].get().fold(combine, self._lanes)
            for lanes in widths[1:]:
                result = combine(result, totals[number, lanes].get().fold(combine))
            narrowed = convert(result, dtypes.arithmetic(term.running_dtype), dtypes.arithmetic(term.dtype))
            self._row.values[number] = rounded(narrowed, term.dtype)

    def _identity(self, term: Reduction, lanes: int) -> Val:
        return self._code.constant(identity(term.kind, term.dtype), IN_REGISTER[term.running_dtype], lanes)
