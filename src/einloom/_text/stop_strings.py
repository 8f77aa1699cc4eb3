"""Ending a stream of text before a stop string, of which no part is ever let through."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

# A special token's id between lone surrogates, which no decoded text holds.
_STAND_IN = re.compile("\ud800[0-9]+\ud801")


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.found: str | None = None  # the stop string that it has met

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def push(self, piece: str) -> str:
        """The text that is now certain to come before any stop string."""
        text = self._held + piece
        matches = [(position, stop) for stop in self._stops if (position := text.find(stop)) >= 0]
        if matches:
            (start, self.found), self._held = min(matches), ""
            return text[:start]
        certain = next((start for start in range(len(text)) if self._could_begin_stop(text[start:])), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """At the end of the text, the start of a stop string that never came is text after all."""
        held, self._held = self._held, ""
        return held

    def _could_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class Stops:
    """Also finds stop strings that spell a special token, although such a token is never part of the text."""

    def __init__(self, stops: Sequence[str], special_tokens: Mapping[int, str]) -> None:
        joined = "\0".join(stops)
        named = {spelling: token for token, spelling in special_tokens.items() if spelling in joined} if stops else {}
        self._stand_ins = {token: f"\ud800{token}\ud801" for token in named.values()}
        pattern = "|".join(map(re.escape, sorted(named, key=len, reverse=True)))
        self._as_given = {
            re.sub(pattern, lambda found: self._stand_ins[named[found[0]]], stop): stop
            for stop in stops
            if named and re.search(pattern, stop)
        }
        self._with_tokens, self._in_text = StopFilter(list(self._as_given)), StopFilter(stops)
        # Both filters see all the text. Each has let through this many characters of what is not yet returned.
        self._unsent, self._clear_of_tokens, self._clear_of_text = "", 0, 0

    @property
    def stopped(self) -> bool:
        return self._with_tokens.stopped or self._in_text.stopped

    @property
    def found(self) -> str | None:
        return self._as_given.get(self._with_tokens.found or "", self._in_text.found)

    def push(self, token: int, text: str, is_last: bool) -> str:
        """Take a token and the text that it completes, and return what is certain to come before any stop string."""
        self._unsent += text
        self._clear_of_tokens += len(_STAND_IN.sub("", self._with_tokens.push(text + self._stand_ins.get(token, ""))))
        self._clear_of_text += len(self._in_text.push(text))
        if is_last or self.stopped:
            self._clear_of_tokens += len(_STAND_IN.sub("", self._with_tokens.flush()))
            self._clear_of_text += len(self._in_text.flush())
        clear = min(self._clear_of_tokens, self._clear_of_text)
        shown, self._unsent = self._unsent[:clear], self._unsent[clear:]
        self._clear_of_tokens -= clear
        self._clear_of_text -= clear
        return shown
