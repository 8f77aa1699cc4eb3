"""Each family generates on each device as on the CPU, and so does a real model at each precision."""

import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.checkpoints import SMOL, random_ids
from tests.support.families import DECODERS, distance, family_folder
from tests.support.models import smol_model

# Between them they have experts, recurrent states, windows and sinks. Without a GPU, each family takes long to compile.
ALWAYS = "qwen3_5_moe", "gpt_oss"


@pytest.mark.parametrize("family", DECODERS)
def test_a_batch_that_is_padded_to_its_bucket(request, device, family):
    if not (request.config.getoption("--hardware") or (family in ALWAYS and device != "mlx")):
        pytest.skip("takes too long without a GPU")
    prompts = [random_ids(length, seed=length) for length in (19, 2, 1)]
    there, here = (el.models.load(family_folder(family), device=name, speculate=False) for name in (device, "cpu"))
    got, wanted = (model.generate(prompts, 3, ignore_eos=True, logprobs=0) for model in (there, here))
    assert got == wanted
    assert_allclose([out.logprobs for out in got], [out.logprobs for out in wanted], atol=1e-4)


@pytest.mark.parametrize("held", [{"precision": "bfloat16"}, {"quantize": "q8_0"}, {"quantize": "q4_k_m"}], ids=str)
def test_a_real_model_is_as_near_to_float32_as_on_the_cpu(request, device, held):
    """Its roundings part ways with the CPU's, so the two are not compared with each other."""
    if not request.config.getoption("--hardware"):
        pytest.skip("takes too long without a GPU")
    text = "The loom holds the warp under tension while the weft goes over and under it. " * 12
    ids = smol_model().tokenizer.encode(text)
    exact = smol_model().score(ids)
    there, here = (el.models.load(SMOL, device=name, **held) for name in (device, "cpu"))
    assert distance(there.score(ids), exact) < 2 * distance(here.score(ids), exact)
    assert "Paris" in there.generate([{"role": "user", "content": "What is the capital of France?"}], 12).text
