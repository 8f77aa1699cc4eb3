"""Products and attention of seeded sizes, which fall on either side of the edges of vectors, tiles and blocks."""

import numpy as np

import einloom as el
from einloom._storage.block_table import FORMATS
from tests.support.compiled import Checked, whole_numbers
from tests.support.quantised import CheckedProduct, lossless, random_blocks


def _size(rng, most):
    return int(np.clip(rng.choice([1, 4, 6, 16, 24, 64, 144]) * rng.integers(1, 6) + rng.integers(-1, 2), 1, most))


def check_product(rng):
    rows, weights = rng.choice(["float32", "bfloat16"]), rng.choice(["float32", "bfloat16", "float16"])
    n, k = _size(rng, 400), _size(rng, 800)
    f = Checked(lambda x, w: el.maximum(el.contract(x, w, "k"), 0), dynamic={"m": 300})
    weight = el.tensor(whole_numbers(rng, n, k, dtype=weights), ("n", "k"))
    weight = el.tensor(weight.T) if rng.integers(2) else weight
    for m in (1, _size(rng, 24), _size(rng, 300)):
        f(el.tensor(whole_numbers(rng, m, k, dtype=rows), ("m", "k")), weight)


def check_blocks(rng, format_):
    """A product, its transpose and a gather."""
    n, k = _size(rng, 400), FORMATS[format_].block * _size(rng, 1800 // FORMATS[format_].block)
    weight, f = random_blocks(rng, format_, n, k, outputs_first=bool(rng.integers(2))), CheckedProduct(300)
    for m in (1, _size(rng, 24), _size(rng, 300)):
        f(lossless(rng, m, k), weight)
    ids = el.tensor([0, n - 1, *rng.integers(n, size=_size(rng, 30))], "m")
    one_hot = el.tensor(np.eye(n, dtype=np.float32)[ids.numpy()], ("m", "n"))
    Checked(lambda y, ids, w: (el.contract(y, w, "n"), el.take(w, ids, "n")))(one_hot, ids, weight)


def check_attention(rng):
    dim, group, causal = _size(rng, 80), int(rng.integers(1, 5)), bool(rng.integers(2))

    def f(q, k, v, filled):
        output, back = el.vjp(lambda *qkv: el.nn.attention(*qkv, causal=causal, kv_length=filled), q, k, v)
        return output, back(q)

    checked = Checked(f, 1e-3, dynamic={"seq": 150, "key": 400})
    for queries in (1, _size(rng, 8), _size(rng, 150)):
        keys = _size(rng, 400)
        q = el.tensor(rng.standard_normal((2, group, queries, dim), np.float32), ("heads", "group", "seq", "dim"))
        k, v = (el.tensor(x, ("heads", "key", "dim")) for x in rng.standard_normal((2, 2, keys, dim), np.float32))
        checked(q, k, v, int(rng.choice([keys, rng.integers(keys + 1)])))
