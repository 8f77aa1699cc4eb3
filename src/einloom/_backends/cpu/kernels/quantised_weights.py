"""Reading weights in a block format. `_storage/block_formats.py` describes the layout."""

from __future__ import annotations

from einloom._backends.cpu.kernels.calling import KernelCode
from einloom._backends.cpu.kernels.code import F32, I8, I32, Index, Val, select
from einloom._backends.cpu.kernels.elements import Pointer
from einloom._compiler.lowering.terms import Ref
from einloom._storage.block_formats import BLOCK, SCALE_BYTES, WORD_BYTES, WORDS, block_bytes
from einloom._storage.dtypes import BYTE, FLOAT16


class QuantisedWeights:
    """A `position` counts elements as it would in panels of plain floats."""

    def __init__(self, code: KernelCode, ref: Ref) -> None:
        assert ref.format is not None
        self.format, self.width = ref.format, code.target.panel_width(ref.dtype)
        self._start, self._offset = code.pointer(ref._replace(offset=0, dtype=BYTE)), code.size(ref.offset)

    def block(self, position: Index) -> Pointer:
        return self._start.at(
            (self._offset + position) // (BLOCK * self.width) * (self.width * block_bytes(self.format))
        )

    def values(self, position: Index, count: int) -> Val:
        """Dequantised, from `position` along the depth, within one word."""
        block, within = self.block(position), (self._offset + position) % (BLOCK * self.width)
        depth, lane, in_words = within // self.width, within % self.width, WORD_BYTES * WORDS[self.format]
        word = depth % in_words // WORD_BYTES * self.width + lane
        codes = block.at(SCALE_BYTES * self.width + word * WORD_BYTES + depth % WORD_BYTES).load_bits(count)
        if self.format == "q4_0":
            codes = (select(depth < in_words, codes, codes.shift_in_zeros(4)) & 15) - 8
        assert codes.kind == I8
        scale = Pointer(block.address, FLOAT16).at(lane).load()
        result: Val = codes.convert("sext", I32).convert("sitofp", F32) * scale
        return result
