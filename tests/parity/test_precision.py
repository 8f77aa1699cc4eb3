"""Models that multiply in bfloat16."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from einloom._engine.layer_state import LayerPages
from tests.support.checkpoints import VOCAB
from tests.support.engines import page_tensors
from tests.support.families import (
    DECODERS,
    FAMILIES,
    compiled_output,
    distance,
    family_folder,
    inputs_of,
    smooth_folder,
)
from tests.support.training import Steps, examples_of

IDS = np.random.default_rng(0).integers(0, 50, (3, 30))


def load(family="llama", **options):
    return el.models.load(smooth_folder(family), precision="bfloat16", **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_are_float32_and_near_those_of_full_precision(family):
    model, plain, inputs = load(family), el.models.load(smooth_folder(family)), inputs_of(family)
    got, exact = compiled_output(model, inputs), compiled_output(plain, inputs)
    # Each operand is off by about 1/600 of itself, and a few dozen products follow one another.
    assert got.dtype == np.float32 and 1e-4 < distance(got, exact) < 0.03
    assert distance(got, model.apply(model.params, inputs)) < 0.03
    assert distance(compiled_output(load(family, shards=2), inputs), exact) < 0.03


def test_the_weights_stay_as_they_are_stored_and_new_ones_count():
    model, plain = load(), el.models.load(family_folder("llama"))
    before = model.logits(IDS)
    for name, weight in plain.params.items():
        assert weight.dtype == model.params[name].dtype == np.float32 and np.array_equal(weight, model.params[name])
    halved = {name: weight / 2 for name, weight in model.params.items()}
    assert distance(model.with_params(halved).logits(IDS), plain.with_params(halved).logits(IDS)) < 0.03
    assert np.array_equal(model.logits(IDS), before)


@pytest.mark.parametrize(
    ("family", "options", "cache"),
    [
        *[(family, {"precision": "bfloat16"}, "bfloat16") for family in DECODERS],
        ("llama", {"quantize": "q8_0"}, "float16"),
        ("llama", {"quantize": "q8_0", "precision": "bfloat16"}, "bfloat16"),
    ],
)
def test_decoding_from_a_16_bit_cache_follows_the_whole_sequence(family, options, cache):
    model = el.models.load(smooth_folder(family), **options)
    out = model.generate(IDS[0, :28], 3, ignore_eos=True, logprobs=VOCAB)
    assert {layer.keys.dtype.name for layer in page_tensors(model) if isinstance(layer, LayerPages)} == {cache}
    steps = np.array([[top[token] for token in range(VOCAB)] for top in out.top_logprobs])
    whole = model.logits([out.prompt_tokens + out.tokens[:2]]).numpy()[0, -3:]
    assert distance(*(logits - logits.mean(1, keepdims=True) for logits in (steps, whole))) < 0.03


def test_gradients_are_float32_and_come_from_rounded_products():
    model, plain = load(), el.models.load(family_folder("llama"))
    got, exact = (el.jit(el.grad(own.loss))(own.params, IDS) for own in (model, plain))
    for name, gradient in got.items():
        assert gradient.dtype == np.float32 and distance(gradient, exact[name]) < 0.05, name
        assert distance(gradient.astype("bfloat16").astype("float32"), gradient) > 0
    program = str(el.trace(el.grad(model.loss), model.params, IDS))
    assert program.count("contract(") == program.count("precision=bfloat16") > 0


@pytest.mark.parametrize("full", [False, True])
def test_training_keeps_updates_that_bfloat16_would_round_away(full):
    def changes(model):
        steps = Steps(model, lr=1e-3, full=full, lora_rank=4, lora_alpha=8)
        losses = [steps.take(examples_of(IDS))["loss"] for _ in range(3)]
        return losses, np.concatenate([change.ravel() for change in steps.descent().values()])

    (losses, got), (exact_losses, exact) = changes(load()), changes(el.models.load(family_folder("llama")))
    assert_allclose(losses, exact_losses, rtol=0.01)
    assert 0 < distance(got, exact) < 0.05
