"""The records, or the plain text, of a file."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path

from einloom._errors import DataError
from einloom._formats.json_records import numbered_values
from einloom._formats.text_file import read_text
from einloom._training.data.raw import PlainText, RawRecord

_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".arrow")
_LOOKS_LIKE_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_file(path: Path) -> Iterator[RawRecord | PlainText]:
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        raise DataError(f"{path} is a table; convert it to JSON Lines")
    text = read_text(path)
    if suffix not in _RECORD_SUFFIXES and not _LOOKS_LIKE_RECORDS.match(text):
        yield PlainText(str(path), iter([text]))
        return
    for line, value in numbered_values(text.split("\n"), path):
        if not isinstance(value, dict):
            raise DataError(f"{path}:{line}: a record must be a JSON object, not {json.dumps(value):.40}")
        yield RawRecord(f"{path}:{line}", value, value)
