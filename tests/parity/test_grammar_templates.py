"""With each real chat template, a required call parses back, and a call as the template writes it is admitted."""

import json
import re
from dataclasses import replace

import pytest

import einloom as el
from einloom._text.answer_formats import FALLBACK, HERMES
from einloom._training.data.examples import read_dataset
from einloom._training.data.source import DataSource
from tests.support.examples import exchanges
from tests.support.grammars import TOOL_PARAMETERS, Walker, assert_valid_calls, closed
from tests.support.llama_cpp_source import chat_templates
from tests.support.real_templates import write_model

pytestmark = pytest.mark.filterwarnings("ignore:the model's chat template leaves")

TEMPLATES = chat_templates()
ASK = {"role": "user", "content": "Tide tonight?"}
# Templates read more of a schema than they should, so the prompt has plain ones.
PARAMETERS = closed(
    days={"type": "integer", "description": "Any."},
    port={"type": "string", "description": "Any."},
    stops={"type": "array", "items": {"type": "string"}, "description": "Any."},
)
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tides.", "parameters": PARAMETERS}}
    for name in TOOL_PARAMETERS
]
CALL = {"name": "tide", "arguments": {"days": 2, "port": "Añasco", "stops": ["Oban", "Wick"]}}
# These are patterns. The first are not for chats, or fail on tools as they do in Transformers.
TAKING_TOOLS = [name for name in TEMPLATES if not re.search("tts|translategemma|ASR|firefunction|cpp-deepseek", name)]
# In a past turn these add an id, move a header or a line's end, or quote as Python does. A call needs none of that.
LAID_OUT_OTHERWISE = "Mistral-Small-3.2|Mistral-Nemo|gpt-oss|llm-jp-4|ling-3|Apriel|Seed-OSS"


@pytest.fixture
def model(name, tmp_path):
    return el.models.load(write_model(tmp_path, TEMPLATES[name]))


def walker_of(model):
    return Walker(model.tokenizer, model._prompts.vocab_size, model._prompts.stop_tokens.of_chat)


def closing_of_reasoning(walker, form):
    return walker.tokenizer.encode("Hm." + form.reasoning.closer, add_special_tokens=False) if form.in_reasoning else []


@pytest.mark.parametrize("name", TAKING_TOOLS)
def test_walks_parse_back(model):
    walker, prompt = walker_of(model), model._prompts.encode([ASK], TOOLS, tool_choice="required")
    tools = tuple(tool._replace(parameters=TOOL_PARAMETERS[tool.name]) for tool in prompt.form.tools)
    prompt = replace(prompt, form=replace(prompt.form, tools=tools, may_reason=False))
    assert_valid_calls(walker, prompt, walks=4, start=closing_of_reasoning(walker, prompt.form))

    prompt, schema = model._prompts.encode([ASK], TOOLS, tool_choice="none"), closed(height={"enum": [1, 2]})
    prompt = replace(prompt, form=replace(prompt.form, may_reason=False))
    for completion in walker.completions(2, prompt, closing_of_reasoning(walker, prompt.form), schema=schema):
        assert json.loads(completion.content) in ({"height": 1}, {"height": 2})


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", [name for name in TAKING_TOOLS if not re.search(LAID_OUT_OTHERWISE, name)])
def test_the_templates_own_calls_are_admitted(model, tmp_path, count):
    walker, prompt = walker_of(model), model._prompts.encode([ASK], TOOLS, tool_choice="required")
    # Hermes' tags are plain text in these checkpoints, which is taken to mean that the model makes one call.
    makes_one_call = prompt.form.calls == HERMES or prompt.form.calls.separator is None
    if prompt.form.calls == FALLBACK or (count > 1 and makes_one_call):
        pytest.skip("the template writes no such calls in a known format")
    calls = [{"id": f"call0000{number}", "type": "function", "function": CALL} for number in range(count)]
    answer = {"role": "assistant", "content": "", "tool_calls": calls, "reasoning_content": "Hm."}
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": [ASK, answer], "tools": TOOLS}))
    try:
        [(_, ids)] = exchanges(read_dataset(DataSource(tmp_path / "data.jsonl"), model._prompts, 16384))
    except el.DataError:
        pytest.skip("the template has no answer to learn")
    constraint = walker.constraint(prompt)
    taken = constraint.allowed_prefix(ids)
    for token in ids[:taken]:
        constraint.accept(token)
    assert constraint.is_complete and not walker.tokenizer.decode(ids[taken:], skip_special_tokens=True).strip()
