"""Blocks as a GGUF file has them, `[outputs, blocks, bytes]`: from their numbers to bytes, and back to weights."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from einloom._storage.allocation import allocate_pages
from einloom._storage.block_table import BlockFormat, Field, Plane
from einloom._storage.dtypes import BYTE, FLOAT16, FLOAT32, Array

_ELEMENTS_AT_ONCE = 1 << 18


def row_chunks(outputs: int, depth: int) -> list[slice]:
    """Runs of outputs whose temporary arrays stay in the cache."""
    step = max(_ELEMENTS_AT_ONCE // max(depth, 1), 1)
    return [slice(start, start + step) for start in range(0, outputs if depth else 0, step)]


def dequantise(rows: Array, format_: BlockFormat) -> Array:
    """To float32 `[outputs, depth]`."""
    outputs, blocks, _ = rows.shape
    matrix = allocate_pages((outputs, blocks * format_.block), FLOAT32)
    for chunk in row_chunks(*matrix.shape):
        with np.errstate(all="ignore"):
            matrix[chunk] = _weights(rows[chunk], format_).reshape(matrix[chunk].shape)
    return matrix


def pack(
    format_: BlockFormat,
    codes: Array,
    scale: Array,
    minimum: Array | None = None,
    group_scales: Array | None = None,
    group_minimums: Array | None = None,
) -> Array:
    """Bytes `[..., bytes]` from each block's floats `[...]`, and its fields' values `[..., count]`, less their zero."""
    blocks = np.zeros((*scale.shape, format_.bytes), BYTE)
    for start, number in ((format_.scale, scale), (format_.minimum, minimum)):
        if start is not None and number is not None:
            blocks[..., start : start + 2] = number.astype(FLOAT16)[..., None].view(BYTE)
    fields = (format_.codes, codes), (format_.group_scales, group_scales), (format_.group_minimums, group_minimums)
    for field, values in fields:
        if field is not None and values is not None:
            write_field(blocks, field, values)
    return blocks


def _weights(blocks: Array, format_: BlockFormat) -> Array:
    """As `[..., groups, group]`."""
    levels = read_field(blocks, format_.codes, format_.block)
    if format_.table is not None:
        levels = np.array(format_.table, np.int8)[levels]
    factors, addends = factors_and_addends(blocks, format_)
    weights: Array = factors[..., None] * levels.reshape(*blocks.shape[:-1], format_.groups, format_.group)
    if addends is not None:
        weights += addends[..., None]
    return weights


def factors_and_addends(blocks: Array, format_: BlockFormat) -> tuple[Array, Array | None]:
    """Of each group, as float32 `[..., groups]`."""
    if format_.scale_is_exponent:
        factors = np.ldexp(np.float32(1), blocks[..., format_.scale, None].astype(np.int32) - 128)
    else:
        factors = _float16_at(blocks, format_.scale)
    if format_.group_scales is not None:
        factors = factors * read_field(blocks, format_.group_scales, format_.groups)
    if format_.minimum is None:
        return factors, None
    addends = _float16_at(blocks, format_.minimum)
    if format_.group_minimums is not None:
        addends = -(addends * read_field(blocks, format_.group_minimums, format_.groups))
    return factors, addends


def _float16_at(blocks: Array, start: int) -> Array:
    return blocks[..., start : start + 2].view(FLOAT16).astype(FLOAT32)


def _runs(field: Field, count: int) -> Iterator[tuple[slice, slice, int, Plane, int]]:
    """For each run of each plane: its numbers, its bytes, its lowest bit there, the plane, and its place value."""
    lists = [field.planes] if field.second_half is None else [field.planes, field.second_half]
    length = count // len(lists)
    for half, planes in enumerate(lists):
        below = 0
        for plane in planes:
            for number in range(0, length, plane.run):
                (byte, shift), first = plane.locate(number), half * length + number
                yield slice(first, first + plane.run), slice(byte, byte + plane.run), shift, plane, below
            below += plane.bits


def read_field(blocks: Array, field: Field, count: int) -> Array:
    values = np.zeros((*blocks.shape[:-1], count), BYTE)
    for numbers, place, shift, plane, below in _runs(field, count):
        values[..., numbers] |= (blocks[..., place] >> shift & (1 << plane.bits) - 1) << below
    return values.view(np.int8) - np.int8(field.zero)


def write_field(blocks: Array, field: Field, values: Array) -> None:
    stored = (values.astype(np.int8) + np.int8(field.zero)).view(BYTE)
    for numbers, place, shift, plane, below in _runs(field, values.shape[-1]):
        blocks[..., place] |= (stored[..., numbers] >> below & (1 << plane.bits) - 1) << shift
