"""Messages in OpenAI's forms, through templates that each want another."""

import pytest

import einloom as el
from tests.support.chats import ASK, CALLING, CHAT, REPLY, TOOL_CHAT, TOOLS, chat_model, write_chat_model
from tests.support.checkpoints import write_json

CALLED = '<u>Tide?<end><a>almanac{"port": "Oban"}<end><a>'


def prompt(template, *messages, **options):
    model = chat_model(template)
    return model.tokenizer.decode(model.encode_prompt(list(messages), **options))


def calling(arguments):
    return CALLING | {"tool_calls": [{"type": "function", "function": {"name": "almanac", "arguments": arguments}}]}


@pytest.mark.parametrize(
    "parts", [[{"type": "text", "text": "Tide?"}], [{"type": "input_text", "text": "Ti"}, "de?"], ("Tide", "", "?")]
)
def test_parts_are_one_text(parts):
    assert prompt(CHAT, ASK | {"content": parts}) == "<u>Tide?<end><a>"


def test_a_template_that_takes_only_parts_gets_them():
    template = CHAT.replace("{{ m.content }}", "{% for part in m.content %}[{{ part.text }}]{% endfor %}")
    assert prompt(template, ASK | {"content": ["Ti", "de?"]}) == "<u>[Ti][de?]<end><a>"


@pytest.mark.parametrize("role", ["assistant", "tool"])
def test_null_content_is_no_text(role):
    assert prompt(CHAT, ASK, {"role": role, "content": None}) == prompt(CHAT, ASK, {"role": role, "content": ""})


@pytest.mark.parametrize(
    "message",
    [
        CALLING,
        calling({"port": "Oban"}),
        calling({"port": "Oban"}) | {"content": ""},
        {"role": "assistant", "tool_calls": [{"name": "almanac", "arguments": {"port": "Oban"}}]},
    ],
)
@pytest.mark.parametrize(
    "template",
    [
        TOOL_CHAT,
        TOOL_CHAT.replace(" | tojson", ""),
        TOOL_CHAT.replace(" | tojson", " + ''"),
        TOOL_CHAT.replace("m.content", "m.content + ''"),
        TOOL_CHAT.replace("{{ m.content }}", "{{ m.content or '' }}").replace("or []", "if m.content is none"),
    ],
    ids=["object", "text as it is", "text only", "needs content", "needs null"],
)
def test_a_call_in_any_form_reaches_any_template(template, message):
    assert prompt(template.replace("tools if m.content is none", "[]"), ASK, message) == CALLED


def test_arguments_that_are_not_json_pass_only_where_the_template_writes_text():
    assert "almanac{oops" in prompt(TOOL_CHAT.replace(" | tojson", ""), ASK, calling("{oops"))
    with pytest.raises(el.DataError, match="'almanac' are not a JSON object"):
        prompt(TOOL_CHAT, ASK, calling("{oops"))


def test_an_empty_list_of_calls_is_none():
    assert prompt("{{ 'tool_calls' in messages[1] }}", REPLY, REPLY | {"tool_calls": []}) == "False"


def test_the_clients_message_objects_are_taken():
    class Reply:
        def model_dump(self):
            return CALLING | {"refusal": None}

    assert prompt(TOOL_CHAT, ASK, Reply()) == CALLED


def test_a_developer_message_is_the_system_one_where_the_template_knows_no_other():
    developer = {"role": "developer", "content": "Aye."}
    every_role = "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
    assert prompt(every_role, developer) == "developer:Aye."
    assert prompt(every_role.replace("messages", "messages if m.role != 'developer'"), developer) == "system:Aye."


def test_reasoning_has_the_names_that_transformers_gives_it():
    template = "{{ messages[0].thinking }} {{ messages[0].reasoning_content }}"
    assert prompt(template, REPLY | {"reasoning": "Hm."}) == "Hm. Hm."


def test_tools_and_arguments_reach_the_template_from_every_method():
    model, options = chat_model("{{ port }}" + TOOL_CHAT), {"tools": TOOLS, "template_args": {"port": "Oban. "}}
    expected = model.generate("Oban. Use almanac.<u>Tide?<end><a>", max_tokens=8, ignore_eos=True)
    assert model.generate([ASK], max_tokens=8, ignore_eos=True, **options) == expected
    assert "".join(model.stream([ASK], max_tokens=8, ignore_eos=True, **options)) == expected.text


@pytest.mark.parametrize("in_files", [False, True])
def test_a_chat_with_tools_takes_the_template_for_them(tmp_path, in_files):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    write_chat_model(tmp_path, named)
    if in_files:
        write_json(tmp_path / "tokenizer_config.json", {})
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
        (tmp_path / "chat_template.jinja").write_text("plain")
    model = el.models.load(tmp_path)
    with pytest.warns(UserWarning, match="leaves"):
        assert [model.tokenizer.decode(model.encode_prompt([ASK], t)) for t in (None, TOOLS)] == ["plain", "tools"]


def test_what_the_template_drops_is_a_warning():
    with pytest.warns(UserWarning, match="leaves a tool call and the tools out"):
        prompt("{{ tools[0].function.name }}" + CHAT, ASK, CALLING, tools=TOOLS * 2)


@pytest.mark.filterwarnings("error")
def test_a_template_that_only_rewords_gives_no_warning():
    assert prompt(TOOL_CHAT.replace("m.content", "m.content | upper"), ASK, CALLING, tools=TOOLS).count("TIDE?") == 1


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ([ASK | {"content": [{"type": "image_url", "image_url": {}}]}], {}, "'image_url', but this model reads only"),
        ([ASK | {"content": [{"type": "text"}]}], {}, "each part"),
        ([ASK | {"content": None}], {}, 'needs a "content"'),
        ([ASK | {"content": 3}], {}, "a string or a list"),
        ([ASK, {"role": "assistant", "text": "Low."}], {}, 'message 1 needs a "content"'),
        ([CALLING | {"tool_calls": [{"id": "1"}]}], {}, "each of its tool_calls"),
        ([ASK | {"count": 10**5000}], {}, "an integer of over"),
        ([calling(3)], {}, "arguments"),
        ([ASK], {"tools": TOOLS[0]}, "tools must be a list"),
        ([ASK], {"tools": [len]}, "not a builtin_function"),
        ([ASK], {"template_args": {"messages": []}}, "messages cannot be"),
        ([ASK], {"template_args": "thinking"}, "template arguments must be"),
        ("Tide?", {"tools": TOOLS}, "list of messages"),
        ([[ASK], [ASK]], {}, "one prompt"),
    ],
)
def test_bad_input_is_named(given, options, cause):
    with pytest.raises(el.DataError, match=cause):
        chat_model().encode_prompt(given, **options)


def test_a_message_that_holds_itself_is_refused():
    message = dict(ASK)
    message["again"] = message
    with pytest.raises(el.DataError, match="nested"):
        chat_model().encode_prompt([message])
