"""A GPU's own kernels for products of floats: few rows of 16-bit weights, and the grouped product."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import einloom as el
from einloom._backends.cuda.kernels import gemms
from einloom._ops.grouped import GroupedOuter
from einloom._selftest.samples.grouped import in_one_chain
from einloom._selftest.samples.pages import apply
from tests.support.compiled import whole_numbers
from tests.support.quantised import lossless, product, random_blocks

pytestmark = pytest.mark.parametrize("device", ["cuda:0"], indirect=True)
RNG = np.random.default_rng(0)


def numbers(names, *shape, dtype="float32"):
    """Whole ones, so that the order of a sum changes nothing."""
    return el.tensor(whole_numbers(RNG, *shape), names.split()).astype(dtype)


def awkward_rows(count, depth, dtype="float32"):
    x = whole_numbers(RNG, count, depth)
    x[1:2, -1], x[2:3, 0] = np.nan, np.inf
    return el.tensor(x, ("m", "k")).astype(dtype)


def assert_agrees(device, function, *arguments, **dynamic):
    compiled = el.jit(function, device=device, dynamic=dynamic)
    assert_array_equal(compiled(*arguments), function(*arguments))


@pytest.mark.parametrize(
    ("names", "shape", "dtype", "rows"),
    [
        ("n k", (7, 1064), "bfloat16", (1, 3, 11)),  # packets along the depth
        ("n k", (7, 35), "float16", (3,)),  # which an odd depth rules out
        ("k n", (133, 24), "float16", (1, 11)),  # packets along the columns
        ("k n", (5, 4104), "bfloat16", (3,)),  # in wider strips
        ("k n", (37, 19), "bfloat16", (3,)),
    ],
)
def test_few_rows_read_a_narrow_weight_in_place(device, names, shape, dtype, rows):
    weight = numbers(names, *shape, dtype=dtype)
    for count in rows:
        assert_agrees(device, product, awkward_rows(count, weight.sizes["k"]), weight, m=64)


def test_several_products_in_either_order_share_an_epilogue(device):
    def gated(x, gate, up, bias):
        return (el.maximum(product(x, gate), 0) * product(x, up) + bias).astype("float16")

    weights = numbers("n k", 12, 16, dtype="bfloat16"), numbers("k n", 16, 12, dtype="bfloat16")
    assert_agrees(device, el.with_precision(gated, "bfloat16"), awkward_rows(2, 16), *weights, numbers("n", 12))


def test_a_weight_on_the_left_and_one_that_starts_off_a_packet(device):
    weight, x = numbers("b n k", 2, 70, 24, dtype="bfloat16").unnamed(), numbers("k m", 16, 3).unnamed()
    assert_agrees(device, lambda w, x: w[:, :, 3:19] @ x + el.arange(3), weight, x)


def test_many_rows_widen_a_bounded_tile_at_a_time(device, monkeypatch):
    monkeypatch.setattr(gemms, "_TILE_BYTES", 1)
    weight, x = numbers("n k", 1100, 24, dtype="bfloat16"), awkward_rows(33, 24)
    for function in (product, lambda x, w: product(w, x)):
        assert_agrees(device, function, x, weight)
        assert el.compile(el.trace(function, x, weight), device).arena_bytes <= 256 * 24 * 4


def by_expert(x, stack, groups):
    return el.grouped_contract(x, stack, groups, "k")


def choices(count, experts):
    """Uneven, with an expert that none has chosen, and a row that has chosen none."""
    groups = RNG.integers(1, experts, (count, 2))
    groups[::2, 0], groups[-1, -1] = 1, -1
    return el.tensor(groups, ("m", "choice"))


@pytest.mark.parametrize(
    ("names", "shape", "dtype", "rows"),
    [
        ("expert n k", (9, 67, 40), "bfloat16", (1, 4, 30, 110)),
        ("expert k n", (3, 33, 12), "float32", (2, 110)),
        ("expert k n", (3, 33, 5), "float64", (2, 30)),
    ],
)
def test_grouped_rows_read_only_their_matrices(device, names, shape, dtype, rows):
    stack = whole_numbers(RNG, *shape)
    stack[0] = np.nan
    stack = el.tensor(stack, names.split()).astype(dtype)
    for count in rows:
        assert_agrees(device, by_expert, awkward_rows(count, stack.sizes["k"]), stack, choices(count, shape[0]), m=128)


@pytest.mark.parametrize(("names", "shape"), [("expert n k", (2, 67, 40)), ("expert k n", (2, 35, 20))])
def test_many_grouped_rows_in_16_bits(device, names, shape):
    stack, rounding = numbers(names, *shape, dtype="bfloat16"), el.with_precision(by_expert, "bfloat16")
    assert_agrees(device, rounding, awkward_rows(110, stack.sizes["k"]), stack, choices(110, 2))


def test_no_rows_no_matrices_and_no_depth(device):
    compiled = el.jit(by_expert, device=device, dynamic={"m": 8, "expert": 4, "k": 8})
    for rows, experts, depth in ((0, 2, 3), (1, 0, 3), (1, 2, 0)):
        groups = el.tensor(np.full(rows, experts - 1), ("m",))
        arguments = numbers("m k", rows, depth), numbers("expert k n", experts, depth, 3), groups
        assert_array_equal(compiled(*arguments), np.zeros((rows, 3)))


def test_quantised_experts_and_their_gradient(device):
    stack = random_blocks(RNG, "q5_1", 3 * 6, 96).split_axis("n", expert=3, out=6)

    def gradient(x, stack, groups):
        return el.grad(lambda x: by_expert(x, stack, groups).sum())(x)

    for count in (3, 70):
        x = lossless(RNG, count, 96).numpy().copy()
        x[1, 40] = np.inf
        x, groups = el.tensor(x, ("m", "k")), choices(count, 3)
        assert_agrees(device, lambda *given: by_expert(*given) + 1, x, stack, groups, m=128)
    assert_agrees(device, gradient, x, stack, groups)


def test_each_group_sums_the_outer_products_of_its_own_rows(device):
    def outer(a, b, groups):
        return apply(GroupedOuter(4, np.dtype("float32")), a, b, groups)

    for count in (1, 150):
        groups = choices(count, 4).sum("choice") % 6 - 1
        assert_agrees(device, outer, awkward_rows(count, 66), numbers("m n", count, 3, dtype="float16"), groups, m=256)


def test_adapters_and_experts_replay_as_one_graph(device, emulator):
    arguments = numbers("m k", 5, 16), numbers("adapter k n", 2, 16, 8), el.tensor([1, -1, 0, 7, 1], ("m",))
    bound = el.compile(el.trace(in_one_chain, *arguments), device).bind(*[x.to(device) for x in arguments])
    bound.run(), bound.run()
    before = emulator.calls.copy()
    bound.run()
    assert {name for name in emulator.calls - before if not name.startswith("cuCtx")} == {"cuGraphLaunch"}
    assert_array_equal(bound.outputs[0], in_one_chain(*arguments))
