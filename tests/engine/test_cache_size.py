"""How a cache's bytes are divided among pages, windows and slots."""

import re
from random import Random

import pytest

import einloom as el
from einloom._engine.cache_size import CacheSize, size_cache
from einloom._engine.kinds import FULL_PAGES, RecurrentSlots, WindowPages

MIB, GIB = 1 << 20, 1 << 30
WINDOW, SLOTS = WindowPages(512), RecurrentSlots(262_144)
LIKE_GEMMA = {FULL_PAGES: 4 * 32_768, WINDOW: 22 * 32_768}
LIKE_QWEN = {FULL_PAGES: 6 * 65_536, SLOTS: 19 * MIB}


def test_by_default_a_full_context_fits_but_old_prefixes_keep_to_four_gibibytes():
    assert size_cache(None, {FULL_PAGES: 2 * MIB}, 131_072) == CacheSize({FULL_PAGES: (8192, 2048)}, 131_072)
    assert size_cache(None, {FULL_PAGES: MIB}, 2048) == CacheSize({FULL_PAGES: (1024, 1024)}, 2048)
    size = size_cache(None, LIKE_QWEN, 262_144)
    assert size.longest == 262_144 and size.pools[SLOTS].total >= 96
    assert sum(LIKE_QWEN[kind] * pool.kept for kind, pool in size.pools.items()) <= 4 * GIB


def test_windows_make_room_for_a_far_longer_context():
    without = {FULL_PAGES: sum(LIKE_GEMMA.values())}
    assert [size_cache(256 * MIB, sizes, 32_768).longest for sizes in (without, LIKE_GEMMA)] == [5040, 24_576]
    assert size_cache(64 * MIB, {FULL_PAGES: 0, WINDOW: 26 * 32_768}, 32_768).longest == 32_768


def test_a_context_that_does_not_fit_still_leaves_slots_for_a_batch():
    size = size_cache(GIB, LIKE_QWEN, 262_144)
    assert (size.longest, size.pools[SLOTS].total) == (32_768, 13)


@pytest.mark.parametrize("seed", range(40))
def test_the_pools_keep_to_the_bytes_and_hold_the_longest_sequence_and_errors_give_true_figures(seed):
    random = Random(seed)
    others = random.sample([WINDOW, WindowPages(1), WindowPages(40), SLOTS, RecurrentSlots(9, True)], seed % 3 + 1)
    sizes = {FULL_PAGES: random.choice([0, 512, 99_999])} | {kind: random.choice([512, 7777, MIB]) for kind in others}
    context = random.choice([40, 1200, 131_072])
    with pytest.raises(el.Error, match="for the first 16 tokens") as refusal:
        size_cache(100, sizes, context)
    least, full = (int(figure.replace(",", "")) for figure in re.findall(r"([\d,]+) for", str(refusal.value)))
    with pytest.raises(el.Error):
        size_cache(least - 1, sizes, context)
    assert full == least or size_cache(full - 1, sizes, context).longest < context
    assert size_cache(full, sizes, context).longest == size_cache(None, sizes, context).longest == context

    lengths = []
    for total in sorted([least, *(random.randint(least, 2 * full) for _ in range(5))]):
        size = size_cache(total, sizes, context)
        pages = -(-size.longest // 16)
        assert total - sum(sizes.values()) - len(sizes) < sum(sizes[k] * size.pools[k].total for k in sizes) <= total
        for kind, pool in size.pools.items():
            needed = min(pages, kind.behind + 1) if isinstance(kind, WindowPages) else 1
            assert pool.total >= (pages if kind == FULL_PAGES else needed)
        lengths.append(size.longest)
    assert lengths == sorted(lengths)
