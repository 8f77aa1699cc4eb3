"""Text files as people save them: with a byte-order mark, in UTF-16, or with Windows line ends."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from einloom._errors import DataError

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BAD_BYTES, _MARK_BAD_BYTES = "\udc80", "einloom.mark"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, cast(UnicodeDecodeError, error).end))


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def decode(content: bytes, origin: object) -> str:
    """The text with "\\n" as its only line end."""
    return "".join(_decoded(io.BytesIO(content), origin))


def lines_of(file: IO[bytes], origin: object) -> Iterator[str]:
    """From the start of the file, one at a time and without their ends."""
    return (line.removesuffix("\n") for line in _decoded(file, origin))


def _decoded(file: IO[bytes], origin: object) -> Iterator[str]:
    file.seek(0)
    start = file.read(4)
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")
    file.seek(0)
    # Bad bytes become a lone surrogate, which no valid text holds, so that their line can be named.
    text = io.TextIOWrapper(file, encoding, errors=_MARK_BAD_BYTES)
    try:
        for number, line in enumerate(text, 1):
            if _BAD_BYTES in line:
                raise DataError(f"{origin}:{number}: this is not {encoding.upper()} text; save the file as UTF-8")
            if "\0" in line:
                cause = "a NUL byte, as in a binary file or unmarked UTF-16"
                raise DataError(f"{origin}:{number}: {cause}; save the file as UTF-8")
            if line := line.removeprefix("\ufeff") if number == 1 else line:
                yield line
    finally:
        if not file.closed:
            text.detach()
