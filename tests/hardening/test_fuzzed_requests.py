"""Bodies made of the parts of valid ones, on every route. None is the server's fault, and a stream says the same.

EINLOOM_TEST_FUZZ=20 tries twenty times as many.
"""

import json
from random import Random

import pytest

import einloom as el
from einloom._server.app import _MODEL_ROUTES
from tests.support.encoders import write_classifier
from tests.support.fuzzing import EFFORT, Grafter, damaged
from tests.support.served import ASK, PORT, TIDE, TOOLS, TWO_CALLS, says, served_model
from tests.support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore")

_LONGEST = 6  # tokens of an answer that is left to the tiny model
_CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Hull"}'}}
_TEXT = {"type": "text", "text": "é<end>"}
_SAMPLING = {
    **{"temperature": 0.7, "top_p": 0.9, "top_k": 3, "min_p": 0.1, "logit_bias": {"5": 1}, "stop": ["Cork", "<a>"]},
    **{"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": -0.5, "ignore_eos": True},
}
_SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"$ref": "#/$defs/port"},
        "days": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "names": {"type": "array", "items": {"type": "string", "pattern": "^a+$", "maxLength": 3}, "minItems": 1},
    },
    "required": ["port"],
    "$defs": {"port": {"enum": ["Hull", "Cork"]}},
}
_MESSAGES = [
    {
        "system": [_TEXT],
        "messages": [
            *ASK,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "tide", "input": {"port": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [_TEXT]}, _TEXT]},
        ],
        "tools": [{"name": "tide", "input_schema": _SCHEMA, "strict": True, "input_examples": [{"port": "Hull"}]}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "max_tokens": 200,
    },
    {
        "messages": [*ASK, {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, _TEXT]}],
        "thinking": {"type": "enabled", "budget_tokens": 2},
        "context_management": {"edits": [{"type": "clear_thinking"}]},
        **{"stop_sequences": ["a"], "max_tokens": _LONGEST, **_SAMPLING},
    },
    {
        "messages": ASK,
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": PORT}},
        "tools": [{"name": "tide", "input_schema": PORT}],
        "tool_choice": {"type": "tool", "name": "tide"},
        "max_tokens": _LONGEST,
    },
]
_BODIES = {
    "chat/completions": [
        {
            "messages": [
                {"role": "developer", "content": [_TEXT], "name": "a"},
                *ASK,
                {"role": "assistant", "content": None, "reasoning_content": "a", "tool_calls": [_CALL]},
                {"role": "tool", "tool_call_id": "a", "content": "b"},
            ],
            "tools": [{"type": "function", "function": TIDE | {"parameters": _SCHEMA, "strict": True}}],
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}},
            "parallel_tool_calls": False,
        },
        {"messages": ASK, "tools": TOOLS, "tool_choice": "required", "reasoning_effort": "low", "n": 2},
        {
            "messages": ASK,
            "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _SCHEMA}},
            "chat_template_kwargs": {"enable_thinking": False},
            "stream_options": {"include_usage": True},
            **{"logprobs": True, "top_logprobs": 2, "max_completion_tokens": _LONGEST, **_SAMPLING},
        },
    ],
    "completions": [
        {"prompt": [[5, 6], "aé"], "echo": True, "logprobs": 1, "n": 2, "best_of": 2, "max_tokens": _LONGEST},
        {"prompt": "a", "response_format": {"type": "json_object"}, "max_tokens": 0, **_SAMPLING},
    ],
    "responses": [
        {
            "instructions": "a",
            "input": [
                {"role": "developer", "content": "a"},
                {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
                {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
                {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": "b"},
            ],
            "tools": [{"type": "function", **TIDE, "strict": True}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "tide"}]},
            "include": ["message.output_text.logprobs"],
        },
        {
            "input": "a",
            "text": {"format": {"type": "json_schema", "name": "a", "schema": _SCHEMA}, "verbosity": "medium"},
            **{"reasoning": {"effort": "none"}, "metadata": {"a": "b"}, "max_output_tokens": _LONGEST, **_SAMPLING},
        },
    ],
    "messages": _MESSAGES,
    "messages/count_tokens": _MESSAGES,
    "embeddings": [
        {"model": "ranker", "input": ["aé", [5, 6]], "dimensions": 8, "normalize": True, "prompt_name": ""},
        {"input": "a", "encoding_format": "base64"},
    ],
    "rerank": [{"query": "a", "documents": ["bé", {"text": "c"}], "top_n": 1, "return_documents": True}],
}
_STREAMING = ("chat/completions", "completions", "responses", "messages")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    models = {"tiny": served_model(), "ranker": el.models.load(write_classifier(tmp_path_factory.mktemp("ranker")))}
    with serving(models, {"temperature": 0.0, "max_tokens": _LONGEST, "seed": 0}) as site:
        yield site


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


