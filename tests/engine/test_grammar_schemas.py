"""Random walks under a schema's masks, judged by the jsonschema package and by pydantic."""

import base64
import datetime
import email.headerregistry
import enum
import ipaddress
import json
import random
import sys
import time
import urllib.parse
import uuid
from types import MappingProxyType
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

import einloom as el
from tests.support.grammars import Walker, closed, random_schema
from tests.support.tokenizers import byte_level, sentence_piece

INTEGER, STRING, OBJECT = {"type": "integer"}, {"type": "string"}, {"type": "object"}
DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"


# Each with a value that it must admit.
SCHEMAS = {
    "anything": ({}, {"a": [1, None, "é"]}),
    "any object": ({"type": "object"}, {"a": {"b": 1.5}}),
    "strict mode": (
        closed(steps={"type": "array", "items": {"$ref": "#/$defs/step"}}, unit={"type": ["string", "null"]})
        | {"$defs": {"step": closed(why=STRING | {"description": "Why."})}},
        {"steps": [{"why": 'a "b"\n'}], "unit": None},
    ),
    "recursive": (closed(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}), {"next": {"next": None}}),
    "open object": ({"type": "object", "properties": {"a": INTEGER, "b": STRING}}, {"b": "", "c": 1}),
    "keywords as names": (closed(**{"not": INTEGER, "$ref": INTEGER}), {"not": 1, "$ref": 2}),
    "constants": ({"enum": ["é\n", 1.5, None, [1], {"$ref": "x"}, True, -3]}, {"$ref": "x"}),
    "integers": ({"type": "integer", "exclusiveMinimum": -7, "maximum": 130.5, "multipleOf": 3}, 129),
    "int64": ({"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**40),
    "reals": ({"type": "number", "minimum": -0.25, "maximum": 12.5}, 0.125),
    "draft 4": ({"$schema": DRAFT_4, "type": "integer", "minimum": 1, "exclusiveMinimum": True, "maximum": 3}, 2),
    "old tuple": ({"$schema": DRAFT_7, "type": "array", "items": [INTEGER], "additionalItems": {"const": 0}}, [5, 0]),
    "tuple": ({"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "additionalItems": True}, [1, ""]),
    "lengths": ({"type": "string", "minLength": 2, "maxLength": 3.0}, "你🧵"),
    "search": ({"type": "string", "pattern": "^a|b$", "maxLength": 3}, "xb"),
    "classes": ({"type": "string", "pattern": r'^\W\D\S\w["\\/]$'}, '+ab_"'),
    "pattern keys": ({"type": "object", "patternProperties": {"^[a-m]": INTEGER}, "maxProperties": 2}, {"a": 1}),
    "short keys": ({"type": "object", "propertyNames": {"maxLength": 2}, "additionalProperties": INTEGER}, {"ab": 1}),
    "allOf": ({"allOf": [closed(a=INTEGER), {"properties": {"a": {"minimum": 5}}}]}, {"a": 5}),
    "oneOf by type": ({"oneOf": [{"$ref": "#/definitions/a~1b"}, STRING], "definitions": {"a/b": INTEGER}}, 1),
    "oneOf by value": ({"oneOf": [{"const": "a"}, {"const": "b"}]}, "b"),
    "anchor": ({"$ref": "#n", "$defs": {"x": {"$anchor": "n", **INTEGER}}}, 1),
    "harmless": ({"type": "array", "uniqueItems": False, "items": {"not": {}}, "x-order": 1, "nullable": True}, []),
}


@pytest.fixture(scope="module")
def walker():
    return Walker(byte_level())


def assert_walks_conform(walker, schema, count):
    validator = jsonschema.validators.validator_for(schema)(schema)
    for text in walker.texts(count, schema=schema):
        assert validator.is_valid(json.loads(text)), (schema, text)


@pytest.mark.parametrize("name", SCHEMAS)
def test_walks_conform_and_natural_json_is_admitted(walker, name):
    schema, value = SCHEMAS[name]
    assert_walks_conform(walker, schema, 15)
    for layout in ({}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}):
        assert walker.admits(json.dumps(value, ensure_ascii=False, **layout), schema=schema), layout


def test_random_schemas():
    walker, rng = Walker(sentence_piece()), random.Random(0)
    for _ in range(30):
        assert_walks_conform(walker, random_schema(rng), 4)


class Rig(enum.Enum):
    SLOOP = "sloop"
    KETCH = "ketch"


class Number(pydantic.BaseModel):
    kind: Literal["number"] = "number"
    value: int = pydantic.Field(ge=0, lt=10)


class Negation(pydantic.BaseModel):
    kind: Literal["minus", "negative"]
    of: Annotated["Number | Negation", pydantic.Field(discriminator="kind")]


class Voyage(pydantic.BaseModel, extra="forbid"):
    rig: Rig = pydantic.Field(description="The sails.")
    crew: dict[Rig, bool]
    day: datetime.date
    start: datetime.datetime
    watch: datetime.time
    ticket: pydantic.UUID4
    ports: dict[uuid.UUID, None] = pydantic.Field(max_length=1)
    radio: ipaddress.IPv4Address
    place: tuple[int, bool]
    fare: float | None = pydantic.Field(None, gt=0, le=0.5)
    limit: float = float("inf")


@pytest.mark.parametrize("model", [Negation, Voyage])
def test_pydantic_takes_what_its_schema_gives(walker, model):
    schema = model.model_json_schema()
    rng = np.random.default_rng(0)
    for _ in range(10):
        tokens = walker.walk(walker.constraint(schema=schema), rng, most=3000)
        assert isinstance(model.model_validate_json(walker.text(tokens)), model)


BOUNDS = [0, 1e-20, 1e-7, 0.1, 0.125, 0.5, 0.99, 1, 1.05, 2, 2.125, 9, 10, 10.5, 99, 130, 1234.5678, 1e15]
COMPARISONS = {"minimum": float.__ge__, "exclusiveMinimum": float.__gt__, "maximum": float.__le__}
COMPARISONS["exclusiveMaximum"] = float.__lt__


def test_numbers_keep_within_their_bounds(walker):
    """llguidance by itself admits 0 for a number above 0 and at most 0.5."""
    rng = random.Random(0)
    signed = sorted({sign * bound for bound in BOUNDS for sign in (1, -1)})
    digits = [f"{number:.7f}".rstrip("0") for number in BOUNDS] + ["0.9", "0.12", "2.000", "0.999999999999999999999"]
    texts = [sign + text.rstrip(".") for text in digits for sign in ("", "-")]
    for _ in range(40):
        low, high = sorted(rng.sample(signed, 2))
        sides = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high),
        ]
        bounds = dict(rng.choice([sides, sides, sides[:1], sides[1:]]))
        kind = rng.choice(["number", "number", "integer"])
        schema = {"anyOf": [{"type": kind, **bounds}, {"type": "null"}]}
        for text in texts + walker.texts(4, schema=schema):
            if text != "null":
                is_within = all(COMPARISONS[keyword](float(text), bound) for keyword, bound in bounds.items())
                is_plain = len(text) < 8 and not text.endswith("0") and (kind == "number" or "." not in text)
                if is_plain or not is_within:
                    assert walker.admits(text, schema=schema) == is_within, (schema, text)


