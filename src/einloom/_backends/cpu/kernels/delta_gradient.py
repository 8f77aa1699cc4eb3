"""The gradient of the gated delta rule. A unit of work is a head, whose state it takes a few columns at a time.

Going forwards, it notes how far the state misses each value, and keeps the state at the start of each chunk of tokens.
Then, from the last chunk to the first, it rebuilds the chunk's states and takes their cotangent `D` back through them.
With `S` the state before a token and `S'` that after it:

    miss = v - decay * Sᵀk                  D += outer(q, d_output)              d_q = S' d_output
    S' = decay * S + outer(k, beta * miss)  d_v = beta * Dᵀk                     d_k = D (beta * miss) - decay * S d_v
                                            D = decay * (D - outer(k, d_v))      d_log_decay = sum(D * S)
                                                                                 d_beta = missᵀ Dᵀk, before D changes

`d_log_decay` is also a running sum that needs no states, but under a strong decay that leaves only rounding errors.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, Generic, NamedTuple, TypeVar

from einloom._backends.cpu.kernels.attention_decoding import sum_of_each
from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import Code, Index, Val, Variable, fitting, select, smaller
from einloom._backends.cpu.kernels.delta_rule import rows_of_head
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer
from einloom._backends.cpu.kernels.functions import exp, fma
from einloom._backends.cpu.kernels.subnormals import flushing_subnormals
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.recurrence_kernels import DeltaRuleKernel
from einloom._integers import ceil_div
from einloom._ops.recurrence import STATE_COLUMNS
from einloom._storage.dtypes import DType

_CHUNK = 16  # tokens, whose states stay in L2
_ROWS_AHEAD = 8  # that a copy fetches, since neighbouring tokens lie pages apart

T = TypeVar("T")


class _Working(NamedTuple, Generic[T]):
    """A head's operands and results in scratch memory, with the rows of the tokens one after the other."""

    q: T
    k: T
    d_q: T
    d_k: T
    decay: T
    beta: T
    d_log_decay: T
    d_beta: T
    # Only the columns at hand, with zeros after the last one.
    miss: T  # at first, v
    d_output: T  # in the end, d_v


class _States(NamedTuple, Generic[T]):
    """Each is `[dim, column]`."""

    starts: T  # of the chunks
    of_chunk: T  # after each of its tokens
    cotangent: T


def _columns(target: Target, dtype: DType) -> int:
    return min(4 * target.lanes(dtype), STATE_COLUMNS)


def _widths(dim: Any, columns: int) -> _Working[Any]:
    return _Working(dim, dim, dim, dim, 1, 1, 1, 1, columns, columns)


def _state_counts(tokens: Any) -> _States[Any]:
    return _States(starts=ceil_div(tokens, _CHUNK) + 1, of_chunk=_CHUNK, cotangent=1)


