"""The models that a request can name."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeVar

from einloom._engine.generator import Generator
from einloom._engine.options import Options
from einloom._errors import ArgumentError, CheckpointError, DataError, NotFiniteError, warn
from einloom._formats import file_names
from einloom._formats.sampling import recommended_sampling
from einloom._records import record
from einloom._server.refusals import RefusedError
from einloom._text.prompts import PromptTooLongError
from einloom.models._language_model import LanguageModel
from einloom.models._model import Model
from einloom.models._sentence_modules import RERANKER, pipeline_type
from einloom.models._text_encoder import TextEncoder
from einloom.models._whole_texts import WholeTextModel

_OPENAI_DEFAULTS = {"temperature": 1.0}


@record
class ServedLanguageModel:
    id: str
    model: LanguageModel
    generator: Generator
    defaults: Mapping[str, Any]  # for the fields of `Options` that a request omits

    @property
    def context_length(self) -> int:
        return self.generator.prompts.context_length

    def try_out(self) -> None:
        """Compiles and starts all that a request would otherwise wait for, and raises if the engine fails."""
        options = Options(**{**self.defaults, "max_tokens": 2})
        try:
            self.generator.complete([[0]], options)
            if self.generator.prompts.chat_template:
                self.generator.encode([{"role": "user", "content": "Hello"}], options)
        except PromptTooLongError:
            pass
        except (CheckpointError, DataError, NotFiniteError) as error:  # other prompts may fare better
            warn(f"{self.id} has failed on a trial prompt: {error}")


@record
class ServedEncoder:
    """A model as it reads whole texts. It may be a language model too."""

    id: str
    model: WholeTextModel[Any]
    task: Literal["embed", "rerank"]  # what it is made for. A reranker may embed as well

    @property
    def context_length(self) -> int:
        return (self.model._reranking_reader if self.task == "rerank" else self.model._embedding_reader).max_length

    def try_out(self) -> None:
        if self.task == "rerank":
            self.model.rerank("a", ["a"])
        else:
            self.model.embed("a")


Served = ServedLanguageModel | ServedEncoder
S = TypeVar("S", ServedLanguageModel, ServedEncoder)


class Catalogue:
    def __init__(self, models: Sequence[tuple[str, Model[Any]]], flags: Mapping[str, Any]) -> None:
        """`flags` are fields of `Options`, which come before each model's own defaults."""
        self.language_models = {
            name: _served_language_model(name, model, flags)
            for name, model in models
            if isinstance(model, LanguageModel)
        }
        self.encoders = {name: served for name, model in models if (served := _served_encoder(name, model))}
        self.models: dict[str, Served] = {
            name: self.language_models.get(name) or self.encoders[name] for name, _ in models
        }
        self.loaded_at = int(time.time())

    def try_out(self) -> None:
        all_served: list[Served] = [*self.language_models.values(), *self.encoders.values()]
        for served in all_served:
            served.try_out()

    def named(self, name: str) -> Served:
        if name not in self.models:
            message = f"no model is called {name!r:.200}; this server has {', '.join(self.models)}"
            raise RefusedError(message, "model", status=404, code="model_not_found")
        return self.models[name]

    def language_model(self, name: str | None) -> ServedLanguageModel:
        return self._among(self.language_models, name, LanguageModel._KIND)

    def encoder(self, name: str | None) -> ServedEncoder:
        embedders_first = sorted(self.encoders.items(), key=lambda item: item[1].task != "embed")
        return self._among(dict(embedders_first), name, TextEncoder._KIND)

    def reranker(self, name: str | None) -> ServedEncoder:
        rerankers = {name: served for name, served in self.encoders.items() if served.task == "rerank"}
        return self._among(rerankers, name, "a reranker, whose head gives one score")

    def _among(self, able: Mapping[str, S], name: str | None, noun: str) -> S:
        """A request that names none gets the first that can answer it."""
        if name is None and able:
            return next(iter(able.values()))
        if name is not None and name in able:
            return able[name]
        cause = "this server has none" if name is None else f"{name} is {self.named(name).model._KIND}"
        raise RefusedError(f"this route needs {noun}, but {cause}", "model")


def _served_language_model(name: str, model: LanguageModel, flags: Mapping[str, Any]) -> ServedLanguageModel:
    model._prompts.require_tokenizer()
    defaults = {**_OPENAI_DEFAULTS, **_own_defaults(name, model), **flags}
    return ServedLanguageModel(name, model, model._generator, defaults)


def _served_encoder(name: str, model: Model[Any]) -> ServedEncoder | None:
    """None for a language model that only generates."""
    if not isinstance(model, WholeTextModel):
        if isinstance(model, LanguageModel):
            return None
        raise CheckpointError(f"{name} is {model._KIND}; the server takes language models and text encoders")
    try:
        return ServedEncoder(name, model, _task_of(model))
    except CheckpointError as error:
        if not isinstance(model, LanguageModel):
            raise
        warn(f"{name} is served only as a language model: {error}")
        return None


def _task_of(model: WholeTextModel[Any]) -> Literal["embed", "rerank"]:
    """Raises if it can do neither."""
    try:
        _ = model._reranking_reader
    except CheckpointError:
        if pipeline_type(model._checkpoint) == RERANKER:
            raise
        _ = model._embedding_reader
        return "embed"
    return "rerank"


def _own_defaults(name: str, model: LanguageModel) -> dict[str, Any]:
    config = model._checkpoint.settings(file_names.GENERATION_CONFIG).values
    given = recommended_sampling(config)
    if given.get("top_k") in (0, -1):  # for no limit
        del given["top_k"]
    if config.get("max_new_tokens") is not None:
        given["max_tokens"] = config["max_new_tokens"]
    for key, value in list(given.items()):
        try:
            Options(**{key: value})
        except ArgumentError as error:
            warn(f"a default of {name} in {file_names.GENERATION_CONFIG} is not followed, since {error}")
            del given[key]
    return given
