"""A rewritten schema as a choice among plain cases, for the formats whose arguments llguidance cannot read as JSON."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from einloom._engine.grammar.patterns import WholePattern
from einloom._engine.grammar.references import ALL_TYPES, type_of
from einloom._records import record

KEYWORDS_OF = {
    "null": (),
    "boolean": (),
    "integer": ("minimum", "maximum", "multipleOf"),
    "number": ("minimum", "maximum", "multipleOf"),
    "string": ("minLength", "maxLength", "pattern"),
    "array": ("prefixItems", "items", "minItems", "maxItems"),
    "object": ("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
}
_PLAIN_KEY = r"/[\p{L}\p{N}_][\p{L}\p{N}_.\-]*/"
_MOST_CASES, _DEEPEST = 1_000, 100


class InexpressibleError(Exception):
    """Says what in a schema cannot be enforced in a format that is not JSON."""


class ObjectMember(NamedTuple):
    key: str
    schema: Any
    is_required: bool


@record
class SchemaCase:
    """A value must conform to all the parts, of which none refers to another schema or offers a choice."""

    parts: tuple[Mapping[str, Any], ...]

    @property
    def types(self) -> frozenset[str]:
        """Where there is "number", there is "integer" too."""
        types = ALL_TYPES
        for declared in self._all("type"):
            names = {declared} if isinstance(declared, str) else set(declared)
            types &= names | {"integer"} if "number" in names else names
        if (values := self._common_values()) is not None:
            types &= {_narrowest_type(value) for value in values}
        return types

    @property
    def values(self) -> list[Any] | None:
        """None unless it lists them. They must still conform to its other keywords."""
        values, types = self._common_values(), self.types
        return None if values is None else [value for value in values if _narrowest_type(value) in types]

    def limits(self, kind: str) -> list[dict[str, Any]]:
        """What its parts ask of a value of this type, other than to be in an enum."""
        kept = ({key: part[key] for key in KEYWORDS_OF[kind] if key in part} for part in self.parts)
        return [part for part in kept if part]

    def takes_any(self, kind: str) -> bool:
        return kind in self.types and self.values is None and not self.limits(kind)

    def counts(self, what: str) -> tuple[int, int | None]:
        """The least and the most, of "Length", "Items" or "Properties"."""
        return max(self._all(f"min{what}"), default=0), min(self._all(f"max{what}"), default=None)

    def string_regexes(self) -> list[str]:
        """A string must match each as a whole."""
        least, most = self.counts("Length")
        regexes = [f"(?s:.){{{least},{'' if most is None else most}}}"]
        for pattern in self._all("pattern"):
            if not isinstance(pattern, WholePattern):
                raise InexpressibleError(f"the pattern {pattern!r:.60}, which Python cannot read")
            regexes.append(pattern.unanchored)
        return regexes

    def items(self) -> tuple[list[Any], Any]:
        """The schemas of an array's first items, and that of the rest."""

        def at(index: int) -> Any:
            listed = ((part.get("prefixItems", ()), part.get("items", True)) for part in self.parts)
            return _all_of([first[index] if index < len(first) else rest for first, rest in listed])

        count = max(map(len, self._all("prefixItems")), default=0)
        return [at(index) for index in range(count)], at(count)

    def members(self) -> list[ObjectMember]:
        required = [key for keys in self._all("required") for key in keys]
        keys = dict.fromkeys([*(key for properties in self._all("properties") for key in properties), *required])
        if keys and self._all("patternProperties"):
            raise InexpressibleError("both listed properties and a pattern for others")
        least, most = self.counts("Properties")
        if keys and (least > len(set(required)) or (most is not None and most < len(keys))):
            raise InexpressibleError("a count of optional properties")
        return [ObjectMember(key, self._property(key), key in required) for key in keys]

    def free_members(self) -> tuple[str, Any]:
        """For an object that lists no properties: the body of a lexeme for its keys, and the schema of its values."""
        keys, schemas = [_PLAIN_KEY], []
        for part in self.parts:
            match list(part.get("patternProperties", {}).items()):
                case []:
                    schemas.append(part.get("additionalProperties", True))
                case [(WholePattern() as pattern, schema)]:  # from "propertyNames"
                    keys.append(f"/{pattern.unanchored}/")
                    schemas.append(schema)
                case _:
                    raise InexpressibleError('"patternProperties"')
        return " & ".join(keys), _all_of(schemas)

    def _property(self, key: str) -> Any:
        return _all_of(
            [part.get("properties", {}).get(key, part.get("additionalProperties", True)) for part in self.parts]
        )

    def _all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def _common_values(self) -> list[Any] | None:
        enums = self._all("enum")
        if not enums:
            return None
        others = [{_identity(value) for value in enum} for enum in enums[1:]]
        return [value for value in enums[0] if all(_identity(value) in other for other in others)]


def cases_of(schema: Any, definitions: Mapping[str, Any]) -> list[SchemaCase]:
    """`schema` and `definitions` are those of a `RewrittenSchema`."""
    steps = 0

    def expanded(node: Any, depth: int) -> list[tuple[Mapping[str, Any], ...]]:
        nonlocal steps
        steps += 1
        if isinstance(node, bool):
            return [()] if node else []
        if depth > _DEEPEST or steps > _MOST_CASES * 10:
            raise InexpressibleError("references that go round in a circle or branch without end")
        if "oneOf" in node:
            raise InexpressibleError('a "oneOf" whose branches may overlap')
        factors = [expanded(part, depth + 1) for part in node.get("allOf", ())]
        if "$ref" in node:
            factors.append(expanded(definitions[node["$ref"].rpartition("/")[2]], depth + 1))
        if "anyOf" in node:
            factors.append([case for branch in node["anyOf"] for case in expanded(branch, depth + 1)])
        cases: list[tuple[Mapping[str, Any], ...]] = [(node,)]
        for factor in factors:
            if len(cases) * len(factor) > _MOST_CASES:
                raise InexpressibleError(f"over {_MOST_CASES:,} combinations of branches")
            cases = [case + more for case in cases for more in factor]
        return cases

    return [case for case in map(SchemaCase, expanded(schema, 0)) if case.types]


def _all_of(schemas: list[Any]) -> Any:
    """Flat and without repeats, so that a recursive schema comes round to one that has been seen."""
    parts: list[Any] = []
    for schema in schemas:
        if schema is not True and schema not in parts:
            parts.append(schema)
    return parts[0] if len(parts) == 1 else {"allOf": parts}


def _narrowest_type(value: object) -> str:
    kind = type_of(value)
    return "integer" if kind == "number" and isinstance(value, int | float) and value == int(value) else kind


def _identity(value: object) -> tuple[str, object]:
    """Python has True equal to 1, and JSON does not."""
    return type_of(value), repr(value) if isinstance(value, dict | list) else value
