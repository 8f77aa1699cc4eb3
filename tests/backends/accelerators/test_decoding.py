"""A decoding step stays on the device: it is padded to a bucket, replayed, and sampled there."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._backends.residency import Resident
from einloom._engine.buckets import bucket_of
from einloom._engine.options import Options
from einloom._engine.stepper import MOST_TOKENS
from tests.support.checkpoints import random_ids
from tests.support.models import tiny_folder, tiny_model

SETTINGS = [{"temperature": 0.8}, {}, {"temperature": 1.5, "top_k": 5}, {"temperature": 1, "min_p": 0.2, "top_p": 0.9}]


@pytest.fixture
def downloads(monkeypatch):
    """The shape of each tensor that is read from a device."""
    shapes, peek = [], Resident.peek
    monkeypatch.setattr(Resident, "peek", lambda self: shapes.append(self.shape) or peek(self))
    return shapes


def side_by_side(model, settings):
    """Requests with settings of their own, which share steps and end one after another."""
    generator = model._generator
    requests = [
        generator.begin(random_ids(3, seed=seed) * 2, Options(max_tokens=5 + seed, seed=seed, ignore_eos=True, **own))
        for seed, own in enumerate(settings)
    ]
    generator._finish(requests)
    return [request.completion().tokens for request in requests]


def test_there_are_few_buckets_and_they_waste_little():
    buckets = {count: bucket_of(count) for count in range(1, MOST_TOKENS + 1)}
    assert len(set(buckets.values())) < 50 and max(buckets.values()) == MOST_TOKENS
    assert all(count <= bucket < max(count + 8, 1.125 * count) for count, bucket in buckets.items())


def test_each_bucket_is_recorded_once_and_then_a_step_is_one_replay(emulator, downloads):
    model = el.models.load(tiny_folder(), device="cuda:0", speculate=False)

    def decode(sequences):
        prompts = [random_ids(2, seed=seed) for seed in range(sequences)]
        assert model.generate(prompts, 4, ignore_eos=True) == tiny_model().generate(prompts, 4, ignore_eos=True)

    for sequences in (4, 1, 4, 1, 4, 1):
        decode(sequences)
    before, compiled = emulator.calls.copy(), el.stats().kernels_compiled
    downloads.clear()
    for sequences in (3, 1, 4):
        decode(sequences)
    calls, steps = emulator.calls - before, 3 * 4
    assert calls["cuGraphLaunch"] == steps and el.stats().kernels_compiled == compiled
    assert not {"cuLaunchKernel", "gemm_ex", "cuStreamBeginCapture", "cuMemAllocAsync"} & set(calls)
    assert calls["cuStreamSynchronize"] == 2 * steps  # for the record of wrong indices, and for the tokens
    assert set(downloads) == {(1,), (4,)}


@pytest.mark.parametrize("speculate", [False, "draft model"])
def test_sampling_brings_only_tokens_back(cuda, downloads, speculate):
    model = el.models.load(tiny_folder(), device=cuda, speculate=speculate and tiny_folder())
    settings = SETTINGS[:2] if speculate else SETTINGS
    assert side_by_side(model, settings) == side_by_side(tiny_model(), settings)
    assert {len(shape) for shape in downloads} == {1} and max(downloads) <= (24,)


def test_a_request_that_needs_its_logits_brings_only_its_own_row_back(cuda, downloads):
    settings = [{"repetition_penalty": 1.5}, *[{}] * 5]
    model = el.models.load(tiny_folder(), device=cuda, speculate=False)
    assert side_by_side(model, settings) == side_by_side(tiny_model(), settings)
    assert {len(shape) for shape in downloads} == {1} and (tiny_model().logits([[1]]).shape[-1],) in downloads


def test_a_vocabulary_is_reduced_by_many_blocks(cuda):
    def f(x):
        return el.nn.softmax(x), x.argmax(-1)

    x = np.random.default_rng(0).standard_normal((2, 2**15 + 3), np.float32)
    el.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), el.jit(f, device=cuda)(x), f(el.tensor(x)))
