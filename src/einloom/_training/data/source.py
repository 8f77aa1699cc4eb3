"""Where data comes from: a file, a folder, or any iterable of records."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from einloom._errors import ArgumentError, DataError
from einloom._training.data.arrow import features_of, restored
from einloom._training.data.fields import checked_columns
from einloom._training.data.files import RECORD_SUFFIXES, read_file
from einloom._training.data.folders import data_files
from einloom._training.data.quoting import brief, listed, quoted
from einloom._training.data.raw import BareText, PlainText, RawRecord, SourceItem

_FORMS = "a path, or an iterable of records such as a list of dicts or a datasets.Dataset"


class DataSource:
    """`columns` has the user's column under the name of each field. `name` is what messages call an iterable."""

    def __init__(self, given: Any, columns: Mapping[str, str] | None = None, name: str = "data") -> None:
        self.columns = checked_columns(columns)
        self.remarks: list[str] = []  # on the source as a whole, or on a file of it
        self._given: Any = _path(given, name) if isinstance(given, str | os.PathLike) else _iterable(given, name)
        self.name = str(self._given) if isinstance(self._given, Path) else name
        self._begun: Iterator[SourceItem] | None = None

    def peek(self) -> SourceItem | None:
        """The first item, for a reader of records. Reading will give it again."""
        items = self.read(wants_text=False)
        first = next(items, None)
        self._begun = chain([] if first is None else [first], items)
        return first

    def read(self, wants_text: bool) -> Iterator[SourceItem]:
        begun, self._begun = self._begun, None
        if begun is not None:
            return begun
        self.remarks.clear()
        return self._of_files(self._given, wants_text) if isinstance(self._given, Path) else self._of_iterable()

    def _of_files(self, path: Path, wants_text: bool) -> Iterator[RawRecord | PlainText]:
        for file in data_files(path, self.remarks.append):
            yield from read_file(file, self.columns, self.remarks.append, wants_text)

    def _of_iterable(self) -> Iterator[RawRecord | BareText]:
        features = features_of(self._given)
        for index, item in enumerate(self._given):
            place = f"{self.name}[{index}]"
            if isinstance(item, Mapping):
                yield RawRecord(place, item, restored(item, features) if features else item)
            elif isinstance(item, os.PathLike) or (isinstance(item, str) and _names_a_file(item)):
                raise DataError(f"{place} is a path; for several files, give their folder or a pattern with *")
            elif isinstance(item, str):
                yield BareText(place, str(item))
            else:
                example = '{"messages": [...]}' if isinstance(item, list) else '{"text": "..."}'
                raise DataError(f"{place}: a record must be a dict, such as {example}, not {brief(item)}")


def _path(given: str | os.PathLike[Any], name: str) -> Path:
    text = os.fsdecode(given)
    if not text or "\0" in text or ("\n" in text and not os.path.lexists(text)):
        raise DataError(f"{name} must be {_FORMS}, not {text!r:.40}; put a text in a list")
    return Path(os.path.expanduser(text))


def _iterable(given: Any, name: str) -> Any:
    if isinstance(given, Mapping):
        if given and all(hasattr(split, "features") for split in given.values()):
            split = "train" if "train" in given else next(iter(given))
            raise DataError(f"{name} has the splits {listed(given)}; give one of them, as in {name}[{quoted(split)}]")
        raise DataError(
            f"{name} is one dict, with the keys {listed(given)}, but must be {_FORMS}; put a record in a list, "
            f"or make records of columns with [dict(zip({name}, row)) for row in zip(*{name}.values())]"
        )
    if hasattr(given, "itertuples"):  # pandas
        if len(set(given.columns)) < len(given.columns):
            raise DataError(f"{name} has two columns of one name, among {listed(given.columns)}; remove one")
        return given.to_dict("records")
    if hasattr(given, "to_pylist"):  # Arrow
        return [restored(row, {}) if isinstance(row, dict) else row for row in given.to_pylist()]
    is_iterable = hasattr(given, "__iter__") or hasattr(given, "__getitem__")
    if not is_iterable or isinstance(given, bytes | bytearray | io.IOBase) or getattr(given, "ndim", 1) == 0:
        raise ArgumentError(f"{name} must be {_FORMS}, not {type(given).__name__}")
    return given


def _names_a_file(text: str) -> bool:
    return text[-10:].lower().endswith((*RECORD_SUFFIXES, ".txt")) and os.path.isfile(os.path.expanduser(text))
