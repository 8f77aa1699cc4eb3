"""Checks of attention and the recurrences, at sizes that fill several of a kernel's tiles."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

import einloom as el
from einloom import Tensor, nn
from einloom._engine.slots import LayerSlots
from einloom._ops.recurrence import FRESH, GOES_ON, UNSAVED
from einloom._selftest.checking import MachineCheck, compiled, normal
from einloom._selftest.operations import with_gradients
from einloom._selftest.samples.pages import paged_attention, random_pages
from einloom._storage.dtypes import Array

_DIM, _HEADS, _GROUP = 64, 2, 3
_TOKENS, _KEYS = 70, 400
_LENGTHS = [_KEYS, 5, 129]  # of the sequences in the pages
_DELTA_DIM = 32


def mixer_checks() -> Iterator[MachineCheck]:
    causal = partial(nn.attention, causal=True)
    yield compiled("causal attention with its gradient", with_gradients(causal), partial(_whole, _TOKENS, _TOKENS))
    yield compiled("causal attention", causal, partial(_whole, _TOKENS, _TOKENS))
    yield compiled("causal attention in bfloat16", causal, partial(_whole, _TOKENS, _TOKENS, dtype="bfloat16"))
    yield compiled("attention of one query", nn.attention, partial(_whole, 1, _KEYS))

    over_pages = partial(paged_attention, scale=_DIM**-0.5)
    tokens = {
        "one token": [(0, _KEYS)],
        "prefill": [(0, limit) for limit in range(_KEYS - _TOKENS + 1, _KEYS + 1)],
    }
    for dtype in ("float32", "bfloat16", "float16"):
        for label, places in tokens.items():
            yield compiled(f"paged attention in {dtype}, {label}", over_pages, partial(_in_pages, places, dtype))
    batch = partial(_in_pages, list(enumerate(_LENGTHS)), "float16")
    yield compiled("paged attention in float16, a batch", over_pages, batch)
    yield compiled("paged attention in float16, in a window", partial(over_pages, window=150), batch)

    yield compiled("gated delta rule with its gradient", with_gradients(nn.gated_delta_rule), _delta_operands)
    yield compiled("gated delta rule in the engine", _delta_rule_in_slots, _delta_step)
    yield compiled("short convolution in the engine", _convolved_in_slots, _convolution_step)


def _whole(queries: int, keys: int, rng: np.random.Generator, dtype: str = "float32") -> list[Tensor]:
    q = normal(rng, 1, _HEADS * _GROUP, queries, _DIM, dtype=dtype)
    return [q, *(normal(rng, 1, _HEADS, keys, _DIM, dtype=dtype) for _ in range(2))]


def _in_pages(places: list[tuple[int, int]], dtype: str, rng: np.random.Generator) -> list[Tensor | Array]:
    """`places` has each token's sequence, and how many of its keys the token sees."""
    owners, limits = np.array(places, np.int64).T
    q = normal(rng, len(places), _HEADS, _GROUP, _DIM)
    return [q, *random_pages(rng, _LENGTHS, _HEADS, _DIM, dtype), owners, limits]


def _delta_operands(rng: np.random.Generator, tokens: int = _TOKENS) -> list[Tensor]:
    """With keys of about unit length and decays below 1, under which the state stays small."""
    q, k = (normal(rng, tokens, _HEADS, _DELTA_DIM, names="seq heads dim") * _DELTA_DIM**-0.5 for _ in range(2))
    v = normal(rng, tokens, _HEADS, _DELTA_DIM, names="seq heads value_dim")
    decay, rate = (el.tensor(x, ("seq", "heads")) for x in rng.random((2, tokens, _HEADS), np.float32))
    return [q, k, v, -decay / 4, rate]


def _routes() -> list[Tensor]:
    """A step in which one sequence goes on from its slot, another starts, and a third decodes in place."""
    loads = [1, GOES_ON, GOES_ON, FRESH, GOES_ON, 2]
    saves = [UNSAVED, UNSAVED, 1, UNSAVED, 0, 2]
    return [el.tensor(np.array(slots, np.int64), "seq") for slots in (loads, saves)]


def _delta_step(rng: np.random.Generator) -> list[Tensor]:
    store, routes = normal(rng, 3, _HEADS, _DELTA_DIM, _DELTA_DIM, names="slot heads dim value_dim"), _routes()
    return [store, *_delta_operands(rng, len(routes[0])), *routes]


def _delta_rule_in_slots(store: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
    outputs, slots = LayerSlots(store).delta_rule(*operands)
    return outputs, slots.store


def _convolution_step(rng: np.random.Generator) -> list[Tensor]:
    channels, taps, routes = 150, 4, _routes()
    store = normal(rng, 3, taps - 1, channels, names="slot past channels")
    x = normal(rng, len(routes[0]), channels, names="seq channels")
    return [store, x, normal(rng, channels, taps, names="channels tap"), *routes]


def _convolved_in_slots(store: Tensor, *operands: Tensor) -> tuple[Tensor, Tensor]:
    outputs, slots = LayerSlots(store).convolved(*operands)
    return outputs, slots.store
