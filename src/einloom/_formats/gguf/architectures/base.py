"""What llama.cpp's decoders have in common."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from einloom._errors import CheckpointError
from einloom._formats.config import Settings
from einloom._formats.gguf.links import AxisSwap, FusedTensor, TensorLink
from einloom._formats.gguf.rope import SCALING_KEYS, ListedTensor, rope_parameters

FULL, SLIDING = "full_attention", "sliding_attention"
TOKEN_TABLE, HEAD = "token_embd.weight", "output.weight"
WINDOW, WINDOW_PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"

KeyValues = dict[str, Any]  # some of a file's metadata, or of a config
TensorList = Mapping[str, ListedTensor]
LinkTable = dict[str, str | TensorLink]

_USUAL_BLOCK = "model.layers."
_SUFFIX = re.compile(r"(.*?)(\.weight|\.bias|)")

ATTENTION: LinkTable = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
HEAD_NORMS: LinkTable = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
MLP: LinkTable = {"ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj"}
QKV_BIASES = ("attn_q", "attn_k", "attn_v")


class GgufArchitecture:
    """A file's keys, without their prefix, and what follows from them.

    `config` is all that llama.cpp takes a file to mean, with what it hard-codes. So writing needs no list of refusals:
    it reads its own keys back, and compares the family that they give with the model's. `family` is an instance of
    the model's class in `models/_families`.
    """

    name: ClassVar[str]  # general.architecture
    model_type: ClassVar[str]
    class_name: ClassVar[str]

    harmless_keys: ClassVar[tuple[str, ...]] = ("vocab_size", *SCALING_KEYS)
    usual_norm_eps: ClassVar[float | None] = None
    rope_tensors: ClassVar[tuple[str, ...]] = ()  # those that llama.cpp loads
    needs_rope_divisors: ClassVar[bool] = False
    biases: ClassVar[tuple[str, ...]] = QKV_BIASES  # the modules for which it loads one
    rotates_pairs: ClassVar[bool] = False  # neighbouring features, where Transformers rotates a head's two halves
    has_square_queries: ClassVar[bool] = False  # it takes the heads to add up to the hidden size
    needs_head: ClassVar[bool] = False  # it cannot tie one to the embedding

    def __init__(self, keys: Settings) -> None:
        self.keys = keys
        self.blocks = keys.layer_count("block_count")
        self.embed, self.heads = keys.size("embedding_length"), self.uniform("attention.head_count")
        self.dim = keys.size("attention.key_length", self.embed // self.heads)

    @classmethod
    def keys_of(cls, family: Any) -> KeyValues:
        """But for those of RoPE's scaling."""
        return {
            "block_count": family.layers,
            "context_length": family.context_length,
            "embedding_length": family.embed["embed"],
            "feed_forward_length": family.mlp["mlp"],
            "attention.head_count": family.heads.kv_heads * family.heads.group,
            "attention.head_count_kv": family.heads.kv_heads,
            "attention.key_length": family.heads.dim,
            "attention.value_length": family.heads.dim,
            "attention.layer_norm_rms_epsilon": family.norm_eps,
        }

    @classmethod
    def rope_of(cls, family: Any) -> Any:
        """That of the layers without a window."""
        return family.rope

    def obstacle(self) -> str | None:
        """Why llama.cpp cannot run a file with these keys, although einloom can."""
        if self.has_square_queries and self.heads * self.dim != self.embed:
            return f"llama.cpp needs a {self.name} model's head_dim times its num_attention_heads to be its hidden_size"
        return None

    def config(self, tensors: TensorList) -> KeyValues:
        if TOKEN_TABLE not in tensors:
            origin = self.keys._origin
            raise CheckpointError(f"{origin} lacks the tensor {TOKEN_TABLE!r}; use a file with the model's weights")
        self.keys.allow_only("attention.value_length", self.dim)
        self.keys.allow_only("attention.causal", True)
        return {
            "architectures": [self.class_name],
            "model_type": self.model_type,
            "vocab_size": tensors[TOKEN_TABLE].shape[0],
            "hidden_size": self.embed,
            "intermediate_size": self.mlp_size(),
            "num_hidden_layers": self.blocks,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.dim,
            "max_position_embeddings": self.keys.size("context_length"),
            "rms_norm_eps": self.keys.number("attention.layer_norm_rms_epsilon", self.usual_norm_eps),
            "rope_parameters": self.rope(tensors),
            "attention_bias": any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in tensors),
            "mlp_bias": "blk.0.ffn_up.bias" in tensors,
            "tie_word_embeddings": HEAD not in tensors,
        }

    def mlp_size(self) -> int:
        return self.uniform("feed_forward_length")

    @cached_property
    def kv_heads(self) -> int:
        return self.uniform("attention.head_count_kv", self.heads)

    def rope(self, tensors: TensorList) -> KeyValues:
        self.keys.allow_only("rope.dimension_count", self.dim)
        return rope_parameters(self.keys, tensors, self.dim)

    def partial_rope(self, tensors: TensorList) -> KeyValues:
        turning = self.keys.size("rope.dimension_count", self.dim)
        # Transformers rounds the product down, and the nearest float may lie just below the share.
        share = turning / self.dim if int(turning / self.dim * self.dim) == turning else (turning + 0.5) / self.dim
        return rope_parameters(self.keys, tensors, turning) | {"partial_rotary_factor": share}

    def outer_tensors(self) -> LinkTable:
        """By their names in the file, which for a module is without ".weight" or ".bias"."""
        return {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}

    def block_tensors(self) -> LinkTable:
        links = ATTENTION | MLP | {"ffn_norm": "post_attention_layernorm"}
        if self.rotates_pairs:
            pairs = AxisSwap(2, self.dim // 2)
            links |= {f"attn_{part}": TensorLink(f"self_attn.{part}_proj", rows=pairs) for part in "qk"}
        return links

    def fused_tensors(self, block: int) -> list[FusedTensor]:
        return [fused_qkv(self.heads * self.dim, self.kv_heads * self.dim)]

    def is_extra(self, name: str) -> bool:
        """Whether a tensor has no part in the next token of a text, such as one of an image encoder."""
        return name.startswith(("v.", "a.", "mm."))

    def link_of(self, stored: str) -> tuple[str, TensorLink] | None:
        """With the checkpoint's whole name for the tensor."""
        block, own = split_block(stored, "blk.")
        links = self._outer_links if block is None else self._block_links
        module, suffix = (own, "") if own in links else split_suffix(own)
        if module not in links:
            return None
        return ("" if block is None else f"{_USUAL_BLOCK}{block}.") + links[module].usual + suffix, links[module]

    def stored_as(self, usual: str) -> tuple[str, TensorLink]:
        """The other way."""
        block, own = split_block(usual, _USUAL_BLOCK)
        links = self._outer_links if block is None else self._block_links
        names = {link.usual: stored for stored, link in reversed(links.items())}  # of two spellings, the first
        module, suffix = (own, "") if own in names else split_suffix(own)
        return ("" if block is None else f"blk.{block}.") + names[module] + suffix, links[names[module]]

    def per_block(self, key: str, default: int | None = None) -> list[int]:
        """A key may have one number for all the blocks, or a list."""
        if not isinstance(self.keys.values.get(key), list):
            return [self.keys.size(key, default)] * self.blocks
        if len(numbers := self.keys.integers(key)) < self.blocks:
            self.keys.invalid(key, f"a number, or one for each of the {self.blocks} blocks")
        return numbers[: self.blocks]

    def uniform(self, key: str, default: int | None = None) -> int:
        """The number that all blocks have, except those with 0, which lack the part."""
        numbers = set(self.per_block(key, default)) - {0}
        if len(numbers) != 1 or min(numbers) < 0:
            self.keys.unsupported(key, "einloom implements one positive number for all the blocks")
        return numbers.pop()

    def flags(self, key: str) -> list[bool]:
        values = self.keys.values.get(key)
        if not (isinstance(values, list) and len(values) >= self.blocks and all(value in (0, 1) for value in values)):
            self.keys.invalid(key, f"true or false for each of the {self.blocks} blocks")
        return list(map(bool, values[: self.blocks]))

    def window_types(self, period: int) -> list[str]:
        """Unless the file has a pattern, the last block of each `period` has no window."""
        if isinstance(self.keys.values.get(WINDOW_PATTERN), list):
            slides = self.flags(WINDOW_PATTERN)
        else:
            slides = all_but_each(self.keys.size(WINDOW_PATTERN, period), self.blocks)
        return [SLIDING if own else FULL for own in slides]

    @cached_property
    def _outer_links(self) -> dict[str, TensorLink]:
        return as_links(self.outer_tensors())

    @cached_property
    def _block_links(self) -> dict[str, TensorLink]:
        return as_links(self.block_tensors())


def as_links(table: LinkTable) -> dict[str, TensorLink]:
    return {stored: TensorLink(link) if isinstance(link, str) else link for stored, link in table.items()}


def fused_qkv(queries: int, keys: int, is_whole: bool = False) -> FusedTensor:
    return FusedTensor("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys}, is_whole, is_whole)


def all_but_each(period: int, blocks: int) -> list[bool]:
    return [(block + 1) % period != 0 for block in range(blocks)]


def window_keys(family: Any, period: int | None = None) -> KeyValues:
    """With a pattern, unless that is the `period` which llama.cpp assumes."""
    slides = [window is not None for window in family.windows]
    if not any(slides):
        return {}
    is_usual = period is not None and slides == all_but_each(period, family.layers)
    return {WINDOW: max(filter(None, family.windows))} | ({} if is_usual else {WINDOW_PATTERN: slides})


def split_block(name: str, prefix: str) -> tuple[int | None, str]:
    found = re.fullmatch(rf"{re.escape(prefix)}([0-9]{{1,9}})\.(.+)", name)
    return (int(found[1]), found[2]) if found else (None, name)


def split_suffix(name: str) -> tuple[str, str]:
    found = _SUFFIX.fullmatch(name)
    return (found[1], found[2]) if found else (name, "")
