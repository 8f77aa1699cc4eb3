"""LoRA on stacks of experts and on routers, which PEFT adapts through `target_parameters`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import einloom as el
from tests.support.commands import refusal, succeed
from tests.support.families import family_folder, inputs_of, peer_of, peer_output

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")
IDS = inputs_of("llama")


def theirs(family, folder, **options):
    adapted = peft.get_peft_model(
        peer_of(family_folder(family)), peft.LoraConfig(r=3, init_lora_weights=False, **options)
    )
    adapted.save_pretrained(folder)
    return adapted.requires_grad_(False)


def train(family, folder, *options):
    (folder.parent / "data.txt").write_text("The weft goes over the warp. " * 4)
    data = "--data", folder.parent / "data.txt"
    succeed("finetune", family_folder(family), *data, "--out", folder, "--steps", 3, "--lr", 0.003, *options)


def assert_peft_agrees(family, folder):
    got = el.models.load(family_folder(family), adapter=folder).logits(IDS).numpy()
    adapted = peft.PeftModel.from_pretrained(peer_of(family_folder(family)), folder).requires_grad_(False)
    assert_allclose(got, peer_output(adapted, IDS), atol=1e-4)
    return got


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": ["1.mlp.experts.gate_up_proj", "down_proj"]}),
        ("granitemoe", {"target_modules": [], "target_parameters": ["gate_up_proj", "router.weight"]}),
    ],
)
def test_pefts_adapter_opens_runs_in_the_engine_and_trains_on(tmp_path, family, options):
    wanted = peer_output(theirs(family, tmp_path / "theirs", **options), IDS)
    base = el.models.load(family_folder(family))
    model, plain = base.with_adapter(tmp_path / "theirs"), base.score(IDS[1])
    assert_allclose(model.logits(IDS), wanted, atol=1e-4)
    assert_allclose(model.score(IDS[0]), wanted[0].log_softmax(-1)[range(36), IDS[0, 1:]], atol=1e-4)

    # A stream that is left open keeps the adapter in the batches of the plain model.
    stream = model.stream([5, 6], 60, ignore_eos=True)
    next(stream)
    assert base.score(IDS[1]).tobytes() == plain.tobytes()

    train(family, tmp_path / "further", "--adapter", tmp_path / "theirs")
    assert np.abs(assert_peft_agrees(family, tmp_path / "further") - wanted.numpy()).max() > 0.1


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_moe", ("--lora-targets", "all-linear,experts")),
        ("gpt_oss", ("--lora-targets", "experts,router")),
        ("granitemoe", ("--lora-targets", "experts", "--shards", 2)),
    ],
)
def test_peft_opens_trained_experts_and_merging_them_changes_nothing(tmp_path, family, options):
    train(family, tmp_path / "lora", *options)
    got = assert_peft_agrees(family, tmp_path / "lora")
    assert np.abs(got - el.models.load(family_folder(family)).logits(IDS).numpy()).max() > 0.1
    succeed("merge", family_folder(family), tmp_path / "lora", "--out", tmp_path / "merged")
    assert_allclose(got, peer_output(peer_of(tmp_path / "merged"), IDS), atol=1e-4)


def test_a_target_that_a_mixture_lacks_lists_its_experts(tmp_path):
    (tmp_path / "data.txt").write_text("The weft goes over the warp.")
    options = "--data", tmp_path / "data.txt", "--out", tmp_path / "out", "--lora-targets", "up_proj"
    assert "o_proj, experts, lm_head, gate" in refusal("finetune", family_folder("qwen3_moe"), *options)
