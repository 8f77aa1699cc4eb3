"""What each value of `quantize` means: a block format for each of a model's matrices.

The K-quant mixes are those of llama.cpp's quantiser, tensor for tensor.
"""

from __future__ import annotations

import math
import re
from functools import cached_property
from typing import NamedTuple

from einloom._storage.block_table import FORMATS, BlockFormat
from einloom.families._layer import Layer
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.roles import OUTPUT, role_of
from einloom.models._families.llama import Llama
from einloom.models._families.mistral import Mistral
from einloom.models._families.qwen2 import Qwen2
from einloom.models._families.qwen3_5 import Qwen35


class _Mix(NamedTuple):
    usual: str
    sensitive: str  # for the values and the MLP's last layer, in about half of the blocks
    embedding: str  # unless it is also the head
    head: str


MIXES = {
    "q8_0": _Mix("q8_0", "q8_0", "q8_0", "q8_0"),
    # Four bits in the embedding and the head would cost more accuracy than they do in all the blocks together.
    "q4_0": _Mix("q4_0", "q4_0", "q8_0", "q8_0"),
    "q4_k_m": _Mix("q4_k", "q6_k", "q4_k", "q6_k"),
    "q5_k_m": _Mix("q5_k", "q6_k", "q5_k", "q6_k"),
    "q6_k": _Mix("q6_k", "q6_k", "q6_k", "q6_k"),
}
_WITH_SHORT_BLOCKS = {"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
_VALUES = ("attn_v", "attn_qkv")
_LAST_OF_MLP = ("ffn_down", "ffn_down_exps", "ffn_down_shexp")
_KEPT_IN_FLOATS = "per_layer_model_projection"  # Gemma 4's
_ROLE_IN_BLOCK = re.compile(r"blk\.(\d+)\.(\w+)")


def mixed_formats(architecture: Architecture, quantize: str | None) -> dict[str, BlockFormat]:
    """By parameter. A matrix whose rows fit no block is left out."""
    if quantize is None:
        return {}
    formats, chooser = {}, _Chooser(MIXES[quantize], architecture)
    for layer in filter(is_mixed, architecture.matrices()):
        name, depth = layer.weight, math.prod((layer.outputs if layer.is_embedding else layer.inputs).values())
        format_ = fitting(chooser.wanted(layer), depth)
        if format_ is not None and name not in architecture.aliases:
            formats[name] = format_
    return formats


def is_mixed(layer: Layer) -> bool:
    """Whether a mix has a say in its format."""
    return len(layer.inputs) == len(layer.outputs) == 1 and not layer.name.endswith(_KEPT_IN_FLOATS)


def fitting(name: str, depth: int) -> BlockFormat | None:
    """This format, or for rows that are not a multiple of its block, one with short blocks that is as precise."""
    choices = FORMATS[name], FORMATS[_WITH_SHORT_BLOCKS.get(name, name)]
    return next((format_ for format_ in choices if depth % format_.block == 0), None)


class _Chooser:
    def __init__(self, mix: _Mix, architecture: Architecture) -> None:
        self._mix, self._architecture = mix, architecture
        self._roles = {layer.weight: role_of(layer) for layer in architecture.matrices()}
        self._has_eight_experts = any(layer.experts == 8 for layer in architecture.matrices())

    def wanted(self, layer: Layer) -> str:
        mix = self._mix
        if (found := _ROLE_IN_BLOCK.fullmatch(self._roles[layer.weight])) is None:
            return mix.embedding if layer.is_embedding and self._has_own_head else mix.head
        block, role = int(found[1]), found[2]
        if role == "attn_gate" and type(self._architecture.family) is Qwen35:
            role = "attn_qkv"  # with which its files fuse it
        if self._has_eight_experts:  # Mixtral's attention is so small a share that llama.cpp spends more on it
            if role in (*_VALUES, "attn_k"):
                return "q8_0"
            if role == "attn_output" and mix.usual == "q4_k":
                return "q5_k"
        if role in _VALUES:
            return self._of_values(block)
        is_sensitive = role in _LAST_OF_MLP and _gets_more_bits(block, self._architecture.blocks)
        return mix.sensitive if is_sensitive else mix.usual

    def _of_values(self, block: int) -> str:
        """Only the blocks that have values count."""
        if _gets_more_bits(self._blocks_with_values.index(block), len(self._blocks_with_values)):
            return self._mix.sensitive
        # Eight query heads share each value head in a 70B model, so the bit costs next to nothing.
        return "q5_k" if self._mix.usual == "q4_k" and _is_70b(self._architecture) else self._mix.usual

    @cached_property
    def _blocks_with_values(self) -> list[int]:
        found = filter(None, map(_ROLE_IN_BLOCK.fullmatch, self._roles.values()))
        return sorted({int(role[1]) for role in found if role[2] in _VALUES})

    @cached_property
    def _has_own_head(self) -> bool:
        layers = self._architecture.matrices()
        return any(self._roles[layer.weight] == OUTPUT and not layer.tied_to for layer in layers)


def _gets_more_bits(block: int, blocks: int) -> bool:
    """The first and the last eighth, and every third block between them."""
    first_eighth, last_eighth = blocks // 8, 7 * blocks // 8
    return block < first_eighth or block >= last_eighth or (block - first_eighth) % 3 == 2


def _is_70b(architecture: Architecture) -> bool:
    """llama.cpp goes by the number of blocks, and tells it from the older 65B Llama by the shared heads."""
    family = architecture.family
    is_grouped_llama = (type(family) is Llama or type(family) is Mistral) and family.heads.group > 1
    return architecture.blocks == 80 and (type(family) is Qwen2 or is_grouped_llama)
