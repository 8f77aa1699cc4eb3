"""From the items and tools of /v1/responses to the messages and tools that chat templates read."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from einloom._server.api.bodies import malformed, missing
from einloom._server.api.tools import assistant_call, function_tool
from einloom._server.refusals import unimplemented
from einloom._server.wire import JsonObject
from einloom._text.messages import read_chat, text_of

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_EXAMPLE = 'a message like {"role": "user", "content": "Hello"}, or a whole item of an earlier response'


def read_input(instructions: str | None, items: str | list[Any]) -> list[JsonObject]:
    messages: list[JsonObject] = [{"role": "system", "content": instructions}] if instructions else []
    for number, item in enumerate([{"role": "user", "content": items}] if isinstance(items, str) else items):
        _add(messages, item, f"input[{number}]")
    if not messages:
        raise missing("input")
    return _with_one_system_message(messages)


def read_tool(tool: object, param: str) -> JsonObject:
    if not isinstance(tool, dict):
        raise malformed(param, 'like {"type": "function", "name": "tide", "parameters": {...}}', tool)
    if tool.get("type", "function") != "function":
        raise unimplemented(f"{param}.type", tool["type"])
    return function_tool({key: tool.get(key) for key in ("name", "description", "parameters", "strict")}, param)


def _with_one_system_message(messages: list[JsonObject]) -> list[JsonObject]:
    """Clients send instructions and a developer's message too, and many templates keep only one of them."""
    leading = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    if len(leading) < 2:
        return messages
    joined = "\n\n".join(map(text_of, read_chat(leading).messages))
    return [{"role": "system", "content": joined}, *messages[len(leading) :]]


def _add(messages: list[JsonObject], item: Any, param: str) -> None:
    match item:
        case {"type": str(kind)} if kind not in _ITEM_TYPES:
            raise unimplemented(f"{param}.type", kind)
        case {"type": "reasoning"}:
            if reasoning := _reasoning_text(item, param):
                _assistant_message(messages, "reasoning_content", "content", "tool_calls")["reasoning_content"] = (
                    reasoning
                )
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            calls = _assistant_message(messages).setdefault("tool_calls", [])
            calls.append(assistant_call(call_id, name, arguments))
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        case {"role": "assistant", "content": content}:
            _assistant_message(messages, "content")["content"] = content
        case {"role": "user" | "system" | "developer" as role, "content": content}:
            messages.append({"role": role, "content": content})
        case _:
            raise malformed(param, _EXAMPLE, item)


def _assistant_message(messages: list[JsonObject], *free_keys: str) -> JsonObject:
    """One answer's reasoning, text and calls are items of their own, but one message. It is the last, if that fits."""
    if not messages or messages[-1]["role"] != "assistant" or any(key in messages[-1] for key in free_keys):
        messages.append({"role": "assistant"})
    return messages[-1]


def _reasoning_text(item: JsonObject, param: str) -> str:
    parts = item.get("content") or item.get("summary") or []
    if not (
        isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts)
    ):
        raise malformed(f"{param}.content", 'a list like [{"type": "reasoning_text", "text": "Hm"}]', parts)
    return "\n".join(part["text"] for part in parts)
