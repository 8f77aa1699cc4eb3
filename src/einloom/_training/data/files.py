"""The records, or the plain text, of a file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from einloom._errors import DataError
from einloom._formats.json_records import numbered_values
from einloom._formats.json_stream import array_items, successive_values
from einloom._formats.tables import CERTAIN, SEPARATORS, table_records
from einloom._formats.text_file import pieces_of, split_lines
from einloom._training.data.arrow import parquet_records
from einloom._training.data.fields import FIELDS, plain_name
from einloom._training.data.quoting import brief
from einloom._training.data.raw import PlainText, RawRecord

_JSON, _TABLE, _PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
RECORD_SUFFIXES = _JSON + _TABLE + _PARQUET
_WHY_UNREADABLE = {
    **dict.fromkeys(
        (".xlsx", ".xlsm", ".xls", ".ods", ".numbers"),
        'is a workbook; save its sheet as "CSV UTF-8" (File, Save As), and give that file',
    ),
    **dict.fromkeys((".gz", ".bz2", ".xz", ".zst", ".zip"), "is compressed; unpack it first"),
    ".arrow": "is in Arrow's format; give el.finetune what datasets.load_from_disk makes of it, or use Parquet",
}
_LOOKS_LIKE_RECORDS = re.compile(r'\s*(\[\s*)?\{\s*"')
_MAY_BECOME_RECORDS = re.compile(r"[\s\ufeff]*(\[\s*)?(\{\s*)?")
_OPENS_ARRAY, _OPENS_OBJECT = re.compile(r"[\s\ufeff]*\["), re.compile(r"[\s\ufeff]*\{")
_HEADER_CHARACTERS = 1000


def read_file(
    path: Path, columns: Mapping[str, str], remark: Callable[[str], None], wants_text: bool
) -> Iterator[RawRecord | PlainText]:
    """Unless the reader `wants_text`, what starts like a table is one, whatever its name."""
    suffix = path.suffix.lower()
    if suffix in _PARQUET:
        yield from parquet_records(path)
        return
    try:
        start, pieces = _start_of(pieces_of(path))
    except DataError:
        refuse_by_suffix(path)
        raise
    if suffix in _JSON or _LOOKS_LIKE_RECORDS.match(start):
        for line, value in _json_values(start, pieces, path):
            if not isinstance(value, dict):
                raise DataError(f"{path}:{line}: a record must be a JSON object, not {brief(value)}")
            yield RawRecord(f"{path}:{line}", value, value)
    elif suffix in _TABLE or columns or (not wants_text and _starts_with_header(start)):
        sought = dict.fromkeys(FIELDS, 1) | dict.fromkeys(map(plain_name, columns.values()), CERTAIN)
        lines = split_lines(chain([start], pieces))
        for line, cells in table_records(lines, path, sought, remark):
            yield RawRecord(f"{path}:{line}", cells, cells, has_cells=True)
    else:
        if suffix in (".xlsx", ".arrow"):
            refuse_by_suffix(path)
        if _starts_with_header(start):
            remark(f"{path}: this is read as plain text; if it is a table, end its name with .csv or .tsv")
        yield PlainText(str(path), chain([start], pieces))


def refuse_by_suffix(path: Path) -> None:
    if path.exists() and (why := _WHY_UNREADABLE.get(path.suffix.lower())):
        raise DataError(f"{path} {why}") from None


def _start_of(pieces: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Enough to tell records from text, and the rest."""
    start: list[str] = []
    for piece in pieces:
        start.append(piece)
        if piece.strip() and not _MAY_BECOME_RECORDS.fullmatch("".join(start)):
            break
    return "".join(start), pieces


def _json_values(start: str, rest: Iterator[str], path: Path) -> Iterator[tuple[int, Any]]:
    pieces = chain([start], rest)
    if _OPENS_ARRAY.match(start):
        return array_items(pieces, path, "one object")
    first_line, is_ended, _ = start.lstrip().partition("\n")
    if _OPENS_OBJECT.match(start) and is_ended and first_line.rstrip().endswith(("{", "[", ",", ":")):
        return successive_values(pieces, path)
    return numbered_values(split_lines(pieces), path)


def _starts_with_header(text: str) -> bool:
    line = text[:_HEADER_CHARACTERS].partition("\n")[0]
    return any(sum(plain_name(cell) in FIELDS for cell in line.split(separator)) > 1 for separator in SEPARATORS)
