"""Every family against Transformers in float32, and through gradients, shards, adapters and saving."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

import einloom as el
from tests.support.commands import refusal, succeed
from tests.support.families import (
    CONTEXT,
    DECODERS,
    FAMILIES,
    compiled_output,
    copy_of,
    family_folder,
    inputs_of,
    peer_of,
    peer_output,
    torch,
    write_family,
)
from tests.support.sharding import collectives, partitioned

pytestmark = pytest.mark.filterwarnings("error:.*no use for")
every_family = pytest.mark.parametrize("family", FAMILIES)
every_decoder = pytest.mark.parametrize("family", DECODERS)

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 50.0, "original_max_position_embeddings": 20}
LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0}
GEMMA4_WITH_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
}


def check_against_peer(folder, family, inputs=None):
    inputs = inputs_of(family) if inputs is None else inputs
    assert_allclose(compiled_output(el.models.load(folder), inputs), peer_output(peer_of(folder), inputs), atol=1e-4)


def check_gradients(folder, family, scratch, shards):
    model, peer, inputs = el.models.load(folder), peer_of(folder), inputs_of(family)
    output = peer_output(peer.requires_grad_(True), inputs)
    seeds = np.random.default_rng(1).standard_normal(output.shape, np.float32) / 10
    (output * torch.tensor(seeds)).sum().backward()
    # Saving the gradients as weights gives them their checkpoint names and forms.
    for weight in (*peer.parameters(), *peer.buffers()):
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    peer.save_pretrained(scratch)
    wanted = {name: weight.numpy() for name, weight in el.models.load(scratch).params.items()}

    gradient = el.grad(lambda params: (model.apply(params, inputs).unnamed() * seeds).sum())
    sharded = [el.jit(gradient, shard=dict.fromkeys(split_axes(model), shards))] if shards else []
    for compiled in (el.jit(gradient), *sharded):
        for name, got in compiled(model.params).items():
            assert_allclose(got, wanted[name], atol=1e-4 * max(np.abs(wanted[name]).max(), 1), err_msg=name)


def split_axes(model):
    own = {axis for weight in model.params.values() for axis in weight.names}
    return ["kv_heads", *own & {"mlp", "expert", "conv_dim"}, *(["key_heads"] if "value_heads" in own else [])]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": True, "sliding_window": 4}),
        ("qwen3", {"attention_bias": True, "rms_norm_eps": 0.1}),
        ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0, "rotary_emb_base": 50}),
        ("gpt_neox", {"attention_bias": False, "hidden_act": "relu", "tie_word_embeddings": True}),
        ("gpt_neox", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "hidden_act": "gelu_fast"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 40, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_weights": False, "activation_function": "quick_gelu", "layer_norm_epsilon": 0.1}),
        ("llama", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 4, "beta_slow": 0.5, "mscale": 2, "mscale_all_dim": 0.5}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 0.7, "truncate": False}}),
        ("qwen3_5", {"attention_bias": True, "tie_word_embeddings": True, "linear_conv_kernel_dim": 2}),
        ("qwen3_5", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "linear_num_value_heads": 2}),
        ("gemma3", {"final_logit_softcapping": 2.0, "attention_bias": True, "query_pre_attn_scalar": 9}),
        ("gemma3", {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 20.0}}}),
        ("gemma4", GEMMA4_WITH_EXPERTS),
        ("gemma4", {"use_double_wide_mlp": True, "attention_bias": True, "hidden_activation": "gelu"}),
        (
            "qwen3_moe",
            {"norm_topk_prob": False, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": 5},
        ),
        ("qwen3_moe", {"decoder_sparse_step": 2, "attention_bias": True, "head_dim": 16}),
        ("gpt_oss", {"swiglu_limit": 0.5, "swiglu_alpha": 3.0, "attention_bias": False}),
        ("mistral", {"sliding_window": None, "head_dim": 16}),
        ("phi3", {"sliding_window": 5, "partial_rotary_factor": 0.5, "tie_word_embeddings": True}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 5, "attention_bias": True, "mlp_bias": True}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 1.7}),
        ("lfm2", {"layer_types": None, "full_attn_idxs": [0], "block_auto_adjust_ff_dim": False, "conv_L_cache": 1}),
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1, "type_vocab_size": 1}),
        ("vit", {"qkv_bias": False, "hidden_act": "silu", "patch_size": 5}),
    ],
    ids=str,
)
def test_outputs_and_gradients(tmp_path, family, changes):
    folder = write_family(tmp_path / "model", family, **changes)
    check_against_peer(folder, family)
    check_gradients(folder, family, tmp_path / "gradients", shards=None if changes else 3)


@pytest.mark.parametrize(("context", "tokens"), [(20, 20), (21, 21), (None, 37)])
@pytest.mark.parametrize("name", ["longrope", "su"])
def test_long_rope_chooses_its_factors_from_the_context(tmp_path, name, context, tokens):
    """Transformers chooses from each text's length, so these texts are ones for which it chooses alike."""
    factors = {"short_factor": np.linspace(1, 2, 12).tolist(), "long_factor": np.linspace(1, 9, 12).tolist()}
    older = {"rope_parameters": ..., "partial_rotary_factor": 0.75, "original_max_position_embeddings": 20}
    folder, ids = (
        copy_of("phi3", tmp_path, rope_scaling={"type": name, **factors}, **older),
        inputs_of("phi3")[:1, :tokens],
    )
    model, wanted = el.models.load(folder, context=context), peer_output(peer_of(folder), ids)
    assert_allclose(model.logits(ids), wanted, atol=1e-4)
    assert_allclose(model.logits(ids[:, :9]), wanted[:, :9], atol=1e-4)
    assert_allclose(model.score(ids[0]), wanted[0].log_softmax(-1)[range(tokens - 1), ids[0, 1:]], atol=1e-4)


