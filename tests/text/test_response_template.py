"""A checkpoint's own `response_template` decides how its answers are parsed, and is not trusted."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from einloom._text import sandbox
from einloom._text.parsing.parser import AnswerParser
from einloom._text.pattern_openings import openings_of
from tests.support.answers import answered, call, parts
from tests.support.chats import ASK, CHAT, TOOL_CHAT
from tests.support.response_templates import CALLS, TOOLS, model_with, spec_with

TIDE = call("tide", port="7", days=2)
TAGS, IN_TAGS = CALLS["tags"]
HERMES = '<tool_call>{"name": "tide", "arguments": {}}</tool_call>'


@pytest.mark.parametrize("kind", CALLS)
def test_each_parser(tmp_path, kind):
    field, text = CALLS[kind]
    model = model_with(tmp_path, spec_with(field))
    assert parts(answered(model, [ASK], f"(( Hm. ))\nWait.\n{text}\n{text}<end>", TOOLS)) == (
        "Hm.",
        "Wait.",
        [TIDE] * 2,
    )
    cut_off = len(model.tokenizer.encode(text)) - 3
    for out in (answered(model, [ASK], text), answered(model, [ASK], text, TOOLS, max_tokens=cut_off)):
        assert parts(out) == ("", out.text, [])


@pytest.mark.parametrize("anchor", [{"start_anchor": "<a>"}, {"start_anchor_pattern": "<[a]>"}])
def test_the_prompt_may_have_opened_a_region(tmp_path, anchor):
    model = model_with(tmp_path, {"fields": spec_with(TAGS)["fields"], **anchor}, TOOL_CHAT + "((")
    assert parts(answered(model, [ASK | {"content": "<a>))"}], "Hm.))Low.")) == ("Hm.", "Low.", [])


def test_nothing_of_the_prompt_is_in_the_result(tmp_path):
    model = model_with(tmp_path, spec_with(TAGS, start_anchor="<u>"))
    assert parts(answered(model, [ASK | {"content": f"((So.)) Say {IN_TAGS}"}], "Low.", TOOLS)) == ("", "Low.", [])


def test_text_streams_without_the_sandbox(tmp_path, monkeypatch):
    model = model_with(tmp_path, spec_with(TAGS))
    parser = AnswerParser(model._prompts.encode([ASK], TOOLS).form, model.tokenizer)
    monkeypatch.delattr(sandbox, "ask")
    parser.push("((Hm.)) Low. @tide")
    assert [delta[:2] for delta in parser.deltas] == [("Hm.", ""), ("", "Low.")]


def test_characters_that_spell_a_special_token_do_not_match_a_pattern(tmp_path):
    model = model_with(tmp_path, spec_with(CALLS["special tokens in a pattern"][0]))
    spelled = [token for character in "<u>{};" for token in model.tokenizer.encode(character)]
    assert parts(answered(model, [ASK], model.tokenizer.encode("<u>tide") + spelled, TOOLS)) == ("", "tide<u>{};", [])


def test_text_outside_all_fields_is_left_out_unless_there_is_no_other(tmp_path):
    model = model_with(tmp_path, spec_with(None, fields={"content": {"open": "[", "close": "]"}}))
    assert [answered(model, [ASK], text).content for text in ("a[Low.]b", "Low.")] == ["Low.", "Low."]


def test_delimiters_that_match_no_text_end(tmp_path):
    model = model_with(tmp_path, spec_with(None, fields={"other": {"open_pattern": "x?", "close_pattern": "y?"}}))
    assert answered(model, [ASK], "abc").content == "abc"


@pytest.mark.parametrize(("template", "choice"), [(CHAT, "auto"), (TOOL_CHAT, "required")])
def test_it_does_not_apply_to_calls_whose_format_is_einlooms(tmp_path, template, choice):
    model = model_with(tmp_path, spec_with(TAGS), template)
    assert answered(model, [ASK], HERMES, TOOLS, tool_choice=choice).tool_calls == [call("tide")]


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("text", "not an object"),
        (spec_with(TAGS, version=2), "version 2"),
        (spec_with(TAGS, fields={}), '"fields"'),
        (spec_with(TAGS | {"shut": "a"}), "unknown key 'shut'"),
        (spec_with(TAGS | {"content": "yaml"}), "unknown content 'yaml'"),
        (spec_with(TAGS | {"open": "a"}), "both"),
        (spec_with(TAGS | {"close": ""}), '"close" must be'),
        (spec_with(TAGS | {"open_pattern": "("}), "patterns failed"),
        (spec_with({}), "more than one"),
        ({"fields": {"content": {}}}, "start_anchor"),
    ],
)
def test_one_that_cannot_be_followed_gives_way_to_the_usual_formats(tmp_path, spec, cause):
    with pytest.warns(UserWarning, match=f"response_template .* is not followed, since .*{cause}"):
        assert answered(model_with(tmp_path, spec), [ASK], HERMES, TOOLS).tool_calls == [call("tide")]


@pytest.mark.parametrize("change", [{"content_args": {}}, {"transform": "{nothing}"}, {"transform_each": True}])
def test_a_field_that_gives_no_call_leaves_content(tmp_path, change):
    assert parts(answered(model_with(tmp_path, spec_with(TAGS | change)), [ASK], IN_TAGS, TOOLS)) == ("", IN_TAGS, [])


def test_an_endless_pattern_is_stopped(tmp_path):
    model, text = model_with(tmp_path, spec_with(TAGS | {"open_pattern": "@(?P<name>(a+)+)b"})), "@" + "a" * 60
    with pytest.warns(UserWarning, match="needs over 3 s"):
        assert parts(answered(model, [ASK], text, TOOLS)) == ("", text, [])


@settings(deadline=None, max_examples=500)
@given(
    st.lists(st.sampled_from(["a", "b", "\\|", "|", "(?:", "(", ")", "?", "*", "{0}", "[a|]", "."]), max_size=7),
    st.text("ab|", max_size=4),
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_match_begins_with_an_opening(atoms, text):
    pattern = "".join(atoms)
    texts, are_whole = openings_of(pattern)
    try:
        matches = bool(re.match(pattern, text))
    except re.error:
        return
    assert matches == text.startswith(texts) if are_whole else matches <= text.startswith(texts)