def test_dates_are_those_of_the_calendar(walker):
    constraint = walker.constraint(schema={"type": "string", "format": "date"})
    for year in (0, 4, 1900, 2000, 2023, 2024):
        for month, day in [(2, 28), (2, 29), (2, 30), (4, 30), (4, 31), (12, 31), (13, 1), (1, 0)]:
            try:
                exists = bool(datetime.date(year, month, day))
            except ValueError:
                exists = False
            assert constraint.conforms(f'"{year:04}-{month:02}-{day:02}"') == exists


@pytest.mark.parametrize(
    ("name", "parse", "natural"),
    [
        ("ipv6", ipaddress.IPv6Address, "2001:db8::1"),
        ("ipvanyaddress", ipaddress.ip_address, "10.0.0.255"),
        ("duration", pydantic.TypeAdapter(datetime.timedelta).validate_python, "P1DT2H30M"),
        ("base64", lambda text: base64.b64decode(text, validate=True), "bG9vbQ=="),
        ("email", lambda text: email.headerregistry.Address(addr_spec=text), "a.b+c@harbour.example"),
        ("hostname", lambda text: text.encode("idna"), "tide-1.harbour.example"),
        ("uri", urllib.parse.urlsplit, "https://harbour.example:8080/a%20b/?c=d#e"),
        ("uri-reference", urllib.parse.urlsplit, "../a/b?c"),
    ],
)
def test_a_format(walker, name, parse, natural):
    schema = {"type": "string", "format": name}
    assert walker.admits(json.dumps(natural), schema=schema) and not walker.admits('"a b"', schema=schema)
    for text in walker.texts(10, schema=schema):
        parse(json.loads(text))


def test_without_a_python_to_try_it_in_a_large_schema_still_works(walker, monkeypatch):
    monkeypatch.setattr(sys, "executable", "")
    with pytest.warns(UserWarning, match="cannot start a Python process"):
        assert walker.admits("1999", schema={"enum": list(range(2000))})


