"""`el.quantize`, and what a block format in a tensor's type means for views, products, transforms and shards."""

import numpy as np
import pytest

import einloom as el
from einloom._compiler.lowering.kernels import DequantiseKernel, ProductKernel, RoundingKernel
from einloom._compiler.lowering.step_plan import in_order
from einloom._ir.sharding import Sharding
from einloom._transforms.jit import Jitted
from tests.support.compiled import assert_close, assert_same_bits, check

RNG = np.random.default_rng(0)


def normal(**sizes):
    return el.tensor(RNG.standard_normal(tuple(sizes.values()), np.float32), tuple(sizes))


def product(x, w):
    return el.contract(x, w, "k")


def rounded(x):
    """In float64, by the definition in the manual."""
    runs = x.astype(float).reshape(*x.shape[:-1], -1, 32)
    step = np.abs(runs).max(-1, keepdims=True) / 127
    return (np.rint(runs / step) * step).reshape(x.shape)


def kernels_of(function, *arguments, **options):
    call = Jitted(function, **options).call(arguments, {})[1]
    return [step.work for step in in_order(getattr(call, "_call", call).variant.table.plan.steps)]


def count(kernels, kind):
    return sum(isinstance(kernel, kind) for kernel in kernels)


def assert_in_integers(function, *arguments, **options):
    kernels = kernels_of(function, *arguments, **options)
    assert {kernel.in_integers for kernel in kernels if isinstance(kernel, ProductKernel)} == {True}
    assert not count(kernels, DequantiseKernel)


@pytest.fixture
def w():
    return el.quantize(normal(n=96, k=512), "q4_k", axis="k")


def test_it_reports_float32_and_shows_its_format(w):
    assert (w.dtype, w.shape, w.names) == (np.float32, (96, 512), ("n", "k"))
    assert repr(w).startswith("Tensor(float32[n=96, k=512] in q4_k,")
    assert "q4_k" not in repr(w + 0) + repr(el.jit(lambda w: w)(w)) + repr(el.zeros_like(w)) + repr(w.astype("float16"))


def test_a_product_rounds_its_other_operand_eagerly_and_compiled(w):
    x = normal(m=7, k=512)
    wanted = (rounded(x.numpy()) @ w.numpy().T).astype(np.float32)
    assert np.abs(wanted - x.numpy() @ w.numpy().T).max() > 0.1
    assert_close(product(x, w), wanted, 1e-4)
    assert_close(el.jit(product)(x, w), wanted, 1e-4)


PRODUCTS = {
    "weight first": lambda x, w: el.contract(w, x, "k"),
    "transposed": lambda x, w: product(x.transpose("k", "m"), w.transpose("k", "n")),
    "matmul": lambda x, w: x.unnamed() @ w.unnamed().T,
    "matmul, weight first": lambda x, w: w.unnamed() @ x.unnamed().T,
    "vectors": lambda x, w: x.unnamed()[0] @ w.unnamed()[5],
    "einsum": lambda x, w: el.einsum("nk,mk->nm", w, x),
    "dot_general": lambda x, w: el.dot_general(x, w, ([1], [1])),
    "heads": lambda x, w: product(x, w.split_axis("n", heads=3, dim=32).transpose("heads", "k", "dim")),
    "two summed axes": lambda x, w: el.contract(
        x.split_axis("k", a=32, b=16).transpose("b", "m", "a"), w.split_axis("k", a=32, b=16), ("b", "a")
    ),
    "windows": lambda x, w: product(x[:, 256:], el.split(w, 2, "n")[1][3:, 256:]),
    "stop_gradient": lambda x, w: product(x, el.stop_gradient(w).astype("float32")),
    "bfloat16 rows": lambda x, w: product(x.astype("bfloat16"), w),
    "repeated rows": lambda x, w: product(x[0].expand(m=3), w),
    "checkpoint": lambda x, w: el.checkpoint(product)(x, w),
    "vmap of rows": lambda x, w: el.vmap(product, (0, None))(x, w),
    "vmap of weights": lambda x, w: el.vmap(product, (None, 0))(x, w.split_axis("n", experts=2, n=48)),
    "scan": lambda x, w: el.scan(lambda carry, row: (carry, product(row, w)), 0, x)[1],
}


