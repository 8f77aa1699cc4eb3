"""The gated delta rule, token by token, so that the bits cannot depend on how a sequence is cut.

The columns of a state are independent, so a unit of work takes a few of them, which stay in L1, through a run of
tokens. A token makes one sweep down the rows: it decays and corrects each, and adds it both to its own output and to
what the next token's key recalls. Vectors run along the columns, and each sum is one chain in the order of the rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import Code, Index, Variable, dot, fitting, product, smaller, unravel
from einloom._backends.cpu.kernels.elements import IN_REGISTER, Pointer
from einloom._backends.cpu.kernels.functions import exp, fma
from einloom._backends.cpu.kernels.slot_states import SlotStates, StatePart
from einloom._backends.cpu.kernels.subnormals import flushing_subnormals
from einloom._backends.cpu.kernels.tiles import CACHE_LINE, Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.recurrence_kernels import DeltaRuleKernel
from einloom._compiler.lowering.terms import Ref
from einloom._integers import ceil_div
from einloom._ops.recurrence import STATE_COLUMNS, stored_columns

_TOKENS_AHEAD = 3  # whose operands are fetched


def _is_in_panels(kernel: DeltaRuleKernel) -> bool:
    """Whether the rows of a unit's columns follow each other."""
    value_dim = kernel.value_dim
    return kernel.in_slots is None or (isinstance(value_dim, int) and stored_columns(value_dim) == STATE_COLUMNS)


