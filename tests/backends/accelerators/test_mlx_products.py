"""Quantised and grouped products on MLX: their values, and that they take MLX's kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._storage.block_table import FORMATS
from tests.support.checkpoints import random_ids
from tests.support.compiled import whole_numbers
from tests.support.experts import block_stack, by_expert, float_stack, uneven_groups, with_both_gradients
from tests.support.quantised import format_of, in_blocks, product, random_blocks, random_rows, write_model_in_blocks

mx = pytest.importorskip("mlx.core")
BITS_PER_WEIGHT = {"q4_0": 6.5, "q4_k": 6.5, "q6_k": 10.5625, "q8_0": 10.5, "mxfp4": 4.25}


class Spy:
    def __init__(self, monkeypatch):
        self.called, self.most_unpacked = set(), 0
        for name in ("quantized_matmul", "gather_qmm", "gather_mm", "segmented_mm", "dequantize"):
            monkeypatch.setattr(mx, name, self._noting(name, getattr(mx, name)))

    def _noting(self, name, function):
        def noted(*arguments, **options):
            self.called.add(name)
            if name == "dequantize":
                self.most_unpacked = max(self.most_unpacked, len(arguments[0]))
            return function(*arguments, **options)

        return noted


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)


def rows_of(rng, **sizes):
    return el.tensor(rng.standard_normal(tuple(sizes.values()), np.float32), tuple(sizes))


def check(function, *arguments):
    got = el.jit(function)(*[x.to("mlx") for x in arguments])
    for own, wanted in zip(el.tree.flatten(got)[0], el.tree.flatten(function(*arguments))[0], strict=True):
        assert own.names == wanted.names
        assert_allclose(own, wanted, rtol=0, atol=1e-5 * np.abs(wanted.numpy()).max())


@pytest.mark.parametrize("format_", FORMATS)
def test_each_format_is_held_exactly(format_):
    rng, layout = np.random.default_rng(0), FORMATS[format_]
    rows = random_rows(rng, format_, 8, 512)
    for start in set() if layout.scale_is_exponent else {layout.scale, layout.minimum} - {None}:
        rows[..., start : start + 2] = rng.integers(0, 0x7C00, (*rows.shape[:2], 1), np.uint16).view(np.uint8)
    here, before = in_blocks(rows, format_), el.memory_stats("mlx").bytes
    there = here.to("mlx")
    if format_ in BITS_PER_WEIGHT:
        assert 8 * (el.memory_stats("mlx").bytes - before) == BITS_PER_WEIGHT[format_] * here.size
    assert format_of(there) == format_
    assert_array_equal(there.to("cpu")._value.stored().rows(), rows)
    assert_array_equal(-there, -here)


@pytest.mark.parametrize("format_", FORMATS)
def test_products_and_their_gradients_read_the_blocks(spy, format_):
    def with_gradient(x, w, cotangent):
        y, pull_back = el.vjp(lambda x: product(x, w), x)
        return y, pull_back(cotangent)

    rng = np.random.default_rng(0)
    check(with_gradient, rows_of(rng, m=3, k=256), random_blocks(rng, format_, 64, 256), rows_of(rng, m=3, n=64))
    assert spy.called == {"quantized_matmul"}


@pytest.mark.parametrize("format_", ["q5_0", "q6_k", "mxfp4"])
def test_views_stay_packed_and_a_lookup_unpacks_only_its_rows(spy, format_):
    def views(x, w, ids):
        heads = w.split_axis("n", head=3, dim=4).transpose("dim", "k", "head")
        return product(x, heads), product(x, w[1::2]), product(x[:, 256:], w[:, 256:]), w[ids], heads[ids[0, 1]]

    rng = np.random.default_rng(0)
    ids = el.tensor([[11, 0], [-2, 11]], ("batch", "seq"))
    check(views, rows_of(rng, m=2, k=512), random_blocks(rng, format_, 12, 512), ids)
    assert spy.most_unpacked == 4


def test_what_no_kernel_reads_is_unpacked():
    def others(x, y, w, ids):
        by_head = el.contract(x.split_axis("m", head=2, m=1), w.split_axis("n", head=2, n=5), "k")
        return el.contract(y, w, "n"), w[:, 3:40], w[:, ids], w.reshape(-1), by_head, el.einsum("nk,jk->nj", w, w)

    rng = np.random.default_rng(0)
    check(others, rows_of(rng, m=2, k=64), rows_of(rng, m=2, n=10), random_blocks(rng, "q4_1", 10, 64), el.arange(3))


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize(("dtype", "outputs_first"), [("float32", True), ("bfloat16", False)])
def test_grouped_products_and_their_gradients(spy, tokens, dtype, outputs_first):
    rng = np.random.default_rng(0)
    x = el.tensor(whole_numbers(rng, tokens, 7), ("m", "k"))
    cotangent = el.tensor(whole_numbers(rng, tokens, 2, 5), ("m", "choice", "n"))
    stack = float_stack(rng, 6, 5, 7, dtype, outputs_first)
    check(with_both_gradients, x, stack, uneven_groups(rng, tokens, 2, 6), cotangent)
    gathers_first = (tokens, dtype) == (1, "bfloat16")
    assert spy.called == ({"segmented_mm"} if gathers_first else {"segmented_mm", "gather_mm"})


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("format_", ["q4_k", "q6_k", "mxfp4"])
def test_quantised_experts_and_their_gradient_read_the_blocks(spy, format_, tokens):
    def with_gradient(x, w, groups, cotangent):
        y, pull_back = el.vjp(lambda x: by_expert(x, w, groups), x)
        return y, pull_back(cotangent)

    rng = np.random.default_rng(0)
    stack, groups = block_stack(rng, format_, 3, 64, 256, tokens == 1), uneven_groups(rng, tokens, 2, 3)
    check(with_gradient, rows_of(rng, m=tokens, k=256), stack, groups, rows_of(rng, m=tokens, choice=2, n=64))
    assert spy.called == {"gather_qmm"}


def test_a_model_from_a_file_unpacks_only_the_embeddings_of_its_tokens(spy, tmp_path):
    path, prompts = write_model_in_blocks(tmp_path, "q4_1"), [random_ids(5), random_ids(2)]
    assert el.models.load(path, device="mlx").generate(prompts, 4) == el.models.load(path).generate(prompts, 4)
    assert "quantized_matmul" in spy.called and spy.most_unpacked == 7
