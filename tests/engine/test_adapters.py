"""Several adapters on one model, in one batch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

import einloom as el
from einloom._engine.options import Options
from tests.support.adapters import HEAD, PREFIX, RELEASED, noise, write_files, write_lora
from tests.support.checkpoints import VOCAB, random_ids
from tests.support.engines import assert_same_answer, fresh, record_steps
from tests.support.models import tiny_folder, tiny_model
from tests.support.slow import slow_but

ASK = {"max_tokens": 12, "ignore_eos": True, "logprobs": 1}
PROMPT = random_ids(40)


def write_wide_lora(folder):
    """Of another rank than `write_lora`'s, and on the tables at both ends too."""
    shapes = {f"model.layers.{block}.mlp.down_proj": (64, 96) for block in range(2)}
    shapes |= {f"model.layers.{block}.self_attn.{name}_proj": (64, 64) for block in range(2) for name in "qo"}
    tensors = {
        "model.embed_tokens.lora_embedding_A": noise(20, VOCAB),
        "model.embed_tokens.lora_embedding_B": noise(64, 20),
    }
    for seed, (name, (outputs, inputs)) in enumerate((shapes | {"lm_head": (VOCAB, 64)}).items()):
        tensors |= {f"{name}.lora_A.weight": noise(20, inputs, seed=seed), f"{name}.lora_B.weight": noise(outputs, 20)}
    targets = ["down_proj", "q_proj", "o_proj", "lm_head", "embed_tokens"]
    write_files(
        folder, {"adapter_config.json": {"peft_type": "LORA", "r": 20, "lora_alpha": 3, "target_modules": targets}}
    )
    save_file({PREFIX + name: tensor for name, tensor in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def together(models, prompt):
    requests = [model._generator.begin(prompt, Options(**ASK)) for model in models]
    models[0]._generator._finish(requests)
    return [request.completion() for request in requests]


def assert_follows_the_whole_sequence(model, out, tolerance=1e-4):
    table = el.nn.log_softmax(model.logits([out.prompt_tokens + out.tokens]).numpy()[0, -len(out.tokens) - 1 : -1])
    assert_allclose(out.logprobs, table.numpy()[np.arange(len(out.tokens)), out.tokens], atol=tolerance)


@pytest.mark.parametrize(
    "options", slow_but([{}, {"quantize": "q8_0"}, {"precision": "bfloat16"}, {"shards": 3}], {}), ids=str
)
def test_each_gets_in_a_shared_batch_the_bits_that_it_gets_alone(tmp_path, monkeypatch, options):
    folders = [None, write_lora(tmp_path / "narrow"), write_wide_lora(tmp_path / "wide")]
    loaded = [el.models.load(tiny_folder(), adapter=folder, **options) for folder in folders]
    alone = [model.generate(PROMPT, **ASK) for model in loaded]
    assert len({out.logprobs[0] for out in alone}) == 3
    for model, out in zip(loaded, alone):
        assert_follows_the_whole_sequence(model, out, 1e-4 if set(options) <= {"shards"} else 0.15)

    base, steps = fresh(loaded[0]), record_steps(monkeypatch)
    models = [base, *map(base.with_adapter, folders[1:])]
    for cached in (0, 32):
        for got, wanted in zip(together(models, PROMPT), alone):
            assert_same_answer(got, wanted)
            assert got.cached_tokens == cached
    assert steps[0].tokens == [40, 40, 40]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_each_family(family):
    base = el.models.load(RELEASED / family / "base")
    model = base.with_adapter(RELEASED / family / "adapter")
    out = model.generate([5, 6, 7], **ASK)
    assert_follows_the_whole_sequence(model, out)
    loaded = el.models.load(RELEASED / family / "base", adapter=RELEASED / family / "adapter")
    assert_same_answer(loaded.generate([5, 6, 7], **ASK), out)


def test_an_adapter_that_is_not_finite_fails_alone(tmp_path):
    base = fresh(tiny_model())
    good = base.with_adapter(write_lora(tmp_path / "good"))
    bad = base.with_adapter(write_lora(tmp_path / "bad", lora_alpha=1e38))
    wanted = good.generate(PROMPT, **ASK)
    base._generator.engine.submit(failing := bad._generator.begin(PROMPT, Options(**ASK)))
    assert_same_answer(good.generate(PROMPT, **ASK), wanted)
    with pytest.raises(el.Error, match="not finite"):
        failing.raise_failure()


def test_one_that_replaces_weights_has_its_own_cache_and_one_with_a_template_uses_it(tmp_path):
    base, files = fresh(tiny_model()), {"chat_template.jinja": "{{ messages[0].content }}!"}
    folder = write_lora(tmp_path, files, {HEAD: noise(VOCAB, 64)}, modules_to_save=["lm_head"])
    model, chat = base.with_adapter(folder), [{"role": "user", "content": "Hi"}]
    assert model._generator.engine is not base._generator.engine
    assert_same_answer(model.generate(chat, **ASK), el.models.load(tiny_folder(), adapter=folder).generate(chat, **ASK))
    assert model.encode_prompt(chat) == model.encode_prompt("Hi!") != base.encode_prompt(chat)
    with pytest.raises(el.Error, match="has an adapter already"):
        model.with_adapter(folder)


def test_a_dropped_adapter_leaves_the_stack_and_a_like_one_compiles_nothing(tmp_path):
    base, folder = fresh(tiny_model()), write_lora(tmp_path)
    base.with_adapter(folder).generate(PROMPT, 2)
    before, kept = el.stats().traces, [base.with_adapter(folder) for _ in range(2)]
    together(kept, PROMPT)
    assert el.stats().traces == before and base._generator.engine._adapters._stack.extents == {"adapter": 2}


def test_adapters_share_the_tokenizer_and_only_the_latest_stay_stacked(tmp_path):
    base, folder = fresh(tiny_model()), write_lora(tmp_path)
    models, shelf = [base.with_adapter(folder) for _ in range(11)], base._generator.engine._adapters
    assert all(model.tokenizer is base.tokenizer for model in models)
    assert len({tuple(model.generate(PROMPT, 3).tokens) for model in models}) == 1
    assert shelf._stack.extents == {"adapter": 8}
    assert len({tuple(out.tokens) for out in together(models, PROMPT)}) == 1
    del models
    base.generate(PROMPT, 1)
    assert shelf._stack is None
