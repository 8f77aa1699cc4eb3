"""From packed texts to a state for each, inside a trace. `models/_pooling.py` does the same on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

import einloom as el
from einloom import Tensor
from einloom._engine.stepper import Params
from einloom._tensor.borrowing import adopt
from einloom._text.prompts import check_token_range
from einloom._text.truncation import CutText
from einloom._training.modes import in_training, token_keys
from einloom._training.objective import along
from einloom._training.settings import RunSettings
from einloom.models._architecture.encoder import Encoder
from einloom.models._packs import PACK_TOKENS, TextPack

T = TypeVar("T")

LARGEST_PACK = 4096  # in tokens, unless a single text is longer
_KEPT_STATES = 1 << 24  # tokens x width x blocks, each of which costs the backward pass some twenty numbers


class PackedTexts(NamedTuple):
    ids: Tensor  # [seq], like the next four
    positions: Tensor
    owners: Tensor
    types: Tensor
    dropout_keys: Tensor | None
    first_pooled: Tensor  # [text], a place along "seq", like the next
    last_pooled: Tensor


def pack_bounds(encoder: Encoder) -> dict[str, int]:
    return {"seq": max(encoder.context_length, LARGEST_PACK), "text": LARGEST_PACK}


def fits_one_pack(texts: Sequence[CutText], encoder: Encoder) -> bool:
    """One that is larger than usual, as far as the model's size allows."""
    affordable = min(max(_KEPT_STATES // (encoder.embed * encoder.blocks), PACK_TOKENS), LARGEST_PACK)
    return encoder.packs_texts and sum(len(text.ids) for text in texts) <= affordable


def in_packs(items: Iterable[T], text_of: Callable[[T], CutText], encoder: Encoder) -> Iterator[list[T]]:
    """In their order."""
    pack: list[T] = []
    tokens = 0
    for item in items:
        length = len(text_of(item).ids)
        if pack and (tokens + length > PACK_TOKENS or not encoder.packs_texts):
            yield pack
            pack, tokens = [], 0
        pack.append(item)
        tokens += length
    if pack:
        yield pack


def packed(
    pack: TextPack,
    firsts: NDArray[np.int64],
    lasts: NDArray[np.int64],
    encoder: Encoder,
    settings: RunSettings,
    step: int | None,
) -> PackedTexts:
    check_token_range(int(pack.ids.min()), int(pack.ids.max()), encoder.vocab)
    types = np.zeros_like(pack.ids) if pack.types is None else pack.types
    keys = token_keys(np.split(pack.ids, pack.starts[1:]), settings, step)
    return PackedTexts(
        ids=along("seq", pack.ids),
        positions=along("seq", pack.positions),
        owners=along("seq", pack.owners),
        types=along("seq", types),
        dropout_keys=None if keys is None else adopt(keys, "seq"),
        first_pooled=along("text", firsts),
        last_pooled=along("text", lasts),
    )


def pooled_states(
    encoder: Encoder, settings: RunSettings, params: Params, texts: PackedTexts, modes: Sequence[str]
) -> Tensor:
    """[text, embed], with the results of several modes side by side."""
    running = in_training(encoder, settings, texts.dropout_keys)
    columns = texts.ids, texts.positions, texts.owners, texts.types
    rows = {"cls": texts.first_pooled, "lasttoken": texts.last_pooled}
    if len(modes) == 1 and modes[0] in rows:
        return running.packed_states(params, *columns, rows=rows[modes[0]])
    states = running.packed_states(params, *columns)
    parts = [
        el.take(states, rows[mode], axis="seq") if mode in rows else _over_tokens(states, texts, mode) for mode in modes
    ]
    return el.concat([part.transpose("text", "embed") for part in parts], axis="embed")


def _over_tokens(states: Tensor, texts: PackedTexts, mode: str) -> Tensor:
    places = el.arange(states.sizes["seq"], dtype="int32", names=("seq",))
    is_pooled = places >= el.take(texts.first_pooled, texts.owners, axis="text")
    zeros = el.zeros_like(texts.first_pooled).astype(states.dtype)
    blank = zeros.expand(embed=states.sizes["embed"]).transpose("text", "embed")
    of_owners = {"text": texts.owners}
    if mode == "max":
        return (blank - np.inf).at[of_owners].max(el.where(is_pooled, states, -np.inf))
    weights = el.where(is_pooled, texts.positions + 1 if mode == "weightedmean" else 1, 0).astype(states.dtype)
    total = zeros.at[of_owners].add(weights)
    return blank.at[of_owners].add(states * weights) / (el.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
