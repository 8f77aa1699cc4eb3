"""Quantised tensors, and activations that quantising leaves as they are."""

import numpy as np

import einloom as el
from einloom._ir.value import Value
from einloom._storage.block_formats import WORDS, block_bytes
from einloom._storage.layouts import Panels
from einloom._storage.quantised_storage import QuantisedStorage


def random_blocks(rng, format_, outputs, depth, outputs_first=True):
    """Any codes, and scales of ±1 and ±1/2, so that products with `lossless` rows are exact."""
    rows = rng.integers(0, 256, (outputs, depth // 32, block_bytes(format_)), np.uint8)
    rows[0, 0, 2:] = 0x80 if WORDS[format_] == 8 else 0xFF  # the most that a 16-bit partial sum must hold
    rows[..., :2] = rng.choice(np.float16([1, -1, 0.5, -0.5]), (*rows.shape[:2], 1)).view(np.uint8)
    storage = QuantisedStorage(rows, Panels(outputs, depth, 1, outputs_first, format_))
    return el.Tensor(
        Value(el.spec("float32", storage.shape, ("n", "k") if outputs_first else ("k", "n")), None, storage)
    )


def lossless(rng, rows, depth):
    """Whole numbers, with ±127 in every block."""
    x = rng.integers(-9, 10, (rows, depth)).astype(np.float32)
    x[:, 7::32] = rng.choice([-127, 127], (rows, depth // 32))
    x[0, :32] = -127
    return el.tensor(x, ("m", "k"))
