"""Attention over pages on each device, against the reference. On CUDA, each of its kernels."""

import numpy as np
import pytest

import einloom as el
from einloom._ops.paged import PAGE
from tests.support.compiled import assert_close, assert_same_bits
from tests.support.pages import paged_attention, random_pages

RNG = np.random.default_rng(0)
LENGTHS = [300, 1, 128, 129, 45]
DECODING = [(owner, length - 1) for owner, length in enumerate(LENGTHS)]
# Two tokens that decode, a chunk that crosses two windows of 64 tokens and leaves a stub, and a prompt from its start.
MIXED = [(2, 127), (3, 128), *((0, position) for position in range(170, 300)), *((4, p) for p in range(21))]


def attention_on(device, heads, group, dim, dtype, sinks=False, magnitude=1, **options):
    """From (owner, position) pairs to the device's result and the reference's."""
    pages = random_pages(RNG, LENGTHS, heads, dim, dtype)
    queries = magnitude * RNG.standard_normal((len(LENGTHS), max(LENGTHS), heads, group, dim), np.float32)
    sinks = [RNG.standard_normal((heads, group), np.float32)] if sinks else []
    f = el.jit(lambda *given: paged_attention(*given, *sinks, **options), dynamic={"seq": 2000}, device=device)

    def attend(pairs):
        owners, positions = np.array(pairs).T
        q = el.tensor(queries[owners, positions], ("seq", "heads", "group", "dim"))
        operands = q, *pages, el.tensor(owners, "seq"), el.tensor(positions + 1, "seq")
        return f(*operands).numpy(), paged_attention(*operands, *sinks, **options).numpy()

    return attend


@pytest.mark.parametrize(
    ("heads", "group", "dim", "dtype", "options"),
    [
        (2, 1, 64, "float16", {}),
        (1, 2, 48, "bfloat16", {"window": 40, "softcap": 1.5, "sinks": True}),
        (1, 1, 256, "float16", {"window": 130, "scale": 1 / 16}),
        (1, 10, 7, "float32", {"window": 3, "sinks": True}),
        (1, 1, 132, "float32", {"scale": 0.1}),
    ],
)
def test_decoding_and_prefill_in_one_step(device, heads, group, dim, dtype, options):
    attend = attention_on(device, heads, group, dim, dtype, **options)
    for pairs in (DECODING, MIXED):
        assert_close(*attend(pairs), 1e-5)


@pytest.mark.parametrize("magnitude", [1e-12, 1e12])
def test_queries_outside_the_range_of_float16_lose_nothing(device, magnitude):
    attend = attention_on(device, 1, 1, 16, "float16", magnitude=magnitude, scale=0.5 / magnitude)
    assert_close(*attend([(4, position) for position in range(16)]), 1e-5)


def test_a_lone_token_has_the_same_bits_whether_its_keys_are_split_or_not(cuda):
    attend = attention_on(cuda, 2, 2, 8, "float16", sinks=True)
    crowd = [(1, 0)] * 512 + DECODING
    (few, _), (many, wanted) = attend(DECODING), attend(crowd)
    assert_close(many, wanted, 1e-5)
    assert_same_bits(many[512:], few)


@pytest.mark.parametrize("tokens", [2, 40])
def test_no_index_leads_outside_the_operands(cuda, tokens):
    keys, values = RNG.standard_normal((2, 3, 1, PAGE, PAGE)).astype(np.float16)
    q, wild = RNG.standard_normal((tokens, 1, 2, PAGE), np.float32), np.resize([-(2**40), 2**40], tokens)
    limits = np.concatenate([wild[:2], np.arange(tokens - 2)])
    owners = np.where(np.arange(tokens) < 2, wild, 99)
    got = el.jit(paged_attention, device=cuda)(q, keys, values, np.array([[-5, 9], [7, 1]]), owners, limits)
    tame = np.array([[0, 2], [2, 1]]), owners.clip(0, 1), limits.clip(0, 2 * PAGE)
    assert_close(got, paged_attention(q, keys, values, *tame), 1e-5)


def test_pages_that_start_at_an_odd_address(device):
    flat = RNG.standard_normal(1 + 2 * PAGE * PAGE).astype(np.float16)
    q, others = RNG.standard_normal((20, 1, 1, PAGE), np.float32), (np.array([[1, 0]]), np.zeros(20, int))

    def f(flat, limits):
        pages = flat[1:].reshape(2, 1, PAGE, PAGE)
        return paged_attention(q, pages, pages, *others, limits)

    limits = np.array([30, *range(1, 20)])
    assert_close(el.jit(f, device=device)(flat, limits), f(el.tensor(flat), limits), 1e-5)


def test_one_stream_fills_a_gpu_and_prefill_in_16_bits_uses_tensor_cores_where_there_are_some(emulator, monkeypatch):
    from einloom._backends.cuda.kernels import paged
    from einloom._backends.cuda.runtime.driver import cubin

    launched, launch = [], paged.launch
    monkeypatch.setattr(paged, "launch", lambda *given: launched.append(given) or launch(*given))
    for tokens in (1, 512):
        shapes = (tokens, 8, 4, 128), (300, 8, 128, PAGE), (300, 8, PAGE, 128), (1, 256), (tokens,), (tokens,)
        specs = map(el.spec, ["float32", "bfloat16", "bfloat16", "int64", "int64", "int64"], shapes)
        el.compile(el.trace(paged_attention, *specs), "cuda:0")
    (_, blocks, _), _, (tiles, _, _), _ = launched
    assert blocks == 8 * 4096 // 128
    assert "attend_in_tiles(Paged" in tiles.text and cubin(tiles.text, 75)
