"""From Anthropic's messages and tools to those that chat templates read, which are OpenAI's."""

from __future__ import annotations

from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from einloom._server.api.bodies import malformed
from einloom._server.api.chats import assistant_call, function_tool, text_part
from einloom._server.refusals import RefusedError, unimplemented
from einloom._server.wire import JsonObject
from einloom._text.messages import text_of

_BLOCK_TYPES = ("text", "thinking", "tool_use", "tool_result")


class _PlacedBlock(NamedTuple):
    role: str
    block: Any
    param: str


def read_messages(system: str | list[Any], given: list[Any]) -> tuple[list[JsonObject], str]:
    """Also gives the start of the answer, which a last message of the assistant is. Turns of one role are joined."""
    blocks = _blocks("system", system, "system") if system else []
    for number, message in enumerate(given):
        match message:
            case {"role": "user" | "assistant" | "system" as role, "content": content}:
                blocks += _blocks(role, content, f"messages[{number}].content")
            case _:
                raise malformed(f"messages[{number}]", 'like {"role": "user", "content": "Hello"}', message)

    messages: list[JsonObject] = []
    for role, run in groupby(blocks, attrgetter("role")):
        turn = list(run)
        messages += [_assistant_message(turn)] if role == "assistant" else _other_messages(role, turn)
    if messages[-1]["role"] != "assistant":
        return messages, ""
    if len(messages) == 1 or "tool_calls" in messages[-1]:
        raise RefusedError(
            "the last message may be the assistant's only as the text that begins its answer", "messages"
        )
    return messages[:-1], text_of(messages[-1])


def read_tool(tool: object, param: str) -> JsonObject:
    match tool:
        case {"type": str(kind)} if kind != "custom":
            raise unimplemented(f"{param}.type", kind)
        case {"name": name, "input_schema": schema} if isinstance(tool, dict):
            function = {"name": name, "description": tool.get("description"), "parameters": schema}
            return function_tool(
                function | {"strict": tool.get("strict"), "examples": tool.get("input_examples")}, param
            )
    raise malformed(param, 'like {"name": "tide", "input_schema": {...}}', tool)


def read_tool_choice(choice: JsonObject) -> str | JsonObject:
    match choice:
        case {"type": "auto" | "none" as kind}:
            return str(kind)
        case {"type": "any"}:
            return "required"
        case {"type": "tool", "name": str(name)}:
            return {"type": "function", "function": {"name": name}}
    raise malformed("tool_choice", 'of the type "auto", "any", "none" or "tool", the last with a name', choice)


def _blocks(role: str, content: object, param: str) -> list[_PlacedBlock]:
    if isinstance(content, str):
        return [_PlacedBlock(role, text_part(content), param)]
    if not isinstance(content, list):
        raise malformed(param, "a string or a list of blocks", content)
    return [_PlacedBlock(role, block, f"{param}[{number}]") for number, block in enumerate(content or [text_part("")])]


def _assistant_message(turn: list[_PlacedBlock]) -> JsonObject:
    parts, calls, reasonings = [], [], []
    for placed in turn:
        match placed.block:
            case {"type": "thinking", "thinking": str(reasoning)}:
                reasonings.append(reasoning)
            case {"type": "redacted_thinking"}:  # another model's, which only that can read
                pass
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                calls.append(assistant_call(call_id, name, arguments))
            case _:
                parts.append(_text(placed))
    message: JsonObject = {"role": "assistant", "content": parts or (None if calls else "")}
    message |= {"reasoning_content": "\n".join(reasonings)} if reasonings else {}
    return message | {"tool_calls": calls} if calls else message


def _other_messages(role: str, turn: list[_PlacedBlock]) -> list[JsonObject]:
    """Each result of a tool is a message of its own."""
    messages: list[JsonObject] = []
    for placed in turn:
        match placed.block:
            case {"type": "tool_result", "tool_use_id": str(call_id)} if role == "user":
                blocks = _blocks(role, placed.block.get("content") or "", f"{placed.param}.content")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": list(map(_text, blocks))})
            case _ if messages and messages[-1]["role"] == role:
                messages[-1]["content"].append(_text(placed))
            case _:
                messages.append({"role": role, "content": [_text(placed)]})
    return messages


def _text(placed: _PlacedBlock) -> JsonObject:
    match placed.block:
        case {"type": "text", "text": str(text)}:
            return text_part(text)
        case {"type": str(kind)} if kind not in _BLOCK_TYPES:
            raise RefusedError(f"{placed.param} is of type {kind!r:.40}, but this model reads only text", placed.param)
    raise malformed(placed.param, f"a whole block that a message of the {placed.role} can have", placed.block)
