"""Tiles of every height decode a block in their own way, and must agree."""

import numpy as np
import pytest

import einloom as el
from einloom._storage.block_panels import cells_of
from einloom._storage.block_table import FORMATS
from tests.support.compiled import assert_same_bits
from tests.support.quantised import CheckedProduct, in_blocks, random_rows

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("format_", ["q4_0", "q4_k", "q6_k"])
def test_each_height_gives_the_same_bits_also_for_the_largest_sums_and_smallest_scales(format_):
    layout, rows = FORMATS[format_], random_rows(RNG, format_, 70, 768)
    for plane in layout.codes.planes:
        rows[:2, :, plane.start : cells_of(layout)[plane.start].stop] = 0xFF
    rows[1:3, :, layout.scale : layout.scale + 2] = 1, 0  # the least float16
    x = RNG.standard_normal((13, 768), np.float32)
    x[0], x[7] = -1, 1

    weight, f = in_blocks(rows, format_), CheckedProduct(13)
    whole = f(el.tensor(x, ("m", "k")), weight).numpy()
    for m in range(1, 13):
        assert_same_bits(f(el.tensor(x[:m], ("m", "k")), weight), whole[:m], f"{m} rows")
