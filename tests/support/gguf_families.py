"""Tiny checkpoints with options that llama.cpp has too."""

from tests.support.families import CONTEXT, write_family

_NEAR, _FAR, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_ORIGINAL = {"original_max_position_embeddings": CONTEXT // 4}
_YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1000.0} | _ORIGINAL
_LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "rope_theta": 10_000.0, "original_max_position_embeddings": 40}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SQUARE_STATE = {"linear_key_head_dim": 32}
_SIX = {"num_hidden_layers": 6, "layer_types": [_NEAR] * 5 + [_FAR]}
_GEMMA_ROPE = {_FAR: _LINEAR_ROPE, _NEAR: {"rope_type": "default", "rope_theta": 200.0}}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64}
_GEMMA4_LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
_GEMMA4_LARGE |= _GEMMA4_EXPERTS | {"num_kv_shared_layers": 0}


def _long_rope(waves):
    factors = {"short_factor": [1 + n / 16 for n in range(waves)], "long_factor": [1.0 + n for n in range(waves)]}
    return {"rope_type": "longrope", "rope_theta": 10_000.0} | _ORIGINAL | factors


VARIANTS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 48}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "llama with YaRN": ("llama", {"rope_parameters": _YARN}),
    "llama with LongRoPE": ("llama", {"rope_parameters": _long_rope(16)}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with linear scaling": ("qwen2", {"rope_parameters": _LINEAR_ROPE}),
    "qwen3": ("qwen3", {}),
    "qwen3 with YaRN's own magnitude": ("qwen3", {"rope_parameters": _YARN | {"attention_factor": 1.3}}),
    "qwen3_moe": ("qwen3_moe", {"rope_parameters": _YARN}),
    "qwen3_5": ("qwen3_5", _SQUARE_STATE | {"linear_num_value_heads": 6}),
    "qwen3_5_moe": ("qwen3_5_moe", _SQUARE_STATE),
    "gemma3": ("gemma3", _SIX | {"rope_parameters": _GEMMA_ROPE, "final_logit_softcapping": 3.0}),
    "gemma3 with another pattern": ("gemma3", {}),
    "gemma4": ("gemma4", {"use_double_wide_mlp": True}),
    "gemma4 with experts": ("gemma4", _GEMMA4_LARGE),
    "gemma4 without a cap": ("gemma4", {"final_logit_softcapping": None}),
    "gpt_oss": ("gpt_oss", {"rope_parameters": _YARN | {"truncate": True}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral with a window": ("mistral", {}),
    "phi3": ("phi3", _ORIGINAL | {"rope_parameters": _long_rope(12) | {"partial_rotary_factor": 0.75}}),
    "phi3 with a window": ("phi3", {"sliding_window": 12}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "no_rope_layer_interval": 4}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", {}),
    "lfm2": ("lfm2", {}),
}

# For blocks of 256, and with enough layers that only some get more bits.
_LONG_ROWS = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4}
_FEW = {"moe_intermediate_size": 256, "num_experts": 3}
_HYBRID = _LONG_ROWS | {"layer_types": [_LINEAR, _FAR, _LINEAR, _LINEAR], "linear_num_value_heads": 8} | _SQUARE_STATE
_WINDOWS = _LONG_ROWS | {"layer_types": [_NEAR, _FAR] * 2}
WIDE = {
    "qwen3_5": ("qwen3_5", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe", _HYBRID | _FEW | {"shared_expert_intermediate_size": 256}),
    "gemma3": ("gemma3", _WINDOWS),
    "gemma4": ("gemma4", _WINDOWS | {"hidden_size_per_layer_input": 64}),
    "gemma4 with experts": ("gemma4", _WINDOWS | _GEMMA4_LARGE | _FEW),
    "eight experts": ("qwen3_moe", _LONG_ROWS | {"num_experts": 8, "num_hidden_layers": 2}),
    "gpt_oss": ("gpt_oss", _WINDOWS | {"num_local_experts": 3}),
    "phi3": ("phi3", _LONG_ROWS),
    "granitemoe": ("granitemoe", _LONG_ROWS | {"num_local_experts": 3}),
    "lfm2": ("lfm2", _LONG_ROWS | {"layer_types": [_FAR, "conv", _FAR, "conv"], "block_multiple_of": 256}),
}


def write_variant(folder, name):
    family, changes = VARIANTS[name]
    return write_family(folder, family, **changes)
