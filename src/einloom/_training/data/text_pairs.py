"""Texts that belong together, and others that do not, for embeddings."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import NamedTuple

from einloom._errors import DataError
from einloom._terminal.text import counted
from einloom._text.tokenizer import Tokenizer
from einloom._text.truncation import CutText
from einloom._training.data.advice import unknown_layout
from einloom._training.data.dataset import Dataset
from einloom._training.data.fields import Fields
from einloom._training.data.quoting import brief
from einloom._training.data.reading import Findings, read_all
from einloom._training.data.source import DataSource
from einloom._training.data.stores import ExampleStore
from einloom._training.data.texts import PAIRED, CutTexts, EncoderReader, text_digest
from einloom.models._text_reader import TextReader
from einloom.models._whole_texts import VectorOptions

_LISTED_TEXTS = re.compile(r"""\s*\[\s*(["'].*["']\s*)?\]\s*""", re.DOTALL)


class TextPair(NamedTuple):
    anchor: CutText
    positive: CutText
    negatives: tuple[CutText, ...]


def read_pairs(
    source: DataSource, reader: TextReader, max_length: int | None, sides: Sequence[VectorOptions] | None = None
) -> Dataset[TextPair]:
    """`sides` has the prompt of the anchors and that of the other texts, in place of the default one."""
    return read_all(source, _PairReader(_PairStore(reader._tokenizer), reader, max_length, sides))


class _PairStore(ExampleStore[TextPair]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._texts, self._starts = CutTexts(tokenizer), array("q", [0])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> TextPair:
        anchor, positive, *negatives = (self._texts[row] for row in range(*self._starts[index : index + 2]))
        return TextPair(anchor, positive, tuple(negatives))

    def append(self, example: TextPair) -> None:
        for text in (example.anchor, example.positive, *example.negatives):
            self._texts.append(text)
        self._starts.append(len(self._texts))

    def digest(self, example: TextPair) -> bytes:
        texts = example.anchor, example.positive, *example.negatives
        return len(texts).to_bytes(8, "little") + b"".join(map(text_digest, texts))

    def shown(self, example: TextPair) -> Iterator[tuple[str, str]]:
        yield "anchor", self._texts.decoded(example.anchor)
        yield "POSITIVE", self._texts.decoded(example.positive)
        for number, text in enumerate(example.negatives, 1):
            yield f"negative {number}", self._texts.decoded(text)

    def summary(self, examples: Sequence[TextPair]) -> str:
        negatives = sum(len(example.negatives) for example in examples)
        return counted(len(examples), "pair") + (f" with {counted(negatives, 'negative')}" if negatives else "")


class _PairReader(EncoderReader[TextPair]):
    fields = (*PAIRED, "negative")

    def __init__(
        self,
        store: ExampleStore[TextPair],
        reader: TextReader,
        max_length: int | None,
        sides: Sequence[VectorOptions] | None,
    ) -> None:
        super().__init__(store, reader, max_length)
        self._of_anchors = sides[0] if sides else None
        self._of_others = sides[1] if sides else None

    def examples(self, fields: Fields, findings: Findings) -> Iterator[TextPair]:
        if not all(map(fields.has_column, PAIRED)):
            raise unknown_layout(fields, '"anchor" and "positive"', {"": PAIRED})
        fields.require_named(PAIRED)
        texts = [fields.take_string(field, default="") for field in PAIRED]
        negatives = _negatives(fields)
        if all(text.strip() for text in texts):
            anchor = self._cut(texts[0], findings, self._of_anchors)
            positive, *others = (self._cut(text, findings, self._of_others) for text in texts[1:] + negatives)
            yield TextPair(anchor, positive, tuple(others))


def _negatives(fields: Fields) -> list[str]:
    """One, a list, or one in each of the numbered columns that sentence-transformers mines."""
    is_listed = fields.raw.has_cells and _LISTED_TEXTS.fullmatch(fields.peek("negative") or "")
    value = fields.take_nested("negative") if is_listed else fields.take("negative")
    texts = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(text, str) for text in texts):
        raise DataError(f"{fields.title('negative')} must be a string or a list of strings, not {brief(value)}")
    for field in takewhile(fields.has_column, (f"negative_{number}" for number in count(1))):
        texts.append(fields.take_string(field, default=""))
    return [text for text in texts if text.strip()]
