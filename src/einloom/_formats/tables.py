"""CSV and TSV as spreadsheets save them: with any separator, a title above the header, and empty rows and columns."""

from __future__ import annotations

import csv
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, islice, pairwise, zip_longest
from typing import NamedTuple

from einloom._errors import DataError

SEPARATORS = (",", ";", "\t", "|")
CERTAIN = 2  # the weight of names that makes a row the header, whatever is above it
_NO_SEPARATOR = "\uffff"  # for a table of one column, whose commas a spreadsheet may leave unquoted
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t|]*', re.IGNORECASE)
_LINES_SEARCHED, _CHARACTERS_SEARCHED = 200, 100_000  # for the header
_RULE = re.compile(r"\s*(:?-{3,}:?\s*)?")  # under the header of a table in Markdown
_TOTAL, _NUMBER = re.compile("(grand )?totals?:?", re.IGNORECASE), re.compile("[-+0-9.,]+")
_LONGEST_CELL = 2**31 - 1


class _Header(NamedTuple):
    cells: list[str]
    separator: str
    last_line: int
    rows_above: int  # those that are not empty
    weight: int  # of those of its names that are sought


class _Padding(NamedTuple):
    is_before: bool  # the text of each cell
    is_after: bool


def table_records(
    lines: Iterator[str], origin: object, sought: Mapping[str, int], remark: Callable[[str], None]
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under its columns' names, after the number of its line.

    `sought` has names in lower case, each with its weight as a sign of the header.
    """
    start = _first_lines(lines)
    separators: Sequence[str] = SEPARATORS
    if start and (declared := _DECLARED.fullmatch(start[0].strip(" "))) and declared[1] != '"':
        separators, start[0] = [declared[1]], ""
    if (header := _find_header(start, separators, sought)) is None:
        return
    if header.rows_above:
        remark(f"{origin}:{header.last_line}: this is taken as the header, and what is above it as a title")
    names = _names(header, origin, sought)
    named = max(index for index, cell in enumerate(header.cells, 1) if cell.strip())
    remarked: set[str] = set()

    def remark_once(line: int, words: str) -> None:
        if words not in remarked:
            remarked.add(words)
            remark(f"{origin}:{line}: {words}")

    body = start[header.last_line :]
    rows = _rows(chain(body, lines), header, _padding(header, body), origin, remark_once)
    for (line, cells), following in pairwise(chain((row for row in rows if _filled(row[1])), [(0, list[str]())])):
        if named > 1 and (_is_repeat(cells, header) or _is_rule(cells, header)):
            continue
        if named > 1 and not following[1] and _is_total(cells):
            remark_once(line, "the last row is taken as a total, and left out")
            continue
        if len(cells) > len(names) and _filled(cells[named:]):
            raise DataError(
                f"{origin}:{line}: this row has {len(cells)} cells, but the header has {named}; "
                f"put a cell that holds {header.separator!r} in double quotes"
            )
        if len(cells) < named:
            remark_once(line, "a row's missing cells count as empty; a cell with a line break needs double quotes")
        elif len(cells) > len(names):
            remark_once(line, "a row has more cells than the header, but the last are empty")
        cells += [""] * (len(names) - len(cells))
        yield line, {name: cell for name, cell, given in zip(names, cells, header.cells) if cell or given.strip()}


def _first_lines(lines: Iterator[str]) -> list[str]:
    first, characters = [], 0
    for line in islice(lines, _LINES_SEARCHED):
        first.append(line)
        if (characters := characters + len(line)) > _CHARACTERS_SEARCHED:
            break
    return first


def _find_header(lines: list[str], separators: Sequence[str], sought: Mapping[str, int]) -> _Header | None:
    """The first row with names that are sought, or else the first that is as wide as most."""
    tables = [list(_candidates(lines, separator, sought)) for separator in separators]
    plausible = [
        row
        for rows in tables
        for row in rows
        # One such word proves little in a row that comes after others as wide.
        if row.weight >= CERTAIN or (row.weight and all(_is_title(above, row) for above in rows[: row.rows_above]))
    ]
    if plausible:
        return min(plausible, key=lambda row: (row.weight < CERTAIN, row.last_line, -row.weight, -len(row.cells)))
    rows = max(tables, key=_regularity)
    widths = Counter(_filled(row.cells) for row in rows)
    return next((row for row in rows if _filled(row.cells) >= widths.most_common(1)[0][0]), None)


def _candidates(lines: list[str], separator: str, sought: Mapping[str, int]) -> Iterator[_Header]:
    feed, last_line, above = _Feed(iter(lines)), 0, 0
    reader = csv.reader(feed, delimiter=separator, strict=True)
    while last_line < len(lines):
        try:
            cells = _next_row(reader) or []
        except csv.Error:
            cells = feed.only_first().split(separator)
        last_line += len(feed.taken)
        feed.taken.clear()
        if _filled(cells):
            weight = sum(sought.get(name, 0) for name in {_name(cell).lower() for cell in cells})
            yield _Header(cells, separator, last_line, above, weight)
            above += 1


def _is_title(above: _Header, header: _Header) -> bool:
    is_narrower = _filled(above.cells) < max(_filled(header.cells), 2)
    return is_narrower or len(header.cells) == 1 or above.cells[0].rstrip().endswith(":")


def _regularity(rows: list[_Header]) -> tuple[int, int]:
    """How many rows have the commonest number of cells, if that is several, and then that number."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def _names(header: _Header, origin: object, sought: Mapping[str, int]) -> list[str]:
    names: dict[str, None] = {}
    for number, name in enumerate(map(_name, header.cells), 1):
        if name in names and name.lower() in sought:
            raise DataError(f"{origin}:{header.last_line}: two columns are called {name!r:.60}; rename or remove one")
        while not name or name in names:
            name = f"{name} column {number}".lstrip()
        names[name] = None
    return list(names)


def _padding(header: _Header, body: list[str]) -> _Padding:
    """A cell's spaces belong to it, unless the header and most rows have them at their first separator."""

    def is_telling(cells: list[str]) -> bool:
        """A cell that had to be quoted may start right at its separator, even among padded ones."""
        if len(cells) < 2 or not cells[1] or _is_rule(cells, header):
            return False
        return cells[1].startswith(" ") or not any(sign in cells[1] for sign in (header.separator, '"', "\n"))

    rows = [row.cells for row in _candidates(body, header.separator, {}) if is_telling(row.cells)]

    def holds_for_most(is_padded: Callable[[list[str]], bool]) -> bool:
        return len(header.cells) > 1 and is_padded(header.cells) and 2 * sum(map(is_padded, rows)) > len(rows)

    is_before = holds_for_most(lambda cells: cells[1].startswith(" "))
    return _Padding(is_before, is_before and holds_for_most(lambda cells: (cells[0] or cells[1]).endswith(" ")))


def _rows(
    lines: Iterator[str], header: _Header, padding: _Padding, origin: object, remark: Callable[[int, str], None]
) -> Iterator[tuple[int, list[str]]]:
    width = len(header.cells)
    separator = header.separator if width > 1 else _NO_SEPARATOR
    feed, number = _Feed(lines), header.last_line + 1
    reader = csv.reader(feed, delimiter=separator, skipinitialspace=padding.is_before, strict=True)
    is_unquoted = False  # programs write tabs with no quoting at all, which shows in a quote that closes no cell
    while True:
        try:
            cells = _next_row(reader)
        except csv.Error as error:
            cells, is_unquoted = feed.only_first().split(separator), True
            if separator not in ("\t", _NO_SEPARATOR) or len(cells) != width:
                raise DataError(
                    f"{origin}:{number}: a quoted cell does not end as it should ({error}); "
                    'end it with a double quote, and write one inside it as ""'
                ) from None
            remark(number, "a double quote that closes no cell is read as text")
        if cells is None:
            return
        if separator == "\t" and all(line.count(separator) == width - 1 for line in feed.taken):
            if is_unquoted:
                cells = feed.only_first().split(separator)
            elif len(feed.taken) > 1:
                remark(number, "a quoted cell goes on over lines that could also be rows of their own")
        yield number, [cell.rstrip(" ") for cell in cells] if padding.is_after else cells
        number += len(feed.taken)
        feed.taken.clear()


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    previous = csv.field_size_limit(_LONGEST_CELL)  # which is the whole process's
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous)


class _Feed:
    """Lines for the library's reader. Those of the row that it is at can be read again."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._returned = lines, deque[str]()
        self.taken: list[str] = []

    def __iter__(self) -> _Feed:
        return self

    def __next__(self) -> str:
        self.taken.append(self._returned.popleft() if self._returned else next(self._lines))
        return self.taken[-1] + "\n"

    def only_first(self) -> str:
        self._returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return self.taken[0]


def _is_repeat(cells: list[str], header: _Header) -> bool:
    """Files that were joined keep their headers."""
    return all(
        _name(cell[:200]).lower() == _name(own).lower() for cell, own in zip_longest(cells, header.cells, fillvalue="")
    )


def _is_rule(cells: list[str], header: _Header) -> bool:
    return header.separator == "|" and all(map(_RULE.fullmatch, cells))


def _is_total(cells: list[str]) -> bool:
    title, *numbers = (cell.strip() for cell in cells if cell.strip())
    return bool(_TOTAL.fullmatch(title)) and all(map(_NUMBER.fullmatch, numbers))


def _name(cell: str) -> str:
    return cell.lstrip("\ufeff").strip().strip('"')


def _filled(cells: Sequence[str]) -> int:
    return sum(not cell.isspace() for cell in cells if cell)
