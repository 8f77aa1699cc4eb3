"""Each fails alone, with its status and its cause."""

import json
import os

import anthropic.types.beta
import openai.types.responses
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from einloom._server import limits
from einloom._server.api import chat_completions, completions, embeddings, messages, responses
from tests.support.checkpoints import CONTEXT, VOCAB
from tests.support.served import ASK, PORT, TIDE, TOOLS


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "param", "cause"),
    [
        ({"messages": None}, "messages", "is required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": "Hello"}, "messages", "list"),
        ({"messages": [5, 6]}, "messages[0]", "must be like"),
        ({"messages": [{"role": "user<end>", "content": "a"}]}, "messages[0].role", "one of system"),
        ({"messages": [{"role": "user"}]}, None, 'needs a "content"'),
        ({"messages": user("\ud800")}, None, "not valid Unicode"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "file:///x"}}])}, None, "reads only text"),
        ({"temperature": -1}, "temperature", "0 or more"),
        ({"temperature": "1"}, "temperature", "number"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"n": limits.MOST_SAMPLES + 1}, "n", str(limits.MOST_SAMPLES)),
        ({"n": 0}, "n", "1"),
        ({"stop": 5}, "stop", "string, or"),
        ({"stop": ["a"] * 65}, "stop", "at most 64"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "20"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, None, "out of range"),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage", "boolean"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type", "does not implement 'custom'"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function", "with a name"),
        ({"tool_choice": "required"}, None, "no function in tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "with a schema"),
        ({"response_format": {"type": "json_object", "schema": {"$ref": "file:///x"}}}, None, "$ref"),
        ({"audio": {"voice": "a"}}, "audio", "does not implement audio"),
        ({"modalities": ["text", "audio"]}, "modalities", "does not implement"),
        ({"functions": [TIDE]}, "functions", "does not implement"),
        ({"web_search_options": {}}, "web_search_options", "does not implement"),
        ({"mirostat": 2}, "mirostat", "does not implement"),
        ({"guided_json": PORT}, "guided_json", "does not implement"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "does not implement"),
        ({"regex": "[0-9]+"}, "regex", "does not implement"),
        ({"reasoning_effort": "low<end>"}, "reasoning_effort", "'high'"),
        ({"temprature": 0}, "temprature", "did you mean temperature"),
        ({"topP": 0.5}, "topP", "did you mean top_p"),
    ],
)
def test_a_bad_field_is_named(site, field, param, cause, stream):
    error = site.refusal("chat/completions", **{"messages": ASK, "stream": stream} | field)
    assert (error["type"], error["param"]) == ("invalid_request_error", param) and cause in error["message"]


def test_harmless_fields_change_nothing(site):
    harmless = {"user": "a", "store": True, "metadata": {}, "service_tier": "auto", "prompt_cache_key": "a"}
    harmless |= {"prediction": {"type": "content", "content": "a"}, "cache_prompt": True, "a_new_field": [1]}
    neutral = {
        "modalities": ["text"],
        "best_of": 1,
        "typical_p": 1.0,
        "audio": None,
        "tools": [],
        "stop": "",
        "n": None,
    }
    plain, got = (
        site.post("chat/completions", messages=ASK, max_tokens=9, **more) for more in ({}, harmless | neutral)
    )
    assert got.json()["choices"] == plain.json()["choices"]


@pytest.mark.parametrize(
    ("route", "asked"),
    [
        ("chat/completions", {"messages": user("a" * CONTEXT)}),
        ("completions", {"prompt": ["a", "a" * (CONTEXT + 1)]}),
        ("responses", {"input": "a" * 5_000_000, "truncation": "auto"}),
    ],
)
def test_a_prompt_that_is_too_long_is_never_cut(site, route, asked):
    error = site.refusal(route, **asked)
    assert error["code"] == "context_length_exceeded" and str(CONTEXT) in error["message"]


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"suffix": "b"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [1, "a"]}, "a list of token ids"),
        ({"prompt": [ASK]}, "a list of token ids"),
        ({"prompt": [-1]}, "out of range"),
        ({"prompt": ["a"] * 129, "n": 2}, "limit of 128"),
        ({"prompt": [[5] * 1000] * 50, "echo": True, "logprobs": 20}, "limit of 1,000,000"),
        ({"prompt": ["a"] * 256, "logprobs": 20}, "limit of 1,000,000"),
        ({"logit_bias": dict.fromkeys(map(str, range(VOCAB)), -1e39)}, "rule out every token"),
    ],
)
def test_what_a_plain_completion_refuses(site, field, cause):
    assert cause in site.refusal("completions", **{"prompt": "a"} | field)["message"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not usable as JSON"),
        (b'{"messages": ', "not usable as JSON"),
        (b"\xff{}", "utf-8"),
        (b"[]", "must be a JSON object"),
        (b'{"a":' * 100_000, "nested over 64"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "digits"),
        (b'{"a": [' + b"[]," * 100_000 + b"0]}", "100,000 lists and objects"),
        (b'{"a": [' + b'"",' * 1_000_000 + b"0]}", "1,000,000 values"),
    ],
    ids=range(8),
)
def test_a_body_that_is_no_json_object(site, content, cause):
    response = site.http.post("/v1/chat/completions", content=content)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_body_over_the_limit_is_refused_whether_or_not_it_says_its_size(site):
    part = b" " * (1 << 20)
    for content in (part * 17, iter([part] * 17)):
        response = site.http.post("/v1/completions", content=content)
        assert response.status_code == 413 and "16 MiB" in response.json()["error"]["message"]
    assert site.http.post("/v1/completions", content=b'{"prompt": "a", "max_tokens": 1}' + part * 15).status_code == 200


