"""Our search for a K-quant's scales against llama.cpp's, on the same weights."""

import ctypes

import numpy as np
import pytest

from einloom._quantisers.rows import quantise
from einloom._quantisers.search import SEARCHED
from einloom._storage.block_rows import dequantise
from einloom._storage.block_table import FORMATS

llama_cpp = pytest.importorskip("llama_cpp")

SHAPE = (64, 1024)


def normal(rng):
    return rng.normal(0, 0.05, SHAPE)


WEIGHTS = {
    "normal": normal,
    "uniform": lambda rng: rng.uniform(-0.1, 0.1, SHAPE),
    "heavy tails": lambda rng: 0.02 * rng.standard_t(3, SHAPE),
    "positive": lambda rng: np.abs(normal(rng)),
    "negative": lambda rng: -np.abs(normal(rng)),
    "off centre": lambda rng: normal(rng) - 0.5,
    "a spike in each block": lambda rng: np.where(np.arange(SHAPE[1]) % 256 == 5, 3, normal(rng)),
    "groups of many sizes": lambda rng: normal(rng) * rng.lognormal(0, 1, (64, 32)).repeat(32, axis=1),
    "sparse": lambda rng: normal(rng) * (rng.random(SHAPE) < 0.5),
    "subnormal factors": lambda rng: normal(rng) / 100,
}


def peers_rows(matrix, format_):
    rows = np.zeros((len(matrix), matrix.shape[1] // format_.block, format_.bytes), np.uint8)
    addresses = [ctypes.c_void_p(array.ctypes.data) for array in (matrix, rows)]
    first_and_shape = map(ctypes.c_int64, (0, *matrix.shape))
    llama_cpp.llama_cpp._lib.ggml_quantize_chunk(format_.ggml_type, *addresses, *first_and_shape, None)
    return rows


@pytest.mark.parametrize("name", SEARCHED)
@pytest.mark.parametrize("kind", WEIGHTS)
def test_the_error_is_no_larger_than_llama_cpps(name, kind):
    format_, matrix = FORMATS[name], WEIGHTS[kind](np.random.default_rng(0)).astype(np.float32)
    ours, theirs = (np.linalg.norm(dequantise(f(matrix, format_), format_) - matrix) for f in (quantise, peers_rows))
    assert ours <= theirs
