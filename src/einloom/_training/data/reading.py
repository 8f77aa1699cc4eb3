"""One pass over a source. All of it is checked and tokenised here, so that nothing in it can stop a run later."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ClassVar, Generic

import numpy as np

from einloom._errors import ArgumentError, CheckpointError, DataError, OutOfRangeError
from einloom._training.data.dataset import Dataset
from einloom._training.data.fields import Fields, absent_column
from einloom._training.data.quoting import option, quoted
from einloom._training.data.raw import BareText, PlainText, RawRecord
from einloom._training.data.source import DataSource
from einloom._training.data.stores import E, ExampleStore, StoredExamples

DEFAULT_MAX_LENGTH = 1024
_MOST_REMARKS_KEPT = 10_000


@dataclass
class Findings:
    """Of one record."""

    remarks: list[str] = field(default_factory=list)
    was_cut: bool = False


class RecordReader(ABC, Generic[E]):
    """Makes one kind of example."""

    fields: ClassVar[tuple[str, ...]]  # those that it may read
    field_of_bare_text: ClassVar[str] = "text"
    takes_plain_text: ClassVar[bool] = False
    why_skipped: str
    why_empty: str  # what to say of a source whose records were all skipped

    def __init__(self, store: ExampleStore[E], max_length: int) -> None:
        self.store, self.max_length = store, max_length

    @abstractmethod
    def examples(self, fields: Fields, findings: Findings) -> Iterable[E]: ...

    def windows(self, text: PlainText) -> Iterable[E]:
        raise DataError("this is plain text, but records are needed: JSON Lines, or a .csv, .tsv or .parquet table")

    def unused(self, fields: Fields) -> Iterable[str]:
        return map(not_used, fields.unused())


def not_used(key: str) -> str:
    return f"the key {quoted(key)} is not used"


def length_limit(max_length: int | None, most: int, what: str = "the model's context length") -> int:
    limit = min(DEFAULT_MAX_LENGTH, most) if max_length is None else max_length
    if not 2 <= limit <= most:
        raise ArgumentError(f"--max-length must be from 2 to {what} of {most}, not {limit}")
    return limit


def read_all(source: DataSource, reader: RecordReader[E]) -> Dataset[E]:
    for name, column in source.columns.items():
        if name not in reader.fields:
            raise ArgumentError(f"{option(name, column)} is of no use here; the fields are {', '.join(reader.fields)}")
    reading = _Reading(source, reader)
    for item in source.read(reader.takes_plain_text):
        if isinstance(item, PlainText):
            reading.add_text(item)
        elif isinstance(item, BareText):
            record = {reader.field_of_bare_text: item.text}
            reading.add_record(RawRecord(item.place, record, record))
        else:
            reading.add_record(item)
    return reading.dataset()


class _Reading(Generic[E]):
    def __init__(self, source: DataSource, reader: RecordReader[E]) -> None:
        self._source, self._reader = source, reader
        self._record_of = array("i")
        self._remarks: dict[str, str] = {}  # with the first place of each
        self._records = self._truncated = self._skipped = 0
        self._unseen = dict(source.columns)  # the named columns that no record has had
        self._first_columns = ""

    def add_record(self, raw: RawRecord) -> None:
        findings = Findings()
        with placed(raw.place):
            fields = Fields(raw, self._source.columns)
            if raw.has_cells and not self._records:  # every row is like the first, so this need not wait for the last
                fields.require_named(fields.named)
            examples = list(self._reader.examples(fields, findings))
        self._first_columns = self._first_columns or fields.columns
        for name in fields.found:
            self._unseen.pop(name, None)
        for remark in [*self._reader.unused(fields), *findings.remarks]:
            if len(self._remarks) < _MOST_REMARKS_KEPT:
                self._remarks.setdefault(remark, raw.place)
        self._keep(examples)
        self._truncated += bool(examples) and findings.was_cut

    def add_text(self, text: PlainText) -> None:
        """Each window counts as a record, so that a share of one file can be held out."""
        before = self._records
        with placed(text.place):
            for example in self._reader.windows(text):
                self._keep([example])
        if self._records == before:
            self._keep([])

    def dataset(self) -> Dataset[E]:
        source, reader = self._source, self._reader
        if not self._records:
            raise DataError(f"{source.name} has no records")
        for name, column in self._unseen.items():
            raise DataError(f"{source.name}: {absent_column(name, column, self._first_columns or 'none')}")
        if not len(reader.store):
            raise DataError(f"{source.name} {reader.why_empty}")
        return Dataset(
            source.name,
            StoredExamples(reader.store, range(len(reader.store))),
            np.frombuffer(self._record_of, np.int32),
            reader.max_length,
            self._truncated,
            self._skipped,
            reader.why_skipped,
            [*source.remarks, *(f"{place}: {remark}" for remark, place in self._remarks.items())],
        )

    def _keep(self, examples: list[E]) -> None:
        for example in examples:
            self._reader.store.append(example)
            self._record_of.append(self._records)
        self._records += 1
        self._skipped += not examples


@contextmanager
def placed(place: str) -> Iterator[None]:
    try:
        yield
    except (DataError, OutOfRangeError, CheckpointError) as error:
        # A file that cannot be decoded has already given its name and line.
        raise DataError(error if str(error).startswith(f"{place}:") else f"{place}: {error}") from error
