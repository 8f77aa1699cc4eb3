"""The grammar of Gemma's arguments: JSON without spaces, with bare keys, and with each string raw between two marks."""

from __future__ import annotations

import json
from typing import Any

from einloom._engine.grammar.lark import LarkWriter, literal
from einloom._engine.grammar.schema_cases import InexpressibleError, ObjectMember, SchemaCase, cases_of
from einloom._engine.grammar.schemas import RewrittenSchema
from einloom._text.parsing.literals import is_in_a_name

_SCALARS = frozenset({"null", "boolean", "integer", "number"})
_MOST_SCHEMAS = 5_000


class BareKeyWriter:
    """A method that gives None has found that no value conforms."""

    def __init__(self, lark: LarkWriter, quote: str, schema: RewrittenSchema) -> None:
        self._lark, self._quote, self._schema = lark, quote, schema
        self._rules: dict[str, str | None] = {}
        self._waiting: list[tuple[str, list[SchemaCase]]] = []

    def arguments(self) -> str:
        root = self._value(self._schema.root)
        if root is None:
            raise InexpressibleError("conditions that no arguments can meet")
        while self._waiting:
            name, cases = self._waiting.pop()
            written = [each for case in cases for each in self._case(case) if each is not None]
            if scalars := [_scalars(case) for case in cases if case.types & _SCALARS]:
                written.append(self._lark.rule(self._schema.lark({"anyOf": scalars}, is_compact=True)))
            if not written:
                raise InexpressibleError("conditions that no value can meet")
            self._lark.define(name, " | ".join(written))
        return root

    def _value(self, schema: Any) -> str | None:
        """The name of its rule, which is written later, since a schema may contain itself."""
        key = json.dumps(schema)
        if key not in self._rules:
            if len(self._rules) >= _MOST_SCHEMAS:
                raise InexpressibleError(f"over {_MOST_SCHEMAS:,} different parts")
            self._rules[key] = None
            if cases := cases_of(schema, self._schema.definitions):
                name = self._rules[key] = self._lark.new_name()
                self._waiting.append((name, cases))
        return self._rules[key]

    def _case(self, case: SchemaCase) -> list[str | None]:
        """Its strings, arrays and objects."""
        if case.values is not None:
            others = [{key: value for key, value in part.items() if key != "enum"} for part in case.parts]
            nested = [_exactly(value) for value in case.values if isinstance(value, dict | list)]
            written = [each for value in nested for each in self._case(SchemaCase((value, *others)))]
        else:
            written = [self._array(case)] if "array" in case.types else []
            written += [self._object(case)] if "object" in case.types else []
        return [*written, self._string(case)] if "string" in case.types else written

    def _string(self, case: SchemaCase) -> str:
        conditions = [f"/{regex}/" for regex in case.string_regexes()]
        if case.values is not None:
            conditions.append(f"({' | '.join(literal(value) for value in case.values if isinstance(value, str))})")
        return self._quoted(" & ".join(conditions))

    def _quoted(self, text: str) -> str:
        return f"{self._lark.marker(self._quote)} {self._lark.text_until(text, self._quote)}"

    def _array(self, case: SchemaCase) -> str | None:
        least, most = case.counts("Items")
        first, other = case.items()
        items = [self._value(schema) for schema in [*first, other]]
        if None in items:
            most = items.index(None) if most is None else min(most, items.index(None))
        if most is not None and most < least:
            return None
        if most == 0:
            return '"[" "]"'
        # From the end: the items that repeat, and then each listed one with all that may follow it.
        listed = items[: max(1, len(first) if most is None else min(most, len(first)))]
        rest = ""
        if most is None or most > len(listed):
            counts = f"{max(0, least - len(listed))},{'' if most is None else most - len(listed)}"
            rest = self._lark.rule(f'"," {items[-1]}') + f"{{{counts}}}"
        for index, item in reversed(list(enumerate(listed))):
            comma = '","' if index else ""
            rest = self._lark.rule(f"{comma} {item} {rest}") + ("" if index < least else "?")
        return f'"[" {rest} "]"'

    def _object(self, case: SchemaCase) -> str | None:
        """Where it lists properties, no others are written. They come sorted, as Gemma's template has them."""
        members = sorted(case.members(), key=lambda member: member.key.lower())
        inside = self._listed(members) if members else self._free(case)
        return None if inside is None else f'"{{" {inside} "}}"'

    def _listed(self, members: list[ObjectMember]) -> str | None:
        # From the end: what may come from each member on, when one has been written before it and when none has.
        after_one = after_none = ""
        for key, schema, is_required in reversed(members):
            if (value := self._value(schema)) is None:
                if is_required:
                    return None
                continue
            member = self._lark.rule(f'{self._key(key)} ":" {value}')
            leading = f"{member} {after_one}"
            after_none = self._lark.either([leading] if is_required else [leading, after_none])
            after_one = self._lark.rule(f'("," {member}){"" if is_required else "?"} {after_one}')
        return after_none

    def _free(self, case: SchemaCase) -> str | None:
        least, most = case.counts("Properties")
        keys, schema = case.free_members()
        value = self._value(schema)
        if value is None or most == 0:
            return None if least else ""
        member = self._lark.rule(f'{self._lark.lexeme(keys)} ":" {value}')
        more = "" if most == 1 else f'("," {member}){{{max(0, least - 1)},{"" if most is None else most - 1}}}'
        return self._lark.rule(f"{member} {more}") + ("" if least else "?")

    def _key(self, key: str) -> str:
        is_bare = key and key == key.strip() and ":" not in key and all(map(is_in_a_name, key.replace(" ", "")))
        return literal(key) if is_bare else self._quoted(literal(key))


def _scalars(case: SchemaCase) -> dict[str, Any]:
    """The part of it that is written just as in JSON."""
    listed = [] if case.values is None else [{"enum": case.values}]
    return {"type": sorted(case.types & _SCALARS), "allOf": [*case.limits("number"), *listed, True]}


def _exactly(value: dict[str, Any] | list[Any]) -> dict[str, Any]:
    if isinstance(value, list):
        items = [{"enum": [item]} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(value)}
    properties = {key: {"enum": [item]} for key, item in value.items()}
    return {"type": "object", "properties": properties, "required": list(value), "additionalProperties": False}
