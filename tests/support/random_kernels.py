"""Products, loops and attention of seeded sizes, on either side of the edges of vectors, tiles and blocks."""

import numpy as np

import einloom as el
from einloom._storage.block_table import FORMATS
from tests.support.compiled import DTYPES, Checked, assert_same_bits, whole_numbers
from tests.support.pages import paged_attention, random_pages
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


def _window_and_cap(rng):
    return {"window": _size(rng, 300) if rng.integers(3) else None, "softcap": 2.0 if rng.integers(2) else None}


def check_attention(rng):
    dim, group = _size(rng, 80), int(rng.integers(1, 5))
    options = {"causal": bool(rng.integers(2)), **_window_and_cap(rng)}
    has_sinks, is_biased, is_packed = rng.integers(2, size=3)

    def f(q, k, v, given):
        output, back = el.vjp(lambda *qkv: el.nn.attention(*qkv, **given, **options), q, k, v)
        return output, back(q), el.nn.attention(-q, k, v, **given, **options)

    def normal(**axes):
        return el.tensor(rng.standard_normal(tuple(axes.values()), np.float32), tuple(axes))

    checked = Checked(f, 1e-3, dynamic={"seq": 150, "key": 400})
    for queries in (1, _size(rng, 8), _size(rng, 150)):
        keys = max(_size(rng, 400), queries if is_packed else 1)
        k, v = (normal(heads=2, key=keys, dim=dim) for _ in range(2))
        given = {"kv_length": int(rng.choice([keys, rng.integers(keys + 1)]))}
        if has_sinks:
            given["sinks"] = normal(heads=2, group=group)
        if is_biased:
            given["mask"] = normal(group=group, seq=queries, key=keys)
        if is_packed:
            given["segments"] = el.tensor(np.cumsum(rng.random(keys) < 0.03) % 5, "key")
        checked(normal(heads=2, group=group, seq=queries, dim=dim), k, v, given)


def check_paged_attention(rng):
    """Stretches of three sequences, and then some of those tokens alone, which must keep their bits."""
    heads, group, dim, options = int(rng.integers(1, 3)), int(rng.integers(1, 9)), _size(rng, 80), _window_and_cap(rng)
    lengths = [_size(rng, 400) for _ in range(3)]
    pages = random_pages(rng, lengths, heads, dim, rng.choice(["float32", "float16"]))
    sinks = [rng.standard_normal((heads, group), np.float32)] if rng.integers(2) else []
    pairs = [(owner, limit) for owner, n in enumerate(lengths) for limit in range(n - _size(rng, min(n, 60)), n + 1)]
    owners, limits = np.array(pairs).T
    q = rng.standard_normal((len(pairs), heads, group, dim), np.float32)
    checked = Checked(lambda *given: paged_attention(*given, **options), 1e-4, dynamic={"seq": 200})

    def attend(rows):
        indices = el.tensor(owners[rows], "seq"), el.tensor(limits[rows], "seq")
        return checked(el.tensor(q[rows], ("seq", "heads", "group", "dim")), *pages, *indices, *sinks).numpy()

    together = attend(np.arange(len(pairs)))
    for count in (1, _size(rng, 32)):
        rows = np.sort(rng.permutation(len(pairs))[:count])
        assert_same_bits(attend(rows), together[rows])


def check_convolution(rng):
    """With both of its gradients. The batch and the height are dynamic half of the time."""
    groups, dtype = int(rng.choice([1, 1, 2])), rng.choice(["float32", "float32", "bfloat16", "float64"])
    inputs, outputs = _size(rng, 100), _size(rng, 130)
    taps, stride, dilation, padding = (tuple(map(int, rng.integers(1, most, 2))) for most in (4, 4, 3, 3))

    def f(x, weight):
        weight = weight.astype(x.dtype)
        y, back = el.vjp(lambda *both: el.nn.conv2d(*both, None, stride, padding, groups, dilation), x, weight)
        return y, back(el.sign(y))

    compiled = Checked(f, dynamic={"batch": 4, "height": 20} if rng.integers(2) else None)
    weight = whole_numbers(rng, groups * outputs, inputs, *taps)
    x = whole_numbers(rng, rng.integers(1, 5), rng.integers(3, 21), rng.integers(3, 12), groups * inputs, dtype=dtype)
    compiled(el.tensor(x, ("batch", "height", "width", "channels")), weight)


def check_transposing(rng):
    rows, columns, dtype = _size(rng, 150), _size(rng, 150), rng.choice([*DTYPES])

    def f(x, y):
        mixed = el.maximum(x, y.transpose(*x.names))
        return x.transpose("outer", "columns", "rows"), mixed, mixed.transpose(*y.names).astype("float32")

    x, y = whole_numbers(rng, 2, rows, columns, dtype=dtype), whole_numbers(rng, columns, 2, rows, dtype=dtype)
    compiled = Checked(f, dynamic={"rows": 150} if rng.integers(2) else None)
    compiled(el.tensor(x, ("outer", "rows", "columns")), el.tensor(y, ("columns", "outer", "rows")))
