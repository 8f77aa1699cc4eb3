"""From an answer's tokens to its reasoning, its content and its calls."""

import json
import time
from timeit import timeit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from einloom._text import answer_formats as formats
from einloom._text.answer_formats import AnswerForm, Tool
from einloom._text.parsing.argument_types import declared_types, typed
from einloom._text.parsing.parser import AnswerParser
from einloom._text.prompts import Prompt
from einloom._text.tokenizer import Tokenizer
from tests.support.answers import call, completed, parts
from tests.support.tokenizers import byte_level

SPECIAL = ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "<|python_tag|>", "<|tool_call>"]
SPECIAL += ["<tool_call|>", '<|"|>', "<|channel>", "<channel|>", "<escape>", "<|tool_call_start|>", "<|tool_call_end|>"]
SPECIAL += [f"<|{name}|>" for name in ("start", "end", "channel", "message", "constrain", "call", "return")]


def make_tokenizer():
    backend = byte_level()
    backend.add_special_tokens(SPECIAL)
    return Tokenizer(backend.to_str(), "the test")


TOKENIZER = make_tokenizer()
PROPERTIES = {"port": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = (Tool("tide", {"type": "object", "properties": PROPERTIES}), Tool("sea (state)", {}))
GEMMA_THOUGHT, MISTRAL_THOUGHT = formats.REASONING_FORMATS[1:3]

HERMES = AnswerForm(formats.HERMES, formats.THINK, tools=TOOLS)
OPENED = AnswerForm(formats.HERMES, formats.THINK, in_reasoning=True, tools=TOOLS)
XML = AnswerForm(formats.QWEN_XML, tools=TOOLS)
LLAMA = AnswerForm(formats.LLAMA, tools=TOOLS)
MISTRAL = AnswerForm(formats.MISTRAL, MISTRAL_THOUGHT, tools=TOOLS)
MISTRAL_LIST = AnswerForm(formats.MISTRAL_LIST, tools=TOOLS)
GEMMA = AnswerForm(formats.GEMMA, GEMMA_THOUGHT, tools=TOOLS)
FUNCTION_GEMMA = AnswerForm(formats.FUNCTION_GEMMA, tools=TOOLS)
HARMONY = AnswerForm(formats.HARMONY, formats.HARMONY_CHANNELS, tools=TOOLS)
FALLBACK = AnswerForm(formats.FALLBACK, tools=TOOLS)

OBAN, ARGUMENTS = call("tide", port="Oban"), '{"port": "Oban"}'
OBJECT = json.dumps(OBAN)
TAGGED = f"<tool_call>\n{OBJECT}\n</tool_call>"
IN_XML = "<tool_call>\n<function=tide>\n<parameter=port>\nOban\n</parameter>\n</function>\n</tool_call>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "<|channel|>final<|message|>"
TO_TIDE = "<|channel|>commentary to=functions.tide<|constrain|>json<|message|>"

PARSED = [
    (HERMES, " Low,\n señor. \n", ("", " Low,\n señor. \n", [])),
    (HERMES, "\n<think>\nHm.\n\nYes.\n</think>\n\nLow.", ("Hm.\n\nYes.", "Low.", [])),
    (HERMES, "<think>Hm, and </thi", ("Hm, and </thi", "", [])),
    (HERMES, "Write <think>so</think>.", ("", "Write <think>so</think>.", [])),
    (HERMES, "</think>\nLow.", ("", "Low.", [])),
    (HERMES, f"<think>Say {TAGGED}</think>No.", (f"Say {TAGGED}", "No.", [])),
    (OPENED, "Hm.\n</think>\n\nLow.", ("Hm.", "Low.", [])),
    (OPENED, f"<think>\nHm.</think>\n\n{TAGGED}", ("Hm.", "", [OBAN])),
    (HERMES, f"Wait.\n{TAGGED}\n{TAGGED}\n", ("", "Wait.", [OBAN, OBAN])),
    (HERMES, f"Wait. {TAGGED}Done.", ("", "Wait. Done.", [OBAN])),
    (HERMES, f"<tool_call>{OBJECT}", ("", "", [OBAN])),
    (HERMES, '<tool_call>{"arguments": "{}", "name": "other"}</tool_call>', ("", "", [call("other")])),
    (HERMES, '<tool_call>{"name": "tide"}</tool_call>', ("", "", [call("tide")])),
    (HERMES, f"Use <tool_call> tags.{TAGGED}", ("", "Use <tool_call> tags.", [OBAN])),
    (HERMES, f'<tool_call>{{"name": "a</tool_call>\n{TAGGED}', ("", '<tool_call>{"name": "a</tool_call>', [OBAN])),
    (HERMES, f"<tool_call>{OBJECT[:-1]}</tool_call>{TAGGED}", ("", f"<tool_call>{OBJECT[:-1]}</tool_call>", [OBAN])),
    (XML, f"Wait.\n\n{IN_XML}\n{IN_XML}", ("", "Wait.", [OBAN, OBAN])),
    (XML, TAGGED, ("", "", [OBAN])),
    (XML, "<function=tide><parameter=days>3</parameter></function>", ("", "", [call("tide", days=3)])),
    (XML, IN_XML.replace("tide", "sea (state)"), ("", "", [call("sea (state)", port="Oban")])),
    (XML, IN_XML.replace("Oban", "\n 5\n"), ("", "", [call("tide", port="\n 5\n")])),
    (LLAMA, f'{{"name": "tide", "parameters": {ARGUMENTS}}}; {OBJECT}', ("", "", [OBAN, OBAN])),
    (LLAMA, f"Wait.<|python_tag|>{OBJECT}", ("", "Wait.", [OBAN])),
    (LLAMA, '<|python_tag|>tide.call(port="Oban")', ("", "", [OBAN])),
    (LLAMA, f"<function=tide>{ARGUMENTS}</function>", ("", "", [OBAN])),
    (MISTRAL, f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]tide[ARGS]{ARGUMENTS}", ("Hm.", "Wait.", [OBAN])),
    (MISTRAL, f"[TOOL_CALLS]tide[CALL_ID]a1[ARGS]{ARGUMENTS}[TOOL_CALLS]tide{ARGUMENTS}", ("", "", [OBAN, OBAN])),
    (MISTRAL, f"[TOOL_CALLS] [{OBJECT}]", ("", "", [OBAN])),
    (MISTRAL_LIST, f"[TOOL_CALLS][{OBJECT}, {OBJECT}]Done.", ("", "Done.", [OBAN, OBAN])),
    (MISTRAL_LIST, f'[TOOL_CALLS][{OBJECT}, {{"name": 3}}]', ("", ', {"name": 3}]', [OBAN])),
    (
        GEMMA,
        '<|channel>thought\nHm.\n<channel|><|tool_call>call:tide{port:<|"|>Oban<|"|>}<tool_call|>',
        ("Hm.", "", [OBAN]),
    ),
    (
        FUNCTION_GEMMA,
        '<start_function_call>call:tide{a b:[1e3,{c:null}],port:<escape>"x",}\\n<escape>}<end_function_call>',
        ("", "", [call("tide", **{"a b": [1000.0, {"c": None}]}, port='"x",}\\n')]),
    ),
    (HARMONY, f"{ANALYSIS}{FINAL}Low.<|return|>", ("Hm.", "Low.", [])),
    (HARMONY, f"{ANALYSIS}{ANALYSIS}{TO_TIDE}{ARGUMENTS}<|call|>", ("Hm.\nHm.", "", [OBAN])),
    (HARMONY, f" to=functions.tide<|channel|>commentary json<|message|>{ARGUMENTS}", ("", "", [OBAN])),
    (
        HARMONY,
        f"<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{TO_TIDE}{{}}",
        ("", "Wait.", [call("tide")]),
    ),
    (HARMONY, f"{ANALYSIS}<|channel|>fin", ("Hm.", "", [])),
    (
        FALLBACK,
        "<|tool_call_start|>[tide(port='O\\x62an'), f(a=[True])]<|tool_call_end|>",
        ("", "", [OBAN, call("f", a=[True])]),
    ),
]
NO_CALLS = [
    (HERMES, "<tool_call>{'name': 'tide'}</tool_call>"),
    (HERMES, '<tool_call>{"name": "tide", "port": "Oban"}</tool_call>'),
    (HERMES, '<tool_call>{"name": "tide", "arguments": [1]}</tool_call>'),
    (HERMES, '<tool_call>{"name": "tide", "arguments": {"a": NaN}}</tool_call>'),
    (HERMES, '<tool_call>{"name": "tide", "arguments": {"a": 1e999}}</tool_call>'),
    (HERMES, '<tool_call>{"name": "tide", "arguments": {"a": "\\ud800"}}</tool_call>'),
    (HERMES, '<tool_call>{"name": "tide", "arguments": {"a": ' + "[" * 2000 + "]" * 2000 + "}}</tool_call>"),
    (HERMES, f"<tool_call>{OBJECT} and more</tool_call>"),
    (AnswerForm(formats.HERMES), TAGGED),
    (AnswerForm(formats.HERMES, tools=TOOLS, choice="none"), TAGGED),
    (XML, IN_XML.replace("</parameter>", "")),
    (LLAMA, '{"name": "Ailsa", "parameters": {}}'),
    (LLAMA, '{"name": "tide"}'),
    (LLAMA, f"Like this: {OBJECT}"),
    (LLAMA, "<|python_tag|>print(end=1)"),
    (MISTRAL, "[TOOL_CALLS]tide[ARGS]{oops}"),
    (GEMMA, "<|tool_call>call:tide{port:Oban}<tool_call|>"),
    (GEMMA, "<|tool_call>call:tide{a:" + "[" * 2000),
    (HARMONY, "Low, with no header."),
    (HARMONY, f"{TO_TIDE}{{oops}}<|call|>"),
    (HARMONY, "<|channel|>analysis to=python<|message|>{}<|call|>"),
    (AnswerForm(formats.HARMONY, formats.HARMONY_CHANNELS), f"{TO_TIDE}{ARGUMENTS}"),
]


def ids_of(text):
    return TOKENIZER.encode(text)


def parse(form, text, **options):
    return completed(Prompt([5], True, form), TOKENIZER, ids_of(text) if isinstance(text, str) else text, **options)


@pytest.mark.parametrize(("form", "text", "expected"), PARSED)
def test_what_is_found(form, text, expected):
    assert parts(parse(form, text)) == expected


@pytest.mark.parametrize(("form", "text"), NO_CALLS, ids=range(len(NO_CALLS)))
def test_what_is_no_call_is_content(form, text):
    out = parse(form, text)
    assert parts(out) == ("", out.text, [])


@pytest.mark.parametrize(
    ("form", "text", "last"),
    [
        (HERMES, TAGGED, "}}"),
        (XML, IN_XML, "</function>"),
        (LLAMA, OBJECT, "}}"),
        (MISTRAL, f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}", "}"),
        (GEMMA, '<|tool_call>call:tide{port:<|"|>Oban<|"|>}<tool_call|>', "}"),
    ],
)
def test_a_call_that_is_cut_off_is_content_until_all_its_arguments_are_there(form, text, last):
    needed = len(ids_of(text[: text.index(last) + len(last)]))
    for length in range(1, len(ids_of(text)) + 1):
        out = parse(form, text, max_tokens=length)
        assert parts(out) == (("", out.text, []) if length < needed else ("", "", [OBAN]))


