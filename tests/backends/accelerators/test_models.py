"""Models, training and shards on each device, against the CPU."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import einloom as el
from einloom._backends import registry
from tests.support import ranks
from tests.support.adapters import write_lora
from tests.support.checkpoints import SMOL, random_ids
from tests.support.commands import succeed
from tests.support.engines import fresh
from tests.support.families import FAMILIES, compiled_output, family_folder, inputs_of
from tests.support.models import smol_model, tiny_folder, tiny_model
from tests.support.quantised import product, random_blocks


def test_greedy_decoding_alone_and_in_a_batch(device):
    model, prompts = el.models.load(tiny_folder(), device=device), [random_ids(5), random_ids(40, seed=1)]
    assert {weight.device for weight in model.params.values()} == {device}
    assert el.memory_stats(device).bytes == sum(weight.numpy().nbytes for weight in tiny_model().params.values())
    assert model.generate(prompts[0], 135, ignore_eos=True) == tiny_model().generate(prompts[0], 135, ignore_eos=True)
    assert model.generate(prompts, 6, 0.7, seed=1) == tiny_model().generate(prompts, 6, 0.7, seed=1)


def test_the_engine_grows_its_cache_reuses_prefixes_checks_drafts_and_mixes_adapters(device, tmp_path):
    prompts, options = [random_ids(250), random_ids(7) * 3], {"max_tokens": 9, "ignore_eos": True, "logprobs": 0}
    there = el.models.load(tiny_folder(), device=device, speculate=tiny_folder())
    for model, wanted in ((there, tiny_model()), (m.with_adapter(write_lora(tmp_path)) for m in (there, tiny_model()))):
        for cached in (0, 240):
            outs = model.generate(prompts, **options)
            assert outs == wanted.generate(prompts, **options) and outs[0].cached_tokens == cached
        assert_allclose(model.score(prompts[1]), wanted.score(prompts[1]), atol=1e-4)


def test_a_llama_uses_mlx_s_fused_kernels_and_is_compiled_once_for_each_shape(monkeypatch):
    mx, used = pytest.importorskip("mlx.core"), []
    for name in ("rope", "rms_norm", "scaled_dot_product_attention"):
        real = getattr(mx.fast, name)
        monkeypatch.setattr(mx.fast, name, lambda *a, name=name, real=real, **k: used.append(name) or real(*a, **k))
    el.models.load(tiny_folder(), device="mlx").generate(random_ids(5), 9, ignore_eos=True)
    prefill_and_decoding = 2
    assert [used.count(name) / prefill_and_decoding for name in sorted(set(used))] == [5, 4, 2]


def test_a_gradient_step(device):
    ids, optimizer = np.array([random_ids(9), random_ids(9, seed=1)]), el.optim.adamw(1e-3, clip_norm=1.0)

    def step(params, state):
        loss, gradients = el.value_and_grad(tiny_model().loss)(params, ids)
        return loss, gradients, optimizer.step(params, gradients, state)[1]

    params = {name: weight.astype("float32") for name, weight in tiny_model().params.items()}
    got = el.jit(step, device=device)(params, optimizer.init(params))
    el.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), got, step(params, optimizer.init(params)))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(device, family):
    there, here = (el.models.load(family_folder(family), device=name) for name in (device, "cpu"))
    assert_allclose(compiled_output(there, inputs_of(family)), compiled_output(here, inputs_of(family)), atol=1e-4)
    if family == "bert":
        assert_allclose(there.embed(["the loom", "a b c"]), here.embed(["the loom", "a b c"]), atol=1e-5)
    if family == "vit":
        assert (
            there.classify(Image.new("RGB", (9, 9), "red"))[0][0]
            == here.classify(Image.new("RGB", (9, 9), "red"))[0][0]
        )


@pytest.mark.parametrize("device", ["mlx"], indirect=True)
def test_quantised_weights_run_with_their_values_and_a_warning(device, monkeypatch):
    monkeypatch.setattr(registry.find_device(device), "holds", lambda format_: False)
    with pytest.warns(UserWarning, match="no kernels for quantised weights"):
        there = el.models.load(tiny_folder(), "q4_0", device=device)
    here, ids = el.models.load(tiny_folder(), "q4_0"), [random_ids(9)]
    assert_allclose(there.logits(ids), here.apply(el.tree.map(el.tensor, here.params), ids), atol=1e-4)


def test_a_quantised_weight_from_the_host_has_its_product_rounded_there_too(device):
    rng = np.random.default_rng(0)
    x, weight = el.tensor(rng.standard_normal((5, 256), np.float32), ("m", "k")), random_blocks(rng, "q4_1", 9, 256)
    assert_allclose(el.jit(product, device=device)(x, weight), product(x, weight), atol=1e-3)
    assert_allclose(el.jit(lambda x: product(x, weight), device=device)(x), product(x, weight), atol=1e-3)
    assert_allclose(product(el.tensor(x, device=device), weight), product(x, weight), atol=1e-3)


def test_fine_tuning_resumes_on_another_device(device, tmp_path):
    (tmp_path / "data.txt").write_text("The weft goes over the warp.")

    def losses(out, *devices):
        for steps, name in zip((2, 4), devices):
            options = "--data", tmp_path / "data.txt", "--out", tmp_path / out, "--lr", 0.01, "--resume"
            succeed("finetune", tiny_folder(), *options, "--steps", steps, "--device", name)
        return [json.loads(line)["loss"] for line in (tmp_path / out / "log.jsonl").read_text().splitlines()]

    assert losses("moved", "cpu", device) == pytest.approx(losses("stayed", "cpu", "cpu"), rel=1e-4)


def test_shards_on_threads_hold_each_weight_once(device):
    model = el.models.load(tiny_folder(), device=device, shards=2)
    assert model.generate(random_ids(5), 8) == tiny_model().generate(random_ids(5), 8)
    weights = sum(x.numpy().nbytes for x in tiny_model().params.values())
    model = fresh(model)  # without the cache
    assert sum(registry.opened[device].live.values()) == weights


def test_two_ranks_each_keep_their_part_on_a_gpu_of_their_own(emulator, tmp_path):
    wanted = tiny_model().generate([5, 6, 7], 5).tokens
    program = ranks.script(f"""
        import pathlib, pytest, tempfile
        from tests.support import cuda_emulator

        cuda_emulator.install(pathlib.Path(tempfile.mkdtemp(dir={str(tmp_path)!r})), pytest.MonkeyPatch())
        model = el.models.load({str(tiny_folder())!r}, device="cuda", shards=2)
        assert model.generate([5, 6, 7], 5).tokens == {wanted}
        model = model.with_params(model.params)  # without the cache
        held = [el.memory_stats(f"cuda:{{number}}").bytes for number in (rank, 1 - rank)]
        assert held == [el.parallel.Plan.for_model({str(tiny_folder())!r}, 2).weights[rank], 0], held
    """)
    ranks.succeed(program, program)


def test_a_real_model(request, device):
    if not request.config.getoption("--hardware"):
        pytest.skip("takes too long without a GPU")
    model, prompt = el.models.load(SMOL, device=device), "The capital of France is"
    ids = [model.tokenizer.encode(prompt * 20)]
    assert_allclose(model.logits(ids), smol_model().logits(ids), atol=1e-3)
    assert model.generate(prompt, 40) == smol_model().generate(prompt, 40)