@pytest.mark.parametrize("form", PRODUCTS)
def test_every_way_to_write_a_product_is_in_integers(form, w):
    function, x = PRODUCTS[form], normal(m=5, k=512)
    got = check(function, x, w, tolerance=1e-4)
    assert np.abs(got - function(x, w + 0)).max() > 1e-3
    assert_in_integers(function, x, w)
    assert_in_integers(lambda x: function(x, w), x)


OTHER_USES = {
    "sum": lambda x, w: w.sum("k"),
    "cut blocks": lambda x, w: product(x[:, 32:], w[:, 32:]),
    "every other output": lambda x, w: product(x, w[::-2]),
    "mixed reshape": lambda x, w: x.unnamed()[:, :96] @ w.unnamed().reshape(512, 96).T,
    "float64": lambda x, w: product(x.astype("float64"), w),
    "along the outputs": lambda x, w: el.contract(w, x[:, :96].rename(k="n"), "n"),
    "gather along the blocks": lambda x, w: el.take(w, el.tensor([511, 0], "i"), "k"),
    "gather of a part": lambda x, w: el.take(w[:, 256:], el.tensor([95, 0], "i"), "n"),
    "update": lambda x, w: el.dynamic_update(w, x.rename(m="n"), 3, "n"),
}


@pytest.mark.parametrize("use", OTHER_USES)
def test_any_other_use_gets_the_exact_values(use, w):
    x = normal(m=5, k=512)
    assert_same_bits(OTHER_USES[use](x, w), OTHER_USES[use](x, w + 0))
    check(OTHER_USES[use], x, w, tolerance=1e-4)


def test_a_use_that_cannot_read_blocks_has_a_step_of_its_own_and_spares_the_product(w):
    kernels = kernels_of(lambda x, w: (product(x, w), w[:2].sum(), w[:2].max()), normal(m=5, k=512), w)
    (dequantising,) = [kernel for kernel in kernels if isinstance(kernel, DequantiseKernel)]
    assert dequantising.rows == (2,) and any(getattr(kernel, "in_integers", False) for kernel in kernels)


def test_products_share_their_rounded_rows(w):
    kernels = kernels_of(lambda x, w: (product(x, w[:32]), product(x, w[32:])), normal(m=5, k=512), w)
    assert (count(kernels, RoundingKernel), count(kernels, ProductKernel)) == (1, 2)


def test_a_view_that_no_kernel_reads_is_rounded_all_the_same(w):
    x, stacked = normal(m=5, k=512), w.split_axis("n", layer=3, n=32)
    each = np.stack([product(x, stacked[layer]) for layer in range(3)])
    scanned = check(lambda x, ws: el.scan(lambda c, w: (c, product(x, w)), 0, ws)[1], x, stacked, tolerance=1e-4)
    assert_close(scanned, each, 1e-4)
    spaced = check(lambda x, ws: product(x, ws[:, 0]), x, stacked, tolerance=1e-4)
    assert_close(spaced, each[:, :, 0].T, 1e-4)


def test_eager_views_keep_their_blocks_and_values():
    w = el.quantize(normal(heads=4, embed=6, dim=16, layer=3), "q8_0", axis=("dim", "heads"))
    values = w.numpy()
    el.jit(lambda w: w * 2)(w)  # which moves it into panels
    views = [
        (w.transpose("layer", "dim", "heads", "embed"), values.transpose(3, 2, 0, 1)),
        (w[:, 2:5, 8:], values[:, 2:5, 8:]),
        (
            w[{"layer": 1}].transpose("dim", "heads", "embed").merge_axes(("dim", "heads"), "k"),
            values[..., 1].transpose(2, 0, 1).reshape(64, 6),
        ),
    ]
    for view, wanted in views:
        assert " in q8_0" in repr(view)
        assert_same_bits(view, wanted)
        assert_same_bits(el.jit(lambda w: w * 1)(view), wanted)
    assert " in q8_0" not in repr(w[1:]) + repr(w[:, :, 3:]) + repr(w[:, :0])