def test_characters_that_spell_a_special_token_are_no_marker():
    text = f"[TOOL_CALLS]tide[ARGS]{ARGUMENTS}"
    assert parts(parse(MISTRAL, [token for character in text for token in ids_of(character)])) == ("", text, [])


def test_a_marker_may_be_the_token_that_stops_the_model():
    out = parse(GEMMA, "<|tool_call>call:tide{}<tool_call|>More.", eos_ids=ids_of("<tool_call|>"))
    assert (out.text, *parts(out)) == ("call:tide{}", "", "", [call("tide")])


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("Wait.tidy", ("Hm.", "Wait.", [OBAN])),  # which holds text back across a special token
        ("m.Wax", ("Hm.", "Wait.", [OBAN])),
        ("[TOOL_CALLS]", ("Hm.", "Wait.", [])),
        ("Oban", ("Hm.", 'Wait.tide{"port": "', [])),
        ("m.W", ("H", "", [])),
    ],
)
def test_only_what_comes_before_a_stop_string_is_parsed(stop, expected):
    assert parts(parse(MISTRAL, f"[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]tide[ARGS]{ARGUMENTS}", stop=stop)) == expected


def test_text_is_given_as_soon_as_it_is_certain_and_a_call_at_its_end():
    parser, found = AnswerParser(HERMES, TOKENIZER), []
    for piece in ("<th", "ink>Hm", " <", "b</think>", "\nA", " <tool", "s", TAGGED[:-1], ">"):
        seen = len(parser.deltas)
        parser.push(piece)
        new = parser.deltas[seen:]
        found.append(next((delta.tool_call for delta in new if delta.tool_call), "".join(a + b for a, b, _ in new)))
    assert found == ["", "Hm", "", " <b", "A", "", " <tools", "", OBAN]