def test_commas_and_brackets_in_a_string_are_no_values(site):
    assert site.post("completions", prompt="a", max_tokens=1, user='",[' * 1_100_000).status_code == 200


HARMLESS = {
    *("user", "user_profile_id", "workspace_id", "safety_identifier", "metadata", "store", "storage_routing", "betas"),
    *("service_tier", "speed", "inference_geo", "billing_policy", "access_programs", "server_timeout_minutes"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "diagnostics"),
    *("prediction", "stream_options", "background_options", "fallbacks", "fallback_credit_token"),
    *("image", "max_tool_calls", "truncation"),  # of what is refused in any case: images, hosted tools, long prompts
}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (openai.types.chat.completion_create_params.CompletionCreateParamsBase, chat_completions._ChatCompletionBody),
        (openai.types.completion_create_params.CompletionCreateParamsBase, completions._CompletionBody),
        (openai.types.responses.response_create_params.ResponseCreateParamsBase, responses._ResponseBody),
        (openai.types.EmbeddingCreateParams, embeddings._EmbeddingBody),
        (anthropic.types.message_create_params.MessageCreateParamsBase, messages._MessagesBody),
        (anthropic.types.beta.message_create_params.MessageCreateParamsBase, messages._MessagesBody),
    ],
)
def test_each_field_of_the_clients_is_implemented_or_refused_or_known_to_be_harmless(theirs, ours):
    assert theirs.__annotations__.keys() - ours.model_fields.keys() - ours.UNIMPLEMENTED.keys() - HARMLESS == set()
    for name in theirs.__annotations__.keys() & HARMLESS - ours.model_fields.keys():
        ours._check_unknown(name, "a")  # which must not take it for a slip


def test_a_request_names_only_a_loaded_model(site, model):
    error = site.refusal("completions", 404, model=str(model._checkpoint.folder), prompt="a")
    assert error["code"] == "model_not_found" and "this server has tiny" in error["message"]
    assert site.http.get("/v1/models/another").status_code == 404


def test_another_servers_name_for_a_field_is_answered_with_ours(site):
    assert site.refusal("completions", prompt="a", n_predict=3)["message"].endswith("; use max_tokens")


def test_other_paths_and_methods(site):
    assert "begin with /v1" in site.http.post("/chat/completions").json()["error"]["message"]
    assert "use /v1/chat/completions" in site.http.post("/api/chat").json()["error"]["message"]
    response = site.http.get("/v1/completions")
    assert (response.status_code, response.headers["allow"]) == (405, "POST") and "error" in response.json()


CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": "{}"}}
VALID = {
    "chat/completions": {
        "messages": [
            *ASK,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "b"},
        ],
        "tools": [{"type": "function", "function": TIDE | {"strict": True}}],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}},
        "response_format": {"type": "text"},
        "chat_template_kwargs": {"enable_thinking": True},
        **{"logit_bias": {"5": 1}, "stop": ["a"], "seed": 1, "top_k": 3, "n": 1, "logprobs": True, "max_tokens": 2},
    },
    "completions": {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 1, "max_tokens": 2, "temperature": 1},
    "responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "a"}]},
            {"type": "message", "role": "assistant", "content": "a"},
            {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "b"},
        ],
        "tools": [{"type": "function", **TIDE}],
        "tool_choice": {"type": "function", "name": "tide"},
        "text": {"format": {"type": "json_schema", "name": "a", "schema": PORT}},
        **{"reasoning": {"effort": "low"}, "metadata": {"a": "b"}, "max_output_tokens": 2},
    },
    "messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            *ASK,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "tide", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, {"type": "text", "text": "a"}]},
        ],
        "tools": [{"name": "tide", "input_schema": PORT}],
        "tool_choice": {"type": "auto"},
        **{"thinking": {"type": "enabled", "budget_tokens": 1}, "stop_sequences": ["a"], "max_tokens": 2},
    },
}
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    10**400,
    1e308,
    float("nan"),
    "",
    "a",
    "\ud800",
    "\0",
    [],
    [[]],
    [None],
    {},
    {"type": []},
]


def damaged(draw, value):
    """With one part, at any depth, replaced or left out."""
    if not (isinstance(value, dict | list) and value) or draw(st.integers(0, 5)) == 5:
        return draw(st.sampled_from(ODD_VALUES))
    copy = value.copy()
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    if draw(st.integers(0, 9)) == 9:
        del copy[key]
    else:
        copy[key] = damaged(draw, value[key])
    return copy


@pytest.mark.filterwarnings("ignore:the model's chat template leaves")
@pytest.mark.parametrize("route", VALID)
@settings(
    max_examples=100 * int(os.environ.get("EINLOOM_TEST_FUZZ", 1)),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_no_damage_to_a_body_is_the_servers_fault(site, route, data):
    response = site.http.post(f"/v1/{route}", content=json.dumps(damaged(data.draw, VALID[route])))
    assert response.status_code in (200, 400), response.text


@pytest.mark.parametrize("route", VALID)
def test_those_bodies_are_valid_until_they_are_damaged(site, route):
    assert site.post(route, **VALID[route]).status_code == 200
