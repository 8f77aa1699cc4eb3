"""Python's regular expressions in llguidance's dialect, which is Rust's.

The two read much of the same text differently: `[[:alpha:]]`, `[a&&b]`, `\\<`, `\\s`, a letter's other case. So Python
parses the pattern, and it is written out again with nothing but code points, groups and counts.
"""

from __future__ import annotations

import re
import sys
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import numpy as np

ANY_TEXT = "(?s:.*)"
_LONGEST_PATTERN = 100_000
_LONGEST_OUTPUT = 4_000_000  # a class such as \w takes 10,000 characters
_DEEPEST_NESTING = 50
_MOST_REPEATS = 1_000_000
_MOST_SCANNED_CLASSES = 64  # each takes a pass over all of Unicode
_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
_UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive repetition",
}
_SURROGATES = range(0xD800, 0xE000)

_Parsed = tuple[Any, Any]  # an operation of Python's parser, with its argument


class PatternError(Exception):
    """Says why a pattern cannot be enforced."""


class PatternSyntaxError(PatternError):
    """Python cannot read the pattern."""


class WholePattern(str):
    """A schema's pattern, rewritten so that it is anchored at both ends and nowhere else."""

    @property
    def unanchored(self) -> str:
        return self[1:-1]


class PatternWriter:
    """For all the patterns of one request, which share a bound on their cost."""

    def __init__(self, for_schema: bool) -> None:
        # JSON Schema follows JavaScript, where \w is ASCII, but Python's validators do not. Both must be satisfied.
        self._ascii_categories = set(_CATEGORIES) if for_schema else {"DIGIT", "NOT_DIGIT"}
        self._for_schema = for_schema
        self._scanned: set[tuple[str, int]] = set()
        self._length = 0

    def whole(self, pattern: str) -> str:
        """For the texts that `re.fullmatch` accepts."""
        nodes, flags = _parse(pattern)
        return self._sequence(nodes, flags, before="", after="", depth=0)

    def anywhere(self, pattern: str) -> WholePattern:
        """For the whole texts in which `re.search` finds a match."""
        nodes, flags = _parse(pattern)
        return WholePattern(f"^(?:{self._sequence(nodes, flags, before=ANY_TEXT, after=ANY_TEXT, depth=0)})$")

    def _sequence(self, nodes: list[_Parsed], flags: int, before: str | None, after: str | None, depth: int) -> str:
        """`before` is what may precede this unless it has an anchor, or None where it may not have one. So `after`."""
        if depth > _DEEPEST_NESTING:
            raise PatternError(f"its groups nest more than {_DEEPEST_NESTING} deep")
        while nodes and before is not None and _is_anchor(nodes[0], "AT_BEGINNING"):
            nodes, before = nodes[1:], ""
        while nodes and after is not None and _is_anchor(nodes[-1], "AT_END"):
            nodes, after = nodes[:-1], ""
        if not nodes:
            return (before or "") + (after or "")
        last = len(nodes) - 1
        return "".join(
            self._node(node, flags, before if index == 0 else None, after if index == last else None, depth)
            for index, node in enumerate(nodes)
        )

    def _node(self, node: _Parsed, flags: int, before: str | None, after: str | None, depth: int) -> str:
        operation, argument = str(node[0]), node[1]
        if operation == "BRANCH":
            branches = (self._sequence(list(branch), flags, before, after, depth + 1) for branch in argument[1])
            return f"(?:{'|'.join(branches)})"
        if operation == "SUBPATTERN":
            _, added, removed, inner = argument
            outer = flags & ~re.ASCII if added & re.UNICODE else flags
            return self._sequence(list(inner), (outer | added) & ~removed, before, after, depth + 1)
        if operation in ("MAX_REPEAT", "MIN_REPEAT"):  # laziness has no bearing on which texts match
            written = self._repeat(argument, flags, depth)
        elif operation in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            written = self._character(operation, argument, flags)
            self._length += len(written)
            if self._length > _LONGEST_OUTPUT:
                raise PatternError("it has too many large classes; repeat one with a count, as in \\w{8}")
        elif operation == "AT":
            raise PatternError("it has a word boundary, or an anchor that is not at its start or end")
        else:
            raise PatternError(f"it has {_UNSUPPORTED.get(operation, operation)}")
        return (before or "") + written + (after or "")

    def _repeat(self, argument: Any, flags: int, depth: int) -> str:
        least, most, inner = argument
        is_open = str(most) == "MAXREPEAT"
        if (least if is_open else most) > _MOST_REPEATS:
            raise PatternError(f"it counts more than {_MOST_REPEATS:,} repeats")
        return f"(?:{self._sequence(list(inner), flags, None, None, depth + 1)}){{{least},{'' if is_open else most}}}"

    def _character(self, operation: str, argument: Any, flags: int) -> str:
        if operation == "ANY":
            if flags & re.DOTALL:
                return "(?s:.)"
            return r"[^\n\r\x{2028}\x{2029}]" if self._for_schema else r"[^\n]"
        if operation == "IN":
            is_negated = str(argument[0][0]) == "NEGATE"
            members = [(str(kind), value) for kind, value in argument if str(kind) != "NEGATE"]
        else:
            is_negated, members = operation == "NOT_LITERAL", [("LITERAL", argument)]
        if operation == "LITERAL" and flags & re.IGNORECASE:
            return _class_of([(ord(case), ord(case)) for case in _cases(chr(argument), flags & re.ASCII)])
        if flags & re.IGNORECASE or any(kind == "CATEGORY" for kind, _ in members):
            return self._scanned_class(members, is_negated, flags & (re.IGNORECASE | re.ASCII))
        if operation == "LITERAL" and argument not in _SURROGATES:
            return _code_point(argument)
        return _class_of([value if kind == "RANGE" else (value, value) for kind, value in members], is_negated)

    def _scanned_class(self, members: list[tuple[str, Any]], is_negated: bool, flags: int) -> str:
        """The characters that match both as Python reads the class, and with some of its categories in ASCII."""
        sources, narrowed = [], []
        for kind, value in members:
            category = str(value).removeprefix("CATEGORY_")
            if kind == "CATEGORY":
                source = _CATEGORIES[category]
            else:
                low, high = value if kind == "RANGE" else (value, value)
                source = rf"\U{low:08x}-\U{high:08x}"
            sources.append(source)
            narrowed.append(f"(?a:[{source}])" if category in self._ascii_categories else f"[{source}]")
        second_reading = f"(?{'!' if is_negated else '='}{'|'.join(narrowed)})"
        both = f"{second_reading}[{'^' * is_negated}{''.join(sources)}]"
        self._scanned.add((both, flags))
        if len(self._scanned) > _MOST_SCANNED_CLASSES:
            raise PatternError(f"it has over {_MOST_SCANNED_CLASSES} different classes with a category or without case")
        return _matching_characters(both, flags)


