"""`generate` under a grammar. The weights are random, so only the grammar can make an answer conform."""

import json
import re

import jsonschema
import pytest

import einloom as el
from tests.support.checkpoints import write_checkpoint
from tests.support.grammars import closed
from tests.support.tokenizers import byte_level, sentence_piece

ASK = [{"role": "user", "content": "the boat"}]
BOAT = closed(name={"type": "string", "maxLength": 4}, masts={"type": "integer", "minimum": 1, "maximum": 4})
TOOLS = [{"type": "function", "function": {"name": name, "parameters": BOAT}} for name in ("launch", "scuttle")]
SAMPLING = [
    {},
    {"temperature": 1.5, "seed": 1},
    {"temperature": 1.0, "top_k": 3, "top_p": 0.5, "min_p": 0.2, "seed": 2},
    {"repetition_penalty": 1.5, "presence_penalty": 2.0, "frequency_penalty": 1.0},
    {"logit_bias": {2: 100.0, 70: 100.0}},
    {"ignore_eos": True, "logprobs": 2},
]


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return write_checkpoint(folder, tokenizer=request.param, vocab_size=300, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def model(folder):
    return el.models.load(folder)


@pytest.mark.parametrize("sampling", SAMPLING, ids=str)
def test_an_answer_conforms_with_any_sampling(model, sampling):
    for out in model.generate([ASK, "the"], schema=BOAT, max_tokens=900, **sampling):
        assert out.finish_reason == "stop"
        jsonschema.validate(json.loads(out.text), BOAT)
    for out in model.generate([ASK, "the"], regex=" ?[a-f]{3} [é你]", **sampling):
        assert out.finish_reason == "stop" and re.fullmatch(" ?[a-f]{3} [é你]", out.text)


@pytest.mark.parametrize("sampling", SAMPLING[:3], ids=str)
def test_drafts_and_streaming_change_nothing(model, folder, sampling):
    ask = {"schema": BOAT, "max_tokens": 900, **sampling}
    out = model.generate(ASK, **ask)
    assert el.models.load(folder, speculate=False).generate(ASK, **ask) == out
    assert "".join(model.stream(ASK, **ask)) == out.text


def test_logprobs_are_the_models_own(model):
    out = model.generate(ASK, regex="[a-f]{5}", logprobs=0)
    assert model.score(out.prompt_tokens + out.tokens)[-len(out.tokens) :].tolist() == out.logprobs.tolist()


def test_a_cut_answer_says_so_unless_it_conforms(model):
    assert model.generate(ASK, regex="[a-f]{9}", max_tokens=3).finish_reason == "length"
    cut, whole = (model.generate(ASK, regex=regex, stop=";", ignore_eos=True) for regex in ("a;b", "a(;b)?"))
    assert (cut.text, cut.finish_reason, whole.text, whole.finish_reason) == ("a", "length", "a", "stop")


def test_an_empty_text_can_be_the_answer(model):
    for ignore_eos in (False, True):
        out = model.generate(ASK, regex="", ignore_eos=ignore_eos)
        assert (out.text, out.finish_reason) == ("", "stop")


def test_a_named_function_is_called(model):
    choice = {"type": "function", "function": {"name": "scuttle"}}
    out = model.generate(ASK, tools=TOOLS, tool_choice=choice, max_tokens=1500, temperature=1.0, seed=0)
    [call] = out.tool_calls
    assert (call["name"], out.content, out.finish_reason) == ("scuttle", "", "stop")
    jsonschema.validate(call["arguments"], BOAT)


def test_a_model_without_a_format_makes_one_required_call_and_stops(model):
    out = model.generate(ASK, tools=TOOLS, tool_choice="required", max_tokens=1500, logit_bias={2: -100.0})
    assert (len(out.tool_calls), out.finish_reason) == (1, "stop")


def test_a_bad_grammar_fails_only_its_own_call(model):
    with pytest.raises(el.DataError, match="uniqueItems"):
        model.generate(ASK, schema={"type": "array", "uniqueItems": True})
    assert model.generate(ASK, regex="ab").text == "ab"
