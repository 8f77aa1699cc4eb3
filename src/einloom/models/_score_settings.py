"""What a head's logits mean: a reranker's scores, as in sentence-transformers, and labels, as in Transformers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from einloom import Tensor
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.config import Settings
from einloom.models._labels import ANY_LABELS, ONE_LABEL, REGRESSION, likeliest
from einloom.models._sentence_modules import RERANKER, module_file, pipeline_type, read_modules, unsupported_modules
from einloom.models._torch_activations import read_torch_activation


@dataclass(frozen=True)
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


def ranked_labels(logits: NDArray[np.float32], config: Settings, top: int) -> list[list[tuple[str, float]]]:
    """For each row, the best labels with their probabilities, or for a regression their values."""
    config.allow_only("problem_type", REGRESSION, ONE_LABEL, ANY_LABELS)
    names = config.section("id2label")
    return [[(_name(names, index), value) for index, value in row] for row in likeliest(logits, config, top)]


def label_names(config: Settings, count: int) -> list[str]:
    return [_name(config.section("id2label"), index) for index in range(count)]


def _name(names: Settings, index: int) -> str:
    """A model that was trained on numbered classes may have those numbers for names."""
    name = names.values.get(str(index))
    return str(name) if isinstance(name, int) else names.text(str(index), f"LABEL_{index}")
