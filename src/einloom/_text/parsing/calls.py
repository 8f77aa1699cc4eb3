"""Reading tool calls in any of the formats that are data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from einloom._formats.bounded_json import loads
from einloom._text.answer_formats import BareKeyArguments, CallFormat, JsonArguments, TaggedArguments, Tool
from einloom._text.parsing.argument_types import declared_types, typed
from einloom._text.parsing.cursor import MalformedError, Parsing, TextCursor, loose_words
from einloom._text.parsing.literals import LiteralReader, checked, is_in_a_name, read_json_object
from einloom._text.parsing.parts import ToolCall

_ARGUMENT_KEYS = ("arguments", "parameters")  # models mix them up
_HARMLESS_KEYS = {"name", "id", "type"}


def call_from_object(value: object) -> ToolCall:
    match value:
        case {"function": dict(function)}:
            return call_from_object(function)
        case {"name": str(name)} if name and isinstance(value, Mapping):
            key = next((key for key in _ARGUMENT_KEYS if key in value), None)
            if key is None and value.keys() - _HARMLESS_KEYS:
                raise MalformedError("the arguments are under some other key")
            arguments = {} if key is None or value[key] is None else value[key]
            if isinstance(arguments, str):
                arguments = loads(arguments)
            if isinstance(arguments, dict):
                return ToolCall(name=name, arguments=arguments)
    raise MalformedError("expected a name and an object of arguments")


class CallReader:
    """Its readers raise ValueError where the text is no call, and leave the cursor as far as they got."""

    def __init__(self, cursor: TextCursor, layout: CallFormat, tools: Sequence[Tool]) -> None:
        self._cursor, self._layout, self._tools = cursor, layout, tools
        opening = layout.start + layout.opener
        self.is_bare = not opening  # then only the start of an answer is taken for a call
        self.is_list = bool(layout.start) and not layout.is_python
        self.is_unclosed = not (layout.start or layout.closer)
        self.first_word = loose_words(opening or "{")[0]

    def first(self) -> Parsing[list[ToolCall]]:
        yield from self._cursor.expect(self._layout.start)
        if self._layout.is_python:
            return (yield from self._python_calls())
        return [(yield from self._call())]

    def following(self) -> Parsing[ToolCall | None]:
        """The next of a list, or None past its end."""
        if (yield from self._takes_closing(self._layout.end)):
            return None
        yield from self._cursor.expect(self._layout.separator or "")
        return (yield from self._call())

    def _python_calls(self) -> Parsing[list[ToolCall]]:
        calls = yield from LiteralReader(self._cursor).python_calls()
        yield from self._closing(self._layout.end)
        if not self._layout.end:
            # After Llama's tag comes any code. Its tools are objects with the method `call`.
            known = {f"{tool.name}.call": tool.name for tool in self._tools}
            if not all(call["name"] in known for call in calls):
                raise MalformedError("it is code, and no call")
            calls = [ToolCall(name=known[call["name"]], arguments=call["arguments"]) for call in calls]
        if not calls:
            raise MalformedError("the list of calls is empty")
        return checked(calls)

    def _call(self) -> Parsing[ToolCall]:
        cursor, layout = self._cursor, self._layout
        yield from cursor.expect(layout.opener)
        if layout.keys is not None:
            call = self._from_object((yield from read_json_object(cursor)))
            yield from self._closing(layout.closer)
            return checked(call)
        name = yield from self._name()
        match layout.arguments:
            case TaggedArguments() as tags:
                return ToolCall(name=name, arguments=(yield from self._tagged(name, tags)))
            case JsonArguments():
                arguments = yield from read_json_object(cursor)
            case BareKeyArguments(quote):
                if (yield from cursor.skip_whitespace()) != "{":
                    raise MalformedError("expected an object")
                arguments = yield from LiteralReader(cursor, [(quote, quote)]).value()
        yield from self._closing(layout.closer)
        return checked(ToolCall(name=name, arguments=arguments))

    def _from_object(self, value: dict[str, Any]) -> ToolCall:
        call = call_from_object(value)
        is_known = any(tool.name == call["name"] for tool in self._tools)
        if self.is_bare and not (is_known and value.keys() & {*_ARGUMENT_KEYS, "function"}):
            raise MalformedError("it is an answer in JSON")
        return call

    def _name(self) -> Parsing[str]:
        cursor, layout = self._cursor, self._layout
        yield from cursor.skip_whitespace()
        # A given name may hold anything, and any other ends at the first sign of markup.
        start = cursor.at
        for tool in self._tools:
            if not all(map(is_in_a_name, tool.name)) and (yield from self._takes_name(tool.name)):
                break
        else:
            yield from cursor.take_while(is_in_a_name)
        if not (name := cursor.since(start)):
            raise MalformedError("expected a name")
        if layout.before_id and (yield from cursor.take_loosely(layout.before_id)):
            yield from cursor.take_while(is_in_a_name)
        yield from cursor.expect(layout.after_name)
        return name

    def _takes_name(self, name: str) -> Parsing[bool]:
        cursor, start = self._cursor, self._cursor.at
        for character in name:
            if (yield from cursor.peek()) != character:
                break
            cursor.at += 1
        if cursor.since(start) != name or is_in_a_name((yield from cursor.peek())):
            cursor.at = start
        return cursor.at > start

    def _tagged(self, name: str, tags: TaggedArguments) -> Parsing[dict[str, Any]]:
        """With the call's closer."""
        cursor, arguments = self._cursor, {}
        has_another = yield from self._next_tag(tags)
        if has_another is None:
            raise MalformedError("expected an argument")
        end_of_key = cursor.first_symbols(tags.after_key) | {"\n"}
        padding_before = tags.after_key.removeprefix(tags.after_key.rstrip())
        padding_after = tags.after_value.removesuffix(tags.after_value.lstrip())
        while has_another:
            key = (yield from cursor.take_while(lambda symbol: symbol not in end_of_key)).strip()
            yield from cursor.expect(tags.after_key)
            # A value is not escaped, so its closing tag counts only where the call can go on after it.
            start, has_another = cursor.at, None
            while has_another is None:
                yield from cursor.text_before(tags.after_value.strip())
                end = cursor.at
                has_another = yield from self._next_tag(tags)
            text = "".join(cursor.symbols[start:end]).removesuffix(tags.after_value.strip())
            text = text.removeprefix(padding_before).removesuffix(padding_after)
            arguments[key] = typed(text, declared_types(self._tools, name, key))
        return arguments

    def _next_tag(self, tags: TaggedArguments) -> Parsing[bool | None]:
        """True past the start of an argument, False past the end of the call, and None if neither comes next."""
        if (yield from self._cursor.take_loosely(tags.before_key)):
            return True
        # In an answer that was cut off, only the closer's first tag shows that no argument is missing.
        is_closed = yield from self._takes_closing(self._layout.closer, needs_first_word=True)
        return False if is_closed else None

    def _closing(self, closer: str) -> Parsing[None]:
        if not (yield from self._takes_closing(closer)):
            raise MalformedError(f"expected {closer!r}")

    def _takes_closing(self, closer: str, needs_first_word: bool = False) -> Parsing[bool]:
        """The answer may end before or inside a closer, which can be the very token or string that stops it."""
        cursor, start = self._cursor, self._cursor.at
        for number, word in enumerate(loose_words(closer)):
            yield from cursor.skip_whitespace()
            for symbol in cursor.splitter.of_marker(word):
                found = yield from cursor.peek()
                if not found and (number or cursor.is_whole or not needs_first_word):
                    return True
                if found != symbol:
                    cursor.at = start
                    return False
                cursor.at += 1
        return True
