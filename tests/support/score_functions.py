"""Score functions that einloom, NumPy and PyTorch can all run, and the plain formula that applies one."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import einloom as el

BATCH, HEADS, KV_HEADS, LONGEST = 2, 4, 2, 320
_RNG = np.random.default_rng(0)


def normal(*shape):
    return _RNG.standard_normal(shape).astype(np.float32)


class Variant(NamedTuple):
    """`function(xp, s, at, *learnt, *fixed)`, where `xp` is the library."""

    function: Callable
    learnt: tuple = ()
    fixed: tuple = ()

    def bound(self, xp, learnt):
        fixed = [el.tensor(x) if xp is el else xp.asarray(x) for x in self.fixed]
        return lambda s, at: self.function(xp, s, at, *learnt, *fixed)


def _buckets(xp, s, at, table):
    """As T5 has them: exact nearby, and logarithmic further off."""
    ahead = at.key - at.query
    far = abs(ahead)
    bucket = xp.where(far < 4, far, 4 + (xp.log(far + 0.5) > 2) * 1 + (xp.log(far + 0.5) > 3) * 2)
    return s + table[bucket + (ahead > 0) * 8, at.head]


def _documents(xp, s, at, ids):
    """An id of 0 is padding, which sees nothing."""
    own = ids[at.batch, at.query]
    return xp.where((own == ids[at.batch, at.key]) & (own > 0), s, -math.inf)


def _by_kinds(xp, s, at, table, kinds):
    return s * table[kinds[at.query], at.head, kinds[at.key]] + table[kinds[at.key], 1, kinds[at.query]]


def _nan_where_hidden(xp, s, at, gain):
    back = at.query - at.key
    return xp.where(back >= 0, xp.tanh(s * gain) * 3 + xp.sqrt(back + 0.5) / 8, -math.inf)


VARIANTS = {
    "alibi": Variant(lambda xp, s, at, slopes: s - xp.exp(slopes[at.head] - 3) * abs(at.query - at.key), (normal(4),)),
    "buckets": Variant(_buckets, (normal(16, HEADS),)),
    "documents": Variant(_documents, (), (np.arange(BATCH * LONGEST).reshape(BATCH, -1) // 7 % 3,)),
    "by kinds": Variant(_by_kinds, (normal(3, HEADS, 3),), (_RNG.integers(-3, 3, LONGEST),)),
    "by keys": Variant(
        lambda xp, s, at, shared, own: s * shared[at.batch, at.key] + own[at.head, at.key],
        (normal(BATCH, LONGEST), normal(HEADS, LONGEST)),
    ),
    "by query and distance": Variant(
        lambda xp, s, at, table: s + table[at.query, (at.query - at.key) % 5], (normal(LONGEST, 5),)
    ),
    "NaN where hidden": Variant(_nan_where_hidden, (np.array(0.7, np.float32),)),
    "without the score": Variant(lambda xp, s, at: (at.key + at.batch) % 3 * 0.5),
}


def all_at_once(xp, s, at, *learnt):
    """Every variant in one function, each on the result of the last. It takes `ALL_LEARNT`."""
    rest = iter(learnt)
    for name, variant in VARIANTS.items():
        changed = variant.bound(xp, [next(rest) for _ in variant.learnt])(s, at)
        if name == "without the score":
            s = s + changed
        elif name in ("documents", "NaN where hidden"):
            s = xp.where(changed > -math.inf, changed, s)
        else:
            s = changed
    return VARIANTS["documents"].bound(xp, ())(s, at)


ALL_LEARNT = [x for variant in VARIANTS.values() for x in variant.learnt]


def operands(queries, keys, dim=8, value_dim=5):
    """With grouped heads: q, k, v and a cotangent for the output."""
    shapes = (HEADS, queries, dim), (KV_HEADS, keys, dim), (KV_HEADS, keys, value_dim), (HEADS, queries, value_dim)
    return [normal(BATCH, *shape) for shape in shapes]


def plain(xp, q, k, v, score, causal=False, window=None, kv_length=None, softcap=None):
    """With every score stored, in NumPy or PyTorch."""
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    filled = xp.asarray([keys] * batch if kv_length is None else kv_length).reshape(-1, 1, 1, 1)
    head, key = xp.arange(heads), xp.arange(keys)
    query = xp.arange(queries)[:, None] + filled - queries
    at = SimpleNamespace(query=query, key=key, head=head[:, None, None], batch=xp.arange(batch).reshape(-1, 1, 1, 1))
    k, v = (x[:, head // (heads // k.shape[1])] for x in (k, v))
    s = q @ k.mT / math.sqrt(dim)
    s = s if softcap is None else softcap * xp.tanh(s / softcap)
    seen = (key < filled) & ((key <= query) | (not causal)) & (abs(query - key) < (window or math.inf))
    weights = xp.exp(xp.where(seen, score(s, at), -math.inf) + xp.zeros_like(s))
    mass = weights.sum(-1)[..., None]
    return weights / xp.where(mass > 0, mass, 1) @ v


def with_gradients(function, **options):
    """From q, k, v, the output's cotangent and what is learnt to the output and every gradient."""

    def attend(q, k, v, *learnt):
        return el.nn.attention(q, k, v, score=lambda s, at: function(el, s, at, *learnt), **options)

    def both(q, k, v, seed, *learnt):
        output, back = el.vjp(attend, q, k, v, *learnt)
        return output, back(seed)

    return both
