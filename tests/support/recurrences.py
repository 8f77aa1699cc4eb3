"""The recurrences in NumPy and float64, token by token, and operands for them."""

import numpy as np

import einloom as el
from einloom._engine.slots import LayerSlots
from einloom._ops.recurrence import FRESH, GOES_ON, UNSAVED
from tests.support.compiled import whole_numbers

PER_TOKEN = "seq", "key_heads", "group"
STATE = "slot", "key_heads", "group", "dim", "value_dim"
DYNAMIC = {"seq": 1024, "slot": 1 << 20}

# Runs that fork from one slot, start afresh, save several times, decode in place, and save into their own slot midway.
LOADS = el.tensor(np.array([1, GOES_ON, 1, FRESH, GOES_ON, GOES_ON, 4, 5, GOES_ON, GOES_ON]), "seq")
SAVES = el.tensor(np.array([UNSAVED, 0, UNSAVED, 2, 3, 2, 4, UNSAVED, 5, UNSAVED]), "seq")


def delta_rule_in_slots(slots, loads, saves, *operands):
    return slots.delta_rule(*operands, loads, saves)


def convolved_in_slots(slots, loads, saves, x, weight):
    return slots.convolved(x, weight, loads, saves)


def some_slots(rng, names, *shape, dtype="float32"):
    """Only those that are loaded hold numbers."""
    store = np.full((7, *shape), np.nan, dtype)
    store[[1, 4, 5]] = whole_numbers(rng, 3, *shape)
    return LayerSlots(el.tensor(store, names))


def delta_operands(rng, tokens, heads=2, group=1, dim=8, value_dim=8, strength=0.2, dtype="float32"):
    """As arrays, with queries and keys of length 1."""
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in rng.standard_normal((2, tokens, heads, dim)))
    v, shape = rng.standard_normal((tokens, heads, group, value_dim)), (tokens, heads, group)
    return [x.astype(dtype) for x in (q, k, v, -strength * rng.exponential(size=shape), rng.uniform(size=shape))]


def named(q, k, v, log_decay, beta):
    names = *[("seq", "key_heads", "dim")] * 2, (*PER_TOKEN, "value_dim"), PER_TOKEN, PER_TOKEN
    return [el.tensor(x, own) for x, own in zip((q, k, v, log_decay, beta), names)]


def plain_delta_rule(*operands):
    q, k, v, log_decay, beta = (x.astype(np.float64) for x in operands)
    state, outputs = np.zeros((*v.shape[1:3], k.shape[-1], v.shape[-1])), np.empty(v.shape)
    for t in range(len(v)):
        state *= np.exp(log_decay[t])[..., None, None]
        correction = beta[t][..., None] * (v[t] - np.einsum("hgdv,hd->hgv", state, k[t]))
        state += np.einsum("hd,hgv->hgdv", k[t], correction)
        outputs[t] = np.einsum("hgdv,hd->hgv", state, q[t])
    return outputs


def plain_short_conv(x, weight):
    """Of x[seq, channels] and weight[channels, tap]."""
    columns = zip(x.astype(np.float64).T, weight.astype(np.float64))
    return np.stack([np.convolve(column, taps[::-1])[: len(x)] for column, taps in columns], 1)
