"""Whether a template's text still has all that a message says, however it is trimmed, quoted, escaped or ordered."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping

_ESCAPED_CHARACTERS = re.compile(r"(?:\\u[0-9a-fA-F]{4})+")
_ESCAPED_SPACE = re.compile(r"\\[bfnrt]")


def first_missing(text: str, parts: Mapping[str, object]) -> str | None:
    """The name of the first of these JSON values that the text lacks. Each word of the text stands for only one of
    theirs, so that a part is not taken for there because another repeats it.
    """
    plain = _plain(text)
    available, needed = Counter(re.findall(r"\w+", plain)), Counter[str]()
    for name, value in parts.items():
        words = Counter(word for string in _strings(value) for word in _words(_plain(string)))
        needed.update(words)
        # A word is not one of its own in the text if the template writes something right against it.
        if any(available[word] < needed[word] and plain.count(word) < needed[word] for word in words):
            return name
    return None


def _plain(text: str) -> str:
    unescaped = _ESCAPED_CHARACTERS.sub(lambda found: json.loads(f'"{found[0]}"'), text)
    return _ESCAPED_SPACE.sub(" ", unescaped).casefold()


def _words(text: str) -> list[str]:
    """Or else its signs, such as an emoji."""
    return re.findall(r"\w+", text) or re.findall(r"[^\s\\\x00-\x1f]", text)


def _strings(value: object) -> Iterator[str]:
    """The keys and strings of a JSON value. Templates differ in how they spell the rest."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(item)
