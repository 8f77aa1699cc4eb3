"""The object that `load` returns for a decoder."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from einloom import Tensor
from einloom._backends.device import Device, Prepared
from einloom._distributed.process_group import ProcessGroup
from einloom._engine.answer import Completion
from einloom._engine.generator import Generator
from einloom._engine.options import Options
from einloom._engine.stepper import Stepper
from einloom._errors import DataError
from einloom._formats import file_names
from einloom._formats.checkpoint import Checkpoint
from einloom._text.chat_template import read_chat_template
from einloom._text.prompts import PromptEncoder, as_lists, is_prompt_list
from einloom._text.stop_tokens import read_stop_tokens
from einloom._text.tokenizer_files import read_special_tokens
from einloom.models._architecture.decoder import Decoder
from einloom.models._model import MAX_BATCH, Model
from einloom.models._option_arguments import OnePrompt, takes_fields_of
from einloom.models._token_ids import named_ids, named_labels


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
    ) -> None:
        super().__init__(checkpoint, architecture, processes, quantize, device)
        template, special = read_chat_template(checkpoint), read_special_tokens(checkpoint)
        stop_tokens = read_stop_tokens(checkpoint, self._tokenizer, special, architecture.vocab)
        self._prompts = PromptEncoder(
            self._tokenizer, template, special, stop_tokens, architecture.vocab, architecture.context_length
        )

    def _compile(self) -> None:
        decoder = self._architecture
        self._stepper = Stepper(decoder, self._sharding)
        self._logits = self._jit(decoder.logits, batch=MAX_BATCH, seq=decoder.context_length)

    def _sample_calls(self, tokens: int) -> Iterator[tuple[str, Prepared | None]]:
        return self._stepper.sample_calls(self._running_params, tokens)

    @property
    def _generator(self) -> Generator:
        return Generator(self._stepper, self._running_params, self._prompts, self._processes)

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
        return self._generator.encode(prompt, options).ids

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
