"""How a GPU holds a quantised tensor: the same bits as its file has, moved into a few arrays with no gaps.

Whatever the format, a run of 32 weights then has its codes in one or two aligned loads, and neighbouring runs are
neighbours in each array. A number whose width is no power of two is cut into a low and a high piece that are, so Q6_K
has an array of 16 bytes for each run, one of 8, one with the run's two group scales, and one with each block's scale.

Each array has an item for every block of the tensor, so it starts at the number of blocks times the items before it.
The arrays with the widest loads come first, which keeps all of them aligned. `operands.cuh` reads them.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from einloom._ops.block_rounding import RUN
from einloom._storage.block_table import WORD_BYTES, BlockFormat, Field, Plane
from einloom._storage.dtypes import Array

WIDEST_LOAD = 16  # bytes


class _BlockArray(NamedTuple):
    name: str
    load_bytes: int
    sources: Array  # for each bit of a block's item, its number among the bits of the block in a file


def fits_arrays(format_: BlockFormat) -> bool:
    """Whether two pieces are enough for each number."""
    return max(format_.codes.bits.bit_count(), _group_bits(format_).shape[1].bit_count()) <= 2


def _pieces(bits: int) -> tuple[int, int]:
    """The widths of the low piece and of the high one."""
    low = 1 << bits.bit_length() >> 1
    return low, bits - low


def _field_bits(field: Field, count: int) -> Array:
    """`[count, bits]`: where a file has each bit of each number, from the lowest."""
    halves = [field.planes] if field.second_half is None else [field.planes, field.second_half]
    numbers = np.arange(count // len(halves))

    def of_plane(plane: Plane) -> Array:
        byte, shift = plane.locate(numbers)
        places: Array = (8 * byte + shift)[:, None] + np.arange(plane.bits)
        return places

    return np.vstack([np.hstack([of_plane(plane) for plane in planes]) for planes in halves])


def _group_bits(format_: BlockFormat) -> Array:
    """`[runs, bits]`: each run's group scales, and above them its group minimums."""
    runs, fields = format_.block // RUN, filter(None, (format_.group_scales, format_.group_minimums))
    bits = [_field_bits(field, format_.groups).reshape(runs, -1) for field in fields]
    return np.hstack([np.empty((runs, 0), int), *bits])


def _code_array(name: str, format_: BlockFormat, sources: Array) -> _BlockArray:
    """A shift and a mask give four neighbours in four bytes. For a table they lie side by side, as selectors do."""
    bits = sources.shape[1]
    plane = Plane(0, bits, run=1 if format_.table else WORD_BYTES * bits)
    moved = np.empty(sources.size, int)
    moved[_field_bits(Field((plane,)), format_.block)] = sources
    return _BlockArray(name, min(WORD_BYTES * bits, WIDEST_LOAD), moved)


@cache
def _arrays(format_: BlockFormat) -> list[_BlockArray]:
    codes = np.split(_field_bits(format_.codes, format_.block), _pieces(format_.codes.bits)[:1], axis=1)
    arrays = [_code_array(name, format_, own) for name, own in zip(("LOW_CODES", "HIGH_CODES"), codes) if own.size]

    groups = _group_bits(format_)
    pieces = zip(("LOW_GROUPS", "HIGH_GROUPS"), np.split(groups, _pieces(groups.shape[1])[:1], axis=1))
    arrays += [_BlockArray(name, max(own.shape[1] // 8, 1), own.ravel()) for name, own in pieces if own.size]

    scales = 8 * format_.scale + np.arange(8 if format_.scale_is_exponent else 16)
    if format_.minimum is not None:
        scales = np.hstack([scales, 8 * format_.minimum + np.arange(16)])
    arrays.append(_BlockArray("SCALES", len(scales) // 8, scales))
    return sorted(arrays, key=lambda array: -array.load_bytes)


def _starts(format_: BlockFormat) -> dict[str, int]:
    """Of each array, in bytes for each block."""
    arrays = _arrays(format_)
    ends = np.cumsum([len(array.sources) // 8 for array in arrays])
    return {array.name: int(end) - len(array.sources) // 8 for array, end in zip(arrays, ends)}


@cache
def moves(format_: BlockFormat, to_arrays: bool) -> Array:
    """`[9, bytes]` of `BitPlace`: where each byte of a block is written, and then where each of its bits is read."""
    starts, arrays = _starts(format_), _arrays(format_)

    def places(start: int, item_bytes: int) -> Array:
        byte, bit = np.divmod(np.arange(8 * item_bytes), 8)
        return np.stack(np.broadcast_arrays(start, item_bytes, byte, bit), axis=-1)

    in_file = places(0, format_.bytes)
    in_arrays = np.vstack([places(starts[array.name], len(array.sources) // 8) for array in arrays])
    order = np.hstack([array.sources for array in arrays])
    assert np.array_equal(np.sort(order), np.arange(8 * format_.bytes)), "no bit may be lost"
    written, read = (in_arrays, in_file[order]) if to_arrays else (in_file, in_arrays[np.argsort(order)])
    return np.stack([written[::8], *[read[bit::8] for bit in range(8)]]).astype(np.uint16)


@cache
def declaration(format_: BlockFormat) -> str:
    """The format's record in C++, under its own name, for the templates in `operands.cuh`."""
    scales, minimums = (field or Field(()) for field in (format_.group_scales, format_.group_minimums))
    constants = {
        "RUNS": format_.block // RUN,
        "GROUPS": RUN // format_.group,
        **dict(zip(("LOW_CODE_BITS", "HIGH_CODE_BITS"), _pieces(format_.codes.bits))),
        **dict(zip(("LOW_GROUP_BITS", "HIGH_GROUP_BITS"), _pieces(_group_bits(format_).shape[1]))),
        "ZERO": format_.codes.zero,
        "SCALE_BITS": scales.bits,
        "SCALE_ZERO": scales.zero,
        "SCALES_ARE_SIGNED": scales.signed,
        "SCALE_IS_EXPONENT": format_.scale_is_exponent,
        "HAS_MINIMUM": format_.minimum is not None,
        "MINIMUM_BITS": minimums.bits,
        "MINIMUM_ZERO": minimums.zero,
        "HAS_TABLE": format_.table is not None,
        **{f"TABLE_{i}": word for i, word in enumerate(np.array(format_.table or (), np.int8).view(np.int32))},
        **{f"{name}_AT": start for name, start in _starts(format_).items()},
    }
    members = ", ".join(f"{name} = {int(value)}" for name, value in constants.items())
    return f"struct {format_.name} {{ static constexpr int {members}; }};"
