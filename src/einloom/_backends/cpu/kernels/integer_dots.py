"""Sums of four byte products in each 32-bit lane, with whatever instructions the target has."""

from __future__ import annotations

from einloom._backends.cpu.kernels.code import I8, I16, I32, Code, Val, select


class IntegerDot:
    """Multiplies weight codes by activations from -127 to 127. The codes count `offset` too much."""

    def __init__(self, code: Code, format_: str) -> None:
        self._code, self._kind, self._bytes = code, code.target.integer_dot, code.target.vector_bytes
        self._signed = format_ == "q8_0"
        # VNNI wants one side unsigned.
        self.offset = 8 if not self._signed else 128 if self._kind == "vnni" else 0

    def prepare(self, codes: Val) -> Val:
        return codes ^ 0x80 if self.offset == 128 else codes

    def add(self, total: Val, codes: Val, activations: Val) -> Val:
        code, lanes, bits = self._code, total.lanes, 8 * self._bytes
        if self._kind == "vnni":
            return code.call(f"llvm.x86.avx512.vpdpbusd.{bits}", I32, lanes, [total, codes, activations])
        if self._kind == "sdot":
            return code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, lanes, [total, codes, activations])
        if self._kind == "pairs":
            return total + self._in_pairs(codes, activations)
        products = codes.convert("sext", I16) * activations.convert("sext", I16)
        for _ in range(2):
            products = products.convert("sext", I32)
            products = products.shuffle(range(0, products.lanes, 2)) + products.shuffle(range(1, products.lanes, 2))
        return total + products

    def _in_pairs(self, codes: Val, activations: Val) -> Val:
        """AVX2's two multiply-adds. The first saturates, which magnitudes up to 128 and 127 just avoid."""
        code, wide = self._code, self._bytes == 64
        if self._signed and wide:
            codes, activations = abs(codes), select(codes < 0, -activations, activations)
        elif self._signed:
            codes, activations = abs(codes), code.call("llvm.x86.avx2.psign.b", I8, 32, [activations, codes])
        first, second = (
            ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if wide else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        )
        pairs = code.call(f"llvm.x86.{first}", I16, self._bytes // 2, [codes, activations])
        return code.call(f"llvm.x86.{second}", I32, self._bytes // 4, [pairs, pairs.like(1)])
