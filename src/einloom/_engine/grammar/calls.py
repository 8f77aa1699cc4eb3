"""The grammar of tool calls in a model's own format, with the arguments held to each tool's schema."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom._engine.grammar.bare_key_arguments import BareKeyWriter
from einloom._engine.grammar.lark import GAP, LarkWriter
from einloom._engine.grammar.schema_cases import InexpressibleError
from einloom._engine.grammar.schemas import as_json, rewritten
from einloom._engine.grammar.tagged_arguments import TaggedWriter
from einloom._errors import DataError
from einloom._text.answer_formats import (
    FALLBACK,
    HARMONY,
    HERMES,
    BareKeyArguments,
    CallFormat,
    JsonArguments,
    TaggedArguments,
    Tool,
)
from einloom._text.tokenizer import require_unicode

_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "$ref", "allOf", "anyOf", "oneOf"}


def calls_rule(lark: LarkWriter, layout: CallFormat, tools: Sequence[Tool], is_single: bool) -> str:
    closer = lark.before_eos(layout.closer)
    call = lark.either(f"{_up_to_closer(lark, layout, tool)} {lark.marker(closer)}" for tool in tools)
    start = lark.marker(layout.start)
    if layout.start.endswith("["):  # SentencePiece puts a space after a special token
        start = rf"{lark.marker(layout.start[:-1])} / ?\[/"
    if closer != layout.closer:  # the rest of it stops the model
        return lark.rule(f"{start} {call}")
    end = lark.marker(lark.before_eos(layout.end))
    if is_single or layout.separator is None or _is_foreign(lark, layout):
        return lark.rule(f"{start} {call} {end}")
    # Some models end a line after their last call too. Were that only a separator, they would have to call for ever.
    separator = GAP if layout.opener and not layout.separator.strip() else lark.marker(layout.separator)
    return lark.rule(f"{start} {call} ({separator} {call})* {end or GAP}")


def _is_foreign(lark: LarkWriter, layout: CallFormat) -> bool:
    """A model that was not trained in the format does not know to stop, and would repeat its call to the last token.

    Hermes' is also the one that einloom asks for itself, and models that know it have a token for its tag.
    """
    return layout == FALLBACK or (layout == HERMES and layout.opener.strip() not in lark.added_tokens)


def _up_to_closer(lark: LarkWriter, layout: CallFormat, tool: Tool) -> str:
    subject = f"the schema of the tool {tool.name!r:.40}"
    _check_name(tool.name, layout)
    parameters = as_json(tool.parameters, subject)
    if not isinstance(parameters, dict):
        raise DataError(f"{subject} must be a dict, not {type(parameters).__name__}")
    schema = rewritten(parameters, subject, as_arguments=_closing(parameters))
    if layout.keys is not None:
        # As one JSON value, so that where it has no marker it can share its brace with an answer in JSON.
        name_key, arguments_key = layout.keys
        properties = {name_key: {"const": tool.name}, arguments_key: schema.root}
        whole = {"type": "object", "properties": properties, "required": layout.keys, "additionalProperties": False}
        return f"{lark.marker(layout.opener)} {lark.rule(schema.lark(whole))}"
    try:
        match layout.arguments:
            case JsonArguments():
                arguments = lark.rule(schema.lark(schema.root))
            case TaggedArguments() as tags:
                arguments = TaggedWriter(lark, tags, Tool(tool.name, parameters), schema).arguments()
            case BareKeyArguments(quote):
                arguments = BareKeyWriter(lark, quote, schema).arguments()
    except InexpressibleError as error:
        raise DataError(f"{subject} cannot be enforced in this model's format for calls: it has {error}") from None
    return f"{lark.marker(layout.before_arguments(tool.name))} {arguments}"


def _closing(parameters: dict[str, Any]) -> dict[str, Any]:
    """Arguments are an object. A function that lists its parameters takes no others, unless its schema says so."""
    listed, required = parameters.get("properties"), parameters.get("required", [])
    is_whole_list = (
        isinstance(listed, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in listed for key in required)
        and not parameters.keys() & _MAY_ADD_PROPERTIES
    )
    return {"type": "object"} | parameters | ({"additionalProperties": False} if is_whole_list else {})


def _check_name(name: str, layout: CallFormat) -> None:
    require_unicode(name)
    is_unreadable = layout == HARMONY and ("<" in name or len(name.split()) > 1)
    if not name or (layout.keys is None and (name != name.strip() or is_unreadable)):
        raise DataError(f"the tool name {name!r:.40} cannot be written in this model's format for calls")
