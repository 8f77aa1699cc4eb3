"""Texts with a label each, for a classifier."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from einloom._errors import DataError
from einloom._terminal.text import counted
from einloom._text.tokenizer import Tokenizer, require_unicode
from einloom._text.truncation import CutText
from einloom._training.data.advice import unknown_layout
from einloom._training.data.dataset import Dataset
from einloom._training.data.fields import Fields
from einloom._training.data.quoting import brief, quoted
from einloom._training.data.reading import Findings, read_all
from einloom._training.data.source import DataSource
from einloom._training.data.stores import ExampleStore
from einloom._training.data.texts import LABELLED, CutTexts, EncoderReader, text_digest
from einloom.models._text_reader import TextReader

# As a spreadsheet may write one. A comma before three digits may also group thousands.
_DECIMAL = re.compile(r"-?[0-9]*(\.[0-9]+|,[0-9]{1,2})([eE][-+]?[0-9]+)?|-?[0-9]+[eE][-+][0-9]+")
_LISTED_LABELS = re.compile(r"""\[[\d"'].*\]""")
_MOST_LABELS_SHOWN = 10


class LabelledText(NamedTuple):
    text: CutText
    label: str


def read_labelled(source: DataSource, reader: TextReader, max_length: int | None) -> Dataset[LabelledText]:
    return read_all(source, _LabelledReader(_LabelledTextStore(reader._tokenizer), reader, max_length))


class _LabelledTextStore(ExampleStore[LabelledText]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._texts = CutTexts(tokenizer)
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
        return text_digest(example.text) + len(label).to_bytes(8, "little") + label

    def shown(self, example: LabelledText) -> Iterator[tuple[str, str]]:
        yield "text", self._texts.decoded(example.text)
        yield "LABEL", example.label

    def summary(self, examples: Sequence[LabelledText]) -> str:
        counts = Counter(example.label for example in examples)
        shown = [f"{number:,} {quoted(label)}" for label, number in counts.most_common(_MOST_LABELS_SHOWN)]
        shown += ["..."] * (len(counts) > _MOST_LABELS_SHOWN)
        return f"{counted(len(examples), 'text')} with {counted(len(counts), 'label')} ({', '.join(shown)})"


class _LabelledReader(EncoderReader[LabelledText]):
    fields = (*LABELLED, "text_pair")

    def __init__(self, store: ExampleStore[LabelledText], reader: TextReader, max_length: int | None) -> None:
        super().__init__(store, reader, max_length)
        self._first_seen: dict[str, tuple[str, str]] = {}  # a label and its place, under its letters in any case

    def examples(self, fields: Fields, findings: Findings) -> Iterator[LabelledText]:
        if not all(map(fields.has_column, LABELLED)):
            raise unknown_layout(fields, '"text" and "label"', {"": LABELLED})
        fields.require_named(LABELLED)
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
