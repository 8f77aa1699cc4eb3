"""How a checkpoint turns text into one vector, as its sentence-transformers files say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from einloom._errors import CheckpointError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._formats.files import parse_json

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


@dataclass(frozen=True)
class SentenceSettings:
    modes: tuple[str, ...]
    normalises: bool
    kept_width: int | None
    max_length: int
    keeps: Literal["start", "end"]  # of a longer text
    prompt: str
    lowers_case: bool

    def prepared(self, text: str) -> str:
        text = self.prompt + text
        return text.lower() if self.lowers_case else text


def read_sentence_settings(checkpoint: Checkpoint, positions: int) -> SentenceSettings:
    """A checkpoint without these files gets the mean of its tokens, as in sentence-transformers."""
    pooling, normalises = _read_modules(checkpoint)
    encoder, tokenizer = (
        checkpoint.settings(file_names.SENTENCE_ENCODER),
        checkpoint.settings(file_names.TOKENIZER_CONFIG),
    )
    encoder.allow_only("transformer_task", "feature-extraction")
    encoder.allow_only("module_output_name", "token_embeddings")
    for key in ("processing_kwargs", "processor_kwargs", "tokenizer_args", "config_args", "config_kwargs"):
        encoder.allow_only(key, {})
    tokenizer.allow_only("truncation_side", "left", "right")

    whole = checkpoint.settings(file_names.SENTENCE_MODEL)
    whole.allow_only("model_type", "SentenceTransformer")
    prompt = whole.section("prompts").text(whole.text("default_prompt_name")) if "default_prompt_name" in whole else ""
    if prompt:
        pooling.allow_only("include_prompt", True)
    # A tokenizer without a limit stores 1e30.
    limit = (
        encoder.size("max_seq_length") if "max_seq_length" in encoder else tokenizer.number("model_max_length", 1e30)
    )
    return SentenceSettings(
        modes=_read_modes(pooling),
        normalises=normalises,
        kept_width=whole.size("truncate_dim") if "truncate_dim" in whole else None,
        max_length=int(min(limit, positions)),
        keeps="end" if tokenizer.values.get("truncation_side") == "left" else "start",
        prompt=prompt,
        lowers_case=encoder.flag("do_lower_case", False),
    )


def _read_modules(checkpoint: Checkpoint) -> tuple[Settings, bool]:
    """The pooling module's config, and whether the vectors are normalised."""
    path = checkpoint.folder / file_names.MODULES
    if file_names.MODULES not in checkpoint.documents:
        return checkpoint.settings(file_names.POOLING), False
    listed = parse_json(checkpoint.documents[file_names.MODULES], path)
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise CheckpointError(f"{path} must hold a list of modules")
    modules = [Settings(module, path) for module in listed]
    kinds = [module.text("type").rpartition(".")[2] for module in modules]
    if kinds not in _PIPELINES:
        raise CheckpointError(
            f"{path}: the modules {', '.join(kinds)} are not supported; einloom implements {', '.join(_PIPELINES[1])}"
        )
    modules[0].allow_only("path", "")
    modules[1].allow_only("path", file_names.POOLING.partition("/")[0])
    if file_names.POOLING not in checkpoint.documents:
        raise CheckpointError(f"{path} calls for {file_names.POOLING}, which is missing; fetch the checkpoint again")
    return checkpoint.settings(file_names.POOLING), "Normalize" in kinds


def _read_modes(pooling: Settings) -> tuple[str, ...]:
    if "pooling_mode" not in pooling:
        return tuple(mode for mode, switch in _SWITCHES.items() if pooling.flag(switch, False)) or ("mean",)
    given = pooling.values["pooling_mode"]
    modes = [given] if isinstance(given, str) else pooling.texts("pooling_mode")
    if not modes or set(modes) - set(_SWITCHES):
        pooling.unsupported("pooling_mode", f"einloom implements {', '.join(_SWITCHES)}")
    return tuple(modes)
