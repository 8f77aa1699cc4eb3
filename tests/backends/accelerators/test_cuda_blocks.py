"""Quantised weights on a GPU: how they are held, and each kernel that reads them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einloom as el
from einloom._backends.cuda.kernels import gemms, products
from einloom._backends.cuda.runtime import blocks
from einloom._ir.value import Value
from einloom._storage.block_table import FORMATS
from einloom._storage.encoding import Encoding
from einloom._storage.quantised_storage import QuantisedStorage
from tests.backends.accelerators.test_cuda import Foreign
from tests.support.checkpoints import random_ids
from tests.support.quantised import (
    CheckedProduct,
    format_of,
    in_blocks,
    lossless,
    product,
    random_blocks,
    random_rows,
    write_model_in_blocks,
)

pytestmark = pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
RNG = np.random.default_rng(0)


def awkward_rows(count, depth):
    x = RNG.standard_normal((count, depth), np.float32)
    x[1:2, 5], x[2:3, -1], x[3:4, :32], x[4:5, 32:64] = np.nan, -np.inf, 0, 1e-38
    return el.tensor(x, ("m", "k"))


def check_product(compiled, x, weight, there):
    CheckedProduct.compare(compiled(x, there), x, weight)


@pytest.mark.parametrize("format_", FORMATS)
def test_any_bytes_come_back_and_are_read_as_the_host_reads_them(device, format_, monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCKS_AT_ONCE", 4)
    rows = RNG.integers(0, 256, (7, 3, FORMATS[format_].bytes), np.uint8)
    rows[:3, 0, FORMATS[format_].scale] = 0, 1, 255  # the ends of an exponent's range
    weight, before = in_blocks(rows, format_), el.memory_stats(device).bytes
    there = weight.to(device)
    assert format_of(there) == format_ and el.memory_stats(device).bytes - before == rows.nbytes
    assert_array_equal(there.to("cpu")._value.stored().rows(), rows)
    assert_array_equal(el.jit(lambda w: w)(there), weight)


@pytest.mark.parametrize("format_", FORMATS)
def test_few_rows_and_tiles_of_integers(device, format_):
    depth = 768 if FORMATS[format_].block > 32 else 160
    weight, compiled = random_blocks(RNG, format_, 67, depth), el.jit(product, dynamic={"m": 128})
    there = weight.to(device)
    for count in (11, 70):
        check_product(compiled, awkward_rows(count, depth), weight, there)


def test_a_row_has_the_same_bits_among_any_few_others(device):
    weight, x = random_blocks(RNG, "q4_k", 6, 4352, outputs_first=False), awkward_rows(9, 4352)
    compiled, there = el.jit(product, dynamic={"m": 128}), weight.to(device)
    check_product(compiled, x, weight, there)
    for count in (1, 4):
        assert_array_equal(compiled(x[:count], there), compiled(x, there)[:count])


def test_products_of_two_formats_share_their_rounding_and_their_epilogue(device):
    def gated(x, gate, up):
        return el.maximum(product(x, gate), 0) - product(x, up)

    weights = random_blocks(RNG, "q4_0", 5, 64), random_blocks(RNG, "q5_1", 5, 64)
    compiled = el.jit(gated, dynamic={"m": 2048}, device=device)
    for count in (1, 65, 1025):
        x = lossless(RNG, count, 64).transpose("k", "m").astype("bfloat16")
        x = el.tensor(np.ascontiguousarray(x), x.names)
        assert_array_equal(compiled(x, *weights), gated(x, *weights))


def test_many_rows_and_the_gradient_dequantise_a_bounded_tile_at_a_time(device, monkeypatch):
    monkeypatch.setattr(products, "_MOST_IN_INTEGERS", 0)
    monkeypatch.setattr(gemms, "_TILE_BYTES", 1)
    weight, x = random_blocks(RNG, "q8_0", 1100, 800), awkward_rows(65, 800)
    there, slope = weight.to(device), el.tensor(RNG.integers(-2, 3, (65, 1100)).astype(np.float32), ("m", "n"))
    check_product(el.jit(product), x, weight, there)

    def gradient(x, w):
        return el.grad(lambda x: (product(x, w) * slope).sum())(x)

    assert_array_equal(el.jit(gradient)(x, there), gradient(x, weight))
    for function in (product, gradient):
        assert el.compile(el.trace(function, x, there), device).arena_bytes < weight.numpy().nbytes / 2


def test_rows_are_gathered_from_the_blocks(device):
    table, ids = random_blocks(RNG, "q6_k", 500, 256), el.tensor(np.array([[499, 0, 7], [7, -1, 3]]), ("b", "s"))
    there, take = table.to(device), lambda table, ids: el.take(table, ids, "n")
    assert_array_equal(el.jit(take)(there, ids), take(table, ids))
    assert el.compile(el.trace(take, there, ids), device).arena_bytes < 16 << 10


def test_views_stay_in_blocks_and_other_uses_see_the_values(device):
    here = el.quantize(el.tensor(RNG.standard_normal((2, 3, 64), np.float32), ("e", "n", "k")), "q4_0", "k")
    there = here.to(device)
    sharing = [lambda w: w.transpose("k", "e", "n"), lambda w: w.merge_axes(("e", "n"), "m"), el.stop_gradient]
    copying = [lambda w: w.transpose("n", "e", "k"), lambda w: w[1:], lambda w: w[:, :, 32:]]
    plain = [lambda w: w[:, :, 5:], lambda w: w.unnamed().reshape(-1), el.tensor]
    for view in sharing + copying + plain:
        before = el.memory_stats(device)
        got, wanted = view(there), view(here)
        assert (got.device, format_of(got)) == (device, format_of(wanted))
        assert (el.memory_stats(device) == before) == (view in sharing)
        assert_array_equal(got, wanted)
        del got


def test_other_libraries_get_a_copy_of_the_values(device, emulator):
    here = random_blocks(RNG, "q4_0", 3, 64)
    assert_array_equal(np.from_dlpack(here.to(device), device="cpu"), here)
    assert_array_equal(el.tensor(Foreign(here.to(device), True, emulator)), here)
    with pytest.raises(BufferError, match="only as a copy"):
        here.to(device).__dlpack__(max_version=(1, 0), copy=False)


def test_a_view_stays_in_blocks_after_a_section_on_the_host(device, monkeypatch):
    def f(x, w):
        heads = w.split_axis("n", head=2, dim=256)
        el.debug.print("between")
        return product(x, heads)

    weight, x = random_blocks(RNG, "q4_0", 512, 64), lossless(RNG, 1, 64)
    bound = el.compile(el.trace(f, x, weight), device).bind(x, weight.to(device))
    before, sizes = el.memory_stats(device).bytes, []
    with monkeypatch.context() as patch:
        patch.setattr("builtins.print", lambda *_, **__: sizes.append(el.memory_stats(device).bytes))
        bound.run()
    assert sizes == [before]
    assert_array_equal(bound.outputs[0], f(x, weight))


def test_a_weight_may_be_anywhere_and_of_any_encoding(device):
    weight, x = random_blocks(RNG, "q4_0", 9, 64), lossless(RNG, 1, 64)
    there, wanted = weight.to(device), product(x, weight)
    assert_array_equal(product(x, there), wanted)
    assert_array_equal(el.jit(product, device="cpu")(x, there), wanted)
    assert_array_equal(el.jit(lambda x: product(x, there), device="cpu")(x), wanted)
    assert_array_equal(el.jit(product, dynamic={"n": 16})(x, there), wanted)
    assert_array_equal(el.jit(product, donate_argnums=1)(x, weight.to(device)), wanted)
    executable = el.compile(el.trace(product, x, weight), device)
    for given in (there, weight, el.tensor(there)):
        assert_array_equal(executable(x, given)[0], wanted)


def test_a_damaged_scale_is_found_on_the_way_to_the_gpu(device):
    rows = random_rows(RNG, "q4_0", 3, 64)
    rows[2, 1, :2] = 0xFF
    storage = QuantisedStorage(rows, (3, 64), Encoding(FORMATS["q4_0"], (1,)), origin="the head")
    with pytest.raises(el.CheckpointError, match="the head is damaged"):
        el.Tensor(Value(el.spec("float32", (3, 64)), None, storage)).to(device)


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_takes_no_more_than_its_file(device, tmp_path, tied):
    path = write_model_in_blocks(tmp_path, "q4_0", tie_word_embeddings=tied)
    model = el.models.load(path, device=device)
    assert el.memory_stats(device).bytes <= path.stat().st_size * 1.1
    assert el.memory_stats(device).bytes < sum(x.numpy().nbytes for x in model.params.values()) / 5
    if tied:
        prompt = random_ids(5)
        assert model.generate(prompt, 3, ignore_eos=True) == el.models.load(path).generate(prompt, 3, ignore_eos=True)
    model.save(tmp_path / "again.gguf")
    el.models.load(path).save(tmp_path / "wanted.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "wanted.gguf").read_bytes()
