"""A tool and a call of it in OpenAI's form, which every chat route goes through."""

from __future__ import annotations

import json
import secrets
import string

from einloom._server.api.bodies import malformed
from einloom._server.wire import JsonObject
from einloom._text.parsing.parts import ToolCall

_CALL_ID_LENGTH = 9  # of letters and digits, as Mistral's templates insist when the id comes back


def function_tool(function: object, param: str) -> JsonObject:
    """From an object with a function's name, description, parameters and `strict`."""
    match function:
        case {"name": str(name)} if name and isinstance(function, dict):
            if not isinstance(function.get("parameters"), dict | None):
                raise malformed(f"{param}'s parameters", "a JSON Schema, as an object", function["parameters"])
            return {"type": "function", "function": {key: x for key, x in function.items() if x is not None}}
    raise malformed(param, "a function with a name", function)


def assistant_call(call_id: str, name: str, arguments: object) -> JsonObject:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call["arguments"], ensure_ascii=False)