def answer_to(site, route, content):
    """A refusal says why, and neither it nor an answer is anything but JSON."""
    response = site.http.post(f"/v1/{route}", content=content)
    assert response.status_code in (200, 400, 404), (response.text, content)
    if response.status_code != 200:
        assert 0 < len(strictly(response.text)["error"]["message"]) < 1000, content
    return response


def said_whole(route, answer):
    """The texts and the calls, each under its choice and its kind, and how each choice has ended."""
    if route == "responses":
        parts = [(item["type"], item.get("arguments") or item["content"][0]["text"]) for item in answer["output"]]
        return joined(parts), answer["status"]
    if route == "messages":
        blocks = answer["content"]
        calls = [json.dumps(block["input"], ensure_ascii=False) for block in blocks if "input" in block]
        texts = [(kind, block.get(kind)) for block in blocks for kind in ("text", "thinking")]
        return joined([*texts, *(("partial_json", call) for call in calls)]), answer["stop_reason"]
    return of_choices(answer["choices"], "message")


def said_in_events(route, text):
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
    events = [strictly(line) for line in lines if line != "[DONE]"]
    if route == "responses":
        kinds = {event["item"]["id"]: event["item"]["type"] for event in events if "item" in event}
        parts = [(kinds[event["item_id"]], event["delta"]) for event in events if "delta" in event]
        return joined(parts), events[-1]["response"]["status"]
    if route == "messages":
        deltas = [event["delta"] for event in events if "delta" in event]
        parts = [(kind, delta.get(kind)) for delta in deltas for kind in ("text", "thinking", "partial_json")]
        return joined(parts), deltas[-1]["stop_reason"]
    return of_choices([choice for event in events for choice in event["choices"]], "delta")


def of_choices(choices, key):
    parts, endings = [], {}
    for choice in choices:
        index, message = choice["index"], choice.get(key, choice)
        parts += [((index, kind), message.get(kind)) for kind in ("text", "content", "reasoning")]
        parts += [((index, "calls"), json.dumps(call["function"])) for call in message.get("tool_calls", ())]
        for name, column in (choice["logprobs"] or {}).items():
            parts += [((index, "logprobs", name), json.dumps(entry)) for entry in column or ()]
        endings[index] = choice["finish_reason"]
    return joined(parts), endings


def joined(parts):
    texts = {}
    for kind, text in parts:
        if text:
            texts[kind] = texts.get(kind, "") + text
    return texts


def is_quick(body):
    """The tiny model never stops of its own accord."""
    limits = [value for name, value in body.items() if name.startswith("max_") and type(value) is int]
    return max(limits, default=0) <= (_LONGEST if body.get("ignore_eos") else 200)


def test_every_route_has_valid_bodies(site):
    assert {f"/v1/{route}" for route in _BODIES} == _MODEL_ROUTES.keys()
    for route, bodies in _BODIES.items():
        assert [site.post(route, **body).status_code for body in bodies] == [200] * len(bodies)


@pytest.mark.parametrize("route", _BODIES)
def test_a_body_with_parts_of_others(site, monkeypatch, route):
    random, statuses = Random(route), []
    grafters = Grafter(_BODIES[route]), Grafter(*_BODIES.values())
    says(monkeypatch, TWO_CALLS)
    for _ in range(60 * EFFORT):
        body = random.choice(grafters).changed(random.choice(_BODIES[route]), random)
        if not is_quick(body):
            continue
        if body.get("seed") == -1:  # which asks for another text each time
            del body["seed"]
        whole = answer_to(site, route, json.dumps(body))
        statuses.append(whole.status_code)
        if route in _STREAMING:
            streamed = answer_to(site, route, json.dumps(body | {"stream": True}))
            if whole.is_success:
                assert said_in_events(route, streamed.text) == said_whole(route, strictly(whole.text)), body
            else:
                assert whole.json()["error"]["message"][:20] in streamed.text or streamed.text == whole.text, body
    assert {200, 400} <= set(statuses) and site.http.get("/health").is_success


@pytest.mark.parametrize("route", _BODIES)
def test_a_body_with_damaged_bytes(site, monkeypatch, route):
    random, statuses = Random(route), set()
    says(monkeypatch, "Low.")
    for _ in range(30 * EFFORT):
        content = json.dumps(random.choice(_BODIES[route]) | {"ignore_eos": None}, ensure_ascii=False).encode()
        statuses.add(answer_to(site, route, damaged(content, random, len(content))).status_code)
    assert 400 in statuses