def fed(form, pieces):
    parser = AnswerParser(form, TOKENIZER)
    for piece in pieces:
        parser.push_special(piece) if piece in SPECIAL else parser.push(piece)
    parser.end(is_whole=True)
    reasoning, content, calls = zip(*parser.deltas, ("", "", None))
    return "".join(reasoning), "".join(content), list(filter(None, calls))


@settings(deadline=None, max_examples=500)
@given(st.data())
def test_the_pieces_make_no_difference(data):
    """Also where an answer is damaged, by a part of another in the place of some of its own."""
    form, text, _ = data.draw(st.sampled_from(PARSED))
    _, other_text, _ = data.draw(st.sampled_from(PARSED))
    symbols, others = ([TOKENIZER.decode([token]) for token in ids_of(each)] for each in (text, other_text))
    start, end = sorted(data.draw(st.integers(0, len(symbols))) for _ in range(2))
    symbols[start:end] = others[: data.draw(st.integers(0, 30))]
    cuts, pieces = data.draw(st.sets(st.integers(0, len(symbols)), max_size=6)), [""]
    for index, symbol in enumerate(symbols):
        if index in cuts or symbol in SPECIAL or pieces[-1] in SPECIAL or pieces[-1] + symbol in SPECIAL:
            pieces.append("")
        pieces[-1] += symbol
    assert fed(form, pieces) == fed(form, symbols)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(deadline=None)
