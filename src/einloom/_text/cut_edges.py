"""When a window on a text gives the tokens that the whole text would.

A window has one false edge, where the text goes on. Near it a word, an added token or an accented letter may be cut in
two, so `EdgeEffects` counts the tokens that are far enough away. Long runs that give no tokens would keep a window from
ever holding enough of those, so `RunShortener` takes their middles out.
"""

from __future__ import annotations

import json
import re
import sys
import unicodedata
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from einloom._text.tokenizer_classes import Backend

# Steps whose work at one place depends on a few characters around it, and not on how far the text's ends are.
_NEARBY_STEPS = {
    *("BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "Prepend", "Strip"),
    *("StripAccents", "BertPreTokenizer", "ByteLevel", "Digits", "Metaspace", "Punctuation", "Whitespace"),
    "WhitespaceSplit",
}
_RUNS_OF_SPACES = (" {2,}", " +", r"\s+")
_LONGEST_CHARACTER = 16  # bytes, with the letters and marks that normalising may join into one
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_LONGEST_UNKNOWN_WORD = 10_000  # WordPiece's own limit is 100, unless a file raises it

# What a character does: it parts words, vanishes, lengthens a WordPiece word, or something else.
_BLANK, _ERASED, _LETTER, _OTHER = b"belo"


def looks_only_nearby(backend: Backend) -> bool:
    """An arbitrary regular expression may look any distance ahead, or count from the start of the text."""
    return all(map(_is_nearby, _steps(backend)))


def _is_nearby(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":
        return len(step["pattern"].get("String", "")) == 1 or step["pattern"].get("Regex") in _RUNS_OF_SPACES
    return step["type"] in _NEARBY_STEPS


def _steps(backend: Backend) -> Iterator[dict[str, Any]]:
    pending = [json.loads(part.__getstate__()) for part in (backend.normalizer, backend.pre_tokenizer) if part]
    while pending:
        step = pending.pop()
        if step["type"] == "Sequence":
            pending += step.get("normalizers") or step.get("pretokenizers") or []
        else:
            yield step


def _normalised(backend: Backend, text: str) -> str:
    return text if backend.normalizer is None else str(backend.normalizer.normalize_str(text))


def _added_spellings(backend: Backend) -> dict[int, str]:
    """Each added token as it is looked for, in the text or in the normalised text."""
    return {
        number: _normalised(backend, token.content) if token.normalized else token.content
        for number, token in backend.get_added_tokens_decoder().items()
    }


def _reach(spellings: dict[int, str]) -> int:
    """Over how many bytes a cut can change what is found."""
    return max((len(spelling.encode()) for spelling in spellings.values()), default=0) + _LONGEST_CHARACTER


class EdgeEffects:
    def __init__(self, backend: Backend, keeps_start: bool) -> None:
        self._backend, self._keeps_start = backend, keeps_start
        spellings = _added_spellings(backend)
        self._reach = _reach(spellings)
        # Where added tokens can overlap, as "==" does in "=====", it matters where the search began.
        inner = {character for spelling in spellings.values() for character in spelling[1:].lower()}
        overlapping = {number for number, spelling in spellings.items() if spelling[:1].lower() in inner}
        self._out_of_step = set() if keeps_start else overlapping
        strips = any(token.lstrip or token.rstrip for token in backend.get_added_tokens_decoder().values())
        self._strips_spaces = strips or any(step["type"] == "Strip" for step in _steps(backend))

    def spare_more_than(self, count: int, window: str, encoding: Any) -> bool:
        """Whether that many tokens at the window's true edge stay the same, however the text goes on at the other."""
        if len(encoding) <= count:
            return False
        # Words are enough for most texts, and need no look at the vocabulary.
        unsettled = (self._unsettled_tokens(window, encoding, inside_words) for inside_words in (False, True))
        return any(len(encoding) - tokens > count for tokens in unsettled)

    def _unsettled_tokens(self, window: str, encoding: Any, inside_words: bool) -> int:
        """Walks from the false edge over stretches that the model tokenises apart, each at least a byte long."""
        ids, words, offsets, tokens = encoding.ids, encoding.word_ids, encoding.offsets, encoding.tokens
        from_the_edge = range(len(ids))[::-1] if self._keeps_start else range(len(ids))
        stretches, is_solid = 0, False
        for passed, (outer, inner) in enumerate(pairwise(from_the_edge), 1):
            is_solid = is_solid or self._is_solid(window[slice(*offsets[outer])])
            left, right = tokens[min(outer, inner)], tokens[max(outer, inner)]
            if ids[outer] in self._out_of_step:
                stretches, is_solid = 0, False
            elif words[outer] != words[inner] or (inside_words and self._never_joins(left, right)):
                stretches, is_solid = stretches + is_solid, False
            if stretches > self._reach:
                return passed
        return len(ids)

    def _is_solid(self, text: str) -> bool:
        """Whether it stops a cut's effect, which crosses any number of combining marks, or of spaces to be stripped."""
        return any(not unicodedata.combining(c) and not (self._strips_spaces and c.isspace()) for c in text)

    def _never_joins(self, left: str, right: str) -> bool:
        """BPE and Unigram treat the two sides apart if no token holds the characters that meet here, as in Chinese."""
        if self._neighbours is None or _BYTE_TOKEN.fullmatch(left) or _BYTE_TOKEN.fullmatch(right):
            return False
        return (left[-1:], right[:1]) not in self._neighbours

    @cached_property
    def _neighbours(self) -> set[tuple[str, str]] | None:
        from tokenizers import models

        model = self._backend.model
        is_plain_bpe = isinstance(model, models.BPE) and not (
            model.continuing_subword_prefix or model.end_of_word_suffix
        )
        if not is_plain_bpe and not isinstance(model, models.Unigram):
            return None
        return {pair for token in self._backend.get_vocab(with_added_tokens=False) for pair in pairwise(token)}


class RunShortener:
    """Gives a text with the same tokens, whatever is put before or after it.

    One blank parts two words as well as many do, and to WordPiece any word that is too long is one unknown token.
    """

    def __init__(self, backend: Backend) -> None:
        self._kinds = _Kinds(backend)
        spellings = _added_spellings(backend)
        # Normalising may join up to four letters into one.
        self._kept = _reach(spellings) + 4 * self._kinds.longest_word
        made_of = [set(self._kinds.of(spelling)) for spelling in spellings.values() if spelling]
        # An added token could hide in the middle of a run of its own kind.
        self._runs = {
            kind: re.compile(b"(?<![%c%c])[%c%c]{%d,}" % (kind, _ERASED, kind, _ERASED, 2 * self._kept + 1))
            for kind in (_ERASED, _BLANK, _LETTER)
            if not any(kinds <= {kind, _ERASED} for kinds in made_of)
        }

    def __call__(self, text: str) -> str:
        for kind, run in self._runs.items():
            parts, start = [], 0
            for found in run.finditer(self._kinds.of(text)):
                places = found.start() + np.flatnonzero(np.frombuffer(found[0], np.uint8) == kind)
                if len(places) > 2 * self._kept:
                    parts.append(text[start : places[self._kept]])
                    start = places[-self._kept]
            text = "".join([*parts, text[start:]])
        return text


class _Kinds:
    """What each character does. The tokenizer is asked when one first comes up."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        longest = getattr(backend.model, "max_input_chars_per_word", 0)
        self.longest_word: int = longest if longest <= _LONGEST_UNKNOWN_WORD else 0
        self._joined, self._parted = self._words("aa"), self._words("a a")
        self._known = np.zeros(sys.maxunicode + 1, np.uint8)

    def of(self, text: str) -> bytes:
        codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
        for code in np.unique(codes[self._known[codes] == 0]):
            self._known[code] = self._asked(chr(code))
        return bytes(self._known[codes])

    def _asked(self, character: str) -> int:
        once, thrice = (self._words(f"a{character * count}a") for count in (1, 3))
        if once == thrice == self._joined:
            return _ERASED
        if once == thrice == self._parted:
            return _BLANK
        lengthens_a_word = len(once) == len(thrice) == 1 and len(thrice[0]) >= len(once[0]) + 2
        return _LETTER if lengthens_a_word and self.longest_word else _OTHER

    def _words(self, text: str) -> list[str]:
        normalised = _normalised(self._backend, text)
        if self._backend.pre_tokenizer is None:
            return [normalised]
        return [word for word, _ in self._backend.pre_tokenizer.pre_tokenize_str(normalised)]
