"""Tensor elements in memory and in registers. A 16-bit float is held as the float32 of the same value."""

from __future__ import annotations

from typing import NamedTuple

from einloom._backends.cpu.kernels.code import BITS, F16, F32, F64, I1, I8, I16, I32, Index, Val, is_static, select
from einloom._storage.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    INTEGERS,
    UNSIGNED,
    DType,
    integer_range,
)

IN_MEMORY = {BOOL: I8, FLOAT16: I16, BFLOAT16: I16, FLOAT32: F32, FLOAT64: F64}
IN_MEMORY |= {dtype: f"i{8 * dtype.itemsize}" for dtype in INTEGERS}
IN_REGISTER = IN_MEMORY | {BOOL: I1, FLOAT16: F32, BFLOAT16: F32}
IN_REGISTER |= {dtype: f"u{8 * dtype.itemsize}" for dtype in UNSIGNED}


class Pointer(NamedTuple):
    address: Val
    dtype: DType

    def at(self, elements: Index) -> Pointer:
        return Pointer(self.address.code.offset(self.address, IN_MEMORY[self.dtype], elements), self.dtype)

    def load_bits(self, lanes: int = 1, stride: Index = 1) -> Val:
        code = self.address.code
        if lanes == 1 or is_static(stride, 1):
            return code.load(self.address, IN_MEMORY[self.dtype], lanes)
        if is_static(stride, -1):
            return self.at(1 - lanes).load_bits(lanes).shuffle(range(lanes - 1, -1, -1))
        return code.vector([self.at(stride * lane).load_bits() for lane in range(lanes)])

    def load(self, lanes: int = 1, stride: Index = 1) -> Val:
        if is_static(stride, 0):
            return decode(self.load_bits(), self.dtype).splat(lanes)
        return decode(self.load_bits(lanes, stride), self.dtype)

    def store_bits(self, bits: Val, stride: Index = 1) -> None:
        if bits.lanes == 1 or is_static(stride, 1):
            bits.code.store(bits, self.address)
        else:
            for lane in range(bits.lanes):
                self.at(stride * lane).store_bits(bits.lane(lane))

    def store(self, value: Val, stride: Index = 1) -> None:
        self.store_bits(encode(value, self.dtype), stride)

    def prefetch(self, level: int) -> None:
        """A hint, which never faults."""
        code = self.address.code
        code.run("llvm.prefetch.p0", [self.address, *[code.constant(option, I32) for option in (0, 4 - level, 1)]])


def decode(bits: Val, dtype: DType) -> Val:
    if dtype == BOOL:
        return bits.differs(0)
    if dtype == BFLOAT16:
        return _as_float(bits.convert("zext", I32) << 16)
    if dtype in UNSIGNED:
        return bits.resized(IN_REGISTER[dtype])
    if dtype != FLOAT16:
        return bits
    if bits.code.target.converts_float16:
        return bits.convert("bitcast", F16).convert("fpext", F32)
    word = bits.convert("zext", I32)
    magnitude = word & 0x7FFF
    normal = select(magnitude >= 0x7C00, magnitude << 13 | 0x7F800000, (magnitude << 13) + (112 << 23))
    subnormal = (magnitude.convert("sitofp", F32) * 2.0**-24).bits()
    return _as_float(select(magnitude < 0x400, subnormal, normal) | (word & 0x8000) << 16)


def encode(value: Val, dtype: DType) -> Val:
    """Rounds to nearest, ties to even."""
    if dtype == BOOL:
        return value.convert("zext", I8)
    if dtype not in HALVES:
        return value
    word, is_nan = value.bits(), value.differs(value)
    if dtype == BFLOAT16:
        nearest = word + 0x7FFF + (word >> 16 & 1)
        return (select(is_nan, word | 0x400000, nearest) >> 16).convert("trunc", I16)  # type: ignore[no-any-return]
    if value.code.target.converts_float16:
        return value.convert("fptrunc", F16).bits()
    magnitude = word & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    # Next to 0.5 a float32's last place is float16's smallest step, so the addition does the rounding.
    subnormal = (abs(value) + 0.5).bits() - 0x3F000000
    finite = select(abs(value) < 2.0**-14, subnormal, select(abs(value) >= 65520.0, 0x7C00, normal))
    half: Val = select(is_nan, 0x7E00, finite) | (word >> 16 & 0x8000)
    return half.convert("trunc", I16)


def encode_exact(value: Val, dtype: DType) -> Val:
    """Quicker, for a value that `dtype` holds as it is."""
    if dtype != BFLOAT16:
        return encode(value, dtype)
    word: Val = value.bits() >> 16
    return word.convert("trunc", I16)


def rounded(value: Val, dtype: DType) -> Val:
    return decode(encode(value, dtype), dtype) if dtype in HALVES else value


def widened(value: Val, dtype: DType) -> Val:
    """A float in the registers of an equal or wider float dtype."""
    return value.convert("fpext", IN_REGISTER[dtype])


def convert(value: Val, source: DType, target: DType) -> Val:
    """Does what `dtypes.convert` does."""
    kind = IN_REGISTER[target]
    if source == target:
        return value
    if target == BOOL:
        return value.differs(0)
    if target in INTEGERS:
        return _saturated(value, target) if value.is_float else value.resized(kind)
    if not value.is_float:
        return rounded(value.convert("uitofp" if source == BOOL or value.is_unsigned else "sitofp", kind), target)
    if (source, target) == (FLOAT64, FLOAT16):
        return rounded(_to_odd(value), target)
    return rounded(value.convert("fpext" if kind == F64 else "fptrunc", kind), target)


def _saturated(value: Val, dtype: DType) -> Val:
    """LLVM's own saturating conversion goes lane by lane on x86."""
    kind, held = IN_REGISTER[dtype], integer_range(dtype)
    inside: Val = select((value > held.start) & (value < held.stop), value, 0)
    if BITS[kind] < 32:
        whole = inside.convert("fptosi", I32).resized(kind)
    else:
        whole = inside.convert("fptoui" if dtype in UNSIGNED else "fptosi", kind)
    result: Val = select(value >= held.stop, held[-1], select(value <= held.start, held[0], whole))
    return result


def _to_odd(value: Val) -> Val:
    """A float32 from which a second rounding gives what one rounding of the float64 would."""
    word = value.bits()
    dropped = (1 << 29) - 1
    sticky: Val = (word | (word & dropped) + dropped) & ~dropped
    return sticky.convert("bitcast", F64).convert("fptrunc", F32)


def _as_float(word: Val) -> Val:
    return word.convert("bitcast", F32)
