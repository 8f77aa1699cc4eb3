"""A token's logits depend on the tokens before it and on nothing else."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from random import Random

import pytest
from numpy.testing import assert_array_equal

import einloom as el
from einloom._storage.block_table import FORMATS
from tests.support.checkpoints import VOCAB, random_ids, write_checkpoint
from tests.support.cpus import compile_for
from tests.support.engines import assert_same_answer, check_every_route, held_pages, random_requests
from tests.support.quantised import write_model_in_blocks
from tests.support.slow import slow_but

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def of(held_as):
        folder = tmp_path_factory.mktemp(held_as)
        if held_as in FORMATS:
            return write_model_in_blocks(folder, held_as, **SIZES)
        return write_checkpoint(folder, **SIZES)

    return of


@pytest.mark.parametrize("seed", slow_but(range(3), 0))
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_floats(source, precision, seed):
    check_every_route(source("floats"), f"{precision} {seed}", precision=precision)


@pytest.mark.parametrize("format_", slow_but(FORMATS, "q4_0", "q4_k"))
def test_each_block_format(source, format_):
    check_every_route(source(format_), format_)


@pytest.mark.parametrize("cpu", slow_but(["haswell", "x86-64", "znver4"], "haswell"))
@pytest.mark.parametrize("options", [{"precision": "bfloat16"}, {"quantize": "q4_k_m"}], ids=str)
def test_other_cpus(source, monkeypatch, cpu, options):
    compile_for(cpu, monkeypatch)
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

    def use(model, request):
        prompt, options = request
        next(model.stream(prompt, **options), None)
        out = model.generate(prompt, **options)
        return out, "".join(model.stream(prompt, **options)), model.score(prompt + out.tokens)

    requests = random_requests(random, 24, VOCAB)
    with ThreadPoolExecutor(8) as pool:
        for request, (out, text, scores) in zip(requests, pool.map(lambda request: use(model, request), requests)):
            wanted, _, wanted_scores = use(plain, request)
            assert_same_answer(out, wanted)
            assert text == wanted.text
            assert_array_equal(scores, wanted_scores)
    assert held_pages(model) == 0
