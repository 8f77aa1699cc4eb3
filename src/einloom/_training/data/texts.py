"""Texts for an encoder: with a label for a classifier, or in pairs for embeddings."""

from __future__ import annotations

import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, groupby, takewhile
from typing import Literal, NamedTuple

import numpy as np

from einloom._errors import ArgumentError, CheckpointError, DataError
from einloom._terminal.text import counted
from einloom._text.tokenizer import Tokenizer, require_unicode
from einloom._text.truncation import CutText
from einloom._training.data.advice import unknown_layout
from einloom._training.data.dataset import Dataset
from einloom._training.data.fields import Fields, brief, quoted
from einloom._training.data.raw import RawRecord
from einloom._training.data.reading import Findings, RecordReader, length_limit, placed, read_all
from einloom._training.data.source import DataSource
from einloom._training.data.stores import E, ExampleStore, IntRows
from einloom.models._text_reader import TextOrPair, TextReader
from einloom.models._whole_texts import VectorOptions

_LABELLED, _PAIRED = ("text", "label"), ("anchor", "positive")
_NEEDS = '"text" and "label" for a classifier, or "anchor" and "positive" for embeddings'
# As a spreadsheet may write one. A comma before three digits may also group thousands.
_DECIMAL = re.compile(r"-?[0-9]*(\.[0-9]+|,[0-9]{1,2})([eE][-+]?[0-9]+)?|-?[0-9]+[eE][-+][0-9]+")
_LISTED_TEXTS = re.compile(r"""\s*\[\s*(["'].*["']\s*)?\]\s*""", re.DOTALL)
_LISTED_LABELS = re.compile(r"""\[[\d"'].*\]""")
_MOST_LABELS_SHOWN = 10


class LabelledText(NamedTuple):
    text: CutText
    label: str


class TextPair(NamedTuple):
    anchor: CutText
    positive: CutText
    negatives: tuple[CutText, ...]


def text_task(source: DataSource) -> Literal["classifier", "embeddings"]:
    """What the first record is for. It is left in the source."""
    first = source.peek()
    if first is None:
        raise DataError(f"{source.name} has no records")
    with placed(first.place):
        if not isinstance(first, RawRecord):
            raise DataError(f"this is plain text, but an encoder needs records with {_NEEDS}")
        fields = Fields(first, source.columns)
        named = [layout for layout in (_LABELLED, _PAIRED) if fields.named.keys() & layout]
        present = [layout for layout in named or (_LABELLED, _PAIRED) if all(map(fields.has_column, layout))]
        if not present:
            raise unknown_layout(fields, _NEEDS, {"a classifier": _LABELLED, "embeddings": _PAIRED})
        if len(present) > 1:
            raise DataError(
                f"the columns {fields.columns} could train a classifier or embeddings; "
                "give only --column label=label, or only --column anchor=anchor"
            )
    return "classifier" if present[0] == _LABELLED else "embeddings"


def read_labelled(source: DataSource, reader: TextReader, max_length: int | None) -> Dataset[LabelledText]:
    return read_all(source, _LabelledReader(_LabelledTextStore(reader._tokenizer), reader, max_length))


def read_pairs(
    source: DataSource, reader: TextReader, max_length: int | None, sides: Sequence[VectorOptions] | None = None
) -> Dataset[TextPair]:
    """`sides` has the prompt of the anchors and that of the other texts, in place of the default one."""
    return read_all(source, _PairReader(_PairStore(reader._tokenizer), reader, max_length, sides))


class _CutTexts:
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


def _digest(text: CutText) -> bytes:
    types = text.types or []
    return np.array([len(text.ids), len(types), *text.ids, *types], "<i4").tobytes()


