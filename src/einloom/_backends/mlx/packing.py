"""Every block format in the forms that MLX's quantised products read, with no weight changed.

MLX's affine mode has `weight = scale * code + bias`, with a scale and a bias for each 32 codes. They are float32 here,
as our rows are, which holds a block's scale times its group's exactly.

- A format with a table has its levels as codes of 8 bits.
- A format with groups of 16 has two sets of scales and biases over the same codes, for the two halves of each 32.
- MXFP4 is a mode of MLX's own, with the same codes and exponents.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from einloom._storage.block_rows import factors_and_addends, read_field, row_chunks, write_field
from einloom._storage.block_table import BlockFormat
from einloom._storage.dtypes import BYTE, FLOAT32, UINT32, UINT64, Array

GROUP = 32
_ZERO_OF_A_BYTE = 128
_CODES_AT_ONCE = 8  # which fill as many bytes as each has bits


def options(format_: BlockFormat) -> dict[str, Any]:
    """As MLX's functions take them."""
    return {"group_size": GROUP, "bits": _bits(format_), "mode": "mxfp4" if format_.scale_is_exponent else "affine"}


def to_mlx(rows: Array, format_: BlockFormat) -> list[Array]:
    """The codes, then scales and biases for each part of a group, and last the blocks' other bytes, for `to_rows`.

    Each has a row for each output. MXFP4's other bytes are its scales, and it has no biases.
    """
    outputs, blocks, _ = rows.shape
    arrays = [np.empty((outputs, part.shape[1]), part.dtype) for part in _converted(rows[:1], format_)]
    for chunk in row_chunks(outputs, blocks * format_.block):
        for array, part in zip(arrays, _converted(rows[chunk], format_)):
            array[chunk] = part
    return arrays


def read_by_kernels(arrays: list[Any], format_: BlockFormat) -> list[Any]:
    return arrays if format_.scale_is_exponent else arrays[:-1]


def to_rows(words: Array, other_bytes: Array, format_: BlockFormat) -> Array:
    """From the first and the last of what `to_mlx` gave."""
    outputs, places = len(words), _places_without_codes(format_)
    rows = np.zeros((outputs, other_bytes.shape[1] // len(places), format_.bytes), BYTE)
    rows[..., places] = other_bytes.reshape(outputs, -1, len(places))
    for chunk in row_chunks(outputs, rows.shape[1] * format_.block):
        codes = _unpacked(words[chunk], _bits(format_)).reshape(*rows[chunk].shape[:2], format_.block)
        levels = (codes - np.uint8(_zero(format_))).view(np.int8)
        if _has_levels_as_codes(format_):
            levels = np.searchsorted(np.array(format_.table), levels).astype(np.int8)
        write_field(rows[chunk], format_.codes, levels)
    return rows


def _has_levels_as_codes(format_: BlockFormat) -> bool:
    return format_.table is not None and not format_.scale_is_exponent


def _bits(format_: BlockFormat) -> int:
    return 8 if _has_levels_as_codes(format_) else format_.codes.bits


def _zero(format_: BlockFormat) -> int:
    return _ZERO_OF_A_BYTE if _bits(format_) == 8 else format_.codes.zero


@cache
def _places_without_codes(format_: BlockFormat) -> Array:
    block = np.zeros(format_.bytes, BYTE)
    write_field(block, format_.codes, np.full(format_.block, -1 - format_.codes.zero))  # sets every bit
    return np.flatnonzero(block == 0)


def _converted(rows: Array, format_: BlockFormat) -> list[Array]:
    levels = read_field(rows, format_.codes, format_.block)
    if _has_levels_as_codes(format_):
        levels = np.array(format_.table, np.int8)[levels]
    parts = [_packed(levels.view(BYTE) + np.uint8(_zero(format_)), _bits(format_))]
    if not format_.scale_is_exponent:
        scales, addends = factors_and_addends(rows, format_)
        biases = FLOAT32.type(-_zero(format_)) * scales if addends is None else addends
        halves = GROUP // format_.group
        parts += [numbers[..., half::halves] for half in range(halves) for numbers in (scales, biases)]
    parts.append(rows[..., _places_without_codes(format_)])
    return [part.reshape(len(rows), math.prod(part.shape[1:])) for part in parts]


def _packed(codes: Array, bits: int) -> Array:
    """The last axis as one stream of bits, the lowest first, in words."""
    lanes = np.ascontiguousarray(codes).view(UINT64)
    # Each round closes the gaps between neighbours: in pairs of codes, then in fours, then in eights.
    for count in (1, 2, 4):
        lower = _lower_of_pairs(count, bits)
        lanes = (lanes & lower) | (lanes & ~lower) >> np.uint64(count * (8 - bits))
    stream = lanes[..., None].view(BYTE)[..., :bits]
    return np.ascontiguousarray(stream).reshape(*codes.shape[:-1], codes.shape[-1] * bits // 8).view(UINT32)


def _unpacked(words: Array, bits: int) -> Array:
    padded = np.zeros((len(words), words.shape[1] * UINT32.itemsize // bits, _CODES_AT_ONCE), BYTE)
    padded[..., :bits] = words.view(BYTE).reshape(len(words), -1, bits)
    lanes = padded.view(UINT64)
    for count in (4, 2, 1):
        lower = _lower_of_pairs(count, bits)
        lanes = (lanes & lower) | (lanes & ~lower) << np.uint64(count * (8 - bits))
    return lanes.view(BYTE)


def _lower_of_pairs(count: int, bits: int) -> np.uint64:
    """The bits of `count` codes, at the start of every `2 * count` bytes."""
    return np.uint64(sum((1 << count * bits) - 1 << start for start in range(0, 64, 16 * count)))
