"""Tiny Llama checkpoints, written without einloom. They share their sizes, and so their kernels."""

import json
from itertools import pairwise

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tests.support.tokenizers import BOS, EOS, byte_level

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
VOCAB = 272
CONTEXT = 1200
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "torch_dtype": "bfloat16",
}
TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + ':' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)


def random_weights(config=CONFIG, dtype=ml_dtypes.bfloat16, seed=0):
    rng = np.random.default_rng(seed)
    embed, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    dim = config.get("head_dim") or embed // heads
    q_dim, kv_dim = heads * dim, (config.get("num_key_value_heads") or heads) * dim
    weights = {"model.embed_tokens.weight": rng.normal(0, 0.3, (config["vocab_size"], embed))}
    weights["model.norm.weight"] = rng.uniform(0.5, 1.5, embed)
    if not config.get("tie_word_embeddings"):
        weights["lm_head.weight"] = rng.normal(0, 0.3, (config["vocab_size"], embed))
    linear = {
        "self_attn.q_proj": (q_dim, embed),
        "self_attn.k_proj": (kv_dim, embed),
        "self_attn.v_proj": (kv_dim, embed),
        "self_attn.o_proj": (embed, q_dim),
        "mlp.gate_proj": (mlp, embed),
        "mlp.up_proj": (mlp, embed),
        "mlp.down_proj": (embed, mlp),
    }
    for layer in range(config["num_hidden_layers"]):
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{name}.weight"] = rng.uniform(0.5, 1.5, embed)
        for name, shape in linear.items():
            weights[f"model.layers.{layer}.{name}.weight"] = rng.normal(0, 1.5 * shape[1] ** -0.5, shape)
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                weights[f"model.layers.{layer}.{name}.bias"] = rng.normal(0, 0.3, shape[0])
    return {name: weight.astype(dtype) for name, weight in weights.items()}


def reciting_weights(*chains):
    """Weights of a model that follows each token of a chain with the next one. No token may lead two ways."""
    weights = random_weights()
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weights[name][:] = 0
    for chain in chains:
        for token, successor in pairwise(chain):
            weights["lm_head.weight"][successor] += weights["model.embed_tokens.weight"][token]
    return weights


def write_checkpoint(folder, weights=None, tokenizer=byte_level, template=TEMPLATE, **config_changes):
    """A change to None removes the key."""
    config = {key: value for key, value in (CONFIG | config_changes).items() if value is not None}
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    save_file(random_weights(config) if weights is None else weights, folder / "model.safetensors", {"format": "pt"})
    if tokenizer:
        tokenizer().save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
        write_json(folder / "tokenizer_config.json", settings | {"chat_template": template})
    return folder


def split_weights(folder, weights):
    """Replace the single file by two and an index."""
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"model-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for file in set(weight_map.values()):
        save_file({name: weights[name] for name in weights if weight_map[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    return weight_map


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


def random_ids(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB, length).tolist()
