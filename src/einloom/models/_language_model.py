"""The object that `load` returns for a decoder."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from einloom import Tensor
from einloom._checkpoints import layout
from einloom._checkpoints.adapter import StoredAdapter
from einloom._checkpoints.chat_template import Message, read_chat_template
from einloom._checkpoints.checkpoint import Checkpoint
from einloom._checkpoints.config import Config
from einloom._checkpoints.files import as_path
from einloom._checkpoints.tokenizer import Tokenizer, read_eos_ids, read_special_tokens, read_tokenizer
from einloom._errors import DataError
from einloom._generation.answer import Completion
from einloom._generation.generator import Generator
from einloom._generation.options import Options, stop_strings
from einloom._generation.prompts import PromptEncoder, as_lists, is_prompt_list
from einloom._generation.stepper import Params, Stepper
from einloom._ir.sharding import Sharding
from einloom._partition.collectives import Transport
from einloom._tensor.creation import adopt
from einloom._transforms.jit import Jitted
from einloom.models._adapter import Adapter, attach_new, attach_stored, fold
from einloom.models._decoder import Decoder
from einloom.models._params import WEIGHT_DTYPES, conform_params, map_params
from einloom.models._token_ids import named_ids, named_labels

OnePrompt = str | Sequence[Message] | Sequence[int]

_MAX_LOGITS_ROWS = 65_536
# Derivatives are checked in float64.
_APPLY_DTYPES = (*WEIGHT_DTYPES, "float64")


class LanguageModel:
    """A decoder with its weights and tokenizer. It never changes, and threads may share it."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, transport: Transport) -> None:
        decoder, params = map_params(checkpoint, decoder)
        tokenizer = read_tokenizer(checkpoint)
        prompts = PromptEncoder(
            tokenizer,
            read_chat_template(checkpoint),
            read_special_tokens(checkpoint),
            decoder.vocab,
            decoder.context_length,
        )
        self._checkpoint = checkpoint
        self._adapter: Adapter | None = None
        self._decoder = decoder
        self._config = Config(checkpoint.settings(layout.CONFIG).values)
        self._transport = transport
        self._sharding = Sharding(transport.count, decoder.split_axes) if transport.count > 1 else None
        eos_ids = read_eos_ids(checkpoint, tokenizer)
        self._generator = Generator(Stepper(decoder, self._sharding), params, prompts, eos_ids, transport)
        self._logits = _compile_logits(decoder, self._sharding)

    @property
    def config(self) -> Config:
        """The contents of config.json, by key or by attribute."""
        return self._config

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Has `encode` and `decode`; None if the checkpoint has no tokenizer.json."""
        return self._generator.prompts.tokenizer

    @property
    def params(self) -> Params:
        """A new dict of the weights: named tensors in their stored dtype and shape, keyed by checkpoint name."""
        return dict(self._generator.params)

    def logits(self, ids: Tensor | ArrayLike) -> Tensor:
        """From integer ids [batch, seq] to float32 logits [batch, seq, vocab], compiled."""
        logits: Tensor = self._logits(self._generator.params, named_ids(ids, self._decoder))
        return logits

    def apply(self, params: Mapping[str, Tensor], ids: Tensor | ArrayLike) -> Tensor:
        """The logits as a pure function of the weights, for use under the transforms."""
        return self._decoder.logits(conform_params(params, self._decoder, _APPLY_DTYPES), named_ids(ids, self._decoder))

    def loss(
        self, params: Mapping[str, Tensor], ids: Tensor | ArrayLike, labels: Tensor | ArrayLike | None = None
    ) -> Tensor:
        """The mean next-token loss, a pure function too. `labels` line up with `ids`; one of -100 is ignored."""
        named = named_ids(ids, self._decoder)
        targets = named_labels(labels, named, self._decoder)
        return self._decoder.loss(conform_params(params, self._decoder, _APPLY_DTYPES), named, targets)

    # A string is also a sequence of strings, so the first match has to decide.
    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompt: OnePrompt,
        max_tokens: int = ...,
        temperature: float = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        seed: int | None = ...,
        stop: str | Sequence[str] = ...,
        ignore_eos: bool = ...,
    ) -> Completion: ...

    @overload
    def generate(
        self,
        prompt: Sequence[OnePrompt],
        max_tokens: int = ...,
        temperature: float = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        seed: int | None = ...,
        stop: str | Sequence[str] = ...,
        ignore_eos: bool = ...,
    ) -> list[Completion]: ...

    def generate(
        self,
        prompt: Any,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Completion | list[Completion]:
        """Continue a string or a list of token ids, or answer a list of messages. Decoding is greedy unless a
        temperature is given. A list of prompts is decoded as a batch and gives a list.
        """
        options = Options(max_tokens, temperature, top_k, top_p, seed, stop_strings(stop), ignore_eos)
        prompt = as_lists(prompt)
        if is_prompt_list(prompt):
            return self._generator.complete(prompt, options)
        return self._generator.complete([prompt], options)[0]

    def stream(
        self,
        prompt: OnePrompt,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
    ) -> Iterator[str]:
        """The text of `generate` in pieces, as it is written. Bad arguments raise here, not at the first piece."""
        options = Options(max_tokens, temperature, top_k, top_p, seed, stop_strings(stop), ignore_eos)
        if is_prompt_list(as_lists(prompt)):
            raise DataError("stream takes one prompt; for a list of prompts use generate, or a stream for each")
        self._generator.prompts.require_tokenizer()
        return self._generator.stream(self._generator.begin(prompt, options))

    def with_params(self, params: Mapping[str, Tensor]) -> LanguageModel:
        """The same model with other weights. It shares this one's compiled code."""
        model = copy.copy(self)
        model._generator = dataclasses.replace(
            self._generator, params=conform_params(params, self._decoder, WEIGHT_DTYPES)
        )
        return model

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a checkpoint that einloom and Transformers open, replacing files of the same names.

        An adapter is folded into the weights.
        """
        self._save(as_path(folder, "save's folder"))

    def __repr__(self) -> str:
        adapted = " with an adapter" if self._adapter else ""
        return f"<{type(self._decoder).__name__} model from {self._checkpoint.folder}{adapted}>"

    def _save(self, folder: Path, dtype: np.dtype[Any] | None = None) -> None:
        decoder, weights = fold(self._decoder, self._generator.params)
        if dtype is not None:
            weights = {name: weight.astype(dtype) for name, weight in weights.items()}
        self._checkpoint.save(folder, weights, tie_word_embeddings=decoder.tied_head)

    def _with_stored_adapter(self, stored: StoredAdapter) -> LanguageModel:
        return self._rebuilt(*attach_stored(stored, self._decoder, self._generator.params))

    def _with_new_adapter(self, rank: int, alpha: float, targets: Sequence[str], seed: int) -> LanguageModel:
        base = self._checkpoint.source
        return self._rebuilt(*attach_new(base, self._decoder, self._generator.params, rank, alpha, targets, seed))

    def _with_adapter_folded(self) -> LanguageModel:
        decoder, weights = fold(self._decoder, self._generator.params)
        params = {name: adopt(weights[name].read(), names=tuple(axes)) for name, axes in decoder.param_shapes()}
        return self._rebuilt(None, decoder, params)

    def _rebuilt(self, adapter: Adapter | None, decoder: Decoder, params: Params) -> LanguageModel:
        model = copy.copy(self)
        model._adapter, model._decoder, model._logits = adapter, decoder, _compile_logits(decoder, self._sharding)
        model._generator = dataclasses.replace(self._generator, stepper=Stepper(decoder, self._sharding), params=params)
        return model


def _compile_logits(decoder: Decoder, sharding: Sharding | None) -> Jitted:
    return Jitted(decoder.logits, bounds={"batch": _MAX_LOGITS_ROWS, "seq": decoder.context_length}, sharding=sharding)
