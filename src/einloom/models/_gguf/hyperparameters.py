"""An architecture as a GGUF file describes it, if llama.cpp has its equal."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np

from einloom._errors import CheckpointError, warn
from einloom._formats.config import Settings
from einloom._formats.gguf import rope as stored_rope
from einloom._formats.gguf.architectures.base import WINDOW, GgufArchitecture, split_block, split_suffix
from einloom._formats.gguf.architectures.experts import GATE, GATE_APART
from einloom._formats.gguf.architectures.registry import ARCHITECTURES, read_file_config
from einloom._formats.gguf.writer import Metadata
from einloom._records import record
from einloom._storage.dtypes import FLOAT32, Array
from einloom.families._family import Family
from einloom.families._rope import RotaryPositions
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.encoder import Encoder
from einloom.models._architecture.text import TextArchitecture
from einloom.models._families.gemma3 import Gemma3
from einloom.models._families.gemma4 import Gemma4
from einloom.models._families.gpt_oss import GptOss
from einloom.models._families.granite import Granite, GraniteMoe
from einloom.models._families.lfm2 import Lfm2
from einloom.models._families.llama import Llama
from einloom.models._families.mistral import Mistral
from einloom.models._families.phi3 import Phi3
from einloom.models._families.qwen2 import Qwen2
from einloom.models._families.qwen3 import Qwen3, Qwen3Moe
from einloom.models._families.qwen3_5 import Qwen35, Qwen35Moe
from einloom.models._families.smollm3 import SmolLm3
from einloom.models._gguf.rope import turn_alike, written_rope
from einloom.models._registry import read_architecture

# By exact class, since a subclass computes something else.
_FILE_NAMES: dict[type[Family], str] = {
    Llama: "llama",
    Mistral: "llama",
    Qwen2: "qwen2",
    Qwen3: "qwen3",
    Qwen3Moe: "qwen3moe",
    Qwen35: "qwen35",
    Qwen35Moe: "qwen35moe",
    Gemma3: "gemma3",
    Gemma4: "gemma4",
    GptOss: "gpt-oss",
    Phi3: "phi3",
    SmolLm3: "smollm3",
    Granite: "granite",
    GraniteMoe: "granitemoe",
    Lfm2: "lfm2",
}
# The options of a config that a family's attributes come from.
_OPTIONS = {
    "activation": "hidden_activation",
    "is_sparse": "mlp_only_layers or decoder_sparse_step",
    "limit": "swiglu_limit",
    "normalises_choices": "norm_topk_prob",
    "output_bias": "attention_bias",
    "qkv_bias": "attention_bias",
    "rope": "rope_parameters",
    "rope_of": "rope_parameters",
    "scale": "query_pre_attn_scalar",
    "steepness": "swiglu_alpha",
    "window_rope": "rope_parameters",
    "windows": "sliding_window or layer_types",
}
# An adapter may have changed these since the family read its config. They show in the shapes of the weights.
_STALE = ("vocab", "tied_head", "per_layer_vocab", "later_mlp")
_BIAS_OPTIONS = {"attn": "attention_bias", "ffn": "mlp_bias", "shortconv": "conv_bias"}
_YARN_IN_LLAMA_CPP = {stored_rope.BETA_FAST: 32, stored_rope.BETA_SLOW: 1, stored_rope.TRUNCATES: True}
_WITHOUT_WINDOWS = ("llama", "phi3")


class FileLayout(NamedTuple):
    model: TextArchitecture
    architecture: GgufArchitecture
    metadata: Metadata
    rope_tensors: dict[str, Array]

    def warn_of_losses(self, source: object) -> None:
        if isinstance(self.model, Encoder):
            warn(
                f"{source} predicts no tokens, and a GGUF file records neither that nor how it embeds; "
                "run the file only for embeddings, with llama.cpp's --pooling"
            )
        window, name = self.architecture.keys.count(WINDOW, 0), self.architecture.name
        if name in _WITHOUT_WINDOWS and 0 < window < self.model.context_length:
            warn(
                f"llama.cpp does not apply the sliding_window of {source}, so it will compute other results after "
                f"{window:,} tokens; give it a context of at most that"
            )


@record
class _Planned:
    """A tensor that the file will have. Only RoPE's are ever read."""

    shape: tuple[int, ...]
    values: Array | None = None

    def array(self) -> Array:
        return np.zeros(self.shape, FLOAT32) if self.values is None else self.values


