"""What the architectures with experts share."""

from __future__ import annotations

from typing import Any

from einloom._formats.gguf.architectures.base import GgufArchitecture, KeyValues, LinkTable
from einloom._formats.gguf.links import FusedTensor

GATE_UP, GATE, UP = "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps"
EXPERT_SIZE = "expert_feed_forward_length"
# A checkpoint has one stack for the gates and `up`, but one tensor cannot have two formats. If a file's differ, this
# key of the config tells the family to take the halves as two stacks, with these ends on their names.
GATE_APART, GATE_HALF, UP_HALF = "einloom_gate_apart", ".gate", ".up"


def expert_keys(family: Any) -> KeyValues:
    return {"expert_count": family.experts.count, "expert_used_count": family.experts.chosen}


def expert_counts(architecture: GgufArchitecture, count_key: str, chosen_key: str) -> KeyValues:
    return {count_key: architecture.keys.size("expert_count"), chosen_key: architecture.uniform("expert_used_count")}


def expert_tensors(gate_up: str, down: str) -> LinkTable:
    halves = {f"{GATE}.weight": gate_up + GATE_HALF, f"{UP}.weight": gate_up + UP_HALF}
    return {f"{GATE_UP}.weight": gate_up, "ffn_down_exps.weight": down, **halves}


def fused_gate_up(size: int, is_written_whole: bool = False) -> FusedTensor:
    return FusedTensor(GATE_UP, {GATE: size, UP: size}, True, is_written_whole)
