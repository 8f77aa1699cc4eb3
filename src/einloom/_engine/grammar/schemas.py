"""A JSON Schema, rewritten in the keywords that llguidance enforces exactly.

Whatever conforms to the rewritten schema conforms to the given one. Nothing is copied unread, so no option of
llguidance and no reference to another document can reach the library.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from einloom._engine.grammar.number_ranges import LARGEST_EXACT, NumberBound, range_schema
from einloom._engine.grammar.patterns import PatternError, PatternSyntaxError, PatternWriter, WholePattern
from einloom._engine.grammar.references import ALL_TYPES, TYPES, SchemaDocument
from einloom._engine.grammar.string_formats import STRING_FORMATS
from einloom._errors import DataError
from einloom._text.tokenizer import SURROGATE

# One space, or a new line with its indent: enough for compact and indented JSON, but not to pad without end.
_WHITESPACE = r"\x20|\n(?:\x20{0,64}|\t{0,16})"

# llguidance recurses over these with no check of its stack, and reads no JSON that is nested over 128 deep.
_DEEPEST_JSON = 100
_DEEPEST_WITH_REFERENCES = 100
_MOST_PROPERTIES = 1_000
_MOST_VALUES, _MOST_CHARACTERS = 200_000, 4_000_000
_MOST_ITEMS = 1_000_000

_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf", "const", "enum")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_ENFORCED = frozenset({
    *_APPLICATORS, *_COUNTS, *_BOUNDS, *_BOUNDS.values(), "type", "multipleOf", "pattern", "format", "items",
    "prefixItems", "additionalItems", "properties", "patternProperties", "additionalProperties", "required",
    "propertyNames",
})  # fmt: skip
_UNENFORCEABLE = frozenset({
    "not", "if", "contains", "uniqueItems", "dependencies", "dependentRequired", "dependentSchemas",
    "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends",
})  # fmt: skip
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "definitions", "deprecated"})
_BY_LOOSE_SPELLING = {keyword.lower(): keyword for keyword in _ENFORCED | _UNENFORCEABLE}

_Schema = dict[str, Any]


def as_json(schema: object, subject: str) -> Any:
    """A copy in plain dicts and lists. Its size is counted on the way, as shared parts can make it exponential."""
    values = characters = 0

    def copied(value: object, depth: int) -> Any:
        nonlocal values, characters
        values += 1
        characters += len(value) if isinstance(value, str) else 0
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise DataError(f"{subject} is too large: over {_MOST_VALUES:,} values or {_MOST_CHARACTERS:,} characters")
        if depth > _DEEPEST_JSON:
            raise DataError(f"{subject} is nested over {_DEEPEST_JSON} deep, or contains itself; use $ref")
        if isinstance(value, str):
            if SURROGATE.search(value):
                raise DataError(f"{subject} has a string that is not valid Unicode")
            return str.__str__(value)  # of an enum too
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {copied(key, depth): copied(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copied(item, depth + 1) for item in value]
        if isinstance(value, int) and value.bit_length() > 1024:
            raise DataError(f"{subject} has an integer that is too large for JSON")
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            return int(value) if isinstance(value, int) else float(value)
        what = "a key that is not a string" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise DataError(f"{subject} must be made of JSON values, but it has {what}")

    return copied(schema, 0)


class RewrittenSchema(NamedTuple):
    root: Any
    definitions: Mapping[str, Any]
    keys_can_clash: bool  # an object has both listed keys and free ones

    def lark(self, schema: Any, is_compact: bool = False) -> str:
        """The Lark expression for a JSON value. `schema` is the root, or is made from parts of it."""
        options: _Schema = {"whitespace_flexible": False} if is_compact else {"whitespace_pattern": _WHITESPACE}
        if self.keys_can_clash:  # "\u0061" would pass for a key other than "a", and so could have any value
            options["json_allowed_escapes"] = 'nrbtf\\"'
        else:
            options["json_allow_general_unicode_escapes"] = True
        definitions = {"$defs": self.definitions} if '"$ref"' in json.dumps(schema) else {}
        return "%json " + json.dumps({"allOf": [schema], **definitions, "x-guidance": options})


def rewritten(schema: _Schema, subject: str, as_arguments: _Schema | None = None) -> RewrittenSchema:
    """Takes what `as_json` gives. `as_arguments` stands in for it, except where a $ref names the whole of it."""
    writer = _SchemaWriter(schema, subject)
    writer.check_root()
    root = writer.write(schema if as_arguments is None else as_arguments, "#")
    if as_arguments is not None and as_arguments["type"] != "object":
        root = {"type": "object", "allOf": [root]}
    return RewrittenSchema(root, writer.definitions, writer.keys_can_clash)


class _SchemaWriter:
    def __init__(self, root: _Schema, subject: str) -> None:
        self.definitions: _Schema = {}
        self.keys_can_clash = False
        self._document = SchemaDocument(root)
        self._subject = subject
        self._patterns = PatternWriter(for_schema=True)
        self._names: dict[tuple[int, tuple[str, ...]], str] = {}
        self._depth = 0

    def check_root(self) -> None:
        """Unknown keywords mean nothing, so a dict that has no others is probably not the schema that was meant."""
        root = self._document.root
        unknown = [key for key in root if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))]
        if unknown and not root.keys() & (_ENFORCED | _UNENFORCEABLE):
            self._refuse("#", f'it has {unknown[0]!r:.40}, but no keyword of JSON Schema such as "type"')

    def _refuse(self, path: str, reason: str) -> NoReturn:
        raise DataError(f"{self._subject} cannot be enforced at {path:.200}: {reason}")

    def write(self, schema: Any, path: str, tags: tuple[str, ...] = ()) -> Any:
        """`tags` are properties that an object must have, even if the schema does not require them."""
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            self._refuse(path, f"a schema is a dict or a boolean, not {schema!r:.40}")
        if schema.get("not") in ({}, True):
            return False
        self._check_keywords(schema, path)
        self._depth += 1
        if self._depth > _DEEPEST_WITH_REFERENCES:
            self._refuse(path, f"with its references it is nested over {_DEEPEST_WITH_REFERENCES} deep")
        applied = [self._applicator(schema, keyword, path, tags) for keyword in schema if keyword in _APPLICATORS]
        own = {
            **({"type": self._type(schema["type"], path)} if "type" in schema else {}),
            **self._counts(schema, path),
            **self._array(schema, path),
            **self._object(schema, path, () if applied and "properties" not in schema else tags),
        }
        parts = [*applied, *self._number(schema, path), *self._string(schema, path)]
        self._depth -= 1
        if not own and len(parts) == 1:
            return parts[0]
        if not parts:
            return own
        # Properties are generated in the order in which they are met.
        first = next(keyword for keyword in schema if keyword in _ENFORCED and keyword != "type")
        return {"allOf": parts, **own} if first in _APPLICATORS else {**own, "allOf": parts}

    def _check_keywords(self, schema: _Schema, path: str) -> None:
        for keyword, value in schema.items():
            if keyword in _UNENFORCEABLE and not _asks_nothing(schema, keyword):
                self._refuse(path, f'a grammar cannot express "{keyword}"')
            meant = _BY_LOOSE_SPELLING.get(keyword.lower().replace("_", "").replace("-", ""), keyword)
            if meant != keyword:
                self._refuse(path, f'JSON Schema spells "{keyword}" as "{meant}"')
            if keyword == "x-guidance":
                self._refuse(path, "llguidance's own options are not taken, as some of them turn enforcement off")
            if keyword == "$id" and self._depth and schema is not self._document.root and "$ref" in json.dumps(schema):
                self._refuse(path, f'"$id" ({value!r:.40}) changes what the references within it mean')

    def _part(self, schema: _Schema, keyword: str, kind: type, path: str) -> Any:
        value = schema.get(keyword, kind())
        if not isinstance(value, kind):
            self._refuse(path, f'"{keyword}" must be a {kind.__name__}, not {value!r:.40}')
        return value

    def _applicator(self, schema: _Schema, keyword: str, path: str, tags: tuple[str, ...]) -> Any:
        if keyword == "$ref":
            return self._reference(schema[keyword], path, tags)
        if keyword in ("const", "enum"):
            values = self._part(schema, keyword, list, path) if keyword == "enum" else [schema[keyword]]
            self._check_constant(values, path)
            return {"enum": values}
        branches = self._part(schema, keyword, list, path)
        written_as = keyword
        # llguidance takes oneOf only where it sees that the branches exclude each other, and follows no $ref to see.
        if keyword == "oneOf" and (self._document.differ_in_type(branches) or self._document.differ_in_value(branches)):
            written_as = "anyOf"
        elif keyword == "oneOf" and (tag := self._document.tag_of(branches)) is not None:
            written_as, tags = "anyOf", tags if tag in tags else (*tags, tag)
        return {written_as: [self.write(one, f"{path}/{keyword}/{n}", tags) for n, one in enumerate(branches)]}

    def _reference(self, reference: object, path: str, tags: tuple[str, ...]) -> _Schema:
        target = self._document.target(reference)
        if target is None:
            self._refuse(path, f'"$ref" must name a part of the same schema, and {reference!r:.80} does not')
        key = id(target), tags
        if key not in self._names:
            if len(self._names) >= _MOST_PROPERTIES:
                self._refuse(path, f"it refers to over {_MOST_PROPERTIES:,} definitions")
            name = self._names[key] = str(len(self._names))
            self.definitions[name] = self.write(target, str(reference), tags)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _check_constant(self, value: Any, path: str) -> None:
        if isinstance(value, dict | list):
            if isinstance(value, dict) and len(value) > _MOST_PROPERTIES:
                self._refuse(path, f"an object has over {_MOST_PROPERTIES:,} properties")
            for item in value.values() if isinstance(value, dict) else value:
                self._check_constant(item, path)
        elif isinstance(value, int | float) and not abs(value) <= LARGEST_EXACT:
            self._refuse(path, f"the number {value!r:.40} is not within 2**53 of zero")

    def _type(self, declared: Any, path: str) -> Any:
        for name in declared if isinstance(declared, list) else [declared]:
            if not isinstance(name, str) or name not in ALL_TYPES:
                self._refuse(path, f'"type" must be among integer, {", ".join(sorted(TYPES))}; not {name!r:.40}')
        return declared

    def _counts(self, schema: _Schema, path: str) -> _Schema:
        counts = {}
        for keyword in _COUNTS:
            count = schema.get(keyword, 0)
            if not _is_number(count) or count < 0 or count % 1:
                self._refuse(path, f'"{keyword}" must be an integer, 0 or more, not {count!r:.40}')
            if keyword.startswith("min") and count > _MOST_ITEMS:
                self._refuse(path, f'"{keyword}" is over {_MOST_ITEMS:,}')
            if keyword in schema:
                counts[keyword] = min(int(count), _MOST_ITEMS)
        return counts

    def _number(self, schema: _Schema, path: str) -> list[_Schema]:
        given = {key: schema[key] for key in (*_BOUNDS, *_BOUNDS.values(), "multipleOf") if key in schema}
        for inclusive, exclusive in _BOUNDS.items():
            # In draft 4 the second only qualifies the first.
            if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and inclusive in given:
                given[exclusive] = given.pop(inclusive)
        parts, bounds = [], []
        for keyword, value in given.items():
            if not _is_number(value) or (keyword == "multipleOf" and not 0 < value < LARGEST_EXACT):
                self._refuse(path, f'"{keyword}" cannot be {value!r:.40}')
            if keyword == "multipleOf":
                parts.append({keyword: value})
                continue
            is_lower = keyword in ("minimum", "exclusiveMinimum")
            if (value if is_lower else -value) >= LARGEST_EXACT:
                self._refuse(path, f'"{keyword}" leaves only numbers that are not within 2**53 of zero')
            bounds.append(NumberBound(value, is_lower, is_exclusive=keyword not in _BOUNDS))
        return [*parts, range_schema(bounds, schema.get("type") == "integer")] if bounds else parts

    def _string(self, schema: _Schema, path: str) -> list[_Schema]:
        if "string" not in self._document.types(schema):
            return []
        parts = []
        if "pattern" in schema:
            parts.append({"pattern": self._pattern(self._part(schema, "pattern", str, path), path)})
        if "format" in schema:
            name = self._part(schema, "format", str, path)
            if name not in STRING_FORMATS:
                self._refuse(path, f'the format {name!r:.40} is not known; give a "pattern" instead')
            if STRING_FORMATS[name] is not None:
                parts.append({"pattern": self._pattern(f"^(?:{STRING_FORMATS[name]})$", path)})
        return parts

    def _pattern(self, pattern: str, path: str) -> str:
        try:
            return self._patterns.anywhere(pattern)
        except PatternSyntaxError:
            return pattern  # llguidance reads some of JavaScript's syntax that Python does not, such as \p{L}
        except PatternError as error:
            self._refuse(f"{path}/pattern", str(error))

    def _array(self, schema: _Schema, path: str) -> _Schema:
        # Before 2020, a list under "items" was what "prefixItems" is now.
        first, rest = (
            ("items", "additionalItems") if isinstance(schema.get("items"), list) else ("prefixItems", "items")
        )
        written: _Schema = {}
        if first in schema:
            items = self._part(schema, first, list, path)
            written["prefixItems"] = [self.write(item, f"{path}/{first}/{n}") for n, item in enumerate(items)]
        if rest in schema:
            written["items"] = self.write(schema[rest], f"{path}/{rest}")
        return written

    def _object(self, schema: _Schema, path: str, tags: tuple[str, ...]) -> _Schema:
        written: _Schema = {}
        for keyword in ("properties", "patternProperties"):
            if members := self._part(schema, keyword, dict, path):
                written[keyword] = {key: self.write(one, f"{path}/{keyword}/{key}") for key, one in members.items()}
        if "additionalProperties" in schema:
            written["additionalProperties"] = self.write(schema["additionalProperties"], f"{path}/additionalProperties")
        required = [*self._part(schema, "required", list, path), *tags]
        if not all(isinstance(name, str) for name in required):
            self._refuse(path, '"required" must be a list of strings')
        if required:
            written["required"] = list(dict.fromkeys(required))
        if len({*required, *written.get("properties", ())}) > _MOST_PROPERTIES:
            self._refuse(path, f"an object has over {_MOST_PROPERTIES:,} properties")
        if "propertyNames" in schema:
            written = self._with_names(written, schema["propertyNames"], f"{path}/propertyNames")
        is_closed = written.get("additionalProperties") is False
        has_free_keys = not is_closed or "patternProperties" in written
        if has_free_keys and schema.get("minProperties", 0) > len(set(required)) + 1:
            self._refuse(path, 'a grammar cannot keep keys from repeating, so it cannot count to "minProperties"')
        if not is_closed and written.keys() & {"properties", "patternProperties", "required"}:
            self.keys_can_clash = True
        return written

    def _with_names(self, written: _Schema, names: Any, path: str) -> _Schema:
        """For "propertyNames", as pydantic writes it for a dict whose keys are an enum or a constrained string."""
        if isinstance(names, dict) and names.keys() & _ENFORCED == {"$ref"}:
            names = self._document.target(names["$ref"])
        rule = self.write(names, path)
        if rule in (True, {}, {"type": "string"}):
            return written
        if isinstance(rule, dict) and not written.keys() & {"properties", "patternProperties"}:
            each = written.get("additionalProperties", True)
            closed = written | {"additionalProperties": False}
            merged: list[_Schema] = [rule | {"allOf": []}, *rule.get("allOf", ())]
            rules = [(key, value) for part in merged for key, value in part.items() if key != "allOf"]
            match [(key, value) for key, value in rules if (key, value) != ("type", "string")]:
                case [("enum", keys)] if all(isinstance(key, str) for key in keys) and len(keys) <= _MOST_PROPERTIES:
                    return closed | {"properties": dict.fromkeys(keys, each)}
                case [("pattern", pattern)]:
                    return closed | {"patternProperties": {pattern: each}}
                case lengths if all(key in ("minLength", "maxLength") for key, _ in lengths):
                    least, most = dict(lengths).get("minLength", 0), dict(lengths).get("maxLength", "")
                    return closed | {"patternProperties": {WholePattern(f"^(?s:.){{{least},{most}}}$"): each}}
        self._refuse(path, "only an enum, a pattern or a length can be enforced, on an object that lists no properties")


def _is_number(value: object) -> bool:
    is_real = isinstance(value, float) and not math.isnan(value)
    return is_real or (isinstance(value, int) and not isinstance(value, bool))


def _asks_nothing(schema: _Schema, keyword: str) -> bool:
    value = schema[keyword]
    if keyword == "uniqueItems":
        return value is False or schema.get("maxItems") in (0, 1)
    if keyword == "if":
        return "then" not in schema and "else" not in schema
    return keyword.startswith(("dependen", "unevaluated")) and (value is True or value == {})
