"""Results that are known exactly, for the reference interpreter and every back end."""

from functools import partial

import ml_dtypes
import numpy as np

import einloom as el
from einloom import nn
from tests.support.compiled import FLOATS, assert_close

INF = np.inf
# Each activation, with its values and its slopes at -inf and at +inf.
ACTIVATIONS = {
    "relu": (nn.relu, [0, INF], [0, 1]),
    "silu": (nn.silu, [0, INF], [0, 1]),
    "gelu": (nn.gelu, [0, INF], [0, 1]),
    "tanh gelu": (partial(nn.gelu, approximate=True), [0, INF], [0, 1]),
    "sigmoid": (nn.sigmoid, [0, 1], [0, 0]),
    "softplus": (nn.softplus, [0, INF], [0, 1]),
    "log_sigmoid": (nn.log_sigmoid, [-INF, 0], [1, 0]),
    "tanh": (el.tanh, [-1, 1], [0, 0]),
    "erf": (el.erf, [-1, 1], [0, 0]),
}


def check_limits(name, dtype, transform, device=None):
    """At both infinities and at the largest numbers. NaN must stay NaN."""
    activation, values, slopes = ACTIVATIONS[name]
    largest = float(ml_dtypes.finfo(dtype).max)
    x = el.tensor([-INF, INF, -largest, largest, np.nan], dtype=dtype, device=device)
    slope = el.grad(lambda x: activation(x).sum())

    def derivatives(x):
        forward = el.jvp(activation, (x,), (el.ones_like(x),))[1]
        return activation(x), slope(x), forward, el.grad(lambda x: slope(x).sum())(x)

    value, backward, forward, curvature = map(np.asarray, transform(derivatives)(x))
    assert_close(value, np.array([*values, *np.clip(values, -largest, largest), np.nan]).astype(dtype))
    assert_close(backward[:4], np.array(slopes * 2).astype(dtype))
    assert_close(forward[:4], np.array(slopes * 2).astype(dtype))
    assert_close(curvature[:4], np.zeros(4, dtype))


# In 16 bits a one is lost beside the first term, and again beside the last: whichever end a sum starts at, it gives 0.
TERMS = np.float32([4096, 1, 1, 1, 1, 1, -4096])
_FIRST = np.zeros(len(TERMS), np.int32)


def _weighed(x, terms=TERMS):
    """`x` has an axis for each of `terms`, and then the features."""
    return (x.astype("float32").sum(-1) * terms).sum()


def _scanned(step, init):
    return el.scan(lambda carry, term: (step(carry, term), None), init, TERMS)[0]


def _carried(carry, term):
    w, loss = carry
    return w, loss + _weighed(w[0], term)


def _carried_through_a_loop(carry, term):
    return el.scan(lambda inner, _: (_carried(inner, term), None), carry, length=1)[0]


# Each is a loss that reads the first row of a table [2, 3] once for each of the terms.
SUMS = {
    "subscript": lambda w: _weighed(w[_FIRST]),
    "take": lambda w: _weighed(el.take(w.T, _FIRST, axis=1).T),
    "take_along_axis": lambda w: _weighed(el.take_along_axis(w, np.zeros((len(TERMS), 3), np.int32), axis=0)),
    "mapped slices": lambda w: _weighed(el.vmap(lambda start: el.dynamic_slice(w, start, 1, 0)[0])(_FIRST)),
    "broadcast": lambda w: _weighed(el.broadcast_to(w[0], (len(TERMS), 3))),
    "repeated use": lambda w: sum(_weighed(w[0] * float(term), 1) for term in TERMS),
    "repeated lookup": lambda w: _weighed(w[_FIRST[:3]], TERMS[:3]) + _weighed(w[_FIRST[3:]], TERMS[3:]),
    "tied product": lambda w: _weighed(w[_FIRST[1:]], TERMS[1:]) + (np.float32([[TERMS[0], 0]]) @ w).sum(),
    "stack": lambda w: _weighed(el.stack([w] * len(TERMS))[:, 0]),
    "checkpoint": lambda w: sum(el.checkpoint(lambda w, t: _weighed(w[0], t))(w, term) for term in TERMS),
    "scan over a closure": lambda w: _scanned(lambda loss, term: loss + _weighed(w[0], term), 0.0),
    "scan with a lookup": lambda w: _scanned(lambda loss, term: loss + _weighed(w[_FIRST[:1]], term), 0.0),
    "carry": lambda w: _scanned(_carried, (w, 0.0))[1],
    "carry of nested scans": lambda w: _scanned(_carried_through_a_loop, (w, 0.0))[1],
}


def check_summed_gradient(name, dtype, transform, device=None):
    gradient = el.grad(lambda w: SUMS[name](w.unnamed()))
    table = el.ones((2, 3), dtype, names=("vocab", "embed"), device=device)
    assert_close(transform(gradient)(table), np.array([[5, 5, 5], [0, 0, 0]]).astype(dtype))


def check_scatter_add(dtype, transform, device=None):
    table, updates = el.ones(2, dtype, device=device), el.tensor(TERMS, dtype=dtype)
    assert_close(transform(el.scatter_add)(table, _FIRST, updates), np.array([6, 1]).astype(dtype))


def with_ties_and_extremes(rng, shape, dtype):
    """What is hard to put in order."""
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if dtype in FLOATS:
        limits = ml_dtypes.finfo(dtype)
        extremes = [0.0, -0.0, INF, -INF, np.nan, -np.nan, float(limits.min), float(limits.smallest_subnormal)]
    else:
        extremes = [0, np.iinfo(dtype).min, np.iinfo(dtype).max]
    ordinary = rng.integers(-40, 40, shape).astype(dtype)
    return np.where(rng.random(shape) < 0.2, rng.choice(extremes, shape).astype(dtype), ordinary)


def eagerly(function):
    return function
