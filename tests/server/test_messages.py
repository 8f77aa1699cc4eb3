import json

import anthropic
import pytest

from tests.support.checkpoints import CONTEXT
from tests.support.served import ASK, PORT, TIDE, TOOLS, TWO_CALLS, call_of

OWN_TOOLS = [{"name": "tide", "description": TIDE["description"], "input_schema": PORT}]
THINKS = {"thinking": {"type": "adaptive"}}
ASKED = {"model": "tiny", "messages": ASK, "max_tokens": 400}


def create(site, **more):
    return site.anthropic.messages.create(**ASKED | more)


def streamed(site, **more):
    with site.anthropic.messages.stream(**ASKED | more) as stream:
        return stream.get_final_message()


both_ways = pytest.mark.parametrize("ask", [create, streamed])


@both_ways
def test_an_answer_has_the_bits_of_generate(site, model, ask):
    options = {"temperature": 0.8, "seed": 2, "top_k": 9, "ignore_eos": True}
    wanted = model.generate([{"role": "system", "content": "Be brief."}, *ASK], 30, **options)
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    got = ask(site, system=system, max_tokens=30, extra_body=options, **THINKS)
    assert (got.content[0].text, got.stop_reason, got.usage.output_tokens) == (wanted.content, "max_tokens", 30)
    assert got.usage.cache_read_input_tokens > 0
    assert got.usage.input_tokens + got.usage.cache_read_input_tokens == len(wanted.prompt_tokens)
    counted = site.anthropic.messages.count_tokens(model="tiny", messages=ASK, system=system, **THINKS)
    assert counted.input_tokens == len(wanted.prompt_tokens)


@both_ways
def test_reasoning_text_and_calls_are_blocks(site, says, ask):
    says(TWO_CALLS)
    got = ask(site, tools=OWN_TOOLS, **THINKS)
    thinking, text, *calls = got.content
    assert (thinking.thinking, text.text, got.stop_reason) == ("Two ports.", "Let me look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("tide", {"port": "Hull"}), ("tide", {"port": "Cork"})]
    one_call = {"type": "auto", "disable_parallel_tool_use": True}
    assert len(ask(site, tools=OWN_TOOLS, tool_choice=one_call, **THINKS).content) == 3


def test_blocks_go_back_as_the_chat_that_they_were(site, says, prompts):
    says(TWO_CALLS)
    content = create(site, tools=OWN_TOOLS, **THINKS).content
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Low."} for call in content[2:]]
    turns = [{"role": "assistant", "content": content}, {"role": "user", "content": results}, *ASK]
    create(site, tools=OWN_TOOLS, messages=[*ASK, *turns], **THINKS)

    message = site.openai.chat.completions.create(model="tiny", messages=ASK, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Low."} for call in message.tool_calls]
    site.openai.chat.completions.create(model="tiny", messages=[*ASK, message, *results, *ASK], tools=TOOLS)
    assert prompts[:2] == prompts[2:] and "Two ports." in prompts[1]


@both_ways
def test_why_an_answer_stopped(site, says, ask):
    says("High water<u> at noon.")
    assert ask(site).stop_reason == "end_turn"
    for sequence, text in (("wat", "High "), ("<u>", "High water")):
        got = ask(site, stop_sequences=["noon", sequence])
        assert (got.content[0].text, got.stop_reason, got.stop_sequence) == (text, "stop_sequence", sequence)
    long = [{"role": "user", "content": "a" * (CONTEXT - 30)}]
    assert ask(site, messages=long).stop_reason == "model_context_window_exceeded"


def test_thinking_is_off_unless_it_is_asked_for(site, prompts):
    create(site, max_tokens=1)
    create(site, max_tokens=1, **THINKS)
    assert prompts[0] == prompts[1] + "<think></think>"


def test_reasoning_is_ended_at_its_budget(site, says):
    says("<think>abcdefghijklmnopqrstuvwxyz")
    thinking, text = create(site, thinking={"type": "enabled", "budget_tokens": 10}).content
    assert (thinking.thinking, text.text) == ("abc", "defghijklmnopqrstuvwxyz")


def test_a_budget_that_runs_out_within_the_models_own_closer_leaves_that_whole(site, says):
    says("<think>ab</think>Low.")
    thinking, text = create(site, thinking={"type": "enabled", "budget_tokens": 12}).content
    assert (thinking.thinking, text.text) == ("ab", "Low.")


@pytest.mark.parametrize("stream", [False, True])
def test_the_tool_runner_goes_on_without_a_thread(site, says, prompts, stream):
    @anthropic.beta_tool
    def tide(port: str) -> str:
        """Looks it up."""
        says("It is low.")
        return f"Low at {port}."

    says(call_of("Hull"))
    last = site.anthropic.beta.messages.tool_runner(**ASKED, tools=[tide], stream=stream).until_done()
    assert last.content[0].text == "It is low."
    assert all(part in prompts[-1] for part in ("Looks it up.", "Tide?", call_of("Hull"), "tool tide:Low at Hull."))


def test_blocks_and_turns_do_not_run_together_and_a_failed_call_says_so(site, prompts):
    system = [{"type": "text", "text": text} for text in ("One.", "Two ", "halves.")]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "tide", "input": {}}]}
    failure = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "is_error": True}]}
    create(site, system=system, messages=[*ASK, *ASK, call, failure], max_tokens=1)
    assert all(part in prompts[0] for part in ("One.\n\nTwo halves.", "Tide?\n\nTide?", "tide:Error:<end>"))


def test_a_chat_that_is_too_long_can_be_counted(site):
    short, long = (
        site.anthropic.messages.count_tokens(model="tiny", messages=[{"role": "user", "content": "a" * length}])
        for length in (1, 20_001)
    )
    assert long.input_tokens == short.input_tokens + 20_000


def test_a_last_message_of_the_assistant_begins_its_answer(site, says, prompts):
    says(" is low.")
    got = create(site, messages=[*ASK, {"role": "assistant", "content": "The tide"}])
    assert got.content[0].text == " is low." and prompts[0].endswith("<a><think></think>The tide")


def test_a_format_and_a_required_tool(site, says):
    says('{"port": "Hove"}')
    got = create(site, output_config={"format": {"type": "json_schema", "schema": PORT}})
    assert json.loads(got.content[0].text) == {"port": "Hull"}
    cut = create(site, output_config={"format": {"type": "json_schema", "schema": PORT}}, stop_sequences=[":"])
    assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", ":")
    for choice in ({"type": "any"}, {"type": "tool", "name": "tide"}):
        (call,) = create(site, tools=OWN_TOOLS, tool_choice=choice).content
        assert call.input["port"] in ("Hull", "Cork")


@pytest.mark.parametrize(
    ("field", "named"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {"type": "url"}}]}]}, "image"),
        ({"messages": [{"role": "assistant", "content": "Low."}]}, "last message"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"extra_body": {"context_management": {"edits": [{"type": "compact_20260112"}]}}}, "compact"),
        ({"stop_sequences": [5]}, "stop_sequences"),
        ({"container": "a"}, "container"),
        ({"extra_body": {"max_tokens": None}}, "max_tokens is required"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_errors_have_anthropics_form(site, field, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        create(site, **field)
    assert caught.value.body["type"] == "error" and caught.value.body["error"]["type"] == "invalid_request_error"


def test_both_clients_list_the_models(site):
    assert [model.id for model in site.anthropic.models.list()] == [model.id for model in site.openai.models.list()]
    assert site.anthropic.models.retrieve("tiny").max_input_tokens == CONTEXT
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        create(site, model="another")
