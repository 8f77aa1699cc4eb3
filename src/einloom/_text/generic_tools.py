"""Tools for a template that ignores them: they, the calls and the results become the text of ordinary messages."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from einloom._text.answer_formats import HERMES
from einloom._text.messages import PROBE, Chat, Message, calls_of, text_of

# The role of the message that describes the tools.
DescribingRole = Literal["system", "user"]

_EXAMPLE = HERMES.before_arguments("NAME") + '{"PARAMETER": VALUE}' + HERMES.after_arguments
_INSTRUCTIONS = """You can call these functions. Each line describes one, with a JSON Schema of its parameters.
{tools}

To call a function, write this, once for each call:
{example}
Each result then comes between <tool_response> and </tool_response>. If no function is needed, just answer."""
_RESULT_ROLES = ("tool", "function", "ipython")

_SYSTEM_TEXT, _QUESTION_TEXT = "qzsystemzq", "qzquestionzq"
_FUNCTION = {"name": PROBE, "description": PROBE, "parameters": {"type": "object", "properties": {}, "required": []}}


def describing_role(try_render: Callable[[Chat], str], template_args: dict[str, Any]) -> DescribingRole | None:
    """None if the template shows tools itself, or if it cannot be seen to ignore them."""
    # Some templates look for a function's keys in the tool itself.
    setting = Chat([], [{"type": "function", "function": _FUNCTION, **_FUNCTION}], template_args)
    system, question = {"role": "system", "content": _SYSTEM_TEXT}, {"role": "user", "content": _QUESTION_TEXT}
    alone = try_render(setting.with_messages(question)).lower()
    if PROBE in alone or _QUESTION_TEXT not in alone:
        return None
    after_system = try_render(setting.with_messages(system, question)).lower()
    if PROBE in after_system:
        return None
    return "system" if _SYSTEM_TEXT in after_system else "user"


def with_tools_as_text(chat: Chat, role: DescribingRole) -> Chat:
    tools = "\n".join(_as_json(tool.get("function", tool)) for tool in chat.tools or ())
    instructions = _INSTRUCTIONS.format(tools=tools, example=_EXAMPLE)
    messages = [_with_calls_as_text(message) for message in _with_results_as_text(chat.messages)]
    place = next((index for index, message in enumerate(messages) if message["role"] == role), None)
    if role == "system" and place == 0:
        messages[0] = {**messages[0], "content": _paragraphs(text_of(messages[0]), instructions)}
    elif role == "user" and place is not None:
        messages[place] = {**messages[place], "content": _paragraphs(instructions, text_of(messages[place]))}
    else:
        messages.insert(0, {"role": role, "content": instructions})
    return replace(chat, messages=messages, tools=None)


def _with_results_as_text(messages: Sequence[Message]) -> list[Message]:
    """Results and the questions beside them become one message, since many templates want the roles to alternate."""
    rewritten: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("user", *_RESULT_ROLES)):
        run = list(group)
        if any(message["role"] in _RESULT_ROLES for message in run):
            run = [{"role": "user", "content": "\n".join(map(_said_to_the_model, run))}]
        rewritten += run
    return rewritten


def _said_to_the_model(message: Message) -> str:
    text = text_of(message)
    return text if message["role"] == "user" else f"<tool_response>\n{text}\n</tool_response>"


def _with_calls_as_text(message: Message) -> Message:
    if not (calls := calls_of(message)):
        return message
    written = []
    for call in calls:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        as_text = arguments if isinstance(arguments, str) else _as_json(arguments)
        written.append(HERMES.before_arguments(name) + as_text + HERMES.after_arguments)
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return {**others, "content": "\n".join(filter(None, [text_of(message), *written]))}


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
