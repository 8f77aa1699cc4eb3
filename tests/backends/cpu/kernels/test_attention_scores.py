"""The attention kernels with a score function, against their decomposition."""

import numpy as np
import pytest

import einloom as el
from tests.support.compiled import Checked
from tests.support.score_functions import ALL_LEARNT, BATCH, all_at_once, normal, operands, with_gradients

AXES = ("batch", "kv_heads", "group", "seq", "dim"), ("batch", "kv_heads", "key", "dim")


def named(queries, keys):
    q, k, v, seed = operands(queries, keys, dim=5)
    q, seed = (el.tensor(x.reshape(BATCH, 2, 2, queries, 5), AXES[0]) for x in (q, seed))
    return q, el.tensor(k, AXES[1]), el.tensor(v, AXES[1]), seed


def test_every_kind_of_read_for_any_lengths_over_a_cache_full_of_rubbish():
    def f(filled, q, k, v, seed, *learnt):
        options = {"causal": True, "window": 160, "kv_length": filled}
        in_parts = el.nn.attention(-q, k, v, score=lambda s, at: s * learnt[0][at.key % 4], **options)
        return with_gradients(all_at_once, softcap=3.0, **options)(q, k, v, seed, *learnt), in_parts

    checked = Checked(f, 2e-4, dynamic={"seq": 200, "key": 320})
    for queries, keys in [(1, 1), (1, 320), (2, 97), (45, 320), (50, 20)]:
        q, k, v, seed = named(queries, keys)
        filled = el.tensor([keys, keys // 2], "batch")
        k, v = (el.where(el.arange(keys).named("key").expand(batch=2) < filled, x, np.nan) for x in (k, v))
        results = checked(filled, q, k, v, seed, *ALL_LEARNT)
        assert all(np.isfinite(x).all() for x in el.tree.flatten(results)[0])


def test_a_lookup_stays_in_its_table_whatever_the_index():
    """Within a segment the distance is below 7. Pairs of different segments are hidden, and so never raise."""

    def f(segments, shift, *given):
        def score(xp, s, at, table):
            return s + table[abs(at.query - at.key) + shift]

        return with_gradients(score, segments=segments)(*given)

    checked, segments, table = Checked(f, 1e-4), np.arange(40) // 7, normal(7)
    checked(segments, np.array(0), *operands(40, 40), table)
    for shift in (1, 2**40, -(2**62)):
        with pytest.raises(IndexError, match="is out of range for an index into axis 0"):
            checked._compiled(segments, np.array(shift), *operands(40, 40), table)
