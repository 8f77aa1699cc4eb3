"""The families beyond Llama as GGUF files, without peers. tests/parity holds them to llama.cpp and Transformers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import einloom as el
from einloom._formats.config import Settings
from einloom.models._registry import read_architecture
from tests.support.adapters import PREFIX, noise, write_files
from tests.support.checkpoints import CONFIG, random_ids, write_checkpoint, write_json
from tests.support.commands import refusal, succeed
from tests.support.gguf_files import metadata_of, rewritten, tensor_in, tensors_of, types_of
from tests.support.quantised import format_of

IDS = [random_ids(9)]
NEAR, FAR, LINEAR = "sliding_attention", "full_attention", "linear_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
EXPERTS = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
WINDOWS = {"head_dim": 16, "sliding_window": 4, "layer_types": [NEAR, FAR]}
HYBRID = {"head_dim": 16, "layer_types": [LINEAR, FAR], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
CONFIGS = {
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "rope_scaling": YARN},
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 16},
    "gemma4_text": WINDOWS
    | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": CONFIG["vocab_size"]},
    "gpt_oss": WINDOWS | EXPERTS,
    "mistral": {"sliding_window": None},
    "phi3": {"partial_rotary_factor": 0.5},
    "smollm3": {},
    "granite": {"attention_multiplier": 0.1, "logits_scaling": 2.0},
    "granitemoe": EXPERTS,
    "lfm2": {"layer_types": ["conv", FAR], "block_auto_adjust_ff_dim": False},
}
OUT = "model.layers.0.linear_attn.out_proj"


def config_of(model_type, **changes):
    return {"model_type": model_type, "architectures": []} | CONFIGS.get(model_type, {}) | changes


def checkpoint_of(folder, model_type, **changes):
    config, rng = config_of(model_type, **changes), np.random.default_rng(0)
    shapes = read_architecture(Settings(CONFIG | config, "")).param_shapes()
    weights = {name: rng.normal(0, 0.3, tuple(axes.values())).astype(np.float32) for name, axes in shapes}
    return write_checkpoint(folder, weights, **config)


def converted(source, path, *options):
    succeed("convert", source, "--out", path, *options)
    return path


def logits_of(model):
    return model.apply(model.params, IDS).numpy()


def assert_same_weights(found, wanted, atol=0):
    assert found.params.keys() == wanted.params.keys()
    for name, weight in wanted.params.items():
        assert_allclose(found.params[name], weight, 0, atol, err_msg=name)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model_type", CONFIGS)
def test_a_family_comes_back_from_its_file(tmp_path, model_type):
    model = el.models.load(checkpoint_of(tmp_path, model_type))
    model.save(tmp_path / "first.gguf")
    reopened = el.models.load(tmp_path / "first.gguf")
    assert_same_weights(reopened, model, atol=2e-7)  # a norm's 1 + w is rounded
    assert_allclose(logits_of(reopened), logits_of(model), atol=1e-4)
    reopened.save(tmp_path / "second.gguf")
    assert tensors_of(tmp_path / "second.gguf") == tensors_of(tmp_path / "first.gguf")


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3_5_text", {"linear_key_head_dim": 32}, "linear_key_head_dim and linear_value_head_dim to be equal"),
        ("qwen3_moe", {"norm_topk_prob": False}, "qwen3moe cannot have its norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3", {"rope_scaling": YARN | {"beta_fast": 16}}, "take its beta_fast to be 32"),
        ("llama", {"rope_scaling": YARN | {"truncate": False}}, "take its truncate to be true"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1, "sliding_window": 9}, "sliding_window"),
        ("mistral", WINDOWS, "sliding_window or layer_types"),
        ("gemma3_text", {"query_pre_attn_scalar": 20}, "query_pre_attn_scalar"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"rope_parameters": {NEAR: YARN, FAR: {}}}, "rope_parameters"),
        ("gemma4_text", {"vocab_size_per_layer_input": 300}, r"per_layer_token_embd.weight' to have the shape [272"),
        (
            "gemma4_text",
            {"num_hidden_layers": 4, "layer_types": [FAR, NEAR, NEAR, FAR], "num_kv_shared_layers": 2},
            "a sliding layer and then a full one",
        ),
        ("gpt_oss", {"swiglu_limit": 5.0}, "swiglu_limit"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("lfm2", {"conv_bias": True}, "conv_bias, which llama.cpp cannot load for lfm2"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(tmp_path, model_type, changes, message):
    write_json(tmp_path / "config.json", CONFIG | config_of(model_type, **changes))
    assert message in refusal("convert", tmp_path, "--out", tmp_path / "m.gguf")


@pytest.mark.parametrize("model_type", ["mistral", "phi3"])
def test_a_window_that_llama_cpp_passes_over_is_kept_with_a_warning(tmp_path, model_type):
    model = el.models.load(checkpoint_of(tmp_path, model_type, sliding_window=4))
    with pytest.warns(UserWarning, match="does not apply the sliding_window .* after 4 tokens"):
        model.save(tmp_path / "m.gguf")
    assert_allclose(logits_of(el.models.load(tmp_path / "m.gguf")), logits_of(model), atol=1e-4)


def test_a_multimodal_checkpoint_is_written_as_its_text_model(tmp_path):
    text = checkpoint_of(tmp_path / "text", "gemma3_text")
    weights = {f"language_model.{name}": weight for name, weight in load_file(text / "model.safetensors").items()}
    whole = write_checkpoint(tmp_path / "whole", weights | {"vision_tower.weight": noise(4, 4)})
    write_json(whole / "config.json", {"model_type": "gemma3", "text_config": CONFIG | config_of("gemma3_text")})
    with pytest.warns(UserWarning, match="loads its text model alone"):
        el.models.load(whole).save(tmp_path / "whole.gguf")
    assert tensors_of(tmp_path / "whole.gguf") == tensors_of(converted(text, tmp_path / "text.gguf"))


@pytest.mark.filterwarnings("error")
def test_ollamas_keys_and_the_tensors_of_other_tasks_pass(tmp_path):
    plain = converted(checkpoint_of(tmp_path, "qwen3_5_text"), tmp_path / "plain.gguf")
    keys = {"attention.head_count_kv": [0, 2, 2], "block_count": 3, "nextn_predict_layers": 1}
    keys |= {"attention.recurrent_layers": None, "full_attention_interval": 2}
    keys |= {"ssm.v_head_reordered": True, "vision.block_count": 27, "image_token_id": 5}
    tensors = dict.fromkeys(["v.patch_embd.weight", "mtp.fc.weight", "blk.2.nextn.enorm.weight"], noise(4))
    tensors |= {"blk.0.ssm_dt": tensor_in(plain, "blk.0.ssm_dt.bias"), "blk.0.ssm_dt.bias": None}
    path = rewritten(plain, tmp_path / "m.gguf", {f"qwen35.{key}": value for key, value in keys.items()}, tensors)
    assert el.models.load(path).config == el.models.load(plain).config
    assert_same_weights(el.models.load(path), el.models.load(plain))


def test_ollamas_gemma3_has_the_published_models_rope(tmp_path):
    plain = converted(checkpoint_of(tmp_path, "gemma3_text", max_position_embeddings=131_072), tmp_path / "plain.gguf")
    absent = dict.fromkeys(f"gemma3.{key}" for key in ("rope.freq_base", "attention.layer_norm_rms_epsilon"))
    config = el.models.load(rewritten(plain, tmp_path / "m.gguf", absent)).config
    assert config.rope_parameters[FAR] == {"rope_type": "linear", "factor": 8, "rope_theta": 1e6}
    assert config.rms_norm_eps == 1e-6


def test_a_mistral3_file_is_a_mistral(tmp_path):
    plain = converted(checkpoint_of(tmp_path, "mistral"), tmp_path / "plain.gguf")
    own = {key: value for key, value in metadata_of(plain).items() if key.startswith("llama.")}
    keys = dict.fromkeys(own) | {key.replace("llama", "mistral3"): value for key, value in own.items()}
    model = el.models.load(rewritten(plain, tmp_path / "m.gguf", keys | {"general.architecture": "mistral3"}))
    assert model.config.model_type == "mistral"
    assert np.array_equal(logits_of(model), logits_of(el.models.load(plain)))


@pytest.mark.parametrize(
    ("model_type", "keys", "tensors", "message"),
    [
        ("qwen3_5_text", {"prism.hadamard.version": 1}, {}, "prism.hadamard.version = 1"),
        ("qwen3_5_text", {"qwen35.ssm.v_head_reordered": False}, {}, "v_head_reordered = false"),
        ("qwen3_5_text", {"qwen35.ssm.group_count": 1}, {}, r"attn_qkv_gate.weight' has shape \[768, 64\]"),
        ("granite", {"granite.rope.scaling.finetuned": False}, {}, "rope.scaling.finetuned = false"),
        ("granitemoe", {"granitemoe.expert_shared_feed_forward_length": 8}, {}, "expert_shared_feed_forward_length"),
        ("granitemoe", {}, {"blk.1.ffn_up_exps.weight": noise(3, 8, 64)}, r"ffn_up_exps.weight' has shape \[3, 8"),
        ("phi3", {}, {"blk.0.attn_qkv.bias": noise(128)}, "'blk.0.attn_qkv.bias', whose mathematics"),
        ("phi3", {}, {"rope_factors_long.weight": noise(4)}, "needs the tensor 'rope_factors_short.weight'"),
        ("gemma4_text", {}, {"rope_freqs.weight": np.arange(1, 17, dtype=np.float32)}, '"proportional"'),
        ("lfm2", {"lfm2.attention.sliding_window": 8}, {}, "lfm2.attention.sliding_window = 8"),
    ],
)
def test_a_file_with_other_mathematics_is_refused_by_name(tmp_path, model_type, keys, tensors, message):
    el.models.load(checkpoint_of(tmp_path, model_type)).save(tmp_path / "plain.gguf")
    with pytest.raises(el.CheckpointError, match=message):
        el.models.load(rewritten(tmp_path / "plain.gguf", tmp_path / "m.gguf", keys, tensors))


def out_proj_of(source):
    return el.models.load(source).params[f"{OUT}.weight"].numpy().reshape(64, 256)


def relative_error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("quantize", "format_", "rank"), [("q8_0", "q8_0", 2), ("q6_k", "q6_k", 4)])
def test_out_proj_keeps_its_blocks_and_takes_an_adapter(tmp_path, quantize, format_, rank):
    """A value head of 64 is two short blocks, but a quarter of a long one."""
    folder = checkpoint_of(tmp_path / "base", "qwen3_5_text")
    path = converted(folder, tmp_path / "m.gguf", "--quantize", quantize)
    model = el.models.load(path)
    weight = model.params[f"{OUT}.weight"]
    assert (format_of(weight), weight.ndim) == (format_, rank)
    assert relative_error(out_proj_of(path), out_proj_of(folder)) < 0.03
    model.with_params(model.params).save(tmp_path / "again.gguf")
    assert tensors_of(tmp_path / "again.gguf") == tensors_of(path)

    down, up = noise(2, 256), noise(64, 2)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "target_modules": ["out_proj"]}
    adapter = write_files(tmp_path / "adapter", {"adapter_config.json": config})
    factors = {f"{PREFIX}{OUT}.lora_A.weight": down, f"{PREFIX}{OUT}.lora_B.weight": up}
    save_file(factors, adapter / "adapter_model.safetensors")
    tuned = el.models.load(path, adapter=adapter)
    merged = out_proj_of(path) + up @ down
    tuned.save(tmp_path / "merged")
    assert_allclose(load_file(tmp_path / "merged" / "model.safetensors")[f"{OUT}.weight"], merged, atol=1e-6)
    wanted = logits_of(el.models.load(tmp_path / "merged"))
    assert relative_error(logits_of(tuned), wanted) < relative_error(logits_of(model), wanted) / 5
    with pytest.warns(UserWarning, match="can lose most of what the adapter learnt"):
        tuned.save(tmp_path / "merged.gguf")
    assert relative_error(out_proj_of(tmp_path / "merged.gguf"), merged) < 0.03

    el.models.load(folder, quantize).save(tmp_path / "loaded.gguf")
    assert types_of(tmp_path / "loaded.gguf") == types_of(path)
    assert relative_error(out_proj_of(tmp_path / "loaded.gguf"), out_proj_of(path)) < 0.04


def with_random_adapter(model, targets):
    adapted = model._with_new_adapter(2, 2, targets, 0)
    return adapted.with_params(
        adapted.params | {n: noise(*x.shape) for n, x in adapted.params.items() if "lora_B" in n}
    )


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_an_adapter_of_the_experts_is_merged_into_their_blocks(tmp_path, model_type):
    source = converted(checkpoint_of(tmp_path, model_type), tmp_path / "source.gguf", "--quantize", "q8_0")
    tuned = with_random_adapter(el.models.load(source), ["experts"])
    tuned.save(tmp_path / "merged")
    with pytest.warns(UserWarning, match="can lose most of what the adapter learnt"):
        tuned.save(path := tmp_path / "m.gguf")
    merged = tensors_of(converted(tmp_path / "merged", tmp_path / "merged.gguf", "--quantize", "q8_0"))
    assert tensors_of(path) == tensors_of(source) | {name: merged[name] for name in merged if "_exps.weight" in name}
    assert tensors_of(path)["blk.0.ffn_up_exps.weight"] != tensors_of(source)["blk.0.ffn_up_exps.weight"]


def with_other_gates(folder, path):
    """Block 0's gates are Q4_0, and all else is Q8_0."""
    wide, narrow = (converted(folder, folder / f"{mix}.gguf", "--quantize", mix) for mix in ("q8_0", "q4_0"))
    name = "blk.0.ffn_gate_exps.weight"
    return rewritten(wide, path, tensors={name: tensor_in(narrow, name)}), wide, narrow


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe"])
def test_gates_of_another_type_than_up_stay_blocks(tmp_path, model_type):
    path, wide, narrow = with_other_gates(checkpoint_of(tmp_path, model_type), tmp_path / "m.gguf")
    model = el.models.load(path)
    stack = next(name for name in model.params if name.endswith(".gate")).removesuffix(".gate")
    assert [format_of(model.params[f"{stack}.{half}"]) for half in ("gate", "up")] == ["q4_0", "q8_0"]
    model.save(tmp_path / "again.gguf")
    assert tensors_of(tmp_path / "again.gguf") == tensors_of(path)

    model.save(tmp_path / "saved")
    saved, sources = el.models.load(tmp_path / "saved"), [el.models.load(each).params[stack] for each in (narrow, wide)]
    gate, up = (np.split(source.numpy(), 2, axis=1)[half] for half, source in enumerate(sources))
    assert np.array_equal(saved.params[stack], np.concatenate([gate, up], axis=1))
    assert relative_error(logits_of(model), logits_of(saved)) < 0.05
    assert set(model.config) - set(saved.config) == {"einloom_gate_apart"}

    adapter = with_random_adapter(el.models.load(wide), ["experts"])
    adapter._adapter.save(tmp_path / "adapter", adapter._params)
    for adapt in (
        lambda: el.models.load(path, adapter=tmp_path / "adapter"),
        lambda: with_random_adapter(model, ["experts"]),
    ):
        with pytest.raises(el.CheckpointError, match="gate_up_proj cannot be adapted in this GGUF file"):
            adapt()


def test_gpt_oss_with_gates_of_another_type_is_converted(tmp_path):
    path, wide, narrow = with_other_gates(checkpoint_of(tmp_path, "gpt_oss"), tmp_path / "m.gguf")
    stack = "model.layers.0.mlp.experts.gate_up_proj"
    with pytest.warns(UserWarning, match="Q4_0 and Q8_0 tensors are converted to float32"):
        found = el.models.load(path).params[stack].numpy()
    for half, source in enumerate((narrow, wide)):
        assert np.array_equal(found[..., half::2], el.models.load(source).params[stack].numpy()[..., half::2])


def test_a_fingerprint_covers_both_halves_of_a_stack(tmp_path):
    plain = converted(checkpoint_of(tmp_path, "granitemoe"), tmp_path / "plain.gguf")
    other = rewritten(plain, tmp_path / "m.gguf", tensors={"blk.1.ffn_up_exps.weight": noise(3, 96, 64)})
    assert len({el.models.load(path)._checkpoint.fingerprint() for path in (plain, other)}) == 2
