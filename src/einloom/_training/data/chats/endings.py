"""How a template ends an answer, which may depend on whether the chat ends there too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from einloom._text.chat_template import ChatTemplate
from einloom._text.messages import PROBE, Chat, Message, calls_of, with_functions
from einloom._training.data.chats.alignment import align, common_ending

_NEXT_MESSAGE = "qznextzq"


class Written(NamedTuple):
    text: str
    stop: int | None  # the token that follows the text, if the template has one


def up_to_stop(text: str, stops: Mapping[str, int]) -> Written:
    found = [(text.find(spelling), token) for spelling, token in stops.items() if spelling in text]
    position, token = min(found, default=(len(text), None))
    return Written(text[:position], token)


def ended(template: ChatTemplate, history: Chat, message: Message, text: str, stops: Mapping[str, int]) -> Written:
    """`text` is what the template writes for `message` as the last of a chat. It may lack a stop token that comes
    only with the next message, and may have words that close every chat but are no part of an answer.
    """
    at_the_end, in_the_middle = _what_follows(template, history, message)
    if not align(up_to_stop(at_the_end, stops).text, in_the_middle).is_whole:
        closing = common_ending(at_the_end, template.try_render(history, add_generation_prompt=False))
        text, at_the_end = text.removesuffix(closing), at_the_end.removesuffix(closing)
    written, before_next = up_to_stop(text, stops), up_to_stop(in_the_middle, stops)
    if written.stop is not None:
        return written
    if before_next.stop is None:
        return Written(text.rstrip(), None)
    added = align(at_the_end, before_next.text)
    return Written(text + added.rest if added.is_whole else text, before_next.stop)


def _what_follows(template: ChatTemplate, history: Chat, message: Message) -> tuple[str, str]:
    """After the text or the last call's name: to the chat's end, and to the text of a next message."""
    answer: Message = {**message, "content": PROBE}
    following = {"role": "user", "content": _NEXT_MESSAGE}
    if calls := calls_of(message):
        answer = with_functions(message, [{**call["function"], "name": PROBE} for call in calls])
        following |= {"role": "tool", "name": _NEXT_MESSAGE, "tool_call_id": calls[-1].get("id", "")}
    alone = template.try_render(history.with_messages(*history.messages, answer), False)
    followed = template.try_render(history.with_messages(*history.messages, answer, following), False)
    if PROBE not in alone or _NEXT_MESSAGE not in followed:
        return "", ""
    return alone.rpartition(PROBE)[2], followed.partition(_NEXT_MESSAGE)[0].split(PROBE, alone.count(PROBE))[-1]
