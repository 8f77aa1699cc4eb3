"""Where one rendering of a chat goes on from another, when it does not simply start with it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

# A tag, a word or a sign. Templates are careless with the spaces between these.
_ATOM = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|\S")


class Alignment(NamedTuple):
    rest: str  # of the longer text
    unmatched: str  # the end of the shorter one, which the longer lacks

    @property
    def is_whole(self) -> bool:
        return not self.unmatched.strip()


def align(start: str, whole: str, is_enough: Callable[[str], bool] = lambda rest: True) -> Alignment:
    """Match `start` to the start of `whole`. After a difference, they may meet again at the end of `start`, if
    the rest from there `is_enough`.

    start       whole              rest       unmatched
    <a><think>  <a><think>Hm       Hm
    <a><think>  <a>Low.            Low.       <think>
    <s>Go<a>    <a>Low.            Low.
    """
    start_end = whole_end = 0
    for own, other in zip(_ATOM.finditer(start), _ATOM.finditer(whole)):
        if own[0] != other[0]:
            break
        start_end, whole_end = own.end(), other.end()
    unmatched, rest = start[start_end:], whole[whole_end:]
    for atom in _ATOM.finditer(unmatched):
        ending = unmatched[atom.start() :].rstrip()
        if len(ending) > 1 and ending in rest and is_enough(rest.partition(ending)[2]):
            unmatched, rest = unmatched[len(unmatched.rstrip()) :], rest.partition(ending)[2]
            break
    while unmatched[:1].isspace() and unmatched[0] == rest[:1]:
        unmatched, rest = unmatched[1:], rest[1:]
    return Alignment(rest, unmatched)


def common_ending(text: str, other: str) -> str:
    """The end of `text` that has the same tags, words and signs as the end of `other`."""
    start = len(text)
    own, others = (list(_ATOM.finditer(each)) for each in (text, other[-2 * len(text) :]))
    for atom, other_atom in zip(reversed(own), reversed(others)):
        if atom[0] != other_atom[0]:
            break
        start = atom.start()
    return text[start:]
