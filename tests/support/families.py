"""A tiny random checkpoint of each family, written by Transformers."""

import atexit
import copy
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import VOCAB, write_json
from tests.support.tokenizers import BOS, EOS, byte_level, word_piece

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CONTEXT = 80
_SIZES = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS}
_DECODER = _SIZES | _TEXT | {"max_position_embeddings": CONTEXT}
_GROUPED = _DECODER | {"num_key_value_heads": 2, "pad_token_id": None}
_HYBRID = _GROUPED | {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_NEAR, _FAR = "sliding_attention", "full_attention"
_WINDOWED = _GROUPED | {"head_dim": 32, "sliding_window": 12, "layer_types": [_NEAR, _FAR]}
_GEMMA4 = _WINDOWED | {
    "num_hidden_layers": 4,
    "layer_types": [_NEAR, _FAR, _NEAR, _FAR],
    "global_head_dim": 64,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCAB,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 3.0,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
_GRANITE = _GROUPED | {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
    "logits_scaling": 1.5,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": CONTEXT // 4, "truncate": False}
# The class, and its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER | {"num_key_value_heads": 2}),
    "qwen2": ("Qwen2ForCausalLM", _DECODER | {"num_key_value_heads": 2}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER | {"num_key_value_heads": 2, "head_dim": 48}),
    "gpt_neox": ("GPTNeoXForCausalLM", _DECODER),
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}),
    "qwen3_5": ("Qwen3_5ForCausalLM", _HYBRID),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 96}),
    "gemma3": ("Gemma3ForCausalLM", _WINDOWED | {"query_pre_attn_scalar": 32}),
    "gemma4": ("Gemma4ForCausalLM", _GEMMA4),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _GROUPED | _EXPERTS | {"norm_topk_prob": True}),
    "gpt_oss": ("GptOssForCausalLM", _WINDOWED | _LOCAL_EXPERTS | {"rope_parameters": _YARN}),
    "mistral": ("MistralForCausalLM", _GROUPED | {"sliding_window": 12}),
    "phi3": ("Phi3ForCausalLM", _GROUPED | {"original_max_position_embeddings": CONTEXT}),
    "smollm3": ("SmolLM3ForCausalLM", _GROUPED | {"no_rope_layer_interval": 2}),
    "granite": ("GraniteForCausalLM", _GRANITE),
    "granitemoe": ("GraniteMoeForCausalLM", _GRANITE | _LOCAL_EXPERTS),
    "lfm2": ("Lfm2ForCausalLM", _GROUPED | {"layer_types": ["conv", _FAR], "block_multiple_of": 32}),
    "bert": ("BertModel", _SIZES | {"vocab_size": VOCAB, "max_position_embeddings": CONTEXT, "pad_token_id": None}),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 24, "patch_size": 8, "num_labels": 7}),
}
DECODERS = [family for family, (kind, _) in FAMILIES.items() if kind.endswith(("CausalLM", "LMHeadModel"))]


def write_family(folder, family, class_name=None, **changes):
    usual_class, config = FAMILIES[family]
    kind, config = getattr(transformers, class_name or usual_class), {} if "text_config" in changes else config
    torch.manual_seed(0)
    model = kind(kind.config_class(**copy.deepcopy(config | changes))).requires_grad_(False)
    # Fresh norms and biases are all ones or zeros, which would hide a mix-up among them.
    for name, weight in model.named_parameters():
        is_scale = weight.ndim == 1 and name.endswith("weight")
        weight.uniform_(0.5, 1.5) if is_scale else weight.normal_(0, 0.1)
        if is_scale and family.startswith(("gemma3", "qwen3_5")) and "linear_attn" not in name:  # these add the 1
            weight.sub_(1)
        if name.endswith("k_norm.weight") and family == "gemma4":  # which has no other scale on its scores
            weight.mul_(len(weight) ** -0.5)
        if name.endswith("dt_bias"):  # as in trained models, whose states outlast a few tokens
            weight.uniform_(-4, -1)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    if family == "vit":
        write_json(folder / "preprocessor_config.json", {"image_processor_type": "ViTImageProcessor", "size": 24})
    else:
        (word_piece if family == "bert" else byte_level)().save(str(folder / "tokenizer.json"))
        write_json(folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend", "pad_token": "<unk>"})
    return folder


@cache
def family_folder(family, **changes):
    folder = Path(tempfile.mkdtemp(prefix=f"einloom-{family}-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return write_family(folder, family, **changes)


def smooth_folder(family):
    """For measuring rounding. A token takes every expert, since one that flipped would dwarf all other errors."""
    has_experts = "num_experts_per_tok" in FAMILIES[family][1]
    return family_folder(family, **({"num_experts_per_tok": 6} if has_experts else {}))


def copy_of(family, folder, **config_changes):
    """A change to ... removes the key."""
    shutil.copytree(family_folder(family), folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text()) | config_changes
    write_json(folder / "config.json", {key: value for key, value in config.items() if value is not ...})
    return folder


def peer_of(folder):
    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    return getattr(transformers, name).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def inputs_of(family):
    rng = np.random.default_rng(0)
    return rng.standard_normal((2, 3, 24, 24), np.float32) if family == "vit" else rng.integers(0, VOCAB, (2, 37))


def compiled_output(model, inputs):
    return (model.logits if hasattr(model, "logits") else model.hidden_states)(inputs).numpy()


def peer_output(peer, inputs):
    return peer(torch.tensor(inputs))[0]


def distance(got, wanted):
    return np.linalg.norm(np.asarray(got) - np.asarray(wanted)) / np.linalg.norm(wanted)
