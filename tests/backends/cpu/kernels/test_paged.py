"""Attention over pages: right, and the same bits in any company."""

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._ops.paged import PAGE
from tests.support.compiled import assert_close, assert_same_bits, check, whole_numbers
from tests.support.pages import paged_attention, random_pages, write_pages
from tests.support.random_kernels import check_paged_attention

RNG = np.random.default_rng(0)
LENGTHS = [300, 1, 128, 129, 45]


def compiled_attention(heads, group, dim, dtype, *sinks, **options):
    """Gives queries for every position of every sequence, and a function from (owner, position) pairs to results."""
    pages = random_pages(RNG, LENGTHS, heads, dim, dtype)
    queries = RNG.standard_normal((len(LENGTHS), max(LENGTHS), heads, group, dim), np.float32)
    f = el.jit(lambda *given: paged_attention(*given, *sinks, **options), dynamic={"seq": 700})

    def attend(pairs, pages=pages):
        owners, positions = np.array(pairs).T
        q = el.tensor(queries[owners, positions], ("seq", "heads", "group", "dim"))
        return f(q, *pages, el.tensor(owners, "seq"), el.tensor(positions + 1, "seq")).numpy()

    return pages, queries, attend


@pytest.mark.parametrize(
    ("heads", "group", "dim", "dtype", "options"),
    [
        (2, 1, 64, "float16", {}),
        (1, 3, 16, "float32", {}),
        (2, 4, 86, "bfloat16", {}),
        (1, 7, 6, "float32", {}),
        (1, 1, 96, "float32", {"window": 3, "sinks": True}),
        (1, 4, 256, "float16", {"window": 130, "scale": 1 / 16}),
        (2, 8, 24, "float32", {"window": 40, "softcap": 1.5, "sinks": True}),
    ],
)
def test_a_row_of_paged_attention_has_the_same_bits_in_any_company(heads, group, dim, dtype, options):
    options = dict(options)
    sinks = [RNG.standard_normal((heads, group), np.float32)] if options.pop("sinks", False) else []
    pages, queries, attend = compiled_attention(heads, group, dim, dtype, *sinks, **options)
    every = [(owner, position) for owner, length in enumerate(LENGTHS) for position in range(length)]
    together, (owners, positions) = attend(every), np.array(every).T
    wanted = paged_attention(queries[owners, positions], *pages, owners, positions + 1, *sinks, **options)
    assert_close(together, wanted, 2e-5)

    runs = [range(start, start + count) for count in (1, 2, 5, 7, 32, 33) for start in (0, 125, 290, 426, 555)]
    for chosen in (*runs, RNG.permutation(len(every))[:20], RNG.permutation(len(every))[:90]):
        assert_same_bits(attend([every[row] for row in chosen]), together[chosen])


@pytest.mark.parametrize("options", [{}, {"window": 20, "softcap": 0.9}])
def test_paged_attention_agrees_with_attention_over_whole_keys(options):
    keys, values, tables = random_pages(RNG, [150], 2, 8)
    q, sinks = RNG.standard_normal((150, 2, 3, 8), np.float32), RNG.standard_normal((2, 3), np.float32)
    operands = q, keys, values, tables, np.zeros(150, int), np.arange(1, 151), *([sinks] if options else [])
    got = el.jit(lambda *given: paged_attention(*given, **options))(*operands)
    k = keys[tables[0]].transpose(1, 0, 3, 2).reshape(2, -1, 8)[:, :150]
    v = values[tables[0]].transpose(1, 0, 2, 3).reshape(2, -1, 8)[:, :150]
    q, sinks = q.reshape(150, 6, 8).swapaxes(0, 1), sinks.reshape(6) if options else None
    wanted = el.nn.attention(q, k, v, causal=True, scale=0.3, sinks=sinks, **options)
    assert_close(got.reshape(150, 6, 8), wanted.numpy().swapaxes(0, 1), 1e-5)


