"""Whole rows are sorted by their keys' bytes."""

import numpy as np

import einloom as el
from tests.support.compiled import check

RNG = np.random.default_rng(0)


def test_every_width_of_key_with_ties_and_bytes_that_never_differ():
    bits = RNG.integers(0, 256, (3, 150, 8), dtype="uint8")
    bits[1, :, 1::2], bits[2] = 0, bits[2, RNG.integers(0, 5, 150)]
    dtypes = "int8", "uint8", "int16", "uint32", "int32", "int64", "uint64", "float16", "float32", "float64"
    rows = [bits.view(dtype)[..., 0].copy() for dtype in dtypes]
    check(lambda rows: list(map(el.argsort, rows)), [*rows, bits[..., 0] > 99])
