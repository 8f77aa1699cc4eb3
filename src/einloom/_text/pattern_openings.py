"""The literal texts with which the matches of a regular expression begin, found without running it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

_ATOM = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?:|.", re.DOTALL)
_LITERAL = re.compile(r"\\[^0-9A-Za-z]|\\[nrt]|[^\\.^$*+?{\[|()]", re.DOTALL)
_QUANTIFIERS = ("*", "+", "?", "{")
_CONTROLS = {"\\n": "\n", "\\r": "\r", "\\t": "\t"}
_MAX_GROUPS = 32


class Openings(NamedTuple):
    texts: tuple[str, ...]  # "" among them if a match may begin with anything
    are_whole: bool  # the pattern matches just these, so it need not run at all


_UNKNOWN = Openings(("",), False)


def openings_of(pattern: str) -> Openings:
    """Optional whitespace before a match is not counted, and nor is a match at the very end of a text."""
    return _of_alternatives(_ATOM.findall(pattern)) if pattern.count("(") <= _MAX_GROUPS else _UNKNOWN


def _of_alternatives(atoms: Sequence[str]) -> Openings:
    bars = [index for index, depth in enumerate(_depths(atoms)) if atoms[index] == "|" and depth == 0]
    each = [_of_sequence(atoms[start + 1 : end]) for start, end in zip([-1, *bars], [*bars, len(atoms)])]
    return Openings(tuple(text for one in each for text in one.texts), all(one.are_whole for one in each))


def _of_sequence(atoms: Sequence[str]) -> Openings:
    if list(atoms[:2]) == ["\\s", "*"]:
        atoms = atoms[2:]
    if list(atoms) in (["$"], ["\\Z"]):
        return Openings((), True)
    if atoms and atoms[0] == "(?:" and 0 in (depths := _depths(atoms)):
        end = depths.index(0)
        inner, rest = _of_alternatives(atoms[1:end]), atoms[end + 1 :]
        is_optional = bool(rest) and rest[0] in _QUANTIFIERS
        return _UNKNOWN if is_optional else Openings(inner.texts, inner.are_whole and not rest)
    literals = list(takewhile(_LITERAL.fullmatch, atoms))
    is_whole = len(literals) == len(atoms)
    if not is_whole and atoms[len(literals)] in _QUANTIFIERS:
        literals = literals[:-1]
    text = "".join(_CONTROLS.get(atom, atom[-1]) for atom in literals)
    return Openings((text,), is_whole) if text else _UNKNOWN


def _depths(atoms: Sequence[str]) -> list[int]:
    """How many groups are open after each."""
    return list(accumulate((atom in ("(", "(?:")) - (atom == ")") for atom in atoms))