class _NoEqualError(Exception):
    """llama.cpp would not load the file, or would compute something else."""


def require_writable(architecture: Architecture, config: Settings, source: object) -> FileLayout:
    try:
        if (name := _FILE_NAMES.get(type(architecture.family))) is None:
            known = ", ".join(dict.fromkeys(_FILE_NAMES.values()))
            _refuse(f"it is a {config.text('model_type')} model, and einloom writes {known}")
        if isinstance(architecture, Encoder) and architecture.labels:
            _refuse("it is a classifier, whose head einloom does not write")
        return _layout(cast(TextArchitecture, architecture), ARCHITECTURES[name])
    except (_NoEqualError, CheckpointError) as cause:
        raise CheckpointError(f"{source} cannot be written as GGUF: {cause}; save it to a folder instead") from None


def _refuse(cause: str) -> NoReturn:
    raise _NoEqualError(cause)


def _layout(model: TextArchitecture, kind: type[GgufArchitecture]) -> FileLayout:
    rope = written_rope(kind.rope_of(model.family), kind.rope_tensors, kind.needs_rope_divisors)
    keys = kind.keys_of(model.family) | {"vocab_size": model.vocab} | rope.keys
    if not set(rope.tensors) <= set(kind.rope_tensors):
        _refuse(f"its rope_type scales each frequency on its own, which llama.cpp cannot do for {kind.name}")
    for key, usual in _YARN_IN_LLAMA_CPP.items():
        # It runs the published gpt-oss with rounded ends all the same.
        if keys.get(key, usual) != usual and (kind.name, key) != ("gpt-oss", stored_rope.TRUNCATES):
            _refuse(f"llama.cpp would take its {key.partition('yarn_')[2]} to be {str(usual).lower()}")
    architecture = kind(Settings(keys, "its file", f"{kind.name}."))
    if obstacle := architecture.obstacle():
        _refuse(obstacle)

    shapes = _stored_shapes(model, architecture)
    _require_loadable_biases(shapes, architecture)
    metadata = {f"{kind.name}.{key}": value for key, value in keys.items()}
    tensors = {name: _Planned(shape) for name, shape in shapes.items()}
    tensors |= {name: _Planned(values.shape, values) for name, values in rope.tensors.items()}
    _, config = read_file_config(Settings(metadata | {"general.architecture": kind.name}, "its file"), tensors)
    config[GATE_APART] = f"blk.0.{GATE}.weight" in shapes
    reread = read_architecture(Settings(config, "its file"))
    _require_same_family(model.family, reread.family, kind.name)
    for name, shape in _stored_shapes(reread, architecture).items():
        if shapes.get(name) != shape:
            _refuse(f"llama.cpp needs its {name!r} to have the shape {list(shape)}")
    return FileLayout(model, architecture, metadata, rope.tensors)


def _stored_shapes(model: Architecture, architecture: GgufArchitecture) -> dict[str, tuple[int, ...]]:
    """Before any are fused or cut."""
    shapes = {}
    for usual, axes in replace(model, updates={}).param_shapes():
        name, link = architecture.stored_as(usual)
        shapes[name] = link.stored_shape(tuple(axes.values()))
    return shapes


def _require_loadable_biases(shapes: dict[str, tuple[int, ...]], architecture: GgufArchitecture) -> None:
    for name in shapes:
        module, suffix = split_suffix(split_block(name, "blk.")[1])
        if suffix == ".bias" and module not in architecture.biases:
            option = next((option for start, option in _BIAS_OPTIONS.items() if module.startswith(start)), name)
            _refuse(f"it has {option}, which llama.cpp cannot load for {architecture.name}")


def _require_same_family(own: Family, reread: Family, name: str) -> None:
    context = own.context_length
    for attribute in vars(own) | vars(reread):
        first, second = (getattr(family, attribute, None) for family in (own, reread))
        if attribute == "windows":
            first, second = ([min(window or context, context) for window in side or ()] for side in (first, second))
        if attribute not in _STALE and not _are_alike(first, second, context):
            _refuse(f"llama.cpp's {name} cannot have its {_OPTIONS.get(attribute, attribute)}")


def _are_alike(first: Any, second: Any, context: int) -> bool:
    if isinstance(first, RotaryPositions) and isinstance(second, RotaryPositions):
        return turn_alike(first, second, context)
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_are_alike(first[key], second[key], context) for key in first)
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second)
    return bool(first == second)
