"""What the cache keeps, how large it is, and what happens when it is full."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einloom as el
from einloom._engine.sampling import Sampler
from tests.support.checkpoints import CONTEXT, random_ids, write_checkpoint
from tests.support.engines import assert_same_answer, fresh, held_pages, page_tensors, record_steps
from tests.support.models import tiny_folder, tiny_model

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4
LONG = {"max_tokens": 500, "ignore_eos": True}


def test_a_prefix_is_reused_across_calls_and_also_that_of_an_answer(monkeypatch):
    model, prompt = fresh(tiny_model()), random_ids(100)
    first = model.generate(prompt, 40, ignore_eos=True)
    steps = record_steps(monkeypatch)
    second = model.generate([*prompt, *first.tokens, 5], 1)
    assert (first.cached_tokens, second.cached_tokens, steps[0].tokens) == (0, 128, [13])
    assert model.generate([9, *prompt[1:]], 1).cached_tokens == 0


def test_other_weights_reuse_nothing():
    model, prompt, name = fresh(tiny_model()), random_ids(100), "model.layers.0.self_attn.v_proj.weight"
    before = model.generate(prompt, 5, logprobs=0)
    other = model.with_params(model.params | {name: model.params[name] * -1}).generate(prompt, 5, logprobs=0)
    assert other.cached_tokens == 0 and other.logprobs[0] != before.logprobs[0]
    assert_same_answer(model.generate(prompt, 5, logprobs=0), before)


@pytest.mark.parametrize(
    ("options", "limit"), [({"cache_size": 70 * TOKEN_BYTES}, "cache_size's"), ({"context": 64}, "chosen")], ids=str
)
def test_a_smaller_limit_refuses_a_prompt_and_ends_an_answer(options, limit):
    model = el.models.load(tiny_folder(), **options)
    outs = model.generate([random_ids(length, seed=length) for length in (3, 40, 63, 64)], **LONG)
    assert [(len(out.tokens), out.finish_reason) for out in outs] == [(n, "length") for n in (61, 24, 1, 0)]
    assert outs[0].tokens == tiny_model().generate(outs[0].prompt_tokens, 61, ignore_eos=True).tokens
    for call in (model.generate, model.stream, model.score):
        with pytest.raises(el.DataError, match=f"65 tokens.*{limit} context length of 64"):
            call(random_ids(65))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_size": 100}, "cache_size is in bytes.*8,192 for each 16 tokens"),
        ({"cache_size": "2GB"}, "cache_size must be an integer"),
        ({"context": 0}, "context must be an integer, 1 or more"),
        ({"context": CONTEXT + 1}, "made for 1,200 tokens"),
        ({"speculate": None}, "speculate must be True, False or"),
        ({"speculate": "off"}, "speculate must be True, False or"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(el.Error, match=message):
        el.models.load(tiny_folder(), **options)


@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's /proc")
@pytest.mark.parametrize("shards", [1, 2])
def test_memory_is_touched_only_as_it_is_used(tmp_path, shards):
    def resident():
        with open("/proc/self/statm") as counts:
            return int(counts.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    model = el.models.load(write_checkpoint(tmp_path), shards=shards, cache_size=1 << 40)
    fresh(model).generate([5], 2)
    before = resident()
    model.generate(random_ids(100), 20)
    assert resident() - before < 100 << 20


def test_a_dropped_stream_frees_its_pages_and_stops_costing_steps(monkeypatch):
    model = fresh(tiny_model())
    stream = model.stream(random_ids(100), **LONG)
    next(stream)
    assert held_pages(model) == 7
    del stream
    steps = record_steps(monkeypatch)
    assert held_pages(model) == 0 and [step.tokens for step in steps] == [[1]]


def test_a_stream_that_nobody_reads_pauses_and_makes_way(monkeypatch):
    model, prompt = el.models.load(tiny_folder(), cache_size=320 * TOKEN_BYTES), random_ids(100)
    stream = model.stream(prompt, 150, ignore_eos=True)
    first, steps = next(stream), record_steps(monkeypatch)
    assert len(model.generate([5], **LONG).tokens) == 319
    assert 10 < sum(len(step.tokens) == 2 for step in steps) < 60
    assert first + "".join(stream) == tiny_model().generate(prompt, 150, ignore_eos=True).text


def test_slow_readers_in_a_tight_cache_do_not_compute_their_prompts_for_every_token(monkeypatch):
    model, steps = el.models.load(tiny_folder(), cache_size=400 * TOKEN_BYTES), record_steps(monkeypatch)
    for _ in zip(*(model.stream(random_ids(300, seed), 90, ignore_eos=True) for seed in range(2))):
        model.generate([5], 2)
    assert sum(sum(step.tokens) for step in steps) < 12 * 390


def test_a_long_list_leaves_room_for_another_caller(monkeypatch):
    model, steps, started = fresh(tiny_model()), record_steps(monkeypatch), threading.Event()
    monkeypatch.setattr(Sampler, "pick", lambda *given, pick=Sampler.pick: started.set() or pick(*given))
    with ThreadPoolExecutor(1) as pool:
        listed = pool.submit(model.generate, [[5]] * 100, 150, ignore_eos=True)
        started.wait()
        model.generate([6] * 7, 1)
        assert len(listed.result()) == 100
    assert next(len(step.tokens) for step in steps if step.tokens[-1] == 7 and step.rows < sum(step.tokens)) == 49


def test_requests_with_nothing_to_run_do_not_pile_up():
    model = fresh(tiny_model())
    model.generate([[5]] * 3, 0)
    assert not model._generator.engine._arrivals


def test_the_cache_starts_small_where_addresses_are_limited(monkeypatch):
    resource = pytest.importorskip("resource")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1 << 40, 1 << 40))
    model = fresh(tiny_model())
    model.generate([5], 1)
    assert page_tensors(model)[0].keys.sizes["page"] == 16


def test_scoring_holds_few_logits_at_once(monkeypatch):
    steps, ids = record_steps(monkeypatch), random_ids(CONTEXT)
    scores = tiny_model().score(np.array(ids))
    assert max(step.rows for step in steps) == 128 and scores.dtype == np.float32
    table = el.nn.log_softmax(tiny_model().logits([ids]).numpy()[0]).numpy()
    np.testing.assert_allclose(scores, table[np.arange(CONTEXT - 1), ids[1:]], atol=1e-4)


def test_what_score_takes():
    assert tiny_model().score([5]).shape == (0,)
    for ids, message in (([], "empty"), ("a text", "list of token ids"), ([[5, 6]], "one list"), ([5, 9999], "range")):
        with pytest.raises(el.Error, match=message):
            tiny_model().score(ids)


def test_the_cache_goes_with_the_model():
    gc.disable()
    try:
        model = el.models.load(tiny_folder(), speculate=tiny_folder())
        model.generate(random_ids(40), 20)
        next(model.stream([5], **LONG))
        engine = weakref.ref(model._generator.engine)
        del model
        assert engine() is None
    finally:
        gc.enable()
