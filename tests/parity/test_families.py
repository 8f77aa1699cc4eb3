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


def check_against_peer(folder, family, inputs=None):
    inputs = inputs_of(family) if inputs is None else inputs
    assert_allclose(compiled_output(el.models.load(folder), inputs), peer_output(peer_of(folder), inputs), atol=1e-4)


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
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1, "type_vocab_size": 1}),
        ("vit", {"qkv_bias": False, "hidden_act": "silu", "patch_size": 5}),
    ],
    ids=str,
)
def test_outputs(tmp_path, family, changes):
    check_against_peer(write_family(tmp_path, family, **changes), family)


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
        ("gpt2", dict.fromkeys(["tie_word_embeddings", "activation_function", "scale_attn_weights"], ...)),
    ],
    ids=str,
)
def test_older_configs(tmp_path, family, changes):
    check_against_peer(copy_of(family, tmp_path, **changes), family)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1, "layer_types": ...}),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}),
        ("qwen3", {"rope_scaling": {"rope_type": "longrope", "short_factor": [2] * 24, "long_factor": [2] * 24}}),
        ("gpt_neox", {"hidden_act": "mish"}),
        ("gpt_neox", {"rotary_pct": 0.1, "rope_parameters": ...}),
        ("gpt_neox", {"rope_theta": 5, "rope_parameters": ...}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"n_embd": 130}),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}),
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
def test_gradients_whole_and_sharded(tmp_path, family):
    model, peer, inputs = el.models.load(family_folder(family)), peer_of(family_folder(family)), inputs_of(family)
    output = peer_output(peer.requires_grad_(True), inputs)
    seeds = np.random.default_rng(1).standard_normal(output.shape, np.float32) / 10
    (output * torch.tensor(seeds)).sum().backward()
    # Saving the gradients as weights gives them their checkpoint names.
    for weight in peer.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    peer.save_pretrained(tmp_path)
    wanted = load_file(tmp_path / "model.safetensors")

    gradient = el.grad(lambda params: (model.apply(params, inputs).unnamed() * seeds).sum())
    for compiled in (el.jit(gradient), el.jit(gradient, shard={"kv_heads": 3, "mlp": 3})):
        for name, got in compiled(model.params).items():
            assert_allclose(got, wanted[name], atol=1e-4 * max(np.abs(wanted[name]).max(), 1), err_msg=name)


@every_family
def test_shards_give_the_same_with_two_all_reduces_a_block(family):
    whole, inputs = el.models.load(family_folder(family)), inputs_of(family)
    sharded = el.models.load(family_folder(family), shards=3)
    assert_allclose(compiled_output(sharded, inputs), compiled_output(whole, inputs), atol=1e-4)
    forward = partitioned(lambda p: whole.apply(p, inputs), [whole.params], ["kv_heads", "mlp"], 3)
    # With a parallel residual, attention and the MLP share theirs.
    assert [name for name, _ in collectives(forward.graph).elements()] == ["all_reduce"] * (
        2 if family == "gpt_neox" else 4
    )
    plan = el.parallel.Plan.for_model(family_folder(family), 3)
    assert (plan.get("blk.1.ffn_up").mode, plan.get("blk.1.attn_output").mode) == ("column", "row")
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
