"""Calls and reasoning that real chat templates write are parsed back, or else stay content. None is parsed wrongly."""

import json
import re

import pytest

import einloom as el
from einloom._training.data.examples import read_dataset
from einloom._training.data.source import DataSource
from tests.support.answers import answered, call, parts
from tests.support.examples import exchanges
from tests.support.llama_cpp_source import chat_templates
from tests.support.real_templates import write_model

pytestmark = pytest.mark.filterwarnings("ignore:the model's chat template leaves")

TEMPLATES = chat_templates()
ASK = {"role": "user", "content": "Tide tonight?"}
TYPES = {"port": "string", "code": "string", "days": "integer", "depth": "number", "metric": "boolean"}
TYPES |= {"boat": "object", "stops": "array"}
PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "Any."} for key, kind in TYPES.items()},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Tides.", "parameters": PARAMETERS}}
    for name in ("almanac", "sea-state.v2")
]
MARKERS = "</tool_call> <tool_call> </parameter> <function=x> </function> </arg_value> [ARGS] [TOOL_CALLS] <tool_call|>"
CASES = {
    "plain": [call("almanac", port="Ullapool")],
    "no arguments": [call("almanac")],
    "scalars": [call("sea-state.v2", days=-3, depth=2.5, metric=False)],
    "strings that spell other types": [call("almanac", port="true", code="12")],
    "JSON in a string": [call("almanac", code='{"a": [1, "}"]}')],
    "nested": [call("almanac", boat={"name": "Ré", "crew": [{"age": 7, "cook": True}], "flag": None}, stops=[1, "2"])],
    "unicode": [call("almanac", port="Añasco 港 🙂")],
    "lines": [call("almanac", code="\n  def f():\n\treturn 'a\\b'\n\n", port="")],
    "markers": [call("almanac", code=f"a {MARKERS} b", days=1)],
    "several": [call("almanac", port="Oban"), call("sea-state.v2", days=2), call("almanac", port="Wick")],
}

# The names are patterns. These are not for chats, or fail on a call as they do in Transformers.
WRITE_NO_CALLS = "tts|translategemma|command-r-plus|firefunction|llama-cpp-deepseek|Kimi-K2-(Instruct|Thinking)"
WRITE_NO_CALLS += "|LFM2-8B|LFM2.5-Instruct|granite-3.3|GigaChat3-"  # and these drop it, or stop before it
OTHER_FORMATS = "Apertus|IFM|Cohere|Kimi|MiniMax-M3|DeepSeek-V(3.2|4)|medium-v3.2|muse|MiniCPM|Hy3|Inkling|Solar"
SUPPORTED = [name for name in TEMPLATES if not re.search(f"{WRITE_NO_CALLS}|{OTHER_FORMATS}", name)]
CANNOT_WRITE = {"several": "Llama-3.[123]-.*Instruct|gpt-oss|GigaChat"}
# These put a string between quotes without escaping it.
MANGLE = {"lines": "LFM2.5", "JSON in a string": "LFM2.5-VL"}
# One leaves its reasoning unclosed, one has no marker before it, and one addresses its text to "all".
ODD_ANSWERS = "Nemotron-Nano-v2|Qwen3-ASR|medium-v3.2"


@pytest.fixture
def round_trip(name, tmp_path):
    """The answer is what a fine-tune would learn: the tokens after the real prompt. None if there is no such thing."""
    model = el.models.load(write_model(tmp_path, TEMPLATES[name]))

    def run(calls=(), content="", template_args=None, **more):
        listed = [{"id": f"call0000{n}", "type": "function", "function": each} for n, each in enumerate(calls)]
        answer = {"role": "assistant", "content": content, "tool_calls": listed, **more}
        tools = TOOLS if calls else None
        record = {"messages": [ASK, answer], "tools": tools, "chat_template_kwargs": template_args}
        (tmp_path / "data.jsonl").write_text(json.dumps(record))
        try:
            [(_, ids)] = exchanges(read_dataset(DataSource(tmp_path / "data.jsonl"), model._prompts, 16384))
        except el.DataError:
            return None
        return answered(model, [ASK], ids, tools, template_args)

    return run


@pytest.mark.parametrize("name", SUPPORTED)
def test_calls_come_back(name, round_trip):
    for case, calls in CASES.items():
        out = round_trip(calls)
        if out is None:
            assert re.search(CANNOT_WRITE.get(case, "^$"), name), case
        elif out.tool_calls == [] and re.search(MANGLE.get(case, "^$"), name):
            assert out.content == out.text
        else:
            assert parts(out) == ("", "", calls), (case, out.text)
            assert json.dumps(out.tool_calls, sort_keys=True) == json.dumps(calls, sort_keys=True)  # 1 is not True


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in SUPPORTED])
def test_a_call_in_another_format_stays_text(name, round_trip):
    for calls in CASES.values():
        out = round_trip(calls)
        assert (out is None) >= bool(re.search(WRITE_NO_CALLS, name))
        if out is not None:
            assert out.tool_calls == []
            assert calls[0]["name"] in out.content


@pytest.mark.parametrize("name", [name for name in TEMPLATES if not re.search(ODD_ANSWERS, name)])
def test_reasoning_and_content_come_back(name, round_trip):
    switches = {"enable_thinking": True, "thinking": True}
    plain, thought = (round_trip((), "Low, señor.", switches, reasoning_content=text) for text in ("", "Moon waning."))
    if plain is not None:
        assert (plain.reasoning, plain.content.strip()) == ("", "Low, señor."), plain.text
    if thought is not None and "Moon" in thought.text:
        assert (thought.reasoning, thought.content.rstrip()) == ("Moon waning.", "Low, señor."), thought.text


@pytest.mark.parametrize("name", [name for name in SUPPORTED if "ASR" not in name])
def test_reasoning_and_content_beside_a_call(name, round_trip):
    for more in ({"content": "Looking."}, {"reasoning_content": "Moon waning."}):
        out = round_trip(CASES["plain"], template_args={"enable_thinking": True}, **more)
        if out is not None:
            assert out.tool_calls == CASES["plain"]
            assert [out.reasoning + out.content] == [text * (text in out.text) for text in more.values()]