def test_derivatives_pass_through_unrounded(w):
    x, y, plain = normal(m=5, k=512), normal(m=5, n=96), w + 0
    gradients = el.grad(lambda x, w: (product(x, w) * y).sum(), (0, 1))
    for got, wanted in zip(check(gradients, x, w, tolerance=1e-4), gradients(x, plain)):
        assert_close(got, wanted, 1e-4)
    tangent = check(lambda x, w: el.jvp(lambda x: product(x, w), (x,), (x,))[1], x, w, tolerance=1e-4)
    assert_close(tangent, product(x, plain), 1e-4)
    assert not count(kernels_of(gradients, x, w), DequantiseKernel)


@pytest.mark.parametrize("axis", ["n", "k"])
@pytest.mark.parametrize("shards", [2, 3, 5])
def test_shards_are_cut_between_blocks(axis, shards):
    x, w = normal(m=5, k=768), el.quantize(normal(n=100, k=768), "q6_k", axis="k")
    for function, arguments in ((product, (x, w)), (lambda x: product(x, w), (x,))):
        assert_close(el.jit(function, shard={axis: shards})(*arguments), product(x, w), 1e-4)
        assert_in_integers(function, *arguments, sharding=Sharding(shards, {axis: 1}))


@pytest.mark.parametrize("dim", [48, 64])
def test_shards_of_an_inner_axis_of_the_blocks_round_the_same_runs(dim):
    x, w = normal(m=5, heads=2, dim=dim), el.quantize(normal(n=9, heads=2, dim=dim), "q8_0", axis=("heads", "dim"))

    def project(x, w):
        return el.contract(x, w, ("heads", "dim"))

    assert_close(el.jit(project, shard={"dim": 3})(x, w), project(x, w), 1e-4)


def test_an_executable_follows_its_program_whatever_its_arguments_are_held_in(w):
    x, plain = normal(m=5, k=512), w + 0
    for example in (w, plain):
        executable = el.compile(el.trace(product, x, example))
        for given in (w, plain):
            assert_close(executable(x, given)[0], product(x, example), 1e-4)


def test_dynamic_outputs_and_donation(w):
    x, copy = normal(m=5, k=512), w[:50]
    assert_close(el.jit(product, dynamic={"n": 100})(x, w), product(x, w), 1e-4)
    assert_same_bits(el.jit(lambda w: w + 1, donate_argnums=0)(copy), w[:50] + 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: el.quantize(normal(k=256), "q4_k_m", "k"), el.Error, "must be one of .*q4_k"),
        (lambda: el.quantize(normal(k=96), "q4_k", "k"), el.ShapeError, "multiple of 256 .* has 96"),
        (lambda: el.quantize(normal(k=256), "q4_k", "embed"), el.ShapeError, "embed"),
        (lambda: el.quantize(normal(n=0, k=256), "q4_k", "k"), el.ShapeError, "empty"),
        (lambda: el.quantize(el.arange(32), "q8_0", 0), TypeError, "not of floats"),
        (lambda: el.quantize(normal(k=256) * np.inf, "q6_k", 0), el.DataError, "not finite"),
        (lambda: el.quantize(normal(k=32) * 1e30, "q8_0", 0), el.DataError, "too large for q8_0"),
        (lambda: el.jit(lambda w: el.quantize(w, "q8_0", 0))(normal(k=32)), el.TraceError, "quantise it first"),
    ],
)
def test_what_cannot_be_quantised_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
