"""Text files as people save them: with a byte-order mark, in UTF-16, or with Windows line ends."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterable, Iterator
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
_PIECE = 1 << 16  # bytes


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def decode(content: bytes, origin: object, error: type[Error] = DataError) -> str:
    """The text with "\\n" as its only line end."""
    encoding = _encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as failure:
        raise error(_undecodable(failure, encoding, origin, first_line=1)) from None
    return _checked(_with_newlines(text), origin, 1, error)


def lines_of(file: IO[bytes], origin: object) -> Iterator[str]:
    """One at a time, as they arrive, and without their ends."""
    if file.seekable():
        start = file.read(_LONGEST_MARK)
        file.seek(-len(start), io.SEEK_CUR)
    else:
        start = cast(io.BufferedReader, file).peek(_LONGEST_MARK)
    text = io.TextIOWrapper(file, _encoding(start))
    number = 0
    try:
        for number, line in enumerate(text, 1):
            if line := _checked(line, origin, number, DataError):
                yield line.removesuffix("\n")
    except UnicodeDecodeError as failure:
        # The wrapper decodes more bytes only once it has given out all of its whole lines.
        raise DataError(_undecodable(failure, text.encoding, origin, first_line=number + 1)) from None
    finally:
        if not file.closed:
            text.detach()


def pieces_of(path: Path) -> Iterator[str]:
    """What `read_text` gives, some thousands of characters at a time, however long its lines are."""
    try:
        with path.open("rb") as file:
            content = file.read(_PIECE)
            encoding, line, is_first = _encoding(content), 1, True
            decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
            while True:
                piece = decoder.decode(content, final=not content)
                _refuse_nul(piece, path, line, DataError)
                yield piece.removeprefix("\ufeff") if is_first else piece
                if not content:
                    return
                content, line, is_first = file.read(_PIECE), line + piece.count("\n"), False
    except UnicodeDecodeError as failure:
        raise DataError(_undecodable(failure, encoding, path, line)) from None
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Not as splitlines(), which also cuts at characters that JSON strings and cells may hold."""
    begun: list[str] = []
    for piece in pieces:
        *ended, rest = piece.split("\n")
        if ended:
            ended[0], begun = "".join([*begun, ended[0]]), []
            yield from ended
        begun.append(rest)
    if last := "".join(begun):
        yield last


def _encoding(start: bytes) -> str:
    return next((name for mark, name in _MARKS if start.startswith(mark)), "utf-8")


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _undecodable(failure: UnicodeDecodeError, encoding: str, origin: object, first_line: int) -> str:
    before = failure.object[: failure.start].decode(failure.encoding)
    line = first_line + _with_newlines(before).count("\n")
    return f"{origin}:{line}: this is not {encoding.upper()} text; save the file as UTF-8"


def _checked(text: str, origin: object, first_line: int, error: type[Error]) -> str:
    _refuse_nul(text, origin, first_line, error)
    return text.removeprefix("\ufeff") if first_line == 1 else text


def _refuse_nul(text: str, origin: object, first_line: int, error: type[Error]) -> None:
    if (position := text.find("\0")) >= 0:
        line = first_line + text.count("\n", 0, position)
        raise error(f"{origin}:{line}: a NUL byte, as in a binary file or unmarked UTF-16; save the file as UTF-8")
