"""From a config to the architecture of its family."""

from __future__ import annotations

from collections.abc import Callable

from einloom._formats.config import Settings
from einloom.models._architecture.base import Architecture
from einloom.models._families.bert import read_bert
from einloom.models._families.gpt2 import read_gpt2
from einloom.models._families.gpt_neox import read_gpt_neox
from einloom.models._families.llama import read_llama
from einloom.models._families.qwen import read_qwen2, read_qwen3
from einloom.models._families.vit import read_vit

Reader = Callable[[Settings], Architecture]

# By the config's model_type.
_DECODERS: dict[str, Reader] = {
    "llama": read_llama,
    "qwen2": read_qwen2,
    "qwen3": read_qwen3,
    "gpt_neox": read_gpt_neox,
    "gpt2": read_gpt2,
}
_FAMILIES: dict[str, Reader] = _DECODERS | {"bert": read_bert, "vit": read_vit}


def read_architecture(config: Settings) -> Architecture:
    family = config.text("model_type")
    config.allow_only("model_type", *_FAMILIES)
    config.allow_only("quantization_config")
    config.allow_only("per_layer_config", {})
    if family in _DECODERS:
        names = config.texts("architectures")
        if names and not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names):
            config.unsupported("architectures", "use a checkpoint that predicts text (...ForCausalLM)")
        config.allow_only("is_causal", True)
    return _FAMILIES[family](config)
