"""What einloom writes opens in PEFT and Transformers, and PEFT's adapters open here."""

import json

import numpy as np
import peft
import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

import einloom as el
from tests.support.checkpoints import random_ids, write_checkpoint
from tests.support.commands import refusal, succeed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
IDS = [random_ids(9)]


def peer(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_same_logits(model, other):
    assert_allclose(model.logits(IDS), other(torch.tensor(IDS)).logits.detach(), atol=2e-4)


def write_peft_adapter(base, folder, **options):
    torch.manual_seed(0)
    model = peft.get_peft_model(peer(base), peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    "options",
    [[], ["--lora-rank", 3, "--lora-alpha", 5, "--lora-targets", "v_proj,lm_head,embed_tokens"]],
    ids=["default", "both ends"],
)
def test_our_adapter_opens_in_peft_and_merges(tied_folder, data, tmp_path, options):
    adapter, merged = tmp_path / "adapter", tmp_path / "merged"
    succeed("finetune", tied_folder, "--data", data, "--out", adapter, "--lr", 0.01, *options)
    model = el.models.load(tied_folder, adapter=adapter)
    assert np.abs(model.logits(IDS) - el.models.load(tied_folder).logits(IDS)).max() > 0.1
    assert_same_logits(model, peft.PeftModel.from_pretrained(peer(tied_folder), adapter))
    succeed("merge", tied_folder, adapter, "--out", merged)
    assert json.loads((merged / "config.json").read_text())["tie_word_embeddings"] == (not options)
    assert_same_logits(model, peer(merged))
    assert "not empty" in refusal("merge", tied_folder, adapter, "--out", merged)


def test_a_full_run_opens_in_transformers(tied_folder, data, tmp_path):
    succeed("finetune", tied_folder, "--data", data, "--out", tmp_path / "out", "--full", "--lr", 0.01)
    model = el.models.load(tmp_path / "out")
    assert np.abs(model.logits(IDS) - el.models.load(tied_folder).logits(IDS)).max() > 0.1
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(tmp_path / "out"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.5, "exclude_modules": ["o_proj"]},
        {
            "target_modules": r".*1\.mlp\.(up|down)_proj",
            "rank_pattern": {"up_proj": 2},
            "alpha_pattern": {"down_proj": 3},
        },
        {"target_modules": ["k_proj"], "layers_to_transform": [1], "bias": "all"},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
    ],
    ids=lambda options: ", ".join(options) or "default",
)
@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_from_peft_opens_and_merges(tmp_path, options, tied):
    base = write_checkpoint(tmp_path / "base", tie_word_embeddings=tied, attention_bias=True)
    theirs = write_peft_adapter(base, tmp_path / "adapter", **options)
    ours = el.models.load(base, adapter=tmp_path / "adapter")
    assert_same_logits(ours, theirs)
    ours.save(tmp_path / "merged")
    assert_same_logits(el.models.load(tmp_path / "merged"), theirs)


def test_an_adapter_from_peft_trains_on(tied_folder, data, tmp_path):
    write_peft_adapter(tied_folder, tmp_path / "first", r=2, modules_to_save=["lm_head"])
    succeed("finetune", tied_folder, "--adapter", tmp_path / "first", "--data", data, "--out", tmp_path / "second")
    model = el.models.load(tied_folder, adapter=tmp_path / "second")
    assert_same_logits(model, peft.PeftModel.from_pretrained(peer(tied_folder), tmp_path / "second"))


def test_other_mathematics_and_other_bases_are_refused(tied_folder, tmp_path):
    write_peft_adapter(tied_folder, tmp_path / "dora", use_dora=True)
    with pytest.raises(el.CheckpointError, match="use_dora"):
        el.models.load(tied_folder, adapter=tmp_path / "dora")
    write_peft_adapter(tied_folder, tmp_path / "plain")
    for change in ({"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 32}):
        with pytest.raises(el.CheckpointError, match="base model"):
            el.models.load(write_checkpoint(tmp_path / "other", **change), adapter=tmp_path / "plain")


def test_eval_gives_the_loss_of_transformers_before_and_after(tied_folder, tmp_path):
    adapted = write_peft_adapter(tied_folder, tmp_path / "adapter")
    (tmp_path / "text.txt").write_text("the weft and the warp")
    lines = succeed("eval", tied_folder, "--adapter", tmp_path / "adapter", "--data", tmp_path / "text.txt").stdout
    ids = torch.tensor([el.models.load(tied_folder).tokenizer.encode("the weft and the warp</s>")])
    for line, label, model in zip(lines.splitlines(), ("before:", "after:"), (peer(tied_folder), adapted), strict=True):
        loss, words = model(ids, labels=ids).loss.item(), line.split()
        assert words[0] == label
        assert_allclose([float(words[2]), float(words[4])], [loss, np.exp(loss)], rtol=1e-4)