@pytest.mark.parametrize("window", [1, 129])
def test_nothing_leaks_from_behind_the_window(window):
    (keys, values, tables), queries, attend = compiled_attention(1, 2, 16, "float32", window=window)
    for positions in ([299], [143, 144], [255, 256, 257], range(250, 290), [20, 299]):
        pairs = [(0, position) for position in positions]
        seen = {key for position in positions for key in range(position - window + 1, position + 1)}
        freed = np.array([key for key in range(LENGTHS[0]) if key not in seen])
        spoilt = keys.copy(), values.copy(), tables.copy()
        spoilt[0][tables[0, freed // PAGE], :, :, freed % PAGE] = np.nan
        spoilt[1][tables[0, freed // PAGE], :, freed % PAGE] = np.nan
        spoilt[2][0, : max(min(seen), 0) // PAGE] = tables[1, -1]  # a page that is all NaN
        wanted = attend(pairs)
        assert np.isfinite(wanted).all()
        assert_same_bits(attend(pairs, spoilt), wanted)
        indices = np.zeros(len(pairs), int), np.array(positions) + 1
        assert_close(paged_attention(queries[0, positions], *spoilt, *indices, window=window), wanted, 1e-5)


def test_a_key_that_is_not_finite_leaves_alone_the_rows_whose_windows_have_passed_it():
    (keys, values, tables), _, attend = compiled_attention(1, 1, 16, "float32", window=4)
    pairs = [(0, position) for position in range(124, 136)]
    wanted = attend(pairs)
    values[tables[0, 126 // PAGE], 0, 126 % PAGE] = np.nan
    got, sees_it = attend(pairs, (keys, values, tables)), np.isin(np.arange(124, 136), range(126, 130))
    assert_same_bits(got[~sees_it], wanted[~sees_it])
    assert np.isnan(got[sees_it]).all()


def test_few_tokens_with_a_window_far_into_a_long_table():
    """Their parts are numbered from the window's first, or the room for partial results would not do."""
    keys, values = RNG.standard_normal((2, 9, 1, PAGE, PAGE), np.float32)
    tables, limits = RNG.integers(9, size=(1, 4000)), np.arange(63_969, 64_001)
    q, owners = RNG.standard_normal((32, 1, 2, PAGE), np.float32), np.zeros(32, int)
    got = el.jit(lambda *given: paged_attention(*given, window=200))(q, keys, values, tables, owners, limits)
    near = tables[:, -16:], owners, limits - (4000 - 16) * PAGE
    assert_close(got, paged_attention(q, keys, values, *near, window=200), 1e-5)


def test_a_later_token_that_is_not_finite_leaves_earlier_rows_of_paged_attention_alone():
    keys, values, tables = random_pages(RNG, [20], 1, 16)
    others = tables, np.zeros(6, int), np.arange(15, 21)
    f, q = el.jit(paged_attention), RNG.standard_normal((6, 1, 1, 16), np.float32)
    wanted = f(q, keys, values, *others).numpy()
    values[tables[0, 1], 0, 18 - PAGE] = np.nan
    got = f(q, keys, values, *others).numpy()
    assert_same_bits(got[:4], wanted[:4])
    assert np.isnan(got[4:]).all()


@pytest.mark.parametrize("seed", range(2))
def test_paged_attention_of_seeded_sizes(seed):
    check_paged_attention(np.random.default_rng(seed))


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


@pytest.mark.parametrize(("tokens", "window"), [(2, None), (40, None), (2, 5), (40, 5)])
def test_no_index_leads_paged_attention_outside_its_operands(tokens, window):
    keys, values = RNG.standard_normal((2, 3, 1, PAGE, PAGE), np.float32)
    q, wild = RNG.standard_normal((tokens, 1, 2, PAGE), np.float32), np.resize([-(2**40), 2**40], tokens)
    f = el.jit(lambda *given: paged_attention(*given, window=window))
    got = f(q, keys, values, np.array([[-5, 9], [7, 1]]), wild, wild)
    tame = np.array([[0, 2], [2, 1]]), wild.clip(0, 1), wild.clip(0, 2 * PAGE)
    assert_close(got, paged_attention(q, keys, values, *tame, window=window), 1e-5)


@pytest.mark.parametrize("transposed", [False, True])
def test_writing_pages(transposed):
    store, entries = whole_numbers(RNG, 4, 2, PAGE, 5), whole_numbers(RNG, 3, 2, 5)
    pages, slots, wanted = np.array([3, 0, 3]), np.array([15, 2, 0]), store.copy()
    wanted[pages, :, slots] = entries
    if transposed:
        store, wanted = (np.ascontiguousarray(x.swapaxes(2, 3)) for x in (store, wanted))
    assert_close(check(lambda *given: write_pages(*given, transposed=transposed), store, pages, slots, entries), wanted)