@pytest.mark.parametrize("source", ["EleutherAI/pythia-70m", "distilbert/distilgpt2"])
def test_real_decoders_are_as_near_to_float64_as_transformers_is(source):
    model = el.models.load(source)
    ids, peer = (
        [model.tokenizer.encode("The weft goes over the warp, and then under it.")],
        peer_of(model._checkpoint.folder),
    )
    theirs = peer_output(peer, ids).numpy()
    exact = peer_output(peer.double(), ids).numpy()
    assert np.abs(model.logits(ids).numpy() - exact).max() < 3 * np.abs(theirs - exact).max()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt_neox", {"rope_parameters": ..., "rotary_pct": 0.5, "rotary_emb_base": 70}),
        ("gpt_neox", {"rope_parameters": ..., "use_parallel_residual": ..., "layer_norm_eps": ...}),
        ("qwen2", {"rope_parameters": ..., "rope_theta": 70, "layer_types": ..., "sliding_window": 4}),
        ("gemma3", {"rope_parameters": ..., "rope_scaling": LINEAR, "rope_local_base_freq": 30, "layer_types": ...}),
        ("gemma3", {"rope_parameters": ..., "rope_theta": 70, "sliding_window_pattern": 2, "layer_types": ...}),
        ("gemma4", {"per_layer_config": ..., "global_head_dim": 64, "rope_parameters": ...}),
        ("gpt_oss", {"rope_parameters": ..., "layer_types": ..., "rms_norm_eps": ...}),
        ("qwen3_moe", {"num_local_experts": ..., "num_experts": 6}),
        ("lfm2", {"block_ff_dim": 96, "intermediate_size": ..., "tie_embedding": True, "rope_parameters": ...}),
        ("gpt2", dict.fromkeys(["tie_word_embeddings", "activation_function", "scale_attn_weights"], ...)),
    ],
    ids=str,
)
def test_older_configs(tmp_path, family, changes):
    check_against_peer(copy_of(family, tmp_path, **changes), family)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic", "factor": 4}}),
        ("qwen3", {"rope_scaling": {"rope_type": "longrope", "short_factor": [2] * 24, "long_factor": [2] * 23}}),
        ("qwen3_5", {"layer_types": ["mamba", "full_attention", "linear_attention"]}),
        ("qwen3_5", {"linear_num_value_heads": 3}),
        ("qwen3_moe", {"num_experts_per_tok": 7}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"layer_types": ["full_attention"]}),
        ("gemma4", {"num_kv_shared_layers": 3}),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}),
        ("mistral", {"per_layer_config": {"0": {"head_dim": 8}}}),
        ("smollm3", {"no_rope_layers": [1]}),
        ("gpt_neox", {"hidden_act": "mish"}),
        ("gpt_neox", {"rotary_pct": 0.1, "rope_parameters": ...}),
        ("gpt_neox", {"rope_theta": 5, "rope_parameters": ...}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"n_embd": 130}),
        ("gpt2", {"architectures": ["GPT2ForTokenClassification"]}),
        ("bert", {"position_embedding_type": "relative_key"}),
        ("bert", {"is_decoder": True}),
        ("vit", {"patch_size": 25}),
        ("vit", {"image_size": [24]}),
    ],
    ids=str,
)
def test_an_option_is_refused_by_name(tmp_path, family, changes):
    with pytest.raises(el.CheckpointError, match=next(iter(changes))):
        el.models.load(copy_of(family, tmp_path, **changes))


@every_decoder
def test_greedy_tokens_in_a_batch_that_fills_the_context(family):
    peer, prompts = peer_of(family_folder(family)), [[5, 6, 7], list(range(3, CONTEXT - 6))]
    for prompt, got in zip(prompts, el.models.load(family_folder(family)).generate(prompts, ignore_eos=True)):
        ids = prompt + got.tokens
        assert len(ids) == CONTEXT and got.finish_reason == "length"
        assert peer_output(peer, [ids[:-1]])[0, len(prompt) - 1 :].argmax(-1).tolist() == got.tokens


