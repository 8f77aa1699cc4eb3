"""What to tell a user whose record has no layout that the method reads: its columns, and the options to give.

A likely column is only ever suggested, never taken.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from einloom._errors import DataError
from einloom._training.data.fields import Fields, plain_name
from einloom._training.data.quoting import option, quoted

_ASKING = ("instruction", "prompt", "question", "query", "problem", "input", "user", "source", "q")
_ANSWERING = ("output", "completion", "answer", "response", "reply", "solution", "assistant", "target", "a")
_LIKELY_COLUMNS = {
    **dict.fromkeys(("instruction", "prompt", "question"), _ASKING),
    **dict.fromkeys(("output", "completion"), _ANSWERING),
    "text": ("content", "body", "document", "sentence", "sentence1", "premise", "review", "comment", "message"),
    "label": ("labels", "class", "category", "sentiment", "intent", "topic", "target"),
    "anchor": ("sentence1", "title", *_ASKING),
    "positive": ("sentence2", "pos", "passage", "document", "text", *_ANSWERING),
    "chosen": ("chosen_response", "response_chosen", "preferred", "accepted", "good", "winner"),
    "rejected": ("rejected_response", "response_rejected", "dispreferred", "bad", "loser"),
    "messages": ("conversation", "dialog", "dialogue", "chat", "turns"),
}
# The columns that give away data for another use, and what to do about it.
_OTHER_USES = {
    ("chosen", "rejected"): "these are preferences, for a language model with --method dpo",
    ("anchor", "positive"): "these are pairs for embeddings, which need an encoder as the model",
    ("prompt", "completion"): "these are answers to learn, for a language model with --method sft",
    ("instruction", "output"): "these are answers to learn, for a language model with --method sft",
    ("messages",): "these are chats to learn, for a language model with --method sft",
    ("conversations",): "these are chats to learn, for a language model with --method sft",
    ("prompt",): "a prompt without an answer is for a language model with --method grpo and a reward",
}


def unknown_layout(fields: Fields, needs: str, ways: Mapping[str, Sequence[str]]) -> DataError:
    """`ways` has the fields of each layout that could be asked for, under what it is for."""
    fields.require_named(fields.named)
    null = [field for layout in ways.values() if all(map(fields.has_column, layout)) for field in layout]
    if null := [field for field in null if field not in fields]:
        return DataError(f"{fields.title(null[0])} is null; fill it in, or leave the record out")
    use = _other_use(fields, ways)
    # A prompt alone may well have its answer under another name.
    options = _options(fields, ways) if use in ("", _OTHER_USES["prompt",]) else ""
    advice = _wrapped_records(fields) or "; ".join(filter(None, [options, use])) or "name others with --column"
    header = " (a table needs a header)" if fields.raw.has_cells and not use else ""
    return DataError(f"a record needs {needs}, but this one has {fields.columns}{header}; {advice}")


def _wrapped_records(fields: Fields) -> str:
    for key, value in fields.raw.values.items():
        first = value[0] if isinstance(value, list) and value else None
        names = {plain_name(name) for name in first} if isinstance(first, dict) else set()
        if not names & {"role", "from"} and any(names >= {*layout} for layout in [*_OTHER_USES, ("text",)]):
            return f"the records seem to be under {quoted(key)}; save that list alone"
    return ""


def _other_use(fields: Fields, ways: Mapping[str, Sequence[str]]) -> str:
    own = {field for layout in ways.values() for field in layout}
    for layout, use in _OTHER_USES.items():
        if fields.has_all(layout) and not fields.named:
            is_this_use = own >= {*layout} and (layout != ("prompt",) or "chosen" in own)
            return "" if is_this_use else use
    return ""


def _options(fields: Fields, ways: Mapping[str, Sequence[str]]) -> str:
    guesses = {purpose: _guessed(fields, layout) for purpose, layout in ways.items()}
    complete = {purpose: guess for purpose, guess in guesses.items() if None not in guess.values()}
    most = max(map(len, complete.values()), default=0)
    shown = {purpose: guess for purpose, guess in complete.items() if len(guess) == most} or guesses
    choices = []
    for purpose, guess in shown.items():
        needed = {field: column for field, column in guess.items() if column is None or plain_name(column) != field}
        if options := " ".join(option(field, column or "NAME") for field, column in needed.items()):
            choices.append(f"{options} for {purpose}" if purpose else options)
    return f"give {', or '.join(choices)}" if choices else ""


def _guessed(fields: Fields, layout: Sequence[str]) -> dict[str, str | None]:
    """A column for each field, or None. Each column serves once."""
    free = {plain_name(key): str(key) for key in fields.raw.values}
    guess: dict[str, str | None] = {}
    for field in layout:
        names = [plain_name(fields.named.get(field, field)), *_LIKELY_COLUMNS.get(field, ())]
        guess[field] = next((free.pop(name) for name in names if name in free), None)
    unknown = [field for field, column in guess.items() if column is None]
    is_telling = any(name in _LIKELY_COLUMNS or name in (*_ASKING, *_ANSWERING) for name in free)
    are_texts = all(isinstance(fields.raw.values.get(column), str | int) for column in free.values())
    if layout != ("messages",) and len(unknown) == len(free) and are_texts and not is_telling:
        guess |= dict(zip(unknown, free.values()))
    return guess
