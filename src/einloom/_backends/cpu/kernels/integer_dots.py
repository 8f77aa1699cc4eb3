"""Sums of four byte products in each 32-bit lane, with whatever instructions the target has."""

from __future__ import annotations

from einloom._backends.cpu.kernels.blocks import look_up
from einloom._backends.cpu.kernels.code import F32, I8, I16, I32, Val, select
from einloom._backends.cpu.target import Target
from einloom._ops.block_rounding import LARGEST_CODE, ROUNDER, RUN
from einloom._storage.block_table import BlockFormat

_MOST_IN_16_BITS = 2**15 - 1
_ROUNDER_BITS = 0x4B400000


def _fit_16_bits(terms: int, largest_weight: int) -> bool:
    return terms * largest_weight * LARGEST_CODE <= _MOST_IN_16_BITS


class IntegerDot:
    """Multiplies a format's codes by rounded rows. What it takes for a weight's level is `offset` too much."""

    def __init__(self, target: Target, format_: BlockFormat) -> None:
        self.kind, self._format = target.integer_dot, format_
        codes, table = format_.codes, format_.table
        if table is None and not codes.signed:
            self.offset, self.largest = codes.zero, 2**codes.bits - 1
            self.signed = False
        else:
            lowest, highest = (min(table), max(table)) if table else (-128, 127)
            # x86 wants one side unsigned. Its older instruction saturates unless that side is also small.
            self.signed = not (self.kind == "vnni" or (self.kind == "pairs" and highest - lowest < 128))
            self.offset = 0 if self.signed else -lowest
            self.largest = -lowest if self.signed else highest - lowest
        # AVX2 adds half of a group in each 16-bit lane. If only the offset makes that overflow, the lane starts from
        # what makes up for it, and may wrap on its way.
        terms, largest_level = format_.group // 2, max(self.offset, self.largest - self.offset)
        only_offset_overflows = _fit_16_bits(terms, largest_level) and not _fit_16_bits(terms, self.largest)
        self.wraps = self.kind == "pairs" and only_offset_overflows
        # VNNI takes any unsigned byte, so a run's codes need no shift to the low bits. Their factor makes up for it.
        is_plain = table is None and len(codes.planes) == 1 and codes.planes[0].run >= RUN
        self.skips_shifts = self.kind == "vnni" and is_plain and format_.minimum is not None
        self._starts_from_rounder = target.fuses_multiply_add and not self.wraps

    def prepare(self, codes: Val) -> Val:
        """From a block's codes to the bytes that are multiplied."""
        codes, format_ = codes.viewed_as(I8), self._format
        if format_.table is not None:
            return look_up([level + self.offset for level in format_.table], codes)
        return codes ^ self.offset if format_.codes.signed else codes

    @property
    def start(self) -> int:
        """Of each sum. From the rounder's bits, a sum's own bits are a float, and need no converting."""
        return _ROUNDER_BITS if self._starts_from_rounder else 0

    def bias(self, factor: Val) -> Val:
        """What takes the rounder out of a scaled sum. It is exact, since the rounder has two significant bits."""
        return factor * -ROUNDER

    def scaled(self, total: Val, factor: Val, bias: Val) -> Val:
        """A sum times a factor, rounded once either way."""
        if self._starts_from_rounder:
            return total.convert("bitcast", F32).intrinsic("fma", factor, bias)
        return total.convert("sitofp", F32) * factor


class DotSum:
    """A running sum. AVX2's products come in 16 bits, and are added there for as long as they cannot overflow.

    Those additions are fenced. LLVM would regroup them, and spill the products that it then has to keep.
    """

    def __init__(self, dot: IntegerDot, start: Val) -> None:
        self._dot, self._total, self._code = dot, start, start.code
        self._narrow: list[Val] = []  # the 16-bit sum after each of its terms
        if dot.wraps:
            self._total, self._narrow = start.like(0), [start.viewed_as(I16)]

    def add(self, weights: Val, row: Val) -> None:
        code, total, kind = self._code, self._total, self._dot.kind
        if kind == "vnni":
            self._total = code.call(
                f"llvm.x86.avx512.vpdpbusd.{8 * row.lanes}", I32, total.lanes, [total, weights, row]
            )
        elif kind == "sdot":
            self._total = code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total.lanes, [total, weights, row])
        elif kind == "pairs":
            self._add_pairs(weights, row)
        else:
            products = (weights.convert("sext", I16) * row.convert("sext", I16)).convert("sext", I32)
            for _ in range(2):
                products = products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2))
            self._total = total + products

    def total(self) -> Val:
        self._widen()
        return self._total

    def _add_pairs(self, weights: Val, row: Val) -> None:
        code, wide = self._code, row.lanes == 64
        if self._dot.signed and wide:
            weights, row = abs(weights), select(weights < 0, -row, row)
        elif self._dot.signed:
            weights, row = abs(weights), code.call("llvm.x86.avx2.psign.b", I8, row.lanes, [row, weights])
        name = "avx512.pmaddubs.w.512" if wide else "avx2.pmadd.ub.sw"
        pairs = code.call(f"llvm.x86.{name}", I16, row.lanes // 2, [weights, row])
        self._narrow.append((self._narrow[-1] + pairs if self._narrow else pairs).fenced())
        if not self._dot.wraps and not _fit_16_bits(2 * (len(self._narrow) + 1), self._dot.largest):
            self._widen()

    def _widen(self) -> None:
        if self._narrow:
            pairs, self._narrow = self._narrow[-1], []
            name = "avx512.pmaddw.d.512" if pairs.lanes == 32 else "avx2.pmadd.wd"
            wide = self._code.call(f"llvm.x86.{name}", I32, pairs.lanes // 2, [pairs, pairs.like(1)])
            self._total = (self._total + wide).fenced()
