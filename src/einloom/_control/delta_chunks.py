"""The gated delta rule as products, which is how it runs where it has no kernel. `delta_rule` has its definition."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from einloom._control.scan import Scan
from einloom._integers import ceil_div
from einloom._ir.builder import build, emit, emit_one
from einloom._ir.extents import upper_bound
from einloom._ir.types import TensorType
from einloom._ir.value import Value, constant
from einloom._ops import elementwise as ew
from einloom._ops.contraction import contract
from einloom._ops.recurrence import DeltaOperands
from einloom._ops.reductions import CumulativeSum
from einloom._ops.shapes import Pad, at_position, broadcast, expand, full, iota, move_axis, narrow, rename, reshape
from einloom._passes.batch import one_row

_CHUNK = 32  # tokens; a power of two


def delta_rule_in_chunks(operands: DeltaOperands[Value]) -> Value:
    """A loop over chunks of tokens, in each of which all is products. A gradient keeps one state for each."""
    q, v = operands.q, operands.v
    tokens, *heads, value_dim = v.shape
    size = min(_CHUNK, 1 << max(upper_bound(tokens) - 1, 1).bit_length())
    count = ceil_div(tokens, size)

    def in_chunks(x: Value) -> Value:
        """[chunk, *heads, token, ...]. The zeros that fill the last chunk leave the state as it is."""
        padded = emit_one(Pad(0, 0, count * size), rename(x, None))
        return move_axis(reshape(padded, (count, size, *x.shape[1:])), 1, 1 + len(heads))

    chunks = _chunks(DeltaOperands(*map(in_chunks, operands)))
    state = TensorType(v.dtype, (*heads, q.shape[-1], value_dim))
    body = build(_through_chunk, [state, *(one_row(part.type) for part in chunks)])
    _, outputs = emit(Scan(body, count, carries=1, wholes=0), full(0, state), *chunks)
    in_order = reshape(move_axis(outputs, 1 + len(heads), 1), (count * size, *heads, value_dim))
    return rename(narrow(in_order, 0, 0, tokens), v.names)


class _DeltaChunk(NamedTuple):
    """What is known of a chunk without the state that it starts from."""

    q: Value
    k: Value
    v: Value
    since_start: Value  # [token]: the decay from the chunk's start to each token
    until_end: Value  # [token]: from each token to its end
    solver: Value  # [token, earlier]: gives the corrections from how far that state misses each v
    scores: Value  # [token, earlier]: how much of each correction a token reads


def _chunks(operands: DeltaOperands[Value]) -> _DeltaChunk:
    """A correction depends on those before it, so a chunk's are the solution of a triangular system."""
    q, k, v, log_decay, beta = operands
    between = _decays_between(log_decay)
    overlaps = ew.multiply(_matmul(k, "td", k, "sd", "ts"), between)
    inverse = _inverse_of_triangle(_scale_rows(overlaps, beta))
    return _DeltaChunk(
        q,
        k,
        v,
        since_start=ew.exp(emit_one(CumulativeSum(), log_decay)),
        until_end=_last(between, between.rank - 2),
        solver=ew.multiply(inverse, expand(beta, inverse.type, [inverse.rank - 2])),
        scores=ew.multiply(_matmul(q, "td", k, "sd", "ts"), between),
    )


def _through_chunk(state: Value, *parts: Value) -> tuple[Value, Value]:
    """The state after it, and its outputs."""
    chunk = _DeltaChunk(*parts)

    def read(keys: Value) -> Value:
        return _scale_rows(_matmul(keys, "td", state, "dv", "tv"), chunk.since_start)

    corrections = _matmul(chunk.solver, "ts", ew.subtract(chunk.v, read(chunk.k)), "sv", "tv")
    outputs = ew.add(read(chunk.q), _matmul(chunk.scores, "ts", corrections, "sv", "tv"))
    whole_decay = broadcast(_last(chunk.since_start, state.rank - 2), state.shape, range(state.rank - 2))
    written = _matmul(chunk.k, "td", _scale_rows(corrections, chunk.until_end), "tv", "dv")
    return ew.add(ew.multiply(state, whole_decay), written), outputs


def _decays_between(log_decay: Value) -> Value:
    """[token, earlier], and zero for later ones.

    Each is a sum of its own. As a difference of running sums, it would lose its digits to a strong decay before it.
    """
    shape, last = (*log_decay.shape, log_decay.shape[-1]), log_decay.rank
    earlier, token = iota(shape, last - 1), iota(shape, last)
    steps = ew.select(ew.less(earlier, token), broadcast(log_decay, shape, [*range(last - 1), last]), 0)
    sums = ew.select(ew.less_equal(earlier, token), emit_one(CumulativeSum(), steps), -math.inf)
    return move_axis(ew.exp(sums), last, last - 1)


def _inverse_of_triangle(matrix: Value) -> Value:
    """Of the identity plus what lies below the diagonal.

    The inverted blocks on the diagonal double in each round. A series of the matrix's powers would take as many
    products, but its terms grow huge and cancel when keys repeat.
    """
    size, last_two = upper_bound(matrix.shape[-1]), (matrix.rank - 2, matrix.rank - 1)
    row, column = np.indices((size, size))

    def corners(width: int) -> Value:
        """The lower left quarter of each block of twice that width."""
        is_corner = (row // width == column // width + 1) & (column // width % 2 == 0)
        return ew.select(broadcast(constant(is_corner), matrix.shape, last_two), matrix, 0)

    identity = broadcast(constant(np.eye(size, dtype=matrix.dtype)), matrix.shape, last_two)
    inverse, width = ew.subtract(identity, corners(1)), 2
    while width < size:
        joined = _matmul(_matmul(inverse, "ab", corners(width), "bc", "ac"), "ac", inverse, "cd", "ad")
        inverse, width = ew.subtract(inverse, joined), 2 * width
    return inverse


def _matmul(a: Value, left: str, b: Value, right: str, result: str) -> Value:
    """The letters are those of the last two axes."""
    outer = range(a.rank - 2)
    return contract(a, (*outer, *left), b, (*outer, *right), (*outer, *result))


def _scale_rows(matrix: Value, factors: Value) -> Value:
    return ew.multiply(matrix, expand(factors, matrix.type, [matrix.rank - 1]))


def _last(x: Value, axis: int) -> Value:
    return at_position(x, axis, x.shape[axis] - 1)
