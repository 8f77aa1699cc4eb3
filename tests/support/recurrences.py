"""The recurrences in NumPy and float64, token by token, and operands for them."""

import numpy as np

import einloom as el

PER_TOKEN = "seq", "key_heads", "group"
STATE = "slot", "key_heads", "group", "dim", "value_dim"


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