def demand(kernel: DeltaRuleKernel, target: Target, size: Resolve) -> Demand:
    tokens, dim, value_dim, dtype = size(kernel.tokens), size(kernel.dim), size(kernel.value_dim), kernel.output.dtype
    units = math.prod(map(size, kernel.heads)) * ceil_div(value_dim, STATE_COLUMNS)
    scratch = scratch_bytes(dtype, dim * (STATE_COLUMNS if _is_in_panels(kernel) else value_dim), STATE_COLUMNS)
    # The added token stands for reading a slot.
    cost = units * (tokens + 1) * (2 * dim * STATE_COLUMNS // target.lanes(dtype) + 50)
    return Demand(units, cost, scratch, streams=True)


class _StateBlock(NamedTuple):
    """The shape of a unit's part of a state."""

    rows: Index
    columns: Index
    row_stride: Index

    def vectors(self, state: Pointer) -> Iterator[tuple[Index, int]]:
        """A sweep holds three of each in registers: the correction and two sums."""
        code = state.address.code
        lanes = code.target.lanes(state.dtype)
        widest = min(code.target.registers // 4 * lanes, STATE_COLUMNS)
        return code.spans(self.columns, fitting([widest, lanes, 1], self.columns))


class _TokenRows(NamedTuple):
    """A unit's, as matrices with a row for each token."""

    q: Matrix
    k: Matrix
    v: Matrix
    log_decay: Matrix
    beta: Matrix
    output: Matrix


def generate(code: KernelCode, kernel: DeltaRuleKernel) -> None:
    tokens, dim, value_dim = code.sizes([kernel.tokens, kernel.dim, kernel.value_dim])
    heads, blocks, dtype = code.sizes(kernel.heads), ceil_div(value_dim, STATE_COLUMNS), kernel.output.dtype
    row_stride = STATE_COLUMNS if _is_in_panels(kernel) else value_dim
    unsaved, recalled = code.scratch(dtype, dim * row_stride), code.scratch(dtype, STATE_COLUMNS)
    states, is_even = SlotStates(code, tokens, kernel.in_slots), _divides(STATE_COLUMNS, value_dim)

    for _ in flushing_subnormals(code):
        for first, stop in states.runs():
            for head, number in code.own_units([product(heads), blocks]):
                side = number * STATE_COLUMNS
                block = _StateBlock(
                    dim, STATE_COLUMNS if is_even else smaller(value_dim - side, STATE_COLUMNS), row_stride
                )
                operands = _operands(code, kernel, unravel(head, heads), side)
                offset = head * dim * value_dim + (side * dim if _is_in_panels(kernel) else side)
                part = StatePart(offset, unsaved, partial(code.outline, _clear, block, unsaved))
                start = states.before(first, part)
                code.outline(_recall, block, start, operands.k.at(first), recalled)
                for token, before, after in states.walk((first, stop), start, part):
                    own = _TokenRows(*(matrix.at(token) for matrix in operands))
                    for is_last in code.branches(code.index(token + 1).equals(stop)):
                        code.outline(_sweep, block, before, after, own, recalled, is_last)


def _divides(divisor: int, count: Index) -> bool:
    return isinstance(count, int) and count % divisor == 0


def rows_of_head(code: KernelCode, ref: Ref, head: list[Index]) -> Matrix:
    """With a row for each token."""
    of_tokens, *strides = code.sizes(ref.strides)
    of_features = strides[-1] if len(strides) > len(head) else 0
    return Matrix(code.pointer(ref).at(dot(head, strides)), of_tokens, of_features)


def _operands(code: KernelCode, kernel: DeltaRuleKernel, head: list[Index], side: Index) -> _TokenRows:
    q, k, v, log_decay, beta, output = (rows_of_head(code, ref, head) for ref in (*kernel.operands, kernel.output))
    return _TokenRows(q, k, v.at(0, side), log_decay, beta, output.at(0, side))


def _clear(code: Code, block: _StateBlock, state: Pointer) -> None:
    for row in code.range(0, block.rows):
        for column, width in block.vectors(state):
            state.at(row * block.row_stride + column).store(code.constant(0, IN_REGISTER[state.dtype], width))


def _recall(code: Code, block: _StateBlock, state: Pointer, k: Matrix, recalled: Pointer) -> None:
    """`Sᵀk` for a run's first token, just as a sweep would have left it."""
    for column, width in block.vectors(state):
        total = Variable(code.constant(0, IN_REGISTER[state.dtype], width))
        for row in code.range(0, block.rows):
            elements = state.at(row * block.row_stride + column).load(width)
            total.set(fma(elements, k.at(0, row).start.load(), total.get()))
        recalled.at(column).store(total.get())


def _sweep(
    code: Code, block: _StateBlock, before: Pointer, after: Pointer, token: _TokenRows, recalled: Pointer, is_last: bool
) -> None:
    """A run's last token has no next key, and fetches the state of the next unit instead."""
    line = CACHE_LINE // before.dtype.itemsize
    decay, beta = exp(token.log_decay.start.load()), token.beta.start.load()
    if not is_last:
        _fetch_ahead(code, block, token)
    for column, width in block.vectors(before):
        v = token.v.at(0, column).start.load(width, token.v.column_stride)
        correction = fma(recalled.at(column).load(width), -decay, v) * beta
        output, upcoming = (Variable(correction.like(0)) for _ in range(2))
        for row in code.range(0, block.rows):
            place = row * block.row_stride + column
            elements = fma(correction, token.k.at(0, row).start.load(), before.at(place).load(width) * decay)
            after.at(place).store(elements)
            output.set(fma(elements, token.q.at(0, row).start.load(), output.get()))
            if is_last:
                for offset in range(0, width, line):
                    before.at(block.rows * block.row_stride + place + offset).prefetch(level=2)
            else:
                upcoming.set(fma(elements, token.k.at(1, row).start.load(), upcoming.get()))
        token.output.at(0, column).start.store(output.get())
        recalled.at(column).store(upcoming.get())


def _fetch_ahead(code: Code, block: _StateBlock, token: _TokenRows) -> None:
    """Neighbouring tokens lie pages apart, so the CPU would not."""
    line = CACHE_LINE // token.output.start.dtype.itemsize
    for matrices, count in (((token.q, token.k), block.rows), ((token.v, token.output), block.columns)):
        for feature in code.range(0, count, line):
            for matrix in matrices:
                matrix.at(_TOKENS_AHEAD, feature).start.prefetch(level=2)
