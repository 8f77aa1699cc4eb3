"""What a matrix is called in a plan and in a mix of formats: llama.cpp's name, which is the same in every family."""

from __future__ import annotations

from einloom.families._layer import Layer

TOKEN_TABLE, OUTPUT = "token_embd", "output"

# The ends of the layers' names. An earlier line wins.
_ENDS = {
    "ffn_gate_up_exps": ("experts.gate_up_proj", "input_linear.weight"),
    "ffn_gate_exps": ("experts.gate_up_proj.gate", "input_linear.weight.gate"),
    "ffn_up_exps": ("experts.gate_up_proj.up", "input_linear.weight.up"),
    "ffn_down_exps": ("experts.down_proj", "output_linear.weight"),
    "ffn_gate_shexp": ("shared_expert.gate_proj",),
    "ffn_up_shexp": ("shared_expert.up_proj",),
    "ffn_down_shexp": ("shared_expert.down_proj",),
    "attn_gate": ("in_proj_z",),
    "ssm_alpha": ("in_proj_a",),
    "ssm_beta": ("in_proj_b",),
    "ssm_out": ("linear_attn.out_proj",),
    "shortconv_in": ("conv.in_proj",),
    "shortconv_out": ("conv.out_proj",),
    "attn_qkv": ("qkv_proj", "c_attn", "query_key_value", "in_proj_qkv", "Wqkv"),
    "attn_q": ("q_proj", "query", "q_lin", "attn.q"),
    "attn_k": ("k_proj", "key", "k_lin", "attn.k"),
    "attn_v": ("v_proj", "value", "v_lin", "attn.v"),
    "attn_output": (
        "o_proj", "out_proj", "out_lin", "attn.c_proj", "attention.dense", "attention.output.dense", "attn.o", "attn.Wo"
    ),
    "ffn_gate": ("gate_proj", "w1"),
    "ffn_up": ("up_proj", "gate_up_proj", "w3", "c_fc", "dense_h_to_4h", "intermediate.dense", "lin1", "Wi"),
    "ffn_down": ("down_proj", "w2", "mlp.c_proj", "dense_4h_to_h", "output.dense", "lin2", "mlp.Wo"),
}  # fmt: skip
_DOTTED_ENDS = {role: tuple(f".{end}" for end in ends) for role, ends in _ENDS.items()}


def role_of(layer: Layer) -> str:
    """One that has no usual name keeps its own."""
    if layer.block is None:
        if layer.is_embedding:
            return TOKEN_TABLE if "vocab" in layer.inputs and list(layer.outputs) == ["embed"] else layer.name
        return OUTPUT if {"vocab", "label"} & set(layer.outputs) else layer.name
    own = f".{layer.name}".partition(f".{layer.block}.")[2]
    usual = (role for role, ends in _DOTTED_ENDS.items() if layer.name.endswith(ends))
    return f"blk.{layer.block}.{next(usual, own)}"
