"""Checkpoints that hold a family in another form: beside a vision tower, or with its experts in MXFP4."""

import copy
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import einloom as el
from tests.support.checkpoints import TEMPLATE
from tests.support.commands import succeed
from tests.support.families import (
    FAMILIES,
    copy_of,
    distance,
    inputs_of,
    peer_of,
    peer_output,
    torch,
    transformers,
    write_family,
)

pytestmark = pytest.mark.filterwarnings("error:.*(no use for|adapter keys)", "ignore:.*loads its text model")
IDS = inputs_of("llama")

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
# The family, the class around it, and the rest of that one's config.
MULTIMODAL = {
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", {"vision_config": _QWEN_TOWER}),
    "gemma3": ("Gemma3ForConditionalGeneration", {"vision_config": _TOWER}),
    "gemma4": ("Gemma4ForConditionalGeneration", {"vision_config": _TOWER | {"num_key_value_heads": 2}}),
    "mistral": ("Mistral3ForConditionalGeneration", {"vision_config": _TOWER, "tie_word_embeddings": False}),
    "lfm2": ("Lfm2VlForConditionalGeneration", {"vision_config": _TOWER, "projector_hidden_size": 16}),
}


def write_multimodal(folder, family):
    (class_name, outer), (text_class, text) = MULTIMODAL[family], FAMILIES[family]
    text_config = getattr(transformers, text_class).config_class(**copy.deepcopy(text | {"pad_token_id": 0}))
    return write_family(folder, family, class_name, text_config=text_config, **outer)


@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_checkpoint_loads_as_its_text_model_and_is_saved_whole(tmp_path, family):
    folder = write_multimodal(tmp_path / "source", family)
    with pytest.warns(UserWarning, match="is a multimodal .* model; einloom loads its text model alone"):
        model = el.models.load(folder, chat_template=TEMPLATE)
    assert_allclose(model.logits(IDS), peer_output(peer_of(folder), IDS), atol=1e-4)
    with pytest.raises(el.DataError, match="'image_url', but this model reads only text"):
        model.generate([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}])

    changed = model.with_params({name: weight * 1.1 for name, weight in model.params.items()})
    changed.save(tmp_path / "saved")
    assert load_file(tmp_path / "saved/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    assert_allclose(changed.logits(IDS), peer_output(peer_of(tmp_path / "saved"), IDS), atol=1e-4)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_adapters_of_a_multimodal_checkpoint_go_both_ways(tmp_path, family):
    peft, folder = pytest.importorskip("peft"), write_multimodal(tmp_path / "source", family)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    theirs = peft.get_peft_model(peer_of(folder), config).requires_grad_(False)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_allclose(
        el.models.load(folder, adapter=tmp_path / "theirs").logits(IDS), peer_output(theirs, IDS), atol=1e-3
    )

    (tmp_path / "data.txt").write_text("The weft goes over the warp. " * 4)
    succeed("finetune", folder, "--data", tmp_path / "data.txt", "--out", tmp_path / "ours", "--steps", 3, "--lr", 0.01)
    ours = peft.PeftModel.from_pretrained(peer_of(folder), tmp_path / "ours").requires_grad_(False)
    assert_allclose(el.models.load(folder, adapter=tmp_path / "ours").logits(IDS), peer_output(ours, IDS), atol=1e-4)


@pytest.fixture
def mxfp4(tmp_path):
    """A gpt-oss with random codes, and the same model in floats, as Transformers dequantises it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed = copy_of("gpt_oss", tmp_path / "packed", quantization_config={"quant_method": "mxfp4"})
    plain, rng = copy_of("gpt_oss", tmp_path / "plain"), np.random.default_rng(0)
    blocks, floats = (load_file(packed / "model.safetensors") for _ in range(2))
    for name in [name for name in floats if name.endswith("_proj") and "experts" in name]:
        experts, inputs, outputs = blocks.pop(name).shape
        codes = blocks[f"{name}_blocks"] = rng.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        scales = blocks[f"{name}_scales"] = rng.integers(120, 124, codes.shape[:-1], np.uint8)
        floats[name] = convert_moe_packed_tensors(
            torch.tensor(codes), torch.tensor(scales), dtype=torch.float32
        ).numpy()
    save_file(blocks, packed / "model.safetensors", {"format": "pt"})
    save_file(floats, plain / "model.safetensors", {"format": "pt"})
    return packed, plain


def test_mxfp4_experts_stay_in_their_blocks(tmp_path, mxfp4):
    packed, plain = mxfp4
    model, floats = el.models.load(packed), load_file(plain / "model.safetensors")
    for name, weight in model.params.items():
        np.testing.assert_array_equal(weight, floats[name])
    assert "mxfp4" in el.parallel.Plan.for_model(packed, 2).dtype
    assert np.median(np.abs(model.logits(IDS).numpy() - peer_output(peer_of(plain), IDS).numpy())) < 0.02

    model.save(tmp_path / "saved")
    saved, source = (load_file(folder / "model.safetensors") for folder in (tmp_path / "saved", packed))
    np.testing.assert_equal(saved, source)


def test_changed_mxfp4_experts_are_saved_as_floats(tmp_path, mxfp4):
    model = el.models.load(mxfp4[0])
    model.with_params({name: weight * 1.0 for name, weight in model.params.items()}).save(tmp_path / "saved")
    assert "quantization_config" not in json.loads((tmp_path / "saved/config.json").read_text())
    assert distance(peer_output(peer_of(tmp_path / "saved"), IDS), peer_output(peer_of(mxfp4[1]), IDS)) < 1e-6


def test_damaged_stacks_are_named(tmp_path, mxfp4):
    path, name = mxfp4[0] / "model.safetensors", "model.layers.1.mlp.experts.down_proj_scales"
    save_file(load_file(path) | {name: np.zeros((6, 128, 2), np.uint8)}, path)
    with pytest.raises(el.CheckpointError, match=r"down_proj_blocks' is U8 .* which is not MXFP4"):
        el.models.load(mxfp4[0])

    path, name = (
        copy_of("qwen3_moe", tmp_path / "apart") / "model.safetensors",
        "model.layers.1.mlp.experts.4.up_proj.weight",
    )
    weights = load_file(path)
    save_file(weights | {name: weights[name][1:]}, path)
    with pytest.raises(el.CheckpointError, match=r"experts\.4\.up_proj\.weight' is F32 \[63, 128\]"):
        el.models.load(path.parent)
    del weights[name]
    save_file(weights, path)
    with pytest.raises(el.CheckpointError, match=r"lacks the tensor 'model.layers.1.mlp.experts.4.up_proj.weight'"):
        el.models.load(path.parent)
