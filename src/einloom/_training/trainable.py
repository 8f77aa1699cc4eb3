"""The model that a run trains, made from the one that it is given."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from einloom._errors import ArgumentError
from einloom._training.settings import RunSettings
from einloom.models._model import Model

M = TypeVar("M", bound=Model[Any])


def trainable(model: M, settings: RunSettings) -> M:
    """With an adapter unless all weights are to be trained. It computes what `model` does."""
    if settings.full:
        return model._with_adapter_folded() if model._adapter else model
    if not model._adapter:
        model = model._with_new_adapter(settings.lora_rank, settings.lora_alpha, settings.lora_targets, settings.seed)
    return _with_dropout_recorded(model, settings.lora_dropout) if settings.lora_dropout else model


def _with_dropout_recorded(model: M, rate: float) -> M:
    adapter = model._adapter
    assert adapter is not None
    if adapter.written_config.get("target_parameters"):
        raise ArgumentError(
            "PEFT cannot open an adapter with dropout on experts or routers; leave out --lora-dropout or those targets"
        )
    recorded = model._with_params(model._params)
    recorded._adapter = replace(adapter, written_config={**adapter.written_config, "lora_dropout": rate})
    return recorded
