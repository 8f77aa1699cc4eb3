"""Text files as people save them: with a byte-order mark, in UTF-16, or with Windows line ends."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from einloom._errors import DataError, Error

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LONGEST_MARK = 4
# Bad bytes become a lone surrogate, which no valid text holds, so that their line can be named.
_BAD_BYTES, _MARK_BAD_BYTES = "\udc80", "einloom.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, len(cast(UnicodeDecodeError, error).object)))


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def decode(content: bytes, origin: object, error: type[Error] = DataError) -> str:
    """The text with "\\n" as its only line end."""
    encoding = _encoding(content)
    text = content.decode(encoding, _MARK_BAD_BYTES)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _checked(text, encoding, origin, 1, error)


def lines_of(file: IO[bytes], origin: object) -> Iterator[str]:
    """One at a time, as they arrive, and without their ends."""
    if file.seekable():
        start = file.read(_LONGEST_MARK)
        file.seek(-len(start), io.SEEK_CUR)
    else:
        start = cast(io.BufferedReader, file).peek(_LONGEST_MARK)
    text = io.TextIOWrapper(file, _encoding(start), errors=_MARK_BAD_BYTES)
    try:
        for number, line in enumerate(text, 1):
            if line := _checked(line, text.encoding, origin, number, DataError):
                yield line.removesuffix("\n")
    finally:
        if not file.closed:
            text.detach()


def _encoding(start: bytes) -> str:
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")


def _checked(text: str, encoding: str, origin: object, first_line: int, error: type[Error]) -> str:
    for sign, cause in (
        (_BAD_BYTES, f"this is not {encoding.upper()} text"),
        ("\0", "a NUL byte, as in a binary file or unmarked UTF-16"),
    ):
        if (position := text.find(sign)) >= 0:
            line = first_line + text.count("\n", 0, position)
            raise error(f"{origin}:{line}: {cause}; save the file as UTF-8")
    return text.removeprefix("\ufeff") if first_line == 1 else text
