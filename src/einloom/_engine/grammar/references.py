"""Looking into a JSON Schema as it was given: what a $ref names, and whether alternatives can overlap."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote

TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
ALL_TYPES = TYPES | {"integer"}
_MOST_ALTERNATIVES = 10_000


class SchemaDocument:
    def __init__(self, root: Any) -> None:
        self.root = root
        self._anchors: dict[str, Any] | None = None

    def target(self, reference: object) -> Any:
        """The schema that this names, or None. Only this document is looked in."""
        if not isinstance(reference, str):
            return None
        address, _, fragment = reference.partition("#")
        if address and not (isinstance(self.root, dict) and address == self.root.get("$id")):
            return None
        if fragment and not fragment.startswith("/"):
            if self._anchors is None:
                self._anchors = dict(_anchors(self.root))
            return self._anchors.get(fragment)
        found = self.root
        for escaped in unquote(fragment).split("/")[1:]:
            children = dict(zip(map(str, range(len(found))), found)) if isinstance(found, list) else found
            if not isinstance(children, dict):
                return None
            found = children.get(escaped.replace("~1", "/").replace("~0", "~"))
        return found

    def alternatives(self, schema: Any) -> list[dict[str, Any]]:
        """Plain schemas, such that whatever conforms to `schema` conforms to one of them."""
        found: list[dict[str, Any]] = []
        waiting = [schema]
        for _ in range(_MOST_ALTERNATIVES):
            if not waiting:
                return found
            node = waiting.pop()
            if not isinstance(node, dict):
                found += [] if node is False else [{}]
            elif "const" in node or "enum" in node or "properties" in node:
                found.append(node)
            elif "$ref" in node:
                waiting.append(self.target(node["$ref"]))
            elif isinstance(branches := node.get("oneOf", node.get("anyOf")), list) and "type" not in node:
                waiting += reversed(branches)
            else:
                found.append(node)
        return [{}]

    def types(self, schema: Any) -> frozenset[str]:
        """Those that a conforming value may have. An integer is a number."""
        return frozenset().union(*map(_own_types, self.alternatives(schema)))

    def values(self, schema: Any) -> list[Any] | None:
        """Whatever conforms is among these. None unless the schema lists its values."""
        listed = [_own_values(alternative) for alternative in self.alternatives(schema)]
        return None if None in listed else [value for values in listed for value in values or ()]

    def differ_in_type(self, branches: Sequence[Any]) -> bool:
        return _are_disjoint([self.types(branch) for branch in branches])

    def differ_in_value(self, branches: Sequence[Any]) -> bool:
        values = [self._scalars(branch) for branch in branches]
        return all(values) and _are_disjoint(values)

    def tag_of(self, branches: Sequence[Any]) -> str | None:
        """A property whose value says which branch an object belongs to, as in pydantic's discriminated unions."""
        objects = [branch for branch in branches if "object" in self.types(branch)]
        others = [self.types(branch) - {"object"} for branch in branches]
        if not objects or not _are_disjoint(others):
            return None
        for name in _properties(self.alternatives(objects[0])[0]):
            tags = [self._tags(branch, name) for branch in objects]
            if all(tags) and _are_disjoint(tags):
                return name
        return None

    def _tags(self, branch: Any, name: str) -> frozenset[object]:
        """Empty unless the branch lists the values of this property."""
        properties = [_properties(alternative).get(name, True) for alternative in self.alternatives(branch)]
        return self._scalars({"anyOf": properties})

    def _scalars(self, schema: Any) -> frozenset[object]:
        values = self.values(schema)
        if values is None or any(isinstance(value, dict | list) for value in values):
            return frozenset()
        return frozenset(values)


def _anchors(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        if isinstance(value.get("$anchor"), str):
            yield value["$anchor"], value
        yield from _anchors(list(value.values()))
    elif isinstance(value, list):
        for child in value:
            yield from _anchors(child)


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _own_values(schema: Mapping[str, Any]) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _own_types(schema: Mapping[str, Any]) -> frozenset[str]:
    if (values := _own_values(schema)) is not None:
        return frozenset(map(type_of, values))
    declared = schema.get("type", list(TYPES))
    names = declared if isinstance(declared, list) else [declared]
    return frozenset("number" if name == "integer" else str(name) for name in names)


def type_of(value: object) -> str:
    by_first_character = {"n": "null", "t": "boolean", "f": "boolean", '"': "string", "[": "array", "{": "object"}
    return by_first_character.get(json.dumps(value)[0], "number")


def _are_disjoint(sets: Sequence[frozenset[Any]]) -> bool:
    return sum(map(len, sets)) == len(frozenset().union(*sets))
