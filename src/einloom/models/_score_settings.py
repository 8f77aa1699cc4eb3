"""What a head's logits mean: a reranker's scores, as in sentence-transformers, and labels, as in Transformers."""

from __future__ import annotations

from collections.abc import Callable

from einloom import Tensor
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom._records import record
from einloom.models._sentence_modules import RERANKER, module_file, pipeline_type, read_modules, unsupported_modules
from einloom.models._torch_activations import read_torch_activation


@record
class ScoreSettings:
    task: str | None  # sentence-transformers' name for it, if the checkpoint has that library's files for reranking
    activation: Callable[[Tensor], Tensor]
    wanted: int = 0  # the score is this logit,
    unwanted: int | None = None  # less this one


def read_score_settings(checkpoint: Checkpoint, vocab: int | None) -> ScoreSettings:
    """With a `vocab`, the head is a language model's, and else a classifier."""
    if pipeline_type(checkpoint) != RERANKER:
        return ScoreSettings(None, _read_activation(checkpoint, Settings({}, checkpoint.source)))
    modules = read_modules(checkpoint)
    if [module.kind for module in modules] != (["Transformer"] if vocab is None else ["Transformer", "LogitScore"]):
        implemented = "Transformer alone for a ...ForSequenceClassification, and with LogitScore for a ...ForCausalLM"
        raise unsupported_modules(checkpoint, modules, implemented)
    activation = _read_activation(checkpoint, checkpoint.settings(file_names.SENTENCE_MODEL))
    if vocab is None:
        return ScoreSettings("sequence-classification", activation)
    config = checkpoint.settings(module_file(checkpoint, modules[1], file_names.CONFIG))
    config.allow_only("module_input_name", "causal_logits")

    def token(key: str) -> int:
        if config.count(key) >= vocab:
            config.invalid(key, f"a token id below {vocab}")
        return config.count(key)

    unwanted = token("false_token_id") if "false_token_id" in config else None
    return ScoreSettings("text-generation", activation, token("true_token_id"), unwanted)


def _read_activation(checkpoint: Checkpoint, whole: Settings) -> Callable[[Tensor], Tensor]:
    """Each version of the library has had its own place for it."""
    config = checkpoint.settings(file_names.CONFIG)
    for holder in (whole, config.section("sentence_transformers")):
        if "activation_fn" in holder:
            return read_torch_activation(holder, "activation_fn", "Sigmoid")
    return read_torch_activation(config, "sbert_ce_default_activation_function", "Sigmoid")
