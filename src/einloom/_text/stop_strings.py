"""Ending a stream of text before a stop string, of which no part is ever let through."""

from __future__ import annotations

from collections.abc import Sequence


class StopFilter:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, piece: str) -> str:
        """The text that is now certain to come before any stop string."""
        text = self._held + piece
        matches = [position for stop in self._stops if (position := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        certain = next((start for start in range(len(text)) if self._could_begin_stop(text[start:])), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """At the end of the text, the start of a stop string that never came is text after all."""
        held, self._held = self._held, ""
        return held

    def _could_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
