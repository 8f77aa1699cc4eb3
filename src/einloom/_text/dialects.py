"""Templates disagree on the form of a message. Made-up chats find the one that a template takes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from einloom._errors import DataError
from einloom._text.chat_template import ChatTemplate
from einloom._text.messages import PROBE, Chat, Message, calls_of, text_of, with_functions

CALLED, CALL_ID = "look", "call00001"  # Mistral's templates want an id of nine characters
_QUESTION = {"role": "user", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": []}
_FUNCTION = {"name": CALLED, "description": "Looks.", "parameters": _PARAMETERS}
_TOOL = {"type": "function", "function": _FUNCTION}
_OPTIONAL_IN_A_TOOL = {"description": "", "parameters": {"type": "object", "properties": {}}}
_ARGUMENTS = {"key": PROBE}
# The ways to say that a call comes with no text, Transformers' own first.
_NO_CONTENT: tuple[Message, ...] = ({}, {"content": None}, {"content": ""})
_NULL = re.compile("None|null")


def in_dialect(chat: Chat, template: ChatTemplate) -> Chat:
    """The same chat, in the form in which the template shows the most of it."""
    dialect = _dialect(template, chat.tools is not None, json.dumps(chat.template_args))
    tools = chat.tools and [dialect.completed(tool) for tool in chat.tools]
    return replace(chat, messages=tuple(map(dialect.translated, chat.messages)), tools=tools)


def written_call(template: ChatTemplate, template_args: str) -> str:
    """A made-up chat's text, which ends with a call of CALLED whose "key" is PROBE. `template_args` is JSON."""
    dialect = _dialect(template, True, template_args)
    return dialect.with_call(*dialect.form_of_calls)


class _Dialect:
    """Each question is put to the template only when a message raises it."""

    def __init__(self, template: ChatTemplate, setting: Chat) -> None:
        self._template, self._setting = template, setting

    def translated(self, message: Message) -> Message:
        if isinstance(message.get("content"), list) and self._takes_strings:
            message = {**message, "content": text_of(message)}
        if message["role"] == "developer" and not self._knows_developer:
            message = {**message, "role": "system"}
        if not calls_of(message):
            return message
        no_content, arguments_as_text = self.form_of_calls
        if "content" not in message or (not message["content"] and no_content == {"content": None}):
            message = {**message, **no_content}
        functions = [self._function(call["function"], arguments_as_text) for call in calls_of(message)]
        return with_functions(message, functions)

    def completed(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        """With whatever it may leave out, but the template fails without."""
        function = tool.get("function")
        if not isinstance(function, dict) or function.keys() >= _OPTIONAL_IN_A_TOOL.keys():
            return tool
        added = {key: _OPTIONAL_IN_A_TOOL[key] for key in self._needed_in_a_tool if key not in function}
        return {**tool, "function": function | added}

    @cached_property
    def _needed_in_a_tool(self) -> list[str]:
        def renders_without(key: str) -> bool:
            function = {name: value for name, value in _FUNCTION.items() if name != key}
            chat = replace(self._setting, messages=[_QUESTION], tools=[{**_TOOL, "function": function}])
            return bool(self._template.try_render(chat))

        return [key for key in _OPTIONAL_IN_A_TOOL if not renders_without(key)]

    def _function(self, function: Mapping[str, Any], arguments_as_text: bool) -> Mapping[str, Any]:
        arguments = function["arguments"]
        if isinstance(arguments, dict):
            return (
                {**function, "arguments": json.dumps(arguments, ensure_ascii=False)} if arguments_as_text else function
            )
        if not self._shows_call(self.form_of_calls[0], arguments_as_text=True):
            raise DataError(
                f"the arguments of a call of {function['name']!r:.40} are not a JSON object: {arguments!r:.80}"
            )
        return function

    @cached_property
    def _takes_strings(self) -> bool:
        return PROBE in self._rendered({"role": "user", "content": PROBE})

    @cached_property
    def _knows_developer(self) -> bool:
        return PROBE in self._rendered({"role": "developer", "content": PROBE}, _QUESTION)

    @cached_property
    def form_of_calls(self) -> tuple[Message, bool]:
        """What stands for no content, and whether the arguments must be JSON text."""
        forms = [(no_content, as_text) for as_text in (False, True) for no_content in _NO_CONTENT]
        return next((form for form in forms if self._shows_call(*form)), ({"content": ""}, False))

    def with_call(self, no_content: Message, arguments_as_text: bool) -> str:
        function = {"name": CALLED, "arguments": json.dumps(_ARGUMENTS) if arguments_as_text else _ARGUMENTS}
        call = {"role": "assistant", "tool_calls": [{"id": CALL_ID, "type": "function", "function": function}]}
        return self._rendered(_QUESTION, {**call, **no_content})

    def _shows_call(self, no_content: Message, arguments_as_text: bool) -> bool:
        text = self.with_call(no_content, arguments_as_text)
        is_mangled = f'\\"{PROBE}' in text if arguments_as_text else repr(_ARGUMENTS) in text
        spells_null = len(_NULL.findall(text)) > len(_NULL.findall(self._rendered(_QUESTION)))
        return PROBE in text and not (is_mangled or (spells_null and no_content != {"content": ""}))

    def _rendered(self, *messages: Message) -> str:
        return self._template.try_render(self._setting.with_messages(*messages), add_generation_prompt=False)


@lru_cache(maxsize=32)
def _dialect(template: ChatTemplate, has_tools: bool, template_args: str) -> _Dialect:
    return _Dialect(template, Chat([], [_TOOL] if has_tools else None, json.loads(template_args)))
