from itertools import accumulate

import numpy as np
import pytest

import einloom as el
from tests.support.checkpoints import random_ids, write_checkpoint
from tests.support.engines import fresh
from tests.support.serving import serving
from tests.support.tokenizers import sentence_piece

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls this whole route


def create(site, **body):
    """OpenAI's own types have no room for the null that it gives as a prompt's first logprob."""
    response = site.post("completions", **body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_prompt_gets_its_samples_in_order(site, model, as_ids):
    texts = ["The tide", "A boat is"]
    prompts = [model.tokenizer.encode(text) for text in texts] if as_ids else texts
    got = site.openai.completions.create(model="tiny", prompt=prompts, n=2, max_tokens=9, seed=1, temperature=1)
    wanted = model.generate(texts, 9, 1.0, seed=1)
    assert [choice.index for choice in got.choices] == [0, 1, 2, 3]
    assert [choice.text for choice in got.choices[::2]] == [each.text for each in wanted]
    assert got.usage.prompt_tokens == sum(len(each.prompt_tokens) for each in wanted)


def test_the_default_length_is_openais(model):
    with serving({"tiny": model}) as site:
        assert create(site, prompt="The", ignore_eos=True)["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("length", [1, 2, 17, 300])
def test_echo_scores_ids_as_score_does(site, model, length, max_tokens):
    ids = np.asarray(random_ids(length)).reshape(-1).tolist()
    for _ in range(2):  # the second time its pages are in the cache, but its logits are not
        (choice,) = create(site, prompt=[ids], echo=True, logprobs=1, max_tokens=max_tokens)["choices"]
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"][:length] == [None, *model.score(ids).tolist()]
        assert {len(column) for column in logprobs.values()} == {length + max_tokens}
        assert choice["text"].startswith(model.tokenizer.decode(ids)) and choice["finish_reason"] in ("length", "stop")


def test_a_harness_can_tell_a_greedy_continuation(site, model):
    out = model.generate([5, 6], 6, ignore_eos=True)
    for last, is_greedy in ((out.tokens[-1], True), (out.tokens[-1] + 1, False)):
        ids = [5, 6, *out.tokens[:-1], last]
        logprobs = create(site, prompt=ids, echo=True, logprobs=1, max_tokens=1)["choices"][0]["logprobs"]
        pairs = zip(logprobs["token_logprobs"][2:-1], logprobs["top_logprobs"][2:-1])
        assert all(own == max(likeliest.values()) for own, likeliest in pairs) == is_greedy


def test_with_echo_an_eos_has_an_entry_for_a_harness_to_drop(site, says):
    says("")
    (choice,) = create(site, prompt="Low", echo=True, logprobs=0, max_tokens=1)["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("Low", ["L", "o", "w", "<end>"])
    assert create(site, prompt="Low", logprobs=0)["choices"][0]["logprobs"]["tokens"] == []


def test_scoring_a_prompt_survives_eviction_and_small_steps(model):
    ids = np.asarray(random_ids(90)).reshape(-1).tolist()
    small = el.models.load(model._checkpoint.folder, cache_size=8 * model._stepper.page_bytes)
    with serving({"tiny": fresh(small, prompt_tokens=7, prompt_rows=3)}) as site:
        asked = {"echo": True, "logprobs": 0, "max_tokens": 20, "temperature": 0, "ignore_eos": True}
        for choice, prompt in zip(
            create(site, prompt=[ids[:50], ids[50:], ids], **asked)["choices"], (ids[:50], ids[50:], ids)
        ):
            whole = prompt + model.generate(prompt, 20, ignore_eos=True).tokens
            assert choice["logprobs"]["token_logprobs"][1:] == model.score(whole).tolist()


def test_offsets_count_characters(site, says):
    says(" the sea")
    logprobs = create(site, prompt="é the", echo=True, logprobs=0)["choices"][0]["logprobs"]
    assert logprobs["tokens"][:5] == ["bytes:\\xc3", "bytes:\\xa9", " the", " the", " "]
    assert logprobs["text_offset"][:5] == [0, 1, 1, 5, 9]
    assert create(site, prompt="é the", logprobs=0)["choices"][0]["logprobs"]["text_offset"][:2] == [5, 9]


def test_offsets_find_their_place_again_after_half_a_character(site, model):
    half, *_ = model.tokenizer.encode("é")
    ids = [half, *model.tokenizer.encode("a the b")]
    (choice,) = create(site, prompt=ids, echo=True, logprobs=0, max_tokens=0)["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("\ufffda the b", [0, 1, 2, 6, 7])


def test_a_bos_and_a_space_that_the_tokenizer_adds_take_no_room(tmp_path):
    with serving({"pieces": el.models.load(write_checkpoint(tmp_path, tokenizer=sentence_piece))}) as site:
        (choice,) = create(site, prompt="the cat", echo=True, logprobs=0, max_tokens=0)["choices"]
    bos, *tokens = choice["logprobs"]["tokens"]
    assert bos == "<s>" and "".join(tokens) == choice["text"] == "the cat"
    assert choice["logprobs"]["text_offset"] == [0, 0, *accumulate(map(len, tokens[:-1]))]


def test_a_stream_adds_up_to_the_whole(site):
    asked = {"model": "tiny", "prompt": ["The tide", "A"], "max_tokens": 20, "logprobs": 2}
    whole = site.openai.completions.create(**asked)
    *chunks, last = site.lenient_openai.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    for wanted in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == wanted.index]
        assert "".join(choice.text for choice in own) == wanted.text and own[-1].finish_reason == wanted.finish_reason
        for name, column in wanted.logprobs:
            assert [item for choice in own for item in getattr(choice.logprobs, name)] == column
    assert last.choices == [] and last.usage.total_tokens == whole.usage.total_tokens
