"""Calls of the array API standard's functions, written for any namespace `xp`.

Each takes a float32 tensor of shape (rows, 4, 5) whose elements are small multiples of a half, some of them zero.
"""

import numpy as np


def draw(rows=3, seed=0):
    return (np.random.default_rng(seed).integers(-4, 5, (rows, 4, 5)) / 2).astype("float32")


def creating(xp, x):
    rows = x.shape[0]
    return [
        xp.full_like(x, 2.5),
        xp.zeros_like(x, dtype=xp.uint8, device=x.device),
        xp.eye(rows, 4, k=-1, dtype=xp.int16),
        *[xp.linspace(-1, 2.5, rows, endpoint=end, dtype=xp.float32) for end in (True, False)],
        xp.linspace(-7, 4, 5, dtype=xp.int32),
        *xp.meshgrid(x[:, 0, 0], x[0, :, 0], x[0, 0, :]),
        *xp.meshgrid(x[:, 0, 0], x[0, :, 0], indexing="ij"),
        *[triangle(x, k=k) for triangle in (xp.tril, xp.triu) for k in (-1, 0, 2)],
        xp.triu(x[:, :, 0] > 0, k=1),
        xp.astype(x, xp.int8),
        xp.asarray(x, dtype=xp.float32),
    ]


def rearranging(xp, x):
    return [
        *xp.broadcast_arrays(x[:, :1, :], x[0, :, :1] > 0),
        xp.expand_dims(x, axis=(0, -1)),
        xp.squeeze(x[:, :1, 2:3], axis=(1, -1)),
        xp.flip(x),
        xp.flip(x, axis=(0, -1)),
        xp.moveaxis(x, (0, 1), (-1, 0)),
        xp.permute_dims(x, (1, 2, 0)),
        xp.matrix_transpose(x),
        xp.repeat(x, 2),
        xp.repeat(x, 3, axis=0),
        xp.repeat(x, 0, axis=1),
        xp.repeat(x, xp.asarray([2, 0, 1, 3]), axis=1),
        xp.roll(x, 7),
        xp.roll(x, (-5, 2, 1), axis=(0, 2, 2)),
        xp.roll(x, 1, axis=(0, 1)),
        xp.tile(x, (2, 1)),
        xp.tile(x, (2, 3, 1, 2)),
        *xp.unstack(x, axis=1),
        xp.stack([x, -x], axis=-1),
    ]


def searching(xp, x):
    flat = xp.reshape(xp.concat([x, x + 0.25, x * 3, -x]), (-1,))
    whole, every = xp.astype(x * 2, xp.int16), xp.astype(flat * 5, xp.int16)
    short, long = xp.sort(x[0, 0, :]), xp.sort(flat)
    return [
        xp.argmin(x),
        xp.argmin(x, axis=0, keepdims=True),
        xp.count_nonzero(x, axis=(0, 2)),
        *[xp.searchsorted(table, x * 2, side=side) for table in (short, long) for side in ("left", "right")],
        xp.searchsorted(flat, 0.5, sorter=xp.argsort(flat)),
        xp.isin(whole, whole[0, 0, :]),
        xp.isin(whole, every),
    ]


def summarising(xp, x):
    small = xp.astype(x * 2 + 4, xp.uint8)
    return [
        *[xp.prod(x, axis=axis) for axis in (0, -1, (0, 2), ())],
        xp.prod(xp.sign(x + 0.25), keepdims=True),
        xp.prod(small, axis=1),
        xp.prod(small, axis=2, dtype=xp.int8),
        xp.sum(small, axis=0),
        xp.std(x, axis=(0, 1), correction=1),
        xp.var(x, axis=-1, correction=0.5, keepdims=True),
        *[xp.cumulative_sum(x, axis=axis, include_initial=True) for axis in (0, 2)],
        *[xp.cumulative_prod(x, axis=axis, include_initial=axis == 1) for axis in (0, 1, 2)],
        xp.cumulative_sum(small[:, 0, 0]),
        xp.cumulative_prod(small, axis=0),
        xp.diff(x, axis=0),
        xp.diff(x, n=3),
        xp.diff(x, axis=0, n=2, prepend=x[:1, ...], append=x),
    ]


def multiplying(xp, x):
    return [
        xp.tensordot(x, xp.moveaxis(x, 0, -1)),
        xp.tensordot(x, x, axes=((0, 2), (0, -1))),
        xp.tensordot(x[0, 0, :], x, axes=0),
        xp.vecdot(x, x[0, :1, :]),
        xp.vecdot(x[:, :, :1], x[0, ...], axis=-2),
    ]


ARRAY_CALLS = creating, rearranging, searching, summarising, multiplying
