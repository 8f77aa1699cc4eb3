"""Adapters go both ways between einloom and PEFT, for every family and every module that PEFT can adapt."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load_file, save_file

import einloom as el
from benchmarks.gguf_export import export
from einloom._formats import peft as ours
from tests.support.adapters import RELEASED, tokenizer_with
from tests.support.checkpoints import VOCAB, write_json
from tests.support.commands import succeed
from tests.support.families import (
    DECODERS,
    FAMILIES,
    compiled_output,
    distance,
    family_folder,
    inputs_of,
    peer_of,
    peer_output,
    write_family,
)
from tests.support.tokenizers import byte_level

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
ADAPTABLE = (torch.nn.Linear, torch.nn.Embedding, torch.nn.Conv2d, transformers.Conv1D)
WEIGHTS = "adapter_model.safetensors"


def modules_of(peer):
    return [name for name, module in peer.named_modules() if isinstance(module, ADAPTABLE)]


def write_trained(peer, folder, save_embedding_layers="auto", **options):
    torch.manual_seed(0)
    adapted = peft.get_peft_model(peer, peft.LoraConfig(**{"r": 2, "lora_alpha": 3, **options})).eval()
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return adapted.requires_grad_(False)


def opened_in_peft(peer, folder):
    return peft.PeftModel.from_pretrained(peer, folder).requires_grad_(False)


def assert_opens_and_merges(base, adapter, inputs, wanted):
    model = el.models.load(base, adapter=adapter)
    assert_allclose(compiled_output(model, inputs), wanted, atol=1e-4)
    model.save(adapter.parent / "merged")
    assert_allclose(peer_output(peer_of(adapter.parent / "merged"), inputs), wanted, atol=1e-4)
    return model


def finetune(base, out, *options):
    data = out.parent / "data.txt"
    data.write_text("The weft goes over the warp. " * 4)
    succeed("finetune", base, "--data", data, "--out", out, "--steps", 2, "--lr", 0.02, *options)
    return out


@pytest.mark.parametrize("family", FAMILIES)
def test_every_module_that_peft_adapts(tmp_path, family):
    base, inputs = family_folder(family), inputs_of(family)
    peer = peer_of(base)
    theirs = write_trained(peer, tmp_path / "adapter", target_modules=modules_of(peer), bias="all")
    wanted = peer_output(theirs, inputs)
    assert_opens_and_merges(base, tmp_path / "adapter", inputs, wanted)
    sharded = el.models.load(base, adapter=tmp_path / "adapter", shards=2)
    assert_allclose(compiled_output(sharded, inputs), wanted, atol=1e-4)


@pytest.mark.parametrize("family", DECODERS)
def test_peft_and_transformers_open_every_module_that_we_adapt(tmp_path, family):
    base, ids = family_folder(family), inputs_of(family)
    modules = modules_of(peer_of(base))
    ends = {name.rpartition(".")[2] for name in modules}
    adapter = finetune(base, tmp_path / "adapter", "--lora-targets", ",".join(ends))
    assert len(load_file(adapter / WEIGHTS)) == 2 * len(modules)
    got = el.models.load(base, adapter=adapter).logits(ids)
    assert_allclose(got, peer_output(opened_in_peft(peer_of(base), adapter), ids), atol=1e-4)
    direct = transformers.AutoModelForCausalLM.from_pretrained(adapter).requires_grad_(False)
    assert_allclose(got, peer_output(direct, ids), atol=1e-4)


def test_a_head_may_be_targeted_by_its_name_in_the_checkpoint(tmp_path):
    base, ids = family_folder("gpt_neox"), inputs_of("gpt_neox")
    adapter = finetune(base, tmp_path / "adapter", "--lora-targets", "embed_out")
    got = el.models.load(base, adapter=adapter).logits(ids).numpy()
    assert np.abs(got - el.models.load(base).logits(ids).numpy()).max() > 0.1
    assert_allclose(got, peer_output(opened_in_peft(peer_of(base), adapter), ids), atol=1e-4)


def test_a_released_adapter_is_written_again_with_the_names_that_peft_needs(tmp_path):
    base, released = RELEASED / "gpt_neox" / "base", el.load(RELEASED / "gpt_neox" / "results.safetensors")
    model = el.models.load(base, adapter=RELEASED / "gpt_neox" / "adapter")
    model._adapter.save(tmp_path, model._params)
    theirs = opened_in_peft(peer_of(base), tmp_path)
    assert_allclose(peer_output(theirs, released["ids"].numpy()), released["logits"], atol=1e-5)


def rename_tensors(folder, renamings):
    def renamed(name):
        for new, old in renamings.items():
            name = name.replace(new, old)
        return name

    save_file({renamed(key): tensor for key, tensor in load_file(folder / WEIGHTS).items()}, folder / WEIGHTS)


_OLD_VIT = {
    ".layers.": ".encoder.layer.",
    "q_proj": "attention.query",
    "attention.o_proj": "attention.output.dense",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


@pytest.mark.parametrize(
    ("family", "renamings", "new", "old"),
    [
        (
            "gpt_neox",
            {"lm_head": "embed_out"},
            {"target_modules": ".*(dense|lm_head)", "rank_pattern": {"lm_head": 3}, "alpha_pattern": {"lm_head": 7}},
            {"target_modules": ".*(dense|_out)", "rank_pattern": {"embed_out": 3}, "alpha_pattern": {"embed_out": 7}},
        ),
        (
            "gpt_neox",
            {"lm_head": "embed_out"},
            {"target_modules": ["dense"], "modules_to_save": ["lm_head"]},
            {"modules_to_save": ["embed_out"]},
        ),
        (
            "vit",
            _OLD_VIT,
            {"target_modules": ["q_proj", "o_proj", "fc1", "fc2"], "alpha_pattern": {"o_proj|fc2": 7}},
            {"target_modules": ["query", "dense"], "alpha_pattern": {"output.dense": 7}},
        ),
    ],
    ids=["adapted head", "saved head", "vit"],
)
@pytest.mark.parametrize("is_config_old", [True, False])
def test_the_names_of_transformers_4_mean_the_same(tmp_path, family, renamings, new, old, is_config_old):
    base, inputs, adapter = family_folder(family), inputs_of(family), tmp_path / "adapter"
    wanted = peer_output(write_trained(peer_of(base), adapter, **new), inputs)
    rename_tensors(adapter, renamings)
    if is_config_old:
        write_json(adapter / "adapter_config.json", json.loads((adapter / "adapter_config.json").read_text()) | old)
    model = assert_opens_and_merges(base, adapter, inputs, wanted)
    model._adapter.save(tmp_path / "again", model._params)
    assert_allclose(peer_output(opened_in_peft(peer_of(base), tmp_path / "again"), inputs), wanted, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt_neox", "vit"])
def test_an_adapter_that_transformers_itself_saved(tmp_path, family):
    base, inputs = family_folder(family), inputs_of(family)
    peer = peer_of(base)
    torch.manual_seed(0)
    peer.add_adapter(peft.LoraConfig(target_modules=modules_of(peer), r=2, lora_alpha=0.1, init_lora_weights=False))
    peer.save_pretrained(tmp_path / "adapter")
    assert_opens_and_merges(base, tmp_path / "adapter", inputs, peer_output(peer.requires_grad_(False), inputs))


@pytest.mark.parametrize(("family", "class_name"), [("bert", "BertForMaskedLM"), ("vit", "ViTModel")])
def test_an_encoder_that_was_adapted_in_another_class(tmp_path, family, class_name):
    base, inputs = write_family(tmp_path / "base", family, class_name), inputs_of(family)
    peer = peer_of(base)
    write_trained(peer, tmp_path / "adapter", target_modules=modules_of(peer))
    wanted = peer_output(peer.base_model, inputs)
    assert_allclose(el.models.load(base, adapter=tmp_path / "adapter").hidden_states(inputs), wanted, atol=1e-4)


@pytest.mark.parametrize("class_name", ["ViTForImageClassification", "ViTModel"])
def test_a_classifier_with_other_labels(tmp_path, class_name):
    base, pixels = write_family(tmp_path / "base", "vit", class_name), inputs_of("vit")
    peer = transformers.ViTForImageClassification.from_pretrained(base, num_labels=3, ignore_mismatched_sizes=True)
    theirs = write_trained(peer, tmp_path / "adapter", target_modules=["q_proj"], modules_to_save=["classifier"])
    model = assert_opens_and_merges(base, tmp_path / "adapter", pixels, peer_output(theirs, pixels))
    assert list(model.config.id2label.values()) == ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"modules_to_save": ["norm"]}),
        ("llama", {"modules_to_save": ["layers.1.mlp", "head"], "target_modules": ["up_proj"]}),
        ("llama", {"modules_to_save": [r"0\.self_.*"]}),
        ("llama", {"layers_to_transform": 0, "layers_pattern": ["h", "layers"]}),
        ("llama", {"layers_to_transform": [0], "layers_pattern": "h", "target_modules": ["q_proj", "lm_head"]}),
        ("gpt2", {"modules_to_save": ["wpe", "mlp"], "bias": "all"}),
        ("gpt_neox", {"modules_to_save": ["lm_head", "embed_in"], "bias": "lora_only"}),
        ("bert", {"modules_to_save": ["LayerNorm", "pooler"]}),
        ("vit", {"modules_to_save": ["mlp", "embeddings", "layernorm"], "target_modules": ["v_proj"]}),
    ],
    ids=str,
)
def test_modules_are_chosen_as_in_peft(tmp_path, family, options):
    base, inputs = family_folder(family), inputs_of(family)
    theirs = write_trained(peer_of(base), tmp_path / "adapter", **options)
    model = assert_opens_and_merges(base, tmp_path / "adapter", inputs, peer_output(theirs, inputs))
    model._adapter.save(tmp_path / "again", model._params)
    again = opened_in_peft(peer_of(base), tmp_path / "again")
    assert_array_equal(peer_output(again, inputs), peer_output(theirs, inputs))


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "mica", "target_modules": ["q_proj", "embed_tokens"]},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "orthogonal"},
        {"velora_config": {"num_groups": 4, "init_type": "random"}},
    ],
    ids=["mica", "nora", "orthogonal", "velora"],
)
def test_a_variant_opens_and_trains_what_peft_would(tmp_path, options):
    base, ids, first = family_folder("llama"), inputs_of("llama"), tmp_path / "first"
    assert_opens_and_merges(base, first, ids, peer_output(write_trained(peer_of(base), first, **options), ids))
    second = finetune(base, tmp_path / "second", "--adapter", first)
    theirs = peft.PeftModel.from_pretrained(peer_of(base), second, is_trainable=True).eval()
    trainable = {name.replace(".default", "") for name, weight in theirs.named_parameters() if weight.requires_grad}
    before, after = load_file(first / WEIGHTS), load_file(second / WEIGHTS)
    assert {key for key in before if not np.array_equal(before[key], after[key])} == trainable
    assert_allclose(el.models.load(base, adapter=second).logits(ids), peer_output(theirs, ids).detach(), atol=1e-4)


def test_pissa_is_refused_until_peft_has_converted_it(tmp_path):
    base, ids = family_folder("llama"), inputs_of("llama")
    theirs = peft.get_peft_model(peer_of(base), peft.LoraConfig(r=2, init_lora_weights="pissa"))
    theirs.save_pretrained(tmp_path / "initial")
    with pytest.raises(el.CheckpointError, match='init_lora_weights = "pissa"'):
        el.models.load(base, adapter=tmp_path / "initial")
    config = tmp_path / "initial" / "adapter_config.json"
    write_json(config, json.loads(config.read_text()) | {"init_lora_weights": True})
    for weight in theirs.parameters():
        weight.data *= 1.1 if weight.requires_grad else 1
    wanted = peer_output(theirs, ids).detach()
    theirs.save_pretrained(tmp_path / "adapter", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    assert_opens_and_merges(base, tmp_path / "adapter", ids, wanted)


def test_every_option_of_peft_is_known():
    known = {*ours._UNDERSTOOD, *ours._UNIMPLEMENTED, *ours._UNIMPLEMENTED_VARIANTS}
    checked = {"peft_type", "task_type", "r", "lora_alpha", "bias"}
    harmless = {"base_model_name_or_path", "revision", "peft_version", "lora_dropout"}
    of_refused_options = {"megatron_core", "qalora_group_size"}
    assert set(peft.LoraConfig().to_dict()) - known == checked | harmless | of_refused_options


@pytest.mark.parametrize("rows", [VOCAB + 5, VOCAB - 3])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=str,
)
def test_resized_embeddings_as_peft_writes_them(tmp_path, rows, tied, options):
    base, adapter = write_family(tmp_path / "base", "llama", tie_word_embeddings=tied), tmp_path / "adapter"
    ids = np.array([[3, rows - 1, 7, rows - 2]])

    def resized_peer():
        peer = peer_of(base)
        peer.resize_token_embeddings(rows, mean_resizing=False)
        return peer

    wanted = peer_output(write_trained(resized_peer(), adapter, **options), ids)
    model = assert_opens_and_merges(base, adapter, ids, wanted)
    model._adapter.save(tmp_path / "again", model._params)
    assert_allclose(peer_output(opened_in_peft(resized_peer(), tmp_path / "again"), ids), wanted, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "bert"])
def test_other_families_grow_too(tmp_path, family):
    peer, ids = peer_of(family_folder(family)), np.array([[3, VOCAB + 1, 7]])
    peer.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    wanted = peer_output(write_trained(peer, tmp_path / "adapter"), ids)
    assert_opens_and_merges(family_folder(family), tmp_path / "adapter", ids, wanted)


@pytest.mark.parametrize(("kind", "limit"), [("F32", 1e-4), ("Q8_0", 0.05)])
def test_a_gguf_base_takes_an_adapters_tokens_and_template(tmp_path, kind, limit):
    peer, adapter, ids = peer_of(family_folder("llama")), tmp_path / "adapter", np.array([[3, VOCAB + 1, 7]])
    peer.resize_token_embeddings(VOCAB + 2, mean_resizing=False)
    wanted = peer_output(write_trained(peer, adapter), ids)
    (adapter / "tokenizer.json").write_text(tokenizer_with("<buoy>", VOCAB + 1), encoding="utf-8")
    (adapter / "chat_template.jinja").write_text("<buoy>{{ messages[0].content }}")
    base = export(family_folder("llama"), tmp_path / "base.gguf", kind)
    succeed("merge", base, adapter, "--out", tmp_path / "merged")
    for model in (el.models.load(base, adapter=adapter), el.models.load(tmp_path / "merged")):
        assert distance(model.logits(ids), wanted) < limit
        answer = model.generate([{"role": "user", "content": "a"}], max_tokens=5)
        assert answer.tokens == model.generate([VOCAB + 1, *model.tokenizer.encode("a")], max_tokens=5).tokens


def test_a_gguf_base_takes_tokens_that_are_only_listed(tmp_path):
    base = export(family_folder("llama"), tmp_path / "base.gguf", "F32")
    write_trained(peer_of(family_folder("llama")), tmp_path / "adapter")
    write_json(tmp_path / "adapter" / "added_tokens.json", {"<buoy>": VOCAB})
    tokenizer = el.models.load(base, adapter=tmp_path / "adapter").tokenizer
    assert tokenizer.encode("the<buoy>") == [*el.models.load(base).tokenizer.encode("the"), VOCAB]


@pytest.mark.parametrize(
    "options",
    [
        {"ensure_weight_tying": True, "modules_to_save": ["embed_tokens"]},
        {"ensure_weight_tying": True, "target_modules": ["embed_tokens"]},
        {"trainable_token_indices": [3, 4]},
        {"lora_bias": True},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, options):
    base = write_family(tmp_path / "base", "llama", tie_word_embeddings=True)
    write_trained(peer_of(base), tmp_path / "adapter", **options)
    with pytest.raises(el.CheckpointError, match=f"{next(iter(options))} = "):
        el.models.load(base, adapter=tmp_path / "adapter")


def test_transformers_reads_the_merged_tokenizer_as_the_adapters(tmp_path):
    base, adapter = shutil.copytree(family_folder("llama"), tmp_path / "base"), tmp_path / "adapter"
    (base / "chat_template.jinja").write_text("The base's.")
    write_json(base / "special_tokens_map.json", {"eos_token": "</s>"})
    tokenizer = transformers.TokenizersBackend(tokenizer_object=byte_level())
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = {"default": "{{ messages[0].content + eos_token }}", "rag": "Documents."}
    write_trained(peer_of(base), adapter)
    tokenizer.save_pretrained(adapter)
    succeed("merge", base, adapter, "--out", tmp_path / "merged")
    merged, chat = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged"), [{"role": "user", "content": "a"}]
    assert merged.chat_template == tokenizer.chat_template
    assert merged.apply_chat_template(chat)["input_ids"] == tokenizer.encode("a<end>")
    assert el.models.load(base, adapter=adapter).tokenizer.encode("a<end>") == tokenizer.encode("a<end>")


@pytest.mark.parametrize("family", ["bert", "vit"])
def test_an_encoder_outlives_the_donation_of_its_weights(family):
    def scaled(params):
        return {name: weight * 0.5 for name, weight in params.items()}

    base, inputs = el.models.load(family_folder(family)), inputs_of(family)
    given = el.jit(scaled)(base.params)
    model = base.with_params(given)
    wanted = compiled_output(base.with_params(el.jit(scaled)(base.params)), inputs)
    for donated in (given, model.params):
        el.jit(scaled, donate_argnums=0)(donated)
    assert_array_equal(compiled_output(model, inputs), wanted)
