"""Attention over pages: right, and the same bits in any company."""

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._ops.paged import PAGE
from tests.support.compiled import assert_close, assert_same_bits, check, whole_numbers
from tests.support.pages import paged_attention, random_pages, write_pages

RNG = np.random.default_rng(0)
LENGTHS = [300, 1, 128, 129, 45]


def compiled_attention(heads, group, dim, dtype):
    """Gives queries for every position of every sequence, and a function from (owner, position) pairs to results."""
    pages = random_pages(RNG, LENGTHS, heads, dim, dtype)
    queries = RNG.standard_normal((len(LENGTHS), max(LENGTHS), heads, group, dim), np.float32)
    f = el.jit(paged_attention, dynamic={"seq": 700})

    def attend(pairs):
        owners, positions = np.array(pairs).T
        q = el.tensor(queries[owners, positions], ("seq", "heads", "group", "dim"))
        return f(q, *pages, el.tensor(owners, "seq"), el.tensor(positions + 1, "seq")).numpy()

    return pages, queries, attend


@pytest.mark.parametrize(
    ("heads", "group", "dim", "dtype"),
    [(2, 1, 64, "float16"), (1, 3, 16, "float32"), (2, 4, 86, "bfloat16"), (1, 7, 6, "float32")],
)
def test_a_row_of_paged_attention_has_the_same_bits_in_any_company(heads, group, dim, dtype):
    pages, queries, attend = compiled_attention(heads, group, dim, dtype)
    every = [(owner, position) for owner, length in enumerate(LENGTHS) for position in range(length)]
    together, (owners, positions) = attend(every), np.array(every).T
    assert_close(together, paged_attention(queries[owners, positions], *pages, owners, positions + 1), 2e-5)

    runs = [range(start, start + count) for count in (1, 2, 5, 7, 32, 33) for start in (0, 125, 290, 426, 555)]
    for chosen in (*runs, RNG.permutation(len(every))[:20], RNG.permutation(len(every))[:90]):
        assert_same_bits(attend([every[row] for row in chosen]), together[chosen])


def test_paged_attention_agrees_with_attention_over_whole_keys():
    keys, values, tables = random_pages(RNG, [150], 2, 8)
    q = RNG.standard_normal((150, 2, 3, 8), np.float32)
    got = el.jit(paged_attention)(q, keys, values, tables, np.zeros(150, int), np.arange(1, 151))
    k = keys[tables[0]].transpose(1, 0, 3, 2).reshape(2, -1, 8)[:, :150]
    v = values[tables[0]].transpose(1, 0, 2, 3).reshape(2, -1, 8)[:, :150]
    wanted = el.nn.attention(q.reshape(150, 6, 8).swapaxes(0, 1), k, v, causal=True, scale=0.3)
    assert_close(got.reshape(150, 6, 8), wanted.numpy().swapaxes(0, 1), 1e-5)


def test_a_later_token_that_is_not_finite_leaves_earlier_rows_of_paged_attention_alone():
    keys, values, tables = random_pages(RNG, [20], 1, 16)
    others = tables, np.zeros(6, int), np.arange(15, 21)
    f, q = el.jit(paged_attention), RNG.standard_normal((6, 1, 1, 16), np.float32)
    wanted = f(q, keys, values, *others).numpy()
    values[tables[0, 1], 0, 18 - PAGE] = np.nan
    got = f(q, keys, values, *others).numpy()
    assert_same_bits(got[:4], wanted[:4])
    assert np.isnan(got[4:]).all()


def test_threads_change_no_bit_of_paged_attention():
    operands = RNG.standard_normal((40, 3, 2, 32), np.float32), *random_pages(RNG, [900], 3, 32), np.zeros(40, int)
    results = []
    for threads in (1, 2, 5):
        with CPU.using_threads(threads):
            f = el.jit(lambda *given: paged_attention(*given))
            q, *pages, owners = operands
            results.append([f(q[:n], *pages, owners[:n], np.arange(861, 861 + n)).numpy() for n in (3, 40)])
    for few, many in results:
        assert_same_bits(many, results[0][1])
        assert_same_bits(few, many[:3])


@pytest.mark.parametrize("tokens", [2, 40])
def test_no_index_leads_paged_attention_outside_its_operands(tokens):
    keys, values = RNG.standard_normal((2, 3, 1, PAGE, PAGE), np.float32)
    q, wild = RNG.standard_normal((tokens, 1, 2, PAGE), np.float32), np.resize([-(2**40), 2**40], tokens)
    got = el.jit(paged_attention)(q, keys, values, np.array([[-5, 9], [7, 1]]), wild, wild)
    tame = np.array([[0, 2], [2, 1]]), wild.clip(0, 1), wild.clip(0, 2 * PAGE)
    assert_close(got, paged_attention(q, keys, values, *tame), 1e-5)


@pytest.mark.parametrize("transposed", [False, True])
def test_writing_pages(transposed):
    store, entries = whole_numbers(RNG, 4, 2, PAGE, 5), whole_numbers(RNG, 3, 2, 5)
    pages, slots, wanted = np.array([3, 0, 3]), np.array([15, 2, 0]), store.copy()
    wanted[pages, :, slots] = entries
    if transposed:
        store, wanted = (np.ascontiguousarray(x.swapaxes(2, 3)) for x in (store, wanted))
    assert_close(check(lambda *given: write_pages(*given, transposed=transposed), store, pages, slots, entries), wanted)
