"""Chats in OpenAI's forms, checked and brought into one form that is made of JSON's types alone."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from typing import Any

from einloom._errors import DataError
from einloom._formats.bounded_json import MAX_NESTING, loads
from einloom._records import record

Message = Mapping[str, Any]

PROBE = "qzprobezq"  # for made-up chats: a word that no template writes
# The first is the one that most templates read.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_KEY_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MAX_INTEGER_BITS = 14_000  # Python refuses to write much longer ones
_GIVEN_BY_EINLOOM = ("messages", "tools", "add_generation_prompt")


@record
class Chat:
    """What a template is given. In a message, no key is null, `content` is a string or a list of text parts, and each
    of `tool_calls` has a `function` with a `name`. Its `arguments` are an object, unless they are text but not JSON.
    """

    messages: Sequence[Message]
    tools: Sequence[Any] | None = None
    template_args: Mapping[str, Any] = field(default_factory=dict)

    def with_messages(self, *messages: Message) -> Chat:
        return replace(self, messages=messages)


def read_chat(messages: Sequence[object], tools: object = None, template_args: object = None, first: int = 0) -> Chat:
    """Errors count the messages from `first`."""
    checked = [_message(message, f"message {number}") for number, message in enumerate(messages, first)]
    return Chat(checked, _tools(tools), _template_args(template_args))


def is_message(value: object) -> bool:
    """OpenAI's client gives its messages as pydantic models."""
    return isinstance(value, Mapping) or hasattr(value, "model_dump")


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def reasoning_of(message: Message) -> str:
    """That of the message's own field, not any that is part of its text."""
    reasoning = message.get(REASONING_KEYS[0], "")
    return reasoning if isinstance(reasoning, str) else ""


def with_reasoning(message: Message, reasoning: str) -> Message:
    return {**message, **dict.fromkeys(REASONING_KEYS, reasoning)}


def calls_of(message: Message) -> list[Any]:
    return list(message.get("tool_calls", ()))


def with_functions(message: Message, functions: Sequence[Mapping[str, Any]]) -> Message:
    """With one of these in each of its calls."""
    calls = [{**call, "function": function} for call, function in zip(calls_of(message), functions)]
    return {**message, "tool_calls": calls} if calls else message


def _message(value: object, what: str) -> Message:
    given = _plain(value, what) if is_message(value) else None
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise DataError(f'{what} must be like {{"role": "user", "content": "Hello"}}, not {value!r:.80}')
    message = {key: item for key, item in given.items() if item is not None}
    if "tool_calls" in message:
        message["tool_calls"] = [_call(call, what) for call in _listed(message["tool_calls"], f"{what}'s tool_calls")]
        if not message["tool_calls"]:
            del message["tool_calls"]  # some templates take the key alone for a call
    reasonings = [message[key] for key in REASONING_KEYS if key in message]
    if reasonings:
        # Under the names that Transformers gives it. A table fills the columns of the other names with "".
        reasoning = next(filter(None, reasonings), reasonings[0])
        message |= {"thinking": message.get("thinking") or reasoning, "reasoning_content": reasoning}
    if message.get("refusal") and not message.get("content"):
        message["content"] = message["refusal"]

    if "content" in message:
        message["content"] = _content(message["content"], what)
    elif "tool_calls" not in message:
        may_be_null = message["role"] in ("assistant", "tool") and ("content" in given or bool(reasonings))
        if not may_be_null:
            raise DataError(f'{what} needs a "content": a string or a list of text parts')
        message["content"] = ""
    return message


def _content(content: object, what: str) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise DataError(f'{what} needs a string or a list of text parts as its "content", not {content!r:.80}')
    return [_text_part(part, what) for part in content]


def _text_part(part: Any, what: str) -> dict[str, Any]:
    match part:
        case str(text):
            return {"type": "text", "text": text}
        case {"type": str(kind)} if kind not in _TEXT_KEY_OF_PART:
            raise DataError(f"{what} has a part of type {kind!r:.40}, but this model reads only text")
        case {"type": str(kind)} if isinstance(part.get(_TEXT_KEY_OF_PART[kind]), str):
            return {**part, "type": "text", "text": part[_TEXT_KEY_OF_PART[kind]]}
    raise DataError(f'{what} needs each part of its "content" like {{"type": "text", "text": "Hi"}}, not {part!r:.80}')


def _call(call: Any, what: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as function}:
            outer = {key: item for key, item in dict(call).items() if item is not None}
        case {"name": str(name), **others}:
            function = {"name": name, "arguments": others.pop("arguments", None)}
            outer = {**others, "type": "function"}
        case _:
            example = '{"type": "function", "function": {"name": "tide", "arguments": {}}}'
            raise DataError(f"{what} needs each of its tool_calls like {example}, not {call!r:.80}")
    arguments = function.get("arguments")
    if arguments is None or arguments == "":
        arguments = {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = parsed if isinstance(parsed := loads(arguments), dict) else arguments
    elif not isinstance(arguments, dict):
        raise DataError(f"{what} needs an object, or one as JSON text, as a call's arguments, not {arguments!r:.80}")
    return {**outer, "function": {**function, "arguments": arguments}}


def _tools(tools: object) -> list[Any] | None:
    if tools is None:
        return None
    listed = _listed(_plain(tools, "tools"), "tools")
    for tool in listed:
        if not isinstance(tool, dict):
            example = '{"type": "function", "function": {"name": "tide", "parameters": {...}}}'
            raise DataError(f"each of the tools must be like {example}, not {tool!r:.80}")
    return listed


def _template_args(arguments: object) -> dict[str, Any]:
    if arguments is None:
        return {}
    arguments = _unquoted(arguments, empty={})
    if not isinstance(arguments, Mapping):
        raise DataError(f'template arguments must be like {{"enable_thinking": false}}, not {arguments!r:.80}')
    if taken := [name for name in _GIVEN_BY_EINLOOM if name in arguments]:
        raise DataError(f"{taken[0]} cannot be a template argument, since einloom gives it to the template itself")
    return dict(_plain(arguments, "the template arguments"))


def _listed(value: object, what: str) -> list[Any]:
    listed = _unquoted(value, empty=[])
    if not isinstance(listed, list):
        raise DataError(f"{what} must be a list, not {value!r:.80}")
    return listed


def _unquoted(value: object, empty: object) -> object:
    """Tables keep nested values as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError):
            return loads(value) if value else empty
    return value


def _plain(value: object, what: str, depth: int = 0) -> Any:
    """A copy made of JSON's types. It shares the strings, which may be large."""
    if depth > MAX_NESTING:
        raise DataError(f"{what} is nested over {MAX_NESTING} deep")
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise DataError(f"{what} holds an integer of over {_MAX_INTEGER_BITS:,} bits; give it as a string")
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {_key(key, what): _plain(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, what, depth + 1) for item in value]
    if hasattr(value, "model_dump"):
        return _plain(value.model_dump(), what, depth + 1)
    raise DataError(f"{what} may hold only strings, numbers, lists and dicts, not a {type(value).__name__}")


def _key(key: object, what: str) -> str:
    return key if isinstance(key, str) else json.dumps(_plain(key, what))