@given(JSON, st.text(), st.booleans())
def test_any_arguments_come_back(value, text, in_ascii):
    wanted = call("tide", port=text, other=[value])
    as_json = json.dumps(wanted, ensure_ascii=in_ascii)
    assert fed(HERMES, ["<tool_call>", as_json, "</tool_call>"]) == ("", "", [wanted])
    for other in (json.dumps([value], ensure_ascii=in_ascii), repr([value])):
        in_tags = IN_XML.replace("Oban", f"{text}\n</parameter>\n<parameter=other>\n{other}")
        assert fed(XML, [in_tags]) == ("", "", [wanted])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "5", "5"),
        ({"type": "integer"}, " 5 ", 5),
        ({"type": "integer"}, "5.0", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "5", "5"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"anyOf": [{"type": "array"}, {"const": "1"}]}, "[1]", [1]),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({}, "007", "007"),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_the_schema_says_what_a_raw_value_is(schema, text, expected):
    tool = Tool("f", {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}})
    assert repr(typed(text, declared_types([tool], "f", "a"))) == repr(expected)


@pytest.mark.parametrize(
    ("form", "start", "unit"),
    [
        (HERMES, "", " "),
        (HERMES, "", "<tool_call>"),
        (HERMES, "", '<tool_call>{"'),
        (HERMES, '<tool_call>{"a": "', "text"),
        (HERMES, "", TAGGED),
        (XML, "", "<tool_call><function=tide><parameter=port>"),
        (XML, "<tool_call><function=tide><parameter=port>", "</parameter> "),
        (LLAMA, "", "{"),
        (FUNCTION_GEMMA, "", "<start_function_call>call:tide{a:["),
    ],
)
def test_time_grows_in_proportion_to_the_text(form, start, unit):
    def seconds(characters):
        pieces = [start, *[unit] * (characters // len(unit))]
        # timeit holds off the collector, whose pauses depend on the tests that ran before.
        return timeit(lambda: (fed(form, pieces), fed(form, ["".join(pieces)])), timer=time.process_time, number=1)

    assert seconds(40_000) < 30 * seconds(4_000) + 0.05
