"""Each path through the product kernel. The operands are whole numbers, so every result is exact."""

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import Checked, assert_close, assert_same_bits, check, whole_numbers

RNG = np.random.default_rng(0)
ROWS = (1, 2, 3, 4, 5, 7, 16, 17, 24, 25, 97, 601)
each_precision = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])


def named(dtype="float32", **sizes):
    return el.tensor(whole_numbers(RNG, *sizes.values(), dtype=dtype), tuple(sizes))


def is_packed(weight):
    return weight._value.stored().host_bytes().layout is not None


@pytest.mark.parametrize("shape", [(1, 70, 131), (13, 1601, 67), (590, 19, 300), (70, 130, 8), (9, 200, 3)], ids=str)
@each_precision
def test_either_operand_transposed(shape, dtype):
    m, k, n = shape
    a, b = whole_numbers(RNG, m, k, dtype=dtype), whole_numbers(RNG, k, n, dtype=dtype)
    check(lambda a, b, at, bt: (a @ b, at.T @ b, a @ bt.T, at.T @ bt.T), a, b, a.T.copy(), b.T.copy())


@pytest.mark.parametrize(
    ("left", "right"), [("float64", "float64"), ("bfloat16", "bfloat16"), ("float16", "float32"), ("int32", "int64")]
)
def test_other_dtypes(left, right):
    check(el.matmul, whole_numbers(RNG, 2, 1, 15, 21, dtype=left), whole_numbers(RNG, 3, 21, 37, dtype=right))


@each_precision
def test_every_extent_dynamic(dtype):
    f = Checked(lambda a, b: el.contract(a, b, "k"), dynamic={"m": 700, "k": 2000, "n": 400})
    for m, k, n in [(1, 1, 1), (5, 769, 65), (600, 3, 17), (30, 2000, 1), (7, 64, 400)]:
        f(named(dtype, m=m, k=k), named(dtype, k=k, n=n))


@pytest.mark.parametrize(
    ("rows", "dtype", "sizes"),
    [
        ("float32", "bfloat16", {"n": 333, "k": 801}),
        ("float32", "float32", {"k": 45, "n": 130}),
        ("float32", "float16", {"n": 64, "k": 64}),
        ("bfloat16", "bfloat16", {"k": 1603, "n": 130}),
        ("float64", "bfloat16", {"n": 70, "k": 67}),
    ],
)
def test_a_packed_weight_with_any_number_of_rows(rows, dtype, sizes):
    gate, up, bias = named(dtype, **sizes), named(dtype, **sizes), named(n=sizes["n"])
    original = gate.numpy().copy()

    def layer(x, gate, up, bias):
        return el.maximum(el.contract(x, gate, "k") + bias, el.contract(x, up, "k"))

    f = Checked(layer, dynamic={"m": max(ROWS)})
    for m in ROWS:
        f(named(rows, m=m, k=sizes["k"]), gate, up, bias)
    assert is_packed(gate)
    assert_close(gate, original)


@pytest.mark.parametrize(("rows", "dtype"), [("float32", "bfloat16"), ("bfloat16", "bfloat16"), ("float32", "float16")])
def test_a_packed_weight_serves_its_transpose_a_gather_and_other_programs(rows, dtype):
    table, x = named(dtype, vocab=203, embed=71), named(rows, seq=3, embed=71)
    check(lambda x, table: el.contract(x, table, "embed"), x, table)
    block = table._value.stored().host_bytes()
    check(lambda x, table: el.contract(x, table, "embed"), named(rows, embed=71, seq=9), table)
    check(lambda y, table: el.contract(y, table, "vocab"), named(rows, seq=40, vocab=203), table)
    for part in ({"embed": slice(2, 69)}, {"embed": slice(1, 69)}):
        check(lambda x, table, part=part: el.contract(x[part], table[part], "embed"), x, table)
        check(lambda table, part=part: el.take(table[part], el.tensor([130, 1], ("seq",)), "vocab"), table)
    check(lambda ids, table: el.take(table, ids, "vocab"), el.tensor([202, 0, 64, -1], ("seq",)), table)
    check(lambda x, table: el.contract(x, table[{"vocab": slice(64, 190)}], "embed"), x, table)
    check(lambda x, table: el.contract(x, table[{"vocab": slice(3, None)}], "embed"), x, table)
    check(lambda table: table.sum("embed"), table)
    assert is_packed(table) and table._value.stored().host_bytes() is block
    wanted = table + 1
    assert_close(el.jit(lambda table: table + 1, donate_argnums=0)(table), wanted)


@each_precision
def test_a_row_does_not_depend_on_the_other_rows_or_on_packing(dtype):
    x, w = RNG.standard_normal((100, 1700)).astype(dtype), RNG.standard_normal((1700, 90)).astype(dtype)
    wanted, weight = el.jit(el.matmul)(x, w).numpy(), el.tensor(w, ("k", "n"))
    f = el.jit(lambda x, w: el.contract(x, w, "k"), dynamic={"m": 100})
    for m in (1, 3, 9, 100):
        assert_same_bits(f(el.tensor(x[:m], ("m", "k")), weight), wanted[:m])


def test_widened_bfloat16_operands_keep_their_subnormal_numbers():
    tiny, huge = np.full((8, 8), 2.0**-130, "bfloat16"), np.full((8, 8), 2.0**120, "bfloat16")
    assert check(lambda a, b: a.astype("float32") @ b.astype("float32"), tiny, huge).numpy().min() == 8 * 2.0**-10


@pytest.mark.parametrize("threads", [3, 7])
def test_tasks_that_share_a_panel_cover_each_row_once(threads, monkeypatch):
    monkeypatch.setenv("EINLOOM_THREADS", str(threads))
    f = Checked(lambda x, a, b: x + el.contract(a, b, "k"), dynamic={"m": 700}, donate_argnums=0)
    for m in (65, 331, 700):
        f(named(m=m, n=150), named(m=m, k=900), named(k=900, n=150))


@pytest.mark.parametrize("rows", [1, 7, 40])
@pytest.mark.parametrize("columns", [3, 70])
def test_a_large_term_swamps_only_its_own_chain(rows, columns):
    """As an outlying activation does in a language model's head. In float32, 2**24 + 1 is 2**24."""
    x, w = np.ones((rows, 768), np.float32), np.ones((768, columns), np.float32)
    x[:, 0] = 2**24
    for weight in (w, el.tensor(w)):
        lost = 2**24 + 767 - el.jit(el.matmul)(x, weight).numpy().astype(np.float64)
        assert np.abs(lost).max() < 128


@pytest.mark.parametrize(
    ("rank", "columns", "dtype"), [(8, 96, "float32"), (13, 4160, "float32"), (5, 70, "float32"), (3, 64, "float64")]
)
def test_the_products_of_a_low_rank_layer_and_its_gradient(rank, columns, dtype):
    def products(x, low, factor):
        return low.T @ x, x.T @ low, x @ factor.T

    rng = np.random.default_rng(0)
    arrays = [whole_numbers(rng, *shape, dtype=dtype) for shape in ((50, columns), (50, rank), (rank, columns))]
    check(products, *arrays)


def test_a_shallow_product_beside_one_of_several_blocks():
    rng = np.random.default_rng(0)
    arrays = [whole_numbers(rng, *shape) for shape in ((45, 1700), (1700, 200), (45, 8), (8, 200))]
    check(lambda x, w, low, up: x @ w + low @ up, *arrays)
