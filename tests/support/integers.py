"""Every operation on integers, at the edges of each dtype, with what NumPy gives. For every back end."""

import numpy as np

import einloom as el
from tests.support.compiled import assert_same_bits

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


def edges(dtype):
    limits = np.iinfo(dtype)
    numbers = [0, 1, 2, 3, 7, limits.bits - 1, limits.bits, 100, limits.max // 2, limits.max // 2 + 1, limits.max]
    return np.array(
        [*numbers, limits.max - 1, *([-1, -2, -7, limits.min, limits.min + 1] if limits.min else [])], dtype
    )


def _operations(m, a, b):
    """`m` is NumPy or einloom. Both operands are square, and `b` is the transpose of `a`."""
    return {
        "arithmetic": m.stack(
            [a + b, a - b, a * b, a // b, a % b, a ** m.maximum(b, 0), a // 3, -a, abs(a), m.sign(a)]
        ),
        "bits": m.stack([a & b, a | b, a ^ b, ~a, m.bitwise_left_shift(a, b), m.bitwise_right_shift(a, b)]),
        "comparisons": m.stack([a < b, a <= b, a == b, a != b, a > 5]),
        "extremes": m.stack([m.maximum(a, b), m.minimum(a, b)]),
        "reductions": m.stack([a.max(0), b.min(1), (a ^ b).max(1), a.sum(0, dtype=a.dtype), (a @ (a ^ b))[3]]),
        "long reductions": m.stack([(a * b).max(), (a + b | 1).min(), (a * b).sum(dtype=a.dtype)]),
        "running sums": b.cumsum(1, dtype=a.dtype),
        "argmax": (a ^ b).argmax(1),
        "sorted": m.sort(b[0]),
        "floats": m.stack([a[:, 0].astype("float32"), a[:, 0].astype("float16").astype("float32")]),
        **{other: a[:, 0].astype(other) for other in ("int8", "uint16", "int64", "uint64")},
    }


def check_integer_operations(dtype, transform, device=None):
    a, b = (np.array(x) for x in np.broadcast_arrays(edges(dtype)[:, None], edges(dtype)))
    with np.errstate(all="ignore"):
        wanted = _operations(np, a, b)
    limits, floats = (
        np.iinfo(dtype),
        np.float32([0.9, -0.9, -1, 1.5, 127, 128, 255.5, -129, 7e4, 3e9, 1e19, 2e19, -1e19]),
    )
    wanted["saturated"] = np.array([min(max(int(x), limits.min), limits.max) for x in floats] + [0], dtype)
    wanted["largest"] = np.sort(b[0])[::-1][:3]
    ids, table = np.array([0, min(limits.max, 40_000), 100], dtype), np.arange(40_001, dtype=np.int32)
    wanted["looked up"], wanted["counted"] = ids.astype(np.int32), np.array([2, 2, 2], dtype)

    def run(a, b, floats, ids, table):
        twice = el.concat([ids, ids])
        counts = el.scatter_add(el.zeros_like(table, dtype), twice, el.ones_like(twice))
        more = {"saturated": floats.astype(dtype), "largest": el.top_k(b[0], 3)[0], "looked up": table[ids]}
        return _operations(el, a, b) | more | {"counted": counts[ids]}

    arguments = a, b, np.append(floats, np.float32(np.nan)), ids, table
    got = transform(run)(*[el.tensor(x, device=device) for x in arguments])
    for name in wanted:
        assert_same_bits(got[name], wanted[name], name)
