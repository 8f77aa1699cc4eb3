"""The object that `load` returns for a decoder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from einloom import Tensor
from einloom._backends.device import Device, Prepared
from einloom._distributed.process_group import ProcessGroup
from einloom._engine.adapters import AdapterStack, StackableAdapter
from einloom._engine.answer import Completion
from einloom._engine.engine import Engine, EngineSettings, Weighted
from einloom._engine.generator import Generator
from einloom._engine.grammar import Grammars
from einloom._engine.options import Options
from einloom._engine.sample_calls import sample_calls
from einloom._engine.stepper import Params, Stepper, unit_bytes
from einloom._errors import ArgumentError, CheckpointError, DataError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._formats.peft import open_adapter
from einloom._formats.safetensors import fingerprint
from einloom._ir.builder import eagerly
from einloom._text import sandbox
from einloom._text.chat_template import read_chat_template, with_chat_template
from einloom._text.prompts import PromptEncoder, as_lists, is_prompt_list, is_token_id
from einloom._text.stop_tokens import read_stop_tokens
from einloom._text.tokenizer_files import read_special_tokens
from einloom.models._architecture.decoder import Decoder
from einloom.models._engine_arguments import EngineArguments
from einloom.models._model import MAX_BATCH, Model
from einloom.models._option_arguments import OnePrompt, takes_fields_of
from einloom.models._params import Mapped
from einloom.models._stored_adapter import adapt_params
from einloom.models._token_ids import named_ids, named_labels

_GENERATOR = "_own_generator"
_SAMPLED_TOKENS = 256


class LanguageModel(Model[Decoder]):
    _KIND = "a language model"
    _DOCUMENTS = (file_names.TOKENIZER, file_names.TOKENIZER_CONFIG)
    _ADAPTER_TASKS = ("CAUSAL_LM",)

    def __init__(
        self,
        checkpoint: Checkpoint,
        architecture: Decoder,
        processes: ProcessGroup,
        quantize: str | None,
        device: Device,
        arguments: EngineArguments,
        draft: LanguageModel | None,
    ) -> None:
        self._arguments, self._draft = arguments, draft
        super().__init__(checkpoint, architecture, processes, quantize, device)
        if draft is not None:
            _require_same_tokens(self, draft)

    def _take_up(self, checkpoint: Checkpoint, mapped: Mapped) -> None:
        if self._arguments.chat_template is not None:
            checkpoint = with_chat_template(checkpoint, self._arguments.chat_template)
        if (template := read_chat_template(checkpoint)) is not None:
            sandbox.start_early()
        super()._take_up(checkpoint, mapped)
        decoder, special = self._architecture, read_special_tokens(checkpoint)
        sizes = unit_bytes(self._stepper, self._draft._stepper if self._draft else None)
        self._cache, limit_name = self._arguments.cache(sizes, decoder.context_length)
        stop_tokens = read_stop_tokens(checkpoint, self._tokenizer, special, decoder.vocab)
        self._prompts = PromptEncoder(
            self._tokenizer, template, special, stop_tokens, decoder.vocab, self._cache.longest, limit_name
        )
        self._grammars = Grammars(self._tokenizer, decoder.vocab)

    def _compile(self) -> None:
        decoder = self._architecture
        self._stepper = Stepper(replace(decoder, updates={}), self._device, self._sharding)
        self._logits = self._jit(decoder.logits, batch=MAX_BATCH, seq=decoder.context_length)

    def _with_params(self, params: Params) -> Self:
        model = super()._with_params(params)
        vars(model).pop(_GENERATOR, None)  # other weights get an engine, and so a cache, of their own
        return model

    def _sample_calls(self, tokens: int) -> Iterator[tuple[str, Prepared | None]]:
        adapter, tokens = self._stackable_adapter(), min(tokens, self._cache.longest - 1)
        stack = AdapterStack([adapter], self._device) if adapter else None
        return sample_calls(*self._weighted(), tokens, stack, adapter.scope if adapter else b"")

    @property
    def _generator(self) -> Generator:
        """Made on first use. Threads that both get here first still end up with the same one."""
        generator: Generator | None = vars(self).get(_GENERATOR)
        return self._join(self._new_engine()) if generator is None else generator

    @eagerly()  # or a caller's trace would get into the weights that are rounded once
    def _new_engine(self) -> Engine:
        draft = self._draft._weighted() if self._draft else None
        settings = EngineSettings(self._cache, self._arguments.speculate is not False, draft)
        return Engine(self._weighted(), settings, self._processes)

    def _join(self, engine: Engine) -> Generator:
        own = Generator(engine, self._stackable_adapter(), self._prompts, self._grammars, self._processes)
        generator: Generator = vars(self).setdefault(_GENERATOR, own)
        return generator

    def _weighted(self) -> Weighted:
        """Without the adapter's factors, which the engine stacks with those of others."""
        factors = {name for update in self._architecture.updates.values() for name in update.shapes()}
        return Weighted(self._stepper, {name: x for name, x in self._running_params.items() if name not in factors})

    def _stackable_adapter(self) -> StackableAdapter | None:
        if not self._architecture.updates:
            return None
        factors, stored = partial(self._architecture.stackable_factors, self._params), self._checkpoint.adapter
        if stored is None or not self._processes.is_distributed:
            return StackableAdapter(factors)
        return StackableAdapter(factors, fingerprint(stored.settings.values, stored.tensors))

    def with_adapter(self, adapter: str | os.PathLike[str]) -> Self:
        """This model with a LoRA adapter in PEFT's format, as `load(adapter=)` would give it.

        The two share their weights and their cache, and their calls run in the same batches.
        """
        if self._adapter is not None:
            raise ArgumentError("this model has an adapter already; call with_adapter on the model without one")
        stored = open_adapter(adapter)
        stored.settings.allow_only("task_type", *self._ADAPTER_TASKS)
        if self._processes.is_distributed:
            self._processes.agree(f"adds the adapter {fingerprint(stored.settings.values, stored.tensors)[:12]}")
        attached, checkpoint, mapped = adapt_params(self._checkpoint.with_adapter(stored), stored, self._mapped)
        model = self._rebuilt(attached, mapped.architecture, mapped.params)
        if checkpoint.documents == self._checkpoint.documents:  # then the tokenizer and its tables serve both
            model._checkpoint = checkpoint
        else:
            model._take_up(checkpoint, mapped)
        keeps_weights = all(model._params[name] is weight for name, weight in self._params.items())
        if keeps_weights and replace(model._architecture, updates={}) == self._architecture:
            model._running_params = model._params | self._running_params
            model._join(self._generator.engine)
        return model

    def logits(self, ids: Tensor | ArrayLike) -> Tensor:
        """From integer ids [batch, seq] to float32 logits [batch, seq, vocab], compiled."""
        logits: Tensor = self._logits(self._running_params, named_ids(ids, self._architecture))
        return logits

    def apply(self, params: Mapping[str, Tensor], ids: Tensor | ArrayLike) -> Tensor:
        """The logits as a pure function of the weights, for use under the transforms."""
        return self._architecture.logits(self._traceable(params), named_ids(ids, self._architecture))

    def loss(
        self, params: Mapping[str, Tensor], ids: Tensor | ArrayLike, labels: Tensor | ArrayLike | None = None
    ) -> Tensor:
        """The mean next-token loss, a pure function too. `labels` line up with `ids`; one of -100 is ignored."""
        named = named_ids(ids, self._architecture)
        targets = named_labels(labels, named, self._architecture)
        return self._architecture.loss(self._traceable(params), named, targets)

    def encode_prompt(
        self,
        prompt: OnePrompt,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_args: Mapping[str, Any] | None = None,
        allow_special: bool = False,
    ) -> list[int]:
        """The token ids that `generate` would run for this prompt."""
        if is_prompt_list(as_lists(prompt)):
            raise DataError("encode_prompt takes one prompt; call it for each of a list")
        options = Options(tools=tools, template_args=template_args, allow_special=allow_special)
        return self._prompts.encode(prompt, options.tools, options.template_args, options.allow_special).ids

    @takes_fields_of(Options)
    def generate(self, prompt: OnePrompt | Sequence[OnePrompt], options: Options) -> Completion | list[Completion]:
        """Continue a string or a list of token ids, or answer a list of messages. Decoding is greedy unless a
        temperature is given. A list of prompts is decoded as a batch and gives a list.
        """
        given = as_lists(prompt)
        if is_prompt_list(given):
            return self._generator.complete(given, options)
        return self._generator.complete([given], options)[0]

    @takes_fields_of(Options)
    def stream(self, prompt: OnePrompt, options: Options) -> Iterator[str]:
        """The text of `generate` in pieces, as it is written. Bad arguments raise here, not at the first piece."""
        if is_prompt_list(as_lists(prompt)):
            raise DataError("stream takes one prompt; for a list of prompts use generate, or a stream for each")
        self._generator.prompts.require_tokenizer()
        return self._generator.stream(self._generator.begin(prompt, options))

    def score(self, ids: Tensor | ArrayLike) -> NDArray[np.float32]:
        """The logprob of each id after the first, with the bits that `generate` gives it."""
        given = as_lists(ids)
        if not (isinstance(given, list | tuple) and given and all(map(is_token_id, given))):
            raise DataError(f"score takes one list of token ids, which must not be empty, not {ids!r:.80}")
        return self._generator.score(self._prompts.encode(given).ids)


def _require_same_tokens(model: LanguageModel, draft: LanguageModel) -> None:
    """A draft model with other ids would change no answer, but would only ever cost time."""
    if model.tokenizer is None or draft.tokenizer is None:
        return
    shared = min(model._architecture.vocab, draft._architecture.vocab)
    sample = range(0, shared, max(shared // _SAMPLED_TOKENS, 1))
    differing = sum(model.tokenizer.decode([token]) != draft.tokenizer.decode([token]) for token in sample)
    if differing > len(sample) // 10:  # relatives differ in a few added tokens
        raise CheckpointError(
            f"{draft._checkpoint.source} cannot draft for {model._checkpoint.source}, since their token ids differ; "
            "choose a smaller model with the same tokenizer"
        )
