"""From Anthropic's messages and tools to those that chat templates read, which are OpenAI's."""

from __future__ import annotations

from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from einloom._server.api.bodies import malformed
from einloom._server.api.tools import assistant_call, function_tool
from einloom._server.refusals import RefusedError, unimplemented
from einloom._server.wire import JsonObject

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
    return messages[:-1], messages[-1]["content"]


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
    if isinstance(content, str) or content == []:
        return [_PlacedBlock(role, {"type": "text", "text": content or ""}, param)]
    if not isinstance(content, list):
        raise malformed(param, "a string or a list of blocks", content)
    return [_PlacedBlock(role, block, f"{param}[{number}]") for number, block in enumerate(content)]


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
    message: JsonObject = {"role": "assistant", "content": "".join(parts) or (None if calls else "")}
    message |= {"reasoning_content": "\n".join(reasonings)} if reasonings else {}
    return message | {"tool_calls": calls} if calls else message


def _other_messages(role: str, turn: list[_PlacedBlock]) -> list[JsonObject]:
    """Each result of a tool is a message of its own."""
    messages: list[JsonObject] = []
    for are_results, run in groupby(turn, _is_result):
        blocks = list(run)
        messages += map(_tool_message, blocks) if are_results else [{"role": role, "content": _paragraphs(blocks)}]
    return messages


def _is_result(placed: _PlacedBlock) -> bool:
    match placed:
        case ("user", {"type": "tool_result", "tool_use_id": str()}, _):
            return True
    return False


def _tool_message(placed: _PlacedBlock) -> JsonObject:
    """Templates have no place for `is_error`, so the text must say it."""
    text = _paragraphs(_blocks(placed.role, placed.block.get("content") or "", f"{placed.param}.content"))
    if placed.block.get("is_error") and not text.lower().startswith("error"):
        text = f"Error: {text}".rstrip()
    return {"role": "tool", "tool_call_id": placed.block["tool_use_id"], "content": text}


def _paragraphs(blocks: list[_PlacedBlock]) -> str:
    """With a blank line between two that would otherwise run together."""
    pieces: list[str] = []
    for text in filter(None, map(_text, blocks)):
        if pieces and not (pieces[-1][-1].isspace() or text[0].isspace()):
            pieces.append("\n\n")
        pieces.append(text)
    return "".join(pieces)


def _text(placed: _PlacedBlock) -> str:
    match placed.block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind not in _BLOCK_TYPES:
            raise RefusedError(f"{placed.param} is of type {kind!r:.40}, but this model reads only text", placed.param)
    raise malformed(placed.param, f"a whole block that a message of the {placed.role} can have", placed.block)