class _LabelledTextStore(ExampleStore[LabelledText]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._texts = _CutTexts(tokenizer)
        self._labels: list[str] = []  # equal ones are one object

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> LabelledText:
        return LabelledText(self._texts[index], self._labels[index])

    def append(self, example: LabelledText) -> None:
        self._texts.append(example.text)
        self._labels.append(example.label)

    def digest(self, example: LabelledText) -> bytes:
        label = example.label.encode()
        return _digest(example.text) + len(label).to_bytes(8, "little") + label

    def shown(self, example: LabelledText) -> Iterator[tuple[str, str]]:
        yield "text", self._texts.decoded(example.text)
        yield "LABEL", example.label

    def summary(self, examples: Sequence[LabelledText]) -> str:
        counts = Counter(example.label for example in examples)
        shown = [f"{number:,} {quoted(label)}" for label, number in counts.most_common(_MOST_LABELS_SHOWN)]
        shown += ["..."] * (len(counts) > _MOST_LABELS_SHOWN)
        return f"{counted(len(examples), 'text')} with {counted(len(counts), 'label')} ({', '.join(shown)})"


class _PairStore(ExampleStore[TextPair]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._texts, self._starts = _CutTexts(tokenizer), array("q", [0])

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
        return len(texts).to_bytes(8, "little") + b"".join(map(_digest, texts))

    def shown(self, example: TextPair) -> Iterator[tuple[str, str]]:
        yield "anchor", self._texts.decoded(example.anchor)
        yield "POSITIVE", self._texts.decoded(example.positive)
        for number, text in enumerate(example.negatives, 1):
            yield f"negative {number}", self._texts.decoded(text)

    def summary(self, examples: Sequence[TextPair]) -> str:
        negatives = sum(len(example.negatives) for example in examples)
        return counted(len(examples), "pair") + (f" with {counted(negatives, 'negative')}" if negatives else "")


class _EncoderReader(RecordReader[E]):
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


class _LabelledReader(_EncoderReader[LabelledText]):
    fields = (*_LABELLED, "text_pair")

    def __init__(self, store: ExampleStore[LabelledText], reader: TextReader, max_length: int | None) -> None:
        super().__init__(store, reader, max_length)
        self._first_seen: dict[str, tuple[str, str]] = {}  # a label and its place, under its letters in any case

    def examples(self, fields: Fields, findings: Findings) -> Iterator[LabelledText]:
        if not all(map(fields.has_column, _LABELLED)):
            raise unknown_layout(fields, '"text" and "label"', {"": _LABELLED})
        fields.require_named(_LABELLED)
        text, second = fields.take_string("text", default=""), fields.take_string("text_pair", default="")
        if text.strip():
            yield LabelledText(self._cut((text, second) if second.strip() else text, findings), self._label(fields))
        fields.take("label")  # of a record that is skipped, where it would pass for a key that is not used

    def _label(self, fields: Fields) -> str:
        label = _label_text(_take_label(fields), fields.title("label"))
        folded = unicodedata.normalize("NFKC", label).casefold()
        known, place = self._first_seen.setdefault(folded, (label, fields.raw.place))
        if known != label:
            raise DataError(
                f"the label {quoted(label)} differs only in letter case or width from {quoted(known)} of {place}; "
                "spell them alike if they are one class, and otherwise further apart"
            )
        return known


def _label_text(value: object, title: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and abs(value) < 2**64 and value == int(value):
        return str(int(value))
    if isinstance(value, list):
        raise DataError(f"{title} is the list {brief(value)}, but a classifier learns one label for each text")
    if isinstance(value, float):
        raise DataError(f"{title} is the fraction {brief(value)}, but a classifier learns classes, not scores")
    if value is None or (isinstance(value, str) and not value.strip()):
        raise DataError(f"{title} is empty; give every text a label, or leave this one out")
    if not isinstance(value, str):
        raise DataError(f"{title} must be a string, a whole number or a boolean, not {brief(value)}")
    require_unicode(value)
    return unicodedata.normalize("NFC", value.strip())


def _take_label(fields: Fields) -> object:
    """A cell gives what JSON would have in its place."""
    if not fields.raw.has_cells:
        return fields.take("label")
    cell = (fields.peek("label") or "").strip()
    if _LISTED_LABELS.fullmatch(cell):
        return fields.take_nested("label")
    fields.take("label")
    if _DECIMAL.fullmatch(cell):
        return float(cell.replace(",", "."))
    return {"true": True, "false": False}.get(cell.lower(), cell)


class _PairReader(_EncoderReader[TextPair]):
    fields = (*_PAIRED, "negative")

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
        if not all(map(fields.has_column, _PAIRED)):
            raise unknown_layout(fields, '"anchor" and "positive"', {"": _PAIRED})
        fields.require_named(_PAIRED)
        texts = [fields.take_string(field, default="") for field in _PAIRED]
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
