"""How a checkpoint turns text into one vector, as its sentence-transformers files say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from einloom._errors import CheckpointError, warn
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.files import parse_json
from einloom._text.tokenizer_files import read_preset

# Each mode's switch in an older pooling config, in the order in which their vectors are joined.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_PIPELINES = (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
_BUILT_IN_PROMPTS = ("query", "document")
_NO_LIMIT = 1e30  # as a tokenizer stores it


@dataclass(frozen=True)
class SentenceSettings:
    modes: tuple[str, ...]
    normalises: bool
    kept_width: int | None
    max_length: int
    keeps: Literal["start", "end"]  # of a longer text
    prompt: str
    lowers_case: bool


def read_sentence_settings(checkpoint: Checkpoint, positions: int) -> SentenceSettings:
    """A checkpoint without these files gets the mean of its tokens, as in sentence-transformers."""
    if file_names.MODULES in checkpoint.documents:
        pooling, normalises = _read_modules(checkpoint)
    else:
        _warn_of_differences(checkpoint)
        pooling, normalises = checkpoint.settings(file_names.POOLING), False
    encoder, whole = checkpoint.settings(file_names.SENTENCE_ENCODER), checkpoint.settings(file_names.SENTENCE_MODEL)
    _check_encoder(encoder)
    whole.allow_only("model_type", "SentenceTransformer")
    if prompt := _read_prompt(whole):
        pooling.allow_only("include_prompt", True)
    return SentenceSettings(
        modes=_read_modes(pooling),
        normalises=normalises,
        kept_width=whole.size("truncate_dim") if "truncate_dim" in whole else None,
        max_length=min(_read_max_length(checkpoint, encoder), positions),
        keeps=_read_kept_side(checkpoint),
        prompt=prompt,
        lowers_case=encoder.flag("do_lower_case", False),
    )


def _warn_of_differences(checkpoint: Checkpoint) -> None:
    """Without modules.json, sentence-transformers makes up a pipeline of its own."""
    lacking = f"{checkpoint.source} has no {file_names.MODULES}, so sentence-transformers"
    if present := [name for name in file_names.SENTENCE_DOCUMENTS if name in checkpoint.documents]:
        warn(f"{lacking} would ignore {', '.join(present)}, which einloom follows")
    settings = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    if file_names.CHAT_TEMPLATE in checkpoint.documents or "chat_template" in settings:
        warn(f"{lacking} would put each text in the chat template; einloom embeds the texts themselves")


def _check_encoder(encoder: Settings) -> None:
    encoder.allow_only("transformer_task", "feature-extraction")
    encoder.allow_only("module_output_name", "token_embeddings")
    encoder.allow_only("tokenizer_name_or_path")
    for key in ("processing_kwargs", "processor_kwargs", "tokenizer_args", "config_args", "config_kwargs"):
        encoder.allow_only(key, {})
    modalities = encoder.section("modality_config")
    modalities.allow_only("message")
    modalities.section("text").allow_only("method", "forward")
    modalities.section("text").allow_only("method_output_name", "last_hidden_state")


def _read_prompt(whole: Settings) -> str:
    if "default_prompt_name" not in whole:
        return ""
    name, prompts = whole.text("default_prompt_name"), whole.section("prompts")
    may_be_empty = name in prompts.values or name in _BUILT_IN_PROMPTS
    return prompts.text(name, "" if may_be_empty else None)


def _read_max_length(checkpoint: Checkpoint, encoder: Settings) -> int:
    if "max_seq_length" in encoder:
        return encoder.size("max_seq_length")
    tokenizer = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    return int(tokenizer.number("model_max_length" if "model_max_length" in tokenizer.values else "max_len", _NO_LIMIT))


def _read_kept_side(checkpoint: Checkpoint) -> Literal["start", "end"]:
    tokenizer = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    tokenizer.allow_only("truncation_side", "left", "right")
    preset = read_preset(checkpoint, "truncation").text("direction", "right").lower()
    return "end" if tokenizer.text("truncation_side", preset) == "left" else "start"


def _read_modules(checkpoint: Checkpoint) -> tuple[Settings, bool]:
    """The pooling module's config, and whether the vectors are normalised."""
    path = checkpoint.path_of(file_names.MODULES)
    listed = parse_json(checkpoint.documents[file_names.MODULES], path)
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise CheckpointError(f"{path} must hold a list of modules")
    modules = [Settings(module, path) for module in listed]
    kinds = [_kind(module.text("type")) for module in modules]
    if kinds not in _PIPELINES:
        raise CheckpointError(
            f"{path}: the modules {', '.join(kinds)} are not supported; einloom implements {', '.join(_PIPELINES[1])}"
        )
    modules[0].allow_only("path", "")
    modules[1].allow_only("path", file_names.POOLING.partition("/")[0])
    if file_names.POOLING not in checkpoint.documents:
        raise CheckpointError(f"{path} calls for {file_names.POOLING}, which is missing; fetch the checkpoint again")
    return checkpoint.settings(file_names.POOLING), "Normalize" in kinds


def _kind(class_path: str) -> str:
    """The library has moved its classes about. One from elsewhere is the checkpoint's own code, whatever its name."""
    return class_path.rpartition(".")[2] if class_path.startswith("sentence_transformers.") else class_path


def _read_modes(pooling: Settings) -> tuple[str, ...]:
    if "pooling_mode" not in pooling:
        return tuple(mode for mode, switch in _SWITCHES.items() if pooling.flag(switch, False)) or ("mean",)
    given = pooling.values["pooling_mode"]
    modes = [given] if isinstance(given, str) else pooling.texts("pooling_mode")
    if not modes or set(modes) - set(_SWITCHES):
        pooling.unsupported("pooling_mode", f"einloom implements {', '.join(_SWITCHES)}")
    return tuple(modes)