def escaped(text: str) -> str:
    return "".join(_code_point(ord(character)) for character in text)


def _parse(pattern: str) -> tuple[list[_Parsed], int]:
    if len(pattern) > _LONGEST_PATTERN:
        raise PatternError(f"it has over {_LONGEST_PATTERN:,} characters")
    try:
        parsed = import_module("re._parser").parse(pattern)  # which has no type stubs
    except RecursionError:
        raise PatternError(f"its groups nest more than {_DEEPEST_NESTING} deep") from None
    except (re.error, OverflowError, ValueError) as error:
        raise PatternSyntaxError(f"it is not a valid regular expression ({error})") from None
    return list(parsed), parsed.state.flags


def _is_anchor(node: _Parsed, name: str) -> bool:
    return str(node[0]) == "AT" and str(node[1]) in (name, f"{name}_STRING")


def _cases(letter: str, flags: int) -> list[str]:
    forms = sorted({letter, letter.lower(), letter.upper()})
    return [form for form in forms if re.fullmatch(re.escape(letter), form, flags | re.IGNORECASE)]


def _code_point(code: int) -> str:
    return chr(code) if chr(code).isascii() and chr(code).isalnum() else rf"\x{{{code:x}}}"


def _span(low: int, high: int) -> str:
    return _code_point(low) if low == high else f"{_code_point(low)}-{_code_point(high)}"


def _class_of(ranges: list[tuple[int, int]], is_negated: bool = False) -> str:
    """No text has surrogates, and Rust cannot name them."""
    below = [(low, min(high, _SURROGATES.start - 1)) for low, high in ranges]
    above = [(max(low, _SURROGATES.stop), high) for low, high in ranges]
    members = "".join(_span(low, high) for low, high in below + above if low <= high)
    if not members:
        return "(?s:.)" if is_negated else r"[^\x{0}-\x{10ffff}]"
    return f"[{'^' * is_negated}{members}]"


@cache
def _all_characters() -> str:
    return np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", errors="surrogatepass")


@lru_cache(maxsize=_MOST_SCANNED_CLASSES)
def _matching_characters(source: str, flags: int) -> str:
    runs = re.finditer(f"(?:{source})++", _all_characters(), flags)
    return _class_of([(run.start(), run.end() - 1) for run in runs])
