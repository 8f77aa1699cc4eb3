"""Quantising a matrix: how close the result is, and that nothing but the weights decides its bytes."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._quantisers import rows as quantiser
from einloom._quantisers.rows import WRITABLE, quantise
from einloom._quantisers.search import SEARCHED
from einloom._storage.block_panels import first_unrepresented
from einloom._storage.block_rows import dequantise
from einloom._storage.block_table import FORMATS

# Relative to normal weights. For the K-quants these are a little under what llama.cpp's quantiser reaches.
ERRORS = {"q8_0": 0.006, "q4_0": 0.088, "q5_0": 0.044, "q5_1": 0.039, "q4_k": 0.071, "q5_k": 0.035, "q6_k": 0.017}

writable = pytest.mark.parametrize("format_", [FORMATS[name] for name in WRITABLE], ids=repr)
searched = pytest.mark.parametrize("format_", [FORMATS[name] for name in SEARCHED], ids=repr)


def weights(outputs, depth):
    return np.random.default_rng(0).normal(0, 0.05, (outputs, depth)).astype(np.float32)


def relative_error(matrix, format_):
    back = dequantise(quantise(matrix, format_), format_)
    return np.linalg.norm(back.astype(np.float64) - matrix) / np.linalg.norm(matrix.astype(np.float64))


@writable
def test_the_gguf_package_reads_back_nearly_the_weights(format_):
    matrix = weights(200, 768)
    rows = quantise(matrix, format_)
    assert (rows.shape, rows.dtype) == ((200, 768 // format_.block, format_.bytes), np.uint8)
    back = gguf.quants.dequantize(rows.reshape(200, -1), gguf.GGMLQuantizationType(format_.ggml_type))
    assert np.linalg.norm(back - matrix) / np.linalg.norm(matrix) < ERRORS[format_.name]
    assert first_unrepresented(rows, format_) is None


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q5_0", "q5_1"])
def test_formats_without_a_search_have_ggmls_bytes(name):
    matrix = weights(700, 512)
    wanted = gguf.quants.quantize(matrix, gguf.GGMLQuantizationType[name.upper()])
    assert quantise(matrix, FORMATS[name]).tobytes() == wanted.tobytes()


@writable
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_dtype_and_strides_change_nothing(format_, dtype):
    matrix = weights(512, 10).astype(dtype).T[::-2]
    assert np.array_equal(quantise(matrix, format_), quantise(matrix.astype(np.float32, order="C"), format_))


@searched
def test_a_blocks_bytes_do_not_depend_on_its_place(format_):
    matrix = weights(400, 768)
    whole = quantise(matrix, format_)
    assert np.array_equal(quantise(matrix[171:, 256:], format_), whole[171:, 1:])
    assert np.array_equal(quantise(matrix.reshape(1, -1), format_).reshape(whole.shape), whole)


@searched
def test_threads_change_nothing(format_):
    found = []
    for threads in (1, 3):
        quantiser._compiled_search.cache_clear()
        with CPU.using_threads(threads):
            found.append(quantise(weights(300, 512), format_))
    quantiser._compiled_search.cache_clear()
    assert np.array_equal(*found)


@searched
def test_one_program_serves_every_shape(format_):
    quantise(weights(1, 256), format_)
    before = el.stats().traces
    quantise(weights(700, 512).astype(np.float16), format_)
    assert el.stats().traces == before


def test_it_can_be_compiled_and_run_inside_a_sharded_trace():
    format_, matrix, found = FORMATS["q4_k"], weights(4, 256), []

    def double(x):
        found.append(quantise(matrix, format_))
        return x * 2

    quantiser._compiled_search.cache_clear()
    assert el.jit(double, shard={"mlp": 2})(el.ones(4, names=("mlp",))).numpy().tolist() == [2] * 4
    assert np.array_equal(found[0], quantise(matrix, format_))


@writable
@pytest.mark.parametrize("shape", [(0, 256), (3, 0)])
def test_an_empty_matrix_has_no_blocks(format_, shape):
    assert quantise(np.zeros(shape, np.float32), format_).shape == (shape[0], shape[1] // format_.block, format_.bytes)


@searched
@pytest.mark.parametrize("value", [0, 1, -1, 0.003, -700])
def test_a_constant_block_is_kept(format_, value):
    back = dequantise(quantise(np.full((1, 256), value, np.float32), format_), format_)
    np.testing.assert_allclose(back, value, rtol=0.004)


@searched
@pytest.mark.parametrize("factor", [1e-3, 1e-2, 1e3, 1e7])
def test_small_and_large_weights_are_as_precise(format_, factor):
    assert relative_error(weights(20, 256) * np.float32(factor), format_) < 1.1 * ERRORS[format_.name]


@searched
@pytest.mark.parametrize("factor", [1e-6, 1e-12, 1e-40])
def test_weights_below_float16s_least_step_are_within_it(format_, factor):
    matrix = weights(4, 256) * np.float32(factor)
    assert np.abs(dequantise(quantise(matrix, format_), format_) - matrix).max() <= 2.0**-24


@writable
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e12, -3e38])
def test_what_cannot_be_held_is_found_and_spoils_no_other_block(format_, value):
    matrix = weights(3, 512)
    clean = quantise(matrix, format_)
    matrix[1, 300] = value
    rows, place = quantise(matrix, format_), (1, 300 // format_.block)
    assert first_unrepresented(rows, format_) == place
    assert not np.isfinite(dequantise(rows, format_)[1, 300])
    rows[place] = clean[place]
    assert np.array_equal(rows, clean)


def test_what_cannot_be_written_is_refused():
    with pytest.raises(el.Error, match="can read q2_k, but only write q8_0"):
        quantise(weights(1, 256), FORMATS["q2_k"])
    with pytest.raises(el.Error, match="q4_k needs rows of a multiple of 256 weights, not 96"):
        quantise(weights(1, 96), FORMATS["q4_k"])