def demand(kernel: DeltaRuleKernel, target: Target, size: Resolve) -> Demand:
    tokens, dim, dtype = size(kernel.tokens), size(kernel.dim), kernel.output.dtype
    heads, columns = math.prod(map(size, kernel.heads)), _columns(target, dtype)
    rows = [tokens * width for width in _widths(dim, columns)]
    states = [count * dim * columns for count in _state_counts(tokens)]
    cost = heads * tokens * ceil_div(size(kernel.value_dim), columns) * (8 * dim * columns // target.lanes(dtype) + 200)
    return Demand(heads, cost, scratch_bytes(dtype, *rows, *states, columns))


def generate(code: KernelCode, kernel: DeltaRuleKernel) -> None:
    writer = _GradientWriter(code, kernel)
    for _ in flushing_subnormals(code):
        for head in code.own_units(code.sizes(kernel.heads)):
            writer.head(head)


class _GradientWriter:
    def __init__(self, code: KernelCode, kernel: DeltaRuleKernel) -> None:
        self._code, self._kernel, dtype = code, kernel, kernel.output.dtype
        self._tokens, self._dim = code.sizes([kernel.tokens, kernel.dim])
        self._columns = _columns(code.target, dtype)
        self._state_size = self._dim * self._columns
        widths = _widths(self._dim, self._columns)
        self._rows = _Working(*(Matrix(code.scratch(dtype, self._tokens * width), width, 1) for width in widths))
        self._states = _States(*(code.scratch(dtype, n * self._state_size) for n in _state_counts(self._tokens)))
        self._recalled = code.scratch(dtype, self._columns)

    def head(self, head: list[Index]) -> None:
        code, kernel, rows, tokens = self._code, self._kernel, self._rows, self._tokens
        assert kernel.gradients is not None
        q, k, v, log_decay, beta, d_output = (rows_of_head(code, r, head) for r in (*kernel.operands, kernel.output))
        d_q, d_k, d_v, d_log_decay, d_beta = (rows_of_head(code, ref, head) for ref in kernel.gradients)

        for source, target in ((q, rows.q), (k, rows.k), (beta, rows.beta)):
            code.outline(_copy, source, target, tokens, target.row_stride)
        code.outline(_copy, log_decay, rows.decay, tokens, 1, exp)
        for sums in (rows.d_q, rows.d_k, rows.d_log_decay, rows.d_beta):
            code.outline(_clear, sums.start, tokens * sums.row_stride)

        for side, count in code.blocks(0, code.size(kernel.value_dim), self._columns):
            for source, target in ((v, rows.miss), (d_output, rows.d_output)):
                for _ in code.when(count < self._columns):
                    code.outline(_clear, target.start, tokens * self._columns)
                code.outline(_copy, source.at(0, side), target, tokens, count)
            self._forwards()
            self._backwards()
            code.outline(_copy, rows.d_output, d_v.at(0, side), tokens, count)

        sums_and_results = (rows.d_q, d_q), (rows.d_k, d_k), (rows.d_log_decay, d_log_decay), (rows.d_beta, d_beta)
        for source, target in sums_and_results:
            code.outline(_copy, source, target, tokens, source.row_stride)

    def _token(self, token: Index) -> _Working[Pointer]:
        return _Working(*(matrix.at(token).start for matrix in self._rows))

    def _forwards(self) -> None:
        """A chunk's state is worked on in the place where the next chunk will find it."""
        code, starts, size = self._code, self._states.starts, self._state_size
        code.outline(_clear, starts, size)
        code.outline(_clear, self._recalled, self._columns)
        for token in code.range(0, self._tokens):
            before, after = starts.at(ceil_div(token, _CHUNK) * size), starts.at((token // _CHUNK + 1) * size)
            next_key = self._rows.k.at(smaller(token + 1, self._tokens - 1)).start
            code.outline(_find_miss, self._token(token), self._dim, before, after, next_key, self._recalled)

    def _backwards(self) -> None:
        code, states, size = self._code, self._states, self._state_size
        chunks = ceil_div(self._tokens, _CHUNK)
        code.outline(_clear, states.cotangent, size)
        for done in code.range(0, chunks):
            chunk = chunks - 1 - done
            first, start = chunk * _CHUNK, states.starts.at(chunk * size)
            count = smaller(self._tokens - first, _CHUNK)
            for place in code.range(0, count):
                before, after = self._before(start, place), states.of_chunk.at(place * size)
                code.outline(_rebuild, self._token(first + place), self._dim, before, after)
            for undone in code.range(0, count):
                place = count - 1 - undone
                token = first + place
                later_decay = self._rows.decay.at(smaller(token + 1, self._tokens - 1)).start
                before = self._before(start, place)
                code.outline(_pull_back, self._token(token), self._dim, before, states.cotangent, later_decay)

    def _before(self, start: Pointer, place: Index) -> Pointer:
        within = self._states.of_chunk.at((place - 1) * self._state_size)
        return Pointer(select(place > 0, within.address, start.address), start.dtype)


def _clear(code: Code, start: Pointer, count: Index) -> None:
    for place, width in code.spans(count, fitting([code.target.lanes(start.dtype), 1], count)):
        start.at(place).store(code.constant(0, IN_REGISTER[start.dtype], width))


def _copy(
    code: Code, source: Matrix, target: Matrix, rows: Index, columns: Index, change: Callable[[Val], Val] | None = None
) -> None:
    for row in code.range(0, rows):
        for column, width in code.spans(columns, fitting([code.target.lanes(source.start.dtype), 1], columns)):
            for matrix in (source, target):
                matrix.at(row + _ROWS_AHEAD, column).start.prefetch(level=2)
            elements = source.at(row, column).start.load(width, source.column_stride)
            target.at(row, column).start.store(change(elements) if change else elements, target.column_stride)


def _places(start: Pointer, row: Index = 0) -> list[Pointer]:
    """Of the vectors that one row of the columns at hand fills."""
    target = start.address.code.target
    columns = _columns(target, start.dtype)
    return [start.at(row * columns).at(column) for column in range(0, columns, target.lanes(start.dtype))]


def _load(start: Pointer, row: Index = 0) -> list[Val]:
    return [place.load(start.address.code.target.lanes(start.dtype)) for place in _places(start, row)]


def _store(vectors: Sequence[Val], start: Pointer, row: Index = 0) -> None:
    for place, vector in zip(_places(start, row), vectors):
        place.store(vector)


def _lane_sums(left: Sequence[Val], right: Sequence[Val]) -> Val:
    """A dot product, but for adding the lanes."""
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:]):
        total = fma(a, b, total)
    return total


def _add_to(place: Pointer, term: Val) -> None:
    place.store(place.load(term.lanes) + term)


def _rows_with_sums(sums: Pointer, dim: Index) -> Iterator[tuple[Index, Callable[[Val], None]]]:
    """Each row, with a function that adds all lanes of a vector to its sum. A few rows share that work."""
    code = sums.address.code
    for top, count in code.spans(dim, fitting([min(code.target.lanes(sums.dtype), 8), 1], dim)):
        vectors: list[Val] = []
        for row in range(count):
            yield top + row, vectors.append
        _add_to(sums.at(top), sum_of_each(vectors))


def _next_row(
    token: _Working[Pointer], row: Index, before: Pointer, decay: Val, correction: Sequence[Val]
) -> list[Val]:
    key = token.k.at(row).load()
    return [fma(part, key, elements * decay) for part, elements in zip(correction, _load(before, row))]


def _find_miss(
    code: Code,
    token: _Working[Pointer],
    dim: Index,
    before: Pointer,
    after: Pointer,
    next_key: Pointer,
    recalled: Pointer,
) -> None:
    decay, beta = token.decay.load(), token.beta.load()
    miss = [fma(own, -decay, v) for own, v in zip(_load(recalled), _load(token.miss))]
    _store(miss, token.miss)
    correction, upcoming = [part * beta for part in miss], [Variable(part.like(0)) for part in miss]
    for row in code.range(0, dim):
        state, key = _next_row(token, row, before, decay, correction), next_key.at(row).load()
        _store(state, after, row)
        for total, elements in zip(upcoming, state):
            total.set(fma(elements, key, total.get()))
    _store([total.get() for total in upcoming], recalled)


def _rebuild(code: Code, token: _Working[Pointer], dim: Index, before: Pointer, after: Pointer) -> None:
    """The state after the token, and from it `d_q`."""
    decay, beta, d_output = token.decay.load(), token.beta.load(), _load(token.d_output)
    correction = [part * beta for part in _load(token.miss)]
    for row, add_to_d_q in _rows_with_sums(token.d_q, dim):
        state = _next_row(token, row, before, decay, correction)
        _store(state, after, row)
        add_to_d_q(_lane_sums(state, d_output))


def _pull_back(
    code: Code, token: _Working[Pointer], dim: Index, before: Pointer, cotangent: Pointer, later_decay: Pointer
) -> None:
    """The cotangent comes and goes without its last decay, which the next sweep applies on its way."""
    pending, d_output = later_decay.load(), _load(token.d_output)
    d_correction = [Variable(part.like(0)) for part in d_output]
    for row in code.range(0, dim):
        query, key = token.q.at(row).load(), token.k.at(row).load()
        d_state = [fma(part, query, elements * pending) for part, elements in zip(d_output, _load(cotangent, row))]
        _store(d_state, cotangent, row)
        for total, elements in zip(d_correction, d_state):
            total.set(fma(elements, key, total.get()))

    decay, beta, miss = token.decay.load(), token.beta.load(), _load(token.miss)
    _add_to(token.d_beta, _lane_sums(miss, [total.get() for total in d_correction]).fold(operator.add))
    correction, d_v = [part * beta for part in miss], [total.get() * beta for total in d_correction]
    _store(d_v, token.d_output)

    d_decay = [Variable(part.like(0)) for part in d_v]
    for row, add_to_d_k in _rows_with_sums(token.d_k, dim):
        d_state, state, key = _load(cotangent, row), _load(before, row), token.k.at(row).load()
        add_to_d_k(fma(_lane_sums(state, d_v), -decay, _lane_sums(d_state, correction)))
        d_state = [fma(part, -key, elements) for part, elements in zip(d_v, d_state)]
        _store(d_state, cotangent, row)
        for total, a, b in zip(d_decay, d_state, state):
            total.set(fma(a, b, total.get()))
    _add_to(token.d_log_decay, reduce(operator.add, [total.get() for total in d_decay]).fold(operator.add) * decay)
