"""Panels of bfloat16 hold two neighbours in depth in each 32-bit word, as the CPU's bfloat16 dot product wants them.

Without that instruction a shift and a mask turn one load into both rows of float32.
"""

from __future__ import annotations

from einloom._backends.cpu.kernels.code import BF16, F32, I16, I32, Index, Val
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._storage.dtypes import BFLOAT16, INT32, DType


def rows_per_word(dtype: DType) -> int:
    return 2 if dtype == BFLOAT16 else 1


def among_pairs(position: Index, width: int) -> Index:
    """Where the element is that plain panels of this width would have at `position`."""
    within = position % (2 * width)
    return position - within + within % width * 2 + within // width


def load_words(place: Pointer, lanes: int = 1) -> Val:
    return Pointer(place.address, INT32).load(lanes)


def half(words: Val, number: int) -> Val:
    """The first or the second of each pair, as float32."""
    bits: Val = words & -65536 if number else words << 16
    return bits.convert("bitcast", F32)


def interleaved(first: Val, second: Val) -> Val:
    """Words, from the bits of two rows."""
    if first.lanes == 1:
        return first.code.vector([first, second]).viewed_as(I32)
    return first.shuffle([i + side for i in range(first.lanes) for side in (0, first.lanes)], second).viewed_as(I32)


def rounded_into_words(first: Val, second: Val) -> Val:
    """From two vectors of float32, for a target that multiplies bfloat16. Subnormal numbers may become zero."""
    if first.code.target.architecture == "aarch64":
        return interleaved(first.convert("fptrunc", BF16).bits(), second.convert("fptrunc", BF16).bits())
    lanes = first.lanes
    both = first.code.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", BF16, 2 * lanes, [second, first]).viewed_as(I16)
    return interleaved(both.shuffle(range(lanes)), both.shuffle(range(lanes, 2 * lanes)))


def add_products(total: Val, left: Val, right: Val) -> Val:
    """Adds both products of each pair. Subnormal numbers count as zero, and ARM rounds the sums to odd."""
    on_arm = total.code.target.architecture == "aarch64"
    name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if on_arm else "llvm.x86.avx512bf16.dpbf16ps.512"
    return total.code.call(name, F32, total.lanes, [total, left.viewed_as(BF16), right.viewed_as(BF16)])


def add_quad_products(total: Val, rows: Val, outputs: Val) -> Val:
    """Two pairs of two rows and two outputs; see `quads.py`. Arm defines it as `add_products` of each pair in turn."""
    operands = [total, rows.viewed_as(BF16), outputs.viewed_as(BF16)]
    return total.code.call("llvm.aarch64.neon.bfmmla", F32, total.lanes, operands)
