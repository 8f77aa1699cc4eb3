"""Checkpoints with the shapes of published models, and random weights. Speed does not depend on their values."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

import numpy as np

from einloom._formats.deferred import Deferred
from einloom._formats.safetensors import write_tensor_file
from einloom._storage.dtypes import BFLOAT16
from einloom.families import Settings
from einloom.models._registry import read_architecture

CONFIGS = {
    "smollm2-1.7b": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "max_position_embeddings": 8192,
        "rope_theta": 130_000,
    },
    "granite-1b-a400m": {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "vocab_size": 49_155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "attention_multiplier": 1 / 64,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "max_position_embeddings": 131_072,
        "rope_theta": 1.5e6,
    },
    "qwen3.5-0.8b": {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "gemma-3-1b": {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 1152,
        "intermediate_size": 6912,
        "num_hidden_layers": 26,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "max_position_embeddings": 32_768,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
}
_SHARED = {"rms_norm_eps": 1e-6, "tie_word_embeddings": True, "dtype": "bfloat16"}


def write_random(name: str, folder: Path, **changes: object) -> Path:
    """It has no tokenizer. `changes` are to its config."""
    config, rng = CONFIGS[name] | _SHARED | changes, np.random.default_rng(0)

    def draw(weight: str, shape: tuple[int, ...]) -> np.ndarray:
        """Near to a trained model, since one in which every block swamps the last would magnify each rounding."""
        if weight.endswith("dt_bias"):
            return rng.uniform(-7, -2, shape).astype(BFLOAT16)
        spread = 0.02 if len(shape) == 2 or "moe" in weight else 0.3
        if weight.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight", "output_linear.weight")):
            spread /= 2 * config["num_hidden_layers"]
        return (rng.standard_normal(shape, np.float32) * np.float32(spread)).astype(BFLOAT16)

    axes = read_architecture(Settings(config, name)).param_shapes()
    shapes = {weight: tuple(sizes.values()) for weight, sizes in axes}
    weights = {weight: Deferred(shape, BFLOAT16, partial(draw, weight, shape)) for weight, shape in shapes.items()}
    write_tensor_file(folder / "model.safetensors", weights, {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
