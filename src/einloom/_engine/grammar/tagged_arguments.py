"""The grammar of arguments between tags, as in Qwen's XML. A string is written raw, and any other value as JSON."""

from __future__ import annotations

import json
from typing import Any

from einloom._engine.grammar.lark import LarkWriter, literal
from einloom._engine.grammar.references import ALL_TYPES
from einloom._engine.grammar.schema_cases import InexpressibleError, SchemaCase, cases_of
from einloom._engine.grammar.schemas import RewrittenSchema
from einloom._text.answer_formats import TaggedArguments, Tool
from einloom._text.parsing.argument_types import declared_types, typed

_BLANKS = r"[\s\x1c-\x1f]*"
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_SPELLINGS = {
    "null": "/null/",
    "boolean": "/true|false/",
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]{{1,2}})?/",
}
# The strings that the parser could take for each type. Where JSON has to be allowed beside strings, the first
# character must decide between them, or the lexer would be left with only the string.
_LOOKALIKES = {
    "null": f"/{_BLANKS}(?:null|None){_BLANKS}/",
    "boolean": f"/{_BLANKS}(?:true|false|True|False){_BLANKS}/",
    "integer": rf"/{_BLANKS}[0-9\-](?s:.*)/",
    "number": rf"/{_BLANKS}[0-9\-](?s:.*)/",
    "array": rf"/{_BLANKS}\[(?s:.*)/",
    "object": rf"/{_BLANKS}\{{(?s:.*)/",
}


class TaggedWriter:
    def __init__(self, lark: LarkWriter, tags: TaggedArguments, tool: Tool, schema: RewrittenSchema) -> None:
        self._lark, self._tags, self._tool, self._schema = lark, tags, tool, schema

    def arguments(self) -> str:
        cases = cases_of(self._schema.root, self._schema.definitions)
        if any(case.values is not None for case in cases):
            raise InexpressibleError("an enum of whole sets of arguments")
        written = [rule for case in cases if (rule := self._object(case)) is not None]
        if not written:
            raise InexpressibleError("conditions that no arguments can meet")
        return self._lark.either(written)

    def _object(self, case: SchemaCase) -> str | None:
        """None if it cannot be satisfied. Where it lists properties, no others are written."""
        members = case.members()
        if not members:
            return self._free(case)
        written = []
        for key, schema, is_required in members:
            if key != key.strip() or "\n" in key or self._tags.after_key[0] in key:
                raise InexpressibleError(f"the key {key!r:.40}, which cannot stand in a tag")
            if (value := self._value(key, schema)) is not None:
                opening = self._lark.marker(self._tags.before_key + key + self._tags.after_key)
                written.append(self._lark.rule(f"{opening} {value}") + ("" if is_required else "?"))
            elif is_required:
                return None
        return " ".join(written)

    def _free(self, case: SchemaCase) -> str | None:
        least, most = case.counts("Properties")
        keys, schema = case.free_members()
        value = self._value("", schema)
        if value is None or most == 0:
            return None if least else ""
        before, after = self._lark.marker(self._tags.before_key), self._lark.marker(self._tags.after_key)
        argument = self._lark.rule(f"{before} {self._lark.lexeme(keys)} {after} {value}")
        return f"{argument}{{{least},{most or ''}}}"

    def _value(self, key: str, schema: Any) -> str | None:
        """With the tag that closes it. The parser tells 5 from "5" by the declared types, so only those are written."""
        declared = declared_types([self._tool], self._tool.name, key)
        readable = (declared | {"integer"} if "number" in declared else declared) or ALL_TYPES
        cases = cases_of(schema, self._schema.definitions)
        kinds = {kind for case in cases for kind in case.types} & readable - {"string"}
        free = {kind for kind in kinds if any(case.takes_any(kind) for case in cases)}
        lookalikes = sorted({_LOOKALIKES[kind] for kind in readable - free - {"string"}})
        texts = [text for case in cases if "string" in case.types for text in _strings(case, declared, lookalikes)]
        if texts:
            is_any_text = any(case.takes_any("string") for case in cases)
            texts += [_SPELLINGS[kind] for kind in sorted(free & _SPELLINGS.keys())]
            texts += [literal(json.dumps(value)) for case in cases for value in case.values or () if _is_word(value)]
            kinds -= {"null", "boolean"} | (free if is_any_text else free & _SPELLINGS.keys())
        written = [self._lark.text_until(" | ".join(texts), self._tags.after_value)] if texts else []
        if kinds:
            as_json = self._schema.lark({"allOf": [schema], "type": sorted(kinds)})
            written.append(f"{self._lark.rule(as_json)} {self._lark.marker(self._tags.after_value)}")
        return self._lark.either(written) if written else None


def _strings(case: SchemaCase, declared: set[str], lookalikes: list[str]) -> list[str]:
    conditions = [f"/{regex}/" for regex in case.string_regexes()]
    if (values := case.values) is None:
        return [" & ".join([*conditions, *(f"~{lookalike}" for lookalike in lookalikes)])]
    listed = [literal(value) for value in values if isinstance(value, str) and typed(value, declared) is value]
    return [" & ".join([f"({' | '.join(listed)})", *conditions])] if listed else []


def _is_word(value: object) -> bool:
    return value is None or isinstance(value, bool)
