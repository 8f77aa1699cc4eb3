"""Where data comes from: a file, a folder, or any iterable of records."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from einloom._training.data.fields import checked_columns
from einloom._training.data.files import read_file
from einloom._training.data.raw import PlainText, RawRecord


class DataSource:
    """`columns` has the user's column under the name of each field. `name` is what messages call an iterable."""

    def __init__(self, given: Any, columns: Mapping[str, str] | None = None, name: str = "data") -> None:
        self.columns = checked_columns(columns)
        self.remarks: list[str] = []  # on the source as a whole
        self._given = Path(given).expanduser() if isinstance(given, str | os.PathLike) else given
        self.name = str(self._given) if isinstance(self._given, Path) else name
        self._begun: Iterator[RawRecord | PlainText] | None = None

    def peek(self) -> RawRecord | PlainText | None:
        """The first item, which reading will give again."""
        items = self.read()
        first = next(items, None)
        self._begun = chain([] if first is None else [first], items)
        return first

    def read(self) -> Iterator[RawRecord | PlainText]:
        begun, self._begun = self._begun, None
        if begun is not None:
            return begun
        if isinstance(self._given, Path):
            return read_file(self._given)
        return (RawRecord(f"{self.name}[{index}]", item, item) for index, item in enumerate(self._given))
