"""The models that a request can name."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from einloom._engine.generator import Generator
from einloom._engine.options import Options
from einloom._errors import ArgumentError, CheckpointError, DataError, NotFiniteError, warn
from einloom._formats import file_names
from einloom._formats.sampling import recommended_sampling
from einloom._server.refusals import RefusedError
from einloom._text.prompts import PromptTooLongError
from einloom.models._language_model import LanguageModel
from einloom.models._model import Model
from einloom.models._text_encoder import TextEncoder

_OPENAI_DEFAULTS = {"temperature": 1.0}


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class ServedEncoder:
    id: str
    model: TextEncoder

    @property
    def context_length(self) -> int:
        return self.model._sentences.max_length

    def try_out(self) -> None:
        self.model.embed("a")


Served = ServedLanguageModel | ServedEncoder
S = TypeVar("S", ServedLanguageModel, ServedEncoder)


class Catalogue:
    def __init__(self, models: Sequence[tuple[str, Model[Any]]], flags: Mapping[str, Any]) -> None:
        """`flags` are fields of `Options`, which come before each model's own defaults."""
        self.models = {name: _served(name, model, flags) for name, model in models}
        self.loaded_at = int(time.time())

    def named(self, name: str) -> Served:
        if name not in self.models:
            message = f"no model is called {name!r:.200}; this server has {', '.join(self.models)}"
            raise RefusedError(message, "model", status=404, code="model_not_found")
        return self.models[name]

    def language_model(self, name: str | None) -> ServedLanguageModel:
        return self._of_kind(name, ServedLanguageModel, LanguageModel._KIND)

    def encoder(self, name: str | None) -> ServedEncoder:
        return self._of_kind(name, ServedEncoder, TextEncoder._KIND)

    def _of_kind(self, name: str | None, kind: type[S], noun: str) -> S:
        """A request that names none gets the first that can answer it."""
        candidates = self.models.values() if name is None else [self.named(name)]
        for served in candidates:
            if isinstance(served, kind):
                return served
        cause = "this server has none" if name is None else f"{name} is {self.models[name].model._KIND}"
        raise RefusedError(f"this route needs {noun}, but {cause}", "model")


def _served(name: str, model: Model[Any], flags: Mapping[str, Any]) -> Served:
    if isinstance(model, TextEncoder):
        return ServedEncoder(name, model)
    if not isinstance(model, LanguageModel):
        raise CheckpointError(f"{name} is {model._KIND}; the server takes language models and text encoders")
    model._prompts.require_tokenizer()
    return ServedLanguageModel(
        name, model, model._generator, {**_OPENAI_DEFAULTS, **_own_defaults(name, model), **flags}
    )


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