def test_whitespace_is_bounded(walker):
    schema = closed(a=INTEGER)
    for text in (' {"a":1}', '{"a":1}\n', '{"a":  1}', '{\n\n"a":1}', "{\n" + " " * 65 + '"a":1}'):
        assert not walker.admits(text, schema=schema)


def test_an_escape_cannot_repeat_a_key(walker):
    assert not walker.admits(r'{"a":1,"\u0061":"x"}', schema={"properties": {"a": INTEGER}})
    assert walker.admits(r'{"a":"\u00e9"}', schema=closed(a=STRING))


def test_any_mapping_will_do_and_is_read_again_by_each_call(walker):
    schema = {"enum": ("a",)}
    assert walker.texts(1, schema=MappingProxyType(schema)) == ['"a"']
    schema["enum"] = ["b"]
    assert walker.texts(1, schema=MappingProxyType(schema)) == ['"b"']


def nested(wrap, times, schema=INTEGER):
    for _ in range(times):
        schema = wrap(schema)
    return schema


def chained(count, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(count): INTEGER}}


def containing_itself():
    schema = {}
    schema["items"] = schema
    return schema


REFUSED = {
    "unique": (closed(a={"type": "array", "uniqueItems": True}), 'at #/properties/a: .* "uniqueItems"'),
    "not": ({"not": INTEGER}, '"not"'),
    "if": ({"if": INTEGER, "then": {"minimum": 1}}, '"if"'),
    "dependencies": ({"dependencies": {"a": ["b"]}}, '"dependencies"'),
    "unknown to its draft": ({"$schema": DRAFT_4, "contains": INTEGER}, '"contains"'),
    "overlap": ({"oneOf": [INTEGER, {"type": "number"}]}, '"oneOf" may overlap'),
    "equal tags": ({"oneOf": [closed(a={"const": 1}), closed(a={"const": 1.0})]}, "oneOf"),
    "format": ({"type": "string", "format": "colour"}, "'colour' is not known"),
    "lookahead": ({"pattern": "(?=a)"}, "lookahead"),
    "broken pattern": ({"pattern": "(a"}, "unclosed group"),
    "lenient": ({"type": "array", "x-guidance": {"lenient": True}}, "own options"),
    "other document": ({"$ref": "other.json#/a"}, "part of the same schema"),
    "dangling": ({"$ref": "#/$defs/a"}, "part of the same schema"),
    "inner $id": ({"items": {"$id": "inner.json", "$ref": "#"}}, r"\$id"),
    "only itself": ({"$ref": "#"}, "the schema"),
    "repeated keys": ({"type": "object", "minProperties": 2}, "minProperties"),
    "names": ({"properties": {"a": {}}, "propertyNames": {"maxLength": 2}}, "propertyNames"),
    "misspelt": ({"type": "string", "max_length": 3}, 'spells "max_length" as "maxLength"'),
    "wrapped": ({"name": "boat", "schema": INTEGER}, "no keyword of JSON Schema"),
    "type": ({"type": "str"}, "not 'str'"),
    "subschema": ({"properties": {"a": "string"}}, "a dict or a boolean"),
    "required": ({"required": "a"}, "must be a list"),
    "count": ({"minItems": -1}, "0 or more"),
    "NaN": ({"minimum": float("nan")}, "cannot be nan"),
    "inexact": ({"const": 2**53 + 1}, r"2\*\*53"),
    "empty range": ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    "empty enum": ({"enum": []}, "Unsatisfiable"),
    "surrogate": ({"const": "\ud800"}, "not valid Unicode"),
    "Python type": ({"type": int}, "JSON values"),
    "key": ({"properties": {1: INTEGER}}, "not a string"),
    "text": ('{"type": "integer"}', "as a dict"),
    "circle": (containing_itself(), "contains itself"),
    "deep": (nested(lambda inner: {"items": inner}, 10_000), "nested"),
    "exponential": (nested(lambda inner: {"anyOf": [inner, inner]}, 40), "too large"),
    "chain": (chained(5000, lambda link: link), "nested"),
    "doubling": (chained(30, lambda link: {"allOf": [{"anyOf": [link, link]}, {"minimum": 0}]}), "too large"),
    "copied over and over": (chained(40, lambda link: closed(a=link | OBJECT, b=link | OBJECT)), "too complex"),
    "wide": ({"properties": dict.fromkeys(map(str, range(50_000)), True)}, "properties"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_schema_that_cannot_be_enforced(walker, capfd, name):
    schema, cause = REFUSED[name]
    started = time.process_time()
    with pytest.raises(el.DataError, match=cause) as raised:
        walker.constraint(schema=schema)
    assert time.process_time() - started < 3 and capfd.readouterr() == ("", "")
    assert len(str(raised.value)) < 400 and "%json" not in str(raised.value)
