"""The table of block formats, from which both the reference and the kernels work, against the gguf package."""

import gguf
import numpy as np
import pytest

from einloom._storage.block_rows import dequantise
from einloom._storage.block_table import FORMATS
from tests.support.compiled import assert_same_bits


@pytest.mark.parametrize("format_", FORMATS.values(), ids=repr)
def test_any_bytes_give_the_weights_that_the_gguf_package_reads(format_):
    kind = gguf.GGMLQuantizationType[format_.name.upper()]
    assert (format_.ggml_type, format_.block, format_.bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    rows = np.random.default_rng(0).integers(0, 256, (70, 30, format_.bytes), np.uint8)
    with np.errstate(all="ignore"):
        assert_same_bits(dequantise(rows, format_), gguf.dequantize(rows.reshape(70, -1), kind))
