"""A token's logits depend on the tokens before it and on nothing else."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from random import Random

import pytest
from numpy.testing import assert_array_equal

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._engine.options import Options
from einloom._storage.block_table import FORMATS
from tests.support.checkpoints import VOCAB, random_ids, write_checkpoint
from tests.support.engines import assert_same_answer, fresh, held_pages
from tests.support.quantised import write_model_in_blocks

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
LONGEST = 320


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def of(held_as):
        folder = tmp_path_factory.mktemp(held_as)
        if held_as in FORMATS:
            return write_model_in_blocks(folder, held_as, **SIZES)
        return write_checkpoint(folder, **SIZES)

    return of


def random_request(random, stem):
    """Prompts share their starts and repeat themselves, so that prefixes are reused and drafts are made."""
    length = random.choice([1, 15, 16, 17, 40, 127, 129, random.randint(2, LONGEST - 40)])
    prompt = (stem[: random.randint(0, length)] + random.choices(range(3, VOCAB), k=5) * length)[:length]
    options = {"max_tokens": random.randint(1, 40), "ignore_eos": True, "logprobs": 2}
    if random.random() < 0.5:
        options |= {"temperature": random.choice([0.3, 1.0]), "seed": random.randrange(99)}
    if random.random() < 0.6:  # which makes it repeat itself, with a surprise now and then
        options["logit_bias"] = {prompt[-1]: random.choice([14, 18, 99])}
    return prompt, options


def run_at_random(model, requests, random):
    """Requests join and are cancelled between any two steps. Gives a result, or None, for each."""
    generator = model._generator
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


def check_every_route(source, seed, **options):
    random = Random(seed)
    stem = random.choices(range(3, VOCAB), k=LONGEST)
    requests = [random_request(random, stem) for _ in range(14)]
    with CPU.using_threads(1):
        plain = el.models.load(source, speculate=False, **options)
        alone = [fresh(plain).generate(prompt, **own) for prompt, own in requests]

    for speculate in (True, source):
        tiny_cache = plain._stepper.page_bytes * (1 if speculate is True else 2) * random.randint(20, 26)
        with CPU.using_threads(random.choice([2, 3, 5])):
            loaded = el.models.load(source, speculate=speculate, cache_size=tiny_cache, **options)
            sizes = {name: random.choice([7, 33, 512]) for name in ("prompt_tokens", "prompt_tokens_beside_streams")}
            model = fresh(loaded, sequences=random.choice([3, 64]), prompt_rows=random.choice([5, 128]), **sizes)
            results = run_at_random(model, requests, random)
        finished = [(got, wanted) for got, wanted in zip(results, alone) if got is not None]
        assert len(finished) > 2 and held_pages(model) == 0
        for got, wanted in finished:
            assert_same_answer(got, wanted)
        for wanted in alone[:3]:
            scores = model.score(wanted.prompt_tokens + wanted.tokens)
            assert_array_equal(scores[len(wanted.prompt_tokens) - 1 :], wanted.logprobs)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_floats(source, precision, seed):
    check_every_route(source("floats"), f"{precision} {seed}", precision=precision)


@pytest.mark.parametrize("format_", FORMATS)
def test_each_block_format(source, format_):
    check_every_route(source(format_), format_)


@pytest.mark.parametrize("cpu", ["haswell", "x86-64", "znver4"])
@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"quantize": "q4_k_m"}], ids=str)
def test_other_cpus(source, monkeypatch, cpu, options):
    monkeypatch.setenv("EINLOOM_CPU", cpu)
    try:
        CPU.describe()
    except el.DeviceError as error:
        pytest.skip(str(error))
    check_every_route(source("floats"), cpu, **options)


@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16"}, {"quantize": "q8_0"}], ids=str)
def test_whole_sequences_ignore_their_length_and_their_batch(source, options):
    model, rows = el.models.load(source("floats"), **options), [random_ids(300, seed) for seed in range(2)]
    wanted = model.logits(rows).numpy()[1]
    for length in (1, 3, 17, 130, 145):
        assert_array_equal(model.logits([rows[1][:length]]).numpy()[0], wanted[:length])


def test_shards(source):
    check_every_route(source("floats"), "shards", shards=3)


def test_threads_that_generate_stream_and_score_in_a_tiny_cache(source):
    random, plain = Random(0), el.models.load(source("floats"), speculate=False)
    model = el.models.load(source("floats"), cache_size=22 * plain._stepper.page_bytes)
    stem = random.choices(range(3, VOCAB), k=LONGEST)

    def use(model, request):
        prompt, options = request
        next(model.stream(prompt, **options), None)
        out = model.generate(prompt, **options)
        return out, "".join(model.stream(prompt, **options)), model.score(prompt + out.tokens)

    requests = [random_request(random, stem) for _ in range(24)]
    with ThreadPoolExecutor(8) as pool:
        for request, (out, text, scores) in zip(requests, pool.map(lambda request: use(model, request), requests)):
            wanted, _, wanted_scores = use(plain, request)
            assert_same_answer(out, wanted)
            assert text == wanted.text
            assert_array_equal(scores, wanted_scores)
    assert held_pages(model) == 0
