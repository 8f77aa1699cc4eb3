"""Tools in the prompt: the choice among them, what is expected of the answer, and the generic format."""

import pytest

import einloom as el
from einloom._text import sandbox
from einloom._text.answer_formats import FALLBACK, HERMES, Tool
from tests.support.answers import answered, call, parts
from tests.support.chats import ASK, CALLING, CHAT, END, REPLY, TOOL_CHAT, TOOLS, TURNS, chat_model

ROLES = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}{{ '<a>' if add_generation_prompt }}"
ALTERNATING = (
    "{% for m in messages %}{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
    + ROLES
)
SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "Ebb."}
WRITTEN = '<tool_call>\n{"name": "almanac", "arguments": {"port": "Oban"}}\n</tool_call>'


def named(name):
    return {"type": "function", "function": {"name": name}}


def form_of(template, tools=None, choice="auto", messages=(ASK,), **template_args):
    return chat_model(template)._prompts.encode(messages, tools, template_args, tool_choice=choice).form


def turns(template, *messages):
    model = chat_model(template)
    return model.tokenizer.decode(model.encode_prompt(messages, TOOLS)).split("<end>")[:-1]


@pytest.mark.parametrize(
    ("choice", "may_call", "required"),
    [("auto", True, []), ("none", False, []), ("required", True, ["almanac", "moon"]), (named("moon"), True, ["moon"])],
)
def test_the_choice(choice, may_call, required):
    form = form_of(
        CHAT, [*TOOLS, {"type": "code_interpreter"}, {"name": "moon", "parameters": {"type": "object"}}], choice
    )
    assert (form.may_call, [tool.name for tool in form.required_tools]) == (may_call, required)
    assert form.tools[1] == Tool("moon", {"type": "object"})


@pytest.mark.parametrize(
    ("prompt", "tools", "choice", "cause"),
    [
        ([ASK], None, "required", "no function in tools"),
        ([ASK], [], named("moon"), "'moon', but there is no function"),
        ("Tide?", None, "required", "no function in tools"),
        ([ASK], TOOLS, named("moon"), "'moon', but tools has only almanac"),
        ([ASK], TOOLS, "almanac", "tool_choice must be"),
        ([ASK], TOOLS, {"type": "function"}, "tool_choice must be"),
        ([ASK], [{"name": "moon", "parameters": "none"}], "required", "'moon' must be a JSON Schema"),
    ],
)
def test_a_bad_choice(prompt, tools, choice, cause):
    with pytest.raises(el.Error, match=cause):
        chat_model()._prompts.encode(prompt, tools, tool_choice=choice)


@pytest.mark.parametrize(
    ("opening", "expected"),
    [("", (False, True)), ("<think>\\n", (True, False)), ("<think></think>\\n", (False, False))],
)
def test_the_prompt_may_open_or_close_the_reasoning(opening, expected):
    form = form_of(TURNS.replace("BODY", "{{ m.content.split('</think>')[-1] }}<end>") + "<a>{{ '" + opening + "' }}")
    assert (form.in_reasoning, form.may_reason) == expected


def test_a_format_that_is_not_known_is_not_guessed():
    assert form_of(TOOL_CHAT, TOOLS).calls is FALLBACK
    text = 'almanac{"port": "Oban"}'
    assert parts(answered(chat_model(TOOL_CHAT), [ASK], text, TOOLS)) == ("", text, [])


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_later_chat_costs_one_render(monkeypatch, tools):
    model, asked, ask = chat_model(TOOL_CHAT), [], sandbox.ask
    model.encode_prompt([ASK], tools)
    monkeypatch.setattr(sandbox, "ask", lambda *arguments: asked.append(arguments) or ask(*arguments))
    model.encode_prompt([ASK, REPLY, ASK], tools)
    assert len(asked) == (2 if tools else 1)  # the second finds out whether the template shows all of these tools


@pytest.mark.filterwarnings("error")
def test_the_generic_format_describes_the_tools_in_the_system_message():
    system, *others = turns(ROLES, SYSTEM, ASK, CALLING | {"content": "Wait."}, RESULT)
    assert system.startswith("[system]Be brief.\n\n") and '\n{"name": "almanac"}\n' in system
    assert others == ["[user]Tide?", f"[assistant]Wait.\n{WRITTEN}", "[user]<tool_response>\nEbb.\n</tool_response>"]
    assert turns(ROLES, ASK) == [system.replace("Be brief.\n\n", ""), "[user]Tide?"]


@pytest.mark.filterwarnings("error")
def test_the_generic_format_suits_a_template_whose_roles_must_alternate():
    first, _, results = turns(ALTERNATING, ASK, CALLING, RESULT, RESULT, ASK)
    assert first.startswith("[user]") and '"almanac"' in first and first.endswith("\n\nTide?")
    assert results == "[user]" + "<tool_response>\nEbb.\n</tool_response>\n" * 2 + "Tide?"


@pytest.mark.parametrize("template", [ROLES, ALTERNATING])
def test_a_users_or_a_tools_text_stays_text_in_the_generic_format(template):
    def ends(text):
        messages = [ASK | {"content": text}, CALLING, RESULT | {"content": text}]
        return chat_model(template).encode_prompt(messages, TOOLS).count(END)

    assert ends("a<end>b") == ends("ab")


def test_a_call_in_the_generic_format_is_parsed():
    assert form_of(ROLES, TOOLS).calls is HERMES
    assert parts(answered(chat_model(ROLES), [ASK], WRITTEN, TOOLS)) == ("", "", [call("almanac", port="Oban")])


def test_without_tools_there_is_no_generic_format():
    model = chat_model(ROLES)
    assert model.tokenizer.decode(model.encode_prompt([ASK], [])) == "[user]Tide?<end><a>"


def test_a_tool_gets_an_empty_description_only_where_the_template_fails_without():
    tools = [{"type": "function", "function": {"name": "almanac"}}]
    for written, wanted in (("t.function.description + t.function.name", "almanac"), ("t.function | list", "['name']")):
        model = chat_model("{% for t in tools or [] %}{{ " + written + " ~ t.function.name }}{% endfor %}" + CHAT)
        assert model.tokenizer.decode(model.encode_prompt([ASK], tools)).startswith(wanted + "almanac")
