"""Quantised tensors of any format, also of those that einloom cannot make from floats."""

from __future__ import annotations

import numpy as np

import einloom as el
from einloom import Tensor
from einloom._ir.value import Value
from einloom._storage.block_table import FORMATS
from einloom._storage.dtypes import Array
from einloom._storage.encoding import Encoding
from einloom._storage.quantised_storage import QuantisedStorage


def random_rows(rng: np.random.Generator, format_: str, outputs: int, depth: int) -> Array:
    """Any codes and group scales, with float scales of ±1 and ±1/2. The first outputs have the extreme codes."""
    record = FORMATS[format_]
    rows = rng.integers(0, 256, (outputs, depth // record.block, record.bytes), np.uint8)
    for output, byte in zip(range(outputs), (0xFF, 0x80, 0x00)):
        rows[output, 0] = byte
    if record.scale_is_exponent:
        rows[..., record.scale] = rng.integers(127, 129, rows.shape[:2])
        return rows
    scales = np.array([1, -1, 0.5, -0.5], np.float16)
    for start in {record.scale, record.minimum}:
        if start is not None:
            rows[..., start : start + 2] = rng.choice(scales, (*rows.shape[:2], 1)).view(np.uint8)
    return rows


def in_blocks(rows: Array, format_: str, outputs_first: bool = True) -> Tensor:
    """With the axes `n` for the outputs and `k` for the depth."""
    outputs, depth = len(rows), rows.shape[1] * FORMATS[format_].block
    shape, names = ((outputs, depth), ("n", "k")) if outputs_first else ((depth, outputs), ("k", "n"))
    storage = QuantisedStorage(rows, shape, Encoding(FORMATS[format_], (names.index("k"),)))
    return Tensor(Value(el.spec("float32", shape, names), None, storage))
