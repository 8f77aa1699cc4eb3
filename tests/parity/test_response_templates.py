"""Answers are parsed by a response template as Transformers parses them."""

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from tests.support.answers import answered, parts
from tests.support.chats import ASK, TOOL_CHAT
from tests.support.response_templates import CALLS, TOOLS, model_with, spec_with

ITS_OWN = {kinds[0]: spec for kinds, spec in _RESPONSE_TEMPLATE_FALLBACKS.items()}
CASES = {kind: (spec_with(field), "", f"(( Hm. ))\nWait.\n{text}") for kind, (field, text) in CALLS.items()}
CASES["qwen2"] = (
    ITS_OWN["qwen2"],
    "<|im_start|>assistant\n",
    '<think>\nHm.\n</think>\n\nWait.\n<tool_call>\n{"name": "tide", "arguments": {"days": 2}}\n</tool_call><|im_end|>',
)
CASES["qwen3_5"] = (
    ITS_OWN["qwen3_5"],
    "<|im_start|>assistant\n<think>\n",
    "Hm.\n</think>\n\nWait.\n"
    + "\n<tool_call>\n<function=tide>\n<parameter=port>\n7\n</parameter>\n<parameter=deep>\ntrue\n</parameter>\n"
    "<parameter=more>\n3\n</parameter>\n</function>\n</tool_call>" * 2,
)
CASES["gemma4"] = (
    ITS_OWN["gemma4"],
    "<|turn>model\n",
    '<|channel>thought\nHm.<channel|>Wait.<|tool_call>call:tide{port:<|"|>a,b:"<|"|>,x:[{y:1}]}<tool_call|><turn|>',
)


@pytest.mark.parametrize("kind", CASES)
def test_as_in_transformers(tmp_path, kind):
    spec, opening, text = CASES[kind]
    model = model_with(tmp_path, spec, TOOL_CHAT + opening + "{{ '' }}")
    prompt = model.tokenizer.decode(model.encode_prompt([ASK], TOOLS))
    message = parse_response(text, spec, prefix=prompt, tools=TOOLS)
    reasoning = message.get("thinking") or message["reasoning_content"]
    expected = reasoning, message["content"], [call["function"] for call in message["tool_calls"]]
    assert parts(answered(model, [ASK], text, TOOLS)) == expected
