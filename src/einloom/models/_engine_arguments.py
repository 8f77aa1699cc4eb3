"""The arguments of `load` that only a language model has, checked."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import fields

from einloom._engine.cache_size import CacheSize, size_cache
from einloom._engine.kinds import CacheKind
from einloom._engine.options import positive_count
from einloom._errors import ArgumentError
from einloom._records import record
from einloom._text.prompts import MODELS_LIMIT


@record
class EngineArguments:
    speculate: bool | str | os.PathLike[str] = True
    cache_size: int | None = None
    context: int | None = None
    chat_template: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.speculate, bool | str | os.PathLike) or self.speculate == "off":
            raise ArgumentError(f"speculate must be True, False or a draft model's source, not {self.speculate!r:.80}")
        for name in ("cache_size", "context"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, positive_count(name, value))

    def refuse_for(self, source: str, kind: str) -> None:
        """Turning drafts off is harmless for a model that has none."""
        given = [field.name for field in fields(self) if not isinstance(getattr(self, field.name), bool | None)]
        if given:
            raise ArgumentError(f"{given[0]} is for a language model, but {source} is {kind}; leave it out")

    def cache(self, unit_bytes: Mapping[CacheKind, int], own_context: int) -> tuple[CacheSize, str]:
        """Also gives what messages should call the limit on a sequence's length."""
        if self.context is not None and self.context > own_context:
            raise ArgumentError(
                f"context is {self.context:,}, but the model was made for {own_context:,} tokens at most"
            )
        context = self.context or own_context
        cache = size_cache(self.cache_size, unit_bytes, context)
        if cache.longest < context:
            return cache, "the cache_size's context length"
        return cache, MODELS_LIMIT if context == own_context else "the chosen context length"
