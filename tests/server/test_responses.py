import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.served import ASK, TIDE, TOOLS, TWO_CALLS

FLAT_TOOLS = [{"type": "function", **TIDE}]


def create(site, **more):
    return site.openai.responses.create(**{"model": "tiny", "input": "Tide?"} | more)


def streamed(site, **more):
    with site.openai.responses.stream(**{"model": "tiny", "input": "Tide?"} | more) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    final = events[-1].response
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [(item.id, item.status) for item in done] == [(item.id, item.status) for item in final.output]
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == final.output_text
    assert events[-1].type == f"response.{final.status}"
    return final


both_ways = pytest.mark.parametrize("ask", [create, streamed])


@both_ways
def test_an_answer_has_the_bits_of_generate(site, model, ask):
    wanted = model.generate([{"role": "system", "content": "Be brief."}, *ASK], 30, 0.8, seed=2, ignore_eos=True)
    more = {"extra_body": {"seed": 2, "ignore_eos": True}, "metadata": {"for": "a test"}, "store": False}
    got = ask(site, instructions="Be brief.", max_output_tokens=30, temperature=0.8, **more)
    assert (got.output_text, got.status, got.output[-1].status) == (wanted.content, "incomplete", "incomplete")
    assert got.incomplete_details.reason == "max_output_tokens" and got.metadata == {"for": "a test"}
    assert (got.usage.input_tokens, got.usage.output_tokens) == (len(wanted.prompt_tokens), 30)


@both_ways
def test_reasoning_text_and_calls_are_items(site, says, ask):
    says(TWO_CALLS)
    got = ask(site, tools=FLAT_TOOLS)
    reasoning, message, *calls = got.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Two ports.", "Let me look.")
    assert [(call.name, json.loads(call.arguments)["port"]) for call in calls] == [("tide", "Hull"), ("tide", "Cork")]
    assert got.status == "completed" and got.usage.output_tokens_details.reasoning_tokens > 0
    assert len(ask(site, tools=FLAT_TOOLS, parallel_tool_calls=False).output) == 3


def test_items_go_back_as_the_chat_that_they_were(site, says, prompts):
    says(TWO_CALLS)
    output = create(site, tools=FLAT_TOOLS).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Low."} for call in output[2:]]
    question = {"role": "user", "content": [{"type": "input_text", "text": "Tide?"}]}
    create(site, tools=FLAT_TOOLS, input=[question, *output, *results])

    message = site.openai.chat.completions.create(model="tiny", messages=ASK, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Low."} for call in message.tool_calls]
    site.openai.chat.completions.create(model="tiny", messages=[*ASK, message, *results], tools=TOOLS)
    assert prompts[:2] == prompts[2:] and "Two ports." in prompts[1]


def test_instructions_and_a_developers_message_are_one_message(site, prompts):
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Two."}]}
    create(site, instructions="One.", input=[developer, *ASK], max_output_tokens=1)
    assert prompts[0].startswith("<u>system :One.\n\nTwo.<end><u>user")


def test_a_number_that_could_not_be_repeated_is_refused(site):
    tools = [{"type": "function", "name": "tide", "parameters": {"maximum": float("inf")}}]
    assert site.refusal("responses", input="Tide?", tools=tools)["param"] == "tools"


class Tide(pydantic.BaseModel):
    port: Literal["Hull", "Cork"]


def test_a_text_format_and_a_named_tool(site, says):
    says('{"port": "Hove"}')
    assert site.openai.responses.parse(model="tiny", input="Tide?", text_format=Tide).output_parsed == Tide(port="Hull")
    says("<think>Hm.</think>Low.")
    _, call = create(site, tools=FLAT_TOOLS, tool_choice={"type": "function", "name": "tide"}).output
    assert Tide.model_validate_json(call.arguments)


@both_ways
def test_logprobs_are_those_of_the_text(site, says, ask):
    text = "ebb and flow, " * 3 + "é"  # so that drafts bring several tokens at once
    says(f"<think>{text}</think>{text}")
    (part,) = ask(site, include=["message.output_text.logprobs"], top_logprobs=2).output[1].content
    assert b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() == text
    assert len(part.logprobs[0].top_logprobs) == 2


@both_ways
def test_an_empty_answer_is_an_empty_message(site, says, ask):
    says("")
    assert [item.type for item in ask(site).output] == ["message"]


@pytest.mark.parametrize(
    ("field", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "x"}]}]}, "input_file"),
        ({"input": [{"role": "tool", "content": "Low."}]}, r"input\[0\]"),
    ],
)
def test_what_needs_a_store_or_the_outside_is_refused(site, field, named):
    with pytest.raises(openai.BadRequestError, match=named):
        create(site, **field)
