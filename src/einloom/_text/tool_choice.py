"""The functions among a chat's tools, and which of them the answer may or must call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from einloom._errors import ArgumentError, DataError
from einloom._text.answer_formats import Tool, ToolChoice

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_CHOICES = '"auto", "none", "required" or like {"type": "function", "function": {"name": "tide"}}'


def read_tools(tools: Sequence[Mapping[str, Any]] | None, choice: object) -> tuple[tuple[Tool, ...], ToolChoice]:
    """A tool without a name, such as a template's own code interpreter, is not one that can be called."""
    named: dict[str, Tool] = {}
    for tool in tools or ():
        function = tool.get("function", tool)
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            named.setdefault(name, Tool(name, function.get("parameters") or _NO_PARAMETERS))
    checked = _checked_choice(choice, named)
    for function in named.values():
        if checked in ("required", function) and not isinstance(function.parameters, Mapping):
            raise DataError(
                f"the parameters of the tool {function.name!r:.40} must be a JSON Schema, as a dict, "
                f"not {function.parameters!r:.80}"
            )
    return tuple(named.values()), checked


def _checked_choice(choice: object, named: Mapping[str, Tool]) -> ToolChoice:
    match choice:
        case "auto" | None:
            return "auto"
        case "none":
            return "none"
        case "required":
            if not named:
                raise DataError('tool_choice is "required", but there is no function in tools to call')
            return "required"
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            if name not in named:
                known = f"tools has only {', '.join(named):.200}" if named else "there is no function in tools"
                raise DataError(f"tool_choice names the function {name!r:.80}, but {known}")
            return named[name]
    raise ArgumentError(f"tool_choice must be {_CHOICES}, not {choice!r:.80}")
