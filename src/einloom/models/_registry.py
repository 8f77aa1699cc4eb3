"""From a config to the architecture of its family."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import Any

from einloom._errors import ArgumentError
from einloom._formats.config import Settings
from einloom.families._family import DecoderFamily, EncoderFamily, Family, ImageFamily
from einloom.families._registered import installed_family, registered_family
from einloom.models._architecture.base import Architecture
from einloom.models._architecture.decoder import Decoder
from einloom.models._architecture.encoder import Encoder
from einloom.models._architecture.image import ImageArchitecture

# By the config's model_type: a module of `_families`, which is imported only if it is needed, and its class.
_BUILT_IN = {
    "llama": "llama:Llama",
    "mistral": "mistral:Mistral",
    "qwen2": "qwen2:Qwen2",
    "qwen3": "qwen3:Qwen3",
    "qwen3_moe": "qwen3:Qwen3Moe",
    "qwen3_5_text": "qwen3_5:Qwen35",
    "qwen3_5_moe_text": "qwen3_5:Qwen35Moe",
    "gemma3_text": "gemma3:Gemma3",
    "gemma4_text": "gemma4:Gemma4",
    "gpt_oss": "gpt_oss:GptOss",
    "phi3": "phi3:Phi3",
    "smollm3": "smollm3:SmolLm3",
    "granite": "granite:Granite",
    "granitemoe": "granite:GraniteMoe",
    "lfm2": "lfm2:Lfm2",
    "gpt_neox": "gpt_neox:GptNeoX",
    "gpt2": "gpt2:Gpt2",
    "bert": "bert:Bert",
    "roberta": "roberta:Roberta",
    "xlm-roberta": "roberta:Roberta",
    "distilbert": "distilbert:DistilBert",
    "mpnet": "mpnet:MpNet",
    "modernbert": "modernbert:ModernBert",
    "vit": "vit:Vit",
}
# Those whose text model computes for a text what the whole does, with the type that it has unless it names one.
_MULTIMODAL = {
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
}
_FAMILIES = "einloom.models._families"
_PREDICTS_TEXT = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_READS_TEXT = ("ForSequenceClassification", "Model")


def read_architecture(config: Settings) -> Architecture:
    family = _read_checked_family(config)
    architecture = _kind_of(family, config).of(family)
    return replace(architecture, is_multimodal=_is_multimodal(config))


def read_kind(config: Settings) -> type[Architecture]:
    """Checks the config as well, but does not run the family's code."""
    return _kind_of(_read_checked_family(config), config)


def _is_multimodal(config: Settings) -> bool:
    return config.text("model_type") in _MULTIMODAL and registered_family(config.text("model_type")) is None


def _read_checked_family(config: Settings) -> Any:
    own = _text_config(config, _MULTIMODAL[config.text("model_type")]) if _is_multimodal(config) else config
    family = _read_family(own)
    if "quantization_config" in config and config.section("quantization_config").values.get("quant_method") != "mxfp4":
        config.unsupported("quantization_config", "use a checkpoint without it, or a GGUF file")
    return family


def _text_config(config: Settings, usual_type: str) -> Settings:
    """A head that turns out to be stored, and to differ from the embedding, is untied later."""
    text = config.section("text_config").with_defaults(model_type=usual_type)
    is_tied = config.flag("tie_word_embeddings", True) or text.flag("tie_word_embeddings", False)
    return text.with_values(tie_word_embeddings=is_tied)


def _read_family(config: Settings) -> Family:
    model_type = config.text("model_type")
    kind = registered_family(model_type) or _built_in_family(model_type) or installed_family(model_type)
    if kind is None:
        known = ", ".join(f'"{name}"' for name in _BUILT_IN | _MULTIMODAL)
        config.unsupported("model_type", f"einloom implements {known}; el.families.register adds another")
    if kind.__module__.startswith(_FAMILIES) and kind.__name__ != "Gemma4":
        config.allow_only("per_layer_config", {})
    family = kind(config)
    if not (isinstance(length := getattr(family, "context_length", None), int) and length > 0):
        raise ArgumentError(f"{kind.__name__} must set context_length to a positive integer, not {length!r:.80}")
    return family


def _built_in_family(model_type: str) -> type[Family] | None:
    if model_type not in _BUILT_IN:
        return None
    module, name = _BUILT_IN[model_type].split(":")
    kind: type[Family] = getattr(import_module(f"{_FAMILIES}.{module}"), name)
    return kind


def _kind_of(family: Family, config: Settings) -> type[ImageArchitecture | Encoder | Decoder]:
    if isinstance(family, ImageFamily):
        return ImageArchitecture
    if isinstance(family, EncoderFamily):
        return Encoder
    assert isinstance(family, DecoderFamily)
    config.allow_only("is_causal", family.causal)
    names = config.texts("architectures")
    predicts = not names or any(name.endswith(_PREDICTS_TEXT) for name in names)
    if not (predicts or any(name.endswith(_READS_TEXT) for name in names)):
        config.unsupported(
            "architectures", "einloom implements ...ForCausalLM, ...ForSequenceClassification and ...Model"
        )
    return Decoder if predicts and family.causal else Encoder
