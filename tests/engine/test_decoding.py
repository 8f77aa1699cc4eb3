"""The cache, batches and streams change nothing about the tokens."""

from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._engine import state_memory
from tests.support.checkpoints import CONTEXT, VOCAB, random_ids, reciting_weights, write_checkpoint, write_json
from tests.support.engines import fresh, page_tensors, record_steps
from tests.support.models import tiny_folder, tiny_model
from tests.support.tokenizers import sentence_piece


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def steps(monkeypatch):
    return record_steps(monkeypatch)


def greedy_without_cache(model, prompt, tokens):
    """What the whole-sequence model picks at each position that `tokens` were generated at."""
    return np.asarray(model.logits([prompt + tokens]))[0, len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("length", [1, 2, 16, 128, 511, 512, 513, 1025])
def test_cached_logits_match_uncached_around_the_edges_of_pages_and_chunks(model, length):
    out = fresh(model).generate(random_ids(length), 2, ignore_eos=True, logprobs=VOCAB)
    expected = el.nn.log_softmax(model.logits([out.prompt_tokens + out.tokens]).numpy()[0, -3:-1])
    assert_allclose([[top[token] for token in range(VOCAB)] for top in out.top_logprobs], expected, atol=1e-4)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_cache_grows_by_doubling_and_keeps_its_contents(monkeypatch, shards):
    monkeypatch.setattr(state_memory, "_FIRST_BYTES_ON_THE_HOST", 0)
    model = el.models.load(tiny_folder(), shards=shards)
    tokens = model.generate([5, 6], max_tokens=300, ignore_eos=True).tokens
    assert len(tokens) == 300 and tokens == greedy_without_cache(model, [5, 6], tokens)
    assert page_tensors(model)[0].keys.sizes["page"] == 32


def test_prompts_run_in_chunks_beside_decoding_and_finished_ones_leave(steps):
    model = el.models.load(tiny_folder(), speculate=False)
    model.generate([random_ids(3, seed=1), random_ids(CONTEXT - 2)], max_tokens=5, ignore_eos=True)
    assert [step.tokens for step in steps] == [[3, 509], [1, 512], [1, CONTEXT - 2 - 509 - 512], [1, 1], [1]]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_k": 50, "top_p": 0.9, "seed": 3}])
def test_a_batch_gives_what_each_prompt_gives_alone(model, sampling):
    prompts = [random_ids(600), "a string", [7], [{"role": "user", "content": "hi"}], np.array(random_ids(33, seed=1))]
    options = {"max_tokens": 40, "stop": list("abcdefghij"), **sampling}
    alone = [model.generate(prompt, **options) for prompt in prompts]
    assert len({len(out.tokens) for out in alone}) > 2
    assert model.generate(prompts, **options) == alone
    assert model.generate(prompts[:1], **options) == alone[:1]


def test_more_prompts_than_a_batch_holds_keep_their_order(model):
    prompts = [random_ids(80 - number, seed=number) for number in range(70)]
    assert model.generate(prompts, max_tokens=3) == [model.generate(prompt, max_tokens=3) for prompt in prompts]


def test_a_bad_prompt_in_a_list_is_numbered_before_anything_runs(model, steps):
    with pytest.raises(el.DataError, match="prompt 1: the prompt is empty"):
        model.generate(["a", ""])
    assert steps == []


def test_new_lengths_batch_sizes_and_capacities_compile_nothing(model):
    model.generate([5], max_tokens=2)
    before = el.stats().traces, el.stats().kernels_compiled
    model.generate([random_ids(length) for length in (2, 7, 130, 700)], max_tokens=140, ignore_eos=True)
    assert (el.stats().traces, el.stats().kernels_compiled) == before


def test_the_context_length_ends_an_answer_and_refuses_a_longer_prompt(model):
    for room in (0, 1, 3):
        out = model.generate(random_ids(CONTEXT - room), ignore_eos=True)
        assert (len(out.tokens), out.finish_reason) == (room, "length")
    with pytest.raises(el.DataError, match=f"{CONTEXT + 1} tokens.*context length of {CONTEXT}"):
        model.generate(random_ids(CONTEXT + 1))


def test_every_eos_id_of_the_generation_config_ends_an_answer(tmp_path):
    write_checkpoint(tmp_path, reciting_weights([10, 11, 12, 13], [20, 21, 22, 23, 24]))
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [12, 23]})
    model = el.models.load(tmp_path)
    outs = model.generate([[10], [20], [11]])
    assert [(out.tokens, out.finish_reason) for out in outs] == [([11], "stop"), ([21, 22], "stop"), ([], "stop")]
    assert model.generate([10], max_tokens=3, ignore_eos=True).tokens == [11, 12, 13]


def test_pieces_join_to_the_text_whatever_bytes_the_model_writes(model, tmp_path):
    for each in (model, el.models.load(write_checkpoint(tmp_path, tokenizer=sentence_piece))):
        options = {"max_tokens": 150, "temperature": 2.0, "seed": 0, "ignore_eos": True}
        pieces = list(each.stream("the cat", **options))
        assert len(pieces) > 10 and all(pieces) and "".join(pieces) == each.generate("the cat", **options).text


def test_a_stop_string_may_be_given_bare(model):
    text = model.generate("a", max_tokens=60, ignore_eos=True).text
    stop = text[20:23]
    out = model.generate("a", max_tokens=60, ignore_eos=True, stop=stop)
    assert (out.text, out.finish_reason) == (text[: text.index(stop)], "stop")


def test_stream_takes_one_prompt(model):
    with pytest.raises(el.DataError, match="one prompt"):
        model.stream(["a", "b"])


def test_interleaved_streams_do_not_disturb_each_other(model):
    options = {"max_tokens": 30, "temperature": 1.0, "seed": 0}
    in_turn = list(zip_longest(*(model.stream(prompt, **options) for prompt in ("one", "two")), fillvalue=""))
    assert list(map("".join, zip(*in_turn))) == [model.generate(prompt, **options).text for prompt in ("one", "two")]


def test_threads_get_the_serial_results(model):
    def run(seed):
        return model.generate(random_ids(5 + 20 * seed, seed), max_tokens=20, temperature=seed % 2, seed=seed)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(16))) == [run(seed) for seed in range(16)]
