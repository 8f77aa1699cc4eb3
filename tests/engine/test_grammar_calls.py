"""Whatever a grammar for calls or reasoning admits, the parser must read back as conforming calls or content."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

import einloom as el
from einloom._engine.options import Options
from einloom._text import answer_formats as formats
from einloom._text.answer_formats import AnswerForm, Tool
from einloom._text.prompts import Prompt
from tests.support.answers import completed
from tests.support.grammars import TOOL_PARAMETERS, Walker, assert_valid_calls, closed, random_schema
from tests.support.tokenizers import EOS, byte_level, sentence_piece

TOOLS = tuple(Tool(name, parameters) for name, parameters in TOOL_PARAMETERS.items())
TIDE = Tool("tide", closed(port={"type": "string"}, days={"type": "integer"}))
ANSWER = closed(height={"type": "integer"})
LAYOUTS = [*formats.CALL_FORMATS, formats.HARMONY]
_TAG = re.compile(r"<\|[^<>]+>|<[/\w:]+\|?>|\[/?[A-Z_]+\]")
TAGS = sorted({tag for each in (*LAYOUTS, *formats.REASONING_FORMATS) for tag in _TAG.findall(repr(each))})


def walker_with_tags(kind, make=byte_level):
    tokenizer = make()
    if kind != "text":
        (tokenizer.add_special_tokens if kind == "special" else tokenizer.add_tokens)(TAGS)
    return Walker(tokenizer)


@pytest.fixture(scope="module", params=["special", "added", "text"])
def walker(request):
    return walker_with_tags(request.param)


@pytest.fixture(scope="module")
def special():
    return walker_with_tags("special")


def chat(layout=formats.HERMES, tools=(TIDE,), choice="required", reasoning=None, **more):
    reasoning = formats.HARMONY_CHANNELS if layout == formats.HARMONY else reasoning
    return Prompt([3], True, AnswerForm(layout, reasoning, tools=tools, choice=choice, **more))


def name_of(layout):
    return re.sub(r"\W+", "_", layout.start + layout.opener + layout.after_name)


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
def test_a_required_call_parses_and_conforms(walker, layout):
    assert_valid_calls(walker, chat(layout, TOOLS), walks=3)


@pytest.mark.parametrize("layout", [formats.MISTRAL, formats.MISTRAL_LIST, formats.GEMMA, formats.LLAMA], ids=name_of)
def test_with_sentence_piece(layout):
    assert_valid_calls(walker_with_tags("special", sentence_piece), chat(layout, TOOLS), walks=4)


@pytest.mark.parametrize("layout", [formats.HERMES, formats.QWEN_XML, formats.GEMMA], ids=name_of)
@pytest.mark.parametrize("tool", TOOLS, ids=lambda tool: tool.name)
def test_a_named_function_is_called_once(special, layout, tool):
    completions = assert_valid_calls(special, chat(layout, TOOLS, choice=tool), walks=8)
    assert {(len(each.tool_calls), each.tool_calls[0]["name"]) for each in completions} == {(1, tool.name)}


@pytest.mark.parametrize("layout", [formats.QWEN_XML, formats.GEMMA], ids=name_of)
def test_random_parameters(special, layout):
    rng = random.Random(0)
    for _ in range(15):
        tool = Tool("f", closed(a=random_schema(rng, depth=1), b=random_schema(rng, depth=2)))
        assert_valid_calls(special, chat(layout, (tool,), tool), walks=3)


def first_held(walker, prompt, text):
    """The tokens of the text up to where a call is held, if one is, and the constraint from there."""
    watch, tokens = walker.grammars.call_watch(prompt, Options(), [EOS]), walker.tokenizer.encode(text, False)
    for count in range(1, len(tokens) + 1):
        if constraint := watch.constraint_after(tokens[:count]):
            return tokens[:count], constraint
    return None


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
def test_a_call_that_the_model_begins_by_choice_is_held_from_its_marker(walker, layout):
    prompt, is_bare = chat(layout, TOOLS[:1], "auto", holds_calls=True), not (layout.start or layout.opener)
    before = "" if is_bare or layout == formats.HARMONY else "Let me look."
    begun, constraint = first_held(walker, prompt, before + layout.start + layout.before_arguments("wind"))
    completion = completed(prompt, walker.tokenizer, begun + walker.walk(constraint, np.random.default_rng(0), 5000))
    assert completion.content == before and completion.tool_calls
    for call in completion.tool_calls:
        assert call["name"] == "tide" and jsonschema.Draft202012Validator(TOOLS[0].parameters).is_valid(
            call["arguments"]
        )
    assert first_held(walker, prompt, 'No call: <b>, [1] or {"name": 1}') is None


def test_a_marker_may_begin_within_a_token():
    tokenizer = byte_level()
    tokenizer.add_tokens([".<"])
    walker = Walker(tokenizer)
    _, constraint = first_held(walker, chat(choice="auto", holds_calls=True), "Wait.<tool_call>")
    rest = walker.tokenizer.encode('\n{"name": "tide"')
    assert constraint.allowed_prefix(rest) == len(rest)


def xml(**texts):
    lines = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=f>\n{lines}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "admitted", "refused"),
    [
        ({"type": "string"}, ["", "12", " a\n</b>\n", "</parameter"], ["a</parameter>b"]),
        ({"type": ["string", "null"], "maxLength": 2}, ["12", "null"], ["abc"]),
        ({"type": ["string", "integer"], "minimum": 5}, ["x3", "7"], ["3", " 3"]),
        ({"anyOf": [{"type": "string"}, {"type": "array", "items": {"const": 1}}]}, ["a", "[1, 1]"], ["[2]"]),
        ({"enum": ["1", "a", 2, True]}, ["a", "2", "true"], ["1", " a", "false"]),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2023-02-29"]),
        ({"type": "object"}, ['{"a": [1]}'], ["a"]),
        ({}, ["a", "[1", '{"a": 1}'], []),
    ],
    ids=str,
)
def test_a_raw_value_cannot_pass_for_another_type(walker, schema, admitted, refused):
    prompt = chat(formats.QWEN_XML, (Tool("f", closed(a=schema)),))
    assert [text for text in admitted + refused if walker.admits(xml(a=text), prompt)] == admitted


def test_a_function_takes_only_the_parameters_that_it_lists(special):
    listed = {"type": "object", "properties": {"a": {"type": "integer"}}}
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    assert not special.admits(call, chat(tools=(Tool("f", listed),)))
    assert special.admits(call, chat(tools=(Tool("f", listed | {"additionalProperties": True}),)))


@pytest.mark.parametrize(
    ("layout", "tool", "cause"),
    [
        (formats.HERMES, Tool("f", closed(a={"uniqueItems": True})), "tool 'f' .* at #/properties/a"),
        (formats.LLAMA, Tool("f", {"type": "string"}), "Unsatisfiable"),
        (formats.QWEN_XML, Tool("f", {"type": "string"}), "no arguments can meet"),
        (formats.QWEN_XML, Tool("f", closed(**{"a>b": {}})), "cannot stand in a tag"),
        (formats.GEMMA, Tool("f", {"patternProperties": {"a": {}}}), "patternProperties"),
        (formats.GEMMA, Tool("f", closed(a={"oneOf": [{"minimum": 1}, {"maximum": 2}]})), "may overlap"),
        (formats.GEMMA, Tool("f", {"$ref": "#"}), "in a circle"),
        (formats.HARMONY, Tool("a b", {}), "tool name 'a b'"),
    ],
)
def test_a_tool_that_cannot_be_enforced(special, layout, tool, cause):
    with pytest.raises(el.DataError, match=cause):
        special.constraint(chat(layout, (tool,)))
    assert special.constraint(chat(layout, (tool,), choice="auto")) is None


def test_a_closer_that_stops_the_model_is_left_to_do_so():
    walker = walker_with_tags("special")
    walker.eos_ids = [EOS, walker.tokenizer._id_of("</tool_call>")]
    assert {len(each.tool_calls) for each in assert_valid_calls(walker, chat(), walks=5)} == {1}


@pytest.mark.parametrize("reasoning", formats.REASONING_FORMATS, ids=lambda reasoning: reasoning.opener)
def test_reasoning_is_free_and_the_content_conforms(walker, reasoning):
    layout = formats.HARMONY if reasoning == formats.HARMONY_CHANNELS else formats.HERMES
    prompt = chat(layout, (), "auto", reasoning, in_reasoning=True)
    thought = walker.tokenizer.encode(f"So {{ is </it> <|{reasoning.closer}", add_special_tokens=False)
    for options in ({"schema": ANSWER}, {"regex": " ?[ab]{2}"}):
        for completion in walker.completions(3, prompt, thought, **options):
            assert completion.reasoning == "So { is </it> <|"
            if "regex" in options:
                assert re.fullmatch(options["regex"], completion.content)
            else:
                jsonschema.validate(json.loads(completion.content), ANSWER)


def test_a_model_may_reason_before_a_call_but_not_before_a_text_that_is_to_conform(walker):
    thought, call = "<think>\nHm.\n</think>\n\n", '<tool_call>\n{"name": "tide", "arguments": {"port": "", "days": 1}}'
    call += "\n</tool_call>"
    required = chat(reasoning=formats.THINK, may_reason=True)
    assert walker.admits(call, required) and walker.admits(thought + call, required)
    knows_the_format = walker.tokenizer._id_of("<tool_call>") is not None
    assert walker.admits(f"{call}\n{call}\n", required) == knows_the_format
    assert not walker.admits(thought, required) and not walker.admits("Sure. " + call, required)
    free = chat(tools=(), choice="auto", reasoning=formats.THINK, may_reason=True)
    assert walker.admits("ab", free, regex="ab") and not walker.admits(thought + "ab", free, regex="ab")


@pytest.mark.parametrize("layout", LAYOUTS, ids=name_of)
def test_with_a_schema_and_tools_an_answer_is_either(walker, layout):
    prompt = chat(layout, (TOOLS[0],), "auto")
    header = prompt.form.reasoning.content_opener if prompt.form.reasoning else ""
    assert walker.admits(header + '{"height": 3}', prompt, schema=ANSWER)
    assert not walker.admits(header + '{"height": "3"}', prompt, schema=ANSWER)
    call = walker.walk(walker.constraint(chat(layout, (TOOLS[0],), TOOLS[0])), np.random.default_rng(0))
    assert walker.constraint(prompt, schema=ANSWER).allowed_prefix([*call, EOS]) == len(call) + 1


def test_none_rules_out_the_token_that_begins_a_call(special):
    prompt = chat(choice="none", reasoning=formats.THINK, may_reason=True)
    assert special.admits("<think>\nHm.</think>It is < 3 m.", prompt) and special.admits("", prompt)
    assert not special.admits("So <tool_call>", prompt)
    assert not walker_with_tags("added").admits("So <tool_call>", prompt)
    assert walker_with_tags("text").constraint(prompt) is None
    assert not special.admits('<tool_call>\n{"name": "tide"', prompt, schema=ANSWER)

    prompt = chat(formats.HARMONY, choice="none", may_reason=True)
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert special.admits(thought + "<|channel|>final<|message|>Low.", prompt)
    assert not special.admits(thought + "<|channel|>commentary", prompt)


def test_what_a_stop_string_leaves_after_reasoning(special):
    constraint = special.constraint(chat(reasoning=formats.THINK, choice="none", in_reasoning=True), regex="a+;?")
    for token in special.tokenizer.encode("aa</think>aa;"):
        constraint.accept(token)
    assert [constraint.conforms("aaaa;"[:length]) for length in range(6)] == [False] * 3 + [True] * 3


@pytest.mark.parametrize("layout", [formats.QWEN_XML, formats.GEMMA, formats.HARMONY], ids=name_of)
def test_a_calls_markup_is_drafted(special, layout):
    prompt = chat(layout, choice=TIDE)
    tokens = special.walk(special.constraint(prompt), np.random.default_rng(0), most=2000)
    constraint, drafted = special.constraint(prompt), 0
    for token in tokens:
        drafted += constraint.forced()[:1] == [token]
        constraint.accept(token)
    assert drafted >= len("tide" + "port" + "days")
