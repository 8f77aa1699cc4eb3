"""`grouped_contract` against NumPy, its errors, and what it compiles to."""

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.runtime import step_table
from einloom._compiler.lowering.kernels import DequantiseKernel, ProductKernel, RoundingKernel, SortKernel
from einloom._ir.builder import decomposition, replay
from einloom._ir.value import types_of
from einloom._ops.grouped import GroupedContract, GroupedOuter
from tests.support.compiled import Checked, assert_close, check, whole_numbers
from tests.support.experts import block_stack, by_expert, float_stack, uneven_groups, with_both_gradients
from tests.support.pages import apply
from tests.support.quantised import lossless

RNG = np.random.default_rng(0)


@pytest.fixture
def planned(monkeypatch):
    """The kernel of every step that is compiled."""
    kernels, build = [], step_table.StepTable._build_table

    def noting(table):
        kernels.extend(step.work for step in table.plan.steps)
        build(table)

    monkeypatch.setattr(step_table.StepTable, "_build_table", noting)
    return lambda kind: [kernel for kernel in kernels if isinstance(kernel, kind)]


def test_each_row_takes_its_own_matrix_and_a_negative_group_gives_zeros():
    x, w = whole_numbers(RNG, 4, 2, 5), whole_numbers(RNG, 5, 3, 6, 2)
    groups = RNG.integers(-3, 3, (2, 4, 3)).astype(np.int32)
    operands = el.tensor(x, ("seq", "batch", "k")), el.tensor(w, ("k", "mix", "a", "b"))
    got = check(lambda *own: el.grouped_contract(*own, "k", "mix"), *operands, el.tensor(groups, ("batch", "seq", "c")))
    assert got.names == ("batch", "seq", "c", "a", "b")
    assert_close(got, np.einsum("sbk,kbscxy->bscxy", x, w[:, groups]) * (groups >= 0)[..., None, None])


def test_a_quantised_stack_rounds_rows_as_contract_does():
    x = el.tensor(RNG.standard_normal((3, 64), np.float32), ("m", "k"))
    stack = el.quantize(el.tensor(RNG.standard_normal((4, 64, 5), np.float32), ("expert", "k", "n")), "q8_0", "k")
    assert_close(by_expert(x, stack, el.tensor([2, 2, 2], "m")), el.contract(x, stack[2], "k"), 1e-5)


@pytest.mark.parametrize("transform", [lambda f: f, el.jit])
def test_a_group_that_is_too_large_is_an_index_error(transform):
    with pytest.raises(IndexError, match='3 is out of range for a group along the axis "expert"'):
        transform(by_expert)(lossless(RNG, 2, 32), float_stack(RNG, 3, 4, 32), el.tensor([0, 3], "m"))


@pytest.mark.parametrize(
    ("x", "w", "groups", "message"),
    [
        ({"m": 2, "k": 4}, {"expert": 3, "n": 5}, {"m": 2}, 'no axis "k" to pair'),
        ({"m": 2, "k": 4}, {"mix": 3, "k": 4}, {"m": 2}, "expert"),
        ({"m": 2, "k": 4}, {"expert": 3, "k": 5}, {"m": 2}, '"k"'),
        ({"m": 2, "k": 4}, {"expert": 3, "k": 4}, {"m": 1}, '"m"'),
        ({"m": 2, "k": 4}, {"expert": 3, "k": 4}, {"seq": 2}, "neither summed nor in"),
        ({"m": 2, "k": 4}, {"expert": 3, "k": 4, "m": 2}, {"m": 2}, 'both have the axis "m"'),
    ],
)
def test_axes_that_do_not_fit_are_named(x, w, groups, message):
    def zeros(sizes, dtype):
        return el.tensor(np.zeros(tuple(sizes.values()), dtype), tuple(sizes))

    with pytest.raises(el.ShapeError, match=message):
        by_expert(zeros(x, "float32"), zeros(w, "float32"), zeros(groups, "int64"))


