"""What of a chat its template leaves out of the prompt."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from einloom._text.chat_template import ChatTemplate
from einloom._text.messages import PROBE, Chat, Message, calls_of, with_functions

TOOLS = "the tools"


def dropped_parts(chat: Chat, template: ChatTemplate, prompt: str) -> list[str]:
    """Such as "a tool call". A template may also just reword a text, so whatever is not in the `prompt` as it was given
    is tagged and rendered again.
    """
    tagger = _Tagger(prompt)
    messages = [tagger.message(message) for message in chat.messages]
    tools = chat.tools and [tagger.tool(tool) for tool in chat.tools]
    text = template.try_render(replace(chat, messages=messages, tools=tools)) if tagger.parts else ""
    shown = set(re.findall(rf"{PROBE}\d+x", text.lower()))
    return sorted({part for tag, part in tagger.parts.items() if tag not in shown}) if text else []


class _Tagger:
    def __init__(self, prompt: str) -> None:
        self.parts: dict[str, str] = {}  # by their tags
        self._prompt, self._position = prompt, 0

    def message(self, message: Message) -> Message:
        role, content = message["role"], message.get("content")
        if role != "assistant" and isinstance(content, str) and not self._comes_next(content.strip()):
            message = {**message, "content": content + self._tag(f"a {role:.20} message")}
        return with_functions(message, [self._named(call["function"], "a tool call") for call in calls_of(message)])

    def tool(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        if isinstance(tool.get("function"), dict):
            return {**tool, "function": self._named(tool["function"], TOOLS)}
        return self._named(tool, TOOLS)

    def _comes_next(self, text: str) -> bool:
        """After the first text that does not, none is looked for, so that the prompt is read only once."""
        found = self._prompt.find(text, self._position)
        self._position = len(self._prompt) if found < 0 else found + len(text)
        return found >= 0

    def _named(self, function: Mapping[str, Any], part: str) -> Mapping[str, Any]:
        name = function.get("name")
        return {**function, "name": name + self._tag(part)} if isinstance(name, str) else function

    def _tag(self, part: str) -> str:
        tag = f"{PROBE}{len(self.parts)}x"
        self.parts[tag] = part
        return tag
