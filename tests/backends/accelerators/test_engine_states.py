"""The engine's windows and recurrent states on each device, against the CPU."""

from random import Random

import pytest
from numpy.testing import assert_allclose

from einloom._backends.registry import find_device
from einloom._engine.options import Options
from tests.support.engines import guess_at_random
from tests.support.toy_networks import VOCAB, toy_generator

ASK = Options(max_tokens=20, logprobs=0)


@pytest.mark.parametrize(("name", "speculate"), [("mixed", True), ("windowed", "recurrent")])
def test_memory_grows_prefixes_are_reused_and_drafts_are_replayed(device, monkeypatch, name, speculate):
    prompts = [Random(length).choices(range(VOCAB), k=length) for length in (270, 9)]
    wanted = toy_generator(name).complete(prompts, ASK)
    guess_at_random(monkeypatch, wanted, Random(0))
    there = toy_generator(name, speculate, device=find_device(device), shared=False)
    for cached in (0, 256):
        outs = there.complete(prompts, ASK)
        assert outs == wanted and outs[0].cached_tokens == cached
        assert_allclose([out.logprobs for out in outs], [out.logprobs for out in wanted], atol=1e-4)
    assert 0 < there.engine.activity.accepted < there.engine.activity.drafted
