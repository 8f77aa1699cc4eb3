"""Texts laid end to end, so that several run at once without padding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import numpy as np
from numpy.typing import NDArray

from einloom._text.truncation import CutText

PACK_TOKENS = 1024  # enough rows for the products, and few enough for the activations to stay in the caches
PACK_TEXTS = 32
_TOKENIZED_AT_ONCE = 1024


class TextPack:
    def __init__(self, texts: Sequence[CutText]) -> None:
        self.lengths = np.array([len(text.ids) for text in texts])
        self.starts = self.lengths.cumsum() - self.lengths
        self.cut = sum(text.was_cut for text in texts)  # how many were longer than the model takes
        self.ids = _joined(text.ids for text in texts)
        self.types = None
        if any(text.types for text in texts):
            self.types = _joined(text.types or [0] * len(text.ids) for text in texts)

    @property
    def positions(self) -> NDArray[np.int64]:
        return np.arange(len(self.ids), dtype=np.int64) - np.repeat(self.starts, self.lengths).astype(np.int64)

    @property
    def owners(self) -> NDArray[np.int64]:
        """Each token's text."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def last_tokens(self, padding: int | None = None) -> NDArray[np.int64]:
        """The place of each text's last token that is not `padding`, or of its first if all are."""
        places = np.where(self.ids != padding, np.arange(len(self.ids)), 0)
        lasts: NDArray[np.int64] = np.maximum(np.maximum.reduceat(places, self.starts), self.starts)
        return lasts


def packs_of(texts: Iterable[CutText], most_texts: int) -> Iterator[TextPack]:
    """In the order of the texts. A vector's last bits depend on its pack, so everything that runs texts uses these."""
    pack: list[CutText] = []
    tokens = 0
    for number, text in enumerate(texts):
        begins_group = number % _TOKENIZED_AT_ONCE == 0
        if pack and (begins_group or len(pack) == most_texts or tokens + len(text.ids) > PACK_TOKENS):
            yield TextPack(pack)
            pack, tokens = [], 0
        pack.append(text)
        tokens += len(text.ids)
    if pack:
        yield TextPack(pack)


def in_groups(texts: Iterable[CutText]) -> Iterator[CutText]:
    """The same, but many are tokenised in a row, which is quicker than a few between two runs of a model."""
    remaining = iter(texts)
    while group := list(islice(remaining, _TOKENIZED_AT_ONCE)):
        yield from group


def _joined(rows: Iterable[list[int]]) -> NDArray[np.int32]:
    return np.fromiter(chain.from_iterable(rows), np.int32)
