"""The sweep of `integer_tiles.py` for ARM's `smmla`, which does twice the work of `sdot`. See `quads.py`.

Its integer sums are the same, and are scaled by the same multiply-adds in the same order, so it gives the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from einloom._backends.cpu.kernels.code import F32, I8, I32, Code, Index, Val, Variable
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.functions import fma
from einloom._backends.cpu.kernels.integer_dots import IntegerDot
from einloom._backends.cpu.kernels.integer_tiles import Fetching, IntegerTile, StoredRun, decoded_runs, term_count
from einloom._backends.cpu.kernels.quads import by_halves, by_outputs, of_rows, quads_of, rows_of
from einloom._backends.cpu.kernels.rounded_rows import RoundedRun
from einloom._compiler.lowering.kernels import CODE_WORDS
from einloom._ops.block_rounding import RUN
from einloom._storage.block_table import WORD_BYTES, BlockFormat

_LANES = 4
_DEPTH = 8  # that one instruction takes
_STEPS = RUN // _DEPTH


def unpacked_words(format_: BlockFormat) -> int:
    """For one run of one output. Its terms are there twice, once for each row of a quad."""
    return CODE_WORDS + 2 * (RUN // format_.group) * term_count(format_)


class _TwoOutputs(NamedTuple):
    """One run of them in scratch memory, as vectors one after another: the levels, then each group's terms."""

    format: BlockFormat
    start: Pointer

    def levels(self, step: int) -> Pointer:
        return self.start.at(step * _LANES)

    def terms(self, group: int) -> list[Pointer]:
        count = term_count(self.format)
        return [self.start.at((_STEPS + group * count + term) * _LANES) for term in range(count)]


def _unpacked_run(code: Code, format_: BlockFormat, unpacked: Pointer, number: Index) -> list[_TwoOutputs]:
    width, words = code.target.block_panel_width, unpacked_words(format_)
    return [_TwoOutputs(format_, unpacked.at((number * width + first) * words)) for first in range(0, width, 2)]


def unpack(
    code: Code, format_: BlockFormat, panel: Pointer, runs: Index, unpacked: Pointer, fetching: Fetching
) -> None:
    """Decode the first runs of a panel once, for many rows."""
    for number, vectors in decoded_runs(code, format_, panel, runs, fetching):
        targets = _unpacked_run(code, format_, unpacked, number)
        for column, source in enumerate(vectors):
            _fill(targets[2 * column : 2 * column + 2], source)


def _fill(targets: Sequence[_TwoOutputs], source: StoredRun) -> None:
    # Without the offset every sum starts from the same number, whatever its row.
    words = [(source.codes(word) - source.dot.offset).viewed_as(I32) for word in range(CODE_WORDS)]
    for step in range(_STEPS):
        for target, levels in zip(targets, by_outputs(words[2 * step], words[2 * step + 1])):
            target.levels(step).store_bits(levels)
    for group in range(RUN // source.block.format.group):
        for number, term in enumerate(source.terms(group)):
            for target, twice in zip(targets, by_halves(term, term)):
                target.terms(group)[number].store(twice)


def multiply_tile(code: Code, tile: IntegerTile) -> None:
    """It has an even number of rows."""
    format_, columns = tile.rows[0].format, range(0, code.target.block_panel_width, _LANES)
    places = [[tile.result.at(row, column).start for column in columns] for row in range(len(tile.rows))]
    zero = code.constant(0, F32, _LANES)
    sums = [[Variable(zero) for _ in range(2 * len(columns))] for _ in tile.rows[::2]]
    for _ in code.when(tile.accumulate):
        for own, quads in zip(sums, quads_of([[place.load(_LANES) for place in row] for row in places])):
            for total, quad in zip(own, quads):
                total.set(quad)

    start = code.constant(IntegerDot(code.target, format_).start, I32, _LANES)
    start_address = code.allocate(start.type)
    code.store(start, start_address)
    for run in code.range(0, tile.runs):
        tile.fetching.in_run(run)
        rows, outputs = [row.later(run) for row in tile.rows], _unpacked_run(code, format_, tile.unpacked, run)
        for group in range(RUN // format_.group):
            _add_group(rows, outputs, group, start_address, sums)
            if format_.minimum is not None:
                _add_minimums(rows, outputs, group, sums)

    for row, values in zip(places, rows_of([[total.get() for total in own] for own in sums])):
        for place, value in zip(row, values):
            place.store(value)


def _add_group(
    rows: Sequence[RoundedRun],
    outputs: Sequence[_TwoOutputs],
    group: int,
    start_address: Val,
    sums: Sequence[Sequence[Variable]],
) -> None:
    code, format_ = start_address.code, rows[0].format
    dot, couples = IntegerDot(code.target, format_), list(zip(rows[::2], rows[1::2]))
    steps = range(group * format_.group // _DEPTH, (group + 1) * format_.group // _DEPTH)
    operands = [_row_operands(*couple, steps) for couple in couples]
    row_steps = [of_rows(upper.step(), lower.step()) for upper, lower in couples]
    for column, two in enumerate(outputs):
        # These instructions overwrite what they add to. Loading that anew leaves the vector units to multiply, where a
        # copy of a register would take their time.
        totals = [code.load_anew(start_address, I32, _LANES) for _ in couples]
        for number, step in enumerate(steps):
            levels = two.levels(step).load(_LANES).viewed_as(I8)
            totals = [_add_products(total, own[number], levels) for total, own in zip(totals, operands)]
        factor_place, bias_place, *_ = two.terms(group)
        factor = factor_place.load(_LANES)
        for total, row_step, running in zip(totals, row_steps, sums):
            bias = code.load_anew(bias_place.address, F32, _LANES)
            running[column].set(fma(dot.scaled(total, factor, bias), row_step, running[column].get()))


def _add_minimums(
    rows: Sequence[RoundedRun], outputs: Sequence[_TwoOutputs], group: int, sums: Sequence[Sequence[Variable]]
) -> None:
    """After all of a group's products, which leave no register for these."""
    totals = [row.group_word(group).convert("bitcast", F32) for row in rows]
    addends = [two.terms(group)[-1].load(_LANES) for two in outputs]
    for upper, lower, running in zip(totals[::2], totals[1::2], sums):
        row_sums = of_rows(upper, lower)
        for addend, total in zip(addends, running):
            total.set(fma(addend, row_sums, total.get()))


def _row_operands(upper: RoundedRun, lower: RoundedRun, steps: range) -> list[Val]:
    """One for each step. A load from each row serves two."""
    words = [step * _DEPTH // WORD_BYTES for step in steps[::2]]
    loaded = [[row.start.at(word).load(_LANES) for row in (upper, lower)] for word in words]
    return [operand.viewed_as(I8) for both in loaded for operand in by_halves(*both)]


def _add_products(total: Val, rows: Val, outputs: Val) -> Val:
    return total.code.call("llvm.aarch64.neon.smmla.v4i32.v16i8", I32, _LANES, [total, rows, outputs])
