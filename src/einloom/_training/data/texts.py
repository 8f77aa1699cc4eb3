"""What an encoder's data is for, and how its texts are cut and kept."""

from __future__ import annotations

from itertools import groupby
from typing import Literal

import numpy as np

from einloom._errors import ArgumentError, CheckpointError, DataError
from einloom._text.tokenizer import Tokenizer
from einloom._text.truncation import CutText
from einloom._training.data.advice import unknown_layout
from einloom._training.data.fields import Fields
from einloom._training.data.raw import RawRecord
from einloom._training.data.reading import Findings, RecordReader, length_limit, placed
from einloom._training.data.source import DataSource
from einloom._training.data.stores import E, ExampleStore, IntRows
from einloom.models._text_reader import TextOrPair, TextReader
from einloom.models._whole_texts import VectorOptions

LABELLED, PAIRED = ("text", "label"), ("anchor", "positive")
_NEEDS = '"text" and "label" for a classifier, or "anchor" and "positive" for embeddings'


def text_task(source: DataSource) -> Literal["classifier", "embeddings"]:
    """What the first record is for. It is left in the source."""
    first = source.peek()
    if first is None:
        raise DataError(f"{source.name} has no records")
    with placed(first.place):
        if not isinstance(first, RawRecord):
            raise DataError(f"this is plain text, but an encoder needs records with {_NEEDS}")
        fields = Fields(first, source.columns)
        named = [layout for layout in (LABELLED, PAIRED) if fields.named.keys() & layout]
        present = [layout for layout in named or (LABELLED, PAIRED) if all(map(fields.has_column, layout))]
        if not present:
            raise unknown_layout(fields, _NEEDS, {"a classifier": LABELLED, "embeddings": PAIRED})
        if len(present) > 1:
            raise DataError(
                f"the columns {fields.columns} could train a classifier or embeddings; "
                "give only --column label=label, or only --column anchor=anchor"
            )
    return "classifier" if present[0] == LABELLED else "embeddings"


class CutTexts:
    """A token's type changes only once or twice in a pair, so the types are kept as runs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._ids, self._runs, self._was_cut, self._tokenizer = IntRows(), IntRows(), bytearray(), tokenizer

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> CutText:
        runs = self._runs[index]
        types = np.repeat(runs[::2], runs[1::2]).tolist() if len(runs) else None
        return CutText(self._ids[index].tolist(), bool(self._was_cut[index]), types)

    def append(self, text: CutText) -> None:
        self._ids.append(text.ids)
        self._runs.append([number for kind, run in groupby(text.types or ()) for number in (kind, len(list(run)))])
        self._was_cut.append(text.was_cut)

    def decoded(self, text: CutText) -> str:
        return self._tokenizer.decode(text.ids)


def text_digest(text: CutText) -> bytes:
    types = text.types or []
    return np.array([len(text.ids), len(types), *text.ids, *types], "<i4").tobytes()


class EncoderReader(RecordReader[E]):
    why_skipped = "with an empty text"
    why_empty = "has no record whose texts are all filled in"

    def __init__(self, store: ExampleStore[E], reader: TextReader, max_length: int | None) -> None:
        super().__init__(store, length_limit(max_length, reader.max_length, "the model's longest input"))
        try:
            self._reader = reader.cutting_at(self.max_length)
        except CheckpointError:
            raise ArgumentError(f"--max-length {self.max_length} leaves no room beside the special tokens") from None
        self._prompt = reader.prompt(None)  # the default one, which the model is later given too

    def _cut(self, text: TextOrPair, findings: Findings, side: VectorOptions | None = None) -> CutText:
        cut = side.checked(self._reader(text, side.prompt)) if side else self._reader(text, self._prompt)
        findings.was_cut |= cut.was_cut
        return cut
