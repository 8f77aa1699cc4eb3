"""What a model has to write after its prompt in order to give a message, up to the token that stops it.

That is mostly what the template adds when the message is appended. But a template shows an answer as history, which
may lack the reasoning, the prompt's last words or the stop token, and may come after earlier text that has moved.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from einloom._errors import CheckpointError, DataError
from einloom._text.chat_template import ChatTemplate
from einloom._text.messages import PROBE, REASONING_KEYS, Chat, Message, calls_of, reasoning_of, text_of, with_reasoning
from einloom._training.data.chats.alignment import Alignment, align
from einloom._training.data.chats.endings import Written, ended, up_to_stop
from einloom._training.data.chats.wording import first_missing
from einloom._trees import map_trees

_THINK, END_THINK = "<think>", "</think>"
_OPEN_REASONING = re.compile(rf"{_THINK}(\s*)\Z")
_EMPTY_REASONING = re.compile(rf"\A\s*({_THINK})?\s*{END_THINK}")
# A tag that an answer only speaks of is hidden from the template, which would take it for the end of the reasoning.
_DISGUISES = {_THINK: "<qzthinkzq>", END_THINK: "</qzthinkzq>"}
_END_OF_HISTORY = "qzhistoryzq"
_LONGEST_PREFILL = 100  # characters
_MESSAGES_TAGGED = 4  # how far back to look for a message that the template shows


def written_answer(
    template: ChatTemplate, history: Chat, prompt: str, message: Message, stops: Mapping[str, int]
) -> Written:
    """`prompt` is that of `history`, and `stops` has each stop token under its spelling."""
    turn = _Turn(template, history, prompt, message)
    continuation = turn.continuation()
    written = up_to_stop(continuation, stops)
    if written.stop is None or not turn.is_ended_by(written.text):
        written = ended(template, history, turn.message, continuation, stops)
    spelling = next((spelling for spelling, token in stops.items() if token == written.stop), "")
    is_in_the_text = spelling and spelling in text_of(message).rstrip().removesuffix(spelling)
    if is_in_the_text or turn.missing_from(written.text + spelling):
        raise DataError(
            f"the stop token {spelling!r} comes before the answer's end, so the model could never finish it"
        )
    return written._replace(text=_replaced(written.text, {hidden: tag for tag, hidden in _DISGUISES.items()}))


class _Turn:
    def __init__(self, template: ChatTemplate, history: Chat, prompt: str, message: Message) -> None:
        self._template, self._history, self._prompt = template, history, prompt
        self._opened = _OPEN_REASONING.search(prompt[-_LONGEST_PREFILL:])
        self._closed = prompt.rstrip().endswith(END_THINK)
        self._has_tags = bool(self._opened) or template.mentions(END_THINK, history)

        # Reasoning is in a field of its own, or in tags at the start of the text.
        may_be_tagged = self._has_tags and not reasoning_of(message)
        self._tagged_reasoning = _reasoning_at_start(text_of(message), bool(self._opened)) if may_be_tagged else ""
        self.message: Message = _replaced(message, _DISGUISES)
        self._bare = {key: value for key, value in self.message.items() if key not in REASONING_KEYS}
        self._reasoning = reasoning_of(self.message) if reads_reasoning(template, history) else ""
        if self._tagged_reasoning:
            self._reasoning = self._tagged_reasoning.strip().removeprefix(_THINK).removesuffix(END_THINK)
            self._bare["content"] = _replaced(text_of(message).removeprefix(self._tagged_reasoning), _DISGUISES)
            self.message = {**self._bare, "content": self._tagged_reasoning + self._bare["content"]}
        self._text = text_of(self._bare)
        starts = (self._text[:length] for length in range(_LONGEST_PREFILL, 0, -1))
        self._prefill = next((start for start in starts if prompt.endswith(start)), "")  # what the prompt has of it

    def is_ended_by(self, text: str) -> bool:
        """Whether the answer's own words are the last of the text."""
        return not calls_of(self.message) and bool(self._text.strip()) and text.rstrip().endswith(self._text.strip())

    def continuation(self) -> str:
        """The message as the template writes it after the prompt, in the first of these ways that has all of it."""
        try:
            as_given: Alignment | Exception = self._after_prompt(self.message)
        except (DataError, CheckpointError) as error:
            as_given = error
        if isinstance(as_given, Alignment) and as_given.is_whole and self._is_faithful(as_given.rest):
            return as_given.rest
        for text in self._other_ways(as_given):
            if self._is_faithful(text):
                return text
        if isinstance(as_given, Exception):
            raise as_given
        raise DataError(self._why_not(as_given))

    def _other_ways(self, as_given: Alignment | Exception) -> Iterator[str]:
        # Where the prompt opens the reasoning, the template knows how to close it, also if there is none.
        reasoning = self._reasoning.strip() or PROBE
        in_field = self._try_after_prompt(with_reasoning(self._bare, reasoning))
        if in_field and (in_field.is_whole or in_field.rest.lstrip().startswith(reasoning)):
            yield in_field.rest.replace(PROBE, "")
        if isinstance(as_given, Alignment) and not self._opened and self._follows_header(as_given):
            yield as_given.rest
        if (self._opened or (self._has_tags and self._reasoning)) and not self._closed:
            bare = self._try_after_prompt(self._bare)
            if bare and self._follows_header(bare):
                yield self._reasoning_in_tags() + _EMPTY_REASONING.sub("", bare.rest).lstrip()

    def _reasoning_in_tags(self) -> str:
        """But for what the prompt has of it. If it puts the tag on a line of its own, the closing one is too."""
        space = self._opened[1] if self._opened else ""
        if self._tagged_reasoning:
            after_tag = self._tagged_reasoning.lstrip().removeprefix(_THINK).removeprefix(space)
        else:
            after_tag = f"{self._reasoning}{space}{END_THINK}{space}{space}"
        return after_tag if self._opened else _THINK + after_tag

    def _after_prompt(self, message: Message) -> Alignment:
        history = list(self._history.messages)
        whole = self._render([*history, message], add_generation_prompt=False)
        if whole.startswith(self._prompt):
            return Alignment(whole[len(self._prompt) :], "")
        # Earlier text may have moved, so compare only what follows the last of it.
        for index in range(len(history) - 1, -1, -1)[:_MESSAGES_TAGGED]:
            tagged = history.copy()
            tagged[index] = {**history[index], "content": text_of(history[index]) + _END_OF_HISTORY}
            texts = self._render(tagged, True), self._render([*tagged, message], False)
            of_prompt, of_whole = (re.split(_END_OF_HISTORY, text, flags=re.IGNORECASE) for text in texts)
            if len(of_prompt) > 1 and len(of_whole) > 1:
                return align(of_prompt[-1], of_whole[-1], lambda rest: self.missing_from(rest) in (None, "reasoning"))
        raise DataError("the chat template drops the messages before the answer, so its start cannot be found")

    def _try_after_prompt(self, message: Message) -> Alignment | None:
        try:
            return self._after_prompt(message)
        except (DataError, CheckpointError):
            return None

    def _follows_header(self, found: Alignment) -> bool:
        """Whether the prompt has only more than the answer's own opening, rather than another one."""
        if found.is_whole or (self._text.strip() and found.rest.lstrip().startswith(self._text.strip())):
            return True
        history = self._template.try_render(self._history, add_generation_prompt=False)
        header = self._prompt.removeprefix(history)
        return header.strip() != found.unmatched.strip() or header.strip().startswith(_THINK)

    def _is_faithful(self, text: str) -> bool:
        closes_twice = text.count(END_THINK) + self._closed > 1
        opens_twice = bool(self._opened) and text.lstrip().startswith(_THINK)
        return not (self.missing_from(text) or closes_twice or opens_twice)

    def missing_from(self, text: str) -> str | None:
        calls = [[call["function"]["name"], call["function"]["arguments"]] for call in calls_of(self.message)]
        parts = {"tool calls": calls, "text beside its tool calls" if calls else "text": self._text}
        return first_missing(self._prefill + text, parts | {"reasoning": self._reasoning})

    def _why_not(self, as_given: Alignment) -> str:
        missing = self.missing_from(as_given.rest)
        if self._reasoning and missing in (None, "reasoning"):
            return (
                "the chat template has no place for the answer's reasoning after its prompt; leave it out, or switch "
                'it on in the record, as with "chat_template_kwargs": {"enable_thinking": true}'
            )
        if missing:
            return f"the chat template drops the answer's {missing}, which so could not be learnt"
        return f"the chat template ends its prompt with {as_given.unmatched!r:.60}, but opens an answer otherwise"

    def _render(self, messages: list[Message], add_generation_prompt: bool) -> str:
        return self._template.render(self._history.with_messages(*messages), add_generation_prompt)


def reads_reasoning(template: ChatTemplate, chat: Chat) -> bool:
    has_tags = any(template.mentions(tag, chat) for tag in (_THINK, END_THINK))
    return has_tags or any(template.reads_key(key, chat) for key in REASONING_KEYS)


def _reasoning_at_start(text: str, is_opened_by_prompt: bool) -> str:
    """With its tags and the spaces after them. A model's own output lacks the first tag if its prompt had that."""
    before, closing, after = text.partition(END_THINK)
    if not before.lstrip().startswith(_THINK):
        is_only_mentioned = _THINK in before or before.endswith((" ", "`", "'", '"'))
        if is_only_mentioned or not (is_opened_by_prompt or after.startswith("\n")):
            return ""
    return text.removesuffix(after.lstrip()) if closing else ""


def _replaced(value: Any, replacements: Mapping[str, str]) -> Any:
    """In every string of a JSON value."""

    def replace(leaf: Any) -> Any:
        if isinstance(leaf, str):
            for old, new in replacements.items():
                leaf = leaf.replace(old, new)
        return leaf

    return map_trees(replace, value)
