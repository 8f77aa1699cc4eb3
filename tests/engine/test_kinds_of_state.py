"""Windows and recurrent states give the same bits by every route, and those of a whole sequence up to rounding."""

import sys
from functools import cache
from random import Random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._engine import state_memory
from einloom._engine.cache_size import PoolSize
from einloom._engine.kinds import FULL_PAGES, RecurrentSlots
from einloom._engine.lookup import PastLookup
from einloom._engine.options import Options
from einloom._engine.sample_calls import sample_calls
from tests.support.engines import (
    LONGEST,
    assert_same_answer,
    guess_at_random,
    held_units,
    interrupt_at_line,
    random_limits,
    random_requests,
    record_steps,
    run_at_random,
)
from tests.support.toy_networks import TOYS, VOCAB, toy_generator, toy_params

IDS = Random(0).choices(range(VOCAB), k=300)


def generate(generator, prompt, **options):
    return generator.complete([prompt], Options(**options))[0]


@cache
def each_alone(name, shards):
    requests = random_requests(Random(name), 14, VOCAB)
    return requests, [generate(toy_generator(name, shards=shards), prompt, **own) for prompt, own in requests]


def tiny_pools(random):
    def size(kind):
        if isinstance(kind, RecurrentSlots):
            total = random.choice([1, 2, 3, 5, 9])
        else:
            total = random.randint(0, 6) + (LONGEST // 16 if kind == FULL_PAGES else kind.behind + 1)
        return PoolSize(total, total)

    return size


def check_at_random(name, speculate, random, pools, shards=1):
    requests, alone = each_alone(name, shards)
    generator = toy_generator(name, speculate, pools, shards=shards, **random_limits(random))
    results = run_at_random(generator, requests * 2, random)
    finished = [(got, wanted) for got, wanted in zip(results, alone * 2) if got is not None]
    assert len(finished) > 2 and held_units(generator) == 0
    for got, wanted in finished:
        assert_same_answer(got, wanted)
    scores = generator.score(alone[0].prompt_tokens + alone[0].tokens)
    assert_array_equal(scores[len(alone[0].prompt_tokens) - 1 :], alone[0].logprobs)
    return generator, [got for got, _ in finished]


@pytest.mark.parametrize("name", TOYS)
def test_steps_agree_with_the_whole_sequence(name):
    wanted = el.nn.log_softmax(TOYS[name].whole(toy_params(), IDS), axis="vocab").numpy()
    scores = toy_generator(name, prompt_tokens=37).score(IDS)
    assert_allclose(scores, wanted[np.arange(len(IDS) - 1), IDS[1:]], atol=1e-4)


@pytest.mark.parametrize("speculate", [True, *TOYS])
@pytest.mark.parametrize("name", TOYS)
def test_every_route_with_any_draft_model(monkeypatch, name, speculate):
    random = Random(f"{name} {speculate}")
    guess_at_random(monkeypatch, each_alone(name, 1)[1], random)
    check_at_random(name, speculate, random, tiny_pools(random))
    generator, results = check_at_random(name, speculate, random, pools=None)
    activity = generator.engine.activity
    assert any(result.cached_tokens for result in results) and 0 < activity.accepted < activity.drafted


def test_shards_and_memory_that_grows(monkeypatch):
    monkeypatch.setattr(state_memory, "_FIRST_BYTES_ON_THE_HOST", 0)
    generator, _ = check_at_random("mixed", "mixed", Random(0), pools=None, shards=2)
    assert min(generator.engine._runner._memory.capacities.values()) > 1


def test_another_number_of_threads():
    requests, alone = each_alone("mixed", 1)
    with CPU.using_threads(3):
        generator = toy_generator("mixed", True, shared=False)
        for (prompt, options), wanted in zip(requests, alone):
            assert_same_answer(generate(generator, prompt, **options), wanted)


@pytest.mark.parametrize("name", TOYS)
def test_a_draft_model_that_agrees_is_always_accepted_also_after_a_cached_prefix(monkeypatch, name):
    generator, steps = toy_generator(name, name), record_steps(monkeypatch)
    monkeypatch.setattr(PastLookup, "draft", lambda *_: [])
    first = generate(generator, IDS[:70], max_tokens=100, temperature=1.0, seed=0)
    second = generate(generator, [*IDS[:70], *first.tokens, 5], max_tokens=100, temperature=1.0, seed=0)
    own = [step for step in steps if step.runner is generator.engine._runner]
    assert second.cached_tokens == 160 and len(own) < 50
    assert sum(sum(step.tokens) for step in own) == 70 + 99 + 11 + 99  # so nothing was replayed


@pytest.mark.parametrize(
    ("name", "pages", "usage"), [("mixed", 7, 4 / 10), ("windowed", 3, 3 / 20), ("recurrent", 7, 1 / 4)]
)
def test_the_activity_counts_pages_that_hold_something_and_names_the_scarcest_share(name, pages, usage):
    totals = {"page": 99, "page_of_20": 20, "page_of_49": 10, "slot": 6}
    generator = toy_generator(name, pools=lambda kind: PoolSize(totals[kind.axis], 0))
    generator.engine.submit(generator.begin(IDS[:100], Options()))
    generator.engine.step()
    assert (generator.engine.activity.held_pages, generator.engine.activity.usage) == (pages, usage)


def test_ctrl_c_at_any_line_leaves_another_answer_right_or_plainly_lost():
    options = {"max_tokens": 30, "temperature": 1.0, "seed": 0, "logprobs": 0}
    wanted = [generate(toy_generator("mixed"), IDS[:length], **options) for length in (60, 79)]
    generator, lost = toy_generator("mixed", "recurrent"), 0
    for number in range(0, 4000, 67):
        other = generator.begin(IDS[:60], Options(**options))
        generator.engine.submit(other)
        generator.engine.step()
        sys.settrace(interrupt_at_line(number))
        try:
            with pytest.raises(KeyboardInterrupt):
                generate(generator, IDS[:79], **options)
        finally:
            sys.settrace(None)
        generator.engine.run_until(lambda other=other: other.has_ended, [other])
        try:
            other.raise_failure()
            assert_same_answer(other.completion(), wanted[0])
        except el.Error as error:
            lost += "interrupted" in str(error) or pytest.fail(str(error))
        assert_same_answer(generate(generator, IDS[:79], **options), wanted[1])
        assert held_units(generator) == 0
    assert lost < 20


@pytest.mark.parametrize("name", TOYS)
@pytest.mark.parametrize("tokens", [1, 16, 100])
def test_the_calls_that_are_profiled_run_again(name, tokens):
    for _, call in sample_calls(*toy_generator(name).engine._model, tokens, None, b""):
        call.run()
        assert np.isfinite(call.results[0].stored().peek()).all()
