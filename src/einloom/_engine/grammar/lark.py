"""Putting together a grammar in llguidance's variant of Lark.

Its lexer is greedy and never backs up: a lexeme ends only at a byte that no lexeme in progress can take. So free text
has to share a lexeme with the marker that ends it, unless that marker is a special token.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping

from einloom._engine.grammar.patterns import ANY_TEXT, escaped
from einloom._errors import DataError

GAP = r"/\n{0,3}/"  # between the parts of an answer
_LONGEST_GRAMMAR = 16_000_000


class LarkWriter:
    def __init__(
        self, special_tokens: Mapping[str, int], added_tokens: Collection[str], eos_ids: Collection[int]
    ) -> None:
        self.added_tokens = added_tokens  # special or not
        self._special_tokens = special_tokens
        self._endings = [spelling for spelling, token in special_tokens.items() if token in eos_ids]
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._length = 0

    def finished(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        """For a rule that refers to itself, and so is defined later."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._length += len(body)
        if self._length > _LONGEST_GRAMMAR:
            raise DataError(f"the answer's grammar is too large: it has over {_LONGEST_GRAMMAR:,} characters")
        self._lines.append(f"{name}: " + (body.strip() or '""'))

    def rule(self, body: str, options: str = "") -> str:
        if (body, options) not in self._names:
            name = self._names[body, options] = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def either(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternative.strip() or '""' for alternative in alternatives))

    def lexeme(self, body: str) -> str:
        """Only in these can regular expressions be joined, intersected and negated."""
        if (body, "lexeme") not in self._names:
            name = self._names[body, "lexeme"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "lexeme"]

    def marker(self, text: str) -> str:
        """Where it spells a special token, it means that token."""
        return " ".join(
            self.rule(f"<[{self._special_tokens[part]}]>") if number % 2 else literal(part)
            for number, part in enumerate(self._parts(text))
            if part
        )

    def special_token_other_than(self, spellings: Collection[str]) -> str | None:
        ids = sorted(token for spelling, token in self._special_tokens.items() if spelling not in spellings)
        return self.rule(f"<[{','.join(map(str, ids))}]>") if ids else None

    def before_eos(self, marker: str) -> str:
        """As much of it as the model can write without stopping."""
        return marker[: min((marker.index(ending) for ending in self._endings if ending in marker), default=None)]

    def free_text_until(self, marker: str) -> str:
        """With the marker."""
        leading = self._parts(marker)[0]
        text = self.rule(f"/{ANY_TEXT}{escaped(leading)}/", "[lazy]") if leading else "/(?s:.+)/?"
        return f"{text} {self.marker(marker.removeprefix(leading))}"

    def text_until(self, text: str, marker: str) -> str:
        """`text` is the body of a lexeme. It is kept from holding the marker, which follows it."""
        leading = self._parts(marker)[0]
        without_marker = f"({text}) & ~{containing(marker.strip())}"
        lexeme = self.lexeme(f"({without_marker}) {literal(leading)}" if leading else without_marker)
        return f"{lexeme} {self.marker(marker.removeprefix(leading))}"

    def _parts(self, marker: str) -> list[str]:
        """Text and special tokens by turns, from text."""
        present = sorted((spelling for spelling in self._special_tokens if spelling in marker), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, present))})", marker) if present else [marker]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else f"/{escaped(text)}/"


def containing(text: str) -> str:
    return f"/{ANY_TEXT}{escaped(text)}{ANY_TEXT}/"