@every_family
def test_shards_give_the_same_with_few_all_reduces(family):
    whole, inputs = el.models.load(family_folder(family)), inputs_of(family)
    sharded = el.models.load(family_folder(family), shards=3)
    assert_allclose(compiled_output(sharded, inputs), compiled_output(whole, inputs), atol=1e-4)
    forward = partitioned(lambda p: whole.apply(p, inputs), [whole.params], split_axes(whole), 3)
    # With a parallel residual, attention and the MLP share theirs. Experts' gates and ups are summed too.
    in_a_block = {"gpt_neox": 1, "gpt_oss": 3, "qwen3_moe": 4, "granitemoe": 4, "qwen3_5_moe": 5}.get(family, 2)
    blocks = whole._architecture.blocks
    assert [name for name, _ in collectives(forward.graph).elements()] == ["all_reduce"] * in_a_block * blocks
    plan = el.parallel.Plan.for_model(family_folder(family), 3)
    assert plan.get("blk.1.attn_output").mode == "row"
    if family in DECODERS:
        assert sharded.generate([5, 6], 20) == whole.generate([5, 6], 20)


@every_family
def test_transformers_opens_what_save_writes(tmp_path, family):
    model = el.models.load(family_folder(family))
    changed = model.with_params({name: weight * 1.1 for name, weight in model.params.items()})
    changed.save(tmp_path)
    names = [load_file(folder / "model.safetensors").keys() for folder in (tmp_path, family_folder(family))]
    assert names[0] == names[1] and {file.name for file in tmp_path.iterdir()} == {
        file.name for file in family_folder(family).iterdir()
    }
    inputs = inputs_of(family)
    assert_allclose(compiled_output(changed, inputs), peer_output(peer_of(tmp_path), inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "renamed", "leftover"),
    [
        ("gpt2", lambda name: name.removeprefix("transformer."), "h.0.attn.bias"),
        ("gpt_neox", lambda name: name.replace("embed_out", "lm_head"), "gpt_neox.layers.0.attention.bias"),
        (
            "bert",
            lambda name: "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
            "bert.embeddings.position_ids",
        ),
    ],
)
def test_other_spellings_in_float16_with_leftover_buffers(tmp_path, family, renamed, leftover):
    usual, path = el.models.load(family_folder(family)), copy_of(family, tmp_path) / "model.safetensors"
    weights = {renamed(name): weight.astype(np.float16) for name, weight in load_file(path).items()}
    save_file(weights | {leftover: np.ones((1, 9), np.uint8)}, path)
    model, inputs = el.models.load(tmp_path), inputs_of(family)
    assert model.params.keys() == set(map(renamed, usual.params))
    wanted = usual.apply({name: weight.astype("float16") for name, weight in usual.params.items()}, inputs)
    assert_allclose(compiled_output(model.with_params(model.params), inputs), wanted, atol=1e-4)
    model.save(tmp_path / "saved")
    assert load_file(tmp_path / "saved" / "model.safetensors").keys() == weights.keys()


@pytest.mark.parametrize("family", DECODERS[1:])
def test_peft_opens_a_trained_adapter_and_merging_it_changes_nothing(tmp_path, family):
    peft, folder, ids = pytest.importorskip("peft"), family_folder(family), inputs_of(family)
    (tmp_path / "data.txt").write_text("The weft goes over the warp. " * 4)
    succeed("finetune", folder, "--data", tmp_path / "data.txt", "--out", tmp_path / "lora", "--steps", 3, "--lr", 0.01)
    got = el.models.load(folder, adapter=tmp_path / "lora").logits(ids).numpy()
    assert np.abs(got - el.models.load(folder).logits(ids).numpy()).max() > 0.1
    adapted = peft.PeftModel.from_pretrained(peer_of(folder), tmp_path / "lora").requires_grad_(False)
    assert_allclose(got, peer_output(adapted, ids), atol=1e-4)
    succeed("merge", folder, tmp_path / "lora", "--out", tmp_path / "merged")
    assert_allclose(got, peer_output(peer_of(tmp_path / "merged"), ids), atol=1e-4)


def test_an_encoder_takes_an_adapter_from_peft(tmp_path):
    peft, ids = pytest.importorskip("peft"), inputs_of("bert")
    config = peft.LoraConfig(task_type="FEATURE_EXTRACTION", target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(peer_of(family_folder("bert")), config).requires_grad_(False)
    adapted.save_pretrained(tmp_path)
    model = el.models.load(family_folder("bert"), adapter=tmp_path)
    assert_allclose(model.hidden_states(ids), peer_output(adapted, ids), atol=1e-4)


def test_a_model_of_another_kind_says_what_it_can_do(tmp_path):
    model = el.models.load(family_folder("bert"))
    assert not hasattr(model, "generate")
    with pytest.raises(el.Error, match="is a text encoder, which has no generate; it has embed, hidden_states"):
        model.generate("a")
    assert "has no generate" in refusal("generate", family_folder("vit"), "a")
    assert "is a language model, which has no classify" in refusal("classify", family_folder("gpt2"), "a.png")


@pytest.mark.parametrize(("family", "title"), [("bert", "a text of 80"), ("vit", "an image")])
def test_inspecting_an_encoder(family, title):
    assert succeed("inspect", family_folder(family), "--no-program").stdout.strip().startswith(title)
