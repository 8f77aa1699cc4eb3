"""How a checkpoint turns a text's hidden states into one vector, as its sentence-transformers files say."""

from __future__ import annotations

from einloom._errors import warn
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._records import record
from einloom.models._dense import DenseModule
from einloom.models._sentence_modules import EMBEDDER, read_modules, require_document, unsupported_modules

# Each mode's switch in an older pooling config, in the order in which their vectors are joined.
_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_IMPLEMENTED = "Transformer, Pooling, any number of Dense, and Normalize, in that order"


@record
class SentenceSettings:
    modes: tuple[str, ...]
    includes_prompt: bool  # its tokens, among those that are pooled
    dense: tuple[DenseModule, ...]
    normalises: bool
    width: int  # of a vector, which may be the start of a longer one


def read_sentence_settings(checkpoint: Checkpoint, embed: int) -> SentenceSettings:
    """A checkpoint without these files gets the mean of its tokens, as in sentence-transformers."""
    whole = checkpoint.settings(file_names.SENTENCE_MODEL)
    whole.allow_only("model_type", EMBEDDER)
    if file_names.MODULES in checkpoint.documents:
        modules = read_modules(checkpoint)
        kinds = [module.kind for module in modules]
        normalises = kinds[-1:] == ["Normalize"]
        later = modules[2:-1] if normalises else modules[2:]
        if kinds[:2] != ["Transformer", "Pooling"] or any(module.kind != "Dense" for module in later):
            raise unsupported_modules(checkpoint, modules, _IMPLEMENTED)
        modules[1].entry.allow_only("path", file_names.POOLING.partition("/")[0])
        require_document(checkpoint, file_names.POOLING)
    else:
        _warn_of_differences(checkpoint)
        later, normalises = [], False

    pooling = checkpoint.settings(file_names.POOLING)
    modes = _read_modes(pooling)
    dense, width = [], embed * len(modes)
    for module in later:
        dense.append(DenseModule(checkpoint, module, width))
        width = dense[-1].width
    kept_width = min(width, whole.size("truncate_dim", width))
    return SentenceSettings(modes, pooling.flag("include_prompt", True), tuple(dense), normalises, kept_width)


def _warn_of_differences(checkpoint: Checkpoint) -> None:
    """Without modules.json, sentence-transformers makes up a pipeline of its own."""
    lacking = f"{checkpoint.source} has no {file_names.MODULES}, so sentence-transformers"
    if present := [name for name in file_names.SENTENCE_DOCUMENTS if name in checkpoint.documents]:
        warn(f"{lacking} would ignore {', '.join(present)}, which einloom follows")
    settings = checkpoint.settings(file_names.TOKENIZER_CONFIG)
    if file_names.CHAT_TEMPLATE in checkpoint.documents or "chat_template" in settings:
        warn(f"{lacking} would put each text in the chat template; einloom embeds the texts themselves")
    if any(name.endswith("ForCausalLM") for name in checkpoint.settings(file_names.CONFIG).texts("architectures")):
        warn(f"{lacking} would take each text's last token; einloom takes the mean")


def _read_modes(pooling: Settings) -> tuple[str, ...]:
    if "pooling_mode" not in pooling:
        return tuple(mode for mode, switch in _SWITCHES.items() if pooling.flag(switch, False)) or ("mean",)
    given = pooling.values["pooling_mode"]
    modes = [given] if isinstance(given, str) else pooling.texts("pooling_mode")
    if not modes or set(modes) - set(_SWITCHES):
        pooling.unsupported("pooling_mode", f"einloom implements {', '.join(_SWITCHES)}")
    return tuple(modes)
