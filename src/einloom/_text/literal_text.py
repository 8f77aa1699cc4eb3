"""Keeping text as text: where a message spells a control token, the prompt gets the tokens of its characters.

A template may move, quote or trim a message. To follow it through, each character of it that could begin a control
token is swapped for a number while the template runs. Those places in the result are literal: no control token may
cover one. A prompt in which none does is tokenised as ever, so that ordinary text keeps Transformers' ids.
"""

from __future__ import annotations

import re
import secrets
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from einloom._errors import DataError
from einloom._text.chat_template import ChatTemplate
from einloom._text.messages import Chat
from einloom._text.tokenizer import Tokenizer, failing_as
from einloom._trees import map_trees

# A program wrote these, and may mean the tokens that they spell.
_TRUSTED_ROLES = ("system", "developer", "assistant")
_TURNS = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
_CODE_DIGITS = 7  # of a code point


class Rendered(NamedTuple):
    text: str
    literal: Sequence[int] = ()  # positions, in order


class LiteralText:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, stop_ids: Collection[int]) -> None:
        self._tokenizer, self._template, self._stop_ids = tokenizer, template, stop_ids

    def located(self, chat: Chat, prompt: str, model_wrote_answers: bool = False) -> Rendered:
        """The `prompt` of the chat, with its literal places."""

        def by_role(for_users: Callable[[str], Collection[int]]) -> Callable[[str, str], Collection[int]]:
            def places(role: str, text: str) -> Collection[int]:
                if role == "assistant" and model_wrote_answers:
                    return self._spelled(text, self._tokenizer._special_spellings)
                return () if role in _TRUSTED_ROLES else for_users(text)

            return places

        # Marking every opening also catches a token that the template puts together, by cutting a word out of it.
        thorough = _follow(chat, by_role(self._openings_in), self._template.try_render)
        if thorough is None or thorough.text == prompt:
            return thorough or Rendered(prompt)
        # The template looks for some tag in the text, and should still find those that are ordinary.
        whole_tokens = by_role(lambda text: self._spelled(text, self._control_ids))
        guarded = _follow(chat, whole_tokens, self._template.render)
        # Or it escapes them itself, and then its own text has no control token too many.
        if guarded is None or self._controls_in(self.ids(guarded)) == self._controls_in(self.ids(Rendered(prompt))):
            return Rendered(prompt)
        return guarded

    def _controls_in(self, ids: list[int]) -> list[int]:
        return [token for token in ids if token in self._control_ids]

    def ids(self, rendered: Rendered) -> list[int]:
        text, literal = rendered
        encoding = self._tokenizer._encoding(text, add_special_tokens=False)
        controls = list(_spans(encoding, self._control_ids))
        genuine = [span for span in controls if bisect_left(literal, span.start) == bisect_left(literal, span.end)]
        if len(genuine) == len(controls):
            return list(encoding.ids)
        with failing_as(DataError, "the checkpoint's tokenizer cannot encode this text"):
            return self._aliased.ids(text, genuine)

    @cached_property
    def _control_ids(self) -> frozenset[int]:
        """The special tokens, and those that stop or frame a turn without being marked special, as DeepSeek's do."""
        turns = (self._template.try_render(Chat(messages), False) for messages in (_TURNS, _TURNS[1:]))
        framing = {*self._stop_ids, *self._tokenizer.encode("".join(turns), add_special_tokens=False)}
        return frozenset(
            number
            for number, token in self._tokenizer._added_tokens.items()
            if token.content.strip() and (token.special or (number in framing and _is_tag(token.content)))
        )

    @cached_property
    def _openings(self) -> frozenset[str]:
        spellings = [self._tokenizer._added_tokens[number].content.strip() for number in self._control_ids]
        return frozenset(spelling[0] for spelling in spellings)

    @cached_property
    def _normalised(self) -> Callable[[str], str] | None:
        """If a control token is looked for after normalising, as then other characters can spell it."""
        normalizer, added = self._tokenizer._backend.normalizer, self._tokenizer._added_tokens
        if normalizer is None or not any(added[number].normalized for number in self._control_ids):
            return None
        return lambda text: str(normalizer.normalize_str(text))

    def _openings_in(self, text: str) -> list[int]:
        present = set(text)
        openings = present & self._openings
        if normalised := self._normalised:
            targets = {normalised(opening) for opening in self._openings}
            openings |= {character for character in present if normalised(character) in targets}
        pattern = "|".join(map(re.escape, openings))
        return [found.start() for found in re.finditer(pattern, text)] if openings else []

    def _spelled(self, text: str, tokens: Collection[int]) -> list[int]:
        """The openings that are part of one of these tokens."""
        openings = self._openings_in(text)
        spans = _spans(self._tokenizer._encoding(text, False), tokens) if openings else ()
        return [
            place
            for span in spans
            for place in openings[bisect_left(openings, span.start) : bisect_left(openings, span.end)]
        ]

    @cached_property
    def _aliased(self) -> _Aliased:
        return _Aliased(self._tokenizer, self._control_ids)


