"""What each value of `quantize` means: a block format for each of a model's matrices.

The K-quant mixes are those of llama.cpp's quantiser, tensor for tensor.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from einloom._storage.block_table import FORMATS, BlockFormat
from einloom.families._layer import Layer
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.roles import OUTPUT, role_of
from einloom.models._families.llama import Llama
from einloom.models._families.qwen2 import Qwen2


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
_ROLE_IN_BLOCK = re.compile(r"blk\.(\d+)\.(\w+)")


def mixed_formats(architecture: Architecture, quantize: str | None) -> dict[str, BlockFormat]:
    """By parameter. A matrix whose rows fit no block is left out."""
    if quantize is None:
        return {}
    formats = {}
    for layer in architecture.matrices():
        name, depth = layer.weight, math.prod((layer.outputs if layer.is_embedding else layer.inputs).values())
        format_ = fitting(_wanted(MIXES[quantize], architecture, layer), depth)
        is_matrix = len(layer.inputs) == len(layer.outputs) == 1
        if format_ is not None and is_matrix and name not in architecture.aliases:
            formats[name] = format_
    return formats


def fitting(name: str, depth: int) -> BlockFormat | None:
    """This format, or for rows that are not a multiple of its block, one with short blocks that is as precise."""
    choices = FORMATS[name], FORMATS[_WITH_SHORT_BLOCKS.get(name, name)]
    return next((format_ for format_ in choices if depth % format_.block == 0), None)


def _wanted(mix: _Mix, architecture: Architecture, layer: Layer) -> str:
    if (found := _ROLE_IN_BLOCK.fullmatch(role_of(layer))) is None:
        return mix.embedding if layer.is_embedding and _has_own_head(architecture) else mix.head
    block, role = int(found[1]), found[2]
    if role in (*_VALUES, "ffn_down", "ffn_down_exps") and _gets_more_bits(block, architecture.blocks):
        return mix.sensitive
    if role in _VALUES and mix.usual == "q4_k" and _is_70b(architecture):
        return "q5_k"  # eight query heads share each value head there, so the bit costs next to nothing
    return mix.usual


def _has_own_head(architecture: Architecture) -> bool:
    return any(role_of(layer) == OUTPUT and not layer.tied_to for layer in architecture.matrices())


def _gets_more_bits(block: int, blocks: int) -> bool:
    """The first and the last eighth, and every third block between them."""
    first_eighth, last_eighth = blocks // 8, 7 * blocks // 8
    return block < first_eighth or block >= last_eighth or (block - first_eighth) % 3 == 2


def _is_70b(architecture: Architecture) -> bool:
    """llama.cpp goes by the number of blocks, and tells it from the older 65B Llama by the shared heads."""
    family = architecture.family
    is_grouped_llama = type(family) is Llama and family.heads.group > 1
    return architecture.blocks == 80 and (type(family) is Qwen2 or is_grouped_llama)
