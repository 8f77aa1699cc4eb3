"""What a GGUF file and a Hugging Face checkpoint call each tensor of the Llama and Qwen families."""

from __future__ import annotations

import re

from einloom._errors import CheckpointError
from einloom._formats.gguf.file import GgufTensor

_OUTER_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_TENSOR_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_USUAL_NAME = re.compile(r"(?:model\.layers\.(\d+)\.)?(.+)\.(weight|bias)")
_GGUF_MODULES = {usual: own for own, usual in (_OUTER_MODULES | _BLOCK_MODULES).items()}
ROPE_DIVISORS = "rope_freqs.weight"


def usual_name(tensor: GgufTensor) -> str:
    if found := _TENSOR_NAME.fullmatch(tensor.name):
        block, module, part = found.groups()
        if block is None and module in _OUTER_MODULES:
            return f"{_OUTER_MODULES[module]}.{part}"
        if block is not None and module in _BLOCK_MODULES:
            return f"model.layers.{block}.{_BLOCK_MODULES[module]}.{part}"
    raise CheckpointError(f"{tensor.path} has the tensor {tensor.name!r}, whose mathematics einloom does not implement")


def gguf_name(usual: str) -> str:
    found = _USUAL_NAME.fullmatch(usual)
    assert found is not None
    block, module, part = found.groups()
    name = f"{_GGUF_MODULES[module]}.{part}"
    return name if block is None else f"blk.{block}.{name}"
