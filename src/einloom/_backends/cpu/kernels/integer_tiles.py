"""The inner loops of a product in integers: some rounded rows times one panel of a quantised weight.

Each group of weights is multiplied in integers, and then added to a float32 sum:

    sum += (integer sum * the group's factor) * the row's step
    sum += the group's addend * the sum of the row's values          if the format has minimums

Every tile adds the groups in this order and from the same numbers, so a row's result is the same in all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einloom._backends.cpu.kernels.blocks import Block
from einloom._backends.cpu.kernels.code import F32, I8, I32, Code, Condition, Index, Val, Variable
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._backends.cpu.kernels.functions import fma
from einloom._backends.cpu.kernels.integer_dots import DotSum, IntegerDot
from einloom._backends.cpu.kernels.rounded_rows import RoundedRun
from einloom._backends.cpu.kernels.streams import fetch_ahead
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.kernels import CODE_WORDS
from einloom._ops.block_rounding import RUN
from einloom._storage.block_table import WORD_BYTES, BlockFormat
from einloom._storage.dtypes import FLOAT32


class StoredRun(NamedTuple):
    """One run of a vector of outputs, decoded from its block as it is needed."""

    dot: IntegerDot
    block: Block
    number: Index  # in the block

    def codes(self, word: int) -> Val:
        read = self.block.unshifted_codes if self.dot.skips_shifts else self.block.codes
        return self.dot.prepare(read(self.number * RUN + word * WORD_BYTES))

    def terms(self, group: int) -> list[Val]:
        """The group's factor, that factor's bias, and its addend if the format has them."""
        format_ = self.block.format
        in_block = self.number * (RUN // format_.group) + group
        factor = self.block.factor(in_block, self.block.code_shift(self.number * RUN) if self.dot.skips_shifts else 0)
        return [factor, self.dot.bias(factor), *([] if format_.minimum is None else [self.block.addend(in_block)])]


class _UnpackedRun(NamedTuple):
    """The same in scratch memory, as vectors one after another: the codes, then each group's terms."""

    format: BlockFormat
    start: Pointer
    lanes: int

    def codes(self, word: int) -> Val:
        return self._vector(word).load(self.lanes).viewed_as(I8)

    def terms(self, group: int) -> list[Val]:
        return [place.load(self.lanes) for place in self._places(group)]

    def fill_codes(self, source: StoredRun) -> None:
        for word in range(CODE_WORDS):
            self._vector(word).store_bits(source.codes(word))

    def fill_terms(self, source: StoredRun) -> None:
        for group in range(RUN // self.format.group):
            for place, term in zip(self._places(group), source.terms(group)):
                place.store(term)

    def _places(self, group: int) -> list[Pointer]:
        count = term_count(self.format)
        return [self._vector(CODE_WORDS + group * count + term) for term in range(count)]

    def _vector(self, number: int) -> Pointer:
        return self.start.at(number * self.lanes)


class _PartlyUnpackedRun(NamedTuple):
    """Its codes are decoded as they are needed, and its terms beforehand."""

    stored: StoredRun
    unpacked: _UnpackedRun

    def codes(self, word: int) -> Val:
        return self.stored.codes(word)

    def terms(self, group: int) -> list[Val]:
        return self.unpacked.terms(group)


class _InMemory(NamedTuple):
    """Like a `Variable`, but it stays where it is."""

    place: Pointer
    lanes: int

    def get(self) -> Val:
        address = self.place.address
        return address.code.load_anew(address, F32, self.lanes)  # or LLVM would carry it in a register, and spill

    def set(self, value: Val) -> None:
        self.place.store(value)


class _Sums:
    """A tile's floats: for each row, one for each vector of the panel."""

    def __init__(self, code: Code, result: Matrix, height: int, accumulate: Condition) -> None:
        lanes, in_registers = code.target.lanes(FLOAT32), _rows_in_registers(code.target, height)
        columns, zero = range(0, code.target.block_panel_width, lanes), code.constant(0, F32, lanes)
        self._places = [[result.at(row, column).start for column in columns] for row in range(height)]
        self.rows: list[list[Variable | _InMemory]] = [
            [Variable(zero) if row < in_registers else _InMemory(place, lanes) for place in places]
            for row, places in enumerate(self._places)
        ]
        for accumulating in code.branches(accumulate):
            for place, total in self._with_places():
                total.set(place.load(lanes) if accumulating else zero)

    def store(self) -> None:
        for place, total in self._with_places():
            if isinstance(total, Variable):
                place.store(total.get())

    def _with_places(self) -> list[tuple[Pointer, Variable | _InMemory]]:
        return [pair for own in zip(self._places, self.rows) for pair in zip(*own)]


def _rows_in_registers(target: Target, height: int) -> int:
    """How many of a tile's rows keep their floats there. All keep their integers."""
    if floats_in_memory(target):
        return height if height <= 2 else 0
    return height if height <= 6 else 4


def floats_in_memory(target: Target) -> bool:
    """AVX2 touches a tile's floats once for every 16 instructions or more, so the registers go to another row."""
    return target.integer_dot == "pairs" and target.registers == 16


def term_count(format_: BlockFormat) -> int:
    return 2 if format_.minimum is None else 3


def unpacked_words(format_: BlockFormat) -> int:
    """For one run of one output."""
    return CODE_WORDS + RUN // format_.group * term_count(format_)


def _stored_runs(
    code: Code, format_: BlockFormat, block: Pointer, unrolled: bool
) -> Iterator[tuple[Index, list[StoredRun]]]:
    """The number and the vectors of each run in a panel's block."""
    lanes, dot, runs = code.target.lanes(FLOAT32), IntegerDot(code.target, format_), format_.block // RUN
    vectors = [Block(format_, block, first, lanes) for first in range(0, code.target.block_panel_width, lanes)]
    if unrolled and runs > 1:
        vectors = [vector.with_scales_held() for vector in vectors]
    for run in range(runs) if unrolled else code.range(0, runs):
        yield run, [StoredRun(dot, vector, run) for vector in vectors]


def _unpacked_runs(code: Code, format_: BlockFormat, unpacked: Pointer, number: Index) -> list[_UnpackedRun]:
    lanes, width = code.target.lanes(FLOAT32), code.target.block_panel_width
    starts = [unpacked.at((number * width + first) * unpacked_words(format_)) for first in range(0, width, lanes)]
    return [_UnpackedRun(format_, start, lanes) for start in starts]


def _add_run(
    rows: Sequence[RoundedRun],
    vectors: Sequence[StoredRun | _UnpackedRun | _PartlyUnpackedRun],
    sums: Sequence[Sequence[Variable | _InMemory]],
) -> None:
    format_, code = rows[0].format, rows[0].start.address.code
    lanes, dot, words = code.target.lanes(FLOAT32), IntegerDot(code.target, format_), format_.group // WORD_BYTES
    has_addends = format_.minimum is not None
    for group in range(RUN // format_.group):
        starts = [code.constant(dot.start, I32) if has_addends else row.group_word(group) for row in rows]
        totals = [[DotSum(dot, start.splat(lanes)) for _ in vectors] for start in starts]
        for word in range(group * words, (group + 1) * words):
            weights = [vector.codes(word) for vector in vectors]
            for row, own in zip(rows, totals):
                codes = row.codes(word, lanes)
                for total, of_vector in zip(own, weights):
                    total.add(of_vector, codes)
        for column, vector in enumerate(vectors):
            factor, bias, *addend = vector.terms(group)
            for row, own, running in zip(rows, totals, sums):
                result = fma(dot.scaled(own[column].total(), factor, bias), row.step(), running[column].get())
                if has_addends:
                    result = fma(addend[0], row.group_word(group).convert("bitcast", F32), result)
                running[column].set(result)


def _unpack_terms(code: Code, format_: BlockFormat, block: Pointer, unpacked: Pointer) -> None:
    """Of a whole block at once, so that the places of its groups' bits are constants. All tiles share that code."""
    if format_.block == RUN:
        _write_terms(code, format_, block, unpacked)
    else:
        code.outline(_write_terms, format_, block, unpacked)


def _write_terms(code: Code, format_: BlockFormat, block: Pointer, unpacked: Pointer) -> None:
    for run, stored in _stored_runs(code, format_, block, unrolled=True):
        for target, source in zip(_unpacked_runs(code, format_, unpacked, run), stored):
            target.fill_terms(source)


def stream_rows(
    code: Code, rows: Sequence[RoundedRun], panel: Pointer, blocks: Index, unpacked: Pointer, result: Matrix
) -> None:
    """Few rows times a panel as it is stored. The time goes into reading it, so the prefetches are evenly spread."""
    format_, sums = rows[0].format, _Sums(code, result, len(rows), accumulate=False)
    runs, block_bytes = format_.block // RUN, code.target.block_panel_width * format_.bytes
    # Unrolled, each shift and place is a constant. That is worth its code for one row, with a dot instruction.
    unrolled = len(rows) == 1 and code.target.integer_dot is not None
    terms_first = runs > 1 and not unrolled
    for number in code.range(0, blocks):
        block = panel.at(number * block_bytes)
        if terms_first:
            _unpack_terms(code, format_, block, unpacked)
        for run, stored in _stored_runs(code, format_, block, unrolled):
            fetch_ahead(block.at(run * (block_bytes // runs)), block_bytes // runs, block_bytes)
            later = [row.later(number * runs + run) for row in rows]
            if terms_first:
                partly = map(_PartlyUnpackedRun, stored, _unpacked_runs(code, format_, unpacked, run))
                _add_run(later, list(partly), sums.rows)
            else:
                _add_run(later, stored, sums.rows)
            for total in sums.rows[0] if unrolled else ():
                total.set(total.get().fenced())
    sums.store()


class Fetching(NamedTuple):
    """Memory to bring into L2 meanwhile: from `start` on, `times` places in each run, `pace` bytes apart."""

    start: Pointer
    pace: Index
    times: Index

    def in_run(self, run: Index) -> None:
        for number in self.start.address.code.range(0, self.times):
            self.start.at((run * self.times + number) * self.pace).prefetch(level=2)


def decoded_runs(
    code: Code, format_: BlockFormat, panel: Pointer, runs: Index, fetching: Fetching, unrolled: bool = False
) -> Iterator[tuple[Index, list[StoredRun]]]:
    """The number and the vectors of each of a panel's first runs."""
    in_block, block_bytes = format_.block // RUN, code.target.block_panel_width * format_.bytes
    for number in code.range(0, runs // in_block):
        for run, stored in _stored_runs(code, format_, panel.at(number * block_bytes), unrolled):
            fetching.in_run(number * in_block + run)
            yield number * in_block + run, stored


def unpack(
    code: Code, format_: BlockFormat, panel: Pointer, runs: Index, unpacked: Pointer, fetching: Fetching
) -> None:
    """Decode the first runs of a panel once, for many rows."""
    later_runs = format_.block // RUN - 1
    # Joining planes takes fewer shifts if their counts are constants.
    unrolled = len(format_.codes.planes) > 1 and code.target.integer_dot is not None
    for number, stored in decoded_runs(code, format_, panel, runs, fetching, unrolled):
        for target, source in zip(_unpacked_runs(code, format_, unpacked, number), stored):
            target.fill_codes(source)
        for _ in code.when(stored[0].number >= later_runs):
            first, *_ = _unpacked_runs(code, format_, unpacked, number - later_runs)
            _unpack_terms(code, format_, stored[0].block.start, first.start)


class IntegerTile(NamedTuple):
    """`result[: len(rows)] (+)= rows @ unpacked`."""

    rows: tuple[RoundedRun, ...]
    unpacked: Pointer
    runs: Index
    result: Matrix
    accumulate: Condition
    fetching: Fetching


def multiply_tile(code: Code, tile: IntegerTile) -> None:
    format_, sums = tile.rows[0].format, _Sums(code, tile.result, len(tile.rows), tile.accumulate)
    for run in code.range(0, tile.runs):
        tile.fetching.in_run(run)
        _add_run([row.later(run) for row in tile.rows], _unpacked_runs(code, format_, tile.unpacked, run), sums.rows)
    sums.store()
