"""Reading a panel's blocks, whatever their format. `_storage/block_panels.py` describes the layout."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import F32, I8, I32, Code, Index, Val, select
from einloom._backends.cpu.kernels.elements import Pointer, decode
from einloom._backends.cpu.kernels.functions import fma
from einloom._compiler.lowering.terms import Ref
from einloom._storage.block_panels import cells_of, code_planes
from einloom._storage.block_table import WORD_BYTES, BlockFormat, Field, Plane
from einloom._storage.dtypes import BYTE, FLOAT16, FLOAT32

EACH_BYTE = 0x01010101


class Block(NamedTuple):
    """One block of each of `lanes` neighbouring outputs. Positions in it may be known only at run time."""

    format: BlockFormat
    start: Pointer  # of the whole panel's block
    lane: Index
    lanes: int
    held: Mapping[tuple[int, Index], Val] | None = None  # cells, by their start and number

    def with_scales_held(self) -> Block:
        """Read once for all groups. LLVM would read and widen them again after each store or fence."""
        of_codes = {plane.start for plane in self.format.codes.planes}
        others = [cells for cells in cells_of(self.format).values() if cells.start not in of_codes]
        places = [(start, number) for start, stop, size, _ in others for number in range((stop - start) // size)]
        return self._replace(held={place: self._cell(*place) for place in places})

    def codes(self, position: Index) -> Val:
        """In each 32-bit lane, the four codes from `position` on."""
        return self._bits(code_planes(self.format), position, in_each_byte=True)

    def unshifted_codes(self, position: Index) -> Val:
        """The same, left in their own bits of each byte. They are `2 ** code_shift(position)` times too large."""
        (plane,) = code_planes(self.format)
        byte, shift = plane._replace(start=0).locate(position)
        mask = self.start.address.code.constant(((1 << plane.bits) - 1) * EACH_BYTE, I32) << _narrow(shift)
        codes: Val = self._cell(plane.start, byte // WORD_BYTES) & mask
        return codes

    def code_shift(self, position: Index) -> int:
        assert isinstance(position, int)
        (plane,) = code_planes(self.format)
        shift: int = plane.locate(position)[1]
        return shift

    def factor(self, group: Index, shift: int = 0) -> Val:
        """For codes that are `shift` bits too high. It is exact, and has at most 19 significant bits."""
        format_ = self.format
        stored = self._cell(format_.scale, 0)
        if format_.scale_is_exponent:
            exponent = stored.convert("zext", I32)
            bits: Val = select(exponent < 2, exponent.like(1 << 21) << exponent, (exponent - 1) << 23)
            return bits.convert("bitcast", F32)
        scale = decode(stored, FLOAT16) * 0.5**shift
        return scale if format_.group_scales is None else scale * self._number(format_.group_scales, group)

    def addend(self, group: Index) -> Val:
        format_ = self.format
        assert format_.minimum is not None
        minimum = decode(self._cell(format_.minimum, 0), FLOAT16)
        return minimum if format_.group_minimums is None else -minimum * self._number(format_.group_minimums, group)

    def weights(self, position: Index, count: int) -> Val:
        """Of a single output, within one group."""
        codes = self.start.address.code.vector([self.codes(position + i) for i in range(0, count, WORD_BYTES)])
        (weights,) = self._scaled([self._levels(codes).convert("sext", I32)], position)
        return weights

    def weights_across(self, position: Index, count: int) -> list[Val]:
        """For each of `count` positions within one group, the weights of all its outputs."""
        words = [self._levels(self.codes(position + i)).viewed_as(I32) for i in range(0, count, WORD_BYTES)]
        return self._scaled([word << 24 - 8 * byte >> 24 for word in words for byte in range(WORD_BYTES)], position)

    def _levels(self, words: Val) -> Val:
        """As signed bytes."""
        codes, table = words.viewed_as(I8), self.format.table
        return codes - self.format.codes.zero if table is None else look_up(table, codes)

    def _scaled(self, levels: Sequence[Val], position: Index) -> list[Val]:
        group = position // self.format.group
        floats, factor = [own.convert("sitofp", F32) for own in levels], self.factor(group)
        if self.format.minimum is None:
            return [own * factor for own in floats]
        addend = self.addend(group)
        return [fma(own, factor, addend) for own in floats]  # the product is exact, so fusing changes nothing

    def _cell(self, start: int, number: Index) -> Val:
        """Of those that follow each other from the byte `start`."""
        if self.held and (start, number) in self.held:
            return self.held[start, number]
        code, size = self.start.address.code, cells_of(self.format)[start].size
        width = code.target.block_panel_width
        place = self.start.at(start * width + (number * width + self.lane) * size)
        return code.load(place.address, f"i{8 * size}", self.lanes)

    def _bits(self, planes: Sequence[Plane], number: Index, in_each_byte: bool = False) -> Val:
        pieces, below = [], 0
        for plane in planes:
            byte, shift = plane._replace(start=0).locate(number)
            word = self._cell(plane.start, byte // WORD_BYTES).convert("zext", I32)
            shift = shift if in_each_byte else shift + byte % WORD_BYTES * 8
            mask = ((1 << plane.bits) - 1) * (EACH_BYTE if in_each_byte else 1)
            pieces.append((_shifted_down(word, _narrow(shift)) & mask) << below)
            below += plane.bits
        joined: Val = reduce(operator.or_, pieces)
        return joined

    def _bits_of_group(self, planes: Sequence[Plane], group: Index) -> Val:
        """Four known neighbours share the work of joining their planes."""
        if not isinstance(group, int) or len(planes) == 1 or any(plane.run % WORD_BYTES for plane in planes):
            return self._bits(planes, group)
        four = self._bits(planes, group - group % WORD_BYTES, in_each_byte=True)
        bits: Val = four.shift_in_zeros(group % WORD_BYTES * 8) & 0xFF
        return bits

    def _number(self, field: Field, group: Index) -> Val:
        half = self.format.groups // 2
        if field.second_half is None:
            bits = self._bits_of_group(field.planes, group)
        elif isinstance(group, int):
            bits = self._bits_of_group(field.planes if group < half else field.second_half, group % half)
        else:
            bits = select(
                group < half, self._bits(field.planes, group % half), self._bits(field.second_half, group % half)
            )
        value: Val = bits << 24 >> 24 if field.signed else bits - field.zero
        return value.convert("sitofp", F32)


def _shifted_down(words: Val, shift: Index) -> Val:
    """Given one count for all lanes, AMD's cores shift in the pipes that multiply, and Intel's take two steps."""
    target = words.code.target
    if isinstance(shift, Val) and "avx2" in target.present and words.lanes == target.lanes(FLOAT32):
        shift = shift.splat(words.lanes).opaque()
    shifted: Val = words.shift_in_zeros(shift)
    return shifted


def _narrow(index: Index) -> Index:
    return index.convert("trunc", I32) if isinstance(index, Val) else index


def look_up(table: Sequence[int], codes: Val) -> Val:
    """Bytes from 0 to 15, replaced by their entries."""
    code = codes.code
    entries = code.vector([code.constant(entry, I8) for entry in table])
    if instruction := _shuffle_instruction(code, codes.lanes):
        return code.call(instruction, I8, codes.lanes, [entries.shuffle([*range(16)] * (codes.lanes // 16)), codes])
    options = [entries.lane(number).splat(codes.lanes) for number in range(16)]
    for bit in (1, 2, 4, 8):
        is_set = (codes & bit).differs(0)
        options = [select(is_set, odd, even) for even, odd in zip(options[::2], options[1::2])]
    return options[0]


def _shuffle_instruction(code: Code, size: int) -> str | None:
    if code.target.architecture == "aarch64":
        return "llvm.aarch64.neon.tbl1.v16i8" if size == 16 else None
    names = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}
    return f"llvm.x86.{names[size]}" if "avx2" in code.target.present and size in names else None


class QuantisedMatrix:
    """A `position` counts elements as it would in the floats `[outputs, depth]`, from the start of the `Ref`."""

    def __init__(self, code: KernelCode, ref: Ref) -> None:
        assert ref.blocks is not None
        self.format, self.depth = ref.blocks
        self._start, self._offset = code.pointer(ref._replace(offset=0, dtype=BYTE)), code.size(ref.offset)
        self._width = code.target.block_panel_width
        self.block_bytes = self._width * self.format.bytes
        self.panel_bytes = self.depth // self.format.block * self.block_bytes

    def block_at(self, position: Index) -> Block:
        output, depth = (self._offset + position) // self.depth, (self._offset + position) % self.depth
        start = output // self._width * self.panel_bytes + depth // self.format.block * self.block_bytes
        return Block(self.format, self._start.at(start), output % self._width, 1)