class _Span(NamedTuple):
    token: int
    start: int
    end: int


def _spans(encoding: Any, tokens: Collection[int]) -> Iterator[_Span]:
    return (_Span(token, *offsets) for token, offsets in zip(encoding.ids, encoding.offsets) if token in tokens)


def _is_tag(spelling: str) -> bool:
    """Unlike a word or a punctuation mark that was added to a vocabulary."""
    return len(spelling.strip()) > 2 and not spelling.strip().isalnum()


def _secret() -> str:
    """Digits, which pass unchanged through JSON and changes of case."""
    return str(10**15 + secrets.randbelow(9 * 10**15))


def _follow(
    chat: Chat, places: Callable[[str, str], Collection[int]], render: Callable[[Chat], str]
) -> Rendered | None:
    """Render the chat, and find where these places of its texts went. None if there are none."""
    secret = _secret()

    def marked(value: Any, role: str) -> Any:
        if not isinstance(value, str):
            return value
        pieces, done = [], 0
        for place in places(role, value):
            pieces += [value[done:place], f"{secret}{ord(value[place]):0{_CODE_DIGITS}}"]
            done = place + 1
        return "".join(pieces) + value[done:]

    messages = [map_trees(partial(marked, role=message["role"]), message) for message in chat.messages]
    if messages == list(chat.messages):
        return None
    first, *rest = re.split(rf"{secret}(\d{{{_CODE_DIGITS}}})", render(chat.with_messages(*messages)))
    pieces, literal, length = [first], [], len(first)
    for code, following in zip(rest[::2], rest[1::2]):
        literal.append(length)
        pieces += [chr(int(code)), following]
        length += 1 + len(following)
    return Rendered("".join(pieces), literal)


class _Aliased:
    """The same tokenizer, but that it knows each control token only under a secret name."""

    def __init__(self, tokenizer: Tokenizer, control_ids: Collection[int]) -> None:
        import tokenizers

        original, secret = tokenizer._backend, _secret()
        self._added, self._control_ids = tokenizer._added_tokens, control_ids
        self._aliases = {number: f"{secret}{number}x" for number in control_ids}
        self._backend = tokenizers.Tokenizer(original.model)  # which shares the vocabulary
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(original, stage) is not None:
                setattr(self._backend, stage, getattr(original, stage))
        spellings = {number: self._aliases.get(number, token.content) for number, token in self._added.items()}
        renamed = []
        for number, token in self._added.items():
            flags = {flag: getattr(token, flag) for flag in ("single_word", "lstrip", "rstrip", "normalized")}
            renamed.append(tokenizers.AddedToken(spellings[number], **flags))
        self._backend.add_tokens(renamed)
        self._original_ids = {self._backend.token_to_id(spelling): number for number, spelling in spellings.items()}

    def ids(self, text: str, genuine: Sequence[_Span]) -> list[int]:
        """Only the `genuine` spans become control tokens."""
        pieces, done = [], 0
        for token, start, end in genuine:
            spelling, alias = self._added[token].content, self._aliases[token]
            # A span may include spaces around the token. One without its spelling is an unknown character.
            pieces += [text[done:start], text[start:end].replace(spelling, alias)]
            done = end
        aliased = "".join(pieces) + text[done:]
        encoding, model = self._backend.encode(aliased, add_special_tokens=False), self._backend.model
        ids: list[int] = []
        for token, piece, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets):
            if model.id_to_token(token) != piece:
                ids.append(self._original_ids.get(token, token))
            elif token in self._control_ids and piece in aliased[start:end]:
                # The vocabulary itself can have a piece that spells the token.
                ids += [part.id for character in piece for part in model.tokenize(character)]
            else:
                ids.append(token)
        return ids
