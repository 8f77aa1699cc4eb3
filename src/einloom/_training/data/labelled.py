"""Token ids with the labels that say which of them are learnt."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from einloom._text.tokenizer import Tokenizer

IGNORED = -100  # the label of a token that is not learnt

# Texts that end a token for certain, so that what follows is tokenised as the middle of a text and not as its start.
_LEADS = ("", "\n", "\x00", "0")
_COMPARED_CHARACTERS = 32


class LabelledIds(NamedTuple):
    ids: list[int]
    labels: list[int]  # the ids, or IGNORED
    goes_on: bool = False  # the record has more, past the longest length


def ids_after(
    context: list[int], joint: list[int], text: str, tokenizer: Tokenizer, most: int | None = None
) -> list[int] | None:
    """The ids with which a model writes `text` after `context`. `joint` has those of both texts as one. At `most`
    so many are needed. None if no ids spell that.
    """
    if joint[: len(context)] == context:
        return joint[len(context) :]
    # One token straddles the two texts.
    wanted = tokenizer.decode(joint)[: len(tokenizer.decode(context)) + _COMPARED_CHARACTERS]
    for lead in _LEADS:
        lead_ids = tokenizer.encode(lead, add_special_tokens=False)
        ids = list(islice(tokenizer._ids(lead + text, add_special_tokens=False), most))
        answer = ids[len(lead_ids) :]
        if ids[: len(lead_ids)] == lead_ids and tokenizer.decode(context + answer).startswith(wanted):
            return answer
    return None


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common at their start."""
    differing = (index for index, (own, other) in enumerate(zip(first, second)) if own != other)
    return next(differing, min(len(first), len(second)))
