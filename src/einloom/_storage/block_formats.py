"""GGML's block formats, in panels.

A block is 32 weights along the depth of one output: a float16 scale, then their codes in 4-byte words. q8_0 has a
signed byte for each weight. q4_0 has weight `j` in the low half of byte `j` and weight `j + 16` in the high half, each
offset by 8. A panel interleaves the blocks of its outputs, first the scales and then word by word, so that one
vector load feeds a dot product for each of them. Panels that are one output wide are therefore GGML's own rows.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from einloom._storage.allocation import allocate_pages
from einloom._storage.dtypes import BYTE, FLOAT32, Array

BLOCK = 32
SCALE_BYTES, WORD_BYTES = 2, 4
WORDS = {"q8_0": 8, "q4_0": 4}  # in a block
_ELEMENTS_AT_ONCE = 1 << 20


def block_bytes(format_: str) -> int:
    return SCALE_BYTES + WORD_BYTES * WORDS[format_]


def _ggml(format_: str) -> tuple[Any, Any]:
    import gguf  # slow to import, and most programs never need it

    return gguf.quants, gguf.GGMLQuantizationType[format_.upper()]


def _chunks(outputs: int, depth: int) -> list[slice]:
    step = max(_ELEMENTS_AT_ONCE // max(depth, 1), 1)
    return [slice(start, start + step) for start in range(0, outputs, step)]


def quantise(matrix: Array, format_: str) -> Array:
    """From `[outputs, depth]` to rows of `[outputs, blocks, bytes]`, rounded as GGML does."""
    (outputs, depth), (quants, kind) = matrix.shape, _ggml(format_)
    rows = allocate_pages((outputs, depth // BLOCK, block_bytes(format_)), BYTE)
    for chunk in _chunks(outputs, depth) if depth else ():
        with np.errstate(all="ignore"):
            rows[chunk] = quants.quantize(matrix[chunk].astype(FLOAT32, order="C"), kind).reshape(rows[chunk].shape)
    return rows


def dequantise(rows: Array, format_: str, depth: int) -> Array:
    """To `[outputs, depth]`, from rows of any of GGML's formats."""
    (quants, kind), matrix = _ggml(format_), allocate_pages((len(rows), depth), FLOAT32)
    for chunk in _chunks(*matrix.shape) if depth else ():
        with np.errstate(all="ignore"):
            matrix[chunk] = quants.dequantize(rows[chunk], kind).reshape(matrix[chunk].shape)
    return matrix


def _fields(panels: Array, width: int) -> tuple[Array, Array]:
    """The scales as `[panels, width, blocks]` and the words as `[panels, width, blocks, words]`."""
    scales, words = panels[..., : SCALE_BYTES * width].view(np.uint16), panels[..., SCALE_BYTES * width :]
    words = words.view(np.uint32).reshape(*panels.shape[:2], words.shape[-1] // (WORD_BYTES * width), width)
    return scales.transpose(0, 2, 1), words.transpose(0, 3, 1, 2)


def interleave(rows: Array, panels: Array, width: int) -> None:
    """Fill `panels` from rows. Spare lanes get a scale of zero."""
    whole, rest = divmod(len(rows), width)
    panels[whole:] = 0
    for target, source in zip(_fields(panels, width), _fields(rows, 1)):
        target[:whole] = source[: whole * width, 0].reshape(target[:whole].shape)
        target[whole:, :rest] = source[whole * width :, 0]


def rows_of(panels: Array, width: int, outputs: int) -> Array:
    if width == 1:
        return panels
    rows = allocate_pages((len(panels) * width, panels.shape[1], panels.shape[2] // width), BYTE)
    for target, source in zip(_fields(rows, 1), _fields(panels, width)):
        target[:, 0].reshape(source.shape)[...] = source
    return rows[:outputs]
