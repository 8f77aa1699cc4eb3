"""Sequences laid end to end without padding. Tokens with which several of them begin are there only once.

    sequences   a b c      a b d e
    ids         a b c d e               what the layers run on
    places      0 1 2  0 1 3 4          what attention runs on: each sequence whole

A system prompt, a preference's prompt and a group's prompt are so computed once, and their gradients add up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._integers import ceil_div
from einloom._training.data.examples import Example
from einloom._training.data.labelled import IGNORED
from einloom._training.modes import token_keys
from einloom._training.objective import along
from einloom._training.settings import RunSettings
from einloom.models._architecture.decoder import Decoder
from einloom.models._architecture.shared_tokens import COLUMN, LINE, PLACE, PaddedLines, SharedTokens

T = TypeVar("T")
Ids = NDArray[np.int32]

TARGET = "target"
_PACK_TOKENS = 1024  # enough for the products to run at their full speed
_LARGE_MODEL = 1 << 15  # its width times its blocks, from which half as many are enough, and spare gigabytes
_SHARED_PER_TOKEN = 4  # so many tokens that only attention repeats take the memory of one that is not shared


class TokenPack(NamedTuple):
    """The head runs only where there is something to predict, so a prompt costs it nothing."""

    tokens: SharedTokens
    rows: Tensor  # [target]: the tokens after which something is predicted, in the order of the examples
    targets: Tensor  # [target]
    keys: Tensor | None  # [seq], for dropout


def pack_bounds(context: int) -> dict[str, int]:
    """A pack passes its share of the tokens by at most a pair of sequences at each end."""
    most = _SHARED_PER_TOKEN * (_PACK_TOKENS + 4 * context)
    return {"seq": most, PLACE: most, TARGET: most, LINE: most, COLUMN: context}


def in_packs(
    units: Sequence[T], examples_of: Callable[[T], Sequence[Example]], usual_count: int, decoder: Decoder
) -> list[list[T]]:
    """Those that begin alike go together. Packs are of like size, at most that of `usual_count` average units."""
    ordered = sorted(units, key=lambda unit: examples_of(unit)[0].ids.tobytes())
    sizes, previous = [], np.empty(0, np.int32)
    for unit in ordered:
        sizes.append(0)
        for ids, _ in examples_of(unit):
            shared = _common_start(previous, ids)
            sizes[-1] += len(ids) - shared + ceil_div(shared, _SHARED_PER_TOKEN)
            previous = ids
    total = sum(sizes)
    usual_tokens = _PACK_TOKENS if decoder.embed * decoder.blocks < _LARGE_MODEL else _PACK_TOKENS // 2
    count = max(ceil_div(total, usual_tokens), ceil_div(len(units), usual_count))
    packs: list[list[T]] = [[] for _ in range(count)]
    before = 0
    for unit, size in zip(ordered, sizes):
        middle = before + size // 2
        packs[middle * count // total].append(unit)
        before += size
    return [pack for pack in packs if pack]


def packed(examples: Sequence[Example], decoder: Decoder, settings: RunSettings, step: int | None) -> TokenPack:
    inputs = [example.ids[:-1] for example in examples]  # nothing is predicted after the last token
    places = _places(inputs)
    all_places, lengths = np.concatenate(places), [len(ids) for ids in inputs]
    firsts = np.unique(all_places, return_index=True)[1]
    owners = np.repeat(np.arange(len(inputs)), lengths)
    positions = np.concatenate([np.arange(length) for length in lengths])

    lines = None
    if not decoder.packs_texts:
        grid = np.zeros((len(inputs), max(lengths)), np.int32)
        grid[owners, positions] = all_places
        cells = (owners * max(lengths) + positions)[firsts]
        lines = PaddedLines(el.tensor(grid, names=(LINE, COLUMN)), along("seq", cells))
    ids = np.concatenate(inputs)[firsts]
    tokens = SharedTokens(
        along("seq", ids),
        along("seq", positions[firsts]),
        along(PLACE, all_places),
        along(PLACE, owners),
        along("seq", firsts),
        lines,
    )

    following = np.concatenate([example.labels[1:] for example in examples])
    is_learnt = following != IGNORED
    keys = token_keys(inputs, settings, step)
    own_keys = None if keys is None else el.tensor(keys[firsts], names=("seq",))
    return TokenPack(tokens, along(TARGET, all_places[is_learnt]), along(TARGET, following[is_learnt]), own_keys)


def target_count(example: Example) -> int:
    return int(np.count_nonzero(example.labels[1:] != IGNORED))


def _places(sequences: Sequence[Ids]) -> list[NDArray[np.int64]]:
    """For each token, its number among those that are kept. In sorted order, the best to share with comes before."""
    places = {}
    kept, previous_ids, previous_places = 0, np.empty(0, np.int32), np.empty(0, np.int64)
    for number in sorted(range(len(sequences)), key=lambda number: sequences[number].tobytes()):
        ids = sequences[number]
        shared = previous_places[: _common_start(previous_ids, ids)]
        fresh = len(ids) - len(shared)
        places[number] = np.concatenate([shared, np.arange(kept, kept + fresh)])
        kept += fresh
        previous_ids, previous_places = ids, places[number]
    return [places[number] for number in range(len(sequences))]


def _common_start(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
