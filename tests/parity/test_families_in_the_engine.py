"""Families with windows, recurrent layers and experts keep the engine's promises."""

from functools import cache
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._engine.options import Options
from tests.support.checkpoints import VOCAB, random_ids
from tests.support.engines import (
    assert_same_answer,
    check_every_route,
    fresh,
    guess_at_random,
    held_pages,
    least_cache,
    random_requests,
    run_at_random,
)
from tests.support.families import peer_of, peer_output, write_family
from tests.support.ranks import script, succeed

peft = pytest.importorskip("peft")

FAMILIES = ["gemma3", "gemma4", "qwen3_5", "lfm2", "gpt_oss", "mistral"]
CONTEXT = 400
ASK = {"max_tokens": 40, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def of(family):
        yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4}
        changes = {"rope_parameters": yarn} if family == "gpt_oss" else {}
        return write_family(tmp_path_factory.mktemp(family), family, max_position_embeddings=CONTEXT, **changes)

    return of


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_in_the_least_cache_are_those_of_transformers(source, family):
    ids, size = random_ids(CONTEXT), least_cache(el.models.load(source(family)), None, CONTEXT)
    wanted = peer_output(peer_of(source(family)), [ids])[0].log_softmax(-1).numpy()
    scores = el.models.load(source(family), cache_size=size).score(ids)
    assert_allclose(scores, wanted[np.arange(CONTEXT - 1), ids[1:]], atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"shards": 2}, {"quantize": "q8_0"}], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_route(source, family, options):
    check_every_route(source(family), f"{family} {options}", **options)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_every_route_in_bfloat16(source, family):
    check_every_route(source(family), family, precision="bfloat16")


@pytest.mark.parametrize(
    ("family", "draft"), [("qwen3_5", "gemma3"), ("gemma3", "lfm2"), ("lfm2", "qwen3_5"), ("llama", "qwen3_5")]
)
def test_a_draft_model_of_another_kind_beside_lookups_and_grammars(source, monkeypatch, family, draft):
    random, plain = Random(family), el.models.load(source(family), speculate=False)
    requests = random_requests(random, 8, VOCAB)
    dictated = {"regex": "([a-c]{2} is what the loom weaves, ){3}", "max_tokens": 40, "logprobs": 1}
    requests += [(prompt, dictated) for prompt, _ in requests[:3]]
    alone = [fresh(plain).generate(prompt, **own) for prompt, own in requests]
    guess_at_random(monkeypatch, alone, random)
    model = el.models.load(source(family), speculate=source(draft))
    for got, wanted in zip(run_at_random(model._generator, requests * 2, random), alone * 2):
        if got is not None:
            assert_same_answer(got, wanted)
    activity = model._generator.engine.activity
    assert 0 < activity.accepted < activity.drafted and held_pages(model) == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_repeated_prompt_and_the_next_turn_are_cached(source, family):
    model, prompt = el.models.load(source(family)), random_ids(100)
    first = model.generate(prompt, **ASK)
    later = [prompt, [*prompt, *first.tokens, 5], [*prompt, 5, 6]]
    assert [model.generate(own, 1).cached_tokens for own in later] == [96, 128, 96]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_an_adapter_shares_batches_but_no_state(source, tmp_path, family):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(peer_of(source(family)), config).save_pretrained(tmp_path)
    model, prompt = el.models.load(source(family)), random_ids(100)
    wanted = [each.generate(prompt, **ASK) for each in (fresh(model), el.models.load(source(family), adapter=tmp_path))]
    generators = [each._generator for each in (model, model.with_adapter(tmp_path))]
    assert wanted[0].logprobs[0] != wanted[1].logprobs[0]
    for cached in (0, 96):
        requests = [generator.begin(prompt, Options(**ASK)) for generator in generators]
        generators[0]._finish(requests)
        for request, own in zip(requests, wanted):
            assert_same_answer(request.completion(), own)
            assert request.reused == cached


@pytest.mark.parametrize(("family", "draft"), [("qwen3_5", "gemma3"), ("gemma3", "lfm2")])
def test_ranks_stay_in_step_when_only_one_drops_a_stream(source, family, draft):
    program = script(f"""
        from numpy.testing import assert_array_equal

        folder, long = {str(source(family))!r}, dict(max_tokens=40, ignore_eos=True)
        model = el.models.load(folder, shards=2, speculate={str(source(draft))!r}, cache_size=400_000)
        whole = el.models.load(folder)
        letters = dict(max_tokens=40, regex="[a-z]{{99}}")  # so that each token is a piece of text
        streams = [model.stream(prompt * 30, **letters) for prompt in "abc"]
        texts = [next(stream) + next(stream) for stream in streams]
        if rank:
            streams.pop()
        prompts = ["c" * 31, "d" * 50, "e", "d" * 50 + "e"]
        assert model.generate(prompts, **long) == whole.generate(prompts, **long)
        assert texts[0] + "".join(streams[0]) == whole.generate("a" * 30, **letters).text
        out = model.generate("c" * 40, logprobs=0, **long)
        assert_array_equal(model.score(out.prompt_tokens + out.tokens)[-40:], out.logprobs)
    """)
    succeed(program, program)
