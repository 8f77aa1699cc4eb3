"""Drafts from a sequence's own past: where its last tokens have come before, what followed them then."""

from __future__ import annotations

from collections.abc import Sequence

_CHARACTERS = 0x110000
_SHORTEST_MATCH, _LONGEST_SOUGHT = 2, 16
# For each class of match lengths: the shortest, and how often such a match is expected to go on.
_PRIORS = ((2, 0.15), (3, 0.25), (4, 0.4), (6, 0.65), (10, 0.9))
_PRIOR_WEIGHT = 3
_MEMORY = 0.95  # of the weight of earlier outcomes, at each new one


class HitRate:
    """How often a guess has lately been right."""

    def __init__(self, prior: float) -> None:
        self._hits, self._tries = prior * _PRIOR_WEIGHT, float(_PRIOR_WEIGHT)

    @property
    def value(self) -> float:
        return self._hits / self._tries

    def note(self, was_right: bool) -> None:
        self._hits, self._tries = self._hits * _MEMORY + was_right, self._tries * _MEMORY + 1


class PastLookup:
    """It sees whether its guess was right even when that was never run. So backing off and recovering cost nothing."""

    def __init__(self, tokens: Sequence[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._tokens = tokens
        self._text = "".join(map(_character, tokens))  # for the speed of str.rfind
        self._rates = [(shortest, HitRate(prior)) for shortest, prior in reversed(_PRIORS)]
        self._source, self._length = self._longest_match()

    def draft(self, most: int, least_chance: float) -> list[int]:
        """As many tokens as are all likely enough to be accepted."""
        self._catch_up()
        drafts: list[int] = []
        chance, period = 1.0, len(self._tokens) - self._source
        while self._length and len(drafts) < most:
            chance *= self._rate(self._length + len(drafts)).value
            if chance < least_chance:
                break
            drafts.append(self._tokens[self._source + len(drafts) % period])
        return drafts

    def _rate(self, length: int) -> HitRate:
        return next(rate for shortest, rate in self._rates if length >= shortest)

    def _catch_up(self) -> None:
        for token in self._tokens[len(self._text) :]:
            self._text += _character(token)
            goes_on = self._length > 0 and self._tokens[self._source] == token
            if self._length:
                self._rate(self._length).note(goes_on)
            if goes_on and self._length >= _LONGEST_SOUGHT:
                self._source, self._length = self._source + 1, self._length + 1
            else:
                self._source, self._length = self._longest_match()

    def _longest_match(self) -> tuple[int, int]:
        """Where the latest of the longest earlier copies of the text's end stops, and its length, or else 0."""
        text, source, length = self._text, len(self._text) - 1, 0
        for sought in range(_SHORTEST_MATCH, min(_LONGEST_SOUGHT, len(text) - 1) + 1):
            if (start := text.rfind(text[-sought:], 0, source)) < 0:
                break
            source, length = start + sought, sought
        return source, length


def _character(token: int) -> str:
    return chr(token % _CHARACTERS)
