"""Looking into a model's engine, and driving it at random."""

import os
from dataclasses import replace
from itertools import count, islice
from random import Random
from typing import NamedTuple

from numpy.testing import assert_array_equal

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._engine import engine as engine_module
from einloom._engine.cache_size import _Budget
from einloom._engine.lookup import PastLookup
from einloom._engine.options import Options
from einloom._engine.runner import StepRunner
from einloom._engine.scheduler import StepLimits
from einloom._engine.stepper import unit_bytes
from einloom._integers import ceil_div
from einloom._ops.paged import PAGE

LONGEST = 320  # of a random request


class Ran(NamedTuple):
    """One step."""

    tokens: list[int]  # of each sequence
    rows: int
    runner: StepRunner


def record_steps(monkeypatch):
    seen, run = [], StepRunner.run

    def recording(self, chunks, *rest):
        seen.append(Ran([len(chunk.ids) for chunk in chunks], sum(chunk.rows for chunk in chunks), self))
        return run(self, chunks, *rest)

    monkeypatch.setattr(StepRunner, "run", recording)
    return seen


def fresh(model, **limits):
    """The same model with an empty cache of its own, and perhaps other limits on a step."""
    other = model._with_params(model._params)
    engine = other._generator.engine
    engine._settings = replace(engine._settings, limits=StepLimits(**limits))
    return other


def held_units(generator):
    """Pages and slots, once the engine has heard of every departure."""
    generator.complete([[5]], Options(max_tokens=1))
    return sum(pool.held for pool in generator.engine._scheduler.cache.pools.values())


def held_pages(model):
    return held_units(model._generator)


def page_tensors(model):
    return model._generator.engine._runner._memory.layers


def assert_same_answer(got, wanted):
    assert got == wanted and got.top_logprobs == wanted.top_logprobs
    assert_array_equal(got.logprobs, wanted.logprobs)


def random_requests(random, how_many, vocab):
    stem = random.choices(range(3, vocab), k=LONGEST)
    return [_random_request(random, stem, vocab) for _ in range(how_many)]


def _random_request(random, stem, vocab):
    """Prompts share their starts and repeat themselves, so that prefixes are reused and drafts are made."""
    length = random.choice([1, 15, 16, 17, 40, 127, 129, random.randint(2, LONGEST - 40)])
    prompt = (stem[: random.randint(0, length)] + random.choices(range(3, vocab), k=5) * length)[:length]
    options = {"max_tokens": random.randint(1, 40), "ignore_eos": True, "logprobs": 2}
    if random.random() < 0.5:
        options |= {"temperature": random.choice([0.3, 1.0]), "seed": random.randrange(99)}
    if random.random() < 0.6:  # which makes it repeat itself, with a surprise now and then
        options["logit_bias"] = {prompt[-1]: random.choice([14, 18, 99])}
    return prompt, options


def run_at_random(generator, requests, random):
    """Requests join and are cancelled between any two steps. Gives a result, or None, for each."""
    engine, arrived, cancelled = generator.engine, [], set()
    coming = (generator.begin(prompt, Options(**options)) for prompt, options in requests)
    while len(arrived) < len(requests) or not all(request.has_ended for request in arrived):
        for request in islice(coming, random.choice([0, 0, 0, 1, 3])):
            request.is_stream = random.random() < 0.3  # and nobody reads it, so it pauses
            arrived.append(request)
            engine.submit(request)
        if (going := [request for request in arrived if not request.has_ended]) and random.random() < 0.02:
            cancelled.add(request := random.choice(going))
            engine.cancel(request)
        if going and random.random() < 0.2:
            random.choice(going).pieces.clear()
        engine._guarded_step()
    return [None if request in cancelled else request.completion() for request in arrived]


def guess_at_random(monkeypatch, answers, random):
    """Lookups give drafts of any length from these answers, which go wrong at any place or not at all."""
    texts = [answer.prompt_tokens + answer.tokens for answer in answers]

    def draft(lookup, most, _):
        known = len(lookup._tokens)
        text = next((text for text in texts if text[:known] == lookup._tokens), [])
        drafts = text[known : known + min(random.choice([0, 0, 1, 4, 17]), most)]
        if drafts and random.random() < 0.6:
            drafts[random.randrange(len(drafts))] = 3
        return drafts

    monkeypatch.setattr(PastLookup, "draft", draft)


def random_limits(random):
    sizes = {name: random.choice([7, 33, 512]) for name in ("prompt_tokens", "prompt_tokens_beside_streams")}
    sizes |= {"sequences": random.choice([3, 64]), "prompt_rows": random.choice([5, 128])}
    return sizes | {"replayed_tokens": random.choice([2, 64])}


def least_cache(model, draft, tokens):
    """The `cache_size` for a sequence of so many tokens."""
    sizes = unit_bytes(model._stepper, draft and draft._stepper)
    return _Budget(sizes, ceil_div(model._architecture.context_length, PAGE)).needed_for(ceil_div(tokens, PAGE))


def check_every_route(source, seed, **options):
    random = Random(seed)
    with CPU.using_threads(1):
        plain = el.models.load(source, speculate=False, **options)
        requests = random_requests(random, 14, plain._architecture.vocab)
        alone = [fresh(plain).generate(prompt, **own) for prompt, own in requests]

    for speculate in (True, source):
        tiny_cache = least_cache(plain, None if speculate is True else plain, PAGE * random.randint(20, 26))
        with CPU.using_threads(random.choice([2, 3, 5])):
            loaded = el.models.load(source, speculate=speculate, cache_size=tiny_cache, **options)
            model = fresh(loaded, **random_limits(random))
            results = run_at_random(model._generator, requests, random)
        finished = [(got, wanted) for got, wanted in zip(results, alone) if got is not None]
        assert len(finished) > 2 and held_pages(model) == 0
        for got, wanted in finished:
            assert_same_answer(got, wanted)
        for wanted in alone[:3]:
            scores = model.score(wanted.prompt_tokens + wanted.tokens)
            assert_array_equal(scores[len(wanted.prompt_tokens) - 1 :], wanted.logprobs)


def interrupt_at_line(number):
    """A tracer that raises at the so-manieth line of the engine's own code within a step."""
    lines, folder = count(), os.path.dirname(engine_module.__file__)

    def on_line(frame, event, _):
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        return on_line if frame.f_code.co_filename.startswith(folder) and _is_in_a_step(frame) else None

    return on_call


def _is_in_a_step(frame):
    while frame := frame.f_back:
        if frame.f_code.co_name == "_guarded_step":
            return True
    return False