@pytest.mark.parametrize(("m", "experts", "n", "k"), [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)])
def test_empty_axes(m, experts, n, k):
    x, cotangent = el.tensor(whole_numbers(RNG, m, k), ("m", "k")), el.tensor(whole_numbers(RNG, m, n), ("m", "n"))
    check(with_both_gradients, x, float_stack(RNG, experts, n, k), el.tensor(np.full(m, experts - 1), "m"), cotangent)


@pytest.mark.parametrize("groups", [[1, -1], [1, -1, 0, 1, 3, 0]])
def test_the_decompositions_for_accelerators_keep_an_infinity_to_its_own_group(groups):
    rows, matrices = whole_numbers(RNG, len(groups), 4), whole_numbers(RNG, 3, 5, 4)
    rows[1], matrices[2] = np.inf, np.inf
    for primitive, other in ((GroupedContract((2,), rows.dtype), matrices), (GroupedOuter(3, rows.dtype), rows)):
        values = [el.tensor(x)._value for x in (rows, other, np.array(groups))]
        (got,) = replay(decomposition(primitive, types_of(values)), values)
        assert np.isfinite(el.Tensor(got).numpy()).all()
        assert_close(el.Tensor(got), apply(primitive, rows, other, np.array(groups)))


def test_a_layer_sorts_once_rounds_each_token_once_and_never_dequantises(planned):
    def layer(x, both, down, groups):
        gate, up = [by_expert(x, both.split_axis("n", half=2, n=32)[{"half": half}], groups) for half in range(2)]
        return by_expert((el.nn.silu(gate) * up).rename(n="k"), down, groups).sum()

    stacks = block_stack(RNG, "q4_0", 4, 64, 64), block_stack(RNG, "q8_0", 4, 64, 32)
    arguments = lossless(RNG, 5, 64), *stacks, uneven_groups(RNG, 5, 2, 4)
    el.jit(layer)(*arguments)
    assert [len(kernel.products) for kernel in planned(ProductKernel)] == [2, 1]
    assert [kernel.rows for kernel in planned(RoundingKernel)] == [(5,), (5, 2)]
    assert len(planned(SortKernel)) == 1
    el.jit(el.grad(layer))(*arguments)
    assert not planned(DequantiseKernel)


@pytest.mark.parametrize("axis", ["expert", "n", "k"])
@pytest.mark.parametrize("format_", ["q4_0", None])
def test_each_axis_of_a_stack_can_be_sharded(format_, axis, planned):
    stack = block_stack(RNG, format_, 4, 48, 128) if format_ else float_stack(RNG, 4, 48, 128)
    arguments = lossless(RNG, 9, 128), stack, uneven_groups(RNG, 9, 2, 4)
    assert_close(el.jit(by_expert, shard={axis: 2})(*arguments), by_expert(*arguments))
    for kernel in planned(ProductKernel):
        sizes = {"expert": kernel.batch[0], "n": kernel.n, "k": kernel.products[0].k}
        assert sizes == {**stack.sizes, axis: stack.sizes[axis] // 2}
    assert sum(len(kernel.products) for kernel in planned(ProductKernel)) == 2 and not planned(DequantiseKernel)


def test_one_group_for_one_row_and_a_dynamic_number_of_matrices():
    f = Checked(by_expert, dynamic={"expert": 9})
    for experts in (1, 4):
        f(el.tensor(whole_numbers(RNG, 70), "k"), float_stack(RNG, experts, 64, 70), el.tensor(experts - 1))


@pytest.mark.parametrize("mapped", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
def test_vmap_over_any_operand_keeps_the_blocks(mapped, planned):
    x = lossless(RNG, 6, 32).split_axis("m", b=2, m=3)
    stack = block_stack(RNG, "q4_0", 6, 5, 32).split_axis("expert", b=2, expert=3)
    operands = x, stack, uneven_groups(RNG, 6, 2, 3).split_axis("m", b=2, m=3)
    got = check(el.vmap(by_expert, mapped), *[x if axis == 0 else x[0] for x, axis in zip(operands, mapped)])
    assert_close(got[1], by_expert(*[x[int(axis == 0)] for x, axis in zip(operands, mapped)]))
    assert not planned(DequantiseKernel)
